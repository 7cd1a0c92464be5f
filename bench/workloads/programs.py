"""Programs with loops, written as their authors would write them, with no thought for fad.

`PROGRAMS[name](scale)` gives `(f, x, *data)`: differentiate `f(x, *data)` by `x`. Each `f` is plain Python and NumPy.
The work grows about in proportion to `scale`.
All but those in `PYTHON_ONLY` also compile with `numba.njit`, whose time for the value alone is the floor.
"""

import math
from dataclasses import dataclass

import numpy as np
from numba.extending import register_jitable

PROGRAMS = {}
PYTHON_ONLY = {"circuit"}


def program(make):
    PROGRAMS[make.__name__] = lambda scale=1: make(np.random.default_rng(0), scale)
    return make


@program
def volatility(rng, scale):
    """A scalar recurrence over data."""

    def f(p, returns):
        omega, alpha, beta = p
        variance, total = returns.var(), 0
        for r in returns:
            total += math.log(variance) + r * r / variance
            variance = omega + alpha * r * r + beta * variance
        return 0.5 * total / len(returns)

    return f, np.array([0.05, 0.1, 0.85]), rng.normal(size=int(50_000 * scale))


@program
def catchment(rng, scale):
    """Branches on the state in every step, and gaps in the observations."""

    def f(p, rain, heat, gauge):
        capacity, melt_rate, drain, shape = p[0], p[1], p[2], p[3]
        snow, soil, store = 0.0, 0.5 * capacity, 0.0
        flow = np.zeros(len(rain))
        for day in range(len(rain)):
            if heat[day] < 0:
                snow += rain[day]
                water = 0.0
            else:
                melt = min(snow, melt_rate * heat[day])
                snow -= melt
                water = rain[day] + melt
            runoff = water * (soil / capacity) ** shape
            soil += water - runoff - 0.002 * max(heat[day], 0.0) * soil
            if soil > capacity:
                runoff += soil - capacity
                soil = capacity
            store += runoff
            flow[day] = drain * store
            store -= flow[day]
        seen = ~np.isnan(gauge)
        return np.mean((flow[seen] - gauge[seen]) ** 2)

    n = int(20_000 * scale)
    heat = 8 + 12 * np.sin(np.arange(n) * 2 * np.pi / 365) + 3 * rng.normal(size=n)
    gauge = np.where(rng.random(n) < 0.1, np.nan, rng.gamma(2, 1, n))
    return f, np.array([150.0, 2.5, 0.1, 1.8]), rng.exponential(6, n) * (rng.random(n) < 0.4), heat, gauge


@program
def cutoff_pairs(rng, scale):
    """A triangular nest with `continue`, in a periodic box."""

    def f(x, box):
        energy = 0.0
        for i in range(len(x)):
            for j in range(i):
                r2 = 0.0
                for k in range(3):
                    d = x[i, k] - x[j, k]
                    d -= box * np.rint(d / box)
                    r2 += d * d
                if r2 > 6.25:
                    continue
                s = 1.0 / (r2 * r2 * r2)
                energy += 4 * s * (s - 1)
        return energy

    n = round(10 * scale ** (1 / 6))
    sites = np.stack(np.meshgrid(*[np.arange(float(n))] * 3), axis=-1).reshape(-1, 3)
    return f, 1.2 * sites + 0.05 * rng.normal(size=sites.shape), 1.2 * n


@program
def relaxation(rng, scale):
    """Gauss-Seidel sweeps: each element is overwritten, and read by the next."""

    def f(source, sweeps):
        n = len(source)
        u = np.zeros((n, n))
        for _ in range(sweeps):
            for i in range(1, n - 1):
                for j in range(1, n - 1):
                    u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + source[i, j])
        return np.sum(u * u)

    return f, rng.normal(size=(200, 200) if scale >= 1 else (12, 12)), max(int(20 * scale), 1)


