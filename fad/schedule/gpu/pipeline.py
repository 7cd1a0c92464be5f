"""The passes from a job to a program for a GPU: kernels, and the control flow that the host runs around them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from fad.errors import UnsupportedError
from fad.loops.arrays import SHORT
from fad.loops.exprs import Buffer, Expr, Role, all_of, apply, as_index, load, position
from fad.loops.index import ZERO, Axis
from fad.loops.statements import (
    Block,
    Call,
    If,
    Loop,
    Program,
    Reserve,
    Statement,
    Store,
    is_free,
    map_leaves,
    private_buffers,
    walk,
    with_blocks,
    work,
)
from fad.ops.contract import Matmul
from fad.ops.convolution import Convolution
from fad.ops.fourier import Transform
from fad.ops.pooling import Pool
from fad.ops.sort import Argsort, Extremes
from fad.schedule import memory, vectors
from fad.schedule.gpu import fourier, lanes, linalg, products, routines, serial, sliding
from fad.schedule.gpu.kernels import kernels_for
from fad.schedule.gpu.limits import with_limits
from fad.schedule.gpu.loads import with_early_loads
from fad.schedule.gpu.nests import Nest, count, width
from fad.schedule.gpu.promotion import promoted
from fad.schedule.gpu.special import check_special_functions
from fad.schedule.gpu.statements import (
    BLOCK,
    CUBLAS,
    WARP,
    Factorisation,
    HasLibrary,
    Kernel,
    LibraryCall,
    Polled,
    Settle,
)
from fad.schedule.gpu.teams import Team
from fad.schedule.job import Job
from fad.schedule.pipeline import fused_program
from fad.tape import BOOL, INDEX

ONE_BLOCK_WORK = 200_000  # scalar operations that one block does in about the time of a launch
LIBRARY_WORK = 4_000_000  # of a matrix product that goes to cuBLAS
_MOST_STATEMENTS = 400  # in a kernel of small statements, which bounds its compile time
_ON_CHIP_BYTES = 1024


def gpu_program(job: Job, has_library: HasLibrary) -> Program:
    """Its last argument is the mailbox, through which the host reads sizes and tests."""
    check_special_functions(job.tape)
    program = scheduled(fused_program(job), has_library, len(job.tape.inputs))
    return dataclasses.replace(program, room=job.room)


def scheduled(program: Program, has_library: HasLibrary = lambda _: False, inputs: int = 0) -> Program:
    body = _without_calls(serial.reordered(program.body), has_library)
    body = _unrolled(lanes.with_lanes_outside(promoted(body)))
    mailbox = Buffer(1, INDEX, "mailbox", role=Role.ARGUMENT)
    body = _with_settling(_on_chip(_Host(mailbox).block(body, (), None)), program.arguments[:inputs])
    body = with_early_loads(with_limits(body))
    own = {b for k in launches(body) if isinstance(k, Kernel) for b in (*k.local, *k.shared)}
    return memory.placed(Program((*program.arguments, mailbox), body), own)


def _gpu_form(call: Call, batch: Sequence[Axis], has_library: HasLibrary) -> Block:
    total = call.work * count(batch)
    match routine := call.routine:
        case Convolution():
            return products.tiled(sliding.convolution(routine, call))
        case Pool():
            return sliding.pooling(routine, call)
        case Transform():
            return fourier.transform(routine, call, batch, has_library)
        case Argsort():
            return routines.argsort(call, batch)
        case Extremes():
            return routines.extremes(routine, call, batch)
        case Matmul() if total <= ONE_BLOCK_WORK or max(call.outputs[0].shape) <= 2 * SHORT:
            return routines.product_nests(routine, call, batch)
        case Matmul():
            product = (
                total >= LIBRARY_WORK
                and has_library(CUBLAS)
                and products.library_product(routine, call, batch)
            )
            return product or products.tiled(products.contraction_of(routine, call, batch))
    if form := linalg.gpu_form(call, batch, has_library):
        return form
    raise UnsupportedError(
        f"this needs the routine {routine.label}, which the CUDA back end does not have.",
        "Run this part on the CPU, with arrays from fad.to_host.",
        call.source,
    )


def _without_calls(block: Block, has_library: HasLibrary) -> Block:
    return map_leaves(
        block, lambda s, _: _gpu_form(*found, has_library) if (found := routines.batched_call(s)) else [s]
    )


def _unrolled(block: Block) -> Block:
    return map_leaves(block, lambda s, _: [vectors.unrolled(s) if isinstance(s, Loop) else s])


def _is_small(statement: Statement) -> bool:
    """Whether a single block should run it, however many steps it takes."""
    if isinstance(statement, Kernel | LibraryCall | Reserve):
        return False
    if statement.is_control:
        return all(_is_small(inner) for block in statement.blocks for inner in block)
    return not is_free(statement) or work([statement]) <= ONE_BLOCK_WORK


def _is_plain(block: Block) -> bool:
    """Whether it becomes kernels alone, which a flag on the device can turn off."""
    return all(
        _is_small(s) or (all(map(_is_plain, s.blocks)) if isinstance(s, If) else _is_launched(s))
        for s in block
    )


def _is_launched(statement: Statement) -> bool:
    return isinstance(statement, Loop | Kernel) and not statement.is_control


def _spread(block: Iterable[Statement], outer: tuple[Axis, ...]) -> Iterator[Statement]:
    """The statements, with kernels in place of the large nests."""
    for statement in block:
        if isinstance(statement, Loop) and not (statement.is_control or _is_small(statement)):
            yield from _spread(kernels_for(statement, outer), outer)
        else:
            yield statement


@dataclasses.dataclass(frozen=True)
class _Host:
    mailbox: Buffer

    def block(self, block: Iterable[Statement], outer: tuple[Axis, ...], when: Expr | None) -> Block:
        """Runs of small statements become one kernel each."""
        result: list[Statement] = []
        run: list[Statement] = []
        length = 0

        def flush() -> None:
            nonlocal length
            if run:
                widest = width(run)
                team = 1 if widest <= SHORT else WARP if widest <= 2 * WARP else BLOCK
                result.append(
                    dataclasses.replace(Team(team, 1).kernel(Nest((), tuple(run)), outer), when=when)
                )
            run.clear()
            length = 0

        for statement in _spread(block, outer):
            if _is_small(statement):
                run.append(statement)
                length += sum(1 for _ in walk([statement]))
                if length > _MOST_STATEMENTS:
                    flush()
            else:
                before, large = self._large(statement, outer, when)
                run += before
                flush()
                result += large
        flush()
        return tuple(result)

    def _post(self, value: Expr) -> Store:
        return Store(self.mailbox, ZERO, apply("cast", INDEX, value))

    @property
    def _mail(self) -> Expr:
        return load(self.mailbox, ZERO)

    def _large(
        self, statement: Statement, outer: tuple[Axis, ...], when: Expr | None
    ) -> tuple[Sequence[Statement], Sequence[Statement]]:
        """The small statements that have to precede it, and what it becomes."""
        match statement:
            case Kernel():
                return (), [dataclasses.replace(statement, when=when)]
            case Loop():
                return self._steps(statement, outer)
            case If(test, yes, no) if _is_plain(yes) and _is_plain(no):
                otherwise = all_of(apply("invert", BOOL, test), when)
                return (), self.block(yes, outer, all_of(test, when)) + self.block(no, outer, otherwise)
            case If(test, yes, no):
                return [self._post(test)], [If(self._mail, *(self.block(b, outer, None) for b in (yes, no)))]
            case Reserve(buffer, size) if size.exprs:
                return [self._post(position(size))], [Reserve(buffer, as_index(self._mail))]
        return (), [statement]

    def _steps(self, loop: Loop, outer: tuple[Axis, ...]) -> tuple[Sequence[Statement], Sequence[Statement]]:
        within = (*outer, loop.axis)
        if loop.test is None:
            before = [self._post(position(loop.limit))] if loop.limit else []
            limit = loop.limit and as_index(self._mail)
            return before, [dataclasses.replace(loop, body=self.block(loop.body, within, None), limit=limit)]
        # Room for this step's own rows does no harm on a step too many, so the host need not wait for the test.
        room = tuple(itertools.takewhile(lambda s: isinstance(s, Reserve), loop.body))
        body = loop.body[len(room) :]
        posted = self._post(loop.test)
        if not _is_plain(body):
            steps = Loop(
                loop.axis, self.block((*room, *body, posted), within, None), loop.order, test=self._mail
            )
            return [posted], [steps]
        running = Buffer(1, BOOL, "whether a while loop is still running")
        noted = (Store(running, ZERO, loop.test), posted)
        polled = self.block((*room, If(load(running, ZERO), body), *noted), within, None)
        return noted, [Polled(loop.axis, polled, loop.order, test=self._mail)]


def launches(block: Block) -> list[Statement]:
    """The kernels and the calls of libraries, wherever they stand in the host's control flow."""
    return [statement for statement in walk(block) if isinstance(statement, Kernel | LibraryCall)]


