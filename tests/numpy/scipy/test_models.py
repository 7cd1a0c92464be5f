"""Three models in plain NumPy and SciPy, fitted by scipy.optimize with fad's gradients."""

import numpy as np
from scipy import linalg, optimize, special, stats

import fad


def fitted(loss, start, *data):
    """The minimum, once the gradient agrees with differences of the plain function."""
    function = fad.value_and_grad(loss)
    value, gradient = function(start, *data)
    steps = 1e-6 * np.eye(len(start))
    expected = [(loss(start + step, *data) - loss(start - step, *data)) / 2e-6 for step in steps]
    np.testing.assert_allclose(value, loss(start, *data), rtol=1e-11)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)
    result = optimize.minimize(function, start, args=data, jac=True, method="L-BFGS-B")
    assert result.success and function.cache_info().traces == 1
    return result.x


def test_gaussian_process():
    def kernel(theta, x):
        length, signal, noise = np.exp(theta)
        return signal * np.exp(-0.5 * (np.subtract.outer(x, x) / length) ** 2) + noise * np.eye(len(x))

    def loss(theta, x, y):
        factor = linalg.cho_factor(kernel(theta, x), lower=True)
        return 0.5 * y @ linalg.cho_solve(factor, y) + np.sum(np.log(np.diag(factor[0])))

    random = np.random.default_rng(0)
    x = random.uniform(0, 20, 120)
    y = np.linalg.cholesky(kernel(np.log([1.5, 2, 0.05]), x)) @ random.normal(size=120)
    length, _, noise = np.exp(fitted(loss, np.zeros(3), x, y))
    np.testing.assert_allclose([length, noise], [1.5, 0.05], rtol=0.3)


def test_kalman_filter():
    move = np.eye(4) + 0.5 * np.eye(4, k=2)  # two positions and their velocities
    observe = np.eye(2, 4)

    def loss(theta, ys):
        process, noise = np.exp(theta[0]) * np.eye(4), np.diag(np.exp(theta[1:]))

        def step(state, y):
            mean, cov = move @ state[0], move @ state[1] @ move.T + process
            spread = observe @ cov @ observe.T + noise
            gain = np.linalg.solve(spread, observe @ cov).T
            density = stats.multivariate_normal.logpdf(y, observe @ mean, spread)
            return (mean + gain @ (y - observe @ mean), cov - gain @ spread @ gain.T), density

        return -np.sum(fad.scan(step, (np.zeros(4), np.eye(4)), ys)[1])

    random, state, ys = np.random.default_rng(0), np.zeros(4), []
    for _ in range(400):
        state = move @ state + np.sqrt(0.1) * random.normal(size=4)
        ys.append(observe @ state + np.sqrt([0.5, 2]) * random.normal(size=2))
    np.testing.assert_allclose(np.exp(fitted(loss, np.zeros(3), np.array(ys))), [0.1, 0.5, 2], rtol=0.3)


def test_gaussian_mixture():
    def loss(theta, x):
        parts = theta.reshape(2, 6)
        densities = []
        for _, *mean, a, b, c in parts:
            root = np.array([[np.exp(a), 0], [b, np.exp(c)]])
            densities.append(stats.multivariate_normal(mean, root @ root.T).logpdf(x))
        return -np.sum(
            special.logsumexp(np.column_stack(densities) + special.log_softmax(parts[:, 0]), axis=1)
        )

    random = np.random.default_rng(0)
    groups = [random.normal(size=(300, 2)) @ [[1, 0.5], [0, 0.7]] - 6, random.normal(size=(100, 2)) + 6]
    start = np.array([0, -4, -4, 0.5, 0, 0.5, 0, 4, 4, 0.5, 0, 0.5])
    parts = fitted(loss, start, np.concatenate(groups)).reshape(2, 6)
    # The groups lie so far apart that the best fit is each one's own share, mean and covariance.
    np.testing.assert_allclose(special.softmax(parts[:, 0]), [0.75, 0.25], atol=1e-3)
    for (_, *mean, a, b, c), group in zip(parts, groups, strict=True):
        np.testing.assert_allclose(mean, group.mean(0), atol=1e-3)
        root = np.linalg.cholesky(np.cov(group.T, bias=True))
        np.testing.assert_allclose([np.exp(a), b, np.exp(c)], root[np.tril_indices(2)], atol=1e-3)
