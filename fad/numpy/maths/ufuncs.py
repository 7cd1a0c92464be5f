"""NumPy's ufuncs on tracers, with NumPy's own choice of dtypes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ArgumentError, DTypeError, UnsupportedError
from fad.numpy.maths.ordering import EXTREMES, less
from fad.numpy.protocol.core import as_order, common_shape, note_widening, promotion_type, write_out
from fad.numpy.protocol.steps import laid_out
from fad.ops import table
from fad.ops.complex.parts import conj, imag, real
from fad.ops.elementwise import ROWS
from fad.ops.movement import StopGradient
from fad.tape import BOOL, FLOAT, INDEX, Atom, constant, full
from fad.tape.dtypes import HALVES, checked_dtype, float_limits, is_bfloat16, working
from fad.trace.lifting import convert, is_weak, lift, wrap
from fad.trace.trace import require
from fad.trace.tracer import FUNCTIONS, REWRITE, qualified_name

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def _loop_dtypes(ufunc: np.ufunc, operands: list[Any], dtype: Any, casting: Any) -> tuple[np.dtype, ...]:
    kinds = [promotion_type(x) for x in operands]
    if all(is_weak(x) for x in operands):
        kinds = [np.dtype(kind) for kind in kinds]
    return _resolved(ufunc, None if dtype is None else np.dtype(dtype), casting, *kinds)


@functools.lru_cache(maxsize=1024, typed=True)  # typed, since `float` equals the dtype float64
def _resolved(ufunc: np.ufunc, dtype: np.dtype | None, casting: Any, *kinds: Any) -> tuple[np.dtype, ...]:
    fixed = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    try:
        dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), casting=casting, **fixed)  # type: ignore[arg-type]
    except TypeError as error:
        raise DTypeError(f"{qualified_name(ufunc)} cannot take these operands: {error}") from None
    compares_int = ufunc in _COMPARISONS and dtypes[0].kind in "iu" and any(kind is int for kind in kinds)
    if compares_int and np.uint64 not in dtypes:
        return INDEX, INDEX  # a Python int is compared as it is, even where it would not fit
    return tuple(checked_dtype(d, f"the result of {qualified_name(ufunc)}") for d in dtypes[: ufunc.nin])


def _next_half(x: Atom, towards: Atom) -> Atom:
    """A step of just over half a unit in the last place rounds to the neighbour."""
    limits, a, b = float_limits(x.dtype), ops.cast(x, FLOAT), ops.cast(towards, FLOAT)
    unit, largest = limits.eps / 2, limits.max
    step = table.maximum(table.absolute(a) * (unit * (1 + 2 * unit)), limits.smallest_subnormal)
    moved = ops.where(
        table.isfinite(a), a + StopGradient()(table.copysign(step, b - a)), table.copysign(largest, a)
    )
    moved = ops.where(table.equal(moved, 0), table.copysign(0, a), moved)
    # Which of two zeros is given differs between the dtypes, and between versions of NumPy.
    gives_first = np.signbit(np.nextafter(*np.array([-0.0, 0.0], x.dtype)))
    keeps = ~table.isnan(b) if gives_first else table.isnan(a)
    return ops.cast(ops.where((a < b) | (a > b), moved, ops.where(keeps, a, b)), x.dtype)


def _on_halves(ufunc: np.ufunc, rule: Callable[..., Any], atoms: list[Atom]) -> Any:
    """NumPy's loops for them round only the result."""
    x = atoms[0]
    if ufunc is np.nextafter:
        return _next_half(*atoms)
    if ufunc is np.spacing:  # NumPy's own for float16 looks upwards whatever the sign
        away = table.copysign(math.inf, x) if is_bfloat16(x.dtype) else full(x.type, math.inf)
        return StopGradient()(ops.where(table.isfinite(x), _next_half(x, away) - x, math.nan))
    values = rule(*(ops.cast(operand, working(operand.dtype)) for operand in atoms))
    rounded = lambda value: ops.cast(value, x.dtype) if value.is_float else value
    return tuple(map(rounded, values)) if ufunc.nout > 1 else rounded(values)


