"""Python's own loops and lengths at run time on the device, against the plain functions."""

import math

import numpy as np
import pytest

import fad
from fad.loops.statements import If, Loop, Order, walk
from fad.schedule.gpu.statements import Kernel
from tests.backends.cuda.test_operators import compiled
from tests.support.cuda import assert_same, case, found_in, needs_extra, normal, program_of


def independent(x):
    y = np.zeros(len(x))
    for i in range(len(x)):
        y[i] = math.sin(x[i]) * x[i] if x[i] > 0 else x[i] ** 2
    return np.sum(y * y)


def neighbours(x):
    total = 0.0
    for i in range(1, len(x) - 1):
        total += (x[i + 1] - x[i] ** 2) ** 2 * math.cos(x[i - 1])
    return total


def pairs(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += math.exp(-((x[i] - x[j]) ** 2))
    return total


def rows(x):
    table, total = np.outer(x, np.arange(40.0) / 40), 0.0
    for i in range(len(x)):
        total += np.log(np.sum(np.exp(table[i] * x[i])))
    return total


def looked_up(x):
    places, total = (np.abs(x) * 50).astype(int), 0.0
    for i in range(len(x)):
        total += x[places[i]] * x[i]
    return total


def in_order(program):
    """The loops over all elements that the host runs, or that one thread does, unless a check has failed."""
    inner = {s for branch in found_in(program, If) for s in walk(branch.no)}
    return [s for s in found_in(program, Loop) if s.order is Order.STEPS and s not in inner]


PARALLEL = [independent, neighbours, pairs, rows, looked_up]


@pytest.mark.parametrize("function", [case(f, always=f in (neighbours, pairs)) for f in PARALLEL])
@pytest.mark.parametrize("where", [case("one block", always=False), "grid"])
def test_independent_steps_and_sums_run_side_by_side(device, request, function, where):
    if where == "grid":
        request.getfixturevalue("whole_grid")
    x = normal(601)
    value, slope = fad.value_and_grad(function, backend="cuda")(x)
    assert value == pytest.approx(function(x), rel=1e-11)
    assert_same(slope, fad.grad(function, backend="cpu")(x), 10)
    program = program_of(fad.value_and_grad(function), x)
    assert not in_order(program)
    assert (
        where != "grid"
        or max(kernel.block.extent * kernel.thread.extent for kernel in found_in(program, Kernel)) >= 32
    )


def test_a_check_in_a_parallel_loop_raises_pythons_error(device, whole_grid):
    function, x = fad.jit(looked_up, backend="cuda"), normal(601)
    assert function(x) == pytest.approx(looked_up(x))
    assert not in_order(program_of(looked_up, x))
    x[[300, 500]] = 20, 30
    with pytest.raises(IndexError, match="1000"):
        function(x)


def test_a_step_that_fails_its_check_does_not_loop_for_ever(device):
    def halvings(x, places):
        total = 0.0
        for i in range(len(places)):
            value = x[places[i]]
            while value > 1:
                value /= 2
            total += value
        return total

    x, places = np.array([np.inf, 3, 50]), 1 + np.arange(300) % 2
    function = fad.jit(halvings, backend="cuda")
    assert function(x, places) == pytest.approx(halvings(x, places))
    assert not in_order(program_of(halvings, x, places))
    places[200] = 3  # which the kernel reads as the first element
    with pytest.raises(IndexError):
        function(x, places)


def test_steps_that_depend_on_each_other_keep_their_order(device, whole_grid):
    def function(x):
        y, last = x.copy(), np.zeros(7)
        for i in range(1, len(x)):
            y[i] += 0.5 * y[i - 1]
        for i in range(len(x)):
            last[int(abs(x[i]) * 9) % 7] = y[i]
        return y, last

    assert_same(fad.jit(function, backend="cuda")(normal(601)), function(normal(601)))


@needs_extra
@pytest.mark.exhaustive
def test_they_compile():
    compiled(program_of(fad.value_and_grad(lambda x: pairs(x) + looked_up(x)), np.zeros(3000)))


# ---- Lengths at run time


def varying(w, x):
    loss = lambda w: np.mean(np.tanh(x @ w) ** 2)
    return fad.value_and_grad(loss)(w), 2 * x, x.T + 1j, x[x[:, 0] > 0, 1:], np.cumsum(x[::-1, 0]), len(x)


@pytest.mark.parametrize("place", ["cuda", case("cpu", always=False)])
def test_one_program_serves_many_lengths(device, whole_grid, place):
    function, w = fad.jit(varying, backend=None if place == "cuda" else "cuda"), normal(6, 9)
    for length in (101, 102, 103, 128, 65, 90):
        x = normal(length, 6)
        found = function(*fad.to_device((w, x), place))
        assert isinstance(found[2], fad.DeviceArray if place == "cuda" else np.ndarray)
        assert_same(fad.to_host(found), varying(w, x))
    assert function.cache_info().compiles == 3


def selected(w, x, stack):
    kept = x[x[:, 0] > 1]
    hidden = np.tanh(kept @ w)
    written = np.zeros(50)
    written[(np.abs(kept[:, 1]) * 9).astype(int)] = kept[:, 2]
    products = np.sum(np.sin(stack[stack[:, 0, 0] > 0] @ stack[0]))
    return np.sum(hidden.T @ kept) + np.sum(np.cumsum(hidden[:, 0]) ** 2) / 999 + written @ written + products


def check_selections():
    function = fad.value_and_grad(selected, (0, 1, 2), backend="cuda")
    for seed in range(2):
        args = normal(20, 30, seed=seed), normal(900, 20, seed=seed), normal(30, 20, 20, seed=seed)
        value, slopes = function(*args)
        assert value == pytest.approx(selected(*args), rel=1e-11)
        assert_same(slopes, fad.grad(selected, (0, 1, 2), backend="numpy")(*args), 10)
    assert function.cache_info().traces == 1


@pytest.mark.exhaustive
def test_products_and_ordered_work_stop_at_a_length(device, whole_grid):
    check_selections()


def test_threads_stop_at_a_length():
    function = lambda x, y: np.sum(np.exp(np.diff(x[y > 0])))
    loops = found_in(program_of(function, np.zeros(2**20), np.zeros(2**20)), Loop)
    (summing,) = [
        s
        for s in loops
        if s.is_innermost
        and any(
            getattr(x, "name", "") == "exp" for store in s.body for x in (store.value, *store.value.nodes)
        )
    ]
    assert summing.limit is not None
