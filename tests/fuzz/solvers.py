"""Random nests of loops, branches and batches around solvers, against the same nests around their closed forms."""

import random

import numpy as np
from scipy import integrate, optimize

import fad
from tests.fuzz.seeds import check_range

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def _decay(x, rates, method="RK45"):
    return integrate.solve_ivp(lambda t, y: -np.mean(rates) * t * y, (0, 1), [x], method, **TIGHT).y[0, -1]


def _fall(x, p):
    def ground(t, y):
        return y[0]

    ground.terminal = True
    return integrate.solve_ivp(lambda t, y: [y[1], -p[1]], (0, 50), [1 + x * x, 0], events=ground, **TIGHT).t[
        -1
    ]


# Each is a solver's call and its closed form, of a number and of two positive parameters.
LEAVES = {
    "brentq": (
        lambda x, p: optimize.brentq(lambda z: z * z - p[0] - x * x, 0, 1e3),
        lambda x, p: np.sqrt(p[0] + x * x),
    ),
    "newton": (
        lambda x, p: optimize.newton(lambda z: np.sinh(z) - x * p[1], 0.0, np.cosh),
        lambda x, p: np.arcsinh(x * p[1]),
    ),
    "fixed_point": (
        lambda x, p: optimize.fixed_point(lambda z: x - p[0] * z / 4, 1.0) * 1,
        lambda x, p: x / (1 + p[0] / 4),
    ),
    "fsolve": (
        lambda x, p: optimize.fsolve(lambda z: [z[0] + z[1] - x, z[1] - p[1] * z[0]], [0.3, 0.3])[1],
        lambda x, p: x * p[1] / (1 + p[1]),
    ),
    "quad": (
        lambda x, p: integrate.quad(lambda t: np.cos(p[1] * t), 0, x)[0],
        lambda x, p: np.sin(p[1] * x) / p[1],
    ),
    "sensitivities": (lambda x, p: _decay(x, p[0]), lambda x, p: x * np.exp(-p[0] / 2)),
    "adjoint": (lambda x, p: _decay(x, p[0] * np.ones(12)), lambda x, p: x * np.exp(-p[0] / 2)),
    "event": (_fall, lambda x, p: np.sqrt(2 * (1 + x * x) / p[1])),
}
# This one fails unless x is positive, so a batch must skip the lanes that take the other arm.
PARTIAL = lambda x, p: optimize.brentq(lambda z: z * z - x * p[0], 0, 1e3), lambda x, p: np.sqrt(x * p[0])


def _scan(inner, closed, draw):
    shifts = np.array([draw.uniform(-1, 1) for _ in range(3)])

    def plain(x, p):
        for shift in shifts:
            x = np.sin(closed(x + shift, p))
        return x

    return lambda x, p: fad.scan(
        lambda x, shift: (np.sin(inner(x + shift, p)), None), np.float64(0) + x, shifts
    )[0], plain


def _while(inner, closed, draw):
    """Its number of steps depends on x."""

    def plain(x, p):
        left = np.sin(x)
        while left.real < 0.9:
            left, x = left + 0.7, np.sin(closed(x, p))
        return x

    step = lambda state, p: (state[0] + 0.7, np.sin(inner(state[1], p)))
    return lambda x, p: fad.while_loop(
        lambda s: s[0] < 0.9, lambda s: step(s, p), (np.sin(x), np.float64(0) + x)
    )[1], plain


def _cond(inner, closed, draw):
    return (
        lambda x, p: fad.cond(x > 0.1, lambda: np.float64(PARTIAL[0](x, p)), lambda: np.float64(inner(x, p))),
        lambda x, p: PARTIAL[1](x, p) if x.real > 0.1 else closed(x, p),
    )


def _vmap(inner, closed, draw):
    shifts = np.array([draw.uniform(-1, 1) for _ in range(3)])
    return (
        lambda x, p: fad.vmap(lambda x: inner(x, p))(x + shifts).mean(),
        lambda x, p: np.mean([closed(x + shift, p) for shift in shifts]),
    )


def _checkpoint(inner, closed, draw):
    return fad.checkpoint(inner), closed


def check_solvers(seed, backend="cpu"):
    draw = random.Random(seed)
    leaf, nest = (
        draw.choice(list(LEAVES)),
        draw.choices([_scan, _while, _cond, _vmap, _checkpoint], k=draw.randint(1, 3)),
    )
    solved, closed = LEAVES[leaf]
    for around in nest:
        solved, closed = around(solved, closed, draw)
    f = lambda v: solved(v[0], v[1:])
    point, direction = np.array(
        [[draw.uniform(-1, 1), draw.uniform(0.5, 2), draw.uniform(0.5, 2)] for _ in range(2)]
    )
    slope = lambda v: np.array([closed((z := v + 1e-30j * e)[0], z[1:]).imag / 1e-30 for e in np.eye(3)])
    along = lambda g: lambda v: fad.jvp(g, (v,), (direction,))[1]
    curvature = (slope(point + 1e-6 * direction) - slope(point - 1e-6 * direction)) / 2e-6
    how, g, expected = draw.choice(
        [
            ("reverse", fad.grad(f), slope(point)),
            ("forward", along(f), slope(point) @ direction),
            ("forward over reverse", along(fad.grad(f)), curvature),
            ("reverse over forward", fad.grad(along(f)), curvature),
            (
                "a batch",
                lambda v: fad.vmap(fad.grad(f))(np.stack([v, direction])),
                [slope(point), slope(direction)],
            ),
        ]
    )
    story = f"seed {seed}: {how} of {leaf} in {[around.__name__ for around in nest]}"
    np.testing.assert_allclose(fad.jit(g, backend=backend)(point), expected, 1e-5, 1e-6, err_msg=story)


if __name__ == "__main__":
    check_range(check_solvers)
