"""NumPy's products, norms, factorisations and solvers."""
