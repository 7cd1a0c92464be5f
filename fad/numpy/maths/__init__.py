"""NumPy's ufuncs, reductions, statistics, calculus and polynomials."""
