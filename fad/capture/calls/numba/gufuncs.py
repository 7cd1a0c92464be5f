"""Functions under `numba.guvectorize`: a compiled loop calls the traced kernel on each core of the operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad import ops
from fad.capture.state.values import canonical
from fad.errors import DTypeError, ShapeError, UnsupportedError
from fad.numpy.protocol.core import as_array, write_out
from fad.tape import Atom, Type, full
from fad.trace.lifting import wrap, writable
from fad.trace.tracer import REWRITE, Kind, Tracer
from fad.transforms.control.loop import loop


def _declared(function: Any, given: Sequence[Tracer]) -> list[tuple[np.dtype, bool]]:
    """For each operand of the kernel, its dtype and whether it is an array there."""
    builder = function.gufunc_builder
    if function.is_dynamic:
        if len(given) < len(builder.sin) + len(builder.sout):
            raise DTypeError(f"{function.__name__} has no declared types, so it must be given its outputs.")
        return [(x.dtype, k >= len(builder.sin) or bool(builder.sin[k])) for k, x in enumerate(given)]
    for signature in builder._sigs:
        found = [(np.dtype(str(getattr(x, "dtype", x))), hasattr(x, "ndim")) for x in signature.args]
        if all(
            np.can_cast(x.dtype, dtype)
            for x, (dtype, _) in zip(given[: len(builder.sin)], found, strict=False)
        ):
            return found
    raise DTypeError(
        f"{function.__name__} has no loop for the dtypes {', '.join(str(x.dtype) for x in given)}."
    )


def _core_sizes(name: str, given: Sequence[Tracer], cores: Sequence[Sequence[str]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, core in zip(given, cores, strict=False):
        pairs = zip(core[::-1], x.shape[::-1], strict=False)
        if x.ndim < len(core) or any(sizes.setdefault(axis, int(n)) != n for axis, n in pairs):
            raise ShapeError(
                f"an operand of shape {x.shape} does not fit the core dimensions {core} of {name}."
            )
    return sizes


def call(kernel: Callable[..., Any], function: Any, /, *args: Any, out: Any = (), **others: Any) -> Any:
    builder, name = function.gufunc_builder, function.__name__
    cores, inputs = [*builder.sin, *builder.sout], len(builder.sin)
    args = (*args, *(out if type(out) is tuple else () if out is None else [out]))
    if others or not inputs <= len(args) <= len(cores):
        raise UnsupportedError(f"fad traces {name} only with its inputs and outputs.", REWRITE)
    given = [*map(as_array, args[:inputs]), *map(writable, args[inputs:])]
    declared, sizes = _declared(function, given), _core_sizes(name, given, cores)
    outer = np.broadcast_shapes(
        *(x.shape[: x.ndim - len(core)] for x, core in zip(given, cores, strict=False))
    )
    count, shapes = math.prod(outer), [tuple(sizes[axis] for axis in core) for core in cores]
    rows = []
    for k, ((dtype, _), shape) in enumerate(zip(declared, shapes, strict=True)):
        value = ops.cast(given[k].atom, dtype) if k < len(given) else full(Type(shape, dtype), 0)
        rows.append(ops.reshape(ops.broadcast(value, outer + shape), (count, *shape)))

    def step(carry: list[Atom], slices: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        operands = [
            wrap(ops.reshape(x, x.shape or (1,)), Kind.ARRAY) if is_array else wrap(x)
            for x, (_, is_array) in zip(slices, declared, strict=True)
        ]
        for x in operands[:inputs]:
            x.cell.read_only = True
        kernel(*operands)
        return carry, [x.atom for x in operands[inputs:]]

    stacked = loop(step, [], rows, count)[1]
    results = [wrap(ops.reshape(x, outer + shape)) for x, shape in zip(stacked, shapes[inputs:], strict=True)]
    results[: len(given) - inputs] = map(write_out, given[inputs:], results)
    return canonical(results[0]) if len(results) == 1 else tuple(map(canonical, results))
