"""Complex numbers on the tape. Private.

Inside a reverse sweep a cotangent is the conjugate of the public gradient. Every rule is then a plain transpose,
so that of a holomorphic operation is the one that it has for real numbers.
"""
