"""The signatures and constants by which fad calls NVIDIA's libraries, against the headers of those that are installed."""

import ctypes
import re
from pathlib import Path

import pytest

from fad.backends.cuda import blas, driver, fft, solver

HEADERS = {"cublas": "cublas_api.h", "cufft": "cufft.h", "cusolver": "cusolverDn.h"}
SCALARS = {"long long int": ctypes.c_longlong, "size_t": ctypes.c_size_t, "signed char": ctypes.c_byte}
POINTERS = {"cublasHandle_t", "cusolverDnHandle_t", "cudaStream_t", "syevjInfo_t", "gesvdjInfo_t"}
SPELLINGS = {
    "workspace": "work",
    "devinfo": "info",
    "devipiv": "ipiv",
    "batchsize": "batch",
    "vt": "v",
    "ldvt": "ldv",
}


def header(library):
    found = [Path(root, "cu13/include", HEADERS[library]) for root in pytest.importorskip("nvidia").__path__]
    if not any(path.exists() for path in found):
        pytest.skip(f"needs the `{library}` extra")
    return re.sub(
        r"/\*.*?\*/|//[^\n]*", "", next(path for path in found if path.exists()).read_text(), flags=re.S
    )


def parameters(text, function):
    """The type and the name of each."""
    listed = re.search(rf"\b{function}\s*\((.*?)\)", text, re.S)[1].split(",")
    return [re.fullmatch(r"(.*?) ?(\w+)", " ".join(part.split())).groups() for part in listed]


def constant(text, name):
    return int(re.search(rf"\b{name}[ =]+(-?\w+)", text)[1], 0)


@pytest.mark.parametrize("library", HEADERS)
def test_signatures(library):
    text, own = header(library), driver.LIBRARIES[library]
    for function, signature in own.signatures.items():
        types = [kind for kind, _ in parameters(text, function)]
        wanted = [
            ctypes.c_void_p if "*" in t or t in POINTERS else SCALARS.get(t, ctypes.c_int) for t in types
        ]
        assert list(signature) == wanted, function
    assert own.functions is not None


def test_the_order_of_cusolvers_parameters():
    text = header("cusolver")
    for routine in solver._ROUTINES:
        for function, own in (solver._functions(routine, False) | solver._functions(routine, True)).items():
            names = [name.lower() for _, name in parameters(text, function)[1:]]
            spellings = SPELLINGS | {"jobu": "job", "jobvt": "job", "params": routine.removesuffix("Batched")}
            spellings |= {"lwork": "size"} if function.endswith("_bufferSize") else {}
            assert [spellings.get(name, name) for name in names] == [name.lower() for name in own], function


def test_cublas_constants():
    names = "SIDE_LEFT OP_N OP_T FILL_MODE_LOWER FILL_MODE_UPPER DIAG_NON_UNIT DIAG_UNIT STATUS_ALLOC_FAILED"
    own = [blas._LEFT, blas._PLAIN, True, solver._LOWER, True, False, True, blas.LIBRARY.no_memory]
    text = header("cublas")
    assert [constant(text, f"CUBLAS_{name}") for name in names.split()] == own


def test_cufft_constants():
    own = fft._TYPES | dict(zip(("FORWARD", "INVERSE"), fft._DIRECTIONS.values(), strict=True))
    own["ALLOC_FAILED"], text = fft.LIBRARY.no_memory, header("cufft")
    assert {name: constant(text, f"CUFFT_{name}") for name in own} == own
