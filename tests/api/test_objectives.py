"""Whole objective functions, in the styles that scientists write, differentiated as they stand."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from numpy import cos, exp, sqrt, zeros

import fad
from tests.support.cells import differences

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

rng = np.random.default_rng(0)
GROUP, RESPONSE = rng.integers(0, 3, 20), rng.normal(size=20)
TIMES = np.linspace(0.1, 3, 8)
SERIES = rng.normal(size=12)
SETTINGS = {"dt": 0.05, "steps": 10, "population": 100.0}


def hierarchical_model(theta):
    mu, log_tau, log_sigma = theta[:3]
    effects = theta[3:]

    def normal(v, mean, scale):
        return -0.5 * ((v - mean) / scale) ** 2 - np.log(scale) - 0.5 * math.log(2 * math.pi)

    total = normal(mu, 0, 10) + normal(effects, mu, np.exp(log_tau)).sum()
    total += np.sum(normal(RESPONSE, effects[GROUP], math.exp(log_sigma)))
    return -float(total)


def heat_equation(conductivity, n=6, steps=5):
    u = np.zeros((n, n))
    u[0, :] = 1.0
    new = np.empty_like(u)
    for _ in range(steps):
        new[:] = u
        new[1:-1, 1:-1] += conductivity[0] * (u[2:, 1:-1] - 2 * u[1:-1, 1:-1] + u[:-2, 1:-1])
        new[1:-1, 1:-1] += conductivity[1] * (u[1:-1, 2:] - 2 * u[1:-1, 1:-1] + u[1:-1, :-2])
        new[:, -1] = new[:, -2]
        u, new = new, u
    return np.mean((u - 0.3) ** 2)


def kepler_orbit(elements):
    eccentricity, period = elements
    misfit = 0.0
    for t in TIMES[:3]:
        mean_anomaly = 2 * math.pi * t / period
        anomaly = mean_anomaly
        while abs(residual := anomaly - eccentricity * math.sin(anomaly) - mean_anomaly) > 1e-13:
            anomaly -= residual / (1 - eccentricity * math.cos(anomaly))
        misfit += (math.cos(anomaly) - eccentricity) ** 2
    return misfit


class LogisticRegression:
    def __init__(self, features, labels, penalty=0.1):
        self.features, self.labels, self.penalty = features, labels, penalty
        self.scores = np.empty(len(labels))
        self.evaluations, self.losses = 0, []

    @property
    def size(self):
        return self.features.shape[0]

    def __call__(self, weights):
        self.evaluations += 1
        np.dot(self.features, weights, out=self.scores)
        loss = np.sum(np.logaddexp(0, self.scores) - self.labels * self.scores) / self.size
        self.losses.append(loss)
        return loss + self.penalty * weights.dot(weights)


def epidemic(rates):
    def change(state):
        s, i, _ = state
        infections = rates[0] * s * i / SETTINGS["population"]
        return np.array([-infections, infections - rates[1] * i, rates[1] * i])

    dt, state, infected = SETTINGS["dt"], np.array([95.0, 5, 0]), []
    for _ in range(SETTINGS["steps"]):
        state = state + dt * change(state + dt / 2 * change(state))
        infected.append(state[1])
    return np.sum((np.array(infected) - 6) ** 2)


def garch_likelihood(parameters):
    omega, alpha, beta = parameters
    if omega <= 0 or alpha + beta >= 1:
        return 1e10
    variance = zeros(len(SERIES))
    variance[0] = np.var(SERIES)
    for t in range(1, len(SERIES)):
        variance[t] = omega + alpha * SERIES[t - 1] ** 2 + beta * variance[t - 1]
    return 0.5 * sum(np.log(variance) + SERIES**2 / variance)


def lennard_jones(coordinates):
    atoms = np.asarray(coordinates, dtype=float).reshape(-1, 3)
    energy = 0
    for i, first in enumerate(atoms):
        for second in atoms[i + 1 :]:
            r = np.linalg.norm(first - second)
            energy += 4 * (r**-12 - r**-6)
    return energy


class Benchmark:
    def __init__(self, dimensions):
        self.dimensions, self.bounds, self.nfev = dimensions, [(-30.0, 30.0)] * dimensions, 0

    def evaluate(self, x):
        if not isinstance(x, np.ndarray) or len(x) != self.dimensions:
            raise ValueError("x must be a vector of the problem's size")
        self.nfev += 1
        outside = sum(
            max(0, low - v) + max(0, v - high) for v, (low, high) in zip(x, self.bounds, strict=True)
        )
        return self.fun(x) + 100 * outside


class Ackley(Benchmark):
    def fun(self, x):
        n = float(self.dimensions)
        return -20 * exp(-0.2 * sqrt(sum(x**2) / n)) - exp(sum(cos(2 * np.pi * x)) / n) + 20 + np.e


@dataclass
class GaussianProcess:
    inputs: np.ndarray
    targets: np.ndarray
    jitter: float = 1e-6

    def evidence(self, log_scales):
        length, height, noise = map(np.exp, log_scales)
        covariance = height * np.exp(-0.5 * np.subtract.outer(self.inputs, self.inputs) ** 2 / length**2)
        covariance[np.diag_indices_from(covariance)] += noise + self.jitter
        factor = np.linalg.cholesky(covariance)
        whitened = np.linalg.solve(factor, self.targets)
        return 0.5 * whitened @ whitened + np.log(np.diag(factor)).sum()


def robust_fit(times, observed, threshold=0.3):
    def loss(parameters):
        amplitude, decay = parameters
        measured = ~np.isnan(observed)
        residuals = np.abs(amplitude * np.exp(-decay * times[measured]) - observed[measured])
        costs = 0.5 * residuals**2
        far = residuals > threshold
        costs[far] = threshold * (residuals[far] - threshold / 2)
        return costs.mean()

    return loss


OBJECTIVES = {
    "hierarchical model": (hierarchical_model, [0.1, -0.2, 0.3, 0.5, -0.4, 0.2]),
    "PDE": (heat_equation, [0.1, 0.2]),
    "Newton iteration": (kepler_orbit, [0.4, 5.0]),
    "class with data": (LogisticRegression(rng.normal(size=(20, 3)), GROUP > 0), [0.3, -0.2, 0.5]),
    "ODE": (epidemic, [0.9, 0.2]),
    "time series": (garch_likelihood, [0.1, 0.2, 0.6]),
    "pair potential": (lennard_jones, [0, 0, 0, 1.1, 0.1, 0, 0.4, 1, 0.2, 0.5, 0.3, 1.2]),
    "benchmark suite": (Ackley(3).evaluate, [0.3, -31.2, 2.1]),
    "dataclass": (GaussianProcess(TIMES, np.sin(TIMES)).evidence, [0.1, 0.2, -2]),
    "closure with masks": (robust_fit(TIMES, np.where(TIMES > 2.7, np.nan, np.cos(TIMES))), [1.2, 0.7]),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_gradient_in_one_native_program(name):
    function, at = OBJECTIVES[name]
    compiled = fad.value_and_grad(function)
    for x in (np.array(at, float), np.array(at) * 1.001):
        value, gradient = compiled(x)
        np.testing.assert_allclose(value, function(x), rtol=1e-12)
        np.testing.assert_allclose(gradient, differences(function, x), rtol=1e-6, atol=1e-7)
    info = compiled.cache_info()
    assert info.traces == info.compiles + info.disk_hits == 1
    assert "one native function" in str(fad.explain(compiled, x))
