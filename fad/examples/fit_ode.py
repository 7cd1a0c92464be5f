"""Fits a predator-prey model to noisy counts.

The model calls SciPy's `solve_ivp`. fad compiles that, with its gradient, into one native function.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import fad
from fad.examples.options import at_least, plot_file

TIMES = np.arange(1, 41) / 2  # of the observations
NAMES = "prey births", "predation", "predator births", "predator deaths"
TRUE_RATES, START = np.array([1.1, 0.4, 0.1, 0.4]), np.array([10.0, 5.0])


def slope(t: Any, y: Any, rates: Any) -> Any:
    (prey, predators), (a, b, c, d) = y, rates
    return [prey * (a - b * predators), predators * (c * prey - d)]


def solve(rates: Any, times: Any) -> Any:
    """The two populations at each of the times."""
    return solve_ivp(slope, (0, times[-1]), START, t_eval=times, args=(rates,), rtol=1e-8, atol=1e-12).y.T


@fad.value_and_grad
def misfit(log_rates: Any, times: Any, counts: Any) -> Any:
    return np.mean((np.log(solve(np.exp(log_rates), times)) - np.log(counts)) ** 2)


def plot(path: Path, counts: np.ndarray, rates: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes, times = figure.subplots(), np.linspace(0, TIMES[-1], 1000)
    for k, (label, fitted) in enumerate(zip(("prey", "predators"), solve(rates, times).T, strict=True)):
        axes.plot(times, fitted, color=f"C{k}", label=f"{label}, fitted")
        axes.plot(TIMES, counts[:, k], ".", color=f"C{k}", label=f"{label}, counted")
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

    exact = solve(TRUE_RATES, TIMES)
    counts = exact * np.exp(np.random.default_rng(options.seed).normal(0, 0.1, exact.shape))
    log_rates, started = np.log([0.7, 0.3, 0.2, 0.6]), time.perf_counter()
    objective = fad.jit(misfit, backend=options.device)
    # A wrong period has many local minima over several cycles, so the first cycle is fitted first.
    for seen in (len(counts) // 4, len(counts)):
        try:
            fit = minimize(
                objective,
                log_rates,
                (TIMES[:seen], counts[:seen]),
                "L-BFGS-B",
                jac=True,
                bounds=[(-4, 1)] * 4,
            )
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
