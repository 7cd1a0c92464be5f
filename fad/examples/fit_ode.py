"""Fits a predator-prey model to noisy counts.

The solver is a `fad.scan`, so SciPy's optimiser gets exact gradients from one native loop.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize

import fad
from fad.examples.options import at_least, plot_file

STEP, STEPS, EVERY = 0.02, 1000, 25  # one observation in 25 steps
NAMES = "prey births", "predation", "predator births", "predator deaths"
TRUE_RATES, START = np.array([1.1, 0.4, 0.1, 0.4]), np.array([10.0, 5.0])


def solve(rates: Any) -> Any:
    """The two populations after each step of the classical Runge-Kutta method."""
    a, b, c, d = rates

    def slope(y: Any) -> Any:
        prey, predators = y
        return np.array([prey * (a - b * predators), predators * (c * prey - d)])

    def step(y: Any, _: None) -> tuple[Any, Any]:
        k1 = slope(y)
        k2 = slope(y + STEP / 2 * k1)
        k3 = slope(y + STEP / 2 * k2)
        k4 = slope(y + STEP * k3)
        y = y + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return fad.scan(step, START, None, length=STEPS)[1]


@fad.value_and_grad
def misfit(log_rates: Any, counts: Any) -> Any:
    predicted = solve(np.exp(log_rates))[EVERY - 1 :: EVERY][: len(counts)]
    return np.mean((np.log(predicted) - np.log(counts)) ** 2)


def plot(path: Path, counts: np.ndarray, rates: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes, times = figure.subplots(), STEP * np.arange(1, STEPS + 1)
    for k, (label, fitted) in enumerate(zip(("prey", "predators"), solve(rates).T, strict=True)):
        axes.plot(times, fitted, color=f"C{k}", label=f"{label}, fitted")
        axes.plot(times[EVERY - 1 :: EVERY], counts[:, k], ".", color=f"C{k}", label=f"{label}, counted")
    axes.set(xlabel="time", ylabel="population")
    figure.legend(loc="outside upper center", ncols=4)
    figure.savefig(path)
    print(f"Plotted the fit in {path}.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fad.examples.fit_ode", description=__doc__)
    add = parser.add_argument
    add("--plot", type=plot_file, metavar="FILE", help="draws the fit in a .png, .svg or .pdf file")
    add("--seed", type=at_least(0), default=0, help="for the noise (default 0)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the gradient runs (default cpu)")
    options = parser.parse_args(argv)

    exact = solve(TRUE_RATES)[EVERY - 1 :: EVERY]
    counts = exact * np.exp(np.random.default_rng(options.seed).normal(0, 0.1, exact.shape))
    log_rates, started = np.log([0.7, 0.3, 0.2, 0.6]), time.perf_counter()
    objective = fad.jit(misfit, backend=options.device)
    # A wrong period has many local minima over several cycles, so the first cycle is fitted first.
    for seen in (len(counts) // 4, len(counts)):
        try:
            fit = minimize(objective, log_rates, (counts[:seen],), "L-BFGS-B", jac=True, bounds=[(-4, 1)] * 4)
        except fad.DeviceError as error:
            parser.exit(1, f"{error}\n")
        log_rates = fit.x
        print(f"{seen} observations: misfit {fit.fun:.4f} after {fit.nfev} gradients")
    print(f"{time.perf_counter() - started:.2f} s, compiling included")
    for name, found, true in zip(NAMES, np.exp(log_rates), TRUE_RATES, strict=True):
        print(f"{name:16} {found:.3f} (true {true})")
    if options.plot:
        try:
            plot(options.plot, counts, np.exp(log_rates))
        except OSError as error:
            parser.exit(1, f"cannot write {options.plot}: {error.strerror}\n")


if __name__ == "__main__":
    main()
