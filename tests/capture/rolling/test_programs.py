"""The unchanged programs of the benchmark, at small sizes, under each transformation and on each back end."""

import numpy as np
import pytest

import fad
from bench.workloads.programs import PROGRAMS
from tests.support.cuda import case, needs_extra

SCALES = {"cutoff_pairs": 1e-3, "cholesky": 2e-4, "elimination": 1e-4, "network": 2e-3, "alignment": 4e-4}
SCALES |= {"relaxation": 0.3, "wave": 0.04, "implicit_heat": 0.02, "knock_out": 2e-3}


def small(name):
    f, x, *data = PROGRAMS[name](SCALES.get(name, 3e-3))
    return f, x, data, np.abs(x) * np.random.default_rng(1).normal(size=x.shape)


def difference(f, x, data, direction, step=1e-6):
    return (f(x + step * direction, *data) - f(x - step * direction, *data)) / (2 * step)


def some(*always):
    return pytest.mark.parametrize("name", [case(name, always=name in always) for name in PROGRAMS])


@some(*PROGRAMS)
def test_value_and_gradient_from_one_trace(name):
    f, x, data, direction = small(name)
    g = fad.value_and_grad(f)
    for point in (x, x + 0.003 * direction):
        value, gradient = g(point, *data)
        np.testing.assert_allclose(value, f(point, *data), 1e-10)
        np.testing.assert_allclose(np.sum(gradient * direction), difference(f, point, data, direction), 1e-5)
    assert g.cache_info().traces == 1


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_tape_does_not_grow_with_the_steps(name):
    f, *args = PROGRAMS[name]()
    explained = fad.explain(fad.jit(f, backend="numpy"), *args)
    assert len(explained.tape.splitlines()) < 300
    assert all(
        "is rolled" in note or "it is short" in note for note in explained.notes if "The loop at" in note
    )


@some("catchment", "orbit", "circuit")
def test_jvp_vmap_hessian_and_backward(name):
    f, x, data, direction = small(name)
    alone, slope = lambda x: f(x, *data), difference(f, x, data, direction)
    np.testing.assert_allclose(fad.jvp(alone, (x,), (direction,))[1], slope, 1e-5)
    points = np.stack([x, x + 0.003 * direction])
    np.testing.assert_allclose(fad.vmap(alone)(points), [alone(point) for point in points], 1e-10)
    buffer = fad.backward(f)(fad.GradBuffer.like(x), x, *data)[1]
    np.testing.assert_allclose(np.sum(buffer.grads * direction), slope, 1e-5)
    expected = difference(fad.grad(f), x, data, direction)
    if x.size <= 40:
        found = np.tensordot(fad.hessian(f)(x, *data), direction, x.ndim)
    else:
        found = fad.jvp(fad.grad(alone), (x,), (direction,))[1]
    np.testing.assert_allclose(found, expected, 1e-4, 1e-6 * np.abs(expected).max())


@needs_extra
@some("catchment")
def test_on_the_gpu(name, plain_device):
    f, x, data, direction = small(name)
    value, gradient = fad.value_and_grad(f, backend="cuda")(x, *data)
    np.testing.assert_allclose(float(value), f(x, *data), 1e-9)
    np.testing.assert_allclose(
        np.sum(np.asarray(gradient) * direction), difference(f, x, data, direction), 1e-5
    )
