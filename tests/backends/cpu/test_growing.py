"""A program keeps the memory of its growing stacks between calls, and frees it when it is dropped."""

import concurrent.futures
import ctypes
import gc
import sys

import numpy as np
import pytest

import fad

START = np.r_[np.ones(999), 0.999]


def steps_to(floor):
    x, count = 1.0, 0
    while x > floor:
        x, count = 0.999 * x, count + 1
    return count


def scaled(x, floor):
    rate, y = x[-1], x[:-1]
    while y[0] > floor:
        y = y * rate
    return np.sum(y)


def check(g, floor):
    n = steps_to(floor)
    np.testing.assert_allclose(g(START, floor), np.r_[np.full(999, 0.999**n), 999 * n * 0.999 ** (n - 1)])


def test_calls_of_any_lengths_from_several_threads():
    g, floors = fad.grad(scaled), [0.5, 0.99, 0.1, 2.0, 0.3] * 8
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda floor: check(g, floor), floors))
    assert g.cache_info().compiles + g.cache_info().disk_hits == 1


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{k}", ctypes.c_size_t) for k in range(10)]


def megabytes_in_use():
    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    info = read()
    return (info.field4 + info.field7) / 1e6  # mapped, and in the heap


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc"
)
def test_the_memory_stays_until_the_function_goes():
    g = fad.grad(scaled)
    check(g, 0.9)
    before = megabytes_in_use()
    check(g, 0.01)  # 4,603 steps of 8 kB
    assert 35 < megabytes_in_use() - before < 60
    del g
    assert megabytes_in_use() - before < 5
