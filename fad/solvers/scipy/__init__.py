"""SciPy's signatures, checks and result objects around the solvers."""