def define(ufunc: np.ufunc, rule: Callable[..., Any]) -> None:
    """Traces a ufunc by `rule`, which gets atoms of one shape, in the dtypes of the loop that NumPy picks."""

    def traced(*inputs: Any, out: Any = None, where: Any = True, dtype: Any = None, **options: Any) -> Any:
        casting = options.pop("casting", "same_kind")
        if options.keys() - {"order", "subok"}:
            raise UnsupportedError(
                f"fad cannot trace {qualified_name(ufunc)} with the keywords {list(options)}.", REWRITE
            )
        out = inputs[ufunc.nin :] or out
        operands = [x if type(x) in (int, float) else lift(x) for x in inputs[: ufunc.nin]]
        dtypes = _loop_dtypes(ufunc, operands, dtype, casting)
        if dtype is None and out is None:
            note_widening(operands, dtypes[0])
        atoms = [convert(x, d) for x, d in zip(operands, dtypes, strict=True)]
        if where is not True and ufunc is np.power and dtypes[1].kind == "i":  # which checks its exponents
            atoms[1] = ops.where(convert(where, BOOL), atoms[1], 0)
        shape = common_shape(*[x.shape for x in atoms], *([] if where is True else [lift(where).shape]))
        atoms = [ops.broadcast(x, shape) for x in atoms]
        values = _on_halves(ufunc, rule, atoms) if dtypes[0] in HALVES else rule(*atoms)
        order = as_order(options.get("order"), "K")
        results = [
            laid_out(value, order, operands) if shape else wrap(value)
            for value in (values if ufunc.nout > 1 else [values])
        ]
        for i, target in enumerate(out if isinstance(out, tuple) else [out]):
            if target is not None:
                results[i] = write_out(target, results[i], casting, where)
        return tuple(results) if ufunc.nout > 1 else results[0]

    FUNCTIONS[ufunc] = traced


def _truth(x: Atom) -> Atom:
    return ops.cast(x, BOOL)


def _compare(rule: Callable[[Atom, Atom], Atom]) -> Callable[[Atom, Atom], Atom]:
    """NumPy compares int64 with uint64 exactly."""

    def exact(a: Atom, b: Atom) -> Atom:
        if a.dtype == b.dtype:
            return rule(a, b)
        signed, unsigned = (a if a.dtype == INDEX else b), np.dtype(np.uint64)
        below = rule(*(full(signed.type, -1 if x is signed else 0) for x in (a, b)))
        return ops.where(signed < 0, below, rule(ops.cast(a, unsigned), ops.cast(b, unsigned)))

    return exact


def _power(x: Atom, exponent: Atom) -> Atom:
    if x.dtype.kind == "i":
        require(
            exponent >= 0, lambda _: ArgumentError("integers to negative integer powers are not allowed.")
        )
    return x**exponent


def _rounding(row: Callable[[Atom], Atom]) -> Callable[[Atom], Atom]:
    return lambda x: row(x) if x.is_float else x


def _ignoring_nans(row: Callable[[Atom, Atom], Atom]) -> Callable[[Atom, Atom], Atom]:
    return lambda a, b: ops.where(table.isnan(b), a, ops.where(table.isnan(a), b, row(a, b)))


def _reciprocal(x: Atom) -> Atom:
    if x.is_complex:
        return ops.complex_table.reciprocal(x)
    return 1 / x if x.is_float else ops.cast(1 / ops.cast(x, FLOAT), x.dtype)


def _isinf(x: Atom) -> Atom:
    return _isinf(real(x)) | _isinf(imag(x)) if x.is_complex else ~(table.isfinite(x) | table.isnan(x))


def _heaviside(x: Atom, at_zero: Atom) -> Atom:
    step = ops.where(table.isnan(x), full(x.type, np.nan), ops.cast(x > 0, x.dtype))
    return ops.where(table.equal(x, 0), at_zero, step)


def _power_of_two(exponent: Atom) -> Atom:
    """Exactly, for an int64 from -1022 to 1023."""
    return ops.gather(constant(np.ldexp(1.0, np.arange(-1022, 1024))), [exponent + 1022], [0])


