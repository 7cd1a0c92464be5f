"""fad.random against published vectors, JAX's numbers and the distributions themselves."""

import numpy as np
import pytest
from scipy import special, stats

import fad
from fad import random
from fad.ops.threefry import Threefry

KEY = random.key(42)
LOGITS = np.log([[1.0, 2, 3, 4], [9, 1, 1, 1], [1, 1, 5, 5]])

# Random123's known answers for threefry2x32 with 20 rounds: key, counter, result.
KNOWN_ANSWERS = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
]

# From JAX 0.10 with x64 enabled, for the seed 42.
JAX_EXACT = [
    (lambda key: key, [0, 42]),
    (lambda key: random.split(key), [[1832780943, 270669613], [64467757, 2916123636]]),
    (lambda key: random.fold_in(key, 7), [2547012911, 1371500959]),
    (lambda key: random.bits(key, 3, np.uint32), [2098992034, 2919706841, 2646866425]),
    (lambda key: random.bits(key, (2,)), [7871734211187709741, 276886910877598708]),
    (lambda key: random.uniform(key, (3,)), [0.4267275666499091, 0.015010069515314584, 0.5741444178995352]),
    (lambda key: random.uniform(key), 0.4267275666499091),
    (lambda key: random.bernoulli(key, 0.3, (4,)), [False, True, False, False]),
    (lambda key: random.permutation(key, 8), [7, 4, 2, 5, 3, 6, 0, 1]),
    (lambda key: random.permutation(key, 2000)[:5], [1474, 815, 539, 874, 1693]),
    (lambda key: random.randint(key, 4, -5, 1000), [580, 563, 433, 596]),
    (lambda key: random.randint(key, 3, 0, 2**40), [1035216336437, 739902740158, 138006711447]),
    (lambda key: random.randint(key, 3, np.array([0, 10, 20]), 23, np.int32), [1, 22, 20]),
    (lambda key: random.randint(key, 4, 0, 256, np.uint8), [196, 18, 183, 193]),
    (lambda key: random.categorical(key, LOGITS), [3, 0, 2]),
    (lambda key: random.categorical(key, LOGITS, 0, (2, 4)), [[1, 1, 0, 0], [0, 0, 2, 1]]),
    (lambda key: random.categorical(key, LOGITS, shape=(2, 3), replace=False), [[3, 0, 2], [2, 2, 3]]),
]
JAX_ROUNDED = [
    (lambda key: random.uniform(key, 3, np.float32, -1, 2), np.float32([0.4661287, 1.0393915, 0.8488145])),
    (lambda key: random.normal(key, 3, np.float32), np.float32([-0.028304616, 0.46713185, 0.29570296])),
    (lambda key: random.normal(key, 2), np.array([-0.18471174528191162, -2.169824560397754])),
    (lambda key: random.normal(key), np.float64(-0.18471174528191162)),
    (lambda key: random.gumbel(key, 2), np.array([0.16062720630382138, -1.4348544993307841])),
    (lambda key: random.gumbel(key, 2, np.float32), np.float32([0.3340934, 0.95201945])),
    (lambda key: random.exponential(key, 2), np.array([0.5563942243855916, 0.015123860720489336])),
]


@pytest.fixture(params=["plain", "numpy", "cpu"])
def compiled(request):
    return lambda f: f if request.param == "plain" else fad.jit(f, backend=request.param)


@pytest.mark.filterwarnings("error")
def test_known_answers(compiled):
    block = compiled(random.fold_in)
    for key, (high, low), expected in KNOWN_ANSWERS:
        assert tuple(block(np.uint32(key), np.uint64(high << 32 | low))) == expected
        assert Threefry().evaluate(*np.uint32([*key, high, low])) == expected


def test_the_numbers_are_jaxs(compiled):
    draws = compiled(lambda seed: [draw(random.key(seed)) for draw, _ in JAX_EXACT + JAX_ROUNDED])(42)
    assert [x.tolist() for x in draws[: len(JAX_EXACT)]] == [expected for _, expected in JAX_EXACT]
    for actual, (_, expected) in zip(draws[len(JAX_EXACT) :], JAX_ROUNDED, strict=True):
        assert actual.dtype == expected.dtype and actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-6 if actual.dtype == np.float32 else 1e-13)


