"""scipy.optimize."""

from fad.solvers.scipy import minima, systems, zeros  # noqa: F401
