"""Stand-ins for cuBLAS, cuSOLVER and cuFFT, which queue their work on the fake driver's streams.

Each checks what NVIDIA's manual demands, and does the worst that it allows: it spoils workspace and operands that
may be overwritten, and turns each vector by a phase of its own.
"""

import ctypes
import functools
from ctypes import c_byte, c_int, c_longlong, c_size_t

import numpy as np
import scipy.linalg

from tests.support.cuda_fake_driver import LEGACY, P, entry, put

LOWER, UPPER = 0, 1
TYPES = {"S": np.float32, "D": np.float64, "C": np.complex64, "Z": np.complex128}


def array(driver, address, dtype, shape, strides):
    """Device memory, with strides in elements."""
    size = np.dtype(dtype).itemsize
    nbytes = size * (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))
    assert address % size == 0 and min(shape) > 0
    driver.check_inside(address, nbytes)
    memory = (ctypes.c_char * nbytes).from_address(address)
    return np.ndarray(shape, dtype, memory, 0, [size * stride for stride in strides])


def matrices(driver, address, dtype, rows, columns=1, leading=None, count=1, apart=None):
    leading = rows if leading is None else leading
    assert leading >= rows
    return array(
        driver,
        address,
        dtype,
        (count, rows, columns),
        (leading * columns if apart is None else apart, 1, leading),
    )


def assert_apart(*arrays):
    assert not any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k])


def named(name, parameters, function):
    entry(*parameters, name=name)(function)


# ---- cuBLAS


@entry(P)
def cublasCreate_v2(driver, out):
    assert not driver.captures
    put(out, driver.new({"stream": LEGACY, "workspace": None}))


@entry(P, P)
def cublasSetStream_v2(driver, handle, stream):
    driver.objects[handle].update(stream=stream, workspace=None)


@entry(P, P, c_size_t)
def cublasSetWorkspace_v2(driver, handle, workspace, nbytes):
    driver.check_inside(workspace, nbytes)
    driver.objects[handle].update(workspace=workspace)


def on_host(address, dtype):
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0]


def gemm(dtype, driver, handle, turn_a, turn_b, m, n, k, alpha, *rest):
    a, b, (beta,), c, (count,) = rest[:3], rest[3:6], rest[6:7], rest[7:10], rest[10:]
    alpha, beta = on_host(alpha, dtype), on_host(beta, dtype)
    stream, workspace = driver.objects[handle].values()
    assert workspace or stream not in driver.captures
    if stream in driver.captures and "cuBLAS in a capture" in driver.refused:
        return 13

    def operand(address, leading, apart, rows, columns, turned=False):
        shape = (columns, rows) if turned else (rows, columns)
        found = matrices(driver, address, dtype, *shape, leading, count, apart)
        return found.mT if turned else found

    a, b, c = operand(*a, m, k, turn_a), operand(*b, k, n, turn_b), operand(*c, m, n)
    driver.enqueue(stream, lambda: np.copyto(c, alpha * (a @ b) + (beta * c if beta else 0)))


def trsm(dtype, driver, handle, side, triangle, turn, unit, m, n, alpha, a, lda, b, ldb):
    assert (side, turn) == (0, 0) and triangle in (LOWER, UPPER) and unit in (0, 1)
    (a,), (b,), alpha = (
        matrices(driver, a, dtype, m, m, lda),
        matrices(driver, b, dtype, m, n, ldb),
        on_host(alpha, dtype),
    )
    assert_apart(a, b)
    solve = scipy.linalg.get_blas_funcs("trsm", dtype=dtype)
    work = lambda: np.copyto(b, solve(alpha, a, b, lower=triangle == LOWER, diag=unit))
    driver.enqueue(driver.objects[handle]["stream"], work)


for letter in "SD":
    signature = (P, *[c_int] * 5, P, *(P, c_int, c_longlong) * 2, P, P, c_int, c_longlong, c_int)
    named(f"cublas{letter}gemmStridedBatched", signature, functools.partial(gemm, TYPES[letter]))
for letter in "DZ":
    named(
        f"cublas{letter}trsm_v2",
        (P, *[c_int] * 6, P, P, c_int, P, c_int),
        functools.partial(trsm, TYPES[letter]),
    )


# ---- cuSOLVER


@entry(P)
def cusolverDnCreate(driver, out):
    put(out, driver.new({"stream": None, "sizes": {}}))


@entry(P, P)
def cusolverDnSetStream(driver, handle, stream):
    driver.objects[handle].update(stream=stream)


@entry(P)
def cusolverDnCreateSyevjInfo(driver, out):
    put(out, driver.new("syevj"))


