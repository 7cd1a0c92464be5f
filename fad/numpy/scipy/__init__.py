"""SciPy's functions written in primitives, each module loaded once the user has imported SciPy's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fad.trace.tracer import DEFERRED

# By a method's function: what makes its traced form for one object, such as a frozen distribution.
METHODS: dict[Any, Callable[[Any], Callable[..., Any] | None]] = {}

DEFERRED.update(
    {
        f"scipy.{name}": f"{__name__}.{name}"
        for name in (
            "fft",
            "fftpack",
            "interpolate",
            "linalg",
            "ndimage",
            "signal",
            "sparse",
            "spatial",
            "special",
            "stats",
        )
    }
)
DEFERRED["scipy.sparse.linalg"] = f"{__name__}.sparse.solvers"
