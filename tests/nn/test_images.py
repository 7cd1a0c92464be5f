"""Convolution and pooling against their definitions, in shapes that reach each way of planning them."""

import itertools
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fad
from fad import nn
from tests.support.subprocesses import run

RANDOM = np.random.default_rng(0)


def whole_numbers(*shape, dtype=np.float32):
    """Their sums of products are exact in any order."""
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def window_places(shape, size, stride, padding, dilation=1):
    """The flat position in x that each tap of each window meets, or -1 in the padding."""
    size, stride, padding, dilation = (np.broadcast_to(n, 2) for n in (size, stride, padding, dilation))
    places = np.arange(np.prod(shape)).reshape(shape)
    places = np.pad(places, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=-1)
    windows = sliding_window_view(places, (size - 1) * dilation + 1, axis=(2, 3))
    return windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def summed_at(places, terms, like):
    return np.bincount(places.ravel() + 1, terms.ravel(), like.size + 1)[1:].reshape(like.shape)


def convolution_by_definition(x, w, stride, padding, dilation, groups):
    """The result, a cotangent for it, and the two gradients."""
    places = window_places(x.shape, w.shape[2:], stride, padding, dilation)
    met = np.append(x, 0)[places].reshape(len(x), groups, -1, *places.shape[2:])
    filters = w.reshape(groups, -1, *w.shape[1:])
    y = np.einsum("ngcuvij,gocij->ngouv", met, filters, optimize=True)
    cotangent = whole_numbers(*y.shape, dtype=x.dtype)
    dx = summed_at(places, np.einsum("ngouv,gocij->ngcuvij", cotangent, filters, optimize=True), x)
    dw = np.einsum("ngouv,ngcuvij->gocij", cotangent, met, optimize=True).reshape(w.shape)
    shape = len(x), len(w), *y.shape[3:]
    return y.reshape(shape), cotangent.reshape(shape), dx, dw


def assert_all_equal(actual, expected):
    for own, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(own, wanted)


CONVOLUTIONS = {  # x, w, stride, padding, dilation, groups
    "many images": ((37, 6, 14, 14), (16, 6, 5, 5), 1, 0, 1, 1),
    "bands of rows": ((1, 3, 75, 70), (7, 3, 3, 3), 1, 1, 1, 1),
    "strided bands": ((2, 2, 81, 95), (5, 2, 7, 5), 2, (3, 2), 1, 1),
    "wide channels": ((3, 67, 5, 4), (101, 67, 3, 3), 1, 1, 1, 1),
    "tiles of many images": ((11, 32, 8, 8), (48, 32, 3, 3), 1, 0, 1, 1),
    "tiles in bands": ((1, 66, 37, 19), (74, 33, 3, 3), 1, (3, 2), 1, 2),
    "tiles in blocks of channels": ((5, 133, 3, 3), (35, 133, 3, 3), 1, 1, 1, 1),
    "depthwise": ((5, 9, 7, 19), (9, 1, 3, 3), (1, 2), 1, 1, 9),
    "dilated groups": ((2, 6, 17, 23), (4, 3, 3, 2), (2, 3), (5, 1), (4, 2), 2),
    "strides past the window": ((2, 3, 9, 50), (2, 3, 1, 2), (4, 19), 2, 1, 1),
}


def check_convolution(name, dtype, backend):
    x_shape, w_shape, *options = CONVOLUTIONS[name]
    x, w, b = (whole_numbers(*shape, dtype=dtype) for shape in (x_shape, w_shape, w_shape[:1]))
    y, cotangent, dx, dw = convolution_by_definition(x, w, *options)

    def both_sweeps(x, w, b, cotangent):
        y, pullback = fad.vjp(lambda x, w: nn.conv2d(x, w, b, *options), x, w)
        return y, *pullback(cotangent)

    assert_all_equal(
        fad.jit(both_sweeps, backend=backend)(x, w, b, cotangent), (y + b[:, None, None], dx, dw)
    )


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, backend):
    check_convolution(name, np.float32, backend)


