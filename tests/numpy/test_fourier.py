"""numpy.fft, scipy.fft and the spectra of scipy.signal, against those libraries and their differences."""

import itertools

import numpy as np
import pytest
import scipy.fft
import scipy.fftpack
import scipy.signal

import fad
from tests.support.complex import assert_gradient, assert_higher_orders, assert_same_values, draw

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")
NORMS = None, "ortho", "forward"
KINDS = "fft", "ifft", "rfft", "irfft", "hfft", "ihfft"


def signal(*shape, kind=complex):
    return draw(np.random.default_rng(shape), *shape, kind=kind)


def input_for(name, *shape):
    return [signal(*shape, kind=float if name.startswith(("rfft", "ihfft")) else complex)]


@pytest.mark.parametrize("name", KINDS)
def test_one_axis_with_every_length_and_norm(name):
    def f(x):
        calls = zip([None, 1, 2, 5, 6, 7, 12], itertools.cycle([0, -1]), itertools.cycle(NORMS), strict=False)
        return [getattr(np.fft, name)(x, *call) for call in calls]

    assert_same_values(f, input_for(name, 6, 7))
    assert_gradient(f, input_for(name, 6, 7))


@pytest.mark.parametrize("library", [np.fft, scipy.fft])
@pytest.mark.parametrize("name", KINDS)
def test_several_axes_that_pad_or_cut(library, name):
    if not hasattr(library, f"{name}n"):
        pytest.skip("NumPy has no such function")
    two, many = getattr(library, f"{name}2"), getattr(library, f"{name}n")

    def f(x):
        return two(x), two(x, s=(7, 3), norm="ortho"), many(x, norm="forward"), many(x, (-1, 6), (2, 0))

    assert_same_values(f, input_for(name, 3, 4, 5))
    assert_gradient(f, input_for(name, 3, 4, 5))


