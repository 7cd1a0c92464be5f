"""Complex numbers through the transformations, loops, views and Python's own arithmetic."""

import cmath

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from hypothesis import given

import fad
from fad.testing import arrays, check_grads
from tests.support.complex import (
    assert_close,
    assert_gradient,
    assert_higher_orders,
    assert_same_values,
    draw,
)

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning", "error::fad.GradientWarning")
RANDOM = np.random.default_rng(0)
Z, W, M = draw(RANDOM, 6), draw(RANDOM, 6), draw(RANDOM, 6, 6)


@pytest.mark.parametrize("z", [1 + 2j, np.complex64(1 + 2j), np.array([1 + 2j])], ids=repr)
def test_the_gradient_of_a_squared_modulus(z, backend):
    gradient = fad.grad(lambda z: np.sum(abs(z) ** 2), backend=backend)(z)
    assert gradient == 2 + 4j and gradient.dtype == np.asarray(z).dtype


def test_an_impedance_between_real_numbers(backend):
    def f(p):
        z = p[0] + 1 / (1j * np.linspace(1, 9, 20) * p[1])
        return np.log(z).real * np.angle(z) + np.sqrt(z).imag

    assert_gradient(f, [np.array([-1.0, 0.3])], backend)


def test_quantum_control():
    drift, target = M[:3, :3] + M[:3, :3].conj().T, np.linalg.qr(M[3:, 3:])[0]

    def fidelity(pulses):
        u = np.eye(3, dtype=complex)
        for pulse in pulses:
            u = scipy.linalg.expm(-1j * 0.3 * (drift + pulse * np.diag([1, 0, -1]))) @ u
        return abs(np.trace(target.conj().T @ u)) ** 2

    assert_gradient(fidelity, [Z.real[:3]])


def test_a_pullback_is_the_conjugate_transpose_of_jvp():
    f = lambda z: np.sin(M @ z) * z.conj()
    pushed, (pulled,) = fad.jvp(f, (Z,), (W,), backend="numpy")[1], fad.vjp(f, Z, backend="numpy")[1](M[0])
    assert np.vdot(M[0], pushed).real == pytest.approx(np.vdot(pulled, W).real)
    assert_close(fad.vjp(lambda z: M @ z, Z, backend="numpy")[1](W)[0], M.conj().T @ W, 1e-14)


@pytest.mark.parametrize("transform", [fad.jacfwd, fad.jacrev, fad.jacobian])
def test_jacobians(transform):
    of = lambda f, **options: transform(f, backend="numpy", **options)
    assert_close(of(lambda z: M @ z**2, holomorphic=True)(Z), 2 * M * Z, 1e-14)
    assert_close(of(lambda x: M @ x)(Z.real), M, 1e-14)
    assert_close(of(lambda z: abs(z) ** 2)(Z), np.diag(2 * Z), 1e-14)
    with pytest.raises(fad.DTypeError, match="holomorphic=True"):
        of(lambda z: M @ z)(Z)


def test_a_holomorphic_hessian():
    assert_close(fad.hessian(lambda z: z @ M @ z, holomorphic=True, backend="numpy")(Z), M + M.T, 1e-14)
    with pytest.raises(fad.DTypeError, match="not a holomorphic"):
        fad.hessian(lambda z: np.sum(abs(z) ** 2), holomorphic=True, backend="numpy")(Z)


def loops(z):
    h, ys = fad.scan(lambda h, x: (np.tanh(M @ h / 9) + x, h[0]), z, z)
    small = fad.while_loop(lambda c: abs(c) > 0.1, lambda c: c * (0.5 + 0.1j), z[0])
    total = fad.fori_loop(
        0, 6, lambda i, t: fad.cond(z[i].real > 0, lambda: t * z[i], lambda: t + ys[i]), 1.0
    )
    return h, np.cumprod(ys), small, fad.checkpoint(np.exp)(total)


def test_loops_and_branches(backend):
    assert_gradient(loops, [Z], backend)


def test_loops_to_second_order_and_in_batches():
    assert_higher_orders(loops, [Z])


def test_a_nest_of_unknown_length_that_updates_in_place(backend):
    def f(z, n):
        def row(i, y):
            def element(j, y):
                y[j] = y[j] * z[i] / 2 + y[j - 1].conjugate()
                return y

            return fad.fori_loop(0, i, element, y)

        return abs(fad.fori_loop(0, n, row, z)).sum()

    slope = np.vdot(fad.grad(f, backend=backend)(Z, 5), W).real
    assert slope == pytest.approx((f(Z + 1e-6 * W, 5) - f(Z - 1e-6 * W, 5)) / 2e-6, rel=1e-7)


def test_a_python_loop_whose_float_becomes_complex():
    def f(z, data):
        total = 0
        for x in data:
            total = total * 0.9 + cmath.exp(1j * x) * z[0]
        return total

    assert_gradient(lambda z: f(z, np.linspace(0, 1, 300)), [Z])


def test_parts_and_float_views_are_views(backend):
    def f(z):
        y = z.copy()
        real, floats = y.real, y.view(float)
        y.real = y.imag * z.real
        y[1:].imag[::2] += 1
        floats[3] *= real[0]
        np.imag(y)[0] = 2
        return y, real, floats[2:6].view(complex), (z.imag * 1).view(complex)

    assert_same_values(f, [Z], backend)
    assert_gradient(f, [Z], backend)


