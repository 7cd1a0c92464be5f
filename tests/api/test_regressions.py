"""Programs that the compiler once got wrong, each against plain NumPy."""

import numpy as np
import pytest

import fad
from fad.capture.bytecode.rewrite import hooked
from tests.fuzz.thresholds import low_thresholds

CASES = {}


def case(*arguments):
    def register(function):
        CASES[function.__name__] = function, arguments
        return function

    return register


def numbers(*shape):
    return np.sin(np.arange(1.0, 1 + np.prod(shape))).reshape(shape)


@case(numbers(2, 2), np.int64(0))
def a_part_of_a_computed_index_is_negative(x, column):
    z = np.zeros(4)
    z[1:] = x.T.ravel()[:3]
    return z.reshape(2, 2)[:, column]


@case(numbers(64, 2100))
def threaded_rows_too_long_for_the_stack_with_scalar_work_between(x):
    row = np.log1p(np.abs(x))
    scale = row[:, 0] + row[:, 1]
    for k in range(20):
        scale = np.sin(scale) + row[:, k]
    return (row * scale[:, None]).sum(axis=1), scale


@case(np.array([1e-103, 1.5e-103, 1e-104]))
def a_small_number_over_a_subnormal_power(x):
    return np.log(1e-5 / x**3)


@case(np.float32([1, 2]), np.int8([3, 4]))
def python_numbers_joined_without_an_axis(x, n):
    weak = np.concatenate([x, 0.1], axis=None), np.concatenate([2, n], axis=None), np.union1d(x, 0.1)
    return weak, np.append(x, 0.1), np.append(n, 300)


@case(np.arange(5, dtype=np.uint8))
def the_magnitude_of_an_unsigned_negation(x):
    return abs(-x)


@case(np.array([-np.inf, -0.0, 4.0]))
def a_half_power_is_a_square_root(x):
    return 1 / x**0.5


@pytest.mark.parametrize("width", [3, 8, 40])
def test_a_lane_that_has_ended_writes_into_no_other_lane(width, backend):
    def fill_from(start, row):
        def body(carry):
            i, row = carry
            row[i] += i + 1
            return i + 1, row

        return fad.while_loop(lambda carry: carry[0] < width, body, (start, row))[1]

    def set_if_inside(i, row):
        def put(row):
            row[i] = 7
            return row

        return fad.cond(i < width, put, lambda row: row, row.copy())

    starts, rows = np.array([width, 0, width + 1, 1]), numbers(4, width)
    for f in (fill_from, set_if_inside):
        expected = [f(i, row) for i, row in zip(starts, rows, strict=True)]
        np.testing.assert_allclose(fad.vmap(f, backend=backend)(starts, rows), expected)


def test_a_sum_is_read_in_a_threaded_chunk_of_one_iteration():
    def f(x, y):
        slope = fad.grad(lambda x: np.sum(np.sin(x[0]) * y) + x[1, 2, 0])(x)
        return np.sin(slope) * np.cos(slope) + np.tanh(slope)

    x, y, slope = numbers(3, 12, 3), numbers(12, 3), np.zeros((3, 12, 3))
    slope[0], slope[1, 2, 0] = np.cos(x[0]) * y, 1
    with low_thresholds(), fad.options(disk_cache=False):
        np.testing.assert_allclose(fad.jit(f)(x, y), np.sin(slope) * np.cos(slope) + np.tanh(slope))


def test_a_count_of_steps_whose_storage_overflows():
    slope = fad.grad(lambda x, n: fad.fori_loop(0, n, lambda i, y: np.sin(y), x).sum())
    with pytest.raises(MemoryError):
        slope(np.ones(64), 2**62)
    np.testing.assert_allclose(slope(np.ones(64), 1), np.cos(1))


def test_a_very_long_line_keeps_a_valid_line_table():
    """A table that claims more code than there is makes CPython write past a heap block while it traces."""
    for width in range(100, 140):
        names = {}
        exec(f"def f(x):\n {'y' * width} = x * g\n return x", names)
        copy = hooked(names["f"].__code__, False)
        assert list(copy.co_lines())[-1][1:] == (len(copy.co_code), 3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_against_numpy(name, backend):
    function, arguments = CASES[name]
    results = []
    for run in (function, fad.jit(function, backend=backend)):
        own = [x.copy() for x in arguments]
        results.append(fad.tree.leaves([run(*own), own]))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12, strict=True)


# Forms that an operation's shortcut or expansion looks for, or gives.
REWRITTEN = [
    lambda x: np.linalg.norm(np.stack([x, x + 1]), axis=0),
    lambda x: x * x,
    lambda x: np.abs(-x),
    lambda x: x - -x,
    lambda x: 3 / x,
    lambda x: x / 4,
    *(lambda x, n=n: x**n for n in (2, 3, -3, 0.5, 2.5, 2.3, 17)),
]


@pytest.mark.parametrize("inner", REWRITTEN)
def test_rewrites_compose(inner, backend):
    every = lambda x: np.stack([outer(inner(x)) for outer in REWRITTEN])
    x, step = np.array([0.7, 1.1]), 1e-6
    values, slopes = fad.jvp(every, (x,), (np.ones(2),), backend=backend)
    np.testing.assert_allclose(values, every(x), rtol=1e-13)
    np.testing.assert_allclose(slopes, (every(x + step) - every(x - step)) / (2 * step), rtol=1e-6)
