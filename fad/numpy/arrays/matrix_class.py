"""np.matrix, which SciPy's sparse matrices also give for their dense results, as a wrapper around a traced array."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fad.errors import UnsupportedAttributeError, UnsupportedError
from fad.numpy.protocol.operators import STAND_INS, StandIn
from fad.numpy.scipy import objects
from fad.trace.lifting import has_tracer, lift
from fad.trace.trace import this_trace
from fad.trace.tracer import FUNCTIONS

_ADVICE = "Pass it through np.asarray first, or use sparse arrays, whose dense results are plain arrays."
_REDUCTIONS = ("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var")
_SHAPING = (
    *("astype", "clip", "conj", "conjugate", "copy", "cumprod", "cumsum", "diagonal", "flatten", "ravel"),
    *("reshape", "round", "squeeze", "trace", "transpose"),
)
_WRITING = ("fill", "partition", "put", "resize", "setfield", "setflags", "sort")
# These give for a matrix what they give for its array.
_BLIND = (
    *(np.allclose, np.array, np.array_equal, np.asarray, np.ascontiguousarray, np.asfortranarray, np.diag),
    *(np.ndim, np.outer, np.ravel, np.shape, np.size, np.trace, np.where, np.matrix, np.asmatrix),
    *(np.linalg.det, np.linalg.eigvals, np.linalg.eigvalsh, np.linalg.norm, np.linalg.slogdet),
)
# These give that as a matrix.
_KEEPING = (
    *(np.clip, np.concatenate, np.dot, np.hstack, np.imag, np.nan_to_num, np.real, np.round, np.squeeze),
    *(np.transpose, np.vstack, np.linalg.cholesky, np.linalg.inv, np.linalg.pinv),
)


def is_matrix(x: Any) -> bool:
    return type(x) is Matrix or type(x) is np.matrix


def plain_array(x: Any) -> Any:
    return x.A if type(x) is Matrix else np.asarray(x) if type(x) is np.matrix else x


def _result(x: Any) -> Any:
    return Matrix(x) if np.ndim(x) else x


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"fad cannot trace {what}.", _ADVICE)


def finisher(function: Any, args: tuple[Any, ...]) -> Callable[[Any], Any] | None:
    """What makes a function's result for arrays into its result for matrices, if that is known."""
    is_among = lambda functions: any(function is own for own in functions)
    module = getattr(function, "__module__", None) or ""
    if is_among(_BLIND) or (module.startswith("scipy.linalg._") and callable(function)):
        return lambda result: result
    if type(function) is np.ufunc and function.nout == 1:
        return _result
    if function is np.linalg.solve and len(args) == 2:
        return _result if is_matrix(args[1]) else lambda result: result
    if is_among((np.linalg.eig, np.linalg.eigh)):
        return lambda pair: type(pair)(pair[0], Matrix(pair[1]))
    is_first = bool(args) and (function is np.dot or is_matrix(args[0]) or type(args[0]) in (list, tuple))
    return Matrix if is_among(_KEEPING) and is_first else None


class Matrix(StandIn):
    plain_type = np.matrix

    def __init__(self, array: Any) -> None:
        array = lift(array)
        if array.ndim > 2:
            _refuse(f"an np.matrix of shape {array.shape}")
        self.A: Any = array if array.ndim == 2 else array.reshape(1, -1)  # type: ignore[attr-defined]
        self.shape, self.ndim, self.size, self.dtype = self.A.shape, 2, self.A.size, self.A.dtype

    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: Matrix(self.A.T))
    H = property(lambda self: Matrix(self.A.T.conj()))
    I = property(lambda self: Matrix((np.linalg.inv if len(set(self.shape)) == 1 else np.linalg.pinv)(self.A)))  # noqa: E741  # fmt: skip
    real = property(lambda self: Matrix(self.A.real))
    imag = property(lambda self: Matrix(self.A.imag))
    flat = property(lambda self: self.A.flat)

    def getA(self) -> Any:
        return self.A

    def getA1(self) -> Any:
        return self.A1

    def item(self, *index: Any) -> Any:
        return self.A.item(*index)

    def tolist(self) -> Any:
        return self.A.tolist()

    def dot(self, other: Any) -> Any:
        return Matrix(np.dot(self.A, plain_array(other)))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(Matrix, self.A)

    def __bool__(self) -> bool:
        return bool(self.A)

    def __getitem__(self, key: Any) -> Any:
        part = self.A[_plain_key(key)]
        is_column = part.ndim == 1 and type(key) is tuple and len(key) > 1 and _is_number(key[1])
        return _result(part[:, None] if is_column else part)

    def __setitem__(self, key: Any, value: Any) -> None:
        # NumPy assigns to a slice through the matrix that it reads there, which has two axes.
        is_basic = all(
            _is_number(k) or type(k) is slice or k is ... for k in (key if type(key) is tuple else [key])
        )
        if is_basic and type(view := self[key]) is Matrix:
            view.A[...] = plain_array(value)
        else:
            self.A[_plain_key(key)] = plain_array(value)

    def __pow__(self, power: Any) -> Matrix:
        return Matrix(np.linalg.matrix_power(self.A, power))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.nout > 1 or ufunc not in FUNCTIONS:
            return _for_real(
                f"this use of numpy.{ufunc.__name__} on", getattr(ufunc, method), inputs, options
            )
        return _result(FUNCTIONS[ufunc](*map(plain_array, inputs)))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = {"amax": "max", "amin": "min"}.get(function.__name__, function.__name__)
        if name in _REDUCTIONS and function.__module__ == "numpy" and arguments and arguments[0] is self:
            return getattr(self, name)(*arguments[1:], **options)
        if finish := finisher(function, arguments):
            return finish(function(*_each(plain_array, arguments), **options))
        return _for_real(f"numpy.{name} of", function, arguments, options)

    def __array__(self, *args: Any, **options: Any) -> Any:
        _refuse("this use of an np.matrix")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(f"'matrix' object has no attribute {name!r}")
        if name in _WRITING:
            return getattr(self.A, name)
        if this_trace().carries_derivative(self.A.atom):
            raise UnsupportedAttributeError(f"fad cannot trace np.matrix.{name}.", _ADVICE)
        return getattr(_real(self), name)


