"""scipy.spatial.transform.Rotation, as unit quaternions with the scalar last. All is smooth at the identity."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from fad.errors import ShapeError, UnsupportedError
from fad.numpy.scipy import objects
from fad.numpy.scipy.objects import (
    check,
    doubles,
    field,
    form,
    fresh,
    methods,
    refuse,
    refuse_options,
    with_fields,
)
from fad.ops.notice import caution
from fad.tape import Atom
from fad.trace.lifting import wrap
from fad.trace.trace import require
from fad.transforms.control.loop import loop

_SMALL = 1e-3  # of a squared angle. Below it, the series here are exact to rounding
_TERMS = 7
_POLAR_STEPS = 12  # Newton's iteration, scaled, needs 9 for any regular matrix

objects.KINDS.append(Rotation)


def _given(x: Any, *last: int) -> Any:
    x = doubles(x)
    if x.shape[-len(last) :] != last:
        raise ShapeError(f"Expected an array whose shape ends in {last}, got {x.shape}.")
    return x


def _parts(x: Any) -> list[Any]:
    return [x[..., k] for k in range(x.shape[-1])]


def _joined(*parts: Any) -> Any:
    return np.stack(np.broadcast_arrays(*parts), -1)


def _squared(x: Any) -> Any:
    return np.sum(x * x, -1, keepdims=True)


def _quaternion(rotation: Any) -> Any:
    if not hasattr(rotation, "__dict__"):  # before SciPy 1.17, where it cannot be a traced one
        return doubles(rotation.as_quat())
    held = doubles(field(rotation, "_quat"))
    return held[0] if field(rotation, "_single") else held


def _rotation(q: Any) -> Any:
    model = Rotation.from_quat(np.ones(q.shape))
    if "_quat" not in getattr(model, "__dict__", ()):
        refuse("a Rotation before SciPy 1.17, where it is a compiled class")
    return with_fields(model, _quat=fresh(np.atleast_2d(q)))


def _series(x: Any, coefficient: Any) -> Any:
    return functools.reduce(lambda total, k: total * x + coefficient(k), range(_TERMS - 1, -1, -1), 0.0)


def _composed(p: Any, q: Any) -> Any:
    (u, a), (v, b) = ((x[..., :3], x[..., 3:]) for x in (p, q))
    return np.concatenate([a * v + b * u + np.cross(u, v), a * b - np.sum(u * v, -1, keepdims=True)], -1)


def _canonical(q: Any) -> Any:
    """With the first of w, x, y and z that is not 0 made positive."""
    x, y, z, w = _parts(q)
    is_negative = z < 0
    for part in (y, x, w):
        is_negative = (part < 0) | ((part >= 0) & (part <= 0) & is_negative)
    return np.where(is_negative[..., None], -q, q)


# ---- From other forms


@form(Rotation)
def construct(quat: Any, normalize: bool = True, copy: bool = True, scalar_first: bool = False) -> Any:
    q = np.roll(_given(quat, 4), -1, -1) if scalar_first else _given(quat, 4)
    if normalize:
        check(_squared(q) > 0, "Found zero norm quaternions in `quat`.")
    return _rotation(q / np.sqrt(_squared(q)) if normalize else q)


@form(Rotation.from_quat)
def from_quat(quat: Any, *, scalar_first: bool = False) -> Any:
    return construct(quat, scalar_first=scalar_first)


@form(Rotation.from_rotvec)
def from_rotvec(rotvec: Any, degrees: bool = False) -> Any:
    half = _given(rotvec, 3) * (math.pi / 360 if degrees else 0.5)
    square = _squared(half)
    is_small = square < _SMALL
    angle, near = np.sqrt(np.where(is_small, 1.0, square)), np.where(is_small, -square, 0.0)
    ratio = np.where(is_small, _series(near, lambda k: 1 / math.factorial(2 * k + 1)), np.sin(angle) / angle)
    scalar = np.where(is_small, _series(near, lambda k: 1 / math.factorial(2 * k)), np.cos(angle))
    return _rotation(np.concatenate([ratio * half, scalar], -1))


@form(Rotation.from_mrp)
def from_mrp(mrp: Any) -> Any:
    p = _given(mrp, 3)
    return _rotation(np.concatenate([2 * p, 1 - _squared(p)], -1) / (1 + _squared(p)))


@form(Rotation.from_euler)
def from_euler(seq: str, angles: Any, degrees: bool = False) -> Any:
    half = np.atleast_1d(doubles(angles)) * (math.pi / 360 if degrees else 0.5)
    Rotation.from_euler(seq, np.zeros(np.shape(doubles(angles))))  # for its complaints
    turns = [
        np.sin(angle)[..., None] * np.eye(4)["xyz".index(axis)] + np.cos(angle)[..., None] * np.eye(4)[3]
        for axis, angle in zip(seq.lower(), _parts(half), strict=True)
    ]
    return _rotation(functools.reduce(_composed, turns if seq.isupper() else turns[::-1]))


def _cofactors(m: Any) -> tuple[Any, Any]:
    """And the determinant."""
    found = np.cross(np.roll(m, -1, -2), np.roll(m, -2, -2))
    return found, np.sum(m[..., :1, :] * found[..., :1, :], -1, keepdims=True)


def _nearest_rotation(m: Any) -> Any:
    """The polar factor. It is taken even of a rotation, whose neighbours SciPy would orthogonalise."""

    def step(carry: list[Atom], _: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        x = wrap(carry[0])
        cofactors, determinant = _cofactors(x)
        size = np.cbrt(determinant)
        return [(0.5 * (x / size + cofactors / (size * size))).atom], []

    check(
        ~(_cofactors(m)[1] <= 0),
        "Non-positive determinant (left-handed or null coordinate frame) in a rotation matrix.",
    )
    return wrap(loop(step, [m.atom], [], _POLAR_STEPS)[0][0])


@form(Rotation.from_matrix)
def from_matrix(matrix: Any, *, assume_valid: bool = False) -> Any:
    """Each row of the table is a multiple of the quaternion. The one with the largest diagonal entry is taken."""
    m = _given(matrix, 3, 3) if assume_valid else _nearest_rotation(_given(matrix, 3, 3))
    diagonal = np.diagonal(m, axis1=-2, axis2=-1)
    trace = np.sum(diagonal, -1, keepdims=True)
    axial = _joined(*(m[..., (k + 2) % 3, (k + 1) % 3] - m[..., (k + 1) % 3, (k + 2) % 3] for k in range(3)))
    upper = np.concatenate([m + m.mT + (1 - trace[..., None]) * np.eye(3), axial[..., None]], -1)
    table = np.concatenate([upper, np.concatenate([axial, 1 + trace], -1)[..., None, :]], -2)
    best = np.argmax(np.concatenate([diagonal, trace], -1), -1)
    q = np.take_along_axis(table, best[..., None, None], -2)[..., 0, :]
    return _rotation(q / np.sqrt(_squared(q)))


@form(Rotation.concatenate)
def concatenate(rotations: Any) -> Any:
    if isinstance(rotations, Rotation):
        return _rotation(_quaternion(rotations))
    return _rotation(np.concatenate([np.atleast_2d(_quaternion(x)) for x in rotations]))


# ---- To other forms


@methods(Rotation, "as_quat")
def as_quat(rotation: Any, canonical: bool = False, *, scalar_first: bool = False) -> Any:
    q = _canonical(_quaternion(rotation)) if canonical else _quaternion(rotation)
    return fresh(np.roll(q, 1, -1) if scalar_first else q)


@methods(Rotation, "as_matrix")
def as_matrix(rotation: Any) -> Any:
    x, y, z, w = _parts(_quaternion(rotation))
    rows = (
        (w * w + x * x - y * y - z * z, 2 * (x * y - z * w), 2 * (x * z + y * w)),
        (2 * (x * y + z * w), w * w - x * x + y * y - z * z, 2 * (y * z - x * w)),
        (2 * (x * z - y * w), 2 * (y * z + x * w), w * w - x * x - y * y + z * z),
    )
    return np.stack([_joined(*row) for row in rows], -2)


@methods(Rotation, "as_rotvec")
def as_rotvec(rotation: Any, degrees: bool = False) -> Any:
    q = _canonical(_quaternion(rotation))
    v, w = q[..., :3], q[..., 3:]
    is_small = _squared(v) < _SMALL * w * w
    length, scalar = np.sqrt(np.where(is_small, 1.0, _squared(v))), np.where(is_small, w, 1.0)
    near = _series(-_squared(v) / (scalar * scalar), lambda k: 1 / (2 * k + 1)) / scalar
    return v * np.where(is_small, near, np.arctan2(length, w) / length) * (360 / math.pi if degrees else 2.0)


@methods(Rotation, "as_mrp")
def as_mrp(rotation: Any) -> Any:
    q = _quaternion(rotation)
    q = np.where(q[..., 3:] < 0, -q, q)
    return q[..., :3] / (1 + q[..., 3:])


@methods(Rotation, "as_euler")
def as_euler(rotation: Any, seq: str, degrees: bool = False, *, suppress_warnings: bool = False) -> Any:
    """By Bernardes and Viollet's formulas. In gimbal lock the third angle is 0."""
    Rotation.from_rotvec([0.1, 0.2, 0.3]).as_euler(seq)  # for its complaints
    q, (i, j, last) = (
        _parts(_quaternion(rotation)),
        map("xyz".index, seq if seq.islower() else seq[::-1].lower()),
    )
    k = 3 - i - j
    sign = (i - j) * (j - k) * (k - i) // 2
    a, b, c, d = q[3], q[i], q[j], sign * q[k]
    if last != i:
        a, b, c, d = a - c, b + d, c + a, d - b
    middle, mean, gap = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b)), np.arctan2(b, a), np.arctan2(d, c)
    is_flat, is_locked = middle <= 1e-7, (middle <= 1e-7) | (middle >= math.pi - 1e-7)
    if not suppress_warnings:
        caution(
            UserWarning,
            "Gimbal lock detected. Setting third angle to zero "
            "since it is not possible to uniquely determine all angles.",
            is_locked.atom,
        )
    alone = 2 * np.where(is_flat, mean, -gap if seq.islower() else gap)
    locked = (alone, 0.0) if seq.islower() else (0.0, alone)
    first, third = np.where(is_locked, locked[0], mean - gap), np.where(is_locked, locked[1], mean + gap)
    angles = (
        _joined(first, middle, third) if last == i else _joined(first, middle - math.pi / 2, sign * third)
    )
    angles = np.where(
        angles < -math.pi, angles + 2 * math.pi, np.where(angles > math.pi, angles - 2 * math.pi, angles)
    )
    return (angles if seq.islower() else angles[..., ::-1]) * (180 / math.pi if degrees else 1.0)


