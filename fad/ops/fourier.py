"""The discrete Fourier transform along one axis, as one linear primitive."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fad.loops.arrays import Array, Lowering
from fad.loops.statements import Routine
from fad.ops.complex.parts import conj, from_interleaved, interleaved, scaled
from fad.ops.elementwise import where
from fad.ops.movement import Linear, iota, plus, reshape
from fad.ops.table import equal
from fad.tape import Atom, Maybe, Primitive, Type, full
from fad.tape.dtypes import complex_of, real_of

_CHUNK_WORK = 400_000  # scalar operations that pay for one more call, which makes its plan anew
_MOST_CHUNKS = 8


class Way(enum.Enum):
    """The values are the names of NumPy's functions."""

    FORWARD = "fft"
    BACKWARD = "ifft"
    OF_REAL = "rfft"  # forward, to the first n // 2 + 1 frequencies
    TO_REAL = "irfft"  # backward, from those

    def __str__(self) -> str:
        return self.value

    def length(self, n: int) -> int:
        """Of the result."""
        return n // 2 + 1 if self is Way.OF_REAL else n

    def compute(self, x: np.ndarray, n: int, axis: int) -> np.ndarray:
        is_forward = self in (Way.FORWARD, Way.OF_REAL)
        return getattr(np.fft, self.value)(x, n, axis, "backward" if is_forward else "forward")


@dataclass(frozen=True)
class Fourier(Linear):
    """Of length n, and not scaled in either direction."""

    way: Way
    n: int
    axis: int
    cheap = takes_half = False

    def result(self, *inputs: Type) -> Type:
        ((shape, dtype),) = inputs
        assert shape[self.axis] == (self.n // 2 + 1 if self.way is Way.TO_REAL else self.n)
        assert (dtype.kind == "f") == (self.way is Way.OF_REAL)
        dtype = real_of(dtype) if self.way is Way.TO_REAL else complex_of(dtype)
        return Type((*shape[: self.axis], self.way.length(self.n), *shape[self.axis + 1 :]), dtype)

    def compute(self, *inputs: Any) -> Any:
        return self.way.compute(inputs[0], self.n, self.axis)

    def _weighted(self, spectrum: Atom, paired: float) -> Atom:
        """Its conjugate, with a factor on each frequency that also stands for its negative."""
        k = iota(spectrum.shape, self.axis)
        one = full(Type((), real_of(spectrum.dtype)), 1)
        return scaled(conj(spectrum), where(equal(k, 0) | equal(2 * k, self.n), one, paired))

    def adjoint(self, i: int, total: Maybe, cotangent: Atom, out: Atom, *inputs: Atom) -> Maybe:
        if self.way is Way.OF_REAL:
            return plus(total, replace(self, way=Way.TO_REAL)(self._weighted(cotangent, 0.5)))
        if self.way is Way.TO_REAL:
            return plus(total, self._weighted(replace(self, way=Way.OF_REAL)(cotangent), 2))
        return plus(total, self(cotangent))  # the matrix is symmetric

    def batched(self, size: int, mapped: Sequence[bool], *inputs: Atom) -> Atom:
        return replace(self, axis=self.axis + 1)(*inputs)

    def expand(self, *inputs: Atom) -> Sequence[Atom] | None:
        (x,), (shape, dtype) = inputs, self.result(inputs[0].type)
        outer, inner = math.prod(shape[: self.axis]), math.prod(shape[self.axis + 1 :])
        lines = reshape(
            interleaved(x) if x.is_complex else x, (outer, x.shape[self.axis], inner, 1 + x.is_complex)
        )
        y = Transform(self.way, self.n)(lines)
        return (from_interleaved(reshape(y, (*shape, 2))) if dtype.kind == "c" else reshape(y, shape),)


@dataclass(frozen=True)
class Transform(Primitive, Routine):
    """`Fourier` along the second of four axes. The last holds a real number, or the two parts of a complex one.

    As a routine it takes and gives arrays of three axes: the lines, their elements, and the parts of those.
    """

    way: Way
    n: int
    label = "fft"

    def result(self, *inputs: Type) -> Type:
        (((outer, _, inner, _), dtype),) = inputs
        return Type((outer, self.way.length(self.n), inner, 1 if self.way is Way.TO_REAL else 2), dtype)

    def compute(self, *inputs: Any) -> Any:
        x = np.ascontiguousarray(inputs[0])
        numbers = x if self.way is Way.OF_REAL else x.view(complex_of(x.dtype))
        return np.ascontiguousarray(self.way.compute(numbers, self.n, 1)).view(x.dtype)

    def reads_memory(self, *inputs: Type) -> Sequence[int]:
        return (0,)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        (x,), reason = inputs, "the input of a Fourier transform"
        is_paired = x.region is not None and (x.shape[-1] == 1 or x.strides[-1] == 1)
        x = x if is_paired else lowering.copy(x, reason)
        y = lowering.allocate(self.result(x.type), "a Fourier transform")
        outer, _, inner, _ = x.shape
        calls, lines = (1, outer) if inner == 1 else (outer, inner)
        work = 5 * self.n * self.n.bit_length()
        fitting = (
            k for k in range(_MOST_CHUNKS, 1, -1) if lines % k == 0 and lines // k * work >= _CHUNK_WORK
        )
        chunks = next(fitting, 1)

        def by_line(array: Array) -> Array:
            def source(at: Any) -> Any:
                call, line = at[0], at[1] * (lines // chunks) + at[2]
                return (line, at[3], call, at[4]) if inner == 1 else (call, at[3], line, at[4])

            return array.view((calls, chunks, lines // chunks, array.shape[1], array.shape[3]), source)

        lowering.call(self, (by_line(x),), (by_line(y),), lines // chunks * work, 2)
        return y