def _ldexp(x: Atom, exponent: Atom) -> Atom:
    """In three factors, since the whole power may not be a float. The smallest comes last, to round once."""
    rest, factors = ops.cast(exponent, INDEX), []
    for _ in range(3):
        factors.append(table.minimum(table.maximum(rest, -1022), 1023))
        rest = rest - factors[-1]
    result = ops.cast(x, FLOAT)
    for factor in reversed(factors):
        result = result * _power_of_two(factor)
    return ops.cast(result, x.dtype)


def _frexp(x: Atom) -> tuple[Atom, Atom]:
    is_regular = table.isfinite(x) & table.not_equal(x, 0)
    guess = ops.cast(table.floor(table.log2(ops.where(is_regular, table.absolute(x), 1))), INDEX)
    exponent = ops.where(is_regular, guess + ops.cast(table.absolute(_ldexp(x, -guess)) >= 1, INDEX), 0)
    return _ldexp(x, -exponent), ops.cast(exponent, np.dtype(np.intc))


def _modf(x: Atom) -> tuple[Atom, Atom]:
    whole = table.trunc(x)
    part = ops.where(table.signbit(x), -(whole - x), x - whole)  # a zero keeps the sign of x
    return ops.where(table.equal(table.absolute(x), math.inf), table.copysign(0, x), part), whole


def _spacing(x: Atom) -> Atom:
    return StopGradient()(table.nextafter(x, ops.where(x < 0, full(x.type, -math.inf), math.inf)) - x)


def _on_magnitudes(rule: Callable[[Atom, Atom], Atom]) -> Callable[[Atom, Atom], Atom]:
    """They are unsigned, so that the lowest integer has one."""
    magnitude = lambda x: ops.cast(table.absolute(x), np.dtype(f"u{x.dtype.itemsize}"))
    return lambda a, b: ops.cast(rule(magnitude(a), magnitude(b)), a.dtype)


def _gcd(a: Atom, b: Atom) -> Atom:
    """Euclid's algorithm, for as many steps as consecutive Fibonacci numbers of this width take."""
    for _ in range(12 * a.dtype.itemsize + 1):
        a, b = ops.where(table.equal(b, 0), a, b), table.fmod(a, b)
    return a


for _name, _row in ROWS.items():
    if isinstance(getattr(np, _name, None), np.ufunc):
        define(getattr(np, _name), _row)

_COMPOSITES: dict[np.ufunc, Callable[..., Any]] = {
    np.less: _compare(less),
    np.less_equal: _compare(lambda a, b: less(a, b, or_equal=True)),
    np.greater: _compare(lambda a, b: less(b, a)),
    np.greater_equal: _compare(lambda a, b: less(b, a, or_equal=True)),
    np.maximum: EXTREMES["maximum"],
    np.minimum: EXTREMES["minimum"],
    np.equal: _compare(table.equal),
    np.not_equal: _compare(table.not_equal),
    np.logical_and: lambda a, b: _truth(a) & _truth(b),
    np.logical_or: lambda a, b: _truth(a) | _truth(b),
    np.logical_xor: lambda a, b: table.bitwise_xor(_truth(a), _truth(b)),
    np.logical_not: lambda x: ~_truth(x),
    np.floor: _rounding(table.floor),
    np.ceil: _rounding(table.ceil),
    np.trunc: _rounding(table.trunc),
    np.power: _power,
    np.float_power: table.power,
    np.positive: lambda x: x,
    np.conjugate: conj,
    np.fabs: table.absolute,
    np.reciprocal: _reciprocal,
    np.isinf: _isinf,
    np.divmod: lambda a, b: (table.floor_divide(a, b), table.remainder(a, b)),
    np.fmax: _ignoring_nans(EXTREMES["maximum"]),
    np.fmin: _ignoring_nans(EXTREMES["minimum"]),
    np.heaviside: _heaviside,
    np.ldexp: _ldexp,
    np.frexp: _frexp,
    np.modf: _modf,
    np.spacing: _spacing,
    np.gcd: _on_magnitudes(_gcd),
    np.lcm: _on_magnitudes(lambda a, b: table.floor_divide(a, _gcd(a, b)) * b),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
}
for _ufunc, _rule in _COMPOSITES.items():
    define(_ufunc, _rule)
