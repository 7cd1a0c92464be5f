"""The np.matrix that a sparse matrix gives for a dense result, as far as programs use it to get an array."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fad.errors import UnsupportedAttributeError
from fad.numpy.protocol.operators import StandIn
from fad.numpy.scipy import objects
from fad.numpy.scipy.objects import refuse
from fad.trace.tracer import FUNCTIONS

_ADVICE = "Pass it through np.asarray first, or use sparse arrays, whose dense results are plain arrays."
# These give for a matrix what they give for its array.
_BLIND = (
    np.asarray,
    np.array,
    np.ascontiguousarray,
    np.ravel,
    np.diag,
    np.linalg.det,
    np.linalg.slogdet,
    np.shape,
)


def plain_array(x: Any) -> Any:
    return x.A if type(x) is Matrix else np.asarray(x) if type(x) is np.matrix else x


def _result(x: Any) -> Any:
    return Matrix(x) if np.ndim(x) else x


class Matrix(StandIn):
    plain_type = np.matrix

    def __init__(self, array: Any) -> None:
        self.A = array if array.ndim == 2 else array.reshape(1, -1)
        self.shape, self.ndim, self.size, self.dtype = self.A.shape, 2, self.A.size, self.A.dtype

    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: Matrix(self.A.T))

    def getA(self) -> Any:
        return self.A

    def getA1(self) -> Any:
        return self.A1

    def ravel(self) -> Matrix:
        return Matrix(self.A1)

    def flatten(self) -> Matrix:
        return Matrix(self.A.flatten())

    def reshape(self, *shape: Any) -> Matrix:
        return Matrix(self.A.reshape(*shape))

    def sum(self, axis: Any = None) -> Any:
        return _result(self.A.sum(axis, keepdims=axis is not None))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        part = self.A[key]
        is_column = part.ndim == 1 and type(key) is tuple and len(key) > 1 and np.isscalar(key[1])
        return _result(part[:, None] if is_column else part)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.nout > 1:
            refuse(f"this use of numpy.{ufunc.__name__} on an np.matrix", _ADVICE)
        return _result(FUNCTIONS[ufunc](*map(plain_array, inputs)))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.sum:
            return self.sum(*arguments[1:], **options)
        if function not in _BLIND:
            refuse(f"numpy.{function.__name__} of an np.matrix", _ADVICE)
        return function(*map(plain_array, arguments), **options)

    def __array__(self, *args: Any, **options: Any) -> Any:
        refuse("this use of an np.matrix", _ADVICE)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(f"'matrix' object has no attribute {name!r}")
        raise UnsupportedAttributeError(f"fad cannot trace np.matrix.{name}.", _ADVICE)


def _operator(name: str, swap: bool) -> Callable[..., Any]:
    def method(own: Matrix, *others: Any) -> Any:
        if any(map(objects.is_object, others)):
            return NotImplemented
        operands = [plain_array(x) for x in ((*others, own) if swap else (own, *others))]
        if name == "mul" and all(map(np.ndim, operands)):
            return Matrix(np.atleast_2d(operands[0]) @ np.atleast_2d(operands[1]))
        return _result(getattr(operator, name)(*operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "matmul"):
    setattr(Matrix, f"__{_name}__", _operator(_name, False))
    setattr(Matrix, f"__r{_name}__", _operator(_name, True))
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Matrix, f"__{_name}__", _operator(_name, False))
for _name in ("bool", "iadd", "isub", "imul", "itruediv", "pow", "setitem"):
    setattr(Matrix, f"__{_name}__", lambda *_, name=_name: refuse(f"np.matrix.__{name}__", _ADVICE))
objects.ARRAYS[Matrix] = plain_array
