"""The host code against the fake driver. test_interface.py runs these in a process of their own."""

import ctypes
import gc
import sys
import types
import weakref

import numpy as np
import pytest

import fad
from fad.backends.cpython import capsule_address
from fad.backends.cuda import blas, dlpack, toolkit
from fad.backends.cuda.driver import LIBRARIES, _api
from fad.schedule.gpu import pipeline
from tests.backends.cuda import test_loops, test_solver_and_fft
from tests.support import cuda_fake_libraries  # noqa: F401  (it registers its functions)
from tests.support.cuda import assert_same, normal
from tests.support.cuda_fake_driver import (
    CAPTURE_INVALIDATED,
    CAPTURE_UNSUPPORTED,
    LEGACY,
    OUT_OF_MEMORY,
    Driver,
)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def driver(installed, monkeypatch):
    monkeypatch.setattr(toolkit, "to_ptx", lambda module, cc: module)
    monkeypatch.setattr(toolkit, "assemble", lambda module, cc: (module.encode(), ""))
    for library in LIBRARIES.values():
        monkeypatch.setitem(vars(library), "functions", installed.functions(library))
    monkeypatch.setattr(pipeline, "LIBRARY_WORK", 0)
    installed.reset()
    yield installed
    assert not installed.faults, installed.faults[0]
    assert not installed.contexts and not installed.captures


def loss(params, x, labels):
    return fad.nn.cross_entropy(np.tanh(x @ params["w"]) @ params["v"], labels)


opt, backward = fad.optim.adam(1e-2), fad.backward(loss)


def step(params, state, buf, x, labels):
    value, buf = backward(buf, params, x, labels)
    return value, *opt.step(params, state, buf)


def trained(device, steps, between=lambda: None):
    params = fad.to_device({"w": normal(70, 50) / 9, "v": normal(50, 11)}, device)
    x, labels = fad.to_device((normal(steps * 60, 70), np.arange(steps * 60) % 11), device)
    carried, compiled = (
        (params, opt.init(params), fad.GradBuffer.like(params)),
        fad.jit(step, donate_argnums=(0, 1, 2)),
    )
    for k in range(steps):
        if k == steps - 2:
            between()
        _, *carried = compiled(*carried, x[60 * k : 60 * k + 60], labels[60 * k : 60 * k + 60])
    return carried[0]


def test_a_training_step_allocates_nothing_and_copies_no_array(driver, whole_grid):
    params = trained("cuda", 6, driver.reset)
    assert not driver.calls["cuMemAlloc"] and not driver.calls["cuMemcpyHtoD"] and max(driver.copied) <= 24
    assert driver.calls["cuGraphLaunch"] >= 2 and driver.calls["cublasDgemmStridedBatched"]
    assert_same(fad.to_host(params), trained("cpu", 6), 100)


def chain(x, w):
    for _ in range(3):
        x = np.tanh(x @ w)
    return x


def test_a_graph_serves_new_inputs_and_new_numbers(driver, whole_grid):
    function = fad.jit(lambda x, c: (x - np.mean(x) * c) / np.max(x))
    inputs = [(normal(9001, seed=k), 0.5 * k) for k in range(5)]
    on_device = fad.to_device(inputs)
    results = [function(*args) for args in on_device[:2]]
    driver.reset()
    results += [function(*args) for args in on_device[2:]]
    assert (
        driver.calls["cuGraphLaunch"] == driver.calls["cuLaunchKernel"] == 3
    )  # the frame, and then the graph
    assert not driver.copied and driver.queues[LEGACY], "with no check to report, nothing waits"
    assert_same(fad.to_host(results), [function.__wrapped__(*args) for args in inputs])


