"""Checks a function of real or complex arrays against its plain run and that run's central differences."""

import numpy as np

import fad
from fad.tape.checker import check


def draw(random, *shape, kind=complex):
    x = random.normal(size=shape)
    return x + 1j * random.normal(size=shape) if kind is complex else x


def like(random, arrays):
    return [
        np.asarray(draw(random, *np.shape(x), kind=complex if np.iscomplexobj(x) else float)) for x in arrays
    ]


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(fad.tree.leaves(actual), fad.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        scale = max(1, np.max(np.abs(theirs), initial=0))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=False)


def difference(function, arguments, directions, step=1e-6):
    ahead, behind = (
        fad.tree.leaves(function(*(x + s * d for x, d in zip(arguments, directions, strict=True))))
        for s in (step, -step)
    )
    return [(a * 1.0 - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def projected(function, arguments):
    """A real loss: the results' inner products with fixed random arrays."""
    weights = like(np.random.default_rng(2), fad.tree.leaves(function(*arguments)))

    def loss(*args):
        pairs = zip(weights, fad.tree.leaves(function(*args)), strict=True)
        return sum(np.sum(w.conj() * y).real for w, y in pairs)

    return loss


def assert_same_values(function, arguments, backend="numpy", tolerance=1e-11):
    actual, expected = fad.jit(function, backend=backend)(*arguments), function(*arguments)
    dtypes = lambda result: [np.asarray(x).dtype for x in fad.tree.leaves(result)]
    assert dtypes(actual) == dtypes(expected)
    assert_close(actual, expected, tolerance)


def assert_gradient(function, arguments, backend="numpy", tolerance=1e-6):
    loss, directions = projected(function, arguments), like(np.random.default_rng(1), arguments)
    value, gradients = fad.value_and_grad(loss, tuple(range(len(arguments))), backend=backend)(*arguments)
    assert_close(value, loss(*arguments), 1e-10)
    assert [g.dtype for g in gradients] == [x.dtype for x in arguments]
    slope = sum(np.vdot(g, d).real for g, d in zip(gradients, directions, strict=True))
    assert_close(slope, difference(loss, arguments, directions), tolerance)


def assert_higher_orders(function, arguments, backend="numpy", tolerance=1e-6, batches=True):
    """Forward mode, forward over reverse and vmap, in one program."""
    loss, directions = projected(function, arguments), like(np.random.default_rng(1), arguments)
    gradient = fad.grad(loss, tuple(range(len(arguments))), backend="numpy")
    lanes = [np.stack([x, x + 1e-3 * d]) for x, d in zip(arguments, directions, strict=True)]

    def everything(arguments, directions, lanes):
        slopes = [fad.jvp(f, arguments, directions)[1] for f in (function, gradient)]
        return *slopes, fad.vmap(function)(*lanes) if batches else None

    compiled = fad.jit(everything, backend=backend)
    slope, curvature, batched = compiled(arguments, directions, lanes)
    check(compiled._variants[0].job.tape)
    assert_close(slope, difference(function, arguments, directions), tolerance)
    assert_close(curvature, difference(gradient, arguments, directions), tolerance)
    if batches:
        each = (fad.tree.leaves(function(*lane)) for lane in zip(*lanes, strict=True))
        assert_close(batched, [np.stack(pair) for pair in zip(*each, strict=True)], 1e-10)
