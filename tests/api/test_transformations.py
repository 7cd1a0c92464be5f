"""jvp, vjp, vmap, Jacobians, custom rules, and how they nest."""

import pickle

import numpy as np
import pytest
from hypothesis import given

import fad
from fad.testing import arrays, buffers, check_grads, trees_like

X = np.array([0.5, -1.0, 2.0])


def field(x):
    return np.stack([x[0] * x[1], np.sin(x[2]) * x[0]])


JACOBIAN = np.array([[-1, 0.5, 0], [np.sin(2), 0, 0.5 * np.cos(2)]])
close = np.testing.assert_allclose


@pytest.mark.parametrize("transform", [fad.jacfwd, fad.jacrev, fad.jacobian])
def test_jacobians(transform, backend):
    close(transform(field, backend=backend)(X), JACOBIAN)
    trees, aux = transform(
        lambda p, s: ({"y": field(p["x"]) * s}, "note"), (0, 1), has_aux=True, backend=backend
    )({"x": X}, 2.0)
    close(trees["y"][0]["x"], 2 * JACOBIAN)
    close(trees["y"][1], field(X))
    assert aux == "note"


def test_jvp_and_vjp(backend):
    value, slope = fad.jvp(field, (X,), (np.arange(3.0),), backend=backend)
    close(value, field(X))
    close(slope, JACOBIAN @ np.arange(3.0))
    value, pullback = fad.vjp(field, X, backend=backend)
    for cotangent in np.eye(2):
        close(pullback(cotangent), [cotangent @ JACOBIAN])


def test_a_pullback_keeps_the_values_that_it_was_made_with(backend):
    x, scale = X.copy(), np.full(3, 3.0)
    _, pullback = fad.vjp(lambda x: scale * x * x, x, backend=backend)
    x[:] = scale[:] = 0
    close(pullback(np.ones(3))[0], 6 * X)


def test_a_pullback_can_leave_jit_and_be_batched():
    _, pullback = fad.jit(lambda x: fad.vjp(field, x))(X)
    close(fad.vmap(pullback)(np.eye(2))[0], JACOBIAN)


def test_hessians(backend):
    f = lambda x: np.sum(x**3) + x[0] * x[1]
    expected = np.diag(6 * X) + np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]])
    close(fad.hessian(f, backend=backend)(X), expected)
    close(fad.jacrev(fad.jacfwd(f), backend=backend)(X), expected)
    close(
        fad.hvp(lambda x, c: c * f(x), backend=backend)(X, np.arange(3.0), 2), 2 * expected @ np.arange(3.0)
    )


def test_a_hessian_where_the_cotangent_is_zero(backend):
    close(fad.hessian(lambda x: np.sum((np.exp(x) - 1) ** 2), backend=backend)(np.zeros(1)), [[2]])


def test_an_inner_derivative_does_not_see_the_outer_one(backend):
    f = lambda x: x[0] * fad.grad(lambda b: x[0] * b + b * b)(x[0])
    close(fad.grad(f, backend=backend)(np.array([2.0])), [12])


def test_high_orders(backend):
    g = np.sin
    for _ in range(5):
        g = fad.grad(g, backend=backend)
    assert g(0.3) == pytest.approx(np.cos(0.3))


def test_per_example_gradients(backend):
    random = np.random.default_rng(0)
    params = {"w": random.normal(size=(6, 7)), "b": random.normal(size=7)}
    xs, labels = random.normal(size=(9, 6)), random.integers(7, size=9)
    gradient = fad.grad(lambda p, x, label: np.tanh(x @ p["w"] + p["b"])[label])
    batched = fad.vmap(gradient, (None, 0, 0), backend=backend)(params, xs, labels)
    for k, (x, label) in enumerate(zip(xs, labels, strict=True)):
        slope = (1 - np.tanh(x @ params["w"] + params["b"]) ** 2) * (np.arange(7) == label)
        close(batched["w"][k], np.outer(x, slope), atol=1e-14)
        close(batched["b"][k], slope, atol=1e-14)


