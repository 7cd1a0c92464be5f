"""What the scheduler makes of typical programs, and that large ones, which it tiles and threads, stay right."""

import numpy as np
import pytest

import fad
from bench.harness.tools import fad_library, fad_program
from bench.harness.worker import WORKLOADS
from fad.tape.checker import check
from tests.fuzz.thresholds import low_thresholds
from tests.support.against_numpy import check_against_numpy, numbers

LOSSES = {name: workload.loss(fad_library()) for name, workload in WORKLOADS.items()}


def report(name, scale=1.0):
    params, *data = WORKLOADS[name].make_inputs(scale)
    function, arguments = fad_program(WORKLOADS[name], params)
    return fad.explain(function, *arguments, *data)


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in ("lenet_4", "rosenbrock_100")])
def test_workloads_match_the_interpreter(name):
    inputs = WORKLOADS[name].make_inputs(0.37)
    compiled = fad.value_and_grad(LOSSES[name])
    check(compiled.trace(inputs, {}).job.tape)
    actual, expected = compiled(*inputs), fad.value_and_grad(LOSSES[name], backend="numpy")(*inputs)
    np.testing.assert_allclose(actual[0], LOSSES[name](*inputs), rtol=1e-5)
    for a, b in zip(*map(fad.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=(1e-4 if a.dtype == np.float32 else 1e-10) * np.abs(b).max())


def test_both_sweeps_of_a_stencil_are_one_pass():
    found = report("rosenbrock_1m")
    (main,) = [kernel for kernel in found.kernels if kernel.threaded]
    assert main.vectorised and "result0" not in main.text and found.scratch_bytes < 10_000
    assert "standard.py" in str(found) and "tape(" in str(found)


def test_scalar_code_is_reported_too():
    assert [kernel.text.split()[0] for kernel in report("ode").kernels] == ["steps", "lanes", "steps"]
    assert len(fad.explain(fad.grad(np.sin), 1.0).kernels) == 1


def test_pairs_store_nothing_square():
    small, large = report("pairs").scratch_bytes, report("pairs", 10).scratch_bytes
    assert small < 1_000_000 and large < 11 * small


def test_a_regression_reads_its_data_once():
    assert sum("input1[" in kernel.text for kernel in report("logistic").kernels) == 1


def test_a_step_adds_products_into_the_donated_buffer():
    weights = 4 * (784 * 512 + 512 * 512)
    assert report("mlp_wide", 1 / 16).scratch_bytes < weights / 8


def test_short_rows_are_vectorised_along_the_long_axis():
    (main,) = [kernel for kernel in report("mixture").kernels if kernel.threaded]
    assert "lanes" in main.text and not any(
        f"< {n}:" in line for n in (5, 7) for line in main.text.splitlines()[8:] if "lanes" in line
    )


def test_a_long_float32_sum_is_accurate():
    x = np.full(3_000_000, 0.1, np.float32)
    assert fad.jit(np.sum)(x) == pytest.approx(3_000_000 * float(x[0]), rel=1e-6)


@pytest.mark.parametrize("shape", [(300, 70, 410), (21, 30_011, 7), (1100, 1030, 1030)])
def test_large_products(shape):
    m, k, n = shape
    random = np.random.default_rng(0)
    a, b, c = (random.normal(size=size) for size in [(k, m), (k, n), (m, n)])
    np.testing.assert_allclose(fad.jit(lambda a, b: a.T @ b)(a, b), a.T @ b, atol=1e-10)
    backward = fad.backward(lambda w, x, y: np.sum(x @ w * y))
    _, buf = backward(fad.GradBuffer.like(c).accumulate(c), c, a, b)
    np.testing.assert_allclose(buf.grads, c + a.T @ b, atol=1e-10)


def test_a_long_python_loop():
    def f(x):
        y = x[0]
        for _ in range(300):
            y = y + 0.01 * np.sin(y * x[1])
        return y

    x, step = np.array([0.3, 0.7]), np.array([0, 1e-6])
    assert fad.grad(f)(x)[1] == pytest.approx((f(x + step) - f(x - step)) / 2e-6, rel=1e-7)


def test_a_part_of_a_computed_index_is_negative(backend):
    def function(x, column):
        z = np.zeros(4)
        z[1:] = x.T.ravel()[:3]
        return z.reshape(2, 2)[:, column]

    check_against_numpy(function, backend, numbers(2, 2), np.int64(0))


def test_threaded_rows_too_long_for_the_stack_with_scalar_work_between(backend):
    def function(x):
        row = np.log1p(np.abs(x))
        scale = row[:, 0] + row[:, 1]
        for k in range(20):
            scale = np.sin(scale) + row[:, k]
        return (row * scale[:, None]).sum(axis=1), scale

    check_against_numpy(function, backend, numbers(64, 2100))


def test_a_sum_is_read_in_a_threaded_chunk_of_one_iteration():
    def f(x, y):
        slope = fad.grad(lambda x: np.sum(np.sin(x[0]) * y) + x[1, 2, 0])(x)
        return np.sin(slope) * np.cos(slope) + np.tanh(slope)

    x, y, slope = numbers(3, 12, 3), numbers(12, 3), np.zeros((3, 12, 3))
    slope[0], slope[1, 2, 0] = np.cos(x[0]) * y, 1
    with low_thresholds(), fad.options(disk_cache=False):
        np.testing.assert_allclose(fad.jit(f)(x, y), np.sin(slope) * np.cos(slope) + np.tanh(slope))


def test_a_product_that_is_cut_both_ways():
    (m, k, n), rng = (1030, 40, 512), np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, sides).astype(np.float32) for sides in ((k, m), (k, n), (m, n)))
    f = fad.jit(lambda a, b, c: c + a.T @ b)
    assert "//" in str(fad.explain(f, a, b, c).kernels[0])
    np.testing.assert_array_equal(f(a, b, c), c + a.T @ b)


def test_a_jacobian_s_blocks_are_written_straight_to_their_places():
    def f(a, b, points):
        return (points * a + np.sin(points) * b).ravel()

    points, ones = np.random.default_rng(0).random((5000, 5)), np.ones(5)
    g = fad.jit(lambda *args: np.hstack(fad.jacfwd(f, (0, 1))(*args)))
    expected = np.concatenate([x[:, :, None] * np.eye(5) for x in (points, np.sin(points))], axis=2)
    np.testing.assert_allclose(g(ones, ones, points), expected.reshape(-1, 10))
    assert fad.explain(g, ones, ones, points).scratch_bytes <= 2 * points.nbytes
