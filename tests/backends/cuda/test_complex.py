"""Complex numbers and the Fourier transform on the device, against NumPy."""

import numpy as np
import pytest
import scipy.linalg

import fad
from tests.backends.cuda.test_operators import compiled
from tests.support.complex import assert_close, draw
from tests.support.cuda import needs_extra, program_of


def transforms(z):
    return (
        np.fft.fft2(z),
        np.fft.ifft(z, 1),
        np.fft.rfft(z.real, axis=0),
        np.fft.irfft(z, 7),
        np.fft.irfft(z, 4, 0),
    )


def loss(z, a, scale):
    turned = fad.fori_loop(0, 3, lambda i, u: np.tanh(u @ z.conj().T @ z / 40) * scale, z)
    return (
        np.sum(abs(np.sqrt(turned)))
        + np.linalg.solve(a, scipy.linalg.expm(a)).imag.sum()
        + z[::2].prod().real
    )


def arguments():
    random = np.random.default_rng(0)
    return draw(random, 5, 6), draw(random, 2, 2), 1 - 0.5j


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_transforms_of_any_length(plain_device, dtype):
    z = draw(np.random.default_rng(0), 11, 18).astype(dtype)
    assert_close(fad.jit(transforms, backend="cuda")(z), transforms(z), 100 * np.finfo(dtype).eps)


def test_a_gradient_by_arrays_on_the_device(plain_device):
    expected = fad.value_and_grad(loss, (0, 1, 2), backend="numpy")(*arguments())
    z, a, scale = arguments()
    found = fad.value_and_grad(loss, (0, 1, 2), backend="cuda")(fad.to_device(z), fad.to_device(a), scale)
    assert_close(fad.to_host(found), expected, 1e-11)
    assert_close(expected[0], loss(*arguments()), 1e-12)


def test_a_huge_prime_length_is_refused():
    with pytest.raises(fad.UnsupportedError, match=r"prime factor[\s\S]*\[cufft\]"):
        program_of(np.fft.fft, np.zeros(4099, complex))


@needs_extra
def test_they_compile():
    compiled(program_of(lambda *args: (fad.grad(loss)(*args), transforms(args[0])), *arguments()))
    compiled(program_of(np.fft.fft2, np.zeros((512, 512), np.complex64)))