@pytest.mark.parametrize(
    "refused",
    [
        {},
        {"cuStreamBeginCapture": CAPTURE_UNSUPPORTED},
        {"cuStreamEndCapture": CAPTURE_INVALIDATED},
        {"cuGraphInstantiateWithFlags": OUT_OF_MEMORY},
        {"cuBLAS in a capture": None},
    ],
    ids=lambda refused: next(iter(refused), "nothing"),
)
def test_plain_launches_take_over_if_a_capture_fails(driver, refused):
    driver.refused = refused
    function, x, w = fad.jit(lambda x, w: chain(x, w)), normal(60, 50), normal(50, 50) / 7
    on_device = fad.to_device((x, w))
    for _ in range(5):
        assert_same(fad.to_host(function(*on_device)), chain(x, w))
    assert driver.calls["cuStreamBeginCapture"] == 1
    assert driver.calls["cuGraphLaunch"] == (0 if refused else 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_every_layout(driver, whole_grid, dtype):
    def products(a, b, c, stack):
        found = [a @ b, b.T @ a.T, a.T @ c, c @ b.T, a[2:, 3:] @ b[3:, :-5], (a @ b).T + c.T]
        found += [stack @ stack.mT, a[::-1] @ b, a[:, ::2] @ b[::2]]
        return found, fad.grad(lambda b: np.sum(np.sin(a @ b) + (a * a) @ b * c))(b)

    args = [normal(*shape, dtype=dtype) for shape in ((23, 17), (17, 19), (23, 19), (3, 11, 13))]
    assert_same(fad.jit(products, backend="cuda")(*args), fad.jit(products, backend="numpy")(*args))
    assert driver.calls[f"cublas{'S' if dtype == np.float32 else 'D'}gemmStridedBatched"] >= 8


def test_products_in_a_host_loop_and_without_cublas(driver, whole_grid, monkeypatch):
    function = fad.grad(lambda w, xs: np.sum(fad.scan(lambda h, x: (np.tanh(h + x @ w), None), xs[0], xs)[0]))
    args = normal(17, 17) / 4, normal(5, 23, 17)
    assert_same(fad.to_host(function(*fad.to_device(args))), function(*args))
    assert driver.calls["cublasDgemmStridedBatched"] == 10
    monkeypatch.setattr(blas.LIBRARY, "functions", None)
    assert_same(fad.jit(np.matmul, backend="cuda")(args[1][0], args[0]), args[1][0] @ args[0])


@pytest.mark.exhaustive
def test_cublas_sums_nothing_beyond_a_length(driver, whole_grid):
    test_loops.check_selections()
    assert driver.calls["cublasDgemmStridedBatched"]


def test_cublas_writes_nothing_after_a_failed_check(driver, whole_grid):
    params = {"w": normal(70, 50) / 9, "v": normal(50, 11)}
    function, buf = fad.backward(loss, donate=True), fad.to_device(fad.GradBuffer.like(params))
    args = fad.to_device((params, normal(60, 70)))
    for _ in range(3):
        _, buf = function(buf, *args, fad.to_device(np.arange(60) % 11))
    before = fad.to_host(buf.grads)
    with pytest.raises(IndexError):
        function(buf, *args, fad.to_device(np.arange(60)))
    assert_same(fad.to_host(buf.grads), before, 0)


def test_running_out_of_memory(driver):
    gc.collect()
    fad.release_device_memory()
    driver.room = sum(len(block) for block, _ in driver.memory.values()) + 3 * 2**20
    for size in (2**21, 2**21 + 2**19):  # the second fits only once the pool has given back the first
        fad.to_device(np.zeros(size, np.uint8))
    with pytest.raises(fad.OutOfMemoryError, match="cuda:0 has no room for another 8,388,608 bytes"):
        fad.jit(lambda x: np.outer(x, x))(fad.to_device(np.ones(1024)))
    assert float(fad.jit(np.sum)(fad.to_device(np.ones(1024)))) == 1024


def test_two_devices(driver):
    a, b = fad.to_device(np.ones(3), "cuda:0"), fad.to_device(np.ones(3), "cuda:1")
    add = fad.jit(lambda a, b: a + b)
    assert [str(add(x, x).device) for x in (a, b, a)] == ["cuda:0", "cuda:1", "cuda:0"]
    with pytest.raises(
        fad.DeviceError, match=r"argument 0 is on cuda:0, but argument 1, float64\[3\], is on cuda:1"
    ):
        add(a, b)
    assert_same(add(a, fad.to_device(b, "cuda:0")), np.full(3, 2.0))
    assert str(add(ByInterface(b, None), b).device) == "cuda:1"
    with pytest.raises(fad.DeviceError, match="no cuda:2: this process sees 2 GPUs"):
        fad.to_device(np.ones(3), "cuda:2")


def test_reading_a_captured_array_does_not_spoil_the_trace():
    scale = fad.to_device(np.arange(3.0))
    function = fad.jit(lambda x: x * scale)
    for _ in range(3):
        assert_same(function(scale), np.array([0.0, 1, 4]))
    assert function.cache_info().traces == 1


def test_dropped_programs_are_unloaded(driver):
    x = fad.to_device(np.ones(3))
    fad.jit(lambda x: x * 7)(x)
    gc.collect()
    fad.to_host(x)
    assert driver.calls["cuModuleUnload"]


class TestSolverAndFft(test_solver_and_fft.Checks):
    def test_cusolver_is_not_captured_and_cufft_is(self, driver, whole_grid):
        function = fad.jit(lambda a: np.linalg.eigvalsh(np.fft.fft(np.fft.fft(a * 2) + 1)) * 3)
        a = normal(40, 40) + 1j
        on_device = fad.to_device(a)
        for _ in range(2):
            function(on_device)
        assert driver.calls["cufftPlanMany"] == 1
        driver.reset()
        result = function(on_device)
        assert driver.calls["cusolverDnZheevd"] == 1 and not driver.calls["cufftExecZ2Z"]
        assert not driver.calls["cuMemAlloc"] and max(driver.copied) <= 24
        assert_same(result, function.__wrapped__(a))
        del function
        gc.collect()
        fad.to_host(on_device)
        assert driver.calls["cufftDestroy"]

    @pytest.mark.parametrize("name", ["eigvalsh", "svdvals"])
    def test_values_that_did_not_converge_are_not_returned(self, driver, name):
        """The failed check has the call traced again, and then interpreted."""
        driver.refused["convergence"], a = None, normal(6, 6)
        assert_same(
            fad.jit(lambda a: getattr(np.linalg, name)(a), backend="cuda")(a), getattr(np.linalg, name)(a)
        )
        assert any(name.startswith("cusolverDnD") for name in driver.calls)


# ---- Other libraries


class ByInterface:
    """As CuPy's and numba's arrays are. `memory` is a DeviceArray."""

    def __init__(self, memory, stream, **changes):
        self.memory, self.changes = memory, {"stream": stream, **changes}

    @property
    def __cuda_array_interface__(self):
        return self.memory.__cuda_array_interface__ | self.changes


class ByDLPack:
    """As JAX's arrays are. It has work queued on a stream that it does not name."""

    def __init__(self, memory, driver, stream):
        self.memory, self.driver, self.stream = memory, driver, stream

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream):
        event = self.driver.new()
        self.driver.cuEventRecord(event, self.stream)
        self.driver.cuStreamWaitEvent(stream, event, 0)
        return self.memory.__dlpack__()


