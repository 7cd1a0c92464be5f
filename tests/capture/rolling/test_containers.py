"""Loops over dicts, records and ragged data, and lists that are used as windows or searched."""

import bisect
import functools
import math
import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import fad
from tests.support.loops import OBS, Cases, N, P, T, U, Y

cases = Cases()
YL = Y.tolist()
RATE = {0: 0.1, 1: 0.5, 2: 0.7}
DATA = {f"s{i}": (float(Y[i]), float(U[i])) for i in range(N)}
RECS = [{"name": f"r{i}", "t": float(T[i]), "y": float(Y[i]), "kind": "ab"[i % 3 == 0]} for i in range(N)]
ADJ = [list(range(i % 7, 40, 9 + i % 11)) for i in range(40)]
SEQS = [Y[i : i + 2 + i % 5].copy() for i in range(40)]
DF = pd.DataFrame({"t": T, "y": Y})
DF2 = pd.DataFrame({"t": T, "k": OBS})


@dataclass
class Obs:
    t: float
    y: float


OBJS = [Obs(float(t), float(y)) for t, y in zip(T, Y, strict=False)]


@cases.rolled
def items_of_a_dict(p):
    s = 0
    for _name, (y, u) in DATA.items():
        s += (y - p[0] * u) ** 2
    return s


@cases.rolled
def int_as_a_key(p):
    s = 1
    for k in OBS:
        s = s * p[0] + RATE[k]
    return s


@cases.rolled
def totals_by_key(p):
    tot = {0: 0.0, 1: 0.0, 2: 0.0}
    for k, y in zip(OBS, Y, strict=False):
        tot[k] += y * p[0]
    return sum(v * v for v in tot.values())


@cases.rolled
def dicts_as_records(p):
    s = 0
    for r in RECS:
        m = p[0] * math.exp(-p[1] * r["t"])
        if r["kind"] == "a":
            m *= p[2]
        s += (m - r["y"]) ** 2
    return s


@cases.rolled
def objects_as_records(p):
    return sum((p[0] * o.t - o.y) ** 2 for o in OBJS)


@cases.rolled
def ragged_lists(p):
    r = np.ones(40) / 40
    for _ in range(10):
        new = np.full(40, (1 - p[3]) / 40)
        for i, out in enumerate(ADJ):
            for j in out:
                new[j] += p[3] * r[i] / len(out)
        r = new
    return r @ r


@cases.rolled
def ragged_arrays(p):
    s = 0
    for seq in SEQS:
        h = 0
        for y in seq:
            h = math.tanh(p[0] * h + y)
        s += h
    return s


@cases.rolled
def deque_as_a_window(p):
    w = deque(maxlen=5)
    s = 0
    for y in Y:
        w.append(y * p[0])
        s += (sum(w) / len(w)) ** 2
    return s


@cases.rolled
def list_as_a_window(p):
    w = []
    s = 0
    for y in Y:
        w.append(y * p[0])
        if len(w) > 6:
            w.pop(0)
        s += (sum(w) / len(w)) ** 2
    return s


@cases.rolled
def last_items(p):
    h = [0.1, 0.2, 0.3]
    for y in Y:
        h.append(0.3 * np.dot(p[:3], h[-3:]) + y)
    return np.var(h)


@cases.rolled
def slices_of_a_list(p):
    s = 0
    for i in range(N):
        s += sum(YL[i - 5 : i]) * p[0] + len(YL[i : i + 3]) * p[1]
    return s


@cases.rolled
def bisected(p):
    xs = [0, 1, 2, 3, 4, 6]
    ys = [p[0], p[1], p[2], p[3], 1, 2]
    s = 0
    for t in T:
        i = bisect.bisect_right(xs, t) - 1
        s += ys[i] + (ys[i + 1] - ys[i]) * (t - xs[i]) / (xs[i + 1] - xs[i])
    return s


@cases.rolled
def nearest(p):
    cs = [p[0], -p[1], p[2]]
    s = 0
    for y in Y:
        c = min(cs, key=lambda c: abs(y - c))
        s += (y - c) ** 2
    return s


@cases.rolled
def index_of_the_least(p):
    free = [0.0] * 3
    t = 0
    wait = 0
    for u, y in zip(U, Y, strict=False):
        t += u * p[0]
        k = free.index(min(free))
        start = max(t, free[k])
        wait += start - t
        free[k] = start + abs(y) * p[2]
    return wait


@cases.rolled
def series(p):
    s = 0
    for t, y in zip(DF["t"], DF.y, strict=False):
        s = s * p[1] + (y - p[0] * t) ** 2
    return s


@cases.rolled
def frame_by_tuples(p):
    s = 0
    for r in DF.itertuples():
        s = s * p[1] + (r.y - p[0] * r.t) ** 2
    return s


@cases.rolled
def frame_by_rows(p):
    s = 0
    for _, r in DF.iterrows():
        s = s * p[1] + (r["y"] - p[0] * r.t) ** 2
    return s