def test_vmap_axes(backend):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(2.0)
    f = lambda p, scale=1: {"sum": (p["a"] + p["b"]) * scale, "same": p["b"], "spread": 1.0}
    out = fad.vmap(f, ({"a": -1, "b": None},), {"sum": 1, "same": None, "spread": 0}, backend=backend)(
        {"a": a, "b": b}, scale=2
    )
    close(out["sum"], 2 * (a + b[:, None]))
    assert out["same"].tolist() == [0, 1] and out["spread"].tolist() == [1, 1, 1]
    close(fad.vmap(fad.vmap(np.multiply, (None, 0)), (0, None), backend=backend)(b, X), np.outer(b, X))


def test_stop_gradient(backend):
    close(fad.grad(lambda x: np.sum(x * fad.stop_gradient({"x": x})["x"]), backend=backend)(X), X)


def test_checkpoint_keeps_python_branches(backend):
    f = fad.checkpoint(lambda x: np.sin(np.exp(x)) if x > 0 else x * x)
    g = fad.grad(lambda x: f(x) * 2, backend=backend)
    close([g(1.0), g(-3.0)], [2 * np.cos(np.e) * np.e, -12])


# Both rules say that the slope of x**2 is 10 * x * k, which shows whether they are used.


@fad.custom_jvp(nondiff_argnums=(0,))
def by_jvp(k, x):
    return x**2


@by_jvp.defjvp
def _(k, primals, tangents):
    return by_jvp(k, *primals), 10 * k * primals[0] * tangents[0]


@fad.custom_vjp(nondiff_argnums=(0,))
def by_vjp(k, x):
    return x**2


by_vjp.defvjp(
    lambda k, x: (by_vjp(k, x), {"x": x}), lambda k, saved, cotangent: (10 * k * saved["x"] * cotangent,)
)


@pytest.mark.parametrize("square", [by_jvp, by_vjp], ids=["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        fad.vmap,
        fad.checkpoint,
        lambda f: lambda x: fad.scan(lambda c, t: (c, f(t)), 0, x)[1],
        lambda f: fad.vmap(lambda t: fad.cond(t < 9, f, np.sin, t)),
        lambda f: fad.vmap(
            lambda t: fad.while_loop(lambda c: c[0], lambda c: (False, f(c[1])), (t < 9, t))[1]
        ),
    ],
    ids=["alone", "vmap", "checkpoint", "scan", "cond", "while"],
)
def test_custom_rules_survive(square, around, backend):
    f = lambda x, k: around(lambda t: square(k, t))(x)
    close(square(1, X), X**2)
    close(fad.jit(f, backend=backend)(X, 2), X**2)
    for mode in (fad.jacfwd, fad.jacrev):
        close(mode(f, backend=backend)(X, 2), np.diag(20 * X))
    close(fad.hessian(lambda x: np.sum(f(x, 2)), backend=backend)(X), 20 * np.eye(3))


def scaled_by_jvp(t):
    """Multiplies by t, with a rule that says the slope is 10 * t * x."""
    f = fad.custom_jvp(lambda x: x * t)
    f.defjvp(lambda primals, tangents: (f(*primals), 10 * t * primals[0] * tangents[0]))
    return f


def scaled_by_vjp(t):
    def fwd(x):
        slope = 10 * t * x
        return x * t, lambda cotangent: slope * cotangent

    f = fad.custom_vjp(lambda x: x * t)
    f.defvjp(fwd, lambda pull, cotangent: (pull(cotangent),))
    return f


@pytest.mark.parametrize("scaled", [scaled_by_jvp, scaled_by_vjp])
@pytest.mark.parametrize(
    "over",
    [
        lambda f, ts: fad.scan(lambda total, t: (total + f(t), None), 0.0, ts)[0],
        lambda f, ts: np.sum(fad.vmap(f)(ts)),
        lambda f, ts: fad.cond(ts[0] > 0, lambda: f(np.sum(ts)), lambda: 0.0),
        lambda f, ts: np.sum(fad.vmap(lambda t: fad.fori_loop(0, 2, lambda i, c: c + f(t * i), 0.0))(ts)),
    ],
    ids=["scan", "vmap", "cond", "loop in vmap"],
)
def test_a_custom_rule_closes_over_the_values_of_a_step(scaled, over):
    f = lambda x, ts: over(lambda t: scaled(t)(x), ts)
    for mode in (fad.grad, fad.jacfwd):
        close(mode(f, backend="numpy")(3.0, X), 30 * X.sum())
    close(fad.hessian(f)(3.0, X), 10 * X.sum())