class Tensor(ByInterface):
    """As torch's are, whose stream is the module's to tell."""

    device = "cuda:0"

    def detach(self):
        return self

    def is_neg(self):
        return False


def seen_directly(array):
    """The memory as it is now, without waiting for any stream."""
    return np.ctypeslib.as_array((ctypes.c_double * array.size).from_address(array._address)).reshape(
        array.shape
    )


@pytest.mark.parametrize("kind", ["interface", "dlpack", "torch"])
def test_an_input_is_read_in_place_between_its_own_streams_work(driver, monkeypatch, kind):
    stream, memory = driver.new(), fad.to_device(np.zeros(5))
    current = lambda device: types.SimpleNamespace(cuda_stream=stream)
    torch = types.SimpleNamespace(Tensor=Tensor, cuda=types.SimpleNamespace(current_stream=current))
    monkeypatch.setitem(sys.modules, "torch", torch)
    foreign = {
        "interface": ByInterface(memory, stream),
        "dlpack": ByDLPack(memory, driver, stream),
        "torch": Tensor(memory, None, version=2),
    }[kind]
    double = fad.jit(lambda x: 2 * x)
    double(foreign)
    driver.reset()
    driver.enqueue(stream, lambda: seen_directly(memory).fill(3))
    result = double(foreign)
    assert not driver.copied and not driver.calls["cuMemcpyDtoDAsync"]
    if kind != "dlpack":
        driver.enqueue(stream, lambda: seen_directly(memory).fill(-1))
        driver.drain(stream)
    assert_same(result, np.full(5, 6.0))