def _is_number(key: Any) -> bool:
    return np.isscalar(key) or getattr(key, "ndim", None) == 0


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(_each(function, x) for x in value) if type(value) in (list, tuple) else function(value)


def _plain_key(key: Any) -> Any:
    return _each(plain_array, key)


def _real(x: Any) -> Any:
    """A copy for this call only, which cannot be written."""
    if type(x) is not Matrix:
        return x
    trace = this_trace()
    if not trace.is_static(x.A.atom):
        trace.only_this_call("it uses an np.matrix in a way that fad cannot trace")
    return trace.peek(x.A.atom, "an np.matrix").view(np.matrix)


def _for_real(what: str, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """NumPy's own result, where no derivative is lost by that."""

    def real(x: Any) -> Any:
        if type(x) is Matrix and this_trace().carries_derivative(x.A.atom):
            _refuse(f"{what} an np.matrix")
        return _real(x)

    return function(*_each(real, arguments), **{name: _each(real, x) for name, x in options.items()})


def _reduced(name: str, own: Matrix, axis: Any = None, *args: Any, **options: Any) -> Any:
    result = getattr(own.A, name)(axis, *args, **options, keepdims=True)
    return result[0, 0] if axis is None else Matrix(result)


def _shaped(name: str, own: Matrix, *args: Any, **options: Any) -> Matrix:
    return Matrix(getattr(own.A, name)(*_each(plain_array, args), **options))


def _operated(name: str, is_swapped: bool, own: Matrix, *others: Any) -> Any:
    if any(map(objects.is_object, others)):
        return NotImplemented
    operands = [plain_array(x) for x in ((*others, own) if is_swapped else (own, *others))]
    if name == "mul" and all(lift(x).ndim for x in operands):
        first, second = map(lift, operands)
        return Matrix(np.dot(first, second if is_swapped else Matrix(second).A))
    return _result(getattr(operator, name)(*operands))


def _in_place(name: str, own: Matrix, other: Any) -> Matrix:
    if name == "mul":
        own.A[...] = (own * other).A  # type: ignore[operator]
    else:
        getattr(operator, f"i{name}")(own.A, plain_array(other))
    return own


def _define(name: str, function: Callable[..., Any], *given: Any) -> None:
    body = functools.partial(function, *given)
    setattr(Matrix, name, lambda *args, **options: body(*args, **options))


for _name in _REDUCTIONS:
    _define(_name, _reduced, _name)
for _name in _SHAPING:
    _define(_name, _shaped, _name)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and_", "or_", "xor"):
    _define(f"__{_name.rstrip('_')}__", _operated, _name, False)
    _define(f"__r{_name.rstrip('_')}__", _operated, _name, True)
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    _define(f"__{_name}__", _operated, _name, False)
for _name in ("add", "sub", "mul", "truediv"):
    _define(f"__i{_name}__", _in_place, _name)


def _matrix(data: Any, dtype: Any = None, copy: bool = True) -> Matrix:
    if not has_tracer(data):
        _refuse(f"an np.matrix of a {type(data).__name__}")
    return Matrix(FUNCTIONS[np.array](data, dtype, copy=copy or None))


FUNCTIONS.update({np.matrix: _matrix, np.asmatrix: functools.partial(_matrix, copy=False)})
objects.ARRAYS[Matrix] = plain_array
STAND_INS[np.matrix] = lambda matrix: Matrix(np.asarray(matrix))