# ---- Operations


@methods(Rotation, "apply")
def apply(rotation: Any, vectors: Any, inverse: bool = False) -> Any:
    m = as_matrix(rotation)
    return np.sum((m.mT if inverse else m) * _given(vectors, 3)[..., None, :], -1)


@methods(Rotation, "inv")
def inv(rotation: Any) -> Any:
    return _rotation(_quaternion(rotation) * np.array([-1.0, -1.0, -1.0, 1.0]))


@methods(Rotation, "magnitude")
def magnitude(rotation: Any) -> Any:
    return np.linalg.norm(as_rotvec(rotation), axis=-1)


@methods(Rotation, "__mul__")
def multiply(rotation: Any, other: Any) -> Any:
    if not isinstance(other, Rotation):
        return NotImplemented
    return construct(_composed(*np.broadcast_arrays(_quaternion(rotation), _quaternion(other))))


@methods(Rotation, "__pow__")
def power(rotation: Any, n: Any) -> Any:
    """SciPy keeps the sign of the quaternion for the powers 1 and -1."""
    times, q = doubles(n).reshape(()), _quaternion(rotation)
    sign = np.where(
        (abs(times) >= 1) & (abs(times) <= 1), np.sign(np.sum(q * _canonical(q), -1, keepdims=True)), 1.0
    )
    return _rotation(sign * _quaternion(from_rotvec(times * as_rotvec(rotation))))