POOLS = {  # x, size, stride, padding
    "tiling": ((40, 6, 28, 28), 2, 2, 0),
    "overlapping": ((2, 3, 9, 41), 3, 2, 1),
    "large windows": ((1, 2, 11, 21), (5, 7), 1, (2, 3)),
    "with gaps": ((2, 1, 8, 45), (1, 2), (3, 20), 0),
}


def check_pooling(name, dtype, backend):
    shape, *options = POOLS[name]
    x, places = whole_numbers(*shape, dtype=dtype), window_places(shape, *options)
    places = places.reshape(*places.shape[:4], -1)
    winners = np.take_along_axis(places, np.append(x, -np.inf)[places].argmax(-1, keepdims=True), -1)[..., 0]
    cotangent = whole_numbers(*winners.shape, dtype=dtype)

    def both_sweeps(x, cotangent):
        maxima, pull_maxima = fad.vjp(lambda x: nn.max_pool2d(x, *options), x)
        means, pull_means = fad.vjp(lambda x: nn.avg_pool2d(x, *options), x)
        tangent = fad.jvp(lambda x: nn.max_pool2d(x, *options), (x,), (x * x,))[1]
        return maxima, tangent, *pull_maxima(cotangent), means, *pull_means(cotangent)

    *exact, means, spread = fad.jit(both_sweeps, backend=backend)(x, cotangent)
    assert_all_equal(exact, (x.flat[winners], x.flat[winners] ** 2, summed_at(winners, cotangent, x)))
    shares = np.broadcast_to(cotangent[..., None] / places.shape[-1], places.shape)
    np.testing.assert_allclose(means, np.append(x, 0)[places].mean(-1), atol=1e-6)
    np.testing.assert_allclose(spread, summed_at(places, shares, x), atol=1e-6)


@pytest.mark.parametrize("name", POOLS)
def test_pooling(name, backend):
    check_pooling(name, np.float32, backend)


def test_float64_and_the_narrowest_vectors(tmp_path):
    script = f"""
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.nn import test_images as tests
        tests.check_convolution("strided bands", np.float64, "cpu")
        tests.check_convolution("tiles in bands", np.float64, "cpu")
        tests.check_pooling("overlapping", np.float64, "cpu")
        print(fad.backends.cpu.jit.target().vector_bytes)
    """
    assert run(tmp_path, script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "16"


@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (37, 1)])
def test_sums_of_convolutions_add_in_place(channels, stride, backend):
    x, w = whole_numbers(2, channels, 9, 20), whole_numbers(channels + 1, channels, 3, 3)
    y, cotangent, dx, dw = convolution_by_definition(x, w, stride, 1, 1, 1)

    def both_modes(x, w, cotangent):
        twice = lambda x, w: nn.conv2d(x, 2 * w, None, stride, 1) + nn.conv2d(3 * x, w, None, stride, 1)
        thrice = lambda x, w: nn.conv2d(x, w, None, stride, 1) + twice(x, w)
        return fad.jvp(thrice, (x, w), (x, w))[1], *fad.vjp(thrice, x, w)[1](cotangent)

    assert_all_equal(fad.jit(both_modes, backend=backend)(x, w, cotangent), (12 * y, 6 * dx, 6 * dw))


def test_an_infinite_pixel_reaches_only_the_weights_that_meet_it(backend):
    x = np.ones((1, 2, 6, 20))
    x[0, 0, 0, -1] = np.inf
    gradient = fad.grad(lambda w, x: nn.conv2d(x, w).sum(), backend=backend)(np.ones((1, 2, 3, 3)), x)
    expected = np.full((1, 2, 3, 3), 4.0 * 18)
    expected[0, 0, 0, -1] = np.inf
    np.testing.assert_array_equal(gradient, expected)


