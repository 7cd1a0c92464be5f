"""Errors in loops that are too long to unroll: they are Python's own, in its order, and an `except` catches them."""

import math

import numpy as np
import pytest

import fad
from fad.capture.rolling import state, stepping
from tests.support.loops import Cases, P, Y

cases = Cases()
YL = Y.tolist()


@pytest.fixture(autouse=True)
def no_loop_can_be_unrolled(monkeypatch):
    monkeypatch.setattr(state, "_REPEATABLE", 0)
    monkeypatch.setattr(state, "MAX_EQUATIONS", 0)
    monkeypatch.setattr(stepping, "MAX_EQUATIONS", 0)
    monkeypatch.setattr(stepping, "_SAMPLE", 200)


@cases.rolled
def domain_errors_in_many_steps(p):
    s, tried = 0.0, []
    for y in YL:
        try:
            tried.append(y * p[2])
            s += math.log(p[0] + y)
            s *= 0.9
            s += math.sqrt(p[2] - y)
        except ValueError:
            s -= p[1]
        else:
            s += p[3]
    return s + sum(tried)


@cases.rolled
def two_kinds_of_error(p):
    s, rate = 0.0, float(p[0])
    for k, y in enumerate(YL):
        try:
            s += rate / (k % 3) + 1 / (1 + math.exp(1000 * y * rate))
        except ZeroDivisionError:
            continue
        except OverflowError:
            s *= rate
    return s


class Tank:
    def __init__(self):
        self.level, self.refused = 1.0, 0

    def draw(self, amount):
        if amount > self.level:
            self.refused += 1
            raise RuntimeError("empty")
        self.level -= amount


@cases.rolled
def raised_by_a_method(p):
    tank = Tank()
    for y in Y:
        try:
            tank.draw(p[0] * y + 0.2)
        except RuntimeError:
            tank.level += p[1]
    return tank.level * tank.refused


@cases.rolled
def handler_that_cannot_be_rolled(p):
    s = 0.0
    for y in YL:
        try:
            s += math.log(9 + p[0] * y)
        except ValueError:
            s = {round(y): s}
    return s


@cases.right
def try_around_the_loop(p):
    x = 0.1
    try:
        for k in range(1000):
            x += 0.02 * p[0] * math.exp(x)
            if k % 40 == 0:
                print(k)
    except OverflowError:
        return k * p[1]
    return x


@cases.right
def try_around_a_nest(p):
    x, total = p[0], 0.0
    try:
        while total < 1e9:
            for y in Y:
                total += math.sqrt(x) * y
                x = x - 0.0007
    except ValueError:
        total *= x
    return total


@cases.right
def index_error_in_the_last_step(p):
    s = 0.0
    for k in range(len(Y)):
        try:
            s += p[0] * Y[k] * Y[k + 1]
        except IndexError:
            s *= p[1]
    return s


@pytest.mark.parametrize("name", cases.names)
def test_it_agrees_with_python(name, capsys):
    cases.check(name, capsys)


def test_each_call_meets_its_own_error():
    g = fad.jit(try_around_the_loop)
    for scale in (1.0, 0.01, 1.5, 1.0):
        np.testing.assert_allclose(g(scale * P), try_around_the_loop(scale * P))


def test_what_comes_before_an_error_is_printed(capsys):
    def f(x):
        k = 0
        while x > -5:
            k, x = k + 1, x - 1.0
            if k % 50 == 0:
                print(k)
            math.log(x)
        return x

    with pytest.raises(ValueError, match="math domain error"):
        fad.jit(f, backend="numpy")(120.5)
    assert capsys.readouterr().out == "50\n100\n"


def test_the_first_of_two_errors_is_raised_although_a_value_is_formatted():
    def f(x):
        label, s = f"{x[0]:.1f}", 0.0
        for y in x:
            s += math.sqrt(y)
        return s + len(label) / 0

    with pytest.raises(ValueError, match="math domain error"):
        fad.jit(f, backend="numpy")(Y)


def test_an_except_does_not_hide_that_an_int_is_too_large():
    def f(n):
        try:
            return n**5 > 0
        except OverflowError:
            return False

    with pytest.raises(OverflowError, match="int64"):
        fad.jit(f, backend="numpy")(2**40)
