"""Equal kernels are compiled once, and kernels that differ are never taken for equal."""

import numpy as np
import pytest

import fad
import fad.optim
from bench.studies.first_call import language_model
from fad.backends.cpu import codegen
from fad.loops.statements import walk
from fad.schedule.cpu import sharing
from fad.schedule.cpu.pipeline import cpu_program
from tests.support.guard_bytes import guarded

RANDOM = np.random.default_rng(0)


def kernel_count(function, *args):
    module = codegen.generate(cpu_program(function.trace(args, {}).job))
    return sum(f.name.startswith("kernel") for f in module.functions)


def shared_calls(function, *args):
    routines = (getattr(s, "routine", None) for s in walk(cpu_program(function.trace(args, {}).job).body))
    return [routine for routine in routines if isinstance(routine, sharing.Shared)]


def test_more_layers_bring_hardly_any_kernels():
    def count(layers):
        loss, params, tokens = language_model(layers, 16, 2, 30, 2, 9)
        return kernel_count(fad.grad(lambda params, tokens: loss(params, tokens, np)), params, tokens)

    assert count(9) <= count(3) + 2


def test_leaves_of_any_length_share_one_update():
    opt = fad.optim.adam(0.1)
    params = [RANDOM.normal(size=(20 + k, 3 + k % 7) if k % 2 else 17 + 5 * k) for k in range(40)]
    grads = [RANDOM.normal(size=leaf.shape) for leaf in params]
    update = fad.jit(lambda *arguments: opt.update(*arguments))
    assert kernel_count(update, params, opt.init(params), grads) <= 4
    with guarded():
        stepped, _ = update(params, opt.init(params), grads)
    for new, old, gradient in zip(stepped, params, grads, strict=True):
        np.testing.assert_allclose(new, old - 0.1 * gradient / (abs(gradient) + 1e-8), rtol=1e-12)


def _in_a_loop(x, k):
    rates = np.cos(x[:5, 0])
    return fad.fori_loop(0, 5, lambda t, y: np.sin(y) * rates[t] - np.sin(y).mean(0), x)


def _updated(x, k):
    y = np.exp(x)
    y[k % 2 :: 2] *= y.sum()
    return y


# Each is applied to several arrays, with `k` running through 0, 0, 1, 1, 2, 2.
KERNELS = {
    "constants": lambda x, k: x * (k + 2),
    "zeros of either sign": lambda x, k: np.copysign(x, [0.0, -0.0, 0.0][k]),
    "operations": lambda x, k: (np.sin, np.cos, np.tanh)[k](x),
    "which operand repeats": lambda x, k: (x - x[::-1], x[::-1] - x, x - x)[k] * x,
    "offsets": lambda x, k: x[k : k + 9] + x[1:10],
    "scalars": lambda x, k: x * x.ravel()[k] - np.cumsum(x[0])[k + 1],
    "sums": lambda x, k: (np.sum, np.max, np.min)[k](x * x),
    "positions": lambda x, k: x * np.arange(x.size).reshape(x.shape),
    "transposes": lambda x, k: x.T * 2 if k else x * 2,
    "broadcasts": lambda x, k: x - x.mean(k % 2, keepdims=True),
    "edges": lambda x, k: np.roll(x, k, 0) + np.pad(x, 1)[2:, :-2],
    "gathers": lambda x, k: x[np.argsort(x[:, k])] * 2,
    "products": lambda x, k: x.T @ x if k else x.T @ np.abs(x),
    "pairs": lambda x, k: np.exp(-((x[:60, None, :3] - x[None, :60, :3]) ** 2).sum(-1)).sum(1),
    "dtypes": lambda x, k: (x * 5).astype((np.int32, np.float32, bool)[k]),
    "updates in place": _updated,
    "steps": _in_a_loop,
}
SHAPES = {
    "equal": [(40, 33)] * 6,
    "unequal": [(40, 33), (33, 40), (12, 5), (64, 64), (11, 8), (301, 7)],
    "threaded": [(700, 300)] * 6,
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    "shapes", ["equal", "unequal", pytest.param("threaded", marks=pytest.mark.exhaustive)]
)
def test_shared_kernels_give_what_numpy_gives(monkeypatch, name, shapes):
    monkeypatch.setattr(sharing, "LEAST_KERNELS", 0)
    arrays = [RANDOM.normal(size=shape) for shape in SHAPES[shapes]]
    function = lambda arrays: [KERNELS[name](x, i // 2) for i, x in enumerate(arrays)]
    with guarded():
        results = fad.jit(function)(arrays)
    for result, expected in zip(results, function(arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-11, strict=True)
    assert shapes == "unequal" or shared_calls(fad.jit(function), arrays)


def test_a_threaded_sum_is_shared_with_its_working_memory(monkeypatch):
    monkeypatch.setattr(sharing, "LEAST_KERNELS", 0)
    arrays = [RANDOM.normal(size=(2000, 100)) for _ in range(3)]
    function = fad.jit(lambda arrays: [np.tanh(x).sum(0) for x in arrays])
    programs = [routine.program for routine in shared_calls(function, arrays)]
    assert any(program.scratch_bytes and programs.count(program) == 3 for program in programs)
    with guarded():
        np.testing.assert_allclose(function(arrays), np.tanh(arrays).sum(1), rtol=1e-10)
