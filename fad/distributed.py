"""Data-parallel training over MPI: every rank fills a buffer from its own shard, and the buffers are added.

mpi4py is imported on first use. A process that no MPI launcher started is a job of one rank, and needs no MPI.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fad import tree as trees
from fad.buffer.gradbuffer import GradBuffer
from fad.buffer.layout import Layout, Mode, Slot
from fad.buffer.ledger import Ledger, in_one_unit
from fad.buffer.rows import Rows
from fad.buffer.values import rescaled, zeros
from fad.errors import ArgumentError, DistributedError, DTypeError, FadError, UnsupportedError
from fad.runtime.device.transfer import placed_like
from fad.tape.dtypes import HALVES, SINGLE
from fad.trace.trace import active_trace

__all__ = ["allreduce", "broadcast", "rank", "size"]

# Launchers give a process one of these, which is also how the MPI library finds the other ranks.
_LAUNCHED_BY = ("PMI_RANK", "PMI_ID", "PMI_FD", "PMI_PORT", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_EXITING = "is exiting"
_PIECE = 2**30  # bytes in one message. MPI-3 counts in 32 bits


def _announced_size() -> int:
    """How many processes the launcher says that it started. Slurm's PMI-1 sets no variable but Slurm's own."""
    given = os.environ
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    # A batch script runs once, outside any step, and yet sees itself as task 0 of the job's.
    is_script = "SLURM_JOB_ID" in given and given.get("SLURM_PROCID") == "0"
    names += ["SLURM_NTASKS"] * ("SLURM_PROCID" in given and not is_script)
    return next((int(given[name]) for name in names if given.get(name, "").isdecimal()), 1)


def _is_launched() -> bool:
    return any(name in os.environ for name in _LAUNCHED_BY) or _announced_size() > 1


def _running_mpi() -> Any:
    MPI = sys.modules.get("mpi4py.MPI")
    return MPI if MPI is not None and MPI.Is_initialized() and not MPI.Is_finalized() else None


@functools.cache
def _abort_on_errors() -> None:
    """A rank that died of an exception would wait in MPI_Finalize for ranks that are waiting for it."""
    report = sys.excepthook

    def report_and_abort(*failure: Any) -> None:
        try:
            report(*failure)
        finally:
            if (MPI := _running_mpi()) and MPI.COMM_WORLD.size > 1:
                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(Exception):
                        stream.flush()
                MPI.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"several ranks need mpi4py and an MPI library, which could not be loaded: {error}",
            "Install fad's `mpi` extra, and the `mpich` wheel if the machine has no MPI.",
        ) from error
    _abort_on_errors()
    return MPI


def _all_ranks() -> Any:
    """An MPI library that does not understand the launcher starts each process as a job of its own."""
    world = _mpi().COMM_WORLD
    if world.size == 1 and (size := _announced_size()) > 1:
        raise DistributedError(
            f"this is one of {size} processes that were launched together, but MPI has not connected it to the others.",
            "Launch with the mpiexec of the library that mpi4py loads, or with srun --mpi=pmi2 or --mpi=pmix. "
            "If each process is to train alone, pass comm=MPI.COMM_SELF.",
        )
    return world


@functools.cache
def _world() -> Any:
    """A communicator of fad's own over all ranks. Making it is collective."""
    world, process = _all_ranks().Dup(), os.getpid()

    @atexit.register
    def announce_exit() -> None:
        # Ranks that still expect this one learn that it has left, and raise instead of waiting for ever.
        if os.getpid() == process and _running_mpi():
            while any(doing != _EXITING for doing, _ in world.allgather((_EXITING, None))):
                pass

    return world


def _communicator(comm: Any, collective: bool) -> Any:
    """None for a process that is on its own."""
    if comm is not None:
        if not isinstance(comm, _mpi().Intracomm):
            raise DTypeError(f"comm must be an mpi4py communicator, not {trees.describe(comm)}.")
        return comm
    if "mpi4py.MPI" not in sys.modules:
        return _world() if _is_launched() else None  # starting MPI is collective anyway
    return _world() if collective else _all_ranks()


def rank(comm: Any = None) -> int:
    """This process's number, from 0."""
    comm = _communicator(comm, collective=False)
    return 0 if comm is None else comm.rank


def size(comm: Any = None) -> int:
    """The number of ranks."""
    comm = _communicator(comm, collective=False)
    return 1 if comm is None else comm.size


def _exchange(comm: Any, doing: str, offer: Callable[[], Any]) -> list[Any]:
    """Every rank's `offer()`. If one of them raises, or is doing something else, then all raise."""
    if active_trace():
        raise UnsupportedError(
            "fad.distributed cannot run inside a compiled function.",
            "Call it between the compiled backward pass and the compiled step.",
        )
    if comm is None:
        return [offer()]
    try:
        offered = offer()
    except FadError as error:
        offered = error
    replies = comm.allgather((doing, offered))
    for other, (found, reply) in enumerate(replies):
        if found != doing:
            raise DistributedError(
                f"rank {comm.rank} {doing}, but rank {other} {found}.",
                "Every rank must make the same calls in the same order, even if its shard has run out.",
            )
        if isinstance(reply, FadError):
            raise type(reply)(f"on rank {other}, {reply.what}", reply.advice, reply.source)
    return [reply for _, reply in replies]


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    flat, length = array.reshape(-1), _PIECE // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


