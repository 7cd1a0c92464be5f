"""Loop nests written with `fori_loop`, `while_loop` and `cond`, each beside the same program for `numba.njit`.

`NESTS[name](scale)` gives `(ported, plain, x, *data)`. Both functions take `(x, *data)`, and are differentiated by `x`.
The work grows about in proportion to `scale`.
"""

import math

import numpy as np

from bench.workloads.programs import PROGRAMS
from fad import cond, fori_loop, while_loop

NESTS = {}


def nest(make):
    NESTS[make.__name__] = lambda scale=1: make(np.random.default_rng(0), scale)
    return make


def port(make):
    """For one of the unchanged programs, whose function and data it shares."""
    NESTS[make.__name__] = lambda scale=1: (make(scale), *PROGRAMS[make.__name__](scale))
    return make


def put(array, key, value):
    array[key] = value
    return array


@port
def volatility(scale):
    """GARCH's likelihood: a scalar recurrence over data."""

    def ported(p, r):
        def day(t, state):
            h, nll = state
            return p[0] + p[1] * r[t] * r[t] + p[2] * h, nll + (math.log(h) + r[t] * r[t] / h)

        return 0.5 * fori_loop(0, len(r), day, (r.var(), 0.0))[1] / len(r)

    return ported


@port
def catchment(scale):
    """A bucket model with two branches on each day."""

    def ported(p, rain, heat, gauge):
        cap, rate, drain, power = p[0], p[1], p[2], p[3]

        def day(t, state):
            snow, soil, store, flow = state

            def thaw():
                melt = min(snow, rate * heat[t])
                return snow - melt, rain[t] + melt

            snow, water = cond(heat[t] < 0, lambda: (snow + rain[t], 0.0), thaw)
            shed = water * (soil / cap) ** power
            wet = soil + (water - shed - 0.002 * max(heat[t], 0.0) * soil)
            shed, soil = cond(wet > cap, lambda: (shed + (wet - cap), cap), lambda: (shed, wet))
            flow[t] = drain * (store + shed)
            return snow, soil, store + shed - flow[t], flow

        flow = fori_loop(0, len(rain), day, (0.0, 0.5 * cap, 0.0, np.zeros(len(rain))))[3]
        seen = ~np.isnan(gauge)
        return np.mean((flow[seen] - gauge[seen]) ** 2)

    return ported


@port
def cutoff_pairs(scale):
    """Lennard-Jones energy over a triangle of pairs, in a periodic box."""

    def ported(x, side):
        def pair(i, j, energy):
            def axis(k, r2):
                d = x[i, k] - x[j, k]
                d -= side * np.rint(d / side)
                return r2 + d * d

            r2 = fori_loop(0, 3, axis, 0.0)

            def near():
                s = 1.0 / (r2 * r2 * r2)
                return energy + 4 * s * (s - 1)

            return cond(r2 > 6.25, lambda: energy, near)

        return fori_loop(0, len(x), lambda i, e: fori_loop(0, i, lambda j, e: pair(i, j, e), e), 0.0)

    return ported


@port
def relaxation(scale):
    """Gauss-Seidel: each element is overwritten, and then read by the next."""

    def ported(f, sweeps):
        n = len(f)
        cell = lambda i, j, u: put(
            u, (i, j), 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + f[i, j])
        )
        row = lambda i, u: fori_loop(1, n - 1, lambda j, u: cell(i, j, u), u)
        u = fori_loop(0, sweeps, lambda _, u: fori_loop(1, n - 1, row, u), np.zeros((n, n)))
        return np.sum(u * u)

    return ported


def _leapfrog(old, now, new, c, kick):
    middle = now[1:-1, 1:-1]
    bend = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * middle
    new[1:-1, 1:-1] = 2 * middle - old[1:-1, 1:-1] + c * bend
    new[5, 64] += kick


