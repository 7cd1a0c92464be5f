"""Integrators, quadrature and root finders written with fad's own loops, under SciPy's names. Private.

No solver's iterations are differentiated. Each has a rule, which states another problem of the same kind.
"""

from fad.trace.tracer import DEFERRED

DEFERRED.update({f"scipy.{name}": f"{__name__}.scipy.{name}" for name in ("integrate", "optimize")})