def test_arguments_are_updated_and_donated(backend):
    def f(z, w):
        z *= 1j
        z.real[0] = 5
        return w[::-1] * z

    ours, theirs = Z.copy(), Z.copy()
    assert_close(fad.jit(f, donate_argnums=1, backend=backend)(ours, W.copy()), f(theirs, W), 1e-15)
    assert_close(ours, theirs, 0)


def test_python_numbers_stay_weak_and_do_not_recompile():
    single, scale = Z.astype(np.complex64), [2j]
    f = lambda c, x: (
        single * c * scale[0],
        x * 1j * single.real,
        complex(x, 2) / c,
        (1j * np.float64(x)) * single,
    )
    compiled = fad.jit(f, backend="numpy")
    for scale[0] in (2j, 1 - 1j):
        for ours, theirs in zip(compiled(scale[0] + 1, 0.5), f(scale[0] + 1, 0.5), strict=True):
            assert np.asarray(ours).dtype == np.asarray(theirs).dtype
            assert_close(ours, theirs, 1e-6)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda c: 1 / (c - c), ZeroDivisionError),
        (lambda c: (c - c) ** c, ZeroDivisionError),
        (lambda c: c < 1, TypeError),
        (lambda c: c // 2, TypeError),
        (lambda c: float(c), TypeError),
        (lambda c: int(c), TypeError),
        (lambda c: [1, 2][c], TypeError),
    ],
)
def test_python_numbers_raise_as_in_python(f, error):
    for function in (f, fad.jit(f, backend="numpy")):
        with pytest.raises(error):
            function(1 + 1j)


def assigned(z):
    x = np.zeros(6)
    x[:] = z
    return x.sum()


@pytest.mark.parametrize(
    "f",
    [
        assigned,
        lambda z: np.sum(z),
        lambda z: abs(np.floor(z)).sum(),
        lambda z: abs(scipy.special.elliprc(z, 1)).sum(),
        lambda z: abs(fad.nn.relu(z)).sum(),
        lambda z: abs(fad.nn.softmax(z)).sum(),
    ],
)
def test_what_is_for_real_numbers_refuses_and_names_the_line(f):
    with pytest.raises(fad.FadError) as caught:
        fad.grad(f, backend="numpy")(Z)
    assert caught.value.source is not None


def test_astype_drops_the_imaginary_part_with_numpys_warning():
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_close(fad.grad(lambda z: z.astype(float).sum(), backend="numpy")(Z), np.ones(6), 0)


@fad.custom_vjp
def cube(z):
    return z**3


cube.defvjp(lambda z: (z**3, z), lambda z, g: (g * np.conj(3 * z**2),))


@fad.custom_jvp
def twisted(z):
    return z * z.conj() * z


twisted.defjvp(lambda zs, ts: (twisted(*zs), 2 * abs(zs[0]) ** 2 * ts[0] + zs[0] ** 2 * ts[0].conj()))


@pytest.mark.parametrize("f", [cube, twisted])
def test_custom_rules_follow_the_same_convention(f):
    check_grads(f, (Z,), order=1)
    assert_gradient(f, [Z])


def test_check_grads_finds_a_missing_conjugate():
    wrong = fad.custom_vjp(lambda z: z**3)
    wrong.defvjp(lambda z: (z**3, z), lambda z, g: (g * 3 * z**2,))
    with pytest.raises(AssertionError, match="disagrees"):
        check_grads(wrong, (Z,), order=1)


DOUBLED = fad.grad(lambda z: np.sum(abs(z) ** 2), backend="numpy")


@given(arrays((3,), np.complex64, min_value=-2, max_value=3))
def test_the_strategy_bounds_both_parts(z):
    assert z.dtype == np.complex64 and -2 <= min(z.view(np.float32)) <= max(z.view(np.float32)) <= 3
    assert_close(DOUBLED(z), 2 * z, 1e-6)


def test_as_numba():
    compiled = fad.value_and_grad(lambda c, z: np.sum(abs(c * z) ** 2), (0, 1)).as_numba(1j, Z)
    _, by_c, by_z = numba.njit(lambda c, z: compiled(c, z))(2 - 1j, Z)
    assert_close([by_c, by_z], [2 * (2 - 1j) * np.vdot(Z, Z), 10 * Z], 1e-13)


def test_one_program_serves_many_lengths(backend):
    def f(z):
        picked = z[z.real > 0]
        return np.exp(picked).prod().real + np.vdot(picked, 1 / picked).imag + abs(z[1:] - z[:-1]).mean()

    compiled = fad.value_and_grad(f, backend=backend)
    for n in (21, 23, 22, 25, 24, 26):
        z, direction = draw(np.random.default_rng(n), 2, n) / 3
        value, gradient = compiled(z)
        slope = (f(z + 1e-6 * direction) - f(z - 1e-6 * direction)) / 2e-6
        assert_close([value, np.vdot(gradient, direction).real], [f(z), slope], 1e-6)
    assert compiled.cache_info().traces < 6
