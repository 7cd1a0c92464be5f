"""Programs with loops and branches from twenty fields, written with no thought of differentiation.

`PROGRAMS[name](scale)` gives `(f, x, *data)`, and `f(x, *data)` is a scalar to differentiate by `x`.
At scale 1 each is far too long to unroll.
"""

from . import algebra, grids, models
from .registry import PROGRAMS

__all__ = ["PROGRAMS", "algebra", "grids", "models"]
