"""Numbers whose type depends on values, as that of `max(0, x)` does.

One is traced as a float, so that one program serves whichever operand wins. It keeps the call that made
it. Where the type could show, that call is repeated with branches, which gives the type that Python would.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.ops import table
from fad.tape import BOOL, FLOAT, INDEX, Atom, constant
from fad.tape.dtypes import dtype_kind
from fad.trace.lifting import wrap
from fad.trace.trace import assume
from fad.trace.tracer import FUNCTIONS, Kind, Tracer

# For Python's numbers these raise where NumPy's give inf or NaN.
_PARTIAL = (operator.truediv, operator.floordiv, operator.mod, operator.pow)
_LOGICAL = (operator.and_, operator.or_, operator.xor)


@dataclass(frozen=True)
class Undecided:
    function: Callable[..., Any]
    operands: Sequence[Any]
    is_int: Atom


def is_undecided(value: Any) -> bool:
    return type(value) is Tracer and value.undecided is not None


def left_open(result: Tracer, function: Callable[..., Any], operands: Sequence[Any], is_int: Atom) -> Tracer:
    """`result`, which stands for `function(*operands)`. Inside a compiled loop no branch could decide it."""
    if result.atom.depth > 0:
        return result
    marked = wrap(result.atom, result.kind)
    marked.undecided = Undecided(function, operands, is_int)
    return marked


def decided(value: Any) -> Any:
    """`value` with the type that it has on this call, under guards."""
    if not is_undecided(value):
        return value
    done: dict[int, Any] = {}
    pending = [value]  # a long sum would overflow Python's stack
    while pending:
        call = pending[-1].undecided
        waiting = [x for x in call.operands if is_undecided(x) and id(x) not in done]
        if waiting:
            pending += waiting
        elif (key := id(pending.pop())) not in done:
            done[key] = call.function(*(done.get(id(x), x) for x in call.operands))
    return done[id(value)]


FUNCTIONS[Tracer.decided] = decided


def is_int(value: Any) -> Atom:
    """Whether the plain function holds integers or bools here."""
    return value.undecided.is_int if is_undecided(value) else constant(dtype_kind(_dtype(value)) not in "fc")


def _dtype(value: Any) -> np.dtype:
    return value.dtype if isinstance(value, Tracer | np.ndarray | np.generic) else np.dtype(type(value))


def _is_double(value: Any) -> bool:
    """Whether this makes a result NumPy's float64, whatever the other numbers are."""
    if type(value) is Tracer:
        return value.kind is not Kind.NUMBER and value.dtype == FLOAT and value.undecided is None
    return isinstance(value, np.ndarray | np.generic) and value.dtype == FLOAT


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (type(value) is Tracer and value.kind is Kind.ARRAY)


def _may_be_int(operation: Any) -> bool:
    if isinstance(operation, np.ufunc):
        return any(loop[-1] == INDEX.char for loop in operation.types)
    return operation is not operator.truediv


def apply(operation: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`function(*operands)`, which carries out `operation` on numbers and arrays, some of them undecided."""
    is_operator = getattr(operation, "__module__", None) == "_operator"
    dtypes = set(map(_dtype, operands))
    takes_bools = operation in _LOGICAL or not is_operator
    has_bool = any(is_undecided(x) and x.dtype == BOOL for x in operands)
    if not dtypes <= {FLOAT, INDEX, BOOL} or (has_bool and not takes_bools):
        return function(*map(decided, operands))

    def plainly(*operands: Any) -> Any:
        return function(*(wrap(x.atom, x.kind) if is_undecided(x) else x for x in operands))

    is_elementwise = is_operator or isinstance(operation, np.ufunc)
    if is_elementwise and any(map(_is_double, operands)):
        return plainly(*operands)
    # A mask or an index array beside the numbers does not settle the result's dtype.
    numbers = [x for x in operands if is_undecided(x) or _dtype(x) != BOOL]
    all_ints = functools.reduce(operator.and_, map(is_int, numbers), constant(_may_be_int(operation)))
    has_array = any(map(_is_array, operands))
    if has_array and dtypes != {BOOL} and all_ints.depth <= 0 and assume(all_ints, "a dtype"):
        return function(*map(decided, operands))
    result = plainly(*operands)
    if has_array or type(result) is not Tracer or result.atom.depth > 0:
        return result
    if result.kind is Kind.ARRAY:
        return function(*map(decided, operands)) if assume(all_ints, "a dtype") else result
    if operation in _PARTIAL and not assume(table.isfinite(result.atom), "whether a number is finite"):
        return function(*map(decided, operands))
    return left_open(result, function, operands, all_ints)