@functools.lru_cache(maxsize=16)
def _outline(layout: Layout) -> list[str]:
    """What the ranks' buffers must agree in, as text that any of them can compare."""
    paths = layout.structure.paths()
    leaves = (f"{s.kind} at {trees.show_path(paths[s.place])}" for s in layout.slots)
    return [f"reduction {layout.reduction!r}", *leaves, "no further leaf"]


def _summary(buf: Any) -> tuple[list[str], np.ndarray, list[bool]]:
    if not isinstance(buf, GradBuffer):
        raise DTypeError(f"allreduce needs a GradBuffer, not {trees.describe(buf)}.")
    buf._check_unspent("added to")
    for slot in buf._layout.slots:
        if slot.mode is Mode.OVERWRITE:
            raise ArgumentError(
                f"the buffer is in mode OVERWRITE at {buf._layout.path(slot)}, which cannot be added across ranks.",
                "Use buf.with_mode(fad.Mode.ACCUMULATE).",
            )
    return _outline(buf._layout), buf._ledger.pack(), [slot.is_stored for slot in buf._layout.slots]


def _check_outlines(outlines: Sequence[list[str]]) -> None:
    for other, outline in enumerate(outlines):
        for first, found in zip(outlines[0], outline, strict=False):
            if first != found:
                raise DistributedError(
                    f"the ranks' buffers cannot be added: rank 0 has {first}, and rank {other} has {found}.",
                    "Make every rank's buffer in the same way, from the same parameters.",
                )


def _sum(comm: Any, share: np.ndarray) -> np.ndarray:
    if share.dtype in HALVES:  # MPI has no sum for them
        return _sum(comm, share.astype(SINGLE)).astype(share.dtype)
    total = np.empty(share.shape, share.dtype)
    for sent, received in zip(_pieces(np.ascontiguousarray(share)), _pieces(total), strict=True):
        comm.Allreduce(sent, received)
    return total


def _sum_of_rows(comm: Any, slot: Slot, own: Rows) -> Rows:
    """Only the rows that some rank holds are sent."""
    rows, values = own.terms()
    union = np.unique(np.concatenate(comm.allgather(rows)))
    share = np.zeros((len(union), *values.shape[1:]), values.dtype)
    share[np.searchsorted(union, rows)] = values
    return Rows.holding(slot.type, union, _sum(comm, share))


def allreduce(buf: GradBuffer, comm: Any = None) -> GradBuffer:
    """The `+` of every rank's buffer, on every rank. Spending the result also spends `buf`."""
    comm = _communicator(comm, collective=True)
    outlines, ledgers, stored = zip(*_exchange(comm, "called allreduce", lambda: _summary(buf)), strict=True)
    if comm is None:
        return buf.scale(1)
    _check_outlines(outlines)
    layout = buf._layout.storing(np.any(stored, axis=0).tolist())
    no_overwrite = [False] * len(layout.slots)
    with np.errstate(all="ignore"):
        parts, factors = zip(*in_one_unit(list(map(Ledger.unpack, ledgers)), no_overwrite), strict=True)
        ledger = functools.reduce(lambda a, b: a.followed_by(b, no_overwrite), parts)
        own_sums = [rescaled(total, factors[comm.rank]) for total in buf._sums]
    sums: list[Any] = []
    for slot, own, is_present in zip(layout.slots, own_sums, ledger.present, strict=True):
        if slot.is_stored and slot.is_sparse:
            sums.append(_sum_of_rows(comm, slot, own or Rows.empty(slot.type)))
        elif slot.is_stored and is_present:
            sums.append(_sum(comm, zeros(slot.type) if own is None else own))
        else:
            sums.append(zeros(slot.type, absent=True))
    return placed_like(GradBuffer._assemble(layout, sums, ledger, buf._mark), buf)


def _functions(tree: Any) -> list[Any]:
    """Functions are not sent, since most cannot be pickled. Each rank keeps its own."""
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, types.FunctionType)]


def _pickle(tree: Any, stream: io.BytesIO) -> None:
    places = {id(function): place for place, function in enumerate(_functions(tree))}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    try:
        Pickler(stream, protocol=4).dump(tree)  # later protocols would keep an array read-only
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise DTypeError(
            f"the tree cannot be sent: {error}", "Define its classes at the top of a module."
        ) from None


def _unpickled(stream: io.BytesIO, own: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            if place >= len(functions := _functions(own)):
                raise ArgumentError(
                    "the root's tree holds a function, and this rank's does not.",
                    "Functions are not sent: pass a tree with the same ones on every rank.",
                )
            return functions[place]

    stream.seek(0)
    return Unpickler(stream).load()


def broadcast(tree: Any, root: int = 0, comm: Any = None) -> Any:
    """A copy of the root's tree, on every rank. The others may pass None, unless the tree holds functions."""
    comm = _communicator(comm, collective=True)
    own, ranks = (0, 1) if comm is None else (comm.rank, comm.size)
    stream = io.BytesIO()

    def prepare() -> int:
        if not isinstance(root, int | np.integer) or not 0 <= root < ranks:
            raise ArgumentError(f"root must be a rank from 0 to {ranks - 1}, not {root!r}.")
        if own == root:
            _pickle(tree, stream)
        return stream.tell()

    length = _exchange(comm, f"called broadcast with root {root}", prepare)[root]
    if comm is not None:
        if own != root:
            stream.seek(length - 1)
            stream.write(b"\0")
        for piece in _pieces(np.frombuffer(stream.getbuffer(), np.uint8)):
            comm.Bcast(piece, root)
    return _unpickled(stream, tree)


if _is_launched():
    _abort_on_errors()
