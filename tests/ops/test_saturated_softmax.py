"""Where one score has nearly all the weight, derivatives of normalised exponentials keep their relative accuracy."""

import numpy as np
import pytest
import scipy.special

import fad
from fad import nn

LOSSES = {
    "nn.log_softmax": lambda x: -nn.log_softmax(x)[0],
    "cross_entropy": lambda x: nn.cross_entropy(x[None], np.array([0])),
    "cross_entropy of probabilities": lambda x: nn.cross_entropy(x[None], np.eye(1, len(x), dtype=x.dtype)),
    "scipy.log_softmax": lambda x: -scipy.special.log_softmax(x)[0],
    "nn.softmax": lambda x: -np.log(nn.softmax(x)[0]),
    "scipy.softmax": lambda x: -np.log(scipy.special.softmax(x)[0]),
}


def exact(x):
    """The gradient and the Hessian of each loss, with no 1 - p in them."""
    p = scipy.special.softmax(x.astype(float))
    others = (1 - np.eye(len(x))) @ p
    return np.r_[-others[0], p[1:]], np.where(np.eye(len(x)), p * others, -np.outer(p, p))


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_of_a_confident_prediction(name, backend):
    gradient = fad.grad(LOSSES[name], backend=backend)(np.float32([20, 0]))
    np.testing.assert_allclose(gradient, [-2.0611537e-9, 2.0611537e-9], 1e-6)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    "x", [np.float32([15, 0, -1, 2, -np.inf]), np.float32([1, 1, 1, 0, 0]), np.array([45.0, 0, 3, 1, -2])]
)
def test_both_modes_and_the_hessian(name, x):
    (gradient, hessian), f = exact(x), LOSSES[name]
    np.testing.assert_allclose(fad.grad(f, backend="numpy")(x), gradient, 2e-6)
    np.testing.assert_allclose(fad.jvp(f, (x,), (np.eye(5)[0],), backend="numpy")[1], gradient[0], 2e-6)
    np.testing.assert_allclose(np.diag(fad.hessian(f, backend="numpy")(x)), np.diag(hessian), 2e-6)


def test_the_hessian_of_logsumexp(backend):
    x = np.float32([20, 0, 1])
    np.testing.assert_allclose(fad.hessian(scipy.special.logsumexp, backend=backend)(x), exact(x)[1], 2e-6)


@pytest.mark.parametrize("name", ["nn.log_softmax", "cross_entropy"])
def test_a_tiny_loss_is_not_zero(name):
    f, x = LOSSES[name], np.float32([20, 0])
    np.testing.assert_allclose([f(x), fad.jit(f)(x)], 2.0611537e-9, 1e-6)