@entry(P)
def cusolverDnCreateGesvdjInfo(driver, out):
    put(out, driver.new("gesvdj"))


class Operands:
    """Those of one call, by the names of their parameters."""

    def __init__(self, driver, dtype, values):
        self.driver, self.dtype, self.used = driver, dtype, []
        self.count, self.random = values.get("batch", 1), np.random.default_rng(0)
        self.__dict__.update(values)

    def take(self, address, *shape, dtype=None):
        self.used.append(matrices(self.driver, address, dtype or self.dtype, *shape, count=self.count))
        return self.used[-1]

    def lapack(self, name):
        return scipy.linalg.get_lapack_funcs(name, dtype=self.dtype)

    def convergence(self, values):
        """As `info`."""
        fails = "convergence" in self.driver.refused
        values += fails
        return fails

    def phases(self, count):
        if self.dtype is np.float64:
            return self.random.choice([-1.0, 1.0], count)
        return np.exp(1j * self.random.uniform(0, 7, count))


def routine(real_name, complex_name, query, parameters):
    """The function takes the operands, and gives the work to queue, which gives `info`."""
    whole = ["m", "n", "k", "lda", "ldu", "ldv", "lwork", "jobz", "uplo", "batch"]
    types = lambda names: [
        P,
        *(c_int if x in whole else c_byte if x in ("jobu", "jobvt") else P for x in names),
    ]
    query, parameters = query.split(), parameters.split()
    key = lambda name, values: (name, *(values[x] for x in query if x in whole))

    def ask(name, driver, handle, *arguments):
        values = dict(zip(query, arguments, strict=True))
        size = driver.objects[handle]["sizes"][key(name, values)] = 1000 + 77 * values["n"] * values.get(
            "batch", 1
        )
        put(values["size"], size, c_int)

    def run(function, name, dtype, driver, handle, *arguments):
        assert not driver.captures, "cuSOLVER may wait for the device"
        x = Operands(driver, dtype, dict(zip(parameters, arguments, strict=True)))
        stream, sizes = driver.objects[handle].values()
        size = sizes[key(name, vars(x))]
        assert getattr(x, "lwork", size) >= size
        workspace, info = matrices(driver, x.work, dtype, size), x.take(x.info, 1, dtype=np.int32)
        work = function(x)
        assert_apart(workspace, *x.used)

        def queued():
            workspace[...] = np.nan
            info[:, 0, 0] = [work(k) for k in range(x.count)]

        driver.enqueue(stream, queued)

    def register(function):
        for name, dtype in (
            (f"cusolverDnD{real_name}", np.float64),
            (f"cusolverDnZ{complex_name}", np.complex128),
        ):
            named(f"{name}_bufferSize", types(query), functools.partial(ask, name))
            named(name, types(parameters), functools.partial(run, function, name, dtype))
        return function

    return register


@routine("getrf", "getrf", "m n A lda size", "m n A lda work ipiv info")
def getrf(x):
    a, pivots = x.take(x.A, x.m, x.n, x.lda), x.take(x.ipiv, min(x.m, x.n), dtype=np.int32)

    def work(k):
        a[k], rows, info = x.lapack("getrf")(a[k])
        pivots[k, :, 0] = rows + 1
        return info

    return work


@routine("potrf", "potrf", "uplo n A lda size", "uplo n A lda work lwork info")
def potrf(x):
    a = x.take(x.A, x.n, x.n, x.lda)
    assert x.uplo == LOWER

    def work(k):
        a[k], info = x.lapack("potrf")(a[k], lower=True)
        a[k][np.triu_indices(x.n, 1)] = np.nan
        return info

    return work


@routine("geqrf", "geqrf", "m n A lda size", "m n A lda tau work lwork info")
def geqrf(x):
    a, scales = x.take(x.A, x.m, x.n, x.lda), x.take(x.tau, min(x.m, x.n))

    def work(k):
        a[k], scales[k, :, 0], _, info = x.lapack("geqrf")(a[k])
        return info

    return work


@routine("orgqr", "ungqr", "m n k A lda tau size", "m n k A lda tau work lwork info")
def orgqr(x):
    a, scales = x.take(x.A, x.m, x.n, x.lda), x.take(x.tau, x.k)
    assert x.m >= x.n >= x.k

    def work(k):
        a[k], _, info = x.lapack("orgqr")(a[k], scales[k, :, 0])
        return info

    return work