def test_seeds_of_64_bits(compiled):
    key = compiled(random.key)
    assert key(2**40 + 3).tolist() == [256, 3] and key(-2).tolist() == [2**32 - 1, 2**32 - 2]


def test_large_draws_have_the_same_bits_compiled(backend):
    draw = lambda key: (random.bits(key, (301, 77)), random.uniform(key, (3, 5003), np.float32))
    function = fad.jit(draw, backend=backend)
    for key in random.split(KEY):
        for actual, expected in zip(function(key), draw(key), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    assert function.cache_info().traces == 1


def test_keys_in_lanes_and_loops(backend):
    keys = random.split(KEY, 5)
    lanes = fad.vmap(lambda key: random.bits(key, 3), backend=backend)(keys)
    np.testing.assert_array_equal(lanes, [random.bits(key, 3) for key in keys])

    def walk(key):
        def step(key, _):
            key, own = random.split(key)
            return key, random.uniform(own, 2)

        return fad.scan(step, key, None, length=4)[1]

    np.testing.assert_array_equal(fad.jit(walk, backend=backend)(KEY), walk(KEY))


def test_uniform_is_differentiable_in_its_bounds(backend):
    total = lambda low, high: random.uniform(KEY, (4, 3), low=low, high=high).sum()
    by_low, by_high = fad.grad(total, (0, 1), backend=backend)(np.zeros(3), 2.0)
    fractions = random.uniform(KEY, (4, 3))
    np.testing.assert_allclose(by_low, (1 - fractions).sum(0))
    np.testing.assert_allclose(by_high, fractions.sum())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distributions(dtype):
    assert stats.kstest(random.uniform(KEY, 20_000, dtype, -1, 3), stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert stats.kstest(random.normal(KEY, 20_000, dtype), "norm").pvalue > 0.01
    rates = random.bernoulli(KEY, np.array([0, 0.2, 1], dtype), (20_000, 3)).mean(0)
    assert rates[0] == 0 and abs(rates[1] - 0.2) < 0.01 and rates[2] == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 3e-14)])
def test_normal_quantiles_to_the_last_value_of_the_tails(dtype, tolerance, compiled):
    tails = np.geomspace(np.finfo(dtype).epsneg, 0.999, 2000)
    u = np.concatenate([1 - tails, tails - 1]).astype(dtype)
    expected = -np.sign(u) * special.ndtri((1 - np.abs(u.astype(float))) / 2)
    np.testing.assert_allclose(compiled(lambda u: random._quantiles(u))(u), expected, rtol=tolerance)


def test_permutation_of_rows():
    rows = np.arange(20).reshape(10, 2)
    np.testing.assert_array_equal(random.permutation(KEY, rows), rows[random.permutation(KEY, 10)])


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda key: random.key(1.5), fad.DTypeError, "one integer"),
        (lambda key: random.key(2**64), fad.RangeError, "64 bits"),
        (lambda key: random.normal(0, 3), fad.DTypeError, "fad.random.key"),
        (lambda key: random.normal(key.astype(int), 3), fad.DTypeError, "array of int64"),
        (lambda key: random.normal(random.split(key), 3), fad.ShapeError, r"not \(2, 2\)"),
        (lambda key: random.normal(key, (2, -1)), fad.ArgumentError, "at least 0"),
        (lambda key: random.normal(key, 2.5), fad.DTypeError, "must be an int"),
        (lambda key: random.normal(key, 2, np.int16), fad.DTypeError, "not int16"),
        (lambda key: random.uniform(key, 2, 0.0, 1.0), fad.DTypeError, "dtype must be"),
        (lambda key: random.uniform(key, 2, low=3), fad.ArgumentError, "low must not exceed high"),
        (lambda key: random.bernoulli(key, [0.5, 2]), fad.ArgumentError, "not 2"),
        (lambda key: random.bernoulli(key, [0.5, 0.5], ()), fad.ShapeError, "cannot be broadcast"),
    ],
)
def test_mistakes(mistake, error, words):
    for function in (mistake, fad.jit(mistake, backend="numpy")):
        with pytest.raises(error, match=words):
            function(KEY)
