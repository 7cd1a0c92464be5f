"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fad import ops
from fad.errors import ShapeError
from fad.numpy.linalg.einsum import sum_of_products
from fad.numpy.protocol.core import as_array, as_dtype, axis_number, axis_numbers, common_shape, promoted
from fad.numpy.protocol.registry import implements
from fad.ops.complex.parts import conj
from fad.tape import Atom
from fad.tape.sizes import Size, agreed, varies
from fad.trace.lifting import Array, atom, convert, is_ordered, wrap
from fad.trace.tracer import Kind


def _check_inner(name: str, a: Atom, b: Atom) -> None:
    if not (a.shape and b.shape) or agreed(a.shape[-1], b.shape[-min(b.ndim, 2)]) is None:
        raise ShapeError(f"{name}: the shapes {a.shape} and {b.shape} do not fit together.")


def _rows(x: Atom) -> Atom:
    """All leading axes as one, so that a stack of matrices times one matrix is a single product."""
    return ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


@implements(np.matmul, np.linalg.matmul, view=True)
def matmul(x1: Array, x2: Array, *, dtype: Any = None) -> Array:
    a, b = promoted(x1, x2) if dtype is None else [convert(x, as_dtype(dtype)) for x in (x1, x2)]
    _check_inner("matmul", a, b)
    columns = b.shape[-1:] if b.ndim > 1 else ()
    right = b if columns else ops.reshape(b, (*b.shape, 1))
    if right.ndim == 2 and varies(a.shape[1:-1]):  # with that axis in front, all slack comes after the rows
        axis = list(map(type, a.shape)).index(Size, 1)
        if not varies(a.shape[:axis]):
            return wrap(ops.move_axis(matmul(wrap(ops.move_axis(a, axis, 0)), wrap(b)).atom, 0, axis))
    if right.ndim == 2:
        product = ops.reshape(ops.matrix_product(_rows(a), right), a.shape[:-1] + columns)
        return wrap(product, ordered=a.ndim < 3 or is_ordered(x1))
    left = a if a.ndim > 1 else ops.reshape(a, (1, *a.shape))
    front = common_shape(left.shape[:-2], right.shape[:-2])
    product = ops.matrix_product(*(ops.broadcast(x, front + x.shape[-2:]) for x in (left, right)))
    return wrap(ops.reshape(product, front + a.shape[-2:-1] + columns), ordered=is_ordered([x1, x2]))


@implements(np.dot, method=True)
def dot(a: Array, b: Array) -> Atom:
    x, y = _strong(a, b)
    if not (x.shape and y.shape):
        return x * y
    _check_inner("dot", x, y)
    right = ops.move_axis(y, -min(y.ndim, 2), 0)
    product = ops.matrix_product(_rows(x), ops.reshape(right, (right.shape[0], math.prod(right.shape[1:]))))
    return ops.reshape(product, x.shape[:-1] + right.shape[1:])


def _strong(*operands: Array) -> list[Atom]:
    """The operands in their common dtype, with Python numbers taken as arrays."""
    return promoted(*map(as_array, operands))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    x, y = _strong(a, b)
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = axis_numbers(first, x.ndim), axis_numbers(second, y.ndim)
    if [x.shape[d] for d in left] != [y.shape[d] for d in right]:
        raise ShapeError(f"axes {left} of shape {x.shape} do not match axes {right} of shape {y.shape}.")
    labels = [left[right.index(d)] if d in right else x.ndim + d for d in range(y.ndim)]
    output = [label for label in (*range(x.ndim), *labels) if label not in left]
    return wrap(sum_of_products([x, y], [range(x.ndim), labels], output), Kind.ARRAY)


@implements(np.inner)
def inner(a: Array, b: Array) -> Array:
    return tensordot(a, b, (-1, -1) if atom(a).shape and atom(b).shape else 0).atom


@implements(np.vdot)
def vdot(a: Array, b: Array) -> Array:
    return dot(as_array(a).ravel().conj(), as_array(b).ravel())


@implements(np.outer)
def outer(a: Array, b: Array) -> Array:
    return as_array(a).ravel()[:, None] * as_array(b).ravel()


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Array, x2: Array, *, axis: int = -1, keepdims: bool = False, dtype: Any = None) -> Array:
    pair = _strong(x1, x2) if dtype is None else [convert(x, as_dtype(dtype)) for x in (x1, x2)]
    x, y = (ops.move_axis(v, axis_number(axis, v.ndim), -1) for v in pair)
    if agreed(x.shape[-1], y.shape[-1]) is None:
        raise ShapeError(f"vecdot: vectors of {x.shape[-1]} and {y.shape[-1]} elements do not fit together.")
    shape = common_shape(x.shape, y.shape)
    result = wrap(ops.reduce("add", conj(x) * y, [len(shape) - 1]))
    return np.expand_dims(result, axis) if keepdims else result


if hasattr(np, "matvec"):  # since NumPy 2.2

    @implements(np.matvec)
    def matvec(x1: Array, x2: Array) -> Array:
        return np.squeeze(as_array(x1) @ as_array(x2)[..., None], -1)

    @implements(np.vecmat)
    def vecmat(x1: Array, x2: Array) -> Array:
        return np.squeeze(as_array(x1).conj()[..., None, :] @ as_array(x2), -2)


@implements(np.kron)
def kron(a: Array, b: Array) -> Atom:
    x, y = _strong(a, b)
    ndim = max(x.ndim, y.ndim)
    coarse, fine = ((1,) * (ndim - v.ndim) + v.shape for v in (x, y))
    blocks = ops.reshape(x, [k for n in coarse for k in (n, 1)])
    within = ops.reshape(y, [k for n in fine for k in (1, n)])
    return ops.reshape(blocks * within, [n * m for n, m in zip(coarse, fine, strict=True)])


@implements(np.cross)
def cross(a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = list(np.moveaxis(as_array(a), axisa, 0)), list(np.moveaxis(as_array(b), axisb, 0))
    if not {len(u), len(v)} <= {2, 3}:
        raise ShapeError(f"a cross product needs vectors of 2 or 3 elements, not {len(u)} and {len(v)}.")

    def minor(i: int, j: int) -> Array:
        """A vector of 2 has no third component, rather than a zero that would turn an inf into NaN."""
        if max(i, j) >= len(u):
            return u[i] * v[j] if i < j else -(u[j] * v[i])
        if max(i, j) >= len(v):
            return -(u[j] * v[i]) if i < j else u[i] * v[j]
        return u[i] * v[j] - u[j] * v[i]

    if len(u) == len(v) == 2:
        return minor(0, 1)
    return np.stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)