@routine("syevd", "heevd", "jobz uplo n A lda W size", "jobz uplo n A lda W work lwork info")
def syevd(x):
    a, w = x.take(x.A, x.n, x.n, x.lda), x.take(x.W, x.n, dtype=np.float64)
    assert x.jobz in (0, 1) and x.uplo in (LOWER, UPPER)

    def work(k):
        assert np.isfinite(a[k]).all() and not a[k].diagonal().imag.any()
        w[k, :, 0], vectors = np.linalg.eigh(a[k], "LU"[x.uplo])
        a[k] = vectors * x.phases(x.n) if x.jobz else np.nan
        return x.convergence(w[k])

    return work


@routine(
    "syevjBatched",
    "heevjBatched",
    "jobz uplo n A lda W size settings batch",
    "jobz uplo n A lda W work lwork info settings batch",
)
def syevj(x):
    assert x.driver.objects[x.settings] == "syevj" and x.n <= 32
    return syevd(x)


def singular(x, columns, gives_v):
    """Without `columns` of U it gives no vectors."""
    a, s = x.take(x.A, x.m, x.n, x.lda), x.take(x.S, min(x.m, x.n), dtype=np.float64)
    if columns:
        u, v = x.take(x.U, x.m, columns, x.ldu), x.take(x.V, x.n, x.n, x.ldv)

    def work(k):
        assert np.isfinite(a[k]).all()
        left, s[k, :, 0], right = np.linalg.svd(a[k])
        a[k], phases = np.nan, x.phases(max(x.m, x.n))
        if columns:
            u[k], right = (left * phases[: x.m])[:, :columns], right.conj().T * phases[: x.n]
            v[k] = right if gives_v else right.conj().T
        return x.convergence(s[k])

    return work


@routine("gesvd", "gesvd", "m n size", "jobu jobvt m n A lda S U ldu V ldv work lwork rwork info")
def gesvd(x):
    assert x.m >= x.n and x.jobu == x.jobvt and x.ldu >= x.m and x.ldv >= x.n
    x.take(x.rwork, x.n, dtype=np.float64)
    return singular(x, {"A": x.m, "S": x.n, "N": 0}[chr(x.jobu)], gives_v=False)


@routine(
    "gesvdjBatched",
    "gesvdjBatched",
    "jobz m n A lda S U ldu V ldv size settings batch",
    "jobz m n A lda S U ldu V ldv work lwork info settings batch",
)
def gesvdj(x):
    assert x.driver.objects[x.settings] == "gesvdj" and max(x.m, x.n) <= 32 and x.jobz in (0, 1)
    return singular(x, x.m, gives_v=True)


# ---- cuFFT

KINDS = {0x29: "C2C", 0x2A: "R2C", 0x2C: "C2R", 0x69: "Z2Z", 0x6A: "D2Z", 0x6C: "Z2D"}


@entry(P, c_int, P, P, c_int, c_int, P, c_int, c_int, c_int, c_int)
def cufftPlanMany(driver, out, rank, n, *rest):
    assert rank == 1 and not driver.captures
    (kind, lines), n, sides = rest[6:], on_host(n, np.int32), []
    letters = KINDS[kind][::2].replace("R", "S")
    for letter, (embedding, step, apart) in zip(letters, (rest[:3], rest[3:6]), strict=True):
        length = n // 2 + 1 if letter in "CZ" and letters[0] != letters[1] else n
        assert embedding and on_host(embedding, np.int32) >= length and min(step, apart) > 0
        sides.append((TYPES[letter], (lines, length), (apart, step)))
    put(out, driver.new({"stream": None, "kind": KINDS[kind], "n": n, "sides": sides}), c_int)


@entry(c_int, P)
def cufftSetStream(driver, plan, stream):
    driver.objects[plan].update(stream=stream)


@entry(c_int)
def cufftDestroy(driver, plan):
    assert not driver.queues[LEGACY], "destroyed while work is queued"
    del driver.objects[plan]


def transform(kind, driver, plan, source, target, direction=None):
    stream, planned, n, sides = driver.objects[plan].values()
    x, y = (array(driver, address, *side) for address, side in zip((source, target), sides, strict=True))
    assert kind == planned and not any(at % max(x.itemsize, y.itemsize) for at in (source, target))
    assert_apart(x, y)

    def work():
        assert plan in driver.objects
        if y.dtype.kind == "f":
            assert not x[:, [0, 0 if n % 2 else -1]].imag.any()
            y[...], x[...] = np.fft.irfft(x, n, norm="forward"), np.nan
        elif x.dtype.kind == "f":
            y[...] = np.fft.rfft(x)
        else:
            y[...] = {-1: np.fft.fft(x), 1: np.fft.ifft(x, norm="forward")}[direction]

    driver.enqueue(stream, work)


for kind in KINDS.values():
    named(
        f"cufftExec{kind}", (c_int, P, P, *[c_int] * (kind[0] == kind[2])), functools.partial(transform, kind)
    )
