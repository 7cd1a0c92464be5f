"""The globals and closure cells of a numba function, which keep the values that they had when numba compiled it.

numba's typed IR records which object each name stood for. It does not record an array's contents or a module's
attributes, and a function from numba's cache has no IR. There the compiled code is run, to see that it agrees.
"""

from __future__ import annotations

import re
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from fad.capture.state import origins
from fad.capture.state.origins import Origin
from fad.capture.state.values import inside, mapped
from fad.capture.state.watcher import Watcher
from fad.errors import UnsupportedError
from fad.tape import current
from fad.tape.dtypes import checked_dtype, dtype_kind, float_limits
from fad.trace.trace import suspended
from fad.trace.tracer import Tracer

_CONSTANT = re.compile(
    r"(?m)^@\.const\.array\S* .*? constant (.*?), align|(?:double|float|i64|,) (-?\d\.\d+e\S\d+|0x[0-9A-F]+|-?\d{1,9})\b"
)
_OPTIONS = origins.names("boundscheck error_model fastmath parallel")
_MOST_COPIED = 10**6  # bytes. numba keeps only the address of a larger array, or of one with gaps


@dataclass(frozen=True)
class Frozen:
    function: types.FunctionType  # the Python function, with globals and cells of its own
    doubtful: list[str]  # the names whose values may not be those that numba has
    unchecked: list[Any] = field(default_factory=list)  # the compilations whose constants may be others


_known: weakref.WeakKeyDictionary[Any, tuple[tuple[int, ...], dict[Any, Frozen]]] = (
    weakref.WeakKeyDictionary()
)


