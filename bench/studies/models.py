"""Times the value and gradient of three statistical models, in fad and in JAX.

    python -m bench.studies.models [NAME ...]

Each model is one function for both tools, given their modules. Each tool runs in a process of its
own, in float64, and the answers are compared before any time is reported.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import numpy as np

SECONDS = 1.0  # of timed calls for each model, tool and round
ROUNDS = 3  # the tools take turns, so that a busy spell does not fall on one of them


def gaussian_process(tool, n):
    """The marginal likelihood of a squared-exponential kernel with a length for each of three inputs."""
    xp = tool.numpy

    def loss(theta, x, y):
        scaled = x / xp.exp(theta[:3])
        distances = xp.sum((scaled[:, None] - scaled[None]) ** 2, axis=-1)
        kernel = xp.exp(theta[3] - distances / 2) + xp.exp(theta[4]) * xp.eye(n)
        factor = xp.linalg.cholesky(kernel)
        return y @ tool.linalg.cho_solve((factor, True), y) / 2 + xp.sum(xp.log(xp.diag(factor)))

    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (n, 3))
    return loss, (np.array([0.0, 0.2, 0.4, 0, -2]), x, np.sin(x).sum(1) + 0.1 * random.normal(size=n))


def kalman_filter(tool, states, outputs, steps):
    """The likelihood of a linear Gaussian system, by its transition matrix and its noise variances."""
    xp = tool.numpy

    def loss(theta, observe, ys):
        move = theta[: states**2].reshape(states, states)
        process, noise = xp.diag(xp.exp(theta[states**2 : -outputs])), xp.diag(xp.exp(theta[-outputs:]))

        def step(carry, y):
            mean, cov = move @ carry[0], move @ carry[1] @ move.T + process
            error, spread = y - observe @ mean, observe @ cov @ observe.T + noise
            gain = xp.linalg.solve(spread, observe @ cov).T
            surprise = error @ xp.linalg.solve(spread, error) + xp.linalg.slogdet(spread)[1]
            return (mean + gain @ error, cov - gain @ observe @ cov), surprise / 2

        return xp.sum(tool.scan(step, (xp.zeros(states), xp.eye(states)), ys)[1])

    random = np.random.default_rng(0)
    move = 0.8 * np.eye(states) + 0.03 * random.normal(size=(states, states))
    theta = np.concatenate([move.ravel(), np.full(states + outputs, -1.0)])
    return loss, (theta, random.normal(size=(outputs, states)), random.normal(size=(steps, outputs)))


def mixture(tool, points, components, dimensions):
    """The likelihood of a Gaussian mixture with full covariances."""
    xp = tool.numpy

    def loss(theta, x):
        parts = theta.reshape(components, -1)
        means, roots = (
            parts[:, 1 : 1 + dimensions],
            parts[:, 1 + dimensions :].reshape(-1, dimensions, dimensions),
        )
        densities = [
            tool.stats.multivariate_normal.logpdf(x, mean, root @ root.T + xp.eye(dimensions))
            for mean, root in zip(means, roots, strict=True)
        ]
        joint = xp.stack(densities) + tool.special.log_softmax(parts[:, 0])[:, None]
        return -xp.sum(tool.special.logsumexp(joint, axis=0))

    random = np.random.default_rng(0)
    theta = random.normal(size=components * (1 + dimensions + dimensions**2))
    return loss, (theta, 2 * random.normal(size=(points, dimensions)))


MODELS = {
    "gp-50": functools.partial(gaussian_process, n=50),
    "gp-200": functools.partial(gaussian_process, n=200),
    "gp-1000": functools.partial(gaussian_process, n=1000),
    "kalman-4x2": functools.partial(kalman_filter, states=4, outputs=2, steps=1000),
    "kalman-12x6": functools.partial(kalman_filter, states=12, outputs=6, steps=1000),
    "mixture-2d": functools.partial(mixture, points=10_000, components=5, dimensions=2),
    "mixture-10d": functools.partial(mixture, points=10_000, components=5, dimensions=10),
}


def load_fad():
    from scipy import linalg, special, stats

    import fad

    return SimpleNamespace(
        numpy=np, linalg=linalg, special=special, stats=stats, scan=fad.scan,
        compiled=fad.value_and_grad, place=lambda x: x, wait=lambda x: x,
    )  # fmt: skip


def load_jax():
    import jax
    from jax.scipy import linalg, special, stats

    jax.config.update("jax_enable_x64", True)
    return SimpleNamespace(
        numpy=jax.numpy, linalg=linalg, special=special, stats=stats, scan=jax.lax.scan,
        compiled=lambda f: jax.jit(jax.value_and_grad(f)), place=jax.device_put, wait=jax.block_until_ready,
    )  # fmt: skip


TOOLS = {"fad": load_fad, "jax": load_jax}


def measure(tool, name):
    loss, arguments = MODELS[name](tool)
    function, arguments = tool.compiled(loss), [tool.place(x) for x in arguments]
    start = time.perf_counter()
    value, gradient = tool.wait(function(*arguments))
    first, times = time.perf_counter() - start, []
    while sum(times) < SECONDS or len(times) < 5:
        start = time.perf_counter()
        tool.wait(function(*arguments))
        times.append(time.perf_counter() - start)
    return {
        "answer": [float(value), *map(float, gradient)],
        "first": first,
        "median": statistics.median(times),
        "least": min(times),
    }


def in_process(tool, name):
    command = [sys.executable, "-m", "bench.studies.models", "--tool", tool, name]
    with tempfile.TemporaryDirectory() as cache:  # empty, so that the first call compiles
        environment = {**os.environ, "FAD_CACHE_DIR": cache}
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)


def main(names):
    print(
        f"{'model':<12} {'fad, us':>10} {'JAX, us':>10} {'JAX / fad':>10} {'of minima':>10} {'first calls, s':>16}"
    )
    for name in names or MODELS:
        rounds = [[in_process(tool, name) for tool in TOOLS] for _ in range(ROUNDS)]
        ours, theirs = (np.array(result["answer"]) for result in rounds[0])
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9 * np.abs(theirs).max(), err_msg=name)
        fad, jax = (1e6 * statistics.median(r["median"] for r in runs) for runs in zip(*rounds, strict=True))
        least = [min(r["least"] for r in runs) for runs in zip(*rounds, strict=True)]
        ratios = f"{jax / fad:>10.2f} {least[1] / least[0]:>10.2f}"
        firsts = " and ".join(f"{result['first']:.1f}" for result in rounds[0])
        print(f"{name:<12} {fad:>10.0f} {jax:>10.0f} {ratios} {firsts:>16}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--tool"]:
        print(json.dumps(measure(TOOLS[sys.argv[2]](), sys.argv[3])))
    else:
        main(sys.argv[1:])
