"""On a real GPU: arrays and streams shared with CuPy, torch, numba and JAX, and products on cuBLAS."""

import gc
import os

import numpy as np
import pytest

import fad
from fad.backends.cuda import blas
from fad.schedule.gpu import pipeline
from tests.support.cuda import assert_agrees, assert_same, normal, why_no_gpu

pytestmark = pytest.mark.gpu
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU's memory

DELAY = 200_000_000  # clock cycles, which keep a stream busy while the host runs ahead


@pytest.fixture(autouse=True)
def real_gpu(monkeypatch):
    if why_no_gpu():
        pytest.skip(why_no_gpu())
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "0")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return module


@pytest.fixture(params=["cupy", "torch", "numba", "jax"])
def library(request):
    """How a library uploads an array, adopts one of fad's, downloads, and gives an address."""
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy")
        return cupy.asarray, cupy.asarray, cupy.asnumpy, lambda x: x.data.ptr
    if request.param == "torch":
        torch = request.getfixturevalue("torch")
        upload = lambda x: torch.tensor(x, device="cuda")
        return upload, torch.from_dlpack, lambda x: x.cpu().numpy(), lambda x: x.data_ptr()
    if request.param == "numba":
        cuda = pytest.importorskip("numba.cuda")
        address = lambda x: x.__cuda_array_interface__["data"][0]
        return cuda.to_device, cuda.as_cuda_array, lambda x: x.copy_to_host(), address
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return jax.device_put, jax.dlpack.from_dlpack, np.asarray, lambda x: x.unsafe_buffer_pointer()


def test_arrays_go_in_and_out_without_a_copy(library):
    upload, adopt, download, address = library
    slope = fad.grad(lambda x: np.sum(np.sin(x)))
    for seed in range(3):
        x = normal(301, 7, dtype=np.float32, seed=seed)
        result = slope(upload(x))
        assert isinstance(result, fad.DeviceArray)
        adopted = adopt(result)
        assert address(adopted) == result.__cuda_array_interface__["data"][0]
        del result
        gc.collect()
        slope(upload(x + 1))  # which must not be given the adopted memory
        assert_same(download(adopted), np.cos(x))
    assert slope.cache_info().traces == 1


def test_a_captured_array_is_read_on_every_call_of_one_trace(library):
    held = {}
    function = fad.jit(lambda x: x * held["scale"])
    for seed in range(3):
        scale = normal(5, dtype=np.float32, seed=seed)
        held["scale"] = library[0](scale)
        assert_same(function(fad.to_device(np.full(5, 2, np.float32))), 2 * scale)
    assert function.cache_info().traces == 1


@pytest.mark.parametrize("library", ["cupy", "torch", "numba"], indirect=True)
@pytest.mark.parametrize("key", [np.s_[:], np.s_[1:5, ::3], np.s_[2], np.s_[:0]])
def test_views_are_updated_in_place(library, key):
    upload, _, download, _ = library

    def update(view):
        view *= 3
        return np.sum(view)

    x = normal(6, 8)
    foreign = upload(x)
    assert_same(fad.to_host(fad.jit(update)(foreign[key])), update(x[key]))
    assert_same(download(foreign), x)


def test_a_torch_stream_is_followed_and_made_to_wait(torch):
    double, x = fad.jit(lambda x: 2 * x), torch.zeros(100_000, device="cuda")
    for _ in range(3):
        double(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        x.fill_(3)
        result = double(x)
        x.fill_(-1)
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = torch.from_dlpack(result).cpu()
    assert_same(seen.numpy(), np.full(100_000, 6, np.float32))


def test_a_cupy_stream_is_followed_and_made_to_wait():
    cupy = pytest.importorskip("cupy")
    source = 'extern "C" __global__ void wait(long long n) { for (n += clock64(); clock64() < n;); }'
    wait, double, x = cupy.RawKernel(source, "wait"), fad.jit(lambda x: 2 * x), cupy.zeros(100_000)
    for _ in range(3):
        x.fill(0)
        double(x)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True):
        wait((1,), (1,), (np.int64(DELAY),))
        x.fill(3)
        result = double(x)
        x.fill(-1)
    with cupy.cuda.Stream(non_blocking=True):
        seen = cupy.from_dlpack(result).get()
    assert_same(seen, np.full(100_000, 6.0))


def test_a_tensor_that_requires_a_gradient_is_detached(torch):
    x = torch.arange(3.0, device="cuda", requires_grad=True)
    assert_same(fad.grad(lambda x: np.sum(x**2))(x), np.array([0, 2, 4], np.float32))
    for half in (x.half(), x.bfloat16()):
        assert torch.equal(torch.from_dlpack(fad.jit(np.square)(half)), half * half)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cublas_takes_every_layout_in_and_out_of_a_graph(whole_grid, monkeypatch, dtype):
    if blas.LIBRARY.functions is None:
        pytest.skip("needs the `cublas` extra")
    monkeypatch.setattr(pipeline, "LIBRARY_WORK", 0)

    def products(a, b, c, stack):
        found = [a @ b, b.T @ a.T, a.T @ c, c @ b.T, a[2:, 3:] @ b[3:, :-5], (a @ b).T + c.T]
        found += [stack @ stack.mT, a[::-1] @ b, a[:, ::2] @ b[::2]]
        return found, fad.grad(lambda b: np.sum(np.sin(a @ b / 9) + (a * a) @ b * c))(b)

    function, shapes = fad.jit(products), ((123, 117), (117, 119), (123, 119), (3, 41, 43))
    for seed in range(3):
        args = [normal(*shape, dtype=dtype, seed=seed) for shape in shapes]
        on_device, expected = fad.to_device(args), fad.jit(products, backend="numpy")(*args)
        for _ in range(3):
            assert_same(function(*on_device), expected)
    assert "cublas(" in str(fad.explain(function, *on_device))


def test_products_agree_without_cublas(monkeypatch):
    monkeypatch.setattr(blas.LIBRARY, "functions", None)
    function = fad.value_and_grad(lambda a, b: np.sum(np.sin(a @ b / 99)), (0, 1))
    assert_agrees(function, normal(701, 1001), normal(1001, 333))


def test_more_than_two_billion_elements():
    count = 2**31 + 77

    def positions(step):
        return (np.arange(count) // step).astype(np.int8)

    x = fad.jit(positions)(fad.to_device(np.int64(2**25)))
    assert_same(x[count - 78 :], np.array([63] + [64] * 77, np.int8))
    assert int(fad.jit(np.sum)(x)) == 2**25 * (63 * 64 // 2) + 77 * 64
    del x
    fad.release_device_memory()
