"""Python's control flow on traced values: guards, the limit on paths, and errors that reach their handlers."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fad
from fad.runtime.compiled import MAX_PATHS, STEADY
from fad.tape import builder
from fad.tape.interpreter import Values
from tests.support.cells import assert_same

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")


def test_each_branch_is_traced_once(backend):
    gradient = fad.grad(lambda x: 5 * x[0] if x[0] > 1 else x[0] ** 2, backend=backend)
    assert [gradient(np.array([at], float))[0] for at in (3, 0.25, 4, -1, 1)] == [5, 0.5, 5, -2, 2]
    assert gradient.cache_info().traces == 2


def root(a):
    x = a
    while abs(x * x - a) > 1e-13 * a:
        x = (x + a / x) / 2
    return x


def test_a_loop_until_convergence(backend):
    gradient = fad.grad(root, backend=backend)
    for a in (2.0, 2.1, 900.0, 2.0):
        assert gradient(a) == pytest.approx(0.5 / math.sqrt(a), rel=1e-9)


def test_min_and_max_of_floats_need_one_program(backend):
    gradient = fad.grad(lambda x: max(0, x[0]) ** 2 + 3 * min(x) + max(x[1], x[2], 1.0), backend=backend)
    assert gradient(np.array([2.0, 1.5, 3])).tolist() == [4, 3, 1]
    assert gradient(np.array([-2.0, 0, 0.5])).tolist() == [3, 0, 0]
    assert gradient(np.array([5.0, 5, 5])).tolist() == [13, 1, 0]  # of tied values Python picks the first
    assert gradient.cache_info().traces == 1


def test_a_mask_is_traced_once_for_each_count(backend):
    gradient = fad.grad(lambda x: np.mean(x[x > 0] ** 2), backend=backend)
    assert gradient(np.array([1.0, -1, 2])).tolist() == [1, 0, 2]
    assert gradient(np.array([-1.0, 3, 2])).tolist() == [0, 3, 2]
    assert gradient.cache_info().traces == 1
    assert gradient(np.array([-1.0, 3, -2])).tolist() == [0, 6, 0]


def test_int_as_an_index_needs_no_guard(backend):
    table = np.arange(10.0) ** 2
    gradient = fad.grad(lambda t: table[int(t)] * t, backend=backend)
    assert [gradient(t) for t in (1.5, 3.2, 9.9)] == [1, 9, 81] and gradient.cache_info().traces == 1


def test_paths_past_the_limit_are_interpreted_with_one_warning():
    def power(x, n):
        return math.prod([x] * n)

    gradient = fad.grad(power)
    built = lambda: gradient.cache_info().compiles + gradient.cache_info().disk_hits
    with pytest.warns(fad.PerformanceWarning, match=r"(?s)power.*\[x\] \* n.*a plain loop") as caught:
        for n in range(1, MAX_PATHS + 6):
            assert gradient(2.0, n) == n * 2.0 ** (n - 1)
    assert len(caught) == 1 and built() == MAX_PATHS
    for _ in range(STEADY + 2):
        assert gradient(2.0, 30) == 30 * 2.0**29
    assert built() == MAX_PATHS + 1


def test_a_branch_is_settled_before_any_write(backend):
    calls = []

    def function(x):
        x += 1
        calls.append(x[0])
        return 1.0 if x[0] % 2 else 2.0

    x, compiled = np.zeros(1), fad.jit(function, backend=backend)
    assert [compiled(x) for _ in range(4)] == [1, 2, 1, 2] and calls == [1, 2, 3, 4]


def guarded(attempt, error):
    def function(x):
        try:
            return attempt(x)
        except error:
            return -x

    return function


@pytest.mark.parametrize(
    ("attempt", "error", "good", "slope", "bad"),
    [
        (math.sqrt, ValueError, 4.0, 0.25, -1.0),
        (math.log, ValueError, 4.0, 0.25, 0.0),
        (math.exp, OverflowError, 0.0, 1.0, 1000.0),
        (lambda x: 1 / x, ZeroDivisionError, 2.0, -0.25, 0.0),
        (lambda x: x * np.arange(3.0)[int(x)], IndexError, 2.5, 2.0, 3.5),
        (lambda x: np.linalg.cholesky(x * np.eye(2))[0, 0], np.linalg.LinAlgError, 4.0, 0.25, -1.0),
    ],
)
def test_a_failure_at_run_time_reaches_its_handler(attempt, error, good, slope, bad, backend):
    gradient = fad.grad(guarded(attempt, error), backend=backend)
    assert [gradient(x) for x in (good, bad, good, bad)] == [slope, -1, slope, -1]
    assert gradient.cache_info().traces == 2
    unguarded = fad.grad(attempt, backend="numpy")
    unguarded(good)
    with pytest.raises(error):
        unguarded(bad)


def test_the_users_own_exceptions_hold_real_values(backend):
    def function(x):
        assert x < 10, f"{x:.1f} is too large"
        if x < 0:
            raise ValueError("negative", x)
        return x * x

    gradient = fad.grad(function, backend=backend)
    assert gradient(1.0) == 2
    with pytest.raises(ValueError) as caught:
        gradient(-2.0)
    assert_same(caught.value.args, ("negative", -2.0))
    with pytest.raises(AssertionError, match=r"11\.0 is too large"):
        gradient(11.0)


def test_a_handler_cannot_swallow_a_refusal():
    with pytest.raises(fad.UnsupportedError, match="nextafter"):
        fad.grad(guarded(lambda x: math.nextafter(x, 0.0), Exception))(1.0)


def test_a_tape_that_grows_too_long_points_to_scan(monkeypatch):
    def endless(x):
        while True:
            x = np.sin(x)

    monkeypatch.setattr(builder, "MAX_EQUATIONS", 500)
    with pytest.raises(fad.UnsupportedError, match=r"(?s)np.sin\(x\).*fad.scan"):
        fad.grad(endless)(1.0)


# ---- Python's numbers keep Python's rules

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, 2.675, 1e-300, 710.0, 1e300, math.inf, -math.inf, math.nan]
ONE = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt "
ONE += "fabs erf erfc gamma lgamma degrees radians isnan isinf isfinite modf"
TWO = "atan2 hypot pow fmod copysign log isclose"


def outcome(function, *args):
    try:
        return function(*args)
    except (ValueError, OverflowError, ZeroDivisionError) as error:
        return next(
            kind for kind in (ValueError, OverflowError, ZeroDivisionError) if isinstance(error, kind)
        )


@pytest.mark.parametrize(("name", "count"), [(n, 1) for n in ONE.split()] + [(n, 2) for n in TWO.split()])
def test_math_gives_pythons_values_and_errors(name, count):
    function = getattr(math, name)
    compiled = fad.jit(lambda *args: function(*args), backend="numpy")
    for args in np.stack(np.meshgrid(*[EDGES] * count), -1).reshape(-1, count).tolist():
        actual, expected = outcome(compiled, *args), outcome(function, *args)
        if isinstance(expected, type):
            assert actual is expected, args
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-15, err_msg=str(args))


NUMBERS = st.integers(-9, 9) | st.sampled_from([0.0, 0.5, -2.5, 3.0, 2.675, 0.125, 1e-3])
EXPRESSIONS = "a+b a-b a*b a/b a//b a%b abs(a)**b divmod(a,b) round(a) round(a,2) int(a) float(a) a<b a==b"


@pytest.mark.parametrize("expression", [*EXPRESSIONS.split(), "(a < b) is True", "a and b", "math.floor(a)"])
@settings(max_examples=20)
@given(NUMBERS, NUMBERS)
def test_arithmetic_on_python_numbers(expression, a, b):
    function = eval(f"lambda a, b: (type(v := {expression}), v)")
    actual, expected = outcome(fad.jit(function, backend="numpy"), a, b), outcome(function, a, b)
    if isinstance(expected, type):
        assert actual is expected
    else:
        assert actual[0] is expected[0] and actual[1] == pytest.approx(expected[1], rel=1e-14, abs=0)


@pytest.mark.parametrize(
    "measure",
    [lambda x: (x**7)[0, 0], lambda x: np.exp2(x)[0, 0], lambda x: np.sum(x, axis=0)[0]],
    ids=["as products", "as a power", "summed in another order"],
)
def test_a_branch_that_rounding_decides(measure, backend):
    """Native code, the simplified tape and a C-ordered copy each round differently from the trace."""

    def f(x, threshold):
        return 1.0 if measure(x) == threshold else 0.0

    compiled = fad.jit(f, backend=backend)
    for x in np.random.default_rng(0).random((20, 3, 50)):
        compiled.cache_clear()
        assert compiled(x.T, measure(x.T)) == 1


def heat(u, steps, every):
    total = 0.0
    for step in range(1, steps + 1):
        u = u + 0.1 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
        total = total + u @ u
        if hash(step) % every == 0 and not np.isfinite(u).all():  # a hash keeps the loop unrolled
            raise ValueError
    return math.sqrt(total)


@pytest.mark.parametrize("every", [1, 7, 60])
def test_a_branch_after_a_long_loop_keeps_few_of_its_arrays(every):
    u = np.linspace(0, 1, 2**17)
    tracemalloc.start()
    try:
        fad.jit(heat, static_argnums=(1, 2)).trace((u, 60, every), {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * u.nbytes  # of 400


def test_a_branch_at_every_step_repeats_little_work(monkeypatch):
    runs, step = [], Values.step
    monkeypatch.setattr(Values, "step", lambda self, equation: (runs.append(equation), step(self, equation)))
    fad.jit(heat, static_argnums=(1, 2)).trace((np.linspace(0, 1, 2**17), 100, 1), {})
    assert len(runs) < 3 * len(set(runs))
