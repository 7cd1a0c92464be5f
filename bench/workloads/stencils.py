"""Chains of stencils on whole arrays, as scientists write them. Each takes `numpy` or `jax.numpy` first."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Any
INNER = slice(1, -1)


def _added(u: Array, place: tuple[slice, ...], change: Array) -> Array:
    if type(u).__module__.startswith("jax"):
        return u.at[place].add(change)
    u[place] += change
    return u


def _steps(xp: Any, count: int, step: Callable[[int, Array], Array], u: Array) -> Array:
    if xp is not np:  # written out, they take JAX minutes to compile
        return importlib.import_module("jax").lax.fori_loop(0, count, step, u)
    for k in range(count):
        u = step(k, u)
    return u


def diffusion(xp: Any, u: Array, c: Array) -> Array:
    """Fourth-order horizontal diffusion with flux limiters, from weather models. The levels come last."""
    lap = 4 * u[1:-1, 1:-1] - (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    fx = lap[1:, 1:-1] - lap[:-1, 1:-1]
    fx = xp.where(fx * (u[2:-1, 2:-2] - u[1:-2, 2:-2]) > 0, 0, fx)
    fy = lap[1:-1, 1:] - lap[1:-1, :-1]
    fy = xp.where(fy * (u[2:-2, 2:-1] - u[2:-2, 1:-2]) > 0, 0, fy)
    out = u[2:-2, 2:-2] - c[2:-2, 2:-2] * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1])
    return xp.sum(out**2)


def _along(axis: int, start: int | None, stop: int | None, others: slice = slice(None)) -> tuple[slice, ...]:
    return tuple(slice(start, stop) if d == axis else others for d in range(3))


def muscl(xp: Any, u: Array, speed: Array) -> Array:
    """Two steps of upwind advection in three dimensions, with slopes limited by minmod."""
    for _ in range(2):
        change = 0
        for d in range(3):
            q, v = (x[_along(d, None, None, slice(2, -2))] for x in (u, speed))
            jump = xp.diff(q, axis=d)
            a, b = jump[_along(d, 1, None)], jump[_along(d, None, -1)]
            slope = xp.where(a * b > 0, xp.sign(a) * xp.minimum(abs(a), abs(b)), 0)
            left = (q[_along(d, 1, -1)] + 0.5 * slope)[_along(d, None, -1)]
            right = (q[_along(d, 1, -1)] - 0.5 * slope)[_along(d, 1, None)]
            face = v[_along(d, 1, -2)]
            change = change + xp.diff(face * xp.where(face > 0, left, right), axis=d)
        u, speed = u[2:-2, 2:-2, 2:-2] - 0.1 * change, speed[2:-2, 2:-2, 2:-2]
    return xp.sum(u**2)


def weno(xp: Any, u: Array, target: Array) -> Array:
    """A periodic step of advection with third-order WENO faces."""
    change = 0
    for d in range(3):
        before, after = xp.roll(u, 1, d), xp.roll(u, -1, d)
        w0, w1 = 1 / (1e-2 + (u - before) ** 2) ** 2, 2 / (1e-2 + (after - u) ** 2) ** 2
        face = (w0 * (1.5 * u - 0.5 * before) + w1 * 0.5 * (u + after)) / (w0 + w1)
        change = change + face - xp.roll(face, 1, d)
    return xp.mean((u - 0.1 * change - target) ** 2)


def shallow_water(xp: Any, h: Array, depth: Array) -> Array:
    """Three steps on a staggered grid with walls."""
    n, m = h.shape
    u, v = xp.zeros((n + 1, m), h.dtype), xp.zeros((n, m + 1), h.dtype)
    for _ in range(3):
        u = _added(u, (INNER, slice(None)), -0.1 * (h[1:] - h[:-1]))
        v = _added(v, (slice(None), INNER), -0.1 * (h[:, 1:] - h[:, :-1]))
        total = xp.pad(h + depth, 1, mode="edge")
        east = u * xp.where(u > 0, total[:-1, 1:-1], total[1:, 1:-1])
        north = v * xp.where(v > 0, total[1:-1, :-1], total[1:-1, 1:])
        h = h - 0.1 * (xp.diff(east, axis=0) + xp.diff(north, axis=1))
    return xp.sum(h**2)


def heat(xp: Any, start: Array, target: Array) -> Array:
    """Four steps of the seven-point Laplacian, in place."""
    u = start.copy()
    for _ in range(4):
        around = sum(u[_along(d, 2, None, INNER)] + u[_along(d, None, -2, INNER)] for d in range(3))
        u = _added(u, (INNER,) * 3, 0.1 * (around - 6 * u[1:-1, 1:-1, 1:-1]))
    return xp.sum((u - target) ** 2)


def box(xp: Any, u: Array, target: Array) -> Array:
    """A 27-point smoother, twice, with zeros around the grid."""
    n, m, k = u.shape
    for _ in range(2):
        wide, total = xp.pad(u, 1), 0
        for a in range(3):
            for b in range(3):
                for c in range(3):
                    total = total + 0.5 ** (1 + a + b + c) * wide[a : a + n, b : b + m, c : c + k]
        u = xp.tanh(total)
    return xp.sum((u - target) ** 2)


def gray_scott(xp: Any, u: Array, v: Array) -> Array:
    """Three periodic steps of reaction and diffusion."""
    lap = lambda z: xp.roll(z, 1, 0) + xp.roll(z, -1, 0) + xp.roll(z, 1, 1) + xp.roll(z, -1, 1) - 4 * z
    for _ in range(3):
        reaction = 0.1 * u * v * v
        u, v = u + 0.16 * lap(u) - reaction + 0.04 * (1 - u), v + 0.08 * lap(v) + reaction - 0.1 * v
    return xp.sum(v**2)


def curvature(xp: Any, level: Array, weight: Array) -> Array:
    """The Willmore energy of a level set, by `np.gradient`."""
    slopes = xp.gradient(level)
    norm = xp.sqrt(sum(s**2 for s in slopes) + 1e-2)
    return xp.sum(weight * sum(xp.gradient(s / norm, axis=d) for d, s in enumerate(slopes)) ** 2)


def variation(xp: Any, image: Array, noisy: Array) -> Array:
    """Denoising by total variation."""
    dx, dy = xp.diff(image, axis=0)[:, :-1], xp.diff(image, axis=1)[:-1]
    return xp.sum((image - noisy) ** 2) + 0.2 * xp.sum(xp.sqrt(dx**2 + dy**2 + 1e-4))


def lax_friedrichs(xp: Any, noise: Array, target: Array) -> Array:
    """Two steps of the shallow-water equations, whose three fields are stacked."""
    state = 2 + 0.1 * noise
    for _ in range(2):
        h, p, q = state
        f, g = xp.stack([p, p * p / h + h * h, p * q / h]), xp.stack([q, p * q / h, q * q / h + h * h])
        mean = 0.25 * (state[:, 2:, 1:-1] + state[:, :-2, 1:-1] + state[:, 1:-1, 2:] + state[:, 1:-1, :-2])
        state = mean - 0.1 * (f[:, 2:, 1:-1] - f[:, :-2, 1:-1] + g[:, 1:-1, 2:] - g[:, 1:-1, :-2])
    return xp.sum((state - target[:, 2:-2, 2:-2]) ** 2)


def burgers(xp: Any, start: Array, target: Array) -> Array:
    """Forty steps in place, which become a loop."""

    def step(_: int, u: Array) -> Array:
        c = u[1:-1, 1:-1]
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        carried = c * (2 * c - u[:-2, 1:-1] - u[1:-1, :-2])
        return _added(u, (INNER, INNER), 0.1 * (around - 4 * c) - 0.02 * carried)

    return xp.sum((_steps(xp, 40, step, start.copy()) - target) ** 2)


def perona_malik(xp: Any, start: Array, target: Array) -> Array:
    """Twenty steps of diffusion that stops at edges, with the boundary held."""

    def step(_: int, u: Array) -> Array:
        flows = [jump / (1 + jump**2) for jump in (xp.diff(u, axis=0), xp.diff(u, axis=1))]
        change = xp.diff(flows[0], axis=0)[:, 1:-1] + xp.diff(flows[1], axis=1)[1:-1]
        return _added(u, (INNER, INNER), 0.2 * change)

    return xp.sum((_steps(xp, 20, step, start.copy()) - target) ** 2)


class Stencil(NamedTuple):
    loss: Callable[[Any, Array, Array], Array]  # of two arrays of one shape
    small: tuple[int, ...]
    large: tuple[int, ...]
    dtype: type


STENCILS = {
    stencil.loss.__name__: stencil
    for stencil in (
        Stencil(diffusion, (36, 36, 30), (196, 196, 80), np.float64),
        Stencil(muscl, (36, 36, 36), (136, 136, 136), np.float32),
        Stencil(weno, (32, 32, 32), (128, 128, 128), np.float64),
        Stencil(shallow_water, (150, 130), (1500, 1300), np.float64),
        Stencil(heat, (31, 33, 35), (131, 133, 135), np.float64),
        Stencil(box, (30, 30, 50), (120, 120, 150), np.float32),
        Stencil(gray_scott, (128, 128), (1536, 1536), np.float32),
        Stencil(curvature, (29, 31, 37), (99, 121, 147), np.float64),
        Stencil(variation, (255, 255), (2047, 2047), np.float32),
        Stencil(lax_friedrichs, (3, 100, 100), (3, 800, 800), np.float64),
        Stencil(burgers, (66, 66), (402, 402), np.float64),
        Stencil(perona_malik, (100, 100), (800, 800), np.float32),
    )
}
