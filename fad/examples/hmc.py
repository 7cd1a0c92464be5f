"""Hamiltonian Monte Carlo for a Bayesian logistic regression.

The sampler is ordinary `@njit` code. It calls fad's gradient with no Python in between.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import numba
import numpy as np

import fad
from fad.examples.options import at_least

TRUE_WEIGHTS = np.array([1.0, -2.0, 0.5])


def log_posterior(weights: Any, features: Any, labels: Any) -> Any:
    scores = features @ weights
    return np.sum(labels * scores - np.logaddexp(0, scores)) - np.sum(weights**2) / (2 * 5.0**2)


@numba.njit
def sample(density: Any, start: Any, count: int, step: float, leaps: int, random: Any) -> tuple[Any, float]:
    """Draws and the share of proposals accepted. `density(x)` gives the log density and its gradient."""
    draws, accepted = np.empty((count, len(start))), 0
    position = start
    value, gradient = density(position)
    for n in range(count):
        momentum = random.standard_normal(len(start))
        energy = momentum @ momentum / 2 - value
        size = step * random.uniform(0.5, 1.5)  # varied, so that no trajectory keeps returning to its start
        proposal, new_value, new_gradient = position, value, gradient
        for _ in range(leaps):
            momentum += size / 2 * new_gradient
            proposal = proposal + size * momentum
            new_value, new_gradient = density(proposal)
            momentum += size / 2 * new_gradient
        if np.log(random.random()) < energy - (momentum @ momentum / 2 - new_value):
            position, value, gradient = proposal, new_value, new_gradient
            accepted += 1
        draws[n] = position
    return draws, accepted / count


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fad.examples.hmc", description=__doc__)
    add = parser.add_argument
    add("--draws", type=at_least(10), default=5000, help="kept after the warm-up (default 5000)")
    add("--seed", type=at_least(0), default=0, help="for the data and the sampler (default 0)")
    options = parser.parse_args(argv)

    random = np.random.default_rng(options.seed)
    features = random.normal(size=(500, 3))
    labels = random.random(500) < 1 / (1 + np.exp(-features @ TRUE_WEIGHTS))
    density = fad.value_and_grad(lambda w: log_posterior(w, features, labels)).as_numba(np.zeros(3))

    print("Compiling the sampler with numba, and warming it up.", flush=True)
    warm_up, _ = sample(density, np.zeros(3), 500, 0.05, 10, random)
    started = time.perf_counter()
    draws, acceptance = sample(density, warm_up[-1].copy(), options.draws, 0.05, 10, random)
    print(f"{options.draws} draws in {time.perf_counter() - started:.2f} s, {acceptance:.0%} accepted")
    for k, true in enumerate(TRUE_WEIGHTS):
        print(f"weight {k}: {draws[:, k].mean():6.3f} +- {draws[:, k].std():.3f} (true {true})")


if __name__ == "__main__":
    main()