def test_tiles_of_many_channels_keep_infinities_and_zeros_where_the_definition_has_them():
    def both_sweeps(x, w, cotangent):
        y, pullback = fad.vjp(lambda x, w: nn.conv2d(x, w, padding=1), x, w)
        return y, *pullback(cotangent)

    compiled, plain = fad.jit(both_sweeps), fad.jit(both_sweeps, backend="numpy")
    for spoilt in range(3):
        operands = [whole_numbers(*shape) for shape in ((2, 33, 7, 5), (34, 33, 3, 3), (2, 34, 7, 5))]
        operands[spoilt].flat[[0, 700, -1]] = np.inf, np.nan, -np.inf
        assert_all_equal(compiled(*operands), plain(*operands))

    x, w = RANDOM.normal(size=(2, 2, 33, 7, 5)).astype(np.float32), RANDOM.normal(size=(34, 33, 3, 3))
    x[1] = x[0]
    x[1, :, :, 3, 2] = 1e30
    quiet, loud = (compiled(own, np.float32(w), operands[2])[0] for own in x)
    np.testing.assert_allclose(quiet, nn.conv2d(np.float64(x[0]), w, padding=1), atol=3e-5)
    loud[..., 2:5, 1:4] = quiet[..., 2:5, 1:4]
    np.testing.assert_array_equal(loud, quiet)


def test_any_operands_may_be_mapped():
    """That covers each operand of each of the three convolutions."""

    def both_sweeps(x, w, b, cotangent):
        y, pullback = fad.vjp(lambda x, w: nn.conv2d(x, w, b, 2, 1, groups=2), x, w)
        return y, *pullback(cotangent)

    lanes = [whole_numbers(2, *shape) for shape in ((3, 4, 4, 5), (6, 2, 2, 3), (6,), (3, 6, 3, 3))]
    single = fad.jit(both_sweeps, backend="numpy")
    for axes in itertools.islice(itertools.product((None, 0), repeat=4), 1, None):
        given = lambda pick, axes=axes: [
            x[0 if a is None else pick] for x, a in zip(lanes, axes, strict=True)
        ]
        mapped = fad.vmap(both_sweeps, axes, backend="numpy")(*given(slice(None)))
        for lane in range(2):
            assert_all_equal([result[lane] for result in mapped], single(*given(lane)))


def small_net(w, x):
    return np.sum(np.tanh(nn.avg_pool2d(nn.max_pool2d(nn.conv2d(x, w, stride=2, padding=1), 2, 1), 2, 1)))


def test_third_derivatives():
    fad.testing.check_grads(
        small_net, (RANDOM.normal(size=(2, 2, 3, 3)) / 4, RANDOM.normal(size=(1, 2, 7, 7))), order=3
    )


def test_inside_a_loop(backend):
    w, xs = RANDOM.normal(size=(2, 2, 3, 3)) / 4, RANDOM.normal(size=(3, 1, 2, 7, 7))
    looped = lambda w, xs: fad.scan(lambda total, x: (total + small_net(w, x), None), 0.0, xs)[0]
    expected = fad.grad(small_net, backend="numpy")(w, xs[:, 0])
    np.testing.assert_allclose(fad.grad(looped, backend=backend)(w, xs), expected, atol=1e-12)


def test_results_do_not_depend_on_the_thread_count():
    w, x = RANDOM.normal(size=(9, 4, 3, 3)) / 8, RANDOM.normal(size=(24, 4, 50, 50))
    gradient, threads, results = fad.grad(small_net, (0, 1)), numba.get_num_threads(), []
    try:
        for count in (1, threads):
            numba.set_num_threads(count)
            results.append(gradient(w, x))
    finally:
        numba.set_num_threads(threads)
    assert_all_equal(*results)


def test_the_weight_gradient_adds_into_a_donated_buffer_without_a_copy_or_unfolded_images():
    backward = fad.backward(lambda w, x, y: np.sum(nn.conv2d(x, w, padding=1) * y), donate=True)

    def scratch(images, channels, side):
        w, x = (
            np.ones((channels, channels, 3, 3), np.float32),
            np.ones((images, channels, side, side), np.float32),
        )
        return fad.explain(backward, fad.GradBuffer.like(w), w, x, x).scratch_bytes, w.nbytes, x.nbytes

    used, weights, _ = scratch(1, 512, 4)
    assert used < weights / 2
    used, _, images = scratch(256, 8, 32)
    assert used < 1.5 * images  # the result of the forward sweep is as large as the images
