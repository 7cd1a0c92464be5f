"""Python's min and max give a result of the winner's type, without a trace for each winner."""

import numpy as np
import pytest

import fad
from tests.support.cells import assert_same, cell

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")


POINTS = [np.array(x) for x in ([-1.5, -2.0], [2.5, -1.0], [0.5, 3.0], [-1.0, -1.0])]


@pytest.mark.parametrize(
    "expression",
    [
        "type(max(0, x[0])).__name__",
        "type(max(0.0, x[0]) * 2 + min(1, x[1])).__name__",
        "isinstance(-max(0, float(x[0]), max(1, x[1])), int)",
        "type(np.abs(max(0, x[0]))).__name__",
        "hasattr(max(0, x[0]), 'dtype')",
        "np.ones(2, np.float32) * max(0, x[0])",
        "np.arange(2) * max(1, x[0])",
        "np.array([max(0, v) for v in x])",
        "np.full(2, max(1, x[1]))",
        "np.sum([max(0, v) for v in x]).dtype.name",
        "np.where(x > 0, max(0, x[0]), 2)",
        "x[max(1, min(x[0], 0))]",
        "x * len(range(max(2, min(x[0], 0))))",
        "x * len([0] * max(2, min(x[0], 0)))",
        "x * ((max(0, x[0]) > -1) + (max(0, x[1]) > -1))",
        "type(sum([max(0, x[0])] * 1100)).__name__",
    ],
)
def test_min_and_max_have_the_type_of_the_winner(expression):
    function = cell(f"f = lambda x: {expression}")["f"]
    compiled = fad.jit(function, backend="numpy")
    for x in POINTS:
        assert_same(compiled(x), function(x))


def test_dividing_by_a_python_zero_that_max_picked_raises(backend):
    gradient = fad.grad(lambda x: 1 / max(0, x[0]), backend=backend)
    assert gradient(np.array([2.0])).tolist() == [-0.25]
    with pytest.raises(ZeroDivisionError):
        gradient(np.array([-2.0]))


def test_the_winner_of_max_is_stored_and_printed_as_it_is(capsys):
    history = []

    def function(x):
        history.append(max(0, x[0]))
        print(max(0, x[0]))
        return x[0]

    gradient = fad.grad(function, backend="numpy")
    for x in POINTS[:2]:
        gradient(x)
    assert_same(history, [0, np.float64(2.5)])
    assert capsys.readouterr().out == "0\n2.5\n"


def test_penalties_need_one_program(backend):
    def penalty(x):
        excess = [max(0, v) for v in x]
        return (
            sum(v**2 for v in excess) / 2 + np.sqrt(1 + excess[0]) * 0 + np.sum(excess) + (excess[1] * x)[0]
        )

    gradient = fad.grad(penalty, backend=backend)
    for x in POINTS:
        expected = (x > 0) * (x + 1) + [max(0, x[1]), x[0] * (x[1] > 0)]
        np.testing.assert_allclose(gradient(x), expected)
    assert gradient.cache_info().traces == 1
