"""Each kind of GPU schedule, at sizes that are no multiple of a warp, against the interpreter."""

import re

import numpy as np
import pytest

import fad
from fad.backends.cuda import codegen
from fad.loops.statements import Loop, Store
from fad.schedule.gpu import kernels as gpu_kernels
from fad.schedule.gpu import loads, teams
from fad.schedule.gpu.statements import Atomic, Barrier, Grouped, Polled, Prefetch, Shuffle, Strided
from tests.support.cuda import assert_agrees, assert_same, found_in, normal, program_of

F32 = np.float32


def softmax_loss(x):
    top = np.max(x, axis=-1, keepdims=True)
    return np.sum(np.log(np.sum(np.exp(x - top), axis=-1)) * top[..., 0])


def layer_norm_loss(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return np.sum(np.tanh(centred / np.sqrt(np.mean(centred**2, -1, keepdims=True)) * gain))


@pytest.mark.parametrize(
    "shape",
    [(300_001,), (3, 70_001), (70_001, 3), (9001, 13), (301, 777), (67, 2111), (37, 11, 301), (211, 41, 6)],
)
def test_reductions_along_every_axis(device, shape):
    axes = [None, *range(len(shape))] + [(0, 2)] * (len(shape) == 3)

    def all_of_them(x, y):
        return [np.sum(x * x, axis) for axis in axes], [np.max(y, axis) for axis in axes]

    assert_agrees(all_of_them, normal(*shape, dtype=F32), normal(*shape), slack=10)


def test_reductions_of_every_type(device):
    whole = np.random.default_rng(0).integers(-100, 100, (77, 2201))
    arrays = [whole.astype(dtype) for dtype in (np.int8, np.uint16, np.int32, np.uint64)]

    def folds(arrays, x):
        return (
            [(a.min(1), a.sum(0, dtype=a.dtype)) for a in arrays],
            np.any(x > 4, 1),
            np.prod(1 + x / 99),
            x.max(),
        )

    x = normal(77, 2201)
    x[40, 2200] = np.nan
    assert_agrees(folds, arrays, x)


def test_a_long_float32_sum_is_as_accurate_as_numpy(device):
    x = np.full(3_000_001, 0.1, F32)
    assert fad.jit(np.sum, backend="cuda")(x) == pytest.approx(float(F32(0.1)) * len(x), rel=5e-7)


@pytest.mark.parametrize("shape", [(5003, 10), (1201, 70), (71, 2500), (3, 40_001), (2, 300)])
def test_fused_rows_with_sums_across_them(device, shape):
    gradients = lambda x, gain: (
        fad.grad(softmax_loss)(x),
        fad.value_and_grad(layer_norm_loss, (0, 1))(x, gain),
    )
    assert_agrees(gradients, normal(*shape), normal(shape[1]))


@pytest.mark.parametrize("shape", [(1201, 70), (70, 1201), (23, 29, 31), (601, 603)])
def test_sums_along_different_axes_in_one_pass(device, whole_grid, shape):
    assert_agrees(lambda x: (np.sum(x * x), np.sum(x, 0)), normal(*shape))
    assert_agrees(lambda x: (np.max(x), np.sum(x, -1), np.min(x, 0)), normal(*shape))


def test_threads_take_several_points_when_the_grid_is_full(device, monkeypatch):
    monkeypatch.setattr(gpu_kernels, "MOST_BLOCKS", 3)
    assert_agrees(lambda x: (fad.grad(softmax_loss)(x), np.sin(x.T) + 1), normal(1201, 70))


@pytest.mark.parametrize("shape", [(37, 1), (211, 173), (7, 9001)])
def test_loads_for_several_iterations_go_first(plain_device, whole_grid, monkeypatch, shape):
    monkeypatch.setattr(loads, "LEAST_BYTES", 0)
    monkeypatch.setattr(gpu_kernels, "MOST_BLOCKS", 3)

    def update(x, total, rows):
        total += np.sin(x)
        x *= total
        x[1:] -= np.diff(total, axis=0)
        return np.sum(x * x), np.max(x, 0), np.sum(x[rows], 1), np.cumsum(total, 0), fad.grad(softmax_loss)(x)

    results = []
    for run in (update, fad.jit(update, backend="cuda")):
        args = normal(*shape), normal(*shape, seed=1), np.arange(99) * 5 % shape[0]
        results.append((run(*args), args))
    assert_same(*results)
    assert found_in(program_of(update, *args), Grouped)


def test_a_row_too_long_for_shared_memory(device):
    function, x = fad.grad(softmax_loss), normal(65, 7001)
    assert any(kernel.spills for kernel in found_in(program_of(function, x)))
    assert_agrees(function, x)


def test_sums_along_axes_use_shuffles_in_two_stages_and_no_atomics():
    program = program_of(lambda x: np.sum(x * x), np.zeros(1_000_003, F32))
    stages = [kernel for kernel in found_in(program) if found_in(kernel, Shuffle)]
    assert [kernel.block.extent > 1 for kernel in stages] == [True, False]
    assert stages[0].shared and not found_in(program, Atomic)


def test_column_sums_are_read_and_written_side_by_side():
    function = fad.value_and_grad(lambda gain, x: np.mean(np.tanh(x * gain) ** 2))
    _, first, second, _ = found_in(program_of(function, np.zeros(1000, F32), np.zeros((2**13, 1000), F32)))
    (points,), (terms,) = first.body, found_in(first, Grouped)
    assert terms.limit is None and terms.axis.extent % terms.size == 0
    partials = [store for store in found_in(first, Store) if store.buffer not in first.local]
    assert [(store.combine, store.index.stride(points.axis)) for store in partials] == [(None, 1)] * 2
    assert {store.buffer for store in partials} <= second.touched


def test_no_thread_is_left_with_a_long_sum_of_partial_sums():
    function = fad.value_and_grad(lambda w, x, y: np.sum(np.exp(x @ w) - y * (x @ w)))
    _, rows, *later = found_in(program_of(function, np.zeros(32), np.zeros((2**18, 32)), np.zeros(2**18)))
    assert [hint.element.buffer.reason for hint in found_in(rows, Prefetch)] == ["input2"]
    assert max(loop.axis.extent // loop.step for k in later for loop in found_in(k, Strided)) <= 32


def test_a_sum_of_negative_zeros_has_the_sign_that_it_has_on_the_cpu(device, whole_grid):
    def sums(x):
        total = x[0].copy()
        np.add.at(total, np.zeros(len(x), int), x[:, 0])
        return total, np.cumsum(x), fad.fori_loop(0, len(x), lambda i, total: total + x[i], x[0])

    for found in fad.jit(sums, backend="cuda")(np.full((1001, 5), -0.0)):
        assert np.signbit(found).all()


@pytest.mark.parametrize("dtype", [np.float64, F32, np.int64, np.uint32, np.int8, bool])
def test_scattered_sums_are_atomic(device, whole_grid, dtype):
    def scattered(base, rows, values):
        total = base.copy()
        np.add.at(total, rows, values)
        return total

    rows = np.random.default_rng(0).integers(0, 37, 1001)
    args = (9 * normal(37, 3)).astype(dtype), rows, (normal(1001, 3) > 1.8).astype(dtype)
    assert found_in(program_of(scattered, *args), Atomic)
    assert_agrees(scattered, *args)


@pytest.mark.parametrize("count", [50, 5001])
def test_the_last_scattered_write_wins(device, whole_grid, count):
    def written(base, rows, values):
        base = base.copy()
        base[rows] = values
        return base

    args = normal(41, 5), np.random.default_rng(0).integers(0, 37, count), normal(count, 5)
    assert_same(fad.jit(written, backend="cuda")(*args), written(*args), slack=0)


@pytest.mark.parametrize(("shape", "axis"), [((40_001,), 0), ((7, 1001), 1), ((1001, 7), 0), ((101, 67), 0)])
def test_running_sums(device, whole_grid, shape, axis):
    def running(x):
        slope = fad.grad(lambda x: np.sum(np.cumprod(1 + x / 999, axis)))(x)
        return np.cumsum(x, axis), np.maximum.accumulate(x, axis), np.cumsum(x > 0, axis), slope

    assert_agrees(running, normal(*shape))


def test_a_long_running_sum_is_parallel():
    kernels = found_in(program_of(np.cumsum, np.zeros(1_000_003)))
    assert max(loop.axis.extent for k in kernels for loop in found_in(k, Loop) if type(loop) is Loop) < 512


@pytest.mark.parametrize("shape", [(7,), (5, 33), (3, 200), (5001,)])
def test_sorting_is_stable_and_puts_nans_last(device, shape):
    x = np.round(normal(*shape), 1)
    x[..., ::5] = np.nan
    found = fad.jit(lambda x: np.argsort(x, kind="stable"), backend="cuda")(x)
    np.testing.assert_array_equal(found, np.argsort(x, kind="stable"))
    if x.size < 1000:
        ends = fad.jit(lambda x: np.argpartition(x, -3)[..., -3:], backend="cuda")(x)
        np.testing.assert_array_equal(ends, found[..., -3:])


@pytest.mark.parametrize(
    "shape", [(70, 45, 131), (9, 3001, 21), (3, 33, 50, 40), (6, 20_001, 7), (9, 11, 13)]
)
def test_matrix_products(device, shape):
    *batch, m, k, n = shape
    function = fad.value_and_grad(lambda a, b: np.sum(np.sin(a @ b / 99)), (0, 1))
    assert_agrees(function, normal(*batch, m, k), normal(*batch, k, n))


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 3}, {"stride": (1, 3), "dilation": 2, "groups": 2, "padding": (0, 1)}],
)
def test_convolutions(device, options):
    function = fad.value_and_grad(lambda *args: np.sum(np.sin(fad.nn.conv2d(*args, **options))), (0, 1, 2))
    assert_agrees(function, normal(5, 4, 17, 19), normal(6, 4 // options.get("groups", 1), 3, 2), normal(6))


def test_pooling(device, whole_grid):
    def pooled(x, direction):
        pools = [lambda x: fad.nn.max_pool2d(x, 3, 2, 1), lambda x: fad.nn.avg_pool2d(x, (2, 3), 1, 1)]
        slopes = [fad.grad(lambda x, pool=pool: np.sum(pool(x) ** 2))(x) for pool in pools]
        return slopes, [fad.jvp(pool, (x,), (direction,)) for pool in pools]

    x = np.round(normal(2, 3, 11, 13), 1)
    x[0, 0, 4, 4], x[1, 1, :3, :3] = np.nan, -np.inf
    assert_agrees(pooled, x, normal(2, 3, 11, 13))


@pytest.mark.parametrize("strong_zero", [True, False])
def test_an_infinite_weight_reaches_only_the_pixels_that_it_meets(device, strong_zero):
    function = fad.grad(lambda x, w: np.sum(fad.nn.conv2d(x, w, stride=2) * np.arange(1.0, 5)))
    x, w = normal(2, 3, 9, 10), normal(4, 3, 3, 3)
    w[1, 2, 0, 1] = np.inf
    expected = np.zeros_like(x)
    for i, j, u, v in np.ndindex(3, 3, 4, 4):
        expected[:, :, 2 * u + i, 2 * v + j] += (v + 1) * w[:, :, i, j].sum(0)
    with fad.options(strong_zero=strong_zero):
        assert_same(fad.jit(function, backend="cuda")(x, w), expected)


@pytest.mark.parametrize("rows", [70, 1100])
def test_a_zero_factor_wins_in_the_tiles(device, rows):
    x, w, is_used = normal(rows, 45), normal(45, 37), np.arange(rows) != 66
    x[66, 3] = np.inf
    function = fad.grad(lambda w, x: np.sum(np.where(is_used[:, None], x @ w, 0)), backend="cuda")
    assert_same(function(w, x), np.outer(x[is_used].sum(0), np.ones(37)))


def test_equal_kernels_are_compiled_once(device, whole_grid):
    def loss(gains, x):
        for gain in gains:
            x = np.tanh(x * gain - x.mean(0))
        return np.sum(x * x)

    def names(depth):
        found = codegen.entries(program_of(fad.grad(loss), [np.ones(40)] * depth, np.ones((50, 40))))
        return len(found), len({entry.name for entry in found})

    (few, compiled), (many, compiled_too) = names(6), names(12)
    assert many > 1.8 * few and compiled_too <= compiled + 1
    assert_agrees(fad.grad(loss), [normal(40, seed=k) for k in range(6)], normal(50, 40))


# ---- Loops


def solve(rates, start, steps=23):
    def step(carry, _):
        t, y = carry
        slope = np.stack([rates[0] * y[0] - y[0] * y[1], y[0] * y[1] - rates[1] * y[1] + np.sin(t)])
        return (t + 0.01, y + 0.01 * slope), (t, np.sum(y**2))

    (end, y), (times, sizes) = fad.scan(step, (start.dtype.type(0), start), None, length=steps)
    return np.sum(sizes * times) + end * y[0]


def host_loops(program):
    return [s for s in program.body if isinstance(s, Loop)]


def test_an_ensemble_takes_all_its_steps_in_one_kernel(device):
    function = fad.vmap(fad.value_and_grad(solve))
    assert not host_loops(program_of(function, np.ones((100_003, 2)), np.ones((100_003, 2))))
    assert_agrees(function, 1 + normal(1003, 2) / 9, 1 + normal(1003, 2, seed=1) / 9)


def test_an_ensemble_with_shared_parameters(device, whole_grid):
    function = fad.value_and_grad(lambda rates, starts: np.sum(fad.vmap(solve, (None, 0))(rates, starts)))
    for dtype in (np.float64, F32):
        args = np.array([1.1, 0.4], dtype), 1 + normal(2003, 2, dtype=dtype) / 9
        assert not host_loops(program_of(function, *args))
        assert_agrees(function, *args)


def test_a_sum_over_lanes_that_a_step_uses_keeps_the_steps_together(device, whole_grid):
    def step(carry, _):
        x, total, _ = carry
        return (np.sin(x) + total / 999, total + np.sum(x), np.sum(x * x)), None

    def unused(carry, _):
        x, total, _ = carry
        return (np.sin(x), total - 2 * (fresh := np.sum(x)), fresh), None

    for body in (step, unused):
        assert_agrees(lambda x, body=body: fad.scan(body, (x, x[0], x[1]), None, length=5)[0], normal(301))


def relax(x, count):
    return fad.fori_loop(0, count, lambda i, x: np.sin(x + np.mean(x) * i), x)


def shrink(x):
    return fad.while_loop(lambda x: np.max(np.abs(x)) > 0.1, lambda x: x * 0.9 + np.roll(x, 1) * 0.01, x)


def alternate(x):
    step = lambda i, x: fad.cond(
        i % 3 == 0, lambda x: np.cos(x) / np.sum(x * x), lambda x: np.roll(x, 1) + 1, x
    )
    return fad.fori_loop(0, 7, step, x)


LOOPS = {
    "fixed": lambda x, n: relax(x, 5),
    "counted": relax,
    "no steps": lambda x, n: relax(x, n - 99),
    "while": lambda x, n: shrink(x),
    "branches": lambda x, n: alternate(x),
    "nested": lambda x, n: fad.cond(
        n > 2, lambda x: fad.fori_loop(0, 2, lambda i, x: relax(x, n), x), np.cos, x
    ),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("where", ["one block", "host"])
def test_loops_and_their_gradients(device, request, name, where):
    if where == "host":
        request.getfixturevalue("whole_grid")
    assert_agrees(fad.value_and_grad(lambda x, n: np.sum(LOOPS[name](x, n) ** 2)), normal(301), np.int64(4))


def test_the_host_reads_nothing_on_each_step_of_a_loop(whole_grid):
    (loop,) = host_loops(program_of(alternate, normal(301)))
    assert len(found_in(loop)) == len(loop.body) and loop.test is None
    assert isinstance(host_loops(program_of(shrink, normal(301)))[0], Polled)


# ---- The emulator itself


def test_the_comparison_fails_without_atomics(simulator, interleaved, whole_grid, monkeypatch):
    monkeypatch.setattr(teams, "with_atomics", lambda block, buffers: block)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_agrees(fad.grad(lambda x, rows: np.sum(x[rows] ** 2)), normal(5), np.arange(999) % 5)


@pytest.mark.parametrize(
    ("barrier", "function", "shapes"),
    [
        ("barrier0", lambda x: np.sum(x * x), [(300_001,)]),
        ("barrier0", np.matmul, [(70, 45), (45, 131)]),
        ("bar.warp.sync", fad.grad(softmax_loss), [(1201, 70)]),
    ],
)
def test_the_comparison_fails_without_a_barrier(simulator, monkeypatch, barrier, function, shapes):
    args, generate = [normal(*shape, seed=5) for shape in shapes], codegen.generate
    assert found_in(program_of(function, *args), Barrier)
    line = rf'  call void @"llvm.nvvm.{barrier}".*'
    monkeypatch.setattr(codegen, "generate", lambda *args: re.sub(line, "", generate(*args)))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_agrees(function, *args)
