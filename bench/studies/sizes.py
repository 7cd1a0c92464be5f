"""Counts the compiles of three functions whose sizes keep changing, and times them against programs for fixed sizes.

    python -m bench.studies.sizes [--processor-time] [cutoff] [likelihood] [transformer]

A time is the least of several calls, taken in turns with the program that it is compared with.
"""

import statistics
import sys
import time

import numpy as np

import fad

RANDOM = np.random.default_rng(0)
CUTOFF = 2.5
CLOCK = time.process_time if "--processor-time" in sys.argv else time.perf_counter


def ratio(varying, fixed, *arguments, seconds=0.3):
    """The two functions' times, in seconds, once they are seen to agree."""
    for a, b in zip(*(fad.tree.leaves(f(*arguments)) for f in (varying, fixed)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4 * np.max(np.abs(b)) + 1e-7)
    times, start = ([], []), CLOCK()
    while CLOCK() - start < seconds or len(times[0]) < 10:
        for function, own in zip((varying, fixed), times, strict=True):
            before = CLOCK()
            function(*arguments)
            own.append(CLOCK() - before)
    return min(times[0]), min(times[1])


def report(name, compiles, calls, pairs):
    ratios = [varying / fixed for varying, fixed in pairs.values()]
    print(f"{name}: compiles {compiles} in {calls} calls; time {statistics.geometric_mean(ratios):.2f} times")
    for size, (varying, fixed) in pairs.items():
        print(f"  {size}: {varying * 1e6:,.1f} us against {fixed * 1e6:,.1f} us, {varying / fixed:.2f}")


def cutoff(atoms=1000, steps=100):
    """Lennard-Jones forces, with the cutoff as a mask and as `where`."""

    def squared_distances(x):
        return np.sum((x[:, None] - x) ** 2, axis=-1)

    def by_mask(x):
        r2 = squared_distances(x)
        s6 = 1 / r2[(r2 < CUTOFF**2) & (r2 > 0)] ** 3
        return 2 * np.sum(s6 * s6 - s6)

    def by_where(x):
        r2 = squared_distances(x)
        s6 = 1 / r2**3
        return 2 * np.sum(np.where((r2 < CUTOFF**2) & (r2 > 0), s6 * s6 - s6, 0))

    x = 1.1 * np.indices((10, 10, 10)).reshape(3, -1).T[:atoms].copy() + 0.02 * RANDOM.normal(size=(atoms, 3))
    masked, speed = fad.value_and_grad(by_mask), 0.5 * RANDOM.normal(size=x.shape)
    for _ in range(steps):
        speed -= 0.004 * masked(x)[1]
        x += 0.004 * speed
    times = ratio(masked, fad.value_and_grad(by_where), x)
    report("cutoff", masked.cache_info().compiles, steps, {f"{atoms} atoms": times})


def over_lengths(name, loss, params, data, lengths, timed):
    varying = fad.value_and_grad(loss)
    for length in lengths:
        varying(params, *data(length))
    compiles = varying.cache_info().compiles
    pairs = {n: ratio(varying, fad.value_and_grad(loss), params, *data(n)) for n in timed}
    report(name, compiles, len(lengths), pairs)


def likelihood(features=10):
    """Logistic regression."""

    def loss(w, x, y):
        z = x @ w
        return np.mean(np.logaddexp(0, z) - y * z)

    data = lambda n: (RANDOM.normal(size=(n, features)), RANDOM.integers(2, size=n).astype(float))
    lengths = RANDOM.integers(300, 4001, 200)
    over_lengths("likelihood", loss, RANDOM.normal(size=features), data, lengths, (300, 1100, 2100, 4000))


def transformer(layers=2, width=128, heads=4, words=500, batch=4):
    """A causal language model, in float32."""

    def norm(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)

    def loss(params, tokens, targets):
        length = tokens.shape[1]
        x = params["words"][tokens] + params["places"][:length]
        for qkv, out, up, down in params["layers"]:
            parts = (norm(x) @ qkv).reshape(batch, length, 3, heads, -1)
            q, k, v = (parts[:, :, i].transpose(0, 2, 1, 3) for i in range(3))
            scores = np.where(np.tri(length, dtype=bool), q @ k.mT * (width // heads) ** -0.5, -1e9)
            x = x + (fad.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ out
            x = x + fad.nn.gelu(norm(x) @ up, "tanh") @ down
        return fad.nn.cross_entropy(norm(x) @ params["words"].T, targets, axis=-1)

    weights = lambda *shape: RANDOM.normal(0, 0.05, shape).astype(np.float32)
    layer = lambda: [weights(m * width, n * width) for m, n in ((1, 3), (1, 1), (1, 4), (4, 1))]
    params = {"words": weights(words, width), "places": weights(128, width)}
    params["layers"] = [layer() for _ in range(layers)]
    data = lambda n: RANDOM.integers(words, size=(2, batch, n))
    lengths = RANDOM.permutation(np.linspace(34, 128, 30).astype(int))
    over_lengths("transformer", loss, params, data, lengths, (34, 70, 128))


STUDIES = {study.__name__: study for study in (cutoff, likelihood, transformer)}

if __name__ == "__main__":
    with fad.options(disk_cache=False):
        for name in [x for x in sys.argv[1:] if x != "--processor-time"] or STUDIES:
            STUDIES[name]()
