"""odeint and solve_ivp."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import linalg
from scipy.integrate import ODEintWarning, odeint, solve_ivp

import fad
from tests.solvers.checks import COMPOSITIONS, check_composed, check_first, differences, some

exhaustive = pytest.mark.exhaustive
TIGHT = {"rtol": 1e-9, "atol": 1e-11}
TIMES = np.linspace(0, 2, 5)


def logistic(t, y, rate):
    return rate * t * y * (1 - y)


def closed(rate, start, t0, t):
    return 1 / (1 + (1 / start - 1) * np.exp(-rate * (t * t - t0 * t0) / 2))


def predators(t, y, p):
    prey, hunters = y
    return [prey * (p[0] - p[1] * hunters), hunters * (0.1 * prey - 0.4)]


def padded(p):
    """The rate, as a function of so many numbers that the adjoint is used."""
    wide = p[0] * np.ones(40)
    return lambda t, y: logistic(t, y, np.mean(wide))


@pytest.mark.parametrize("method", some(["RK23", "RK45", "DOP853"], ["RK45"]))
def test_an_explicit_method_takes_scipys_steps(method):
    f = lambda p: solve_ivp(predators, (0, 8), [10, 5], method, args=(p,), atol=[1e-6, 1e-5])
    p = np.array([1.1, 0.4])
    found, expected = fad.jit(f, backend="numpy")(p), f(p)
    assert type(found) is type(expected) and list(found) == list(expected)
    for name, value in expected.items():
        assert found[name] == (pytest.approx(value, rel=1e-9) if name in "ty" else value), name


@pytest.mark.parametrize("is_wide", some([False, True], [True]))
@pytest.mark.parametrize("method", some(["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"], ["RK45"]))
@pytest.mark.parametrize("way", some([1, -1], [-1]))
def test_by_the_parameters_the_start_and_the_times(method, is_wide, way):
    def f(p):
        times, slope = p[2] + way * p[3] * TIMES, padded(p) if is_wide else lambda t, y: logistic(t, y, p[0])
        return np.sum(solve_ivp(slope, (times[0], times[-1]), [p[1]], method, times, **TIGHT).y ** 2)

    check_first(f, lambda p: np.sum(closed(*p[:3], p[2] + way * p[3] * TIMES) ** 2), [1.5, 0.2, 0.3, 0.9])


@exhaustive
def test_odeint():
    def f(p):
        def slope(y, t, rate):
            x, z = y
            return [logistic(t, x, rate), -p[3] * z]

        return odeint(slope, [p[1], 1], np.array([0, 1, 1, 2]) + p[2], args=(p[0],)).sum()

    times = np.array([0, 1, 1, 2])
    g = check_first(
        f, lambda p: np.sum(closed(*p[:3], times + p[2]) + np.exp(-p[3] * times)), [1.5, 0.2, 0.3, 0.9]
    )
    for scale in (0.5, 2.0):
        g(scale * np.array([1.5, 0.2, 0.3, 1e5]))
    assert g.cache_info().compiles + g.cache_info().disk_hits == g.cache_info().traces == 1


@pytest.mark.parametrize("is_wide", some([False, True], [False]))
@pytest.mark.parametrize("how", some(COMPOSITIONS, ["forward over reverse", "vmap of grad"]))
def test_compositions(how, is_wide):
    def f(p):
        slope = padded(p) if is_wide else lambda t, y: logistic(t, y, p[0])
        return (
            solve_ivp(slope, (0, p[2]), [p[1]], "DOP853" if is_wide else "RK45", rtol=1e-7, atol=1e-9).y[
                0, -1
            ]
            ** 2
        )

    check_composed(
        f,
        lambda p: closed(p[0], p[1], 0, p[2]) ** 2,
        [1.5, 0.2, 1.1],
        how,
        backend="cpu" if is_wide else "numpy",
    )


@exhaustive
def test_a_stiff_state_is_right_between_the_steps_and_by_the_times():
    times = np.linspace(1, 9, 5)
    f = lambda t, k: odeint(lambda y, t: k * (np.cos(t) - y), 1.0, np.append(0, t))[1:, 0]
    values, slopes = fad.jit(lambda t, k: fad.jvp(lambda t: f(t, k), (t,), (np.ones(5),)))(times, 1e9)
    np.testing.assert_allclose(values, np.cos(times), atol=1e-7)
    np.testing.assert_allclose(slopes, -np.sin(times), atol=3e-6)


@exhaustive
def test_the_time_of_a_stiff_event_after_a_jump():
    def f(p):
        slope = lambda t, y: [p[0] if t < 1 else 2 * p[0], 1e7 * (y[0] ** 2 - y[1])]
        events = [lambda t, y: y[1] - p[1], lambda t, y: y[0] - p[1]]
        found = solve_ivp(slope, (0, 3), [0, 0], "BDF", events=events, rtol=1e-6, atol=1e-9)
        return found.t_events[1][0] + found.t_events[0][0]

    check_first(f, lambda p: 1 + (p[1] + np.sqrt(p[1])) / (2 * p[0]), [1, 3], 1e-4)


@exhaustive
def test_a_second_derivative_by_a_stiff_time_after_a_jump_is_warned_of():
    slope = lambda t, y: [1.0 if t < 1 else 2.0, 1e7 * (np.sin(y[0]) - y[1])]
    f = lambda end: solve_ivp(slope, (0, end), [0, 0], "BDF", rtol=1e-6, atol=1e-9).y[1, -1]
    with pytest.warns(fad.GradientWarning, match="second derivative by a time"):
        assert fad.jvp(fad.grad(f), (2.0,), (1.0,))[0] == pytest.approx(2 * np.cos(3), rel=1e-4)


@exhaustive
@pytest.mark.parametrize("how", COMPOSITIONS)
def test_compositions_of_a_stiff_odeint(how):
    def f(p):
        return odeint(lambda y, t, k: k * (np.cos(t) - y), p[1], [0, p[2]], (1e5 * p[0],))[-1, 0] * p[0]

    k = lambda p: 1e5 * p[0]
    exact = lambda p: p[0] * k(p) * (k(p) * np.cos(p[2]) + np.sin(p[2])) / (k(p) ** 2 + 1)
    check_composed(f, exact, [1.5, 0.2, 1.1], how, 1e-4)


@pytest.mark.parametrize("is_wide", some([False, True], [False]))
@pytest.mark.parametrize(
    ("method", "rate"),
    [
        ("RK45", 20),
        pytest.param("Radau", 1e6, marks=exhaustive),
        pytest.param("LSODA", 1e6, marks=exhaustive),
    ],
)
def test_the_error_falls_with_the_tolerance_at_rest(method, rate, is_wide):
    def f(p, rtol):
        forcing = p * np.ones(40 if is_wide else 1)
        slope = lambda t, y: np.mean(forcing - rate) * np.cos(t) + rate - rate * y
        return solve_ivp(slope, (0, 2), [1.0], method, rtol=rtol, atol=1e-3 * rtol).y[0, -1]

    g, expected = fad.grad(f), (rate * np.cos(2) + np.sin(2) - rate * np.exp(-2 * rate)) / (rate**2 + 1)
    for rtol in (1e-3, 1e-6, 1e-9):
        assert g(float(rate), rtol) == pytest.approx(expected, rel=10 * rtol, abs=1e-3 * rtol / rate)


@pytest.mark.parametrize(
    ("method", "width"),
    [("LSODA", 1), *(pytest.param(*x, marks=exhaustive) for x in [("BDF", 1), ("Radau", 20), ("LSODA", 20)])],
)
def test_robertsons_kinetics(method, width):
    def f(logs, method=method, rtol=1e-7):
        rates = np.exp(logs) * np.ones((width, 1))

        def slope(t, y):
            k = rates.mean(0)
            flows = np.array([k[0] * y[0], k[1] * y[1] * y[2], k[2] * y[1] ** 2])
            return np.array([[-1, 1, 0], [1, -1, -1], [0, 0, 1]]) @ flows

        y = solve_ivp(
            slope, (0, 1e5), [1, 0, 0], method, np.logspace(-3, 5, 9), rtol=rtol, atol=1e-6 * rtol
        ).y
        return np.sum(y[0] + 1e4 * y[1])

    logs = np.log([0.04, 1e4, 3e7])
    value, gradient = fad.value_and_grad(f)(logs)
    reference = lambda logs: f(logs, "LSODA", 1e-11)
    assert value == pytest.approx(reference(logs), rel=1e-6)
    np.testing.assert_allclose(gradient, differences(reference, logs), rtol=1e-4)


@exhaustive
def test_a_stiff_system_of_many_states():
    a = 1e3 * (np.eye(60, k=1) + np.eye(60, k=-1) - 2 * np.eye(60))
    f = lambda y0: odeint(lambda y, t: a @ y, y0, [0, 0.1, 1])[1:, 20].sum()
    np.testing.assert_allclose(
        fad.grad(f)(np.ones(60)), (linalg.expm(0.1 * a) + linalg.expm(a))[20], atol=1e-7
    )


def test_a_neural_ode():
    random = np.random.default_rng(0)
    params, direction = (
        {"a": random.normal(size=(400, 3)), "b": random.normal(size=(3, 400)) / 20} for _ in range(2)
    )
    f = lambda p: np.sum(
        solve_ivp(lambda t, y: p["b"] @ np.tanh(p["a"] @ y), (0, 2), np.ones(3), t_eval=TIMES, **TIGHT).y ** 2
    )
    gradient = fad.grad(f)(params)
    moved = lambda s: f({key: params[key] + s[0] * direction[key] for key in params})
    assert sum(np.sum(gradient[key] * direction[key]) for key in params) == pytest.approx(
        differences(moved, np.zeros(1), 1e-2)[0], rel=1e-5
    )


def fall(p, end=10.0, **options):
    def ground(t, y):
        return y[0]

    ground.terminal, ground.direction = True, -1
    return solve_ivp(lambda t, y: [y[1], -p[1]], (0, end), [p[0], 0], events=ground, **options)


landing = lambda p: np.sqrt(2 * p[0] / p[1])
USES = {
    "the time": (lambda p: fall(p).t_events[0][0], landing),
    "the last time": (lambda p: fall(p).t[-1], landing),
    "the state": (lambda p: fall(p).y_events[0][-1, 1], lambda p: -p[1] * landing(p)),
    "the last state": (lambda p: fall(p).y.T[-1][1], lambda p: -p[1] * landing(p)),
    "no event": (lambda p: fall(p, 1.0).y[0][-1] + fall(p, 1.0).t_events[0].size, lambda p: p[0] - p[1] / 2),
    "the times before it": (lambda p: fall(p, t_eval=[0.5, 1, 5]).y[1].sum(), lambda p: -1.5 * p[1]),
    "every step": (lambda p: np.trapezoid(fall(p).y[1], fall(p).t), lambda p: -p[0]),
    "dense output": (
        lambda p: fall(p, dense_output=True).sol([1, p[0] / 20])[1] @ [1, 2],
        lambda p: -p[1] * (1 + p[0] / 10),
    ),
}


@pytest.mark.parametrize("name", some(USES, ["the time", "the times before it", "dense output"]))
def test_a_fall(name):
    g = check_first(*USES[name], [10, 9.81], backend="numpy")
    g(np.array([10.1, 9.8]))
    assert g.cache_info().traces == 1


@pytest.mark.parametrize("how", some(COMPOSITIONS, []))
def test_compositions_of_an_event(how):
    check_composed(*USES["the time"], [10, 9.81], how, backend="numpy")


@exhaustive
def test_several_events():
    def f(p):
        rising, third = (lambda t, y: y[0]), (lambda t, y: y[1] - 0.5)
        rising.direction, third.terminal = 1, 41
        found = solve_ivp(
            lambda t, y: [p[0] * y[1], -p[0] * y[0]],
            (0, 100),
            [0, 1],
            "DOP853",
            events=[rising, third],
            **TIGHT,
        )
        assert found.status == 1 and found.message == "A termination event occurred."
        return found.t_events[0].sum() + found.t_events[1][-1]

    check_first(f, lambda p: np.pi * (20 * 21 + 40 + 1 / 3) / p[0], [3])


def test_a_failure_is_reported_as_scipy_does():
    def f(p):
        found = solve_ivp(lambda t, y: p * y * y, (0, 2), [1.0], t_eval=TIMES)
        return found.y.sum(), (found.status, found.success, found.message, found.t)

    g = fad.value_and_grad(f, has_aux=True)
    assert g(0.1)[0][1][:2] == (0, True)
    with pytest.warns(fad.GradientWarning, match="solve_ivp has failed"):
        (value, report), slope = g(0.9)
    assert np.isnan(slope) and value == pytest.approx(f(0.9)[0]) and report[:3] == f(0.9)[1][:3]
    np.testing.assert_array_equal(report[3], TIMES[:3])


@exhaustive
def test_a_failure_in_a_lane():
    def f(p, is_careful):
        found = solve_ivp(lambda t, y: p * y * y, (0, 2), [1.0], **TIGHT)
        return fad.cond(found.success | (not is_careful), lambda: found.y[0, -1], lambda: -p)

    rates = np.array([0.25, 0.9])
    np.testing.assert_allclose(fad.vmap(fad.grad(lambda p: f(p, True)))(rates), [8, -1])
    with pytest.raises(fad.SolverError, match="Required step size"):
        fad.vmap(lambda p: f(p, False))(rates)


@exhaustive
def test_odeint_warns_of_a_failure():
    g = fad.value_and_grad(
        lambda p: odeint(lambda y, t: p * y * y, 1.0, TIMES, hmax=0.5, tcrit=[0.7], full_output=True)[0].sum()
    )
    assert g(0.1)[0] == pytest.approx(np.sum(1 / (1 - 0.1 * TIMES)))
    with pytest.warns(fad.GradientWarning, match="odeint has failed"), pytest.warns(ODEintWarning):
        assert np.isnan(g(0.9)).all()


def test_a_jump_that_moves_is_warned_of():
    def f(p):
        return solve_ivp(lambda t, y: (p[1] if t < p[0] else 0.0) - y, (0, 2), [0.0]).y[0, -1]

    with pytest.warns(fad.GradientWarning, match="jumps"):
        fad.grad(f)(np.array([0.7, 1.0]))


@exhaustive
def test_a_fixed_jump_and_a_kink_are_right():
    def f(p):
        slope = lambda t, y: [p[0] if t < 1 else 0.0, y[0] - p[1] if y[0] > p[1] else 0.0]
        return solve_ivp(slope, (0, 2), [0.0, 0.0], **TIGHT).y[1, -1]

    check_first(f, lambda p: (p[0] - p[1]) * (1 + (1 - p[1] / p[0]) / 2), [2, 0.5], 1e-5)


def test_a_complex_state():
    f = lambda p: solve_ivp(lambda t, z: (1j * p[0] - p[1]) * z, (0, 1), [1 + 0j], rtol=1e-7).y[0, -1].imag
    check_first(f, lambda p: np.sin(p[0]) * np.exp(-p[1]), [2, 0.5], 1e-5, "numpy")


@dataclasses.dataclass
class Model:
    rate: float

    def __call__(self, t, y, other):
        return -self.rate * other.rate * y


def test_objects_are_watched():
    model, other = Model(1.0), Model(2.0)
    g = fad.grad(
        lambda y0: solve_ivp(model, (0, 1), y0, args=(other,), vectorized=True, rtol=1e-6).y[0, -1],
        backend="numpy",
    )
    for model.rate in (1.0, 0.5):
        assert g(np.ones(1)) == pytest.approx(np.exp(-2 * model.rate), rel=1e-4)
    assert g.cache_info().traces == 1


@pytest.mark.parametrize(
    "options",
    [
        {"method": "Euler"},
        {"t_eval": [0, 3]},
        {"t_eval": [1, 0.5]},
        {"atol": [1, 1]},
        {"atol": -1},
        {"max_step": 0},
        {"first_step": 5},
    ],
)
def test_bad_arguments_are_scipys_errors(options):
    f = lambda p: solve_ivp(lambda t, y: -y, (0, p), [1.0], **options).y[0, -1]
    with pytest.raises(ValueError) as expected:
        f(2.0)
    with pytest.raises(ValueError, match=str(expected.value)[:20]):
        fad.jit(f, backend="numpy")(2.0)


def test_scipys_warnings():
    with pytest.warns(UserWarning, match="no effect for a chosen solver: `jac`"):
        fad.jit(lambda p: solve_ivp(lambda t, y: -y, (0, 1), [p], jac=[[-1]]).y[0, -1], backend="numpy")(1.0)


@exhaustive
def test_the_number_of_steps_may_vary():
    def f(p):
        found = solve_ivp(
            lambda t, y: [y[1], -p * p * y[0]], (0, 10), [0, 1], events=lambda t, y: y[1], rtol=1e-6
        )
        return np.trapezoid(found.y[1] ** 2 + (p * found.y[0]) ** 2, found.t) + found.t_events[0].sum()

    g = fad.value_and_grad(f)
    for p in np.linspace(1.2, 1.9, 30):
        turns = np.arange(0.5, 10 * p / np.pi).sum() * np.pi
        np.testing.assert_allclose(g(p), [f(p), -turns / p**2], rtol=1e-3)
    assert g.cache_info().traces <= 8


@exhaustive
def test_nothing_is_computed_beyond_a_terminal_event():
    def f(p):
        low = lambda t, y: y[0] - 1
        low.terminal = True
        tank = lambda t, y: -p[0] * math.sqrt(y[0])
        return solve_ivp(tank, (0, np.inf), [p[1]], events=low, max_step=0.1, rtol=1e-7).t[-1]

    check_first(f, lambda p: 2 * (np.sqrt(p[1]) - 1) / p[0], [2, 4], backend="numpy")


@exhaustive
@pytest.mark.filterwarnings("ignore::fad.PerformanceWarning")
def test_a_function_with_no_compiled_form_is_unrolled_with_a_warning():
    def f(p):
        calls = []
        return solve_ivp(lambda t, y: calls.append(t) or -p * y, (0, 1), [1.0]).y[0, -1]

    with pytest.warns(fad.GradientWarning, match=r"(?s)unrolled.*calls"):
        assert fad.grad(f, backend="numpy")(1.0) == pytest.approx(-np.exp(-1), rel=1e-2)
