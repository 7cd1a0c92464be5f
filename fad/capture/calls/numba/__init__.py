"""Calls of what numba compiles, whose Python is traced."""