@methods(Rotation, "__getitem__")
def get(rotation: Any, indexer: Any) -> Any:
    if _quaternion(rotation).ndim == 1:
        raise TypeError("Single rotation is not subscriptable.")
    return _rotation(_quaternion(rotation)[indexer, ...])


@methods(Rotation, "approx_equal")
def approx_equal(rotation: Any, other: Any, atol: Any = None, degrees: bool = False) -> Any:
    refuse_options("Rotation.approx_equal", degrees=degrees and atol is None)
    most = 1e-8 if atol is None else atol * (math.pi / 180 if degrees else 1.0)
    is_close, single = magnitude(multiply(other, inv(rotation))) < most, Rotation.identity()
    return (
        is_close[None] if not is_close.ndim and np.ndim(single.approx_equal(single)) else is_close
    )  # SciPy 1.17


# ---- Fits


def _weights(weights: Any, count: int) -> Any:
    given = doubles(np.ones(count) if weights is None else weights)
    if given.shape != (count,):
        raise ShapeError(f"Expected one weight for each of {count} items, got shape {given.shape}.")
    check(~(given < 0), "`weights` may not contain negative values")
    require(
        np.isfinite(given).atom,
        lambda _: UnsupportedError("fad cannot fit a rotation with an infinite weight."),
    )
    return given[:, None]


@methods(Rotation, "mean")
def mean(rotation: Any, weights: Any = None, axis: Any = None) -> Any:
    q = np.atleast_2d(_quaternion(rotation))
    refuse_options("Rotation.mean", axis=axis is not None or q.ndim > 2 or not len(q))
    return _rotation(np.linalg.eigh((_weights(weights, len(q)) * q).T @ q)[1][:, -1])


@form(Rotation.align_vectors)
def align_vectors(a: Any, b: Any, weights: Any = None, return_sensitivity: bool = False) -> Any:
    """Kabsch's algorithm."""
    a, b = _given(a, 3), _given(b, 3)
    if a.shape != b.shape or a.ndim != 2 or len(a) < 2:
        refuse("Rotation.align_vectors of anything but two equal stacks of several vectors")
    w = _weights(weights, len(a))
    profile = (w * a).T @ b
    u, s, vt = np.linalg.svd(profile)
    signs = np.where((np.linalg.det(u @ vt) < 0) & (np.arange(3) == 2), -1.0, 1.0)
    m, s = (u * signs) @ vt, s * signs
    caution(
        UserWarning,
        "Optimal rotation is not uniquely or poorly defined for the given sets of vectors.",
        (s[1] + s[2] < 1e-16 * s[0]).atom,
    )
    fit = from_matrix(m, assume_valid=True), np.linalg.norm(np.sqrt(w) * (a - b @ m.T))
    if not return_sensitivity:
        return fit
    spread = np.sum(s * np.roll(s, 1)) * np.eye(3) + profile @ profile.T
    return *fit, np.mean(w) / np.prod(s + np.roll(s, 1)) * spread
