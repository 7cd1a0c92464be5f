"""Python's loops and branches: what is rolled gives the plain function's values, errors and effects."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import random
import types

import numpy as np
import pytest

import fad
from tests.fuzz.python_programs import check_program

N = 80
X = np.random.default_rng(0).normal(size=N)
ROLLED, UNROLLED = [], []
Point = collections.namedtuple("Point", "x v")


def rolled(f):
    ROLLED.append(f)
    return f


def unrolled(f):
    UNROLLED.append(f)
    return f


def loops_of(f, *args):
    return [note for note in fad.explain(fad.jit(f, backend="numpy"), *args).notes if "The loop at" in note]


def assert_like_plain(f, backend="numpy"):
    g, direction = fad.value_and_grad(f, backend=backend), np.cos(np.arange(N))
    for x in (X, X[::-1] * 0.9):
        value, gradient = g(x.copy())
        np.testing.assert_allclose(value, f(x.copy()), 1e-11)
        slope = (f(x + 1e-7 * direction) - f(x - 1e-7 * direction)) / 2e-7
        np.testing.assert_allclose(gradient @ direction, slope, 2e-5, 1e-6)


@rolled
def leaving_in_every_way(x):
    total = 0
    for i, value in enumerate(x):
        if value < -1 or 0.2 < value < 0.3:
            continue
        elif value > 1.9 and i > 50:
            break
        if total > 40:
            return -total
        total += value * value if i % 3 else -value
    else:
        total *= 2
    return total + i


@rolled
def while_with_continue(x):
    i, total = 0, 0.0
    while i < N and not total > 30:
        i += 1
        if x[i - 1] < 0:
            continue
        total += math.sqrt(x[i - 1])
    return total


@rolled
def first_step_differs(x):
    previous, total = None, 0
    for value in x:
        if previous is not None:
            total = total + (value - previous) * x[:3]
        previous = value
    return np.sum(total**2)


@rolled
def comprehensions(x):
    squares = [value * value for value in x]
    rows = [[a * b for b in x[:9]] for a in x]
    best = max(abs(a - b) for a, b in zip(x, squares, strict=True))
    return (
        sum(squares) + np.sum(np.array(rows) ** 2) + best + sum(v for v in x if v > 0) + any(v > 2 for v in x)
    )


@rolled
def filtered_list(x):
    kept = [value for value in x if value > 0]
    return np.sum(np.array(kept) ** 2) / len(kept)


@rolled
def trajectory_of_arrays_and_pairs(x):
    state, path, pairs = x[:3], [x[:3]], []
    for t in range(N):
        state = np.sin(state + x[t]) + 0.1 * path[-1]
        path.append(state)
        pairs.append((t, state[0]))
    return (
        np.sum(np.array(path) ** 2)
        + np.sum(np.vstack(path) * np.stack(path, 1).T)
        + np.concatenate(path)[9]
        + np.array(pairs)[:, 1] @ x
        + pairs[7][1]
    )


@rolled
def list_of_unknown_length(x):
    values, y = [], 5 + x[0] ** 2
    while y > 0.1:
        y *= 0.99
        values.append(y)
    return np.mean(values)


@rolled
def list_as_table(x):
    best = [0.0] * (N + 1)
    for i in range(N):
        best[i + 1] = max(best[i], best[i - 1] + x[i]) if i else x[0]
    return best[-1]


@rolled
def lists_of_lists(x):
    small, cost = [[0.5 * i + j for j in range(3)] for i in range(N)], [[0.0] * 21 for _ in range(N + 1)]
    weights = [[math.sin(i * j) for j in range(20)] for i in range(N)]
    for i in range(N):
        for j in range(20):
            cost[i + 1][j + 1] = min(cost[i][j], cost[i][j + 1]) + (x[i] - weights[i][j]) ** 2
        small[i][1] += x[i] * sum(weights[i])
    return cost[-1][-1] + np.sum(np.array(cost)) + np.sum(np.array(small) ** 2)


@rolled
def lists_of_data(x):
    total, weights, edges = 0.0, [0.1 * k for k in range(N)], [(k, (7 * k) % N) for k in range(N)]
    for w, (a, b) in zip(reversed(weights), edges, strict=True):
        total += w * x[a] * x[b]
    return total


@rolled
def grids(x):
    total = 0.0
    for i, j in itertools.product(range(9), repeat=2):
        total += x[i] * x[j] ** 2 * (-1) ** j
    for i, j in np.ndindex(8, 10):
        total += x[10 * i + j] * min(i, j)
    return total


@dataclasses.dataclass
class Spring:
    stiffness: float
    state: Point

    def push(self, force):
        x, v = self.state
        self.state = Point(x + 0.1 * v, v + 0.1 * (force - self.stiffness * x))


class Damped(Spring):
    def push(self, force):
        if self.state.v > 0:
            force = force - self.state.v
        super().push(force)


@rolled
def state_everywhere(x):
    spring, counts, delay = Damped(x[0] ** 2, Point(0.0, 0.0)), {"up": 0}, collections.deque([0.0] * 3, 3)
    energy = 0

    def add(part):
        nonlocal energy
        energy += part

    for force in x:
        delay.append(force)
        spring.push(delay[0])
        counts["up"] += force > 0
        add(spring.state.x**2)
    return energy * counts["up"]


@rolled
def buffers_that_trade_names(x):
    first, second = x.copy(), np.zeros(N)
    a, b = first, second
    for _ in range(41):
        b[1:] = np.sin(a[:-1])
        a, b = b, a
    a[0] = 3
    return first @ x + 2 * np.sum(second)


@rolled
def best_so_far(x):
    best, value, point = x[:2], 0.0, x[:2]
    for t in range(N):
        point = np.sin(point + x[t])
        if point.sum() > value:
            best, value = point, point.sum()
    return best @ best


@rolled
def seeded_draws(x):
    rng, y = np.random.default_rng(1), 0.0
    for value in x:
        y = 0.9 * y + value * rng.normal()
        for _ in range(6):
            y += 0.01 * rng.integers(5) + 0.01 * rng.normal(y, 1, 2).sum()
    return y + rng.random()


@rolled
def assigned_on_some_paths(x):
    total = 0.0
    for value in x:
        if value > 0:
            root = math.sqrt(value)
        if value > 0.5:
            total += root
    return total


@rolled
def inside_with_and_try(x):
    total = 0.0
    with np.errstate(all="ignore"):
        for value in x:
            try:
                total += value**2
            finally:
                total *= 0.99
    return total


@rolled
def arm_that_cannot_be_traced(x):
    total = 0.0
    for value in np.tile(x, 13):
        if value > 100:
            total += float(str(value)[::-1])
        total += value**2
    return total


@rolled
def leaving_a_with_block_early(x):
    total = 0.0
    for value in x:
        with np.errstate(all="ignore"):
            if value > 1:
                continue
            if total > 25:
                return -total
            total += value**2
    return total


@unrolled
def leaving_a_manager_of_its_own_early(x):
    exits, total = [], 0.0

    @contextlib.contextmanager
    def counted():
        yield
        exits.append(1.0)

    for value in x:
        with counted():
            if value > 1:
                continue
            total += value * len(exits)
    return total


@unrolled
def rows_that_are_one_list(x):
    table = [[0.0] * 2] * N
    for i in range(N):
        table[i][0] += x[i]
    return table[3][0] ** 2


@unrolled
def list_that_a_tuple_holds(x):
    items, total = [], 0.0
    held = (items,)
    for value in x:
        items.append(value)
        total += len(held[0]) * value
    return total


@unrolled
def leaving_a_generator_early(x):
    total = 0.0
    for value in x:
        for edge in itertools.count(-2.0):
            if edge > value:
                break
        total += edge * value
    return total


@rolled
def attribute_of_a_function(x):
    def counted(value):
        counted.calls += 1
        return value * counted.calls

    counted.calls = 0
    return sum(counted(value) for value in x)


@unrolled
def shrinking_array(x):
    y = np.append(x, 1.0)
    for value in x:
        y = y[1:] + value * y[0] / 2
    return y.sum()


@unrolled
def one_array_appended_again_and_again(x):
    state, path = np.zeros(2), []
    for value in x:
        state += value
        path.append(state)
    return np.sum(np.array(path) ** 2)


@unrolled
def alias_that_depends_on_values(x):
    a, b = x.copy(), x.copy()
    chosen = a
    for value in x:
        chosen = a if value > 0 else b
    chosen[0] = 10
    return a @ x


@unrolled
def iterator_with_a_name(x):
    items, total = iter(x), 0.0
    for value in items:
        total += value * next(items)
    return total


@unrolled
def generator_advanced_by_a_builtin(x):
    items, total = (2.0 * k for k in itertools.count()), 0.0
    for value in x:
        total += value * list(itertools.islice(items, 2))[1]
    return total


@unrolled
def integers_beyond_64_bits(x):
    total, product = 0.0, 1
    for k in range(1, N):
        product *= k
        total += x[k] / float(product)
    return total


@unrolled
def names_made_of_the_counter(x):
    weights, total = {f"w{k}": 0.1 * k for k in range(N)}, 0.0
    for k in range(N):
        total += weights[f"w{k}"] * x[k]
    return total


@unrolled
def errors_that_are_caught(x):
    total = 0.0
    for value in x:
        try:
            total += math.log(value)
        except ValueError:
            total -= value
    return total


@pytest.mark.parametrize("f", ROLLED)
def test_rolled(f):
    assert_like_plain(f)
    assert len(fad.explain(fad.jit(f, backend="numpy"), X).tape.splitlines()) < 250
    assert any("is rolled" in note for note in loops_of(f, X))


@pytest.mark.parametrize("f", UNROLLED)
def test_what_cannot_be_rolled_is_still_right(f):
    assert_like_plain(f)


@pytest.mark.parametrize("f", [leaving_in_every_way, list_of_unknown_length, trajectory_of_arrays_and_pairs])
def test_compiled(f):
    assert_like_plain(f, "cpu")


def test_explain_says_why_a_loop_is_unrolled():
    (note,) = loops_of(shrinking_array, X)
    assert "is unrolled, because `y` holds float64[" in note and "test_rolling.py" in note


def test_a_long_loop_that_cannot_be_rolled_names_the_line():
    def f(x):
        seen, total = {}, 0.0
        for k in range(10**7):
            seen[str(k)] = total = np.sin(total * x) + x
        return total

    with pytest.raises(
        fad.UnsupportedError, match=r"(?s)cannot be compiled as a loop.*seen\[str\(k\)\] = total"
    ):
        fad.grad(f)(1.0)


def test_prints_and_appends_come_in_order(capsys, backend):
    kept = ["old"]

    def f(x):
        total = 0.0
        kept.append("before")
        for k, value in enumerate(x):
            total += value
            if k % 20 == 0:
                print(f"{k:3d}: {total:.4f}", value > 0, "%.2f" % value)  # noqa: UP031
                kept.append((k, x[:2] * k))
        print("end")
        kept.append("after")
        return total

    f(X)
    expected, kept[:] = (capsys.readouterr().out, repr(kept)), ["old"]
    g = fad.grad(f, backend=backend)
    for _ in range(2):
        g(X)
        assert (capsys.readouterr().out, repr(kept)) == expected
        kept[:] = ["old"]
    assert g.cache_info().traces == 1 and all("is rolled" in note for note in loops_of(f, X))


def test_captured_state_is_carried():
    state = types.SimpleNamespace(level=np.float64(0), steps=0, history=np.zeros(N))

    def f(x):
        for value in x:
            state.level = 0.5 * state.level + value
            state.history[state.steps % N] = state.level
            state.steps += 1
        return state.level

    g = fad.jit(f)
    g(X), g(X)
    found = state.level, state.steps, state.history.copy()
    state.level, state.steps = 0.0, 0
    f(X), f(X)
    np.testing.assert_allclose(np.hstack(found), np.hstack([state.level, state.steps, state.history]))
    assert g.cache_info().traces == 1 and "is rolled" in loops_of(f, X)[0]


class Unstable(Exception):
    pass


def failing(x, limit):
    total = 0.0
    for k in range(len(x)):
        if x[k] == 7:
            raise AssertionError("seven")
        if x[k] > limit:
            raise Unstable(f"step {k}: {x[k]:.1f}")
        total += math.log(x[k] + 5) + x[k + (x[k] == 3) * len(x)]
    return total


@pytest.mark.parametrize("n", [N, 100_000])
@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (7, AssertionError, "seven"),
        (9, Unstable, "step 33: 9.0"),
        (-6, ValueError, "math|positive"),
        (3, IndexError, "bounds"),
    ],
)
def test_errors_are_pythons(n, value, kind, text):
    x, g = np.zeros(n), failing_gradient()
    x[33] = value
    with pytest.raises(kind, match=text) as caught:
        g(x, 8.0)
    shown = "".join(
        [
            str(caught.value),
            *getattr(caught.value, "__notes__", ()),
            *(str(e.path) for e in caught.traceback[2:]),
        ]
    )
    assert "test_rolling.py" in shown
    np.testing.assert_allclose(g(np.zeros(n), 8.0), 1.2)


@functools.cache
def failing_gradient():
    return fad.grad(failing)


def test_a_python_number_still_raises_where_paths_mix_it_with_numpys():
    def f(x):
        total = 0.0
        for value in x:
            divisor = value if value > -2 else 0.0
            total += 1 / divisor
        return total

    with pytest.raises(ZeroDivisionError):
        fad.jit(f)(np.arange(-3.0, 50_000))


@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_draws_from_a_captured_generator_go_on_from_call_to_call(make):
    def walk(rng):
        def f(x):
            y = 0.0
            for value in x:
                y = 0.5 * y + value * rng.random()
            return y

        return f

    g, plain = fad.jit(walk(make(1))), walk(make(1))
    np.testing.assert_allclose([g(X), g(X)], [plain(X), plain(X)])
    assert g.cache_info().compiles <= 1 and "is rolled" in loops_of(plain, X)[0]


def test_many_paths_get_compiled_branches():
    def f(x):
        y = x[0]
        for k in range(4):
            y = np.sin(y) if x[k] > 0 else y * 2
        return y + 1 if x[4] > 0 or x[5] > 1 else y

    g = fad.jit(f)
    for x in np.random.default_rng(0).normal(size=(60, 6)):
        np.testing.assert_allclose(g(x), f(x))
    assert g.cache_info().traces <= 5


def test_branches_and_loops_under_vmap_and_in_scan():
    def halvings(y):
        steps = 0
        while y > 1:
            y, steps = y / 2, steps + 1
        return y if steps % 2 else -y

    x, expected = np.exp(2 * X), [halvings(y) for y in np.exp(2 * X)]
    np.testing.assert_allclose(fad.vmap(halvings)(x), expected)
    np.testing.assert_allclose(
        fad.jit(lambda x: fad.scan(lambda c, y: (c, halvings(y)), 0.0, x)[1])(x), expected
    )


def test_a_count_that_keeps_changing_is_not_compiled_each_time():
    def f(x, steps):
        for _ in range(steps):
            x = np.sin(x)
        return x

    g = fad.jit(f)
    for steps in range(100, 120):
        np.testing.assert_allclose(g(X, steps), f(X, steps))
    assert g.cache_info().compiles <= 4


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    check_program(seed)
