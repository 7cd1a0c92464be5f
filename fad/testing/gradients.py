"""Checks derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad import capture, tree
from fad.api.gradients import jit
from fad.api.products import jvp, vjp
from fad.errors import ArgumentError
from fad.runtime.recording import positions
from fad.runtime.typed import Argnums
from fad.testing.parting import parting_line
from fad.trace.leaves import as_host

Vector = list[Any]
Map = Callable[[Vector], Vector]
_STEP = 1e-5
_ROUNDING = 4 * np.finfo(float).eps
_STENCIL = 1, -1, 2, -2


def _is_float(leaf: Any) -> bool:
    return tree.is_numeric(leaf) and ("float" in _kind(leaf) or "complex" in _kind(leaf))


def _kind(leaf: Any) -> str:
    return str(getattr(leaf, "dtype", type(leaf).__name__))


def _widened(leaf: Any) -> np.ndarray:
    return np.array(as_host(leaf), np.complex128 if "complex" in _kind(leaf) else np.float64)


def _dot(first: Vector, second: Vector) -> float:
    return float(sum(np.vdot(a, b).real for a, b in zip(first, second, strict=True)))


def _slope(a: Any, b: Any, c: Any, d: Any) -> Any:
    """From the stencil's four points, so that the error falls with the fourth power of the step."""
    return (8 * (a - b) - (c - d)) / (12 * _STEP)


def _noise(value: Any) -> float:
    """Differences of large values are no better than those values' rounding."""
    return float(_ROUNDING * np.max(np.abs(value), initial=0) / _STEP)


class _Checker:
    def __init__(self, rtol: float, atol: float, backend: str | None) -> None:
        self.rtol, self.atol, self.backend = rtol, atol, backend
        self.random = np.random.default_rng(0)

    def like(self, vector: Vector) -> Vector:
        draw = lambda x: self.random.normal(size=np.shape(x))
        return [np.asarray(draw(x) + 1j * draw(x) if "complex" in _kind(x) else draw(x)) for x in vector]

    def is_close(self, found: Any, expected: Any, noise: float) -> bool:
        scale = np.max(np.abs(expected), initial=0)
        return bool(
            np.all(np.abs(found - expected) <= self.atol + self.rtol * scale + noise)
        )  # NaN fails too

    def agrees(self, tangent: Any, around: Vector) -> bool:
        """For a value on the way, of which only the finite elements need have a derivative."""
        is_finite = np.isfinite(around).all(axis=0)
        around = [np.where(is_finite, y, 0) for y in around]
        return self.is_close(np.where(is_finite, tangent, 0), _slope(*around), _noise(around[0]))

    def check(self, function: Map, x: Vector, order: int, history: str = "") -> None:
        """Along one random direction, and then the same for both derivatives as functions of x."""
        compiled = jit(function, backend=self.backend)
        values = compiled(x)
        if not values:
            raise ArgumentError("check_grads has nothing to check, because the function returns no float.")
        direction, weights = self.like(x), self.like(values)
        noises = list(map(_noise, values))
        around = [
            [np.asarray(a + t * _STEP * d) for a, d in zip(x, direction, strict=True)] for t in _STENCIL
        ]
        expected = list(map(_slope, *map(compiled, around)))

        def expect(found: Any, expected: Any, noise: float, what: str) -> None:
            if not self.is_close(found, expected, noise):
                source = parting_line(function, x, direction, around, self.agrees)
                line = f"\nThey first part at\n{source.quoted()}" if source else ""
                raise AssertionError(
                    f"{what} disagrees with finite differences:\n{found}\nagainst\n{expected}{line}"
                )

        pushed = lambda x: jvp(function, (x,), (direction,), backend=self.backend)[1]
        pulled = lambda x: vjp(function, x, backend=self.backend)[1](weights)[0]
        for found, slope, noise in zip(pushed(x), expected, noises, strict=True):
            expect(found, slope, noise, f"forward mode{history}")
        size = _dot([np.abs(w) for w in weights], [np.abs(slope) for slope in expected])
        found, wanted = (
            np.array([_dot(pulled(x), direction), size]),
            np.array([_dot(weights, expected), size]),
        )
        noise = sum(np.linalg.norm(w) * own for w, own in zip(weights, noises, strict=True))
        expect(found, wanted, noise, f"reverse mode{history}")
        if order > 1:
            self.check(pushed, x, order - 1, f" over forward mode{history}")
            self.check(pulled, x, order - 1, f" over reverse mode{history}")


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    *,
    argnums: Argnums | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    backend: str | None = "numpy",
) -> None:
    """Raises AssertionError unless the derivatives of `f` at `args` match finite differences.

    Both modes are checked, nested in every way up to `order`, with all floats and complex numbers in double precision.
    Other leaves are left as they are. A difference may be `atol` (1e-7) plus `rtol`
    (1e-5) times the size of the expected array, plus the rounding error of the differences.
    The point must not lie on a kink. The message names the first line at which the two part.
    """
    if not isinstance(args, tuple | list) or order < 1:
        raise ArgumentError("check_grads needs a tuple of arguments, and an order of 1 or more.")
    chosen = range(len(args)) if argnums is None else positions(argnums, len(args))
    leaves, structure = tree.flatten(tuple(args))
    owners = [path[0] for path in structure.paths()]
    leaves = [_widened(leaf) if _is_float(leaf) else leaf for leaf in leaves]
    places = [k for k, leaf in enumerate(leaves) if _is_float(leaf) and owners[k] in chosen]
    if not places:
        raise ArgumentError("check_grads found no float among the arguments to differentiate by.")

    def function(x: Vector) -> Vector:
        moved = dict(zip(places, x, strict=True))
        given = [moved.get(k, leaf) for k, leaf in enumerate(leaves)]
        own = [leaf * 1 if _is_float(leaf) else leaf for leaf in given]  # f may update them in place
        return [leaf for leaf in tree.leaves(capture.call(f, *structure.unflatten(own))) if _is_float(leaf)]

    checker = _Checker(1e-5 if rtol is None else rtol, 1e-7 if atol is None else atol, backend)
    checker.check(function, [leaves[k] for k in places], order)
