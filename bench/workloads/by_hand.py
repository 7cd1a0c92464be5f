"""Gradients written by hand in numba for one problem each, on one thread: what a compiler could reach."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from bench.workloads.standard import ODE_STEP

fast = numba.njit(fastmath=True, error_model="numpy")


@fast
def rosenbrock(x: Any) -> Any:
    n = len(x)
    gradient, value = np.empty(n), 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    gradient[0] = -400 * x[0] * (x[1] - x[0] ** 2) - 2 * (1 - x[0])
    before, here, after, inner = x[:-2], x[1:-1], x[2:], gradient[1:-1]
    for i in range(n - 2):
        gap = after[i] - here[i] ** 2
        value += 100 * gap**2 + (1 - here[i]) ** 2
        inner[i] = 200 * (here[i] - before[i] ** 2) - 400 * here[i] * gap - 2 * (1 - here[i])
    gradient[-1] = 200 * (x[-1] - x[-2] ** 2)
    return value, gradient


@fast
def logistic(w: Any, x: Any, y: Any) -> Any:
    gradient, value = np.zeros(len(w)), 0.0
    for i in range(len(x)):
        z = 0.0
        for j in range(len(w)):
            z += x[i, j] * w[j]
        grown = np.exp(z)
        value += np.log1p(grown) - y[i] * z
        slope = grown / (1 + grown) - y[i]
        for j in range(len(w)):
            gradient[j] += slope * x[i, j]
    return value / len(x), gradient / len(x)


@fast
def pairs(points: Any) -> Any:
    """It visits every ordered pair, as the formula does, and uses the symmetry only for the gradient."""
    x, y, z = points[:, 0].copy(), points[:, 1].copy(), points[:, 2].copy()
    gradient, value = np.empty_like(points), 0.0
    for i in range(len(x)):
        gx = gy = gz = 0.0
        for j in range(len(x)):
            dx, dy, dz = x[i] - x[j], y[i] - y[j], z[i] - z[j]
            inverse = 1 / (dx * dx + dy * dy + dz * dz + 0.5)
            cube = inverse * inverse * inverse
            value += cube * cube - cube
            slope = (12 - 24 * cube) * cube * inverse
            gx, gy, gz = gx + slope * dx, gy + slope * dy, gz + slope * dz
        gradient[i, 0], gradient[i, 1], gradient[i, 2] = gx, gy, gz
    return value, gradient


@fast
def ode(rates: Any, start: Any, observed: Any) -> Any:
    a, b, c, d = rates
    reach, share = (
        (0.0, ODE_STEP / 2, ODE_STEP / 2, ODE_STEP),
        (ODE_STEP / 6, ODE_STEP / 3, ODE_STEP / 3, ODE_STEP / 6),
    )
    stages, errors = np.empty((len(observed), 4, 2)), np.empty_like(observed)
    u, v, value = start[0], start[1], 0.0
    for t in range(len(observed)):
        du = dv = sum_u = sum_v = 0.0
        for k in range(4):
            p, q = u + reach[k] * du, v + reach[k] * dv
            stages[t, k, 0], stages[t, k, 1] = p, q
            du, dv = p * (a - b * q), q * (c * p - d)
            sum_u, sum_v = sum_u + share[k] * du, sum_v + share[k] * dv
        u, v = u + sum_u, v + sum_v
        errors[t, 0], errors[t, 1] = u - observed[t, 0], v - observed[t, 1]
        value += errors[t, 0] ** 2 + errors[t, 1] ** 2
    to_u = to_v = to_a = to_b = to_c = to_d = 0.0
    for t in range(len(observed) - 1, -1, -1):
        to_u, to_v = to_u + 2 * errors[t, 0], to_v + 2 * errors[t, 1]
        end_u, end_v, later_u, later_v = to_u, to_v, 0.0, 0.0
        for k in range(3, -1, -1):
            p, q = stages[t, k, 0], stages[t, k, 1]
            to_du, to_dv = share[k] * end_u + later_u, share[k] * end_v + later_v
            to_a, to_b, to_c, to_d = (
                to_a + to_du * p,
                to_b - to_du * p * q,
                to_c + to_dv * p * q,
                to_d - to_dv * q,
            )
            to_p, to_q = to_du * (a - b * q) + to_dv * c * q, to_dv * (c * p - d) - to_du * b * p
            to_u, to_v, later_u, later_v = to_u + to_p, to_v + to_q, reach[k] * to_p, reach[k] * to_q
    return value, np.array([to_a, to_b, to_c, to_d])


GRADIENTS = {
    "rosenbrock_100": rosenbrock,
    "rosenbrock_1m": rosenbrock,
    "logistic": logistic,
    "pairs": pairs,
    "ode": ode,
}
