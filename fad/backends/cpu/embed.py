"""A compiled program as a function that numba's own `@njit` code can call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic, overload

from fad.backends.cpu import codegen
from fad.backends.cpu.native import Native
from fad.backends.llvm import BYTES, F64, I64, i64
from fad.capture.state.script import listed
from fad.tape import Type

_ON_STACK = 16 * 1024  # scratch memory up to this size needs no allocation

_ALWAYS = "np.isfinite(0.0)"  # true, though numba does not take what follows for dead code

# numba's code holds bare addresses, and does not say when it goes.
_kept_for_good: list[Any] = []


@dataclass(frozen=True)
class Parameter:
    """One argument of the njit function: a leaf, or a flat tuple of them. With no leaves it is static."""

    leaves: Sequence[tuple[str, Type, bool]]  # a name for messages, the type, and whether it is an array
    is_tuple: bool
    static: Any = None


def _misfit(given: Any, type: Type, is_array: bool) -> type[Exception] | None:
    """The error for a leaf of this numba type, if no value of it can fit."""
    if not is_array:
        is_number = (
            isinstance(given, types.Integer | types.Boolean)
            or (isinstance(given, types.Float) and type.dtype.kind in "fc")
            or (isinstance(given, types.Complex) and type.dtype.kind == "c")
        )
        return None if is_number else TypeError
    if not isinstance(given, types.Array) or given.dtype != numba.from_dtype(type.dtype):
        return TypeError
    return None if given.ndim == len(type.shape) else ValueError


def _runner(program: Native, fixed: Sequence[np.ndarray], scalars: Sequence[Type | None]) -> Any:
    """`run(inputs, result arrays, heap)` gives (status, *scalar results). `fixed` follow the inputs."""
    address = program.code.address(codegen.ENTRY)
    returned = [numba.from_dtype(type.dtype) for type in scalars if type]

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        def pointer(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, b, value).data
            return cgutils.alloca_once_value(b, context.get_value_as_data(b, kind, value))

        inputs, arrays = (
            [*map(pointer, signature.args[k], cgutils.unpack_tuple(b, arguments[k]))] for k in (0, 1)
        )
        cells = [cgutils.alloca_once(b, context.get_data_type(kind)) for kind in returned]
        places = iter(arrays), iter(cells)
        known = [i64(array.ctypes.data).inttoptr(BYTES) for array in fixed]
        pointers = [*inputs, *known, *(next(places[type is not None]) for type in scalars)]
        table = cgutils.alloca_once(b, BYTES, len(pointers) + 1)
        for k, value in enumerate(pointers):
            b.store(b.bitcast(value, BYTES), b.gep(table, [i64(k)]))
        if program.scratch_bytes <= _ON_STACK:
            scratch = cgutils.alloca_once(b, I64, program.scratch_bytes // 8 + 1)
        else:
            scratch = pointer(signature.args[2], arguments[2])
        # Declared as such, so that numba does not keep a caller with `cache=True` for another process.
        entry = b.bitcast(context.add_dynamic_addr(b, address, info="fad"), codegen.SIGNATURE.as_pointer())
        status = b.call(entry, [table, b.bitcast(scratch, BYTES), cgutils.alloca_once(b, F64)])
        values = [
            context.get_data_as_value(b, kind, b.load(cell))
            for kind, cell in zip(returned, cells, strict=True)
        ]
        return context.make_tuple(b, signature.return_type, [status, *values])

    @intrinsic
    def run(typing: Any, inputs: Any, results: Any, heap: Any) -> Any:
        return types.Tuple([types.int32, *returned])(inputs, results, heap), emit

    return run


class _Source:
    """Generated Python for numba. Names, messages and values enter it only as numbered globals."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {"np": np}

    def constant(self, value: Any) -> str:
        self.globals[f"c{len(self.globals)}"] = value
        return f"c{len(self.globals) - 1}"

    def failure(self, condition: str, error: type[Exception], message: str) -> str:
        return f"if {condition}: raise {self.constant(error)}({self.constant(message)})"

    def function(self, count: int, lines: Sequence[str]) -> Any:
        header = f"def compiled({', '.join(f'a{i}' for i in range(count))}):"
        exec(compile("\n    ".join([header, *lines]), "<fad as_numba>", "exec"), self.globals)
        return self.globals.pop("compiled")