def test_a_custom_rule_sees_what_it_closes_over_as_it_was_at_the_call():
    def f(x, t):
        t = t.copy()
        for k in (2.0, 3.0):
            scale = fad.custom_jvp(lambda a: a * k * t[0])  # noqa: B023
            scale.defjvp(lambda primals, tangents: (primals[0] * k * t[0], tangents[0] * k * t[0]))  # noqa: B023
            x = scale(x)
            t[0] += 1
        return x

    assert fad.grad(f, backend="numpy")(1.0, X) == 2 * 0.5 * 3 * 1.5


def test_a_rule_that_is_replaced_takes_effect():
    f = fad.custom_jvp(lambda x: x)
    slope = fad.grad(lambda x: f(x), backend="numpy")
    for k in (2.0, 3.0):
        f.defjvps(lambda t, out, x, k=k: k * t)
        assert slope(1.0) == k


def test_the_arguments_of_a_custom_function():
    f = fad.custom_vjp(lambda x, k, *, unused=None: x * k, nondiff_argnums=-1)
    f.defvjp(lambda x, k: (x * k, None), lambda k, _, cotangent: (7 * k * cotangent,))
    assert fad.grad(f, backend="numpy")(1.0, k=2.0) == 14
    assert pickle.loads(pickle.dumps(fad.grad(by_jvp, 1, backend="numpy")))(1, 2.0) == 20


def test_defjvps():
    product = fad.custom_jvp(lambda a, b=2.0: a * b)
    product.defjvps(lambda t, out, a, b: 7 * t, None)
    assert fad.grad(product)(1.0) == 7


def wrong_shape(x):
    f = fad.custom_vjp(lambda p: p["w"])
    f.defvjp(lambda p: (p["w"], None), lambda _, c: ({"w": c[1:]},))
    return np.sum(f({"w": x}))


def closes_over(x):
    f = fad.custom_jvp(lambda a: a * x)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0]))
    return np.sum(f(x))


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: fad.grad(wrong_shape)(X), ValueError, r"\['w'\].*float64\[2\].*float64\[3\]"),
        (lambda: fad.grad(closes_over)(X), TypeError, "closes over"),
        (lambda: fad.vmap(lambda a, p: a)(X, {"k": X[1:]}), ValueError, r"argument 0.*argument 1\['k'\]"),
        (lambda: fad.vmap(np.sin, out_axes=None)(X), ValueError, "out_axes"),
        (lambda: fad.jvp(field, (X,), (X[1:],)), ValueError, "tangent 0"),
        (lambda: fad.vjp(field, X)[1](X), ValueError, "cotangent"),
    ],
)
def test_mistakes_name_the_leaf_and_the_line(attempt, error, words):
    with pytest.raises(error, match=rf"(?s){words}.*test_transformations.py:\d+") as caught:
        attempt()
    assert isinstance(caught.value, fad.FadError)


def test_check_grads_finds_a_wrong_rule():
    check_grads(
        lambda p, n, name: (np.sin(p["x"]) * n, name), ({"x": X.astype(np.float32)}, 3, "label"), order=3
    )
    for square in (by_jvp, by_vjp):
        with pytest.raises(AssertionError, match="finite differences"):
            check_grads(square, (1, X), order=1)


def test_check_grads_allows_for_rounding_and_needs_something_to_check():
    check_grads(lambda x: x**3 + 1e6, (1.0,))
    with pytest.raises(AssertionError):
        check_grads(lambda x: x * fad.stop_gradient(x) + 1e6, (1.0,))
    with pytest.raises(fad.ArgumentError, match="returns no float"):
        check_grads(np.argmax, (X,))


MODEL = {"w": np.zeros((2, 3), np.float32), "b": 0.0, "name": "net"}


@given(arrays((2, 2), np.int8, min_value=0), trees_like(MODEL), buffers(MODEL, reduction="mean"))
def test_strategies(array, params, buf):
    assert array.dtype == np.int8 and array.min() >= 0
    assert (params["w"].dtype, type(params["b"]), params["name"]) == (np.float32, float, "net")
    assert buf.count <= 3 and np.abs(buf.grads["w"]).max() <= 10.001