def _on_chip(body: Block) -> Block:
    """Keeps the small buffers that only a single block uses in its registers or its shared memory."""
    users = collections.Counter(buffer for launch in launches(body) for buffer in launch.touched)

    def moved(statement: Statement) -> Statement:
        if not isinstance(statement, Kernel):
            return with_blocks(statement, [[moved(s) for s in block] for block in statement.blocks])
        if statement.block.extent * statement.thread.extent > statement.team:
            return statement
        taken = {*statement.local, *statement.shared, *private_buffers(statement.body)}
        taken.update(copies for _, copies in statement.spills)
        room, found = 4 * _ON_CHIP_BYTES, []
        for buffer in dict.fromkeys(access.buffer for access in statement.accesses if access.writes):
            is_own = buffer.role is Role.SCRATCH and users[buffer] == 1 and buffer not in taken
            if is_own and buffer.nbytes <= min(_ON_CHIP_BYTES, room - 16):
                found.append(buffer)
                room -= buffer.nbytes + 16
        if statement.team == 1:
            return dataclasses.replace(statement, local=(*statement.local, *found))
        return dataclasses.replace(statement, shared=(*statement.shared, *found))

    return tuple(map(moved, body))


def _with_settling(body: Block, inputs: Sequence[Buffer]) -> Block:
    """Kernels do nothing after a failed check, but libraries would go on.

    They must not write to the caller's memory then, and a factorisation may never end on memory that no kernel wrote.
    """

    def must_wait(call: LibraryCall) -> bool:
        return isinstance(call, Factorisation) or not call.written.isdisjoint(inputs)

    def inserted(block: Block, in_doubt: bool) -> tuple[Block, bool]:
        result: list[Statement] = []
        for statement in block:
            if statement.is_control:
                # The host has read the status with any test or limit.
                in_doubt = in_doubt and not tuple(statement.own_exprs())
                on_entry = in_doubt or (isinstance(statement, Loop) and statement.may_fail)
                blocks, doubts = zip(*(inserted(inner, on_entry) for inner in statement.blocks), strict=True)
                statement, in_doubt = with_blocks(statement, blocks), in_doubt or any(doubts)
            elif isinstance(statement, LibraryCall) and in_doubt and must_wait(statement):
                result.append(Settle())
                in_doubt = False
            elif isinstance(statement, Kernel):
                in_doubt = in_doubt or statement.may_fail
            result.append(statement)
        return tuple(result), in_doubt

    body, in_doubt = inserted(body, False)
    return (*body, Settle()) if in_doubt else body
