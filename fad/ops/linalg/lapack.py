"""Any routine of LAPACK or BLAS as a primitive on floats, which has no derivative of its own."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fad.loops.arrays import Array, Lowering
from fad.loops.statements import Routine
from fad.ops.complex.parts import from_interleaved, interleaved
from fad.ops.contract import swap
from fad.ops.linalg.matrices import INT
from fad.ops.movement import Rowwise, reshape
from fad.tape import FLOAT, Atom, Shape, Type, emit
from fad.tape.dtypes import COMPLEX

INFO = Type((), INT)
BLOCK = 64  # workspace for each row or column, which lets LAPACK use its blocked algorithms


class Memory(NamedTuple):
    """Stands for an array among a routine's arguments."""

    number: int


@functools.cache
def _function(name: str, count: int) -> Any:
    """The very routine that compiled code calls."""
    tables = (
        importlib.import_module(f"scipy.linalg.cython_{kind}").__pyx_capi__ for kind in ("blas", "lapack")
    )
    capsule = next(table[name] for table in tables if name in table)
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)(address)


@dataclass(frozen=True)
class Lapack(Rowwise, Routine):
    """Gives copies of its inputs as the routine leaves them, and then the arrays that it fills.

    `arrays` has the types of all those for one matrix of the stack. `arguments` are flags, sizes and `Memory`.
    """

    arguments: tuple[str | int | Memory, ...]
    arrays: tuple[Type, ...]
    label: str

    @property
    def library_threads_from(self) -> int:  # type: ignore[override]
        return 1024

    def _front(self, first: Shape) -> Shape:
        return first[: len(first) - len(self.arrays[0].shape)]

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return [Type(self._front(inputs[0].shape) + shape, dtype) for shape, dtype in self.arrays]

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        fresh = self.infer(Type(inputs[0].shape, FLOAT))[len(inputs) :]
        results = [*(np.array(x, order="C") for x in inputs), *(np.zeros(*type) for type in fresh)]
        function = _function(self.label, len(self.arguments))
        for at in np.ndindex(self._front(inputs[0].shape)):
            cells = [
                results[x.number][*at, ...]
                if isinstance(x, Memory)
                else np.array(x, "S1" if isinstance(x, str) else INT)
                for x in self.arguments
            ]
            function(*(cell.ctypes.data for cell in cells))
        return results

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        reason, fresh = f"written by {self.label}", self.infer(inputs[0].type)[len(inputs) :]
        results = [
            *(lowering.copy(x, reason) for x in inputs),
            *(lowering.allocate(t, reason, None) for t in fresh),
        ]
        largest = max(math.prod(type.shape) for type in self.arrays[: len(inputs)])
        lowering.call(self, (), results, 4 * int(largest**1.5), len(self._front(inputs[0].shape)))
        return results


def matrix(rows: int, columns: int, dtype: np.dtype = COMPLEX) -> Type:
    return Type((rows, columns), dtype)


def vector(length: int, dtype: np.dtype = COMPLEX) -> Type:
    return Type((length,), dtype)


def workspace(length: int, dtype: np.dtype = COMPLEX) -> tuple[Type, int]:
    """With its length, which LAPACK takes next."""
    return vector(length, dtype), length


def call(name: str, *arguments: Atom | Type | str | int) -> list[Atom]:
    """Calls a routine for each matrix of a stack. Gives every array among the arguments, as it is afterwards.

    An atom is a stack of matrices, and a type stands for new memory. Both are passed in column-major order.
    """
    arrays = [x for x in arguments if isinstance(x, Atom | Type)]
    order = sorted(range(len(arrays)), key=lambda k: isinstance(arrays[k], Type))
    places = (order.index(k) for k in range(len(arrays)))
    passed = tuple(Memory(next(places)) if isinstance(x, Atom | Type) else x for x in arguments)

    def stored(x: Atom | Type) -> Type:
        shape = x.shape[-2:][::-1]
        return Type((*shape, 2), FLOAT) if x.dtype == COMPLEX else Type(shape, x.dtype)

    def seen(memory: Atom, model: Atom | Type) -> Atom:
        x = from_interleaved(memory) if model.dtype == COMPLEX else memory
        return swap(x) if len(model.shape) >= 2 else x

    given = [interleaved(swap(x)) if x.is_complex else swap(x) for x in arrays if isinstance(x, Atom)]
    results = emit(Lapack(passed, tuple(stored(arrays[k]) for k in order), name), *given)
    return [seen(results[order.index(k)], x) for k, x in enumerate(arrays)]


def as_matrix(x: Atom) -> Atom:
    """A stack of vectors, to pass to `call`."""
    return reshape(x, (*x.shape, 1))
