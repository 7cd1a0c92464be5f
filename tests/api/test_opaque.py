"""fad.opaque, and custom rules around code that cannot be traced."""

import ctypes
import dataclasses
import zlib

import numpy as np
import pytest
import scipy.special

import fad

X = np.array([0.3, 0.7, 1.1])


def foreign_sin(x):
    """It reads the array's memory, which no tracer has."""
    x = np.ascontiguousarray(x, float)
    seen = (ctypes.c_double * x.size).from_address(x.ctypes.data)
    return np.sin(np.array(seen[:])).reshape(x.shape)


def foreign_cos(x):
    return foreign_sin(x + np.pi / 2)


def test_it_is_called_once_for_each_evaluation(backend):
    seen = []

    @fad.opaque
    def double(x, scale, mode="same"):
        seen.append((type(x), type(scale), mode))
        return {"y": x * scale, "count": int((x > 0.5).sum()), "mode": mode}

    g = fad.jit(lambda x, s: double(x, s, mode="m")["y"] + double(x, s, mode="m")["count"], backend=backend)
    g(X, 2.0)
    seen.clear()
    np.testing.assert_allclose(g(2 * X, 3.0), 6 * X + 3)
    assert seen == [(np.ndarray, float, "m")] and g.cache_info().traces == 1


def test_inside_loops_and_batches(backend):
    factor = fad.opaque(lambda a: np.linalg.cholesky(a))
    stack = np.array([np.eye(2) * k + 0.1 for k in (1.0, 2.0, 3.0)])
    np.testing.assert_allclose(fad.vmap(factor, backend=backend)(stack), np.linalg.cholesky(stack))

    def iterate(x):
        return fad.fori_loop(0, 20, lambda i, x: fad.opaque(foreign_sin)(x) + i, x)

    np.testing.assert_allclose(fad.jit(iterate, backend=backend)(X), iterate(X))


def test_a_lane_that_takes_the_other_branch_does_not_call_it(backend):
    @fad.opaque
    def root(x):
        assert x > 0
        return np.sqrt(x)

    g = fad.vmap(lambda x: fad.cond(x > 0, root, lambda x: -x, x), backend=backend)
    np.testing.assert_allclose(g(np.array([4.0, -1.0, 9.0])), [2, 1, 3])


def test_it_may_close_over_traced_values(backend):
    @dataclasses.dataclass
    class Box:
        shift: object

    def f(x, p):
        box = Box(2 * p)
        return fad.opaque(lambda y: foreign_sin(y * p) + box.shift)(x)

    g = fad.jit(f, backend=backend)
    for p in (1.0, 2.5):
        np.testing.assert_allclose(g(X, p), f(X, p))


def test_exceptions_arrive_as_they_are(backend):
    @fad.opaque
    def checked(x):
        if x[0] < 0:
            raise KeyError("negative")
        return x

    def careful(x):
        try:
            return checked(x)
        except KeyError:
            return -x

    g, h = fad.jit(checked, backend=backend), fad.jit(careful, backend=backend)
    g(X), h(X)
    with pytest.raises(KeyError, match="negative"):
        g(-X)
    np.testing.assert_array_equal(g(X), X)
    with pytest.warns(fad.PerformanceWarning):
        np.testing.assert_array_equal(h(-X), X)


def test_results_are_checked(backend):
    g = fad.jit(fad.opaque(lambda x: x[x > 0.5]), backend=backend)
    g(X)
    with pytest.raises(fad.ShapeError, match=r"float64\[3\], where it returned float64\[2\]"):
        g(X + 1)
    with pytest.raises(fad.UnsupportedError, match="changes an array"):
        fad.jit(fad.opaque(lambda x: x.__iadd__(1)))(X.copy())
    with pytest.raises(fad.UnsupportedError, match="cannot hold"):
        fad.jit(fad.opaque(lambda x: zlib.compressobj()))(X)


def test_a_cached_program_calls_the_function_at_hand():
    def make(k):
        return fad.jit(fad.opaque(lambda x: x * k))

    first, second = make(2), make(5)
    np.testing.assert_allclose([first(X), second(X)], [2 * X, 5 * X])
    assert second.cache_info().disk_hits == 1


