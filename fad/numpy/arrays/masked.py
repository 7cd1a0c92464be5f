"""Masked arrays that a function makes of differentiated values: arithmetic, indexing and reductions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fad.errors import UnsupportedAttributeError, UnsupportedError
from fad.numpy.protocol.core import as_array
from fad.numpy.protocol.operators import MaskedStandIn
from fad.trace.lifting import Array, atom, has_tracer
from fad.trace.trace import this_trace
from fad.trace.tracer import FUNCTIONS, Kind, Tracer

_ADVICE = "Write it with np.where, or call .filled() first."
# np.ma masks nothing more for these, since they take any number.
_TOTAL = (
    *(np.add, np.subtract, np.multiply, np.negative, np.absolute, np.square, np.maximum, np.minimum),
    *(np.exp, np.expm1, np.sin, np.cos, np.arctan, np.sinh, np.cosh, np.tanh),
)


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"fad cannot trace {what} of a masked array.", _ADVICE)


class Masked(MaskedStandIn):
    """Stands for a MaskedArray. It cannot be updated, and what lies under its mask cannot be read."""

    plain_type = np.ma.MaskedArray

    def __init__(self, values: Array, hidden: Array) -> None:
        self._values, self._hidden = values, hidden
        self.shape, self.ndim, self.size, self.dtype = values.shape, values.ndim, values.size, values.dtype

    def filled(self, fill_value: Any) -> Array:
        return np.where(self._hidden, FUNCTIONS[np.asarray](fill_value, self.dtype), self._values)

    def compressed(self) -> Array:
        return self._values[~self._hidden]

    def count(self, axis: Any = None, *, keepdims: bool = False) -> Array:
        return (~self._hidden).sum(axis, keepdims=keepdims)

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        total = self.filled(0).sum(axis, keepdims=keepdims)
        return _result(total, self._hidden.all(axis, keepdims=keepdims))

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        if self.dtype != np.float64:  # NumPy's dtype then depends on whether there is a mask
            _refuse(f"the mean in {self.dtype}")
        count = self.count(axis, keepdims=keepdims)
        return _result(self.filled(0).sum(axis, keepdims=keepdims) / count, count == 0)

    def var(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        freedom = self.count(axis, keepdims=keepdims) - ddof
        deviations = _elementwise(operator.sub, (self, self.mean(axis, keepdims=True))).filled(0)
        return _result((deviations * deviations).sum(axis, keepdims=keepdims) / freedom, freedom <= 0)

    def std(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        return _elementwise(np.sqrt, [self.var(axis, ddof=ddof, keepdims=keepdims)], masks_failures=True)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return _result(
            self.filled(-np.inf).max(axis, keepdims=keepdims), self._hidden.all(axis, keepdims=keepdims)
        )

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return _result(
            self.filled(np.inf).min(axis, keepdims=keepdims), self._hidden.all(axis, keepdims=keepdims)
        )

    def __getitem__(self, key: Any) -> Any:
        return _result(self._values[key], self._hidden[key])

    def __len__(self) -> int:
        return len(self._values)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc not in _TOTAL or method != "__call__" or options:
            _refuse(f"numpy.{ufunc.__name__}")
        return _elementwise(FUNCTIONS[ufunc], inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in (np.sum, np.mean, np.var, np.std, np.max, np.min):
            _refuse(f"numpy.{function.__name__}")
        return getattr(self, function.__name__)(*arguments[1:], **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.plain_type, name):
            raise AttributeError(f"a masked array has no attribute {name!r}")
        raise UnsupportedAttributeError(f"fad cannot trace MaskedArray.{name}.", _ADVICE)


def _result(values: Array, hidden: Array) -> Any:
    if values.kind is Kind.ARRAY:
        return Masked(values, hidden)
    return _refuse("a single masked element") if hidden else values


def _elementwise(function: Callable[..., Any], operands: Any, masks_failures: bool = False) -> Any:
    values = function(*(x._values if type(x) is Masked else x for x in operands))
    hidden = ~np.isfinite(values) if masks_failures else np.zeros_like(values, bool)
    for x in operands:
        hidden = hidden | x._hidden if type(x) is Masked else hidden
    return _result(values, hidden)


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if len(operands) > 1 and operands[0].dtype != np.float64:  # np.ma promotes Python numbers its own way
            _refuse(f"arithmetic in {operands[0].dtype}")
        operation = getattr(operator, name)
        return _elementwise(operation, operands[::-1] if swap else operands, name in ("truediv", "pow"))

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Masked, f"__{_name}__", _operator(_name))
    setattr(Masked, f"__r{_name}__", _operator(_name, swap=True))
for _name in ("neg", "abs"):
    setattr(Masked, f"__{_name}__", _operator(_name))
for _name in "array bool eq ne lt le gt ge iadd isub imul itruediv ipow setitem repr".split():  # noqa: SIM905
    setattr(Masked, f"__{_name}__", lambda *_, name=_name, **__: _refuse(f"__{name}__"))


def masked_array(data: Array, mask: Array = False) -> Masked:
    if not has_tracer(data) or not this_trace().carries_derivative(atom(data)) or not atom(data).shape:
        raise UnsupportedError(
            "fad cannot trace numpy.ma on these arguments.", _ADVICE
        )  # so NumPy's is called
    values: Tracer = as_array(data)
    if values.dtype.kind == "c":
        _refuse("complex numbers in place of the values")
    hidden = FUNCTIONS[np.asarray](mask, bool)
    return Masked(
        values, hidden.reshape(values.shape) if hidden.shape else np.full_like(values, hidden, bool)
    )


def _masked_where(condition: Array, a: Array) -> Masked:
    return masked_array(FUNCTIONS[np.array](a), FUNCTIONS[np.array](condition))


def _only_known_options(form: Callable[..., Masked], *names: str) -> Callable[..., Masked]:
    def traced(*arguments: Any, **options: Any) -> Masked:
        if len(arguments) > len(names) or not options.keys() <= set(names):
            _refuse("these options")
        return form(*arguments, **options)

    return traced


FUNCTIONS.update(
    {
        np.ma.MaskedArray: _only_known_options(masked_array, "data", "mask"),
        np.ma.array: _only_known_options(masked_array, "mask"),
        np.ma.masked_where: _only_known_options(_masked_where, "condition", "a"),
        np.ma.masked_invalid: _only_known_options(
            lambda a: _masked_where(~FUNCTIONS[np.isfinite](a), a), "a"
        ),
    }
)


def _masked_by(compare: np.ufunc) -> Callable[..., Masked]:
    return _only_known_options(lambda x, value: _masked_where(FUNCTIONS[compare](x, value), x), "x", "value")


for _compare in (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal):
    FUNCTIONS[getattr(np.ma, f"masked_{_compare.__name__}")] = _masked_by(_compare)