@program
def wave(rng, scale):
    """Time steps on slices, with three buffers that trade names."""

    def f(speed, pulse, observed):
        old, now, new = np.zeros_like(speed), np.zeros_like(speed), np.zeros_like(speed)
        c = (0.4 * speed[1:-1, 1:-1]) ** 2
        misfit = 0.0
        for t in range(len(pulse)):
            curve = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * now[1:-1, 1:-1]
            new[1:-1, 1:-1] = 2 * now[1:-1, 1:-1] - old[1:-1, 1:-1] + c * curve
            new[5, 64] += pulse[t]
            if t % 4 == 0:
                misfit += np.sum((new[3, ::8] - observed[t // 4]) ** 2)
            old, now, new = now, new, old
        return misfit

    t, shape = np.arange(4.0 * round(150 * scale)), (128, 128) if scale >= 1 else (8, 72)
    pulse = np.sin(0.3 * t) * np.exp(-(((t - 30) / 10) ** 2))
    return f, 1 + 0.05 * rng.random(shape), pulse, 0.01 * rng.normal(size=(len(t) // 4, shape[1] // 8))


@program
def cholesky(rng, scale):
    """A factorisation in place, element by element."""

    def f(matrix):
        a = matrix.copy()
        n = a.shape[0]
        for i in range(n):
            for j in range(i + 1):
                for k in range(j):
                    a[i, j] -= a[i, k] * a[j, k]
                a[i, j] = math.sqrt(a[i, j]) if i == j else a[i, j] / a[j, j]
        return np.sum(np.log(np.diag(a)))

    n = round(200 * scale ** (1 / 3))
    m = rng.normal(size=(n, n))
    return f, m @ m.T + n * np.eye(n)


@program
def elimination(rng, scale):
    """Slices whose length changes with the step."""

    def f(matrix):
        a = matrix.copy()
        for k in range(len(a) - 1):
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return np.sum(np.log(np.abs(np.diag(a))))

    n = round(256 * scale ** (1 / 3))
    return f, rng.normal(size=(n, n)) + 40 * np.eye(n)


@register_jitable
def tridiagonal(lower, middle, upper, right):
    n = len(right)
    b, y = middle.copy(), right.copy()
    for i in range(1, n):
        w = lower[i] / b[i - 1]
        b[i] -= w * upper[i - 1]
        y[i] -= w * y[i - 1]
    y[-1] /= b[-1]
    for i in range(n - 2, -1, -1):
        y[i] = (y[i] - upper[i] * y[i + 1]) / b[i]
    return y


@program
def implicit_heat(rng, scale):
    """A helper with loops of its own, one of them backwards, called in every step."""

    steps, n = max(int(300 * scale), 1), 400 if scale >= 1 else 20

    def f(conductivity, start, target):
        u = start
        for _ in range(steps):
            k = conductivity * (1 + 0.1 * u * u)
            u = tridiagonal(-k, 1 + 2 * k, -k, u)
        return np.sum((u - target) ** 2)

    return f, 1 + rng.random(n), np.sin(np.linspace(0, 9, n)), rng.random(n)


@register_jitable
def anomaly(mean, eccentricity):
    e = mean
    while True:
        step = (e - eccentricity * math.sin(e) - mean) / (1 - eccentricity * math.cos(e))
        e -= step
        if abs(step) < 1e-12:
            return e


@program
def orbit(rng, scale):
    """An iteration to convergence, left by `return`, for each of many observations."""

    def f(p, times, seen):
        total = 0.0
        for t, y in zip(times, seen):  # noqa: B905  # numba's takes no keyword
            total += (p[2] * math.cos(anomaly(p[1] * t, p[0])) - y) ** 2
        return total

    n = int(20_000 * scale)
    return f, np.array([0.3, 0.7, 1.5]), 20 * rng.random(n), rng.normal(size=n)


@program
def hidden_states(rng, scale):
    """Small arrays in every step, and a list that grows."""

    def f(scores, emission, symbols):
        move = np.exp(scores)
        move = move / move.sum(axis=1).reshape(-1, 1)
        belief, scales = np.ones(len(move)) / len(move), []
        for symbol in symbols:
            belief = (belief @ move) * emission[symbol]
            scales.append(belief.sum())
            belief /= scales[-1]
        return -np.sum(np.log(np.asarray(scales)))

    return f, rng.normal(size=(6, 6)), rng.random((10, 6)), rng.integers(0, 10, int(20_000 * scale))


@program
def network(rng, scale):
    """Rows of differing lengths, whose bounds are read from an array."""

    def f(weights, starts, neighbours):
        level = np.ones(len(starts) - 1)
        for _ in range(20):
            fresh = np.empty_like(level)
            for node in range(len(level)):
                total = 0.0
                for k in range(starts[node], starts[node + 1]):
                    total += weights[k] * level[neighbours[k]]
                fresh[node] = total / (1 + abs(total))
            level = fresh
        return level @ level

    n = int(5000 * scale)
    starts = np.concatenate([[0], np.cumsum(rng.integers(1, 20, n))])
    return f, rng.random(starts[-1]), starts, rng.integers(0, n, starts[-1])


@program
def alignment(rng, scale):
    """A table filled by dynamic programming."""

    def f(a, b):
        cost = np.full((len(a) + 1, len(b) + 1), np.inf)
        cost[0, 0] = 0.0
        for i, p in enumerate(a):
            for j, q in enumerate(b):
                cost[i + 1, j + 1] = (p - q) ** 2 + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
        return cost[-1, -1]

    return (
        f,
        np.cumsum(rng.normal(size=round(600 * scale**0.5))),
        np.cumsum(rng.normal(size=round(500 * scale**0.5))),
    )


@program
def knock_out(rng, scale):
    """Independent paths, each of which may stop early: `break` and `else`."""

    def f(p, shocks):
        spot, sigma, rate = p[0], p[1], p[2]
        paths, steps = shocks.shape
        payoff = 0.0
        for path in range(paths):
            price = spot
            for step in range(steps):
                price *= math.exp(
                    (rate - 0.5 * sigma**2) / steps + sigma * shocks[path, step] / math.sqrt(steps)
                )
                if shocks[path, step] < -2.8 or price > 1e4:
                    break
            else:
                payoff += max(price - 100.0, 0.0)
        return math.exp(-rate) * payoff / paths

    return f, np.array([100.0, 0.2, 0.03]), rng.normal(size=(int(5000 * scale), 100))


@dataclass
class Cell:
    resistance: float
    capacitance: float
    voltage: float = 0.0

    def advance(self, current, dt):
        self.voltage += dt * (current - self.voltage / self.resistance) / self.capacitance
        return self.voltage


@program
def circuit(rng, scale):
    """State kept in objects and a dict, with a short inner loop over a list."""

    def f(p, currents, measured):
        cells = [Cell(p[0], p[1]), Cell(p[2], p[3])]
        log = {"charge": 1.0, "volts": []}
        for current in currents:
            log["charge"] -= 1e-5 * current
            drop = sum(cell.advance(current, 0.1) for cell in cells)
            log["volts"].append(3 + log["charge"] - p[4] * current - drop)
        return np.mean((np.array(log["volts"]) - measured) ** 2)

    n = int(30_000 * scale)
    return f, np.array([0.02, 300.0, 0.05, 2000.0, 0.01]), rng.random(n), 3.9 + 0.01 * rng.normal(size=n)
