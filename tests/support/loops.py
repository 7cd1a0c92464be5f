"""Data for small functions with loops, and their check against plain Python and central differences."""

import warnings

import numpy as np

import fad

N = 100
_rng = np.random.default_rng(0)
Y, U, OBS, XY = _rng.normal(size=N), _rng.random(N), _rng.integers(0, 3, N), _rng.normal(size=(N, 2))
T = np.linspace(0, 5, N)
P = np.array([0.5, 0.3, 1.2, 0.8])
_STEP = 1e-7 * np.array([0.3, -0.5, 0.7, 0.4])


class Cases:
    """Functions of `P`. Those that are `rolled` must also have no long loop that is not."""

    def __init__(self):
        self._functions, self.names = {}, []

    def right(self, f, is_rolled=False):
        self._functions[f.__name__] = f, is_rolled
        self.names.append(f.__name__)
        return f

    def rolled(self, f):
        return self.right(f, True)

    def check(self, name, capsys):
        f, is_rolled = self._functions[name]
        g = fad.value_and_grad(f, backend="numpy")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fad.GradientWarning)
            warnings.simplefilter("ignore", fad.PerformanceWarning)
            value, gradient = g(P.copy())
            printed = capsys.readouterr().out
            np.testing.assert_allclose(value, f(P.copy()), 1e-10)
            assert printed == capsys.readouterr().out
            np.testing.assert_allclose(gradient @ _STEP, (f(P + _STEP) - f(P - _STEP)) / 2, 1e-4, 1e-13)
            if is_rolled:
                reasons = {verdict.reason for verdict in g._variants[-1].loops}
                assert None in reasons and reasons <= {None, "it is short."}
                np.testing.assert_allclose(g(1.13 * P)[0], f(1.13 * P), 1e-10)
