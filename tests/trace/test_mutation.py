"""Indexing, views and in-place updates give what NumPy gives, also for the caller's own arrays."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fad
from tests.support.cells import assert_same, differences

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")


def last_write_wins(x):
    a = np.zeros(2)
    a[[0, 0, 1]] = x
    return a @ [5, 7]


def through_an_alias(x):
    a = 2 * x
    b = a
    b += x * x
    return a.sum()


def running_product(x):
    v = x * 1
    for i in (1, 2):
        v[i] = v[i] * v[i - 1]
    return v[-1]


@pytest.mark.parametrize(
    ("function", "at", "gradient"),
    [
        (lambda x: np.sum([2, 3, 4] * x[[1, 1, 0]]), [1, 1], [4, 5]),
        (last_write_wins, [1, 2, 3], [0, 5, 7]),
        (through_an_alias, [1, 3], [4, 8]),
        (running_product, [2, 3, 5], [15, 10, 6]),
        (lambda x: np.sum(np.array([x[0] * x[1], 3 * x[1]])) + x[0], [2, 5], [6, 5]),
        (lambda x: x[0] * fad.grad(lambda b: x[0] * b + b * b)(x[0]), [2], [12]),
    ],
)
def test_known_gradients(function, at, gradient, backend):
    np.testing.assert_allclose(fad.grad(function, backend=backend)(np.array(at, float)), gradient)


def test_an_index_past_the_end_raises_before_any_write(backend):
    def function(x, i):
        x += 1
        return x[i]

    x, compiled = np.zeros(3), fad.jit(function, backend=backend)
    assert compiled(x, -3) == 1
    for i in (3, -4):
        with pytest.raises(IndexError, match=rf"(?s)index {i} is out of bounds.*return x\[i\]"):
            compiled(x, i)
    assert x.tolist() == [1, 1, 1]


# ---- Random keys and chains of views

SHAPES = hnp.array_shapes(min_dims=1, max_dims=3, min_side=1, max_side=4)


def numbers(shape, start=1.0):
    return np.sin(start + np.arange(int(np.prod(shape)))).reshape(shape)


@st.composite
def keys(draw, shape):
    """Any of NumPy's forms. Some of them are errors."""
    entries, axis = [], 0
    while axis < len(shape) and draw(st.integers(0, 5)):
        n, form = (
            shape[axis],
            draw(st.sampled_from(["int", "slice", "slice", "array", "list", "mask", "new", "..."])),
        )
        places = st.integers(-n, max(n - 1, 0))
        if form == "mask":
            width = draw(st.integers(0, min(2, len(shape) - axis)))
            entries.append(draw(hnp.arrays(bool, shape[axis : axis + width], fill=st.nothing())))
            axis += width - 1
        elif form == "array":
            sizes = draw(st.sampled_from([(), (1,), (2,), (2, 1), (0,)]))
            entries.append(
                draw(hnp.arrays(draw(st.sampled_from([np.int64, np.int8])), sizes, elements=places))
            )
        elif form == "list":
            entries.append(draw(st.lists(places, min_size=2, max_size=2)))
        elif form == "...":
            entries.append(...)
            axis += draw(st.integers(0, len(shape) - axis)) - 1
        else:
            entries.append(None if form == "new" else draw(places if form == "int" else st.slices(n)))
        axis += form != "new"
    return entries[0] if len(entries) == 1 and draw(st.booleans()) else tuple(entries)


def check(function, make, backend="numpy"):
    """`make` gives fresh arguments and the arrays to look at afterwards."""
    (plain, watched), (args, arrays) = make(), make()
    compiled = fad.jit(function, backend=backend)
    try:
        expected = function(*plain)
    except (IndexError, ValueError, TypeError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else type(error)):
            compiled(*args)
        assert_same(arrays, make()[1])
    else:
        assert_same(compiled(*args), expected)
        assert_same(arrays, watched)


def alone(*arrays):
    return arrays, arrays


@settings(max_examples=80)
@given(st.data(), SHAPES, st.booleans())
def test_reading_by_any_key(data, shape, is_argument):
    key = data.draw(keys(shape))
    if is_argument:  # its ints are then traced as well
        check(lambda x, key: x[key], lambda: ((numbers(shape), key), ()))
    else:
        check(lambda x: x[key], lambda: alone(numbers(shape)))


UPDATES = [operator.iadd, operator.imul, lambda old, new: new]


@settings(max_examples=80)
@given(st.data(), SHAPES, st.sampled_from(UPDATES), st.integers(0, 3))
def test_writing_by_any_key(data, shape, update, dropped):
    key = data.draw(keys(shape))
    try:
        value = numbers(np.zeros(shape)[key].shape[dropped:], 50.0)
    except IndexError:
        value = 1.0

    def function(x, value, key):
        x[key] = update(x[key], value)
        return (x * x * numbers(shape, 9.0)).sum()

    check(function, lambda: ((x := numbers(shape), value, key), [x]))
    if type(value) is not float:
        found = fad.grad(function, (0, 1), backend="numpy")(numbers(shape), value, key)
        by_x = differences(lambda x: function(x, value, key), numbers(shape))
        by_value = differences(lambda v: function(numbers(shape), v, key), value)
        np.testing.assert_allclose(found[0], by_x, atol=1e-7)
        np.testing.assert_allclose(found[1], by_value, atol=1e-7)


