"""Times a gradient through spsolve beside SciPy's value, and a sparse Jacobian beside the compiled value.

All is in processor time on one thread. Each call has new values, so no factor is carried from one to the next.
"""

import itertools
import time

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

import fad


def best_times(functions, points, rounds):
    """They take turns, so that a change in the machine's load meets them all."""
    best = [np.inf] * len(functions)
    for _, x in zip(range(rounds), itertools.cycle(points)):
        for k, function in enumerate(functions):
            start = time.process_time()
            function(x)
            best[k] = min(best[k], time.process_time() - start)
    return best


def first_call(function, x):
    start = time.process_time()
    result = function(x)
    return result, time.process_time() - start


def compliance_of(n):
    """Heat conduction in n x n bilinear elements, held cold along two sides, with n x n unknowns."""
    nodes = np.arange((n + 1) ** 2).reshape(n + 1, n + 1)
    corners = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], -1).reshape(-1, 4)
    rows, columns = np.repeat(corners, 4, 1).ravel(), np.tile(corners, 4).ravel()
    element = np.array([np.roll([4.0, -1, -2, -1], k) for k in range(4)]).ravel() / 6
    free, load = nodes[1:, 1:].ravel(), np.ones(n * n)

    def compliance(density):
        values = (1e-3 + density[:, None] ** 3) * element
        stiffness = sparse.coo_matrix((values.ravel(), (rows, columns))).tocsc()
        return load @ spsolve(stiffness[free, :][:, free], load)

    return compliance


def laplacian(u):
    p = np.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


def allen_cahn(u):
    return laplacian(u) + u - u**3


def bratu(u):
    return laplacian(u) + 1e-5 * np.exp(u)


def bratu_in_loops(u):
    p, residual = np.pad(u, 1), np.zeros_like(u)
    for i in range(u.shape[0]):
        for j in range(u.shape[1]):
            around = p[i, j + 1] + p[i + 2, j + 1] + p[i + 1, j] + p[i + 1, j + 2]
            residual[i, j] = around - 4 * u[i, j] + 1e-5 * np.exp(u[i, j])
    return residual


def main():
    numba.set_num_threads(1)
    random = np.random.default_rng(0)
    print(f"{'work':38} {'first call, s':>13} {'fad, ms':>9} {'value, ms':>10} {'ratio':>6}")

    def report(name, first, own, value):
        print(f"{name:38} {first:13.2f} {own * 1e3:9.2f} {value * 1e3:10.3f} {own / value:6.2f}")

    with fad.options(disk_cache=False):
        compliance, points = compliance_of(100), random.uniform(0.3, 1, (3, 10_000))
        gradient = fad.value_and_grad(compliance)
        (value, _), first = first_call(gradient, points[2])
        assert np.isclose(value, compliance(points[2]), 1e-9)
        report("spsolve, 10,000 unknowns", first, *best_times([gradient, compliance], points, 12))

        points = random.uniform(0, 1, (2, 500, 500))
        for stencil in (allen_cahn, bratu, bratu_in_loops):
            jacobian, value = fad.jacobian(stencil, sparse=True), fad.jit(stencil)
            matrix, first = first_call(jacobian, points[0])
            assert np.allclose(
                matrix @ points[1].ravel(), fad.jvp(stencil, (points[0],), (points[1],))[1].ravel()
            )
            report(
                f"Jacobian of {stencil.__name__}, 250,000", first, *best_times([jacobian, value], points, 30)
            )


if __name__ == "__main__":
    main()
