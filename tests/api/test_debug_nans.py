"""debug_nans names the line where a NaN that reaches a result first appears."""

import numpy as np
import pytest

import fad


def forward(x):
    y = x - 2
    z = np.log(y)  # here
    return np.sum(z * 3)


def reverse(x):
    gap = x - 1
    difference = np.sqrt(gap) - np.sqrt(2 * gap)  # inf - inf
    return np.sum(difference)


def looping(x):
    def step(c, t):
        c = np.sqrt(c - t)  # inside
        return c * 2, None

    return fad.scan(step, x[0] + 0.1, x)[0] + 1


@pytest.mark.parametrize(
    ("f", "words"),
    [(forward, "`log`.*# here"), (reverse, "`add`.*# inf - inf"), (looping, "`sqrt`.*# inside")],
)
def test_the_line_is_named(f, words):
    g = fad.grad(f)
    g(np.ones(3))
    with fad.options(debug_nans=True), pytest.raises(FloatingPointError, match=f"(?s){words}") as caught:
        g(np.ones(3))
    assert isinstance(caught.value, fad.FadError)
    g(np.ones(3))


def test_a_discarded_nan_is_no_error():
    with fad.options(debug_nans=True):
        gradient = fad.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)))(np.array([4.0, -1.0]))
    assert gradient.tolist() == [0.25, 0]


def test_a_nan_in_an_input():
    with fad.options(debug_nans=True), pytest.raises(fad.NanError, match="comes from an input"):
        fad.jit(lambda x: x * 2)(np.array([np.nan]))