def moves(shape):
    """Ways to get another array from one of this shape. Some give views, and some copies."""
    fixed = [
        lambda a: a.T,
        lambda a: a.reshape(-1),
        lambda a: a.ravel(),
        lambda a: a.flatten(),
        lambda a: a.reshape(a.shape[::-1]),
        lambda a: a.reshape(-1, order="F"),
        lambda a: a.copy(),
        lambda a: np.array(a),
        lambda a: np.asarray(a, dtype=float),
        lambda a: np.ascontiguousarray(a),
        lambda a: np.atleast_2d(a),
        lambda a: np.squeeze(a),
        lambda a: np.flip(a),
        lambda a: a.astype(float, copy=False),
        lambda a: a.real,
        lambda a: a * 1,
        lambda a: np.broadcast_to(a, a.shape),
    ]
    basic = hnp.basic_indices(shape, allow_newaxis=True)
    return st.sampled_from(fixed) | basic.map(lambda key: lambda a: a[key])


@st.composite
def programs(draw, inputs):
    """Steps that add an array to a list of them, or update one in place from another."""
    arrays, steps = list(inputs), []
    for _ in range(draw(st.integers(2, 8))):
        i = draw(st.integers(0, len(arrays) - 1))
        if draw(st.integers(0, 2)):
            move = draw(moves(np.shape(arrays[i])))
            if np.ndim(moved := move(arrays[i])):
                arrays.append(moved)
                steps.append((i, move, None))
        else:
            fitting = [j for j, other in enumerate(arrays) if other.shape == arrays[i].shape]
            steps.append((i, draw(st.sampled_from(UPDATES)), draw(st.sampled_from(fitting))))
    return steps


def run(steps, *inputs):
    arrays = list(inputs)
    for i, step, j in steps:
        if j is None:
            arrays.append(step(arrays[i]))
        else:
            arrays[i][...] = step(arrays[i], np.cos(arrays[j]))
    return arrays


def check_program(steps, make, backend="numpy"):
    try:
        check(lambda *inputs: run(steps, *inputs), make, backend)
    except fad.UnsupportedError as error:  # allowed only where the layout decides between view and copy
        assert "layout" in str(error)


@settings(max_examples=100)
@given(st.data(), SHAPES)
def test_chains_of_views(data, shape):
    check_program(data.draw(programs([numbers(shape)])), lambda: alone(numbers(shape)))


@settings(max_examples=5)
@given(st.data())
def test_chains_of_views_in_native_code(data):
    check_program(data.draw(programs([numbers((3, 4))])), lambda: alone(numbers((3, 4))), "cpu")


@settings(max_examples=80)
@given(st.data(), st.sampled_from("CF"))
def test_arguments_that_overlap(data, order):
    windows = [data.draw(st.tuples(st.slices(4), st.slices(4))) for _ in range(2)]

    def make():
        base = np.array(numbers((4, 4)), order=order)
        return [base[window] for window in windows], [base]

    check_program(data.draw(programs(make()[0])), make)


def test_overlap_that_begins_and_ends_between_calls(backend):
    def function(a, b):
        a += 1
        return b.sum()

    compiled = fad.jit(function, backend=backend)
    for second in (slice(3, 6), slice(0, 3), slice(2, 5), slice(3, 6), slice(2, None, -1)):
        base, other = np.zeros(6), np.zeros(6)
        assert compiled(base[:3], base[second]) == function(other[:3], other[second])
        assert_same(base, other)


def test_an_argument_that_is_also_captured(backend):
    shared = np.zeros(3)

    def function(a):
        a += 1
        return shared.sum()

    compiled = fad.jit(function, backend=backend)
    assert [compiled(np.zeros(3)), compiled(shared), compiled(shared), compiled(np.zeros(3))] == [0, 3, 6, 6]


def test_a_descent_step_updates_the_callers_arrays(backend):
    loss = lambda w: np.sum((w - [1, 2]) ** 2)
    captured, passed = np.zeros(2), np.zeros(4)[::2]

    @fad.jit(backend=backend)
    def step(w):
        nonlocal captured
        w -= 0.25 * fad.grad(loss)(w)
        captured -= 0.25 * fad.grad(loss)(captured)

    first = captured
    for _ in range(3):
        step(passed)
    assert captured is first and step.cache_info().traces == 1
    assert passed.tolist() == captured.tolist() == [0.875, 1.75]


def test_shifting_an_array_onto_itself(backend):
    def function(x):
        x[1:] += x[:-1]
        x[:] = x[::-1]
        np.multiply(x[:2], x[1:3], out=x[2:])
        x[x > 20] *= -1
        x[0], x[1] = x[1], x[0]

    check(function, lambda: alone(np.arange(1.0, 5)), backend)


def test_a_read_only_array_is_not_written(backend):
    def function(x):
        x[0] = 1

    compiled, frozen = fad.jit(function, backend=backend), np.zeros(2)
    compiled(np.zeros(2))
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        compiled(frozen)
    assert not frozen.any()


def test_assignment_casts_as_numpy_does(backend):
    def function(x):
        counts, small = np.zeros(3, int), np.zeros(3, np.float32)
        counts[:], small[:] = x * 10, x
        small += x
        return counts, small

    check(function, lambda: alone(np.array([0.17, -0.29, 3.0])), backend)
    check(lambda x: operator.iadd(np.zeros(2, int), x), lambda: alone(np.ones(2)), backend)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(-7, 7), st.integers(-7, 7)), min_size=2, max_size=3), st.integers(1, 3))
def test_slices_with_traced_ends(ends, width):
    def function(x, i, j):
        x[i : i + width] *= 2
        return x[i:j], x[j : j + width].sum()

    compiled = fad.jit(function, backend="numpy")
    for i, j in ends:
        x, expected = numbers(5), numbers(5)
        assert_same(compiled(x, i, j), function(expected, i, j))
        assert_same(x, expected)


def test_an_array_that_overlaps_itself_is_not_updated():
    def function(a):
        a[0, 1] += 1
        return a[1, 0]

    with pytest.raises(fad.UnsupportedError, match="share memory"):
        fad.jit(function, backend="numpy")(np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8)))
