"""Lists that a step makes, whose lengths depend on values."""

import numpy as np
import pytest

from tests.support.loops import Cases, T, U, Y

cases = Cases()


@cases.rolled
def neighbours(p):
    g = Y.reshape(10, 10) * p[0]
    s = 0
    for i in range(10):
        for j in range(10):
            nb = [
                g[a, b]
                for a, b in [(i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]
                if 0 <= a < 10 and 0 <= b < 10
            ]
            s += g[i, j] * sum(nb) / len(nb)
    return s


@cases.rolled
def filtered(p):
    s = 0
    for t in T[:20]:
        past = [y for y, u in zip(Y[:40], T, strict=False) if u < t]
        s += p[0] * sum(past) + len(past) * p[1]
    return s


@cases.rolled
def used_in_many_ways(p):
    s = 0
    for t in T[:12]:
        near = []
        for y, u in zip(Y[:40], T, strict=False):
            if abs(u - t) < p[0]:
                near.append(y * p[1])
        if near:
            s += np.mean(near) ** 2 + max(near) + near[-1] + min((v for v in near if v > 0), default=1.0)
    return s


@cases.right
def shortest_paths(p):
    W = np.abs(np.outer(Y[:12], U[:12])) + p[0]
    d = np.full(12, np.inf)
    d[0] = 0
    done = [False] * 12
    for _ in range(12):
        u = min((i for i in range(12) if not done[i]), key=lambda i: d[i])
        done[u] = True
        for v in range(12):
            d[v] = min(d[v], d[u] + W[u, v])
    return d.sum()


@cases.right
def lengthened_by_a_callee(p):

    def add(items, v):
        if v > 0:
            items.append(v)

    s = 0
    for y in Y:
        a = []
        add(a, y * p[0])
        s += len(a) + sum(a)
    return s


@cases.right
def lengthened_while_gone_through(p):
    s = 0
    for y in Y:
        a = []
        a.append(y * p[0])
        for v in a:
            if v > 0.3:
                a.append(v / 2)
        s += sum(a)
    return s


@cases.right
def outgrows_its_room(p):
    s = 0
    for y in Y[:40]:
        a = []
        if y > 0:
            a.append(y * p[0])
        for u in U[:50]:
            a.append(u * p[1])
        s += sum(a)
    return s


@pytest.mark.parametrize("name", cases.names)
def test_against_python(name, capsys):
    cases.check(name, capsys)