def _compilations(dispatcher: Any) -> tuple[int, ...]:
    return tuple(result.fndesc.uid for result in dispatcher.overloads.values())


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_copied(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.forc and value.nbytes <= _MOST_COPIED


def _is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and origins.of_namespace(vars(value)) is Origin.USER


def _snapshot(value: Any, names: set[str], above: tuple[Any, ...] = ()) -> Any:
    if _is_users_module(value) and value not in above:
        twin = types.ModuleType(value.__name__)
        vars(twin).update(vars(value))
        for name in names & vars(value).keys():
            setattr(twin, name, _snapshot(vars(value)[name], names, (*above, value)))
        return twin
    return mapped(lambda item: item.copy("K") if _is_copied(item) else item, value)


def _holds_data(value: Any, names: set[str]) -> bool:
    """Whether numba has read more of this than which object it is."""
    if _is_users_module(value):
        return any(not callable(vars(value)[name]) for name in names & vars(value).keys())
    return any(map(_is_copied, inside(value)))


def _recorded(result: Any) -> dict[str, Any]:
    blocks = getattr(result.type_annotation, "blocks", {}).values()
    sources: Iterator[Any] = (vars(statement).get("value") for block in blocks for statement in block.body)
    return {x.name: x.value for x in sources if type(x).__name__ in ("Global", "FreeVar")}


def _refuse(function: Any, names: list[str], how: str) -> NoReturn:
    raise UnsupportedError(
        f"{function.__name__} reads {', '.join(sorted(names))}, which {how} since numba compiled it. "
        "numba keeps the old value, and fad cannot tell what that is.",
        f"Pass the value as an argument, or call {function.__name__}.recompile() after the change.",
    )


def _freeze(function: types.FunctionType, results: list[Any], may_compile: bool) -> Frozen:
    code, names = function.__code__, set(_names(function.__code__))
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    values = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    values |= {name: cell.cell_contents for name, cell in cells.items()}
    records, doubtful = [_recorded(result) for result in results], []
    for name, present in values.items():
        found = [record[name] for record in records if name in record] + [present] * may_compile or [present]
        if any(
            x is not found[0] and not (type(x) in (int, float) and repr(x) == repr(found[0])) for x in found
        ):
            _refuse(function, [name], "has changed")
        is_missing = not callable(present) and not isinstance(present, types.ModuleType)
        is_missing &= any(name not in record for record in records)
        if is_missing or _holds_data(found[0], names):
            doubtful.append(name)
        values[name] = _snapshot(found[0], names)
    kept = {key: x for key, x in function.__globals__.items() if key.startswith("__")}
    closure = tuple(types.CellType(values[name]) for name in cells)
    twin = types.FunctionType(code, kept | values, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    return Frozen(twin, doubtful, list(results) if doubtful else [])


def of_stencil(stencil: Any) -> types.FunctionType:
    """The kernel, which numba has read when it was decorated."""
    function = stencil.kernel_ir.func_id.func
    twin = _freeze(function, [types.SimpleNamespace(type_annotation=stencil.kernel_ir)], False)
    if twin.doubtful:
        raise UnsupportedError(
            f"the stencil {function.__name__} reads {', '.join(twin.doubtful)}, of which numba may keep an older copy.",
            "Pass it as an argument, and name it in `standard_indexing`.",
        )
    return twin.function


def _signature(dispatcher: Any, args: tuple[Any, ...]) -> Any:
    """The compiled signature that numba would pick for arguments like these, if there is one."""

    def example(x: Any) -> Any:
        return x.as_plain(np.zeros((2,) * x.ndim, x.dtype)) if type(x) is Tracer else x

    try:
        with suspended():
            wanted = tuple(map(dispatcher.typeof_pyval, mapped(example, args)))
    except (AttributeError, TypeError, ValueError):
        return None
    return wanted if wanted in dispatcher.overloads else None


def frozen(watcher: Watcher, dispatcher: Any, args: tuple[Any, ...]) -> Frozen:
    """The function as numba has it. Until numba compiles it, its globals are those of the moment."""
    compilations = _compilations(dispatcher)
    watcher.asked(_state, dispatcher)
    if not compilations:
        return Frozen(dispatcher.py_func, [])
    if _known.get(dispatcher, (None,))[0] != compilations:
        _known[dispatcher] = compilations, {}
    by_signature, signature = _known[dispatcher][1], _signature(dispatcher, args)
    if signature not in by_signature:
        overloads = dispatcher.overloads
        results = list(overloads.values()) if signature is None else [overloads[signature]]
        may_compile = signature is None and getattr(dispatcher, "_can_compile", False)
        by_signature[signature] = _freeze(dispatcher.py_func, results, may_compile)
    return by_signature[signature]


def _state(dispatcher: Any) -> str:
    return str(_compilations(dispatcher))


def plain_values(watcher: Watcher, values: Any) -> Any:
    """Copies of this call's values, or None inside a compiled loop."""
    if (
        watcher.trace.assume_valid
        or current().depth
        or any(type(x) is Tracer and x.atom.depth > 0 for x in inside(values))
    ):
        return None
    return mapped(lambda x: x.plain_copy(watcher.trace.peek(x.atom)) if type(x) is Tracer else x, values)


def _constants(result: Any) -> set[str]:
    """The numbers and the arrays' contents in a compilation's LLVM code."""
    return set(_CONSTANT.findall(str(result.library._get_module_for_linking())))


def compare_constants(compiled: Any, twin: Frozen) -> None:
    """For where there are no values to run numba's code on. Has numba compile the twin, and compares the code."""
    import numba

    while twin.unchecked:
        old = twin.unchecked[-1]
        options = {} if hasattr(compiled, "py_func") else {"error_model": "numpy"}
        options |= {k: v for k, v in getattr(compiled, "targetoptions", {}).items() if k in _OPTIONS}
        with suspended():
            new = numba.njit(old.signature, **options)(twin.function).overloads[old.signature.args]
        if not _constants(new) <= _constants(old):
            _refuse(compiled, twin.doubtful, "seems to have changed")
        twin.unchecked.pop()


def confirm(watcher: Watcher, compiled: Any, given: Any, outcome: Any, twin: Frozen) -> None:
    """Refuses unless numba's code, on the arguments `given`, has the `outcome`: the result, and the arguments."""
    traced = plain_values(watcher, outcome)
    if given is None or traced is None or watcher.trace.volatile:
        compare_constants(compiled, twin)
        return
    with suspended():
        actual = compiled(*given[0], **given[1]), given
    for a, b in zip(inside(traced), inside(actual), strict=False):
        a, b = np.asarray(a), np.asarray(b)
        if dtype_kind(a.dtype) in "biufc" and dtype_kind(b.dtype) in "biufc":
            slack = float_limits(checked_dtype(b.dtype)).eps ** 0.5 if dtype_kind(b.dtype) in "fc" else 0
            scale = np.max(np.abs(b[np.isfinite(b)] + 0.0), initial=0)
            if a.shape != b.shape or not np.allclose(a, b, 0, slack * scale, equal_nan=True):
                _refuse(compiled, twin.doubtful, "seems to have changed")
