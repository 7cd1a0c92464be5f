"""The primitives that are not holomorphic: taking complex numbers apart, putting them together and conjugating."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.ops.elementwise import Cast, Pointwise, cast
from fad.ops.movement import or_zeros, plus, reshape
from fad.ops.window import Window, along, concatenate, window
from fad.tape import Atom, Const, Maybe, Primitive, Type, full
from fad.tape.dtypes import complex_of, real_of


class _OfComplex(Pointwise):
    """Linear over the real numbers."""

    cheap = True
    takes_complex = True

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return tangents[0] and self(tangents[0])


@dataclass(frozen=True)
class Part(_OfComplex):
    is_imaginary: bool

    def result(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape, real_of(inputs[0].dtype))

    def compute(self, *inputs: Any) -> Any:
        return inputs[0].imag if self.is_imaginary else inputs[0].real

    def simplify(self, *inputs: Atom) -> Atom | None:
        (z,), type = inputs, self.result(inputs[0].type)
        if isinstance(z.op, Complex):
            return z.operands[self.is_imaginary]
        if isinstance(z.op, Cast) and not z.operands[0].is_complex:
            return full(type, 0) if self.is_imaginary else cast(z.operands[0], type.dtype)
        if isinstance(z, Const) and z.fill is not None:
            return full(type, self.compute(z.data))
        return super().simplify(z)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        zero = full(cotangent.type, 0)
        return plus(total, from_parts(zero, -cotangent) if self.is_imaginary else from_parts(cotangent, zero))


@dataclass(frozen=True)
class Conjugate(_OfComplex):
    def result(self, *inputs: Type) -> Type:
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        return np.conjugate(inputs[0])

    def simplify(self, *inputs: Atom) -> Atom | None:
        return inputs[0].operands[0] if inputs[0].op == self else super().simplify(*inputs)

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, self(cotangent))

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        return (from_parts(real(inputs[0]), -imag(inputs[0])),)


@dataclass(frozen=True)
class Complex(Pointwise):
    """From its real and its imaginary part."""

    cheap = True

    def result(self, *inputs: Type) -> Type:
        assert inputs[0] == inputs[1] and inputs[0].dtype.kind == "f"
        return Type(inputs[0].shape, complex_of(inputs[0].dtype))

    def compute(self, *inputs: Any) -> Any:
        z = np.empty(inputs[0].shape, complex_of(inputs[0].dtype))
        z.real, z.imag = inputs
        return z

    def tangent(self, tangents: Sequence[Maybe], out: Atom, *inputs: Atom) -> Maybe:
        return self(*(or_zeros(tangent, inputs[0].type) for tangent in tangents))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        return plus(total, -imag(cotangent) if i else real(cotangent))


def real(z: Atom) -> Atom:
    return Part(False)(z) if z.is_complex else z


def imag(z: Atom) -> Atom:
    return Part(True)(z) if z.is_complex else full(z.type, 0)


def parts(z: Atom) -> tuple[Atom, Atom]:
    return real(z), imag(z)


def from_parts(x: Atom, y: Atom) -> Atom:
    return Complex()(x, y)


def conj(z: Atom) -> Atom:
    return Conjugate()(z) if z.is_complex else z


def conjugates(values: Sequence[Maybe]) -> list[Maybe]:
    return [z and conj(z) for z in values]


def partwise(function: Callable[[Atom], Atom], z: Atom) -> Atom:
    """`function` of a real array, or of both parts of a complex one."""
    return from_parts(*map(function, parts(z))) if z.is_complex else function(z)


def scaled(z: Atom, factor: Atom | float) -> Atom:
    """Times a real factor, in two products rather than four."""
    return partwise(lambda part: factor * part, z)


def apart(atoms: Sequence[Atom]) -> list[Atom]:
    """With two parts in the place of each complex value."""
    return [part for x in atoms for part in (parts(x) if x.is_complex else [x])]


def together(atoms: Sequence[Atom], models: Sequence[Atom]) -> list[Atom]:
    """Undoes `apart(models)`."""
    rest = iter(atoms)
    return [from_parts(next(rest), next(rest)) if x.is_complex else next(rest) for x in models]


def as_complex(x: Atom) -> Atom:
    return cast(x, complex_of(x.dtype))


Atom.operations["real"] = real


# ---- NumPy's layout, in which the two parts lie side by side


def interleaved(z: Atom) -> Atom:
    """The parts along a new last axis."""
    pieces = [reshape(x, (*x.shape, 1)) for x in parts(z)]
    if isinstance(pieces[0].op, Window):
        whole = pieces[0].operands[0]
        if whole.shape == (*z.shape, 2) and all(
            x.op == Window(along(whole.shape, z.ndim, range(k, k + 1))) and x.operands[0] is whole
            for k, x in enumerate(pieces)
        ):
            return whole
    return concatenate(pieces, z.ndim)


def from_interleaved(pairs: Atom) -> Atom:
    piece = lambda k: window(pairs, along(pairs.shape, pairs.ndim - 1, range(k, k + 1)))
    return from_parts(reshape(piece(0), pairs.shape[:-1]), reshape(piece(1), pairs.shape[:-1]))


@dataclass(frozen=True)
class Reinterpret(Primitive):
    """The same memory as pairs of floats, or as complex numbers. It stands only at the ends of a finished tape."""

    foldable = False
    takes_complex = True

    def result(self, *inputs: Type) -> Type:
        ((shape, dtype),) = inputs
        return Type((*shape, 2), real_of(dtype)) if dtype.kind == "c" else Type(shape[:-1], complex_of(dtype))

    def compute(self, *inputs: Any) -> Any:
        (x,) = inputs
        shape, dtype = self.result(Type(x.shape, x.dtype))
        return np.ascontiguousarray(x).view(dtype).reshape(shape)