def test_only_a_derivative_that_is_needed_is_refused():
    sin = fad.opaque(foreign_sin)
    for transform in (fad.grad, fad.jacfwd):
        with pytest.raises(fad.UnsupportedError, match=r"(?s)foreign_sin is opaque.*custom_vjp"):
            transform(lambda x: sin(x).sum())(X)
        found, aux = transform(lambda x: (x @ sin(fad.stop_gradient(x)), sin(x)), has_aux=True)(X)
        np.testing.assert_allclose([found, aux], [np.sin(X)] * 2)


def test_a_refusal_names_the_way_out():
    with pytest.raises(fad.UnsupportedError, match=r"(?s)fad\.opaque.*fad\.custom_vjp"):
        fad.grad(lambda x: foreign_sin(x).sum())(X)


def with_rule(kind, calls):
    def sin(x):
        calls.append(1)
        return foreign_sin(x)

    if kind == "jvp":
        f = fad.custom_jvp(sin)
        f.defjvp(lambda primals, tangents: (f(*primals), foreign_cos(*primals) * tangents[0]))
    elif kind == "jvps":
        f = fad.custom_jvp(sin)
        f.defjvps(lambda t, y, x: foreign_cos(x) * t)
    elif kind == "vjp":
        f = fad.custom_vjp(sin)
        f.defvjp(lambda x: (sin(x), x), lambda x, g: (foreign_cos(x) * g,))
    else:
        f = fad.custom_vjp(sin)
        f.defvjp(lambda x: (sin(x), lambda g: foreign_cos(x) * g), lambda back, g: (back(g),))
    return f


@pytest.mark.parametrize("kind", ["jvp", "jvps", "vjp", "closure"])
def test_rules_around_untraceable_code(kind, backend):
    calls = []
    f = with_rule(kind, calls)
    g = fad.value_and_grad(lambda x: f(x).sum(), backend=backend)
    g(X)
    calls.clear()
    value, found = g(2 * X)
    np.testing.assert_allclose([value, *found], [np.sin(2 * X).sum(), *np.cos(2 * X)])
    assert len(calls) == {"jvp": 1 + X.size, "closure": 2}.get(kind, 1) and g.cache_info().traces == 1
    np.testing.assert_allclose(fad.jacfwd(f, backend=backend)(X), np.diag(np.cos(X)), atol=1e-15)

    looped = fad.grad(lambda x: fad.fori_loop(0, 5, lambda i, x: f(x), x).sum())
    y, slope = np.array([X, 2 * X]), 1.0
    found = fad.vmap(looped, backend=backend)(y)
    for _ in range(5):
        y, slope = np.sin(y), slope * np.cos(y)
    np.testing.assert_allclose(found, slope)


def test_rules_of_rules_give_second_derivatives():
    sin, cos = fad.custom_jvp(foreign_sin), fad.custom_jvp(foreign_cos)
    sin.defjvps(lambda t, y, x: cos(x) * t)
    cos.defjvps(lambda t, y, x: -sin(x) * t)
    np.testing.assert_allclose(fad.hessian(lambda x: sin(x).sum())(X), np.diag(-np.sin(X)), atol=1e-15)
    f = with_rule("vjp", [])
    with pytest.raises(fad.UnsupportedError, match="no derivative beyond"):
        fad.hessian(lambda x: f(x).sum())(X)


def test_scipy_gives_the_value_of_what_has_no_traced_form(backend):
    def f(x):
        return x @ x, scipy.special.struve(0.5, x)

    found, aux = fad.grad(f, has_aux=True, backend=backend)(X)
    np.testing.assert_allclose([found, aux], [2 * X, scipy.special.struve(0.5, X)])
    lanes = fad.vmap(lambda x: scipy.special.struve(0.5, x), backend=backend)
    np.testing.assert_allclose(lanes(X), aux)
    with pytest.raises(fad.UnsupportedError, match=r"cannot trace scipy\.special\.struve"):
        fad.grad(lambda x: scipy.special.struve(0.5, x).sum())(X)


def test_complex_numbers_and_empty_arrays_pass(backend):
    f = fad.opaque(lambda z, none: (np.exp(z), z[0], none))
    z = X * (1 + 2j)
    found = fad.jit(lambda z: f(2 * z, np.zeros((0, 2))), backend=backend)(z)
    np.testing.assert_allclose([*found[0], found[1]], [*np.exp(2 * z), 2 * z[0]])
    assert found[2].shape == (0, 2)
