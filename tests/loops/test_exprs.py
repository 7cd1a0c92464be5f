"""Integer arithmetic that is folded into indices wraps round as NumPy's does."""

import numpy as np
import pytest

import fad

HASHES = {
    "remainder of a counter's": lambda seed, i: np.int64(i) * 6364136223846793005 // 3 * 60 % 9,
    "quotient of a counter's": lambda seed, i: np.int64(i) * 6364136223846793005 // 3 * 60 // 6,
    "remainder of a seed's": lambda seed, i: ((seed + i) * 1000 + 7) % 10**9,
    "quotient of a seed's": lambda seed, i: (seed + i) * 1000 // 10,
}


@pytest.mark.parametrize("name", HASHES)
def test_a_product_wraps_round_before_it_is_divided(name):
    hashed = HASHES[name]

    def f(seed):
        result = np.zeros(40, np.int64)
        for i in range(40):
            result[i] = hashed(seed, i) + result[i - 1] % 2
        return result

    seed = np.int64(4 * 10**17 + 12345)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(fad.jit(f)(seed), f(seed))
