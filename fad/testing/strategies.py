"""hypothesis strategies for arrays, trees and gradient buffers. hypothesis is imported on first use."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad import tree
from fad.buffer.gradbuffer import GradBuffer
from fad.tape.dtypes import is_bfloat16, named
from fad.trace.leaves import as_host


def _hypothesis() -> tuple[Any, Any]:
    try:
        from hypothesis import strategies
        from hypothesis.extra import numpy as numpy_strategies
    except ImportError as error:
        raise ImportError("fad.testing's strategies need hypothesis: pip install hypothesis") from error
    return strategies, numpy_strategies


def arrays(
    shape: Any = None, dtype: Any = np.float64, *, min_value: float = -10.0, max_value: float = 10.0
) -> Any:
    """Arrays of finite numbers between the two bounds, without subnormals. Both parts of a complex number are.

    `shape` and `dtype` may be strategies themselves. Without a shape, there are up to 3 axes of up to 5.
    """
    st, npst = _hypothesis()

    def of(dtype: Any) -> Any:
        dtype = named(dtype)
        bounds: Any = {}
        if is_bfloat16(dtype):  # which hypothesis does not know
            return arrays(shape, np.float32, min_value=min_value, max_value=max_value).map(
                lambda x: x.astype(dtype)
            )
        if dtype.kind == "c":
            part = arrays((), np.finfo(dtype).dtype, min_value=min_value, max_value=max_value).map(float)
            bounds = st.builds(complex, part, part)
        elif dtype.kind == "f":
            bounds = {
                "min_value": float(dtype.type(min_value)),
                "max_value": float(dtype.type(max_value)),
                "allow_subnormal": False,
            }
        elif dtype.kind in "iu":
            limits = np.iinfo(dtype)
            bounds = {
                "min_value": max(int(np.ceil(min_value)), limits.min),
                "max_value": min(int(np.floor(max_value)), limits.max),
            }
        return npst.arrays(
            dtype,
            npst.array_shapes(min_dims=0, max_dims=3, max_side=5) if shape is None else shape,
            elements=bounds,
        )

    return dtype.flatmap(of) if isinstance(dtype, st.SearchStrategy) else of(dtype)


def trees_like(model: Any, *, min_value: float = -10.0, max_value: float = 10.0) -> Any:
    """Trees with the structure, shapes and dtypes of `model`. Static leaves stay as they are."""
    st, _ = _hypothesis()
    leaves, structure = tree.flatten(model)

    def like(leaf: Any) -> Any:
        if not tree.is_numeric(leaf):
            return st.just(leaf)
        value = as_host(leaf)
        drawn = arrays(np.shape(value), np.asarray(value).dtype, min_value=min_value, max_value=max_value)
        return drawn if isinstance(value, np.ndarray) else drawn.map(lambda x: type(value)(x[()]))

    return st.tuples(*map(like, leaves)).map(structure.unflatten)


def buffers(params: Any, *, reduction: str | None = "sum", max_count: int = 3, **like_options: Any) -> Any:
    """Buffers for `params` that have taken up to `max_count` weighted gradients. A reduction of None draws either."""
    st, _ = _hypothesis()

    def filled(reduction: str, history: list[tuple[Any, float]]) -> GradBuffer:
        buf = GradBuffer.like(params, reduction=reduction, **like_options)
        for grads, weight in history:
            buf = buf.accumulate(grads, weight)
        return buf

    weights = st.sampled_from([1.0, 0.0]) | st.floats(0.125, 8)
    history = st.lists(st.tuples(trees_like(params), weights), max_size=max_count)
    return st.builds(filled, st.sampled_from([reduction] if reduction else ["sum", "mean"]), history)
