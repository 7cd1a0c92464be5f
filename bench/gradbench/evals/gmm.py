"""gmm: the log posterior of a Gaussian mixture under a Wishart prior."""

from typing import Any

import numpy as np
from scipy.special import gammaln

import fad
from bench.gradbench.call import Call, floats
from bench.gradbench.evals.lse import log_sum_exp

PARAMETERS = "alpha", "mu", "q", "l"


def factors(q: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """Lower triangular matrices with exp(q) on the diagonal, and `lower` below it, column by column."""
    k, d = q.shape
    columns, rows = np.triu_indices(d, 1)
    matrices = np.zeros((k, d, d))
    matrices[:, rows, columns] = lower
    matrices[:, np.arange(d), np.arange(d)] = np.exp(q)
    return matrices


def log_posterior(params: dict[str, np.ndarray], x: np.ndarray, m: int, gamma: float) -> np.ndarray:
    alpha, mu, q = params["alpha"], params["mu"], params["q"]
    (n, d), k = x.shape, len(alpha)
    matrices = factors(q, params["l"])
    beta = np.empty((n, k))
    for c in range(k):
        beta[:, c] = alpha[c] + np.sum(q[c]) - 0.5 * np.sum(((x - mu[c]) @ matrices[c].T) ** 2, axis=1)
    likelihood = np.sum(log_sum_exp(beta)) - n * (d / 2 * np.log(2 * np.pi) + log_sum_exp(alpha))

    freedom = d + m + 1
    log_gamma = d * (d - 1) / 4 * np.log(np.pi) + np.sum(gammaln((freedom - np.arange(d)) / 2))
    normaliser = k * (freedom * d * np.log(gamma / np.sqrt(2)) - log_gamma)
    return likelihood + normaliser - gamma**2 / 2 * np.sum(matrices**2) + m * np.sum(q)


def arguments(given: Any) -> tuple[Any, ...]:
    params = dict(zip(PARAMETERS, floats(given, *PARAMETERS), strict=True))
    return params, *floats(given, "x"), given["m"], float(given["gamma"])


FUNCTIONS = {
    "objective": lambda given: Call(fad.jit(log_posterior), arguments(given)),
    "jacobian": lambda given: Call(fad.grad(log_posterior), arguments(given)),
}
