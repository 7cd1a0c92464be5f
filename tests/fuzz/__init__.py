"""Random NumPy programs, and the checks that every way of running one must pass.

A long run: `python -m tests.fuzz 0 5000`.
"""
