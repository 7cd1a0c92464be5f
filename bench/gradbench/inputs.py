"""Inputs drawn as GradBench draws them, with arrays in place of JSON lists. The defaults are its largest sizes."""

from typing import Any

import numpy as np

Input = dict[str, Any]


def lse(rng: np.random.Generator, n: int = 1_280_000) -> Input:
    return {"x": rng.random(n)}


def llsq(rng: np.random.Generator, n: int = 16392, m: int = 128) -> Input:
    return {"x": rng.random(m), "n": n}


def gmm(rng: np.random.Generator, d: int = 64, k: int = 100, n: int = 1000) -> Input:
    shapes = {"x": (n, d), "alpha": (k,), "q": (k, d), "l": (k, d * (d - 1) // 2)}
    normal = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    return {**normal, "mu": rng.random((k, d)), "d": d, "k": k, "n": n, "m": 0, "gamma": 1.0}


def kmeans(rng: np.random.Generator, k: int = 1000, n: int = 10_000, d: int = 16) -> Input:
    points = rng.random((n, d))
    return {"points": points, "centroids": points[-k:].copy()}


def ode(rng: np.random.Generator, n: int = 100_000, s: int = 100) -> Input:
    return {"x": rng.random(n), "s": s}


def lstm(rng: np.random.Generator, layers: int = 6, c: int = 8192, b: int = 14) -> Input:
    """Random bits stand in for GradBench's text."""
    shapes = {"main_params": (2 * layers, 4 * b), "extra_params": (3, b), "state": (2 * layers, b)}
    return {name: rng.random(shape) for name, shape in shapes.items()} | {
        "sequence": rng.integers(2, size=(c, b))
    }


def ba(rng: np.random.Generator, n: int = 356, m: int = 226_730, p: int = 1_255_268) -> Input:
    fields = {
        "cam": rng.normal(size=11) / 4,
        "x": rng.random(3) + 9,
        "w": rng.random(),
        "feat": rng.random(2),
    }
    return {"n": n, "m": m, "p": p, **fields}


def ht(rng: np.random.Generator, vertices: int = 10_000, n: int = 100_000) -> Input:
    """A random hand stands in for GradBench's. As there, the triangles use only its first 544 vertices."""
    model = {
        "parents": [-1] + [0 if j % 4 == 1 else j - 1 for j in range(1, 22)],
        "base_relatives": np.eye(4) + rng.normal(size=(22, 4, 4)) / 9,
        "inverse_base_absolutes": np.eye(4) + rng.normal(size=(22, 4, 4)) / 9,
        "base_positions": np.c_[rng.normal(size=(vertices, 3)), np.ones(vertices)],
        "weights": rng.random((vertices, 22)),
        "triangles": rng.integers(min(vertices, 544), size=(1084, 3)),
        "is_mirrored": False,
    }
    data = {"model": model, "correspondences": rng.integers(1084, size=n), "points": rng.normal(size=(n, 3))}
    return {"theta": rng.normal(size=26), "us": rng.random((n, 2)), "data": data}


def det(rng: np.random.Generator, ell: int = 11) -> Input:
    return {"A": rng.random(ell * ell), "ell": ell}


def particle(rng: np.random.Generator) -> Input:
    return {"w": 0.0}


def saddle(rng: np.random.Generator) -> Input:
    return {"start": [1.0, 1.0]}