@pytest.mark.parametrize("n", [7, 8])
def test_filtering_to_second_order_and_in_batches(n, backend):
    f = lambda x, h: np.tanh(np.fft.irfft(np.fft.rfft(x) * h, n))
    arguments = [signal(n, kind=float), signal(n // 2 + 1)]
    assert_gradient(f, arguments, backend)
    assert_higher_orders(f, arguments)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
def test_compiled_in_every_layout_and_precision(dtype):
    def f(x):
        spectrum = np.fft.rfftn(x)
        return (
            spectrum,
            np.fft.irfftn(spectrum.T),
            np.fft.ifft(x[::-2, 0], axis=0),
            scipy.fft.fft(x[0, 0, :1]),
        )

    x = (9 * signal(3, 8, 5, kind=float)).astype(dtype)
    assert_same_values(f, [x], "cpu", 1e-5 if dtype is np.float32 else 1e-12)


def test_a_large_transform_is_shared_among_threads():
    assert_same_values(np.fft.fft2, [signal(256, 192)], "cpu")
    assert "threads" in str(fad.explain(fad.jit(np.fft.fft2), signal(256, 192)))


def test_a_split_step_solver():
    def f(psi, potential):
        kinetic = np.exp(-0.01j * np.fft.fftfreq(16, 0.1) ** 2)
        step = lambda i, u: np.fft.ifft(kinetic * np.fft.fft(u * np.exp(-0.1j * (potential + abs(u) ** 2))))
        return fad.fori_loop(0, 20, step, psi)

    assert_gradient(f, [signal(16) / 3, signal(16, kind=float)], "cpu")


def test_shifts_and_frequencies():
    def f(x, d):
        shifts = np.fft.fftshift(x), np.fft.ifftshift(x, 1), scipy.fft.fftshift(x, axes=(0,))
        return shifts, np.fft.fftfreq(5, d), scipy.fft.rfftfreq(6, d), scipy.fft.fftfreq(4, d=d)

    assert_same_values(f, [signal(4, 5), 0.3])
    assert_gradient(f, [signal(4, 5), np.array(0.3)])


@pytest.mark.parametrize("type", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["dct", "idct", "dst", "idst"])
def test_cosine_and_sine_transforms(name, type):
    one, many = getattr(scipy.fft, name), getattr(scipy.fft, f"{name}n")

    def f(x):
        padded = one(x.real, type, 7, 0, "ortho", orthogonalize=False)
        return one(x, type), padded, many(x.imag, type, norm="ortho"), many(x.real, type, [2], norm="forward")

    assert_same_values(f, [signal(4, 5)])
    if type == 2:
        assert_gradient(f, [signal(4, 5)])
        assert_same_values(f, [signal(4, 5).astype(np.complex64)], tolerance=1e-5)


@pytest.mark.parametrize("n", [5, 6])
def test_fftpack(n):
    old = scipy.fftpack

    def f(x):
        fourier = old.fft(x, 4, 0), old.ifft(x.real), old.fft2(x, shape=(2, 7)), old.ifftn(x), old.fftshift(x)
        cosines = old.dct(x.real), old.idct(x.real), old.idst(x.imag, 3, norm="ortho"), old.idctn(x.real, 1)
        packed = [
            g(x.real, m, axis) for g in (old.rfft, old.irfft) for m, axis in ((None, 1), (n + 3, 1), (2, 0))
        ]
        slopes = [old.diff(x[0], order, 3 + x[1, 0].real / 9) for order in (1, 2, -1)]
        return fourier, cosines, packed, slopes

    assert_same_values(f, [signal(3, n)])
    assert_gradient(f, [signal(3, n)])


def test_the_fast_hankel_transform():
    assert_gradient(
        lambda a: scipy.fft.ifht(scipy.fft.fht(a, 0.1, 0.5, 0.2, 0.3) ** 2, 0.1, 0, bias=0.1),
        [signal(8, kind=float)],
    )


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_fftconvolve(mode):
    def f(a, b):
        convolve = scipy.signal.fftconvolve
        return convolve(a.real, b.real, mode), convolve(b, a, mode), convolve(a, b[:1], mode, axes=1)

    assert_same_values(f, [signal(6, 7), signal(3, 4)])
    assert_gradient(f, [signal(6, 7), signal(3, 4)])


def test_hilbert():
    f = lambda x: (scipy.signal.hilbert(x), scipy.signal.hilbert(x, 8, 0))
    assert_same_values(f, [signal(6, 7, kind=float)])
    assert_gradient(f, [signal(6, 7, kind=float)])


SPECTRA = {
    "welch": lambda x: scipy.signal.welch(x.real, 8.0, nperseg=16),
    "two-sided": lambda x: scipy.signal.welch(x, 2.0, ("tukey", 0.3), 15, 4, 20, "linear", False, "spectrum"),
    "median": lambda x: scipy.signal.welch(
        x.real.T, window=np.hamming(9), axis=0, average="median", detrend=False
    ),
    "csd": lambda x: scipy.signal.csd(x.real, x.imag[:, :40], nperseg=12, average="median"),
    "periodogram": lambda x: scipy.signal.periodogram(x.real, 3.0, "hann", 33),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_spectra(name):
    assert_same_values(SPECTRA[name], [signal(2, 50)])
    assert_same_values(SPECTRA[name], [signal(2, 50).astype(np.complex64)], tolerance=1e-5)
    assert_gradient(SPECTRA[name], [signal(2, 50)])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.fft.fft(x, 0),
        lambda x: np.fft.fft(x, norm="unit"),
        lambda x: np.fft.fft(x, axis=2),
        lambda x: np.fft.rfft(x),
        lambda x: np.fft.irfft(x[:, :1]),
        lambda x: np.fft.fft2(x, (3,), (0, 1)),
        lambda x: scipy.fft.fft2(x, axes=(0, 0)),
        lambda x: scipy.fft.dct(x, 5),
        lambda x: scipy.signal.hilbert(x),
        lambda x: scipy.signal.fftconvolve(x, x.T, "valid"),
    ],
)
def test_bad_arguments_raise_as_the_libraries_do(f):
    with pytest.raises((ValueError, TypeError, IndexError)):
        f(signal(3, 4))
    with pytest.raises(fad.FadError):
        fad.grad(lambda x: abs(f(x)).sum(), backend="numpy")(signal(3, 4))


@pytest.mark.parametrize(
    "f", [scipy.fftpack.diff, lambda x: scipy.fftpack.fftn(x, (3,)), lambda x: scipy.fftpack.dctn(x, 2, (3,))]
)
def test_fftpack_refuses_what_scipy_does(f):
    for call in (f, fad.jit(f, backend="numpy")):
        with pytest.raises(ValueError, match=r"dimensions|vector|same length"):
            call(np.eye(4))
