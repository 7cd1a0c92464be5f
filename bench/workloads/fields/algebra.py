"""Dense linear algebra and table algorithms, written with loops and slices."""

import math

import numpy as np

from .registry import program


@program
def truss(rng, size):
    """Structural engineering: LU with partial pivoting, then two triangular solves."""

    def factor(a):
        n = a.shape[0]
        order = np.arange(n)
        for k in range(n - 1):
            p = k + np.argmax(np.abs(a[k:, k]))
            if p != k:
                a[[k, p]] = a[[p, k]]
                order[k], order[p] = order[p], order[k]
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return order

    def f(stiffness, load):
        lu = stiffness.copy()
        u = load[factor(lu)]
        n = len(u)
        for i in range(1, n):
            u[i] -= lu[i, :i] @ u[:i]
        for i in reversed(range(n)):
            u[i] = (u[i] - lu[i, i + 1 :] @ u[i + 1 :]) / lu[i, i]
        return load @ u

    n = size(150)
    return f, rng.permutation(rng.normal(size=(n, n)) + 4 * math.sqrt(n) * np.eye(n)), rng.normal(size=n)


@program
def orbitals(rng, size):
    """Quantum chemistry: modified Gram-Schmidt, then the energy of the orthonormal orbitals."""

    def f(coefficients, hamiltonian):
        a = np.array(coefficients)
        n = a.shape[1]
        q = np.zeros_like(a)
        r = np.zeros((n, n), dtype=a.dtype)
        for k in range(n):
            r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
            assert r[k, k] > 1e-10, f"orbital {k} depends on the others"
            q[:, k] = a[:, k] / r[k, k]
            for j in range(k + 1, n):
                r[k, j] = np.dot(q[:, k], a[:, j])
                a[:, j] -= q[:, k] * r[k, j]
        return 2 * sum(q[:, i] @ hamiltonian @ q[:, i] for i in range(n // 2)) + np.log(np.diag(r)).sum()

    m, n = size(160), size(100)
    h = rng.normal(size=(m, m))
    return f, rng.normal(size=(m, n)), h + h.T


@program
def speech(rng, size):
    """Speech coding: autocorrelation and the Levinson-Durbin recursion."""

    def f(signal, order):
        n = len(signal)
        r = np.array([signal[: n - lag] @ signal[lag:] for lag in range(order + 1)])
        r = r[1:] / r[0]
        y = np.empty_like(r)
        alpha, beta = -r[0], 1.0
        y[0] = alpha
        for k in range(1, order):
            beta *= 1.0 - alpha * alpha
            alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
            y[:k] += alpha * y[:k][::-1]
            y[k] = alpha
        return math.log(beta) + np.sum(y**2)

    return f, rng.normal(size=size(4000)), size(600)


@program
def portfolio(rng, size):
    """Risk management: symmetric rank-k and rank-2k updates of a lower triangle, and a triangular product."""

    def f(exposure, hedge, prior, weights, alpha=0.7, beta=0.3):
        c = prior.copy()
        n, m = exposure.shape
        for i in range(n):
            c[i, : i + 1] *= beta
            for k in range(m):
                c[i, : i + 1] += alpha * exposure[i, k] * exposure[: i + 1, k]
                c[i, : i + 1] += exposure[: i + 1, k] * hedge[i, k] + hedge[: i + 1, k] * exposure[i, k]
        b = weights.copy()
        for i in range(n):
            for j in range(b.shape[1]):
                b[i, j] += np.dot(c[i + 1 :, i], b[i + 1 :, j])
        return np.linalg.norm(b)

    n, m = size(100), size(60)
    return f, rng.normal(size=(n, m)), rng.normal(size=(n, m)), np.eye(n), rng.normal(size=(n, 8))


@program
def coexpression(rng, size):
    """Genomics: a correlation matrix row by row, and the connectivity of its soft-thresholded network."""

    def f(counts):
        data = np.log1p(counts)
        samples, genes = data.shape
        spread = np.std(data, axis=0)
        spread[spread <= 0.1] = 1.0
        data -= np.mean(data, axis=0)
        data /= np.sqrt(samples) * spread
        corr = np.eye(genes, dtype=data.dtype)
        for i in range(genes - 1):
            corr[i + 1 :, i] = corr[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
        connectivity = []
        for i, row in enumerate(corr):
            strong = row[np.abs(row) > 0.05]
            connectivity.append(np.sum(strong**2) - row[i] ** 2)
        return np.mean(connectivity)

    return f, rng.gamma(2.0, 5.0, size=(size(80), size(300))) + 0.1


@program
def roads(rng, size):
    """Transport planning: Floyd-Warshall, and the travel time of all trips within reach."""

    def f(minutes, linked, trips):
        n = len(minutes)
        dist = np.where(linked, minutes, np.inf)
        np.fill_diagonal(dist, 0.0)
        for k in range(n):
            for i in range(n):
                if math.isinf(dist[i, k]):
                    continue
                dist[i, :] = np.minimum(dist[i, :], dist[i, k] + dist[k, :])
        total = 0.0
        for origin, destination in trips:
            if dist[origin, destination] < np.inf:
                total += dist[origin, destination]
        return total / len(trips)

    n = size(120)
    linked = rng.random((n, n)) < 0.3
    return f, rng.uniform(1, 20, (n, n)), linked, rng.integers(0, n, (size(3000), 2))
