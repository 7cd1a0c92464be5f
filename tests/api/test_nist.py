"""NIST's Statistical Reference Datasets for nonlinear regression, fitted with fad's Jacobians."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from numpy import arctan, cos, exp, pi, sin
from scipy.optimize import least_squares

import fad

pytestmark = pytest.mark.skipif("FAD_TEST_DATA" not in os.environ, reason="FAD_TEST_DATA is not set")


def rational(degree):
    return lambda b, x: (
        sum(b[k] * x**k for k in range(degree + 1))
        / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))
    )


def enso(b, x):
    wave = lambda period, c, s: c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period)
    return b[0] + wave(12, b[1], b[2]) + wave(b[3], b[4], b[5]) + wave(b[6], b[7], b[8])


saturating = lambda b, x: b[0] * (1 - exp(-b[1] * x))
chwirut = lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x)
gauss = lambda b, x: (
    b[0] * exp(-b[1] * x) + sum(b[k] * exp(-((x - b[k + 1]) ** 2) / b[k + 2] ** 2) for k in (2, 5))
)
lanczos = lambda b, x: sum(b[k] * exp(-b[k + 1] * x) for k in (0, 2, 4))

MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturating,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": rational(3),
    "Kirby2": rational(2),
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturating,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),  # of log(y)
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational(3),
}


@pytest.mark.parametrize("name", MODELS)
def test_certified_parameters_to_six_digits(name):
    text = (Path(os.environ["FAD_TEST_DATA"]) / "nist" / f"{name}.dat").read_text()
    _, start, certified = np.array(
        re.findall(r"b\d+ *= +(\S+) +(\S+) +(\S+) +\S+ *$", text, re.MULTILINE), float
    ).T
    y, *x = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:], unpack=True)
    y = np.log(y) if name == "Nelson" else y
    residuals = lambda b: MODELS[name](b, *x) - y
    fit = least_squares(
        residuals,
        start,
        fad.jacobian(residuals),
        method="lm",
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-15,
        max_nfev=10_000,
    )
    np.testing.assert_allclose(fit.x, certified, rtol=1e-6)
