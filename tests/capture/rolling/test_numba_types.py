"""numba's typed containers, its types as conversions, and its stencils."""

import numba
import numpy as np
import pytest
from numba import njit
from numba.typed import Dict, List

from tests.support.cuda import case
from tests.support.loops import OBS, Cases, N, Y

cases = Cases()


@njit
def through_a_list(p, y):
    out = List()
    for v in y:
        out.append(v * p[0])
    s = 0.0
    for v in out:
        s += v * v
    return s


@njit
def through_a_dict(p, y, k):
    d = Dict.empty(numba.int64, numba.float64)
    for i in range(3):
        d[i] = 0.0
    for i in range(len(y)):
        d[k[i]] += y[i] * p[0]
    return d[0] * d[1]


@njit
def congruential(p):
    s = 12345
    x = 0.0
    for i in range(N):
        s = s * 1103515245 + 12345 & 2147483647
        x = x * p[0] + numba.float64(s) / 2**31 + numba.int32(i)
    return x


@numba.stencil
def smoothed(a):
    return 0.25 * (a[-1] + a[1]) + 0.5 * a[0]


@njit
def diffused(p, y):
    a = y * p[0]
    for _ in range(50):
        a = smoothed(a)
    return (a * a).sum()


@numba.stencil(neighborhood=((-1, 1), (-2, 0)), cval=1.0, standard_indexing=("w",))
def weighted(a, w, c):
    s = 0.0
    for i in range(-1, 2):
        s += a[i, -2] * w[i + 1] if a[0, 0] > 0 else c
    return s + np.sum(a[-1:2, -1:1])


@cases.rolled
def typed_list(p):
    return through_a_list(p, Y)


@cases.rolled
def typed_dict(p):
    return through_a_dict(p, Y, OBS)


@cases.rolled
def conversions(p):
    return congruential(p)


@cases.rolled
def stencil(p):
    return diffused(p, Y)


@cases.rolled
def stencil_with_options(p):
    return (weighted(Y.reshape(10, 10) * p[0], p, p[1]) ** 2).sum()


@pytest.mark.parametrize("name", [case(name, always=name == "conversions") for name in cases.names])
def test_against_python(name, capsys):
    cases.check(name, capsys)