@port
def wave(scale):
    """Leapfrog steps on slices, with three buffers that take turns."""

    def ported(speed, pulse, seen):
        c = (0.4 * speed[1:-1, 1:-1]) ** 2

        def step(t, state):
            old, now, new, misfit = state
            _leapfrog(old, now, new, c, pulse[t])
            misfit = cond(
                t % 4 == 0, lambda: misfit + np.sum((new[3, ::8] - seen[t // 4]) ** 2), lambda: misfit
            )
            return now, new, old, misfit

        return fori_loop(0, len(pulse), step, (*(np.zeros_like(speed) for _ in range(3)), 0.0))[3]

    return ported


@port
def cholesky(scale):
    """A factorisation in place, an element at a time."""

    def ported(matrix):
        def element(i, j, a):
            a = fori_loop(0, j, lambda k, a: put(a, (i, j), a[i, j] - a[i, k] * a[j, k]), a)
            return put(a, (i, j), cond(i == j, lambda: np.sqrt(a[i, j]), lambda: a[i, j] / a[j, j]))

        row = lambda i, a: fori_loop(0, i + 1, lambda j, a: element(i, j, a), a)
        return np.sum(np.log(np.diag(fori_loop(0, len(matrix), row, matrix))))

    return ported


@port
def implicit_heat(scale):
    """A tridiagonal solve in every time step."""
    steps = max(int(300 * scale), 1)

    def ported(conductivity, u, target):
        n = len(u)

        def step(_, u):
            k = conductivity * (1 + 0.1 * u * u)
            side = -k

            def down(i, state):
                b, y = state
                w = side[i] / b[i - 1]
                b[i] -= w * side[i - 1]
                y[i] -= w * y[i - 1]
                return b, y

            b, y = fori_loop(1, n, down, (1 + 2 * k, u))
            y[-1] /= b[-1]
            up = lambda i, y: put(y, i, (y[i] - side[i] * y[i + 1]) / b[i])
            return fori_loop(0, n - 1, lambda m, y: up(n - 2 - m, y), y)

        return np.sum((fori_loop(0, steps, step, u) - target) ** 2)

    return ported


@port
def orbit(scale):
    """Kepler's equation by Newton's method, for each of many observations."""

    def ported(p, times, seen):
        def observe(k, total):
            mean = p[1] * times[k]

            def newton(state):
                angle = state[0]
                move = (angle - p[0] * np.sin(angle) - mean) / (1 - p[0] * np.cos(angle))
                return angle - move, abs(move)

            angle = while_loop(lambda state: state[1] >= 1e-12, newton, (mean, 1.0))[0]
            return total + (p[2] * np.cos(angle) - seen[k]) ** 2

        return fori_loop(0, len(times), observe, 0.0)

    return ported


@port
def hidden_states(scale):
    """The forward algorithm of a hidden Markov model: small arrays in every step."""

    def ported(scores, emission, symbols):
        move = np.exp(scores) / np.exp(scores).sum(axis=1).reshape(-1, 1)

        def step(t, state):
            belief = (state[0] @ move) * emission[symbols[t]]
            return belief / belief.sum(), put(state[1], t, belief.sum())

        start = np.ones(len(move)) / len(move), np.zeros(len(symbols))
        return -np.sum(np.log(fori_loop(0, len(symbols), step, start)[1]))

    return ported


@port
def network(scale):
    """Rounds over a sparse graph, whose rows' bounds are read from an array."""

    def ported(weights, starts, columns):
        n = len(starts) - 1

        def spread(_, level):
            def node(i, out):
                s = fori_loop(starts[i], starts[i + 1], lambda k, s: s + weights[k] * level[columns[k]], 0.0)
                return put(out, i, s / (1 + abs(s)))

            return fori_loop(0, n, node, np.zeros(n))

        level = fori_loop(0, 20, spread, np.ones(n))
        return level @ level

    return ported


@port
def alignment(scale):
    """Dynamic time warping: a table in which each cell takes the least of three."""

    def ported(a, b):
        cell = lambda i, j, d: put(
            d, (i + 1, j + 1), (a[i] - b[j]) ** 2 + min(d[i, j], d[i, j + 1], d[i + 1, j])
        )
        row = lambda i, d: fori_loop(0, len(b), lambda j, d: cell(i, j, d), d)
        return fori_loop(0, len(a), row, put(np.full((len(a) + 1, len(b) + 1), np.inf), (0, 0), 0.0))[-1, -1]

    return ported


@port
def knock_out(scale):
    """A barrier option by Monte Carlo: independent paths, which may stop early."""

    def ported(p, shocks):
        (paths, steps), sigma, rate = shocks.shape, p[1], p[2]

        def path(i, payoff):
            def step(state):
                t, price, _ = state
                price *= np.exp((rate - 0.5 * sigma**2) / steps + sigma * shocks[i, t] / math.sqrt(steps))
                return t + 1, price, (shocks[i, t] < -2.8) | (price > 1e4)

            _, price, is_out = while_loop(lambda s: (s[0] < steps) & ~s[2], step, (0, p[0], np.False_))
            return cond(is_out, lambda: payoff, lambda: payoff + max(price - 100.0, 0.0))

        return np.exp(-rate) * fori_loop(0, paths, path, 0.0) / paths

    return ported


@nest
def product(rng, scale):
    """A matrix product as three loops, which add into the result's elements."""

    def ported(a, b):
        n = len(a)
        cell = lambda i, j, c: fori_loop(0, n, lambda k, c: put(c, (i, j), c[i, j] + a[i, k] * b[k, j]), c)
        c = fori_loop(0, n, lambda i, c: fori_loop(0, n, lambda j, c: cell(i, j, c), c), np.zeros((n, n)))
        return np.sum(c * c)

    def plain(a, b):
        n = len(a)
        c = np.zeros((n, n))
        for i in range(n):
            for j in range(n):
                for k in range(n):
                    c[i, j] += a[i, k] * b[k, j]
        return np.sum(c * c)

    n = round(150 * scale ** (1 / 3))
    return ported, plain, rng.normal(size=(n, n)), rng.normal(size=(n, n))
