"""Filters of signals and of images, against SciPy."""

import itertools

import numpy as np
import pytest
from scipy import ndimage, signal

import fad
from tests.support.derivatives import agree, check_everywhere, check_first_order, mostly_exhaustive

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

X = np.array([0.9, 1.7, 0.43, 1.21, 2.1, 0.62])
random = np.random.default_rng(0)
SIGNAL, IMAGE, KERNEL = random.normal(size=20), random.normal(size=(7, 6)), random.normal(size=(6, 5))
SECTIONS = signal.butter(3, 0.3, output="sos")


def sections(x):
    return SECTIONS * np.array([x[0], 1, x[1], 1, x[2], x[5]])


def flat(*arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


CALLS = {
    "lfilter": lambda x: signal.lfilter(x[:2], [1, x[2]], SIGNAL),
    "lfilter, state": lambda x: flat(*signal.lfilter(x[:2], [x[4], 0.3, -x[2], 0.1], IMAGE * x, 0, np.outer(x[:3], x))),
    "lfilter, long": lambda x: flat(*signal.lfilter(KERNEL.ravel() * x[0], np.append(9, SIGNAL * x[2]), x, zi=np.ones(29))),
    "lfilter, no poles": lambda x: signal.lfilter(x, 2.0, IMAGE * x),
    "sosfilt": lambda x: flat(*signal.sosfilt(sections(x), IMAGE * x, 0, np.ones((2, 2, 6)))),
    "filtfilt": lambda x: signal.filtfilt(x[:2], [1, x[2]], SIGNAL * x[3]),
    "filtfilt, even": lambda x: signal.filtfilt([1, 2.0], [2, 0.5, 0.1], IMAGE * x, 0, "even", 3),
    "sosfiltfilt": lambda x: signal.sosfiltfilt(SECTIONS, SIGNAL * x[0], padtype="constant"),
    "convolve": lambda x: flat(signal.convolve(x, SIGNAL * x[0], "same"), signal.convolve(x, SIGNAL, method="fft")),
    "correlate": lambda x: signal.correlate(IMAGE * x, KERNEL * (x[0] + 1j)),
    "convolve2d": lambda x: signal.convolve2d(IMAGE * x, x.reshape(2, 3), "same", fillvalue=x[0]),
    "ndimage.convolve": lambda x: ndimage.convolve(IMAGE * x, x.reshape(2, 3), mode="constant", cval=x[0]),
    "gaussian_filter": lambda x: ndimage.gaussian_filter(IMAGE * x, (1.0, 4.0), (2, 1), mode=("wrap", "mirror")),
    "by sigma": lambda x: ndimage.gaussian_filter(IMAGE, x[0], radius=3),
    "uniform_filter": lambda x: ndimage.uniform_filter(IMAGE * x, (4, 3), origin=(-1, 1)),
    "laplace": lambda x: ndimage.laplace(IMAGE * x, mode="nearest") * ndimage.sobel(IMAGE * x, 1),
}  # fmt: skip
THOROUGH = ("lfilter", "by sigma")


@pytest.mark.parametrize("name", CALLS)
def test_value_and_slope(name):
    check_first_order(CALLS[name], X)


@pytest.mark.parametrize("name", mostly_exhaustive(CALLS, THOROUGH))
def test_second_order_batches_and_loops(name):
    check_everywhere(CALLS[name], X)


def each_convolution(a, b):
    for mode, (x, y) in itertools.product(("full", "same", "valid"), [(a, b), (b, a)]):
        for function in (signal.convolve2d, signal.correlate2d):
            yield from (
                function(x, y, mode, edge, 0.5 * (edge == "fill")) for edge in ("fill", "wrap", "symm")
            )
        for function in (signal.convolve, signal.correlate):
            yield from (
                function(x, y, mode, "direct"),
                function(x[0], y[0], mode),
                function(x[1:, 0], y[:, 0], mode, "direct"),
            )


def each_image_filter(a, b):
    for mode in ("reflect", "constant", "nearest", "mirror", "wrap"):
        for function in (ndimage.convolve, ndimage.correlate):
            yield from (function(a, b, mode=mode, cval=0.5, origin=(0, 1)), function(b, a[:, :1], mode=mode))
        yield ndimage.convolve1d(a, b[:, 0], 0, mode=mode)
        yield ndimage.gaussian_filter(a.astype(np.float32), (0, 0.6), mode=mode)


@pytest.mark.parametrize("each", [each_convolution, each_image_filter])
def test_every_mode(each):
    a, b = IMAGE[:4, :5], KERNEL[:2, :3]
    found = fad.jit(lambda a, b: list(each(a, b)), backend="numpy")(a, b)
    for k, pair in enumerate(zip(found, each(a, b), strict=True)):
        np.testing.assert_allclose(*pair, atol=1e-6, err_msg=str(k), strict=True)


def test_a_nan_spreads_as_in_scipy():
    def f(image, cross):
        wide = np.pad(cross, 2)
        each = [ndimage.convolve(image, k) for k in (cross, wide, 1e-17 * cross, np.eye(3))]
        return [
            *each,
            ndimage.sobel(image),
            ndimage.uniform_filter(image, 2),
            signal.convolve2d(image, np.eye(2)),
        ]

    image, cross = (
        np.where(IMAGE[3, 3] == IMAGE, np.nan, IMAGE),
        np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0.0]]),
    )
    for pair in zip(fad.jit(f, backend="numpy")(image, cross), f(image, cross), strict=True):
        np.testing.assert_allclose(*pair, 1e-12)
    check_first_order(lambda k: ndimage.convolve(IMAGE, k), cross)


def test_compiled():
    loss = lambda x: sum(
        np.sum(CALLS[name](x) ** 2) for name in ("lfilter, state", "filtfilt", "gaussian_filter")
    )
    value, gradient = fad.value_and_grad(loss)(X)
    agree(value, loss(X), 1e-12)
    agree(gradient, fad.grad(loss, backend="numpy")(X), 1e-10)


def test_a_width_sets_its_own_radius():
    f = lambda x: ndimage.gaussian_filter(IMAGE, x[0])
    check_first_order(f, X)
    compiled = fad.jit(f, backend="numpy")
    for x in (X, 2 * X, 0 * X):
        agree(compiled(x), f(x), 1e-13)


def test_an_option_with_no_form_gives_scipys_value_and_no_derivative():
    f = lambda x: ndimage.correlate(np.stack([IMAGE * x] * 2), KERNEL[:3, :3], axes=(2, 1)).sum()
    with pytest.warns(fad.PerformanceWarning):
        agree(fad.jit(f, backend="numpy")(X), f(X), 1e-12)
    with pytest.raises(fad.UnsupportedError, match="`axes`"):
        fad.grad(f, backend="numpy")(X)


def test_an_empty_signal_leaves_the_state_as_it_was():
    """SciPy gives memory that it has not written."""
    f = lambda state: signal.lfilter([1, 2, 3], [1, 0.5], np.zeros(0), zi=state)[1]
    np.testing.assert_equal(fad.jit(f, backend="numpy")(X[:2]), X[:2])
