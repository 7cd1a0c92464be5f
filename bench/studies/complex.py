"""Times value and gradient of two complex programs beside JAX and PyTorch: `python -m bench.studies.complex`."""

import argparse
import importlib.util
import time
import timeit

import numpy as np
import scipy.linalg

import fad

STEPS, SIDE = 200, 256


def phase_retrieval(xp, phase, aperture, measured):
    intensity = abs(xp.fft.fft2(aperture * xp.exp(1j * phase))) ** 2
    return ((intensity - measured) ** 2).mean()


def quantum_control(xp, pulses, drift, drive, target):
    """`xp.scan` runs `step` over the pulses."""
    step = lambda u, pulse: (xp.expm(-0.05j * (drift + pulse * drive)) @ u, None)
    final = xp.scan(step, xp.eye(4, dtype=drift.dtype), pulses)[0]
    return abs(xp.trace(target.conj().T @ final)) ** 2


def problems():
    random = np.random.default_rng(0)
    yield (
        phase_retrieval,
        [random.normal(size=(SIDE, SIDE)), random.random((SIDE, SIDE)) / SIDE, random.random((SIDE, SIDE))],
    )
    matrices = random.normal(size=(3, 4, 4)) + 1j * random.normal(size=(3, 4, 4))
    drift, drive, _ = matrices + matrices.conj().mT
    yield quantum_control, [random.normal(size=STEPS), drift, drive, np.linalg.qr(matrices[2])[0]]


class Library:
    def __init__(self, xp, expm, scan):
        self.fft, self.exp, self.eye, self.trace, self.expm, self.scan = (
            xp.fft,
            xp.exp,
            xp.eye,
            xp.trace,
            expm,
            scan,
        )


def with_fad(f, arguments):
    xp = Library(np, scipy.linalg.expm, fad.scan)
    compiled = fad.value_and_grad(lambda *args: f(xp, *args))
    return lambda: compiled(*arguments)


def with_jax(f, arguments):
    import jax

    jax.config.update("jax_enable_x64", True)
    xp, given = Library(jax.numpy, jax.scipy.linalg.expm, jax.lax.scan), jax.device_put(arguments)
    compiled = jax.jit(jax.value_and_grad(lambda *args: f(xp, *args)))
    return lambda: jax.block_until_ready(compiled(*given))


def with_torch(f, arguments):
    import torch

    def scan(step, carry, xs):
        for x in xs:
            carry, _ = step(carry, x)
        return carry, None

    xp, (first, *rest) = Library(torch, torch.linalg.matrix_exp, scan), map(torch.tensor, arguments)
    first.requires_grad_()

    def run():
        value = f(xp, first, *rest)
        return value.detach(), torch.autograd.grad(value, first)[0]

    return run


def main():
    tools = {"fad": with_fad, "jax": with_jax, "torch": with_torch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", default=list(tools), choices=list(tools))
    parser.add_argument("--processor-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.processor_time else time.perf_counter
    print(f"{'program':16} {'tool':6} {'first call, s':>14} {'a call, ms':>11} {'over the first':>15}")
    for f, arguments in problems():
        reference = None
        for name in filter(importlib.util.find_spec, options.tools):
            run, started = tools[name](f, arguments), clock()
            gradient, first = np.asarray(run()[1]), clock() - started
            number = max(1, int(0.02 / timeit.timeit(run, timer=clock, number=1)))
            best = min(timeit.repeat(run, timer=clock, repeat=10, number=number)) / number
            reference = reference or (gradient, best)
            np.testing.assert_allclose(gradient, reference[0], atol=1e-9 * abs(gradient).max())
            print(f"{f.__name__:16} {name:6} {first:14.2f} {best * 1e3:11.3f} {best / reference[1]:15.2f}")


if __name__ == "__main__":
    with fad.options(disk_cache=False):  # so that a first call compiles
        main()