def _read_inputs(
    source: _Source, parameters: Sequence[Parameter], given: Sequence[Any]
) -> tuple[list[str], list[str] | None]:
    """Lines that check the arguments, and an expression for each leaf; None if their types can never fit."""
    lines, leaves = [], []
    for i, (parameter, kind) in enumerate(zip(parameters, given, strict=True)):
        kinds = list(kind) if parameter.is_tuple and isinstance(kind, types.BaseTuple) else [kind]
        if not parameter.leaves:
            if isinstance(parameter.static, str | int | float):
                message = f"argument {i} is static, and must be {parameter.static!r} as in the example"
                lines.append(
                    source.failure(f"a{i} != {source.constant(parameter.static)}", ValueError, message)
                )
            continue
        if parameter.is_tuple != isinstance(kind, types.BaseTuple) or len(kinds) != len(parameter.leaves):
            form = (
                f"a flat tuple of {len(parameter.leaves)} leaves"
                if parameter.is_tuple
                else "one array or number"
            )
            return [source.failure(_ALWAYS, TypeError, f"argument {i} must be {form}")], None
        for k, ((name, type, is_array), own) in enumerate(zip(parameter.leaves, kinds, strict=True)):
            leaf, message = (
                f"a{i}[{k}]" if parameter.is_tuple else f"a{i}",
                f"{name} must be {type} as in the example",
            )
            if error := _misfit(own, type, is_array):
                return [source.failure(_ALWAYS, error, f"{message}, not {own}")], None
            if is_array:
                lines.append(source.failure(f"{leaf}.shape != {type.shape}", ValueError, message))
                leaves.append(leaf if own.layout == "C" and own.aligned else f"{leaf}.copy()")
            else:
                leaves.append(f"{source.constant(numba.from_dtype(type.dtype))}({leaf})")
    return lines, leaves


def as_numba(
    program: Native,
    parameters: Sequence[Parameter],
    fixed: Sequence[np.ndarray],
    results: Sequence[tuple[Type, bool]],
    is_tuple: bool,
    errors: Mapping[int, tuple[type[Exception], str]],
) -> Any:
    """`results` are each result's type and whether it is an array. `errors` are by the program's status."""
    _kept_for_good.append((program, fixed))
    run = _runner(program, fixed, [None if is_array else type for type, is_array in results])

    def implementation(*given: Any) -> Any:
        source = _Source()
        lines, leaves = _read_inputs(source, parameters, given)
        arrays = [j for j, (_, is_array) in enumerate(results) if is_array]
        for j in arrays:
            lines.append(
                f"r{j} = np.empty({results[j][0].shape}, {source.constant(results[j][0].dtype.type)})"
            )
        scalars = [j for j in range(len(results)) if j not in arrays]
        heap = f"np.empty({program.scratch_bytes}, np.uint8)" if program.scratch_bytes > _ON_STACK else "None"
        named = lambda numbers: listed(f"r{j}" for j in numbers)
        # After a misfit the call is never reached, but numba still takes the result's type from it.
        lines.append(
            f"status, {named(scalars)} = {source.constant(run)}(({listed(leaves or ())}), ({named(arrays)}), {heap})"
        )
        lines += [source.failure(f"status == {status}", *error) for status, error in errors.items()]
        lines.append(f"return ({named(range(len(results)))})" if is_tuple else "return r0")
        return source.function(len(parameters), lines)

    source, names = _Source(), ", ".join(f"a{i}" for i in range(len(parameters)))
    stub = source.function(len(parameters), ["raise NotImplementedError"])
    overload(stub)(source.function(len(parameters), [f"return {source.constant(implementation)}({names})"]))
    return numba.njit(nogil=True)(
        source.function(len(parameters), [f"return {source.constant(stub)}({names})"])
    )
