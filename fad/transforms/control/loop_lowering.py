"""The loop primitive in the loop IR: where its carry and its stacks live, and its counters as indices."""

from __future__ import annotations

from collections.abc import Sequence

from fad.loops import statements
from fad.loops.arrays import Array, Lowering, is_tiny, placeholders
from fad.loops.exprs import Apply, Buffer, Expr, Rewriter, Role, apply, as_index, literal, position
from fad.loops.index import ZERO, Axis, Index
from fad.tape import DYNAMIC, INDEX, Tape, Type
from fad.transforms.control.carries import stride_of
from fad.transforms.control.nested import narrowed, with_inputs
from fad.transforms.control.stacks import Stacks
from fad.transforms.control.trips import Repeating, Trips

_KEPT = "kept from every step of a loop"


def _computed_once(lowering: Lowering, x: Array, reason: str) -> Array:
    """In new memory, without the axes along which it only repeats."""
    extents = tuple(axis.extent if axis in x.expr.axes else 1 for axis in placeholders(x.shape))
    distinct = x if extents == x.shape else x.view(extents, lambda at: at)
    stored = (lowering.copy if distinct.region else lowering.store)(distinct, reason)
    return stored.view(x.shape, lambda at: [i if n > 1 else ZERO for i, n in zip(at, extents, strict=True)])


def _most(count: Expr) -> int:
    """An upper bound of a number of steps."""
    match count:
        case Apply(name="maximum" | "minimum" as name, operands=operands):
            return (max if name == "maximum" else min)(map(_most, operands))
    return max(min(DYNAMIC, as_index(count).bounds[1]), 0)


def _held(lowering: Lowering, number: Array) -> Index:
    """An integer as an index that no later store changes."""
    return as_index((lowering.copy(number, "a bound of a loop") if number.expr.buffers else number).expr)


def _outside_the_carry(lowering: Lowering, operands: Sequence[Array], init: Sequence[Array]) -> list[Array]:
    """Copies what is read from a larger array that the loop updates, or that array itself would be copied."""
    sizes = {x.region.buffer: x.size for x in init if x.region and not is_tiny(x.shape)}
    is_part = lambda x: any(sizes.get(buffer, 0) > x.size for buffer in x.expr.buffers)
    return [
        _computed_once(lowering, x, "read from an array that a loop updates") if is_part(x) else x
        for x in operands
    ]


def lower(op: Repeating, lowering: Lowering, inputs: Sequence[Array]) -> list[Array]:
    most = _most(inputs[0].expr) if op.length is Trips.COUNTED else op.steps
    consts, init, xs = op.parts(_outside_the_carry(lowering, inputs, op.parts(inputs)[1]))
    consts = [
        _computed_once(lowering, x, "the same on every step of a loop") if x.expr.cost else x for x in consts
    ]
    xs = [
        lowering.store(x, "computed for all steps of a loop at once")
        if x.expr.cost > 4 and not x.type.is_dynamic
        else x
        for x in xs
    ]
    axis, limit = Axis.fresh(most), None
    if op.length is Trips.COUNTED:
        limit = _held(lowering, Array((), apply("maximum", INDEX, consts[0].expr, literal(0, INDEX))))
    count, step = limit or Index(most), Index.of(axis)
    t = count - step - 1 if op.reverse else step

    carry, given, results = _carries(op, lowering, [*consts, *xs], init, step, count)
    stacks = None if isinstance(op.length, int) else Stacks(lowering)

    def stack(row: Type, result: int | None) -> Array:
        if stacks:
            return stacks.allocate(row, _KEPT)
        return lowering.allocate(Type((op.steps, *row.shape), row.dtype), _KEPT, result)

    row = lambda x: x.view(x.shape[1:], lambda at: (t, *at))
    outputs = list(enumerate(op.body.outputs))[op.carries :]
    ys = [None if y.type.is_dynamic else stack(y.type, j) for j, y in outputs]
    tape = _without(op.body, [x is not None for x in carry] + [True] * len(ys))
    targets = [*(x for x in carry if x), *(y and row(y) for y in ys)]
    body, inner = lowering.block(tape, [*consts, *given, *map(row, xs)], targets)

    # Of an inner loop's stack, only what says where it lies is kept.
    written = frozenset().union(*(statement.written for statement in body))
    places = (load.buffer for x in inner for load in x.expr.loads)
    tables = {
        b: stack(Type((b.size,), b.dtype), None)
        for b in dict.fromkeys(places)
        if b in written and b.role is not Role.GROWING
    }
    with lowering.apart() as noting:
        for buffer, table in tables.items():
            lowering.assign(row(table), Array.stored(buffer, (buffer.size,)))
    with lowering.apart() as room:
        if stacks:
            stacks.take(step + 1 if op.length is Trips.WHILE else count)
    before, inside = ([], room) if op.length is Trips.WHILE else (room, [])
    test = given[0].expr if op.length is Trips.WHILE else None
    for statement in (
        *before,
        statements.Loop(axis, (*inside, *body, *noting), statements.Order.STEPS, limit, test),
    ):
        lowering.add(statement)

    def for_all_steps(x: Array) -> Array:
        def element(at: Sequence[Index]) -> Expr:
            def relocate(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
                region = tables[buffer].region if buffer in tables else None
                return (
                    (region.buffer, region.start + at[0] * buffer.size + index) if region else (buffer, index)
                )

            turn = count - at[0] - 1 if op.reverse else at[0]
            return Rewriter({axis: turn}, relocate=relocate).expr(x.at(at[1:]))

        return Array.of((op.steps, *x.shape), element)

    ragged = map(for_all_steps, inner)
    return [*results, *(y or next(ragged) for y in ys)]


def _carries(
    op: Repeating,
    lowering: Lowering,
    reading: Sequence[Array],
    init: Sequence[Array],
    step: Index,
    count: Index,
) -> tuple[list[Array | None], list[Array], list[Array]]:
    """For each carry: its memory if it needs any, what a step reads, and the loop's result."""
    memory: list[Array | None] = []
    given, results = [], []
    for k, (start, var) in enumerate(zip(init, op.parts(op.body.inputs)[1], strict=True)):
        stride = stride_of(var, op.body.outputs[k])
        first = None if stride is None else _held(lowering, start)
        if first is not None and op.length is not Trips.WHILE:
            memory.append(None)
        elif is_tiny(start.shape):  # in memory of its own, which becomes registers
            memory.append(lowering.copy(start, "the carry of a loop"))
        else:
            others = (*reading, *filter(None, memory), *init[k + 1 :])
            memory.append(lowering.writable(start, "the carry of a loop", *others, result=k))
        after = lambda steps: Array((), position(first + steps * stride))  # noqa: B023
        given.append(memory[k] if first is None else after(step))
        results.append(memory[k] or after(count))
    return memory, given, results  # type: ignore[return-value]


def _without(body: Tape, wanted: Sequence[bool]) -> Tape:
    return body if all(wanted) else with_inputs(narrowed(body, wanted)[0], body.inputs)
