"""Linear algebra on stacks of float64 or complex128 matrices. Private.

No primitive here raises: a factorisation reports failure in a result, which the front end checks.
"""
