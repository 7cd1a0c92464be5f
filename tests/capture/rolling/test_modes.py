"""Variables that hold a text, a member of an Enum, a function or None, depending on the path."""

import enum
import math

import numpy as np
import pytest

from tests.support.loops import XY, Cases, N, Y

cases = Cases()
KEYS = {"k3": 5.0}


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


class Thermo:
    def __init__(s):
        s.mode = Mode.UP

    def step(s, y, p):
        match s.mode:
            case Mode.UP:
                if y > p[0]:
                    s.mode = Mode.DOWN
                return p[1] * y
            case Mode.DOWN:
                if y < 0:
                    s.mode = Mode.UP
        return s.mode.value * p[2]


@cases.rolled
def text(p):
    mode, temp, cost = ("heat", 15.0, 0)
    for y in Y:
        if mode == "heat":
            temp += p[2]
            cost += p[0]
            if temp > 21.01:
                mode = "idle"
        else:
            temp -= p[3] + 0.1 * y
            if temp < 18:
                mode = "heat"
    return cost + temp


@cases.rolled
def enum_in_an_attribute(p):
    t = Thermo()
    return sum(t.step(y, p) for y in Y)


@cases.rolled
def printed(p):
    m = "a"
    x = 0
    for y in Y:
        m = "up" if y > p[0] else "down" if y < -1 else m
        x += p[1] * len(m)
        print(m, f"{m:>5} {x:.2f}")
    return x + len(m)


@cases.rolled
def number_or_none(p):
    entry, pnl = (None, 0)
    for y in Y:
        if entry is None and y < -p[0]:
            entry = y * p[2]
        elif entry is not None and y > p[1]:
            pnl += y - entry
            entry = None
    return pnl


@cases.rolled
def array_or_none(p):
    e = None
    s = 0
    for r in XY:
        if e is not None:
            e *= p[1]
            s += e.sum() + e[0]
        if r[0] > p[0]:
            e = r * p[2]
        elif r[1] < -1:
            e = None
    return s if e is None else s + e[1]


@cases.rolled
def tuple_or_none(p):
    best = None
    for i, y in enumerate(Y):
        if y > p[1] and (not best or y * p[0] > best[1]):
            best = (i, y * p[0])
    i, v = best
    return i + v


@cases.rolled
def function(p):
    x = 0.1
    for y in Y:
        f = math.sin if x > 0 else math.tanh
        x = f(x * p[0] + y)
    return x


@cases.right
def none_fails(p):
    e = None
    s = 0
    for y in Y:
        if y > p[0]:
            e = y
        elif y < -1:
            e = None
        try:
            s += e * p[1]
        except TypeError:
            s += 1
    return s


@cases.right
def none_means_no_bound(p):
    e = None
    s = 0
    for y in Y:
        if y > p[0]:
            e = y * p[2]
        elif y < -1:
            e = None
        s += np.clip(y, -0.5, e)
    return s


@cases.right
def pythons_bool_then_numpys(p):
    c = False
    s = 0
    for y in Y:
        s += ~c * p[0] + (c + c)
        c = y > 0
    return s


@cases.right
def int_or_float(p):
    x = 0
    s = 0
    for y in Y:
        s += p[0] * isinstance(x, int)
        x = 0 if y > 0 else 1.5
    return s


@cases.right
def printed_key(p):
    s = 0
    for i in range(N):
        k = f"k{i}"
        print(k)
        s += KEYS.get(k, 0.0) * p[0] + p[1]
    return s


@cases.right
def printed_text_is_compared(p):
    s = 0
    for i in range(N):
        k = f"k{i}"
        print(k)
        s += p[0] * ((k,) in [("k3",)]) + p[1]
    return s


@cases.right
def printed_text_is_gone_through(p):
    s = 0
    for i in range(N):
        k = f"{i}"
        print(k)
        for _c in k:
            s += p[0]
    return s


@cases.right
def text_that_grows(p):
    path = ""
    for y in Y[:40]:
        path += "u" if y > p[0] else "dd"
    return len(path) * p[1]


@pytest.mark.parametrize("name", cases.names)
def test_against_python(name, capsys):
    cases.check(name, capsys)