@cases.rolled
def frame_by_position(p):
    s = 0
    for i in range(N):
        r = DF2.iloc[i]
        s = s * p[1] + r["t"] * r.k + DF2.iat[i, 1] + DF2.at[i, "t"] + DF2.t[i] * p[0]
    return s


@cases.right
def later_entry_is_changed(p):
    d = dict.fromkeys(range(40), p[0])
    s = 0
    for _k, v in d.items():
        s += v * v
        d[39] = d[39] + p[1]
    return s


@cases.right
def later_entry_is_changed_before_a_break(p):
    s = 0
    for y in Y:
        d = {"a": y, "b": p[0]}
        for _k, v in d.items():
            d["b"] = v * 2
            if v > 1:
                break
            s += v
    return s


@cases.right
def shuffled(p):
    h = []
    for y in Y:
        h.append(y * 2)
    np.random.default_rng(0).shuffle(h)
    return h[0] * p[0]


@cases.right
def matched(p):
    h = []
    s = 0
    for y in Y:
        h.append(y * p[0])
        match h:
            case [*_, last]:
                s += last
    return s


@cases.right
def ints_and_floats_drawn(p):
    r = random.Random(1)
    s = 0
    for y in Y:
        s += r.choice([1, 2.5]) * p[0] * y
    return s


@cases.rolled
def scale_of_a_draw(p):
    rng = np.random.default_rng(1)
    t, n = (0.0, 20)
    for _ in range(N):
        a = p[2] * 10 + p[0] * n
        t += rng.exponential(1 / a)
        n += 1 if rng.random() < p[2] * 10 / a else -1
    return t


@cases.rolled
def other_distributions(p):
    r = np.random.default_rng(0)
    s = 0
    for u in U:
        s += (
            r.gamma(2.0, p[0])
            + r.lognormal(p[1], u)
            + r.laplace(p[0], p[1])
            + r.rayleigh(p[2])
            + r.gumbel(p[0])
            + r.logistic(0, p[3])
            + r.normal(0, u)
        )
    r = np.random.RandomState(0)
    return (
        s
        + r.gamma([2.0, 3], p[0]).sum()
        + r.exponential(p).sum()
        + r.lognormal(p[0], 1, 3).sum()
        + r.rayleigh(p[2])
    )


@cases.rolled
def tuples_are_compared(p):
    a, b = (Y[:20] * p[0], U[:20])
    D = np.full((21, 21), np.inf)
    D[0, 0] = 0
    for i in range(1, 21):
        for j in range(max(1, i - 5), min(21, i + 6)):
            D[i, j] = abs(a[i - 1] - b[j - 1]) + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    i = j = 20
    s = 0
    while (i, j) != (1, 1):
        s += a[i - 1]
        i, j = min([(i - 1, j - 1), (i - 1, j), (i, j - 1)], key=lambda q: D[q])
    return D[-1, -1] + s


@cases.rolled
def ints_are_searched_for(p):
    doses = {0: 100, 24: 50, 48: 50}
    c = 0
    auc = 0
    for t in range(N):
        if t in doses:
            c += doses[t] * p[0]
        c = c * math.exp(-p[1]) + doses.get(t + 1, 0)
        auc += c * (t in range(10, 20)) + (t in {3, 5})
    return auc


@cases.rolled
def sorted_window(p):
    s = 0
    for i in range(5, N):
        w = [v * p[0] for v in Y[i - 5 : i]]
        s += np.median(w) + np.std(w) + sorted(w)[-2]
    return s


@cases.rolled
def mean_so_far(p):
    h = [p[0]]
    for y in Y:
        h.append(np.mean(h) * p[1] + y)
    return h[-1]


@cases.rolled
def negative_exponents(p):
    return sum(p[0] * 2 ** (-k) * Y[k] + 10 ** (-k / 10) + (-1) ** k * p[1] for k in range(60))


@cases.right
def cache_of_the_function(p):
    @functools.cache
    def power(n):
        return p[0] * power(n - 1) if n else 1.0

    return sum(power(3) * y for y in Y)


@pytest.mark.parametrize("name", cases.names)
def test_against_python(name, capsys):
    cases.check(name, capsys)


def test_a_list_may_grow_after_a_loop_over_it():
    def f(p):
        items = list(Y)
        total = 0.0
        for a, b in zip(items, U, strict=False):
            total += a * b * p[0]
        items.append(total)
        return items[-1]

    assert "is rolled" in str(fad.explain(fad.jit(f, backend="numpy"), P))


def test_a_few_layers_stay_unrolled():
    layers = [np.sin, np.cos, np.tanh, np.exp, np.sin, np.cos]

    def f(p):
        for layer in layers:
            p = layer(p)
        return p

    assert "unrolled, because it is short" in str(fad.explain(fad.jit(f, backend="numpy"), P))


def test_a_missing_key_is_pythons_error():
    def f(p, keys):
        return sum(p[0] * RATE[k] for k in keys)

    with pytest.raises(KeyError, match="7"):
        fad.grad(f, backend="numpy")(P, np.append(OBS, 7))
