"""The elementwise primitive, and the few rows of its table that all derivative rules rest on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fad import config
from fad.errors import UnsupportedDTypeError
from fad.loops.arrays import Array, Lowering
from fad.loops.exprs import apply
from fad.ops.movement import Broadcast, Rowwise, broadcast
from fad.ops.movement import plus as plus
from fad.tape import BOOL, Atom, Const, Maybe, Type, emit, full
from fad.tape.dtypes import HALVES, SINGLE
from fad.tape.sizes import Size, as_atom, broadcast_shapes, is_same_shape

Operand = Atom | complex
Partial = Callable[..., Operand]


class Pointwise(Rowwise):
    """Each element of the result depends on the same element of each input, and all have one shape."""

    def simplify(self, *inputs: Atom) -> Atom | None:
        """Computes before broadcasting rather than after."""
        shape = inputs[0].shape
        if not shape:
            return None
        smaller = []
        for x in inputs:
            if isinstance(x, Const) and x.data.ndim == 0:
                smaller.append(x if not x.shape else Const(x.data, ()))
            elif isinstance(x.op, Broadcast):
                smaller.append(x.operands[0])  # type: ignore[arg-type]
            else:
                return None
        common = np.broadcast_shapes(*(x.shape for x in smaller))
        if common == shape:
            return None
        return broadcast(self(*(broadcast(x, common) for x in smaller)), shape)


@dataclass(frozen=True, eq=False)
class Elementwise(Pointwise):
    """One row of the table of elementwise operations.

    `partials` has, for each input, a function of (result, *inputs) that gives the derivative by
    that input. It serves both modes; a row without any is piecewise constant.
    The back ends compute `native`: one of their basic operations, or a C library function. A row
    may instead have an `expansion` into other rows, which returns None where it does not apply.
    """

    label: str = field(repr=False)
    function: Callable[..., Any] = field(repr=False)
    partials: tuple[Partial | None, ...] = field(repr=False)
    weight: int = field(repr=False)  # roughly its cost in vector instructions
    native: str = field(repr=False)
    expansion: Callable[..., Atom | None] | None = field(repr=False)
    shortcut: Callable[..., Atom | None] | None = field(repr=False)  # an exact simplification
    is_test: bool = field(repr=False)
    takes_complex: bool = field(default=False, repr=False)

    @property
    def name(self) -> str:
        return self.label

    @property
    def cheap(self) -> bool:  # type: ignore[override]
        return self.weight < 10

    @property
    def takes_half(self) -> bool:  # type: ignore[override]
        return self is where

    def __call__(self, *operands: Operand) -> Atom:
        """Numbers take the dtype of the last array, and shapes are broadcast. Floats beside complex numbers join them."""
        atoms = [x for x in operands if isinstance(x, Atom)]
        if Size in map(type, operands):
            return self(*(cast(as_atom(x), atoms[-1].dtype) if type(x) is Size else x for x in operands))
        shape = atoms[0].shape
        if not all(x.shape is shape or is_same_shape(x.shape, shape) for x in atoms):
            shape = broadcast_shapes(*(x.shape for x in atoms))
        like = Type(shape, atoms[-1].dtype)
        if (dtype := next((x.dtype for x in atoms if x.is_complex), None)) is not None:
            like = Type(shape, dtype)
            operands = tuple(cast(x, dtype) if isinstance(x, Atom) and x.is_float else x for x in operands)
        inputs = [broadcast(x, shape) if isinstance(x, Atom) else full(like, x) for x in operands]
        if dtype is not None and self.label in COMPLEX_FORMS:
            return COMPLEX_FORMS[self.label](*inputs)
        return emit(self, *inputs)[0]

    def result(self, *inputs: Type) -> Type:
        last = inputs[-1]
        condition = [Type(last.shape, BOOL)] if self is where else []
        assert list(inputs) == condition + [last] * (len(inputs) - len(condition)), (self.label, inputs)
        return Type(last.shape, BOOL) if self.is_test else last

    def compute(self, *inputs: Any) -> Any:
        return self.function(*inputs)

    def simplify(self, *inputs: Atom) -> Atom | None:
        simpler = self.shortcut(*inputs) if self.shortcut else None
        return simpler or super().simplify(*inputs)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        result = self.expansion(*inputs) if self.expansion else None
        return None if result is None else (result,)

    def differentiable(self, active: Sequence[bool], outputs: Sequence[Atom]) -> Sequence[bool]:
        return [outputs[0].is_inexact and any(a and p for a, p in zip(active, self.partials, strict=False))]

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        total = None
        for i, tangent in enumerate(tangents):
            if tangent is not None:
                total = self.adjoint(i, total, tangent, out, *inputs)
        return total

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        partial = self.partials[i]
        return total if partial is None else plus(total, times(cotangent, partial(out, *inputs)))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        dtype = BOOL if self.is_test else inputs[-1].dtype
        return Array(
            inputs[0].shape, apply(self.native, dtype, *(x.expr for x in inputs), weight=self.weight)
        )


ROWS: dict[str, Elementwise] = {}
COMPLEX_FORMS: dict[str, Callable[..., Atom]] = {}  # by a row's name; filled by fad.ops.complex.table


def row(
    name: str,
    *partials: Partial | None,
    function: Callable[..., Any] | None = None,
    weight: int = 1,
    native: str | None = None,
    expansion: Callable[..., Atom | None] | None = None,
    shortcut: Callable[..., Atom | None] | None = None,
    is_test: bool = False,
    takes_complex: bool = False,
) -> Elementwise:
    """Adds an operation. If NumPy has a ufunc of this name, that ufunc can then be traced."""
    function = function or getattr(np, name)
    ROWS[name] = Elementwise(
        name, function, partials, weight, native or name, expansion, shortcut, is_test, takes_complex
    )
    Atom.operations[name] = ROWS[name]
    return ROWS[name]


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: np.dtype
    cheap = True
    takes_complex = takes_half = True

    def result(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape, self.dtype)

    def compute(self, *inputs: Any) -> Any:
        return inputs[0].astype(self.dtype)

    def simplify(self, *inputs: Atom) -> Atom | None:
        (x,) = inputs
        if self.dtype in HALVES and x.op == Cast(SINGLE) and x.operands[0].dtype == self.dtype:
            return x.operands[0]
        return super().simplify(x)

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        assert tangents[0] is not None
        return cast(tangents[0], self.dtype)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        share = cotangent if inputs[0].is_complex else Atom.operations["real"](cotangent)
        return plus(total, cast(share, inputs[0].dtype))

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        weight = 4 if self.dtype in HALVES else 1
        return Array(inputs[0].shape, apply("cast", self.dtype, inputs[0].expr, weight=weight))


def cast(x: Atom, dtype: np.dtype) -> Atom:
    if x.is_complex and dtype == BOOL:
        return ROWS["not_equal"](x, 0)
    if x.is_complex and np.dtype(dtype).kind != "c":
        raise UnsupportedDTypeError(
            f"a {x.type} is used where {np.dtype(dtype)} is needed, which would drop its imaginary part.",
            "Take its .real or its abs, or make the destination complex.",
        )
    return x if x.dtype == dtype else Cast(np.dtype(dtype))(x)


Atom.operations["cast"] = cast


def _known_side(condition: Atom, yes: Atom, no: Atom) -> Atom | None:
    if condition.fill is not None:
        return yes if condition.fill else no
    if yes.key == no.key:
        return yes
    # In a loop, `total + x if c else total` stays a plain sum.
    for more, total, flip in ((yes, no, 1), (no, yes, -1)) if yes.depth > 0 and not yes.shape else ():
        if more.op is ROWS["add"] and more.operands[0] is total and more.is_float:
            return total + where(condition, *(more.operands[1], -0.0)[::flip])
    return None


where = row(
    "where",
    None,
    lambda out, c, a, b: cast(c, out.dtype),
    lambda out, c, a, b: cast(~c, out.dtype),
    shortcut=_known_side,
    takes_complex=True,
)


def _zero_wins(a: Any, b: Any) -> Any:
    return np.where((a == 0) | (b == 0), a.dtype.type(0), a * b)


def _plain_if_safe(a: Atom, b: Atom) -> Atom | None:
    for x, other in ((a, b), (b, a)):
        if x.fill == 0:
            return x
        if x.fill is not None and math.isfinite(x.fill):
            return other * x
    return a * b if a is b else None


# The product of the chain rule. It is differentiated as an ordinary product: written with `where`,
# it would lose second derivatives wherever a factor is 0.
strong_multiply = row(
    "strong_multiply",
    lambda out, a, b: b,
    lambda out, a, b: a,
    function=_zero_wins,
    weight=2,
    shortcut=_plain_if_safe,
)


def zero_wins() -> bool:
    """Whether a derivative rule that is emitted here lets a zero factor win."""
    return config.current.get().strong_zero


def _split_scale(x: Atom) -> tuple[Any, Atom]:
    """A constant, and what it is multiplied by."""
    if x.op is ROWS["negative"]:
        scale, rest = _split_scale(x.operands[0])
        return (1, x) if rest is x.operands[0] else (-scale, rest)
    for scale, rest in (x.operands, x.operands[::-1]) if x.op is ROWS["multiply"] else ():
        if scale.fill is not None:
            return scale.fill, rest
    return 1, x


def _doubled_for_free(x: Atom) -> Atom | None:
    """The slope of a square is 2 * x. Its 2 costs nothing if the other factor is scaled already, or is broadcast."""
    scale, rest = _split_scale(x)
    is_free = rest is not x or x.fill is not None or isinstance(x.op, Broadcast)
    return rest * (2 * scale) if is_free and max(abs(scale), abs(x.fill or 0)) < 2.0**100 else None


def times(a: Atom, factor: Operand) -> Atom:
    """The product that derivative rules use: zero if either factor is, even against inf or NaN."""
    if isinstance(factor, Atom):
        mask = factor.operands[0] if isinstance(factor.op, Broadcast) else factor
        if isinstance(mask.op, Cast) and mask.operands[0].dtype == BOOL:
            return where(broadcast(mask.operands[0], factor.shape), a, 0)
        scale, rest = _split_scale(factor)
        if scale == 2 and (doubled := _doubled_for_free(a)) is not None:
            a, factor = doubled, rest
    return strong_multiply(a, factor) if zero_wins() else a * factor
