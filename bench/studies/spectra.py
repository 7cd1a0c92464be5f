"""Times derivatives through eigh and the SVD at distinct values, which pay only for the test of the gaps."""

import time
import timeit

import numpy as np

import fad


def logarithm(a, weights):
    w, v = np.linalg.eigh(a)
    return np.sum(weights * ((v * np.log(w)[..., None, :]) @ v.mT))


def polar(a, weights):
    u, _, vt = np.linalg.svd(a)
    return np.sum(weights * (u @ vt))


def main():
    random = np.random.default_rng(0)
    print(f"{'function':10} {'shape':14} {'first call, s':>14} {'a call, us':>12}")
    for function in (logarithm, polar):
        for shape in [(3, 3), (20, 20), (200, 200), (1000, 3, 3)]:
            x, weights = random.normal(size=(2, *shape))
            a, gradient = x @ x.mT + np.eye(shape[-1]), fad.grad(function)
            timer = timeit.Timer(lambda: gradient(a, weights), timer=time.perf_counter)  # noqa: B023
            first = timer.timeit(1)
            number = max(1, int(0.01 / timer.timeit(1)))
            best = min(timer.repeat(60, number)) / number
            print(f"{function.__name__:10} {shape!s:14} {first:14.2f} {best * 1e6:12.2f}")


if __name__ == "__main__":
    with fad.options(disk_cache=False):  # so that a first call compiles
        main()
