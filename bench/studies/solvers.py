"""Value and gradient through SciPy's solvers, beside SciPy's value alone and diffrax's gradient.

`python -m bench.studies.solvers [words]` runs the rows whose names hold one of the words. Times are the
processor's, the least of several. diffrax is timed if it is installed, at the loosest tolerance, in powers of ten,
at which its gradient is no further than twice fad's from one that fad takes at a thousandth of the tolerance.
"""

from __future__ import annotations

import importlib.util
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import integrate, optimize

import fad
from bench.harness.report import duration, header, row

TOLERANCE = 1.49012e-8  # odeint's own


def epidemic(xp: Any, y: Any, p: Any) -> Any:
    s, e, i, r = y
    return [p[3] * r - p[0] * s * i, p[0] * s * i - p[1] * e, p[1] * e - p[2] * i, p[2] * i - p[3] * r]


def food_chain(xp: Any, y: Any, p: Any) -> Any:
    return y * (p - 0.2 * y + xp.roll(y, 1) - xp.roll(y, -1))


def kinetics(xp: Any, y: Any, p: Any) -> Any:
    """An enzyme that binds far faster than it converts."""
    e, s, c, made = y
    binding, turnover = 1e5 * (p[0] * e * s - p[1] * c), p[2] * c
    return [turnover - binding, -binding, binding - turnover, turnover - p[3] * made]


def heated_rod(xp: Any, y: Any, p: Any) -> Any:
    padded = xp.concatenate([p[:1], y, y[-1:]])
    return 4e3 * p[1] * (padded[2:] - 2 * y + padded[:-2]) + p[2] * y * (1 - y) - p[3] * y**3


@dataclass(frozen=True)
class Fit:
    slope: Callable[..., Any]
    start: np.ndarray
    params: np.ndarray
    end: float
    is_stiff: bool

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, self.end, 41)

    def loss(self, solver: str) -> Callable[..., Any]:
        slope, start, times = self.slope, self.start, self.times

        def loss(p: Any, tolerance: float = TOLERANCE) -> Any:
            f, within = lambda t, y: slope(np, y, p), {"rtol": tolerance, "atol": tolerance}
            if solver == "odeint":
                ys = integrate.odeint(f, start, times, tfirst=True, **within)
            else:
                ys = integrate.solve_ivp(f, (0, times[-1]), start, solver, times, **within).y
            return np.sum((ys - 0.3) ** 2)

        return loss

    def in_diffrax(self) -> Callable[..., Any]:
        os.environ["EQX_ON_ERROR"] = "nan"  # a tolerance at which it fails is passed over
        import diffrax
        import jax
        import jax.numpy as jnp

        jax.config.update("jax_enable_x64", True)
        term = diffrax.ODETerm(lambda t, y, p: jnp.asarray(self.slope(jnp, y, p)))
        method, saved = (
            diffrax.Kvaerno5() if self.is_stiff else diffrax.Tsit5(),
            diffrax.SaveAt(ts=self.times),
        )

        def loss(p: Any, tolerance: Any) -> Any:
            options = {"saveat": saved, "stepsize_controller": diffrax.PIDController(tolerance, tolerance)}
            options |= (
                {"adjoint": diffrax.ForwardMode()} if self.is_stiff else {}
            )  # its reverse gives NaN on one
            return jnp.sum(
                (diffrax.diffeqsolve(term, method, 0, self.end, None, self.start, p, **options).ys - 0.3) ** 2
            )

        compiled = jax.jit(jax.jacfwd(loss) if self.is_stiff else jax.grad(loss))
        return lambda *args: np.asarray(compiled(*args))


FITS = {
    "epidemic": Fit(epidemic, np.array([0.99, 0.01, 0, 0]), np.array([1.5, 0.5, 0.3, 0.05]), 80, False),
    "food chain": Fit(food_chain, 1 + 0.5 * np.sin(np.arange(20)), np.linspace(0.1, 0.3, 20), 10, False),
    "kinetics": Fit(kinetics, np.array([0.2, 1, 0, 0]), np.array([1, 0.5, 1, 0.1]), 20, True),
    "heated rod": Fit(heated_rod, np.zeros(20), np.array([1.0, 1, 5, 1]), 1, True),
}


def integrals(p: Any) -> Any:
    total = 0.0
    for k in range(1, 501):
        total += integrate.quad(lambda t: math.exp(-p[0] * t * t) * math.cos(p[1] * t), 0, k / 100)[0]
    return total


def roots(p: Any) -> Any:
    total = 0.0
    for k in range(2000):
        total += optimize.brentq(lambda x, k=k: x - p[0] * math.sin(x) - p[1] * k / 1000, -1, 8)
    return total


def _seconds(function: Callable[..., Any], *args: Any) -> float:
    spent: list[float] = []
    while len(spent) < 2 or (sum(spent) < 0.2 and len(spent) < 200):
        started = time.process_time()
        function(*args)
        spent.append(time.process_time() - started)
    return min(spent)


def _measure(f: Callable[..., Any], *args: Any) -> tuple[Any, float, list[str]]:
    g, started = fad.value_and_grad(f), time.process_time()
    g(*args)
    first, own = time.process_time() - started, _seconds(g, *args)
    return g, own, [duration(first), duration(own), f"{_seconds(f, *args) / own:.1f}"]


def main(words: list[str]) -> None:
    is_wanted = lambda name: not words or any(word in name for word in words)
    has_peer = importlib.util.find_spec("diffrax") is not None
    fad.grad(lambda x: x * x)(1.0)  # the process's own start-up
    print(
        header(
            "Work",
            "First call",
            "Value and gradient",
            "SciPy's value / fad",
            "Gradient's error",
            "diffrax / fad",
        )
    )
    for name, fit in FITS.items():
        peer = None
        for solver in filter(
            lambda solver: is_wanted(f"{name}, {solver}"), ("odeint", "BDF" if fit.is_stiff else "RK45")
        ):
            g, own, cells = _measure(fit.loss(solver), fit.params, TOLERANCE)
            reference = g(fit.params, TOLERANCE / 1000)[1]
            error = lambda found, reference=reference: np.max(abs(found - reference)) / np.max(abs(reference))
            reached, ratio = error(g(fit.params, TOLERANCE)[1]), ""
            if has_peer:
                peer = peer or fit.in_diffrax()
                tolerances = [10.0**-k for k in range(4, 12)]
                loosest = next(
                    (x for x in tolerances if error(peer(fit.params, x)) <= 2 * reached), tolerances[-1]
                )
                has_failed = np.isnan(error(peer(fit.params, loosest)))
                ratio = "fails" if has_failed else f"{_seconds(peer, fit.params, loosest) / own:.1f}"
            print(
                row([f"{name}, {len(fit.start)} states, {solver}", *cells, f"{reached:.0e}", ratio]),
                flush=True,
            )
    for name, f in (("500 quads", integrals), ("2,000 brentqs", roots)):
        if is_wanted(name):
            print(row([name, *_measure(f, np.array([0.6, 1.5]))[2], "", ""]), flush=True)


if __name__ == "__main__":
    with fad.options(disk_cache=False):
        main(sys.argv[1:])
