"""Chooses the GPU form of each routine of LAPACK: loop nests for small matrices, and NVIDIA's libraries for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fad.errors import UnsupportedError
from fad.loops.index import Axis
from fad.loops.statements import Block, Call
from fad.ops.linalg.lapack import Lapack, Memory
from fad.ops.linalg.orthogonal import SVD, Eigh, Geqrf, Orgqr
from fad.ops.linalg.square import LU, Exchange
from fad.ops.linalg.triangular import Cholesky, TriangularSolve
from fad.schedule.gpu.linalg import elimination, library
from fad.schedule.gpu.linalg.matrices import Matrix
from fad.schedule.gpu.nests import count
from fad.schedule.gpu.statements import CUBLAS, CUSOLVER, Factorisation, HasLibrary

CALL_WORK = 200_000  # scalar operations that one block does in about the time of a library's call
_AT_ONCE = 128  # matrices, each on a multiprocessor, where the libraries take one at a time
_MOST_TEAM_WORK = 10**8  # for one matrix, if there is no library


class _Forms:
    def __init__(self, call: Call, batch: Sequence[Axis], has_library: HasLibrary) -> None:
        self.call, self.has_library = call, has_library
        self.batch = batch or [Axis.fresh(1)]

    def _pays_for_a_call(self) -> bool:
        return self.call.work > CALL_WORK * min(count(self.batch), _AT_ONCE)

    def _is_large(self) -> bool:
        return self._pays_for_a_call() and (self.call.work > _MOST_TEAM_WORK or self.has_library(CUSOLVER))

    def _substitution(self, a: Matrix, x: Matrix, is_lower: bool, unit: bool) -> Block:
        module = library if self._pays_for_a_call() and self.has_library(CUBLAS) else elimination
        form: Block = module.substitution(self.batch, a, x, is_lower, unit)
        return form

    def of_real(self) -> Block | None:
        batch, call = self.batch, self.call
        given, own = ([Matrix.of(x, call.source) for x in regions] for regions in (call.inputs, call.outputs))
        match call.routine:
            case Exchange(undo):
                return elimination.exchanges(batch, own[0], given[0], undo)
            case TriangularSolve(is_lower, unit):
                return self._substitution(given[0], own[0], is_lower, unit)
            case LU():
                return (library.lu if self._is_large() else elimination.lu)(batch, own[0], own[1], 0)
            case Cholesky():
                return (library.cholesky if self._is_large() else elimination.cholesky)(batch, *own)
            case Geqrf():
                return library.reflections(batch, "geqrf", own[0], own[1])
            case Orgqr():
                return library.reflections(batch, "orgqr", own[0], given[0])
            case Eigh(driver, is_lower, vectors):
                v = own[5 if driver == "syevr" else 0]
                return library.eigh(batch, own[0], is_lower, own[1], v if vectors else None, own[4])
            case SVD(job):
                return library.svd(batch, own[0], job, own[1], own[2], own[3], own[-1])
        return None

    def of_complex(self, op: Lapack) -> Block | None:
        """It finds the operands by their places among LAPACK's arguments."""
        batch, source = self.batch, self.call.source
        x: list[Any] = [self.call.outputs[x.number] if isinstance(x, Memory) else x for x in op.arguments]
        real = lambda k: Matrix.of(x[k], source)
        vector = lambda k: Matrix.of(x[k], source, is_complex=True)
        matrix = lambda k: vector(k).transposed
        match op.label, *x:
            case "ztrsm", "L", triangle, "N", diagonal, *_:
                return self._substitution(matrix(7), matrix(9), triangle == "L", diagonal == "U")
            case "zgetrf", *_:
                return (library.lu if self._is_large() else elimination.lu)(batch, matrix(2), real(4), 1)
            case "zpotrf", "L", *_:
                return (library.cholesky if self._is_large() else elimination.cholesky)(
                    batch, matrix(2), real(4)
                )
            case "zgeqrf", *_:
                return library.reflections(batch, "geqrf", matrix(2), vector(4))
            case "zungqr", *_:
                return library.reflections(batch, "orgqr", matrix(3), matrix(5))
            case "zheevd", job, triangle, *_:
                return library.eigh(
                    batch, matrix(3), triangle == "L", real(5), matrix(3) if job == "V" else None, real(-1)
                )
            case "zheevr", job, "A", triangle, *_:
                return library.eigh(
                    batch, matrix(4), triangle == "L", real(12), matrix(13) if job == "V" else None, real(-1)
                )
            case "zgesdd", job, *_:
                return library.svd(batch, matrix(3), job, real(5), matrix(6), matrix(8), real(-1))
        return None


def gpu_form(call: Call, batch: Sequence[Axis], has_library: HasLibrary) -> Block | None:
    """None if the routine has none."""
    forms = _Forms(call, batch, has_library)
    form = forms.of_complex(call.routine) if isinstance(call.routine, Lapack) else forms.of_real()
    if any(isinstance(statement, Factorisation) for statement in form or ()) and not has_library(CUSOLVER):
        raise UnsupportedError(
            f"on a GPU, this needs cuSOLVER for the routine {call.routine.label}.",
            "Install it with pip install '.[cusolver]' in fad's folder, or run this part on the CPU, with "
            "arrays from fad.to_host. The emulator has no cuSOLVER.",
            call.source,
        )
    return form
