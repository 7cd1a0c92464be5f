"""scipy.optimize."""

from fad.solvers.scipy import fits, minima, systems, zeros  # noqa: F401
