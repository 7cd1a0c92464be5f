"""The passes from a job to a program for a CPU, in order."""

from __future__ import annotations

import dataclasses

from fad.loops.index import Axis
from fad.loops.statements import Block, Call, Loop, Order, Program, Statement, with_blocks, work
from fad.ops.contract import Matmul
from fad.ops.convolution import Convolution
from fad.ops.pooling import Pool
from fad.schedule import memory, vectors
from fad.schedule.cpu import sliding
from fad.schedule.cpu.jam import jammed
from fad.schedule.cpu.libraries import WORTH_A_STALL, product_beside_library, wakes_library
from fad.schedule.cpu.sharing import LENGTH, with_shared_kernels
from fad.schedule.cpu.tiles import tiled
from fad.schedule.job import Job
from fad.schedule.pipeline import fused_program
from fad.schedule.promotion import promoted
from fad.schedule.threads import threaded, threaded_product


def _for_cpu(block: Block, beside_library: bool, outer: tuple[Axis, ...] = ()) -> Block:
    result: list[Statement] = []
    for statement in block:
        if statement.is_control:
            inside = (*outer, statement.axis) if isinstance(statement, Loop) else outer
            result.append(
                with_blocks(
                    statement, [_for_cpu(inner, beside_library, inside) for inner in statement.blocks]
                )
            )
        elif isinstance(statement, Loop):
            for kernel in vectors.with_unit_strides(vectors.unrolled(vectors.collapsed(statement))):
                stays_serial = beside_library and work([kernel]) < WORTH_A_STALL
                parts = (kernel,) if stays_serial else threaded(kernel, outer)
                result += [vectors.with_lanes(tiled(part)) for part in parts]
        elif isinstance(statement, Call) and isinstance(statement.routine, Matmul):
            result += [product_beside_library(statement)] if beside_library else threaded_product(statement)
        elif isinstance(statement, Call) and isinstance(statement.routine, Convolution | Pool):
            result.append(sliding.planned(statement, beside_library))
        else:
            result.append(statement)
    return tuple(result)


def cpu_program(job: Job, shares: bool = True) -> Program:
    """Unless it `shares` equal kernels, each stands written out in its place."""
    program = fused_program(job, across_calls=True, stops_early=True)
    beside_library = wakes_library(program.body)

    def planned(program: Program, outer: tuple[Axis, ...] = ()) -> Program:
        body = jammed(_for_cpu(program.body, beside_library, outer), Order.ANY, outer)
        return memory.plan(dataclasses.replace(program, body=body))

    body = promoted(jammed(program.body, Order.STEPS))
    if shares:
        body = with_shared_kernels(body, lambda kernel: planned(kernel, (LENGTH,)))
    return dataclasses.replace(planned(Program(program.arguments, body)), room=job.room)
