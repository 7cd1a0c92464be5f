"""`matmul_precision`. Where the processor lacks AVX-512 BF16, the code for it runs with its one instruction emulated."""

import dataclasses
import platform

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fad
from fad.backends.cpu import codegen, jit
from fad.backends.cpu.gemm import pairs
from fad.backends.cpu.gemm.plan import fastest_plan
from fad.backends.llvm.number import Number
from fad.schedule.cpu.pipeline import cpu_program


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rounded(x):
    return x.astype(bfloat16).astype(float)


def pretend(monkeypatch, has_bfloat16):
    target = dataclasses.replace(jit.target(), bfloat16_products=has_bfloat16)
    monkeypatch.setattr(jit, "target", lambda: target)


@pytest.fixture
def in_pairs(monkeypatch):
    def instruction(b, x, y, total):
        x, y = Number(b, x).bits(), Number(b, y).bits()
        for part in (lambda bits: (bits >> 16) << 16, lambda bits: bits << 16):
            total = b.fadd(total, (part(x).as_float() * part(y).as_float()).value)
        return total

    if not jit.target().bfloat16_products:
        pretend(monkeypatch, True)
        monkeypatch.setattr(pairs, "instruction", instruction)
    with fad.options(matmul_precision="bfloat16", disk_cache=False):
        yield


@pytest.mark.usefixtures("in_pairs")
@pytest.mark.parametrize(("front", "m", "k", "n"), [((), 33, 65, 47), ((3,), 32, 32, 40), ((), 40, 4099, 32)])
def test_a_product_and_its_gradients_sum_rounded_operands(front, m, k, n):
    a, b, c = draw(*front, m, k), draw(*front, k, n), draw(*front, m, n)
    f = fad.grad(lambda a, b: (np.sum(a @ b * c), a @ b), (0, 1), has_aux=True)
    (by_a, by_b), product = f(a, b)
    for found, (x, y) in ((product, (a, b)), (by_a, (c, b.mT)), (by_b, (a.mT, c))):
        np.testing.assert_allclose(found, rounded(x) @ rounded(y), rtol=0, atol=1e-5 * x.shape[-1] ** 0.5)


@pytest.mark.usefixtures("in_pairs")
def test_a_zero_factor_wins_within_a_pair():
    x, c = draw(32, 32), draw(32, 33)
    x[5], c[5] = np.inf, 0
    found = fad.grad(lambda w: np.sum(x @ w * c))(draw(32, 33))
    np.testing.assert_allclose(found, rounded(np.delete(x, 5, 0).T) @ rounded(np.delete(c, 5, 0)), atol=1e-4)


@pytest.mark.usefixtures("in_pairs")
def test_rows_of_varying_number():
    w, f = draw(35, 40), fad.jit(lambda x, w: x @ w.T)
    for rows in range(40, 46):
        x = draw(rows, 40)
        np.testing.assert_allclose(f(x, w), rounded(x) @ rounded(w.T), atol=1e-4)


@pytest.mark.usefixtures("in_pairs")
def test_a_block_inside_the_function_keeps_its_precision():
    def f(a):
        with fad.options(matmul_precision="float32"):
            return a @ a

    a = draw(32, 32)
    np.testing.assert_allclose(fad.jit(f)(a), a @ a, atol=1e-4)


def test_without_the_instructions_nothing_is_rounded(monkeypatch):
    pretend(monkeypatch, False)
    a = draw(32, 32)
    with fad.options(matmul_precision="bfloat16", disk_cache=False):
        np.testing.assert_allclose(fad.jit(lambda a: a @ a)(a), a @ a, atol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 target")
def test_the_processors_own_instruction_is_used(monkeypatch, request):
    monkeypatch.setattr(jit.config, "CPU_NAME", "znver4")
    monkeypatch.setattr(
        jit.config, "CPU_FEATURES", "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw,+avx512bf16"
    )
    for cache in (jit.target, fastest_plan):
        cache.cache_clear()
        request.addfinalizer(cache.cache_clear)
    with fad.options(matmul_precision="bfloat16"):
        job = fad.grad(lambda a, b: np.sum((a @ b) ** 2)).trace((draw(64, 64), draw(64, 64)), {}).job
    module = codegen.generate(cpu_program(job, has_bfloat16=jit.target().bfloat16_products))
    assembly = jit.assembly(module)
    assert "vdpbf16ps" in assembly and "vfmadd" not in assembly and "__trunc" not in assembly


def test_another_precision_is_refused():
    with (
        pytest.raises(fad.ArgumentError, match="'float32' or 'bfloat16'"),
        fad.options(matmul_precision="half"),
    ):
        pass
