"""Derivatives at repeated eigenvalues and singular values, as limits."""
