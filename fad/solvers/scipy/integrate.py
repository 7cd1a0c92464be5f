"""scipy.integrate."""

from fad.solvers.scipy import integrals, odes  # noqa: F401
