"""Generators and the builtins that go through items, and iterators that outlast a loop."""

import functools
import itertools
import math

import numpy as np
import pytest

from tests.support.loops import XY, Cases, N, U, Y

cases = Cases()


@cases.rolled
def summed(p):

    def traj(x):
        for _i in range(N):
            x = x + 0.1 * (p[0] - x * p[1])
            yield x

    return sum(v * v for v in traj(1.0))


@cases.rolled
def endless(p):

    def traj(x):
        while True:
            yield x
            x = 0.5 * (x + p[2] / x)

    prev = 0
    for x in traj(10.0):
        if abs(x - prev) < 1e-12:
            break
        prev = x
    return x


@cases.rolled
def listed(p):

    def ema(xs, a):
        m = 0
        for x in xs:
            m = a * x + (1 - a) * m
            yield m

    return np.sum(np.array(list(ema(Y, p[0]))) ** 2)


@cases.rolled
def nested(p):

    def g(a, n):
        for i in range(n):
            yield (a * i)

    s = 0
    for u in g(p[0], 40):
        for v in g(u, 40):
            if v > 100.1:
                continue
            s += math.sin(v)
    return s


@cases.rolled
def effects_in_order(p):
    log = []

    def g():
        for i in range(N):
            log.append(p[0] * i)
            yield i
            log.append(p[1])

    for i in g():
        log.append(1.0)
        if i == 70:
            return np.dot(log, np.arange(len(log)))


@cases.rolled
def pipeline(p):

    def orbit(x):
        while True:
            x = math.cos(x * p[0])
            yield x

    return sum(map(abs, itertools.islice(orbit(1.0), 3, 90, 2))) + sum(
        itertools.takewhile(lambda v: v < 2, Y * p[2])
    )


@cases.rolled
def counted(p):
    x = 5.0
    for _k in itertools.count():
        d = (x * x - p[2]) / (8 * x)
        x -= d
        if abs(d) < 1e-13:
            return x


@cases.rolled
def accumulated(p):
    return sum(itertools.accumulate(Y, lambda a, b: a * p[0] + b))


@cases.rolled
def reduced(p):
    return functools.reduce(lambda a, b: math.tanh(a * p[0] + b), Y, 0.0)


@cases.rolled
def mapped(p):
    return np.sum(list(map(lambda y, u: y * p[0] if y * p[1] > u else u, Y, U)))


@cases.rolled
def first_match(p):
    c = np.cumsum(U) * p[0]
    k = next((i for i, v in enumerate(c) if v > 10))
    return c[k]


@cases.right
def yielded_array_is_updated(p):

    def g():
        x = np.ones(2)
        for y in Y:
            x += p[:2] * y
            yield x

    s = 0
    for i, x in enumerate(g()):  # noqa: B007
        s += x @ x
        x *= 0.9
        if s > 60:
            break
    else:
        s = -s
    return s + i + np.sum(list(g()))


@cases.right
def error_of_the_generator_is_caught(p):

    def g():
        for y in Y:
            yield math.sqrt(y * p[0] + 1)

    s = 0
    try:
        for v in g():
            s += v
    except ValueError:
        return s
    return -s


@cases.right
def iterator_after_any(p):
    it = iter(Y * p[0])
    a = any(v > 0.5 for v in it)
    return a + sum(it)


@cases.right
def generator_after_any(p):
    g = (v * p[0] > 0.5 for v in Y)
    a = any(g)
    return a + sum(g) * p[1]


@cases.right
def zip_takes_one_more(p):

    def head(it):
        s = 0
        for a, b in zip(it, range(50), strict=False):
            s += a * b
        return s

    it = iter(Y * p[0])
    s = head(it)
    return s + next(it)


@cases.right
def reversed_in_part(p):

    def head(it):
        s = 0
        for b, a in zip(range(50), it, strict=False):
            s += a * b
        return s

    it = reversed(list(Y * p[0]))
    s = head(it)
    return s + sum(it)


@cases.right
def iterator_of_the_caller(p):

    def head(it):
        for a in it:
            if a > 0.6:
                return a

    it = iter(Y * p[0])
    return head(it) + head(it) * 2 + head(it) * 3


@cases.right
def generator_after_break(p):

    def g():
        for y in Y:
            yield (y * p[0])

    it = g()
    s = 0
    for v in it:
        if v > 0.5:
            break
    for v in it:
        s += v
    return s


@cases.right
def count_goes_on(p):
    c = itertools.count()
    s = 0
    for y, k in zip(Y, c, strict=False):
        s += y * k * p[0]
    return s + next(c) * p[1]


@cases.rolled
def zipped(p):

    def g():
        x = 1.0
        while True:
            x = x * p[3] + p[0]
            yield x

    return sum(((a - y) ** 2 for y, a in zip(Y, g(), strict=False)))


@cases.rolled
def repeated_and_enumerated(p):
    x = 1.0
    for _ in itertools.repeat(None, N):
        x = math.cos(x * p[0])
    for (i, j), v in np.ndenumerate(XY * p[1]):
        x += v * v * j if v > 0 else i
    return x


@pytest.mark.parametrize("name", cases.names)
def test_against_python(name, capsys):
    cases.check(name, capsys)