def test_an_input_on_an_unknown_stream_is_kept_until_it_has_been_read(driver):
    double, foreign = fad.jit(lambda x: 2 * x), ByInterface(fad.to_device(np.ones(5)), None)
    result, alive = double(foreign), weakref.ref(foreign)
    del foreign
    gc.collect()
    assert alive() is not None
    for _ in range(2):
        assert_same(result, np.full(5, 2.0))
    assert alive() is None


def test_an_update_of_an_input_on_an_unknown_stream_is_waited_for(driver):
    def bump(x):
        x += 1

    memory = fad.to_device(np.ones(5))
    fad.jit(bump)(ByInterface(memory, None))
    assert_same(seen_directly(memory), np.full(5, 2.0))


def test_strided_inputs_are_read_and_updated(driver):
    x = normal(6, 8)
    memory = fad.to_device(x)
    layout = {"shape": (4, 6), "strides": (16, -64), "data": (memory._address + 5 * 64, False)}

    def update(view):
        view += np.arange(6)
        return view[1]

    assert_same(fad.jit(update)(ByInterface(memory, LEGACY, **layout)), update(x[::-1, ::2].T))
    assert_same(memory, x)
    with pytest.raises(ValueError, match="read-only"):
        fad.jit(update)(ByInterface(memory, LEGACY, **layout | {"data": (layout["data"][0], True)}))


def test_results_go_out_without_a_copy_and_in_order(driver):
    from cuda.core.utils import StridedMemoryView

    stream, result = driver.new(), fad.jit(lambda x: x + 1)(fad.to_device(np.zeros((2, 3))))
    view = StridedMemoryView.from_dlpack(result, stream_ptr=stream)
    assert (view.ptr, view.shape, view.dtype, view.device_id) == (result._address, (2, 3), np.float64, 0)
    assert view.is_device_accessible and not view.readonly
    memory, seen = seen_directly(result), []
    driver.enqueue(stream, lambda: seen.append(memory.copy()))
    interface = result.__cuda_array_interface__
    assert (interface["data"], interface["stream"], interface["version"]) == ((view.ptr, False), LEGACY, 3)
    del result, view
    reused = [fad.to_device(np.full((2, 3), 9.0)) for _ in range(300)]
    assert interface["data"][0] in [array._address for array in reused]
    driver.drain(stream)
    assert_same(seen, [np.ones((2, 3))])
    assert_same(np.from_dlpack(reused[0], device="cpu"), np.full((2, 3), 9.0))


@pytest.mark.parametrize("device", [None, (dlpack.CPU, 0)])
@pytest.mark.parametrize("copy", [None, True])
def test_an_export_says_whether_it_is_a_copy(device, copy):
    capsule = fad.to_device(np.ones(3)).__dlpack__(max_version=(1, 0), dl_device=device, copy=copy)
    flags = ctypes.c_uint64.from_address(capsule_address(capsule) + 24).value  # of DLManagedTensorVersioned
    assert flags == (2 if copy or device else 0)


def test_an_old_driver_is_to_be_updated(monkeypatch):
    from cuda.bindings import driver as bindings

    monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: (0, 12080))
    with pytest.raises(fad.DeviceError, match=r"supports CUDA 12[\s\S]*driver to one for CUDA 13\.$"):
        _api.__wrapped__()


def test_the_pool_is_emptied_when_a_module_finds_no_memory(driver):
    x = fad.to_device(np.ones(1000), "cuda")
    fad.to_device(np.ones(100_000), "cuda")  # dropped at once, and so pooled
    driver.refused["cuModuleLoadData"] = OUT_OF_MEMORY
    with pytest.raises(MemoryError):
        fad.jit(lambda x: x * 1.75)(x)
    assert driver.calls["cuMemFree"] and driver.calls["cuModuleLoadData"] == 2


def test_an_array_that_is_also_an_ndarray_is_read_by_its_interface(driver):
    x = fad.to_device(np.arange(4.0), "cuda")

    class Managed(np.ndarray):  # as numba's managed and mapped arrays are
        __cuda_ndarray__ = True
        __cuda_array_interface__ = x.__cuda_array_interface__ | {"stream": None}

    assert fad.to_host(fad.jit(lambda x: x * 2)(np.zeros(4).view(Managed))).tolist() == [0, 2, 4, 6]
