"""A planned program as one LLVM module.

Its entry point is `int32 program(void **arguments, char *scratch, double *detail)`. That returns 0,
or a failed check's number plus 1 with the offending value in `detail`, or NO_MEMORY or INTERRUPTED.
Each kernel is a function of its own, whose pointers are known not to alias.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from llvmlite import ir

from fad.backends.cpu import interrupts, jit, llvm, pool
from fad.backends.cpu.llvm import BYTES, F64, I32, I64, VOID, i64, intrinsic
from fad.backends.cpu.routines import form
from fad.backends.cpu.scalar import Scalars
from fad.backends.cpu.vector import emit_lanes
from fad.loops.exprs import Buffer, Role
from fad.loops.index import Axis
from fad.loops.statements import (
    Call,
    If,
    Loop,
    Order,
    Program,
    Require,
    Reserve,
    Statement,
    Store,
    private_buffers,
    work,
)

ENTRY = "program"
SIGNATURE = ir.FunctionType(I32, [BYTES.as_pointer(), BYTES, F64.as_pointer()])
NO_MEMORY = -1
_INLINED_WORK = 2000  # a smaller kernel is left to LLVM to inline

Axes = Mapping[Axis, ir.Value]


def _pointer_type(buffer: Buffer) -> ir.Type:
    return llvm.memory_type(buffer.dtype).as_pointer()


class _Function:
    """Emits statements into one function. `find` gives the buffers that are not on its own stack."""

    def __init__(self, b: ir.IRBuilder, find: Callable[[Buffer], ir.Value]) -> None:
        self.b, self._find = b, find
        self._stack: dict[Buffer, ir.Value] = {}

    def address(self, buffer: Buffer) -> ir.Value:
        return self._stack[buffer] if buffer in self._stack else self._find(buffer)

    def block(self, block: Iterable[Statement], axes: Axes, private: Iterable[Buffer] = ()) -> None:
        for buffer in private:
            if buffer not in self._stack:
                count = buffer.size if buffer.size > 1 else None
                self._stack[buffer] = llvm.stack_slot(self.b, llvm.memory_type(buffer.dtype), count)
        scalars = Scalars(self.b, self.address, axes, is_step=bool(axes) and isinstance(self, _Section))
        for statement in block:
            if isinstance(statement, Store):
                scalars.store(statement)
                continue
            self.statement(statement, scalars)
            for buffer in statement.written:
                scalars.forget(buffer)

    def statement(self, statement: Statement, scalars: Scalars) -> None:
        b = self.b
        match statement:
            case Loop():
                self.loop(statement, scalars)
            case If(test, yes, no):
                with b.if_else(scalars.value(test)) as branches:
                    for branch, block in zip(branches, (yes, no), strict=True):
                        with branch:
                            self.block(block, scalars.axes)
            case Call(routine, inputs, outputs):
                pointers = [b.gep(self.address(r.buffer), [scalars.index(r.start)]) for r in inputs + outputs]
                form(routine, b, statement, pointers)
            case _:
                raise TypeError(statement)

    def loop(self, loop: Loop, scalars: Scalars) -> None:
        b, stop = self.b, i64(loop.axis.extent)
        if loop.limit is not None:
            stop = intrinsic(b, "smin", stop, scalars.index(loop.limit))
        if loop.order is Order.LANES:
            emit_lanes(scalars, loop, stop)
            return
        after = loop.test and b.append_basic_block("ended")
        with interrupts.steps(b, loop, stop) as i:
            axes = {**scalars.axes, loop.axis: i}
            if loop.test is not None:
                going = b.append_basic_block("step")
                b.cbranch(Scalars(b, self.address, axes).value(loop.test), going, after)
                b.position_at_end(going)
            self.block(loop.body, axes, loop.private)
        if after:
            b.branch(after)
            b.position_at_end(after)


class _Section(_Function):
    """Control flow and scalar code, which reach all memory through the program's own three pointers."""

    def __init__(self, b: ir.IRBuilder, program: Program, numbers: Mapping[Buffer, int]) -> None:
        super().__init__(b, self._locate)
        self.program, self.numbers = program, numbers
        self.arguments, self.scratch, self.detail = b.function.args[:3]

    def _locate(self, buffer: Buffer) -> ir.Value:
        b = self.b
        if buffer.role is Role.ARGUMENT:
            raw = b.load(b.gep(self.arguments, [i64(self.numbers[buffer])]))
        else:
            raw = b.load(self.slot(buffer)[0]) if buffer.role is Role.GROWING else self._in_scratch(buffer)
        return b.bitcast(raw, _pointer_type(buffer))

    def _in_scratch(self, buffer: Buffer, extra: int = 0) -> ir.Value:
        return self.b.gep(self.scratch, [i64(self.program.offsets[buffer] + extra)], inbounds=True)

    def slot(self, buffer: Buffer) -> tuple[ir.Value, ir.Value]:
        """Where a growing buffer's address and its capacity are kept."""
        address, capacity = self._in_scratch(buffer), self._in_scratch(buffer, 8)
        return self.b.bitcast(address, BYTES.as_pointer()), self.b.bitcast(capacity, I64.as_pointer())

    def statement(self, statement: Statement, scalars: Scalars) -> None:
        b = self.b
        match statement:
            case Require(test, number, details):
                values = [scalars.value(detail) for detail in details]
                with b.if_then(b.not_(scalars.value(test)), likely=False):
                    for value in values:
                        b.store(value, self.detail)
                    b.ret(ir.Constant(I32, number + 1))
            case Reserve(buffer, size):
                self._reserve(buffer, scalars.index(size))
            case Loop(order=Order.SECTION):
                status = self.call_section(statement, scalars.axes)
                with b.if_then(b.icmp_signed("!=", status, ir.Constant(I32, 0)), likely=False):
                    b.ret(status)
            case Loop() if not statement.is_control:
                self._call_kernel(statement, scalars.axes)
            case _:
                super().statement(statement, scalars)

    def _reserve(self, buffer: Buffer, size: ir.Value) -> None:
        b, (address, capacity) = self.b, self.slot(buffer)
        with b.if_then(b.icmp_signed(">", size, b.load(capacity)), likely=False):
            itemsize, old = i64(buffer.dtype.itemsize), b.load(capacity)
            used = b.call(self._bytes_grown(), [self.scratch])
            more = b.mul(intrinsic(b, "umin", b.sub(size, old), i64(2**58)), itemsize)
            left = b.sub(i64(self.program.room), b.add(used, more))

            def give_up_if(condition: ir.Value) -> None:
                with b.if_then(condition, likely=False):
                    b.store(b.sitofp(b.add(used, more), F64), self.detail)
                    b.ret(ir.Constant(I32, NO_MEMORY))

            give_up_if(b.icmp_signed("<", left, i64(0)))
            # Half as much again, while that leaves most of the room to the others.
            spare = intrinsic(
                b, "smin", b.add(b.lshr(old, i64(1)), i64(64)), b.lshr(b.udiv(left, itemsize), i64(3))
            )
            wanted = intrinsic(b, "smax", size, b.add(old, spare))
            grown = llvm.call(b, "realloc", BYTES, b.load(address), b.mul(wanted, itemsize))
            give_up_if(b.icmp_unsigned("==", grown, ir.Constant(BYTES, None)))
            b.store(grown, address)
            b.store(wanted, capacity)

    def _bytes_grown(self) -> ir.Function:
        """Given the scratch memory, the bytes that all growing buffers hold."""
        module = self.b.module
        if "bytes_grown" not in module.globals:
            b, total = llvm.internal_function(module, "bytes_grown", I64, [BYTES]), i64(0)
            b.function.attributes.add("noinline")
            for buffer, offset in self.program.offsets.items():
                if buffer.role is Role.GROWING:
                    capacity = b.load(
                        b.bitcast(b.gep(b.function.args[0], [i64(offset + 8)]), I64.as_pointer())
                    )
                    total = b.add(total, b.mul(capacity, i64(buffer.dtype.itemsize)))
            b.ret(total)
        return module.globals["bytes_grown"]

    def call_section(self, section: Loop, axes: Axes) -> ir.Value:
        module = self.b.module
        b = llvm.internal_function(
            module, module.get_unique_name("section"), I32, [*SIGNATURE.args, *[I64] * len(axes)]
        )
        b.function.attributes.add("noinline")
        b.function.args[0].add_attribute("noalias")
        inner_axes = dict(zip(axes, b.function.args[3:], strict=True))
        _Section(b, self.program, self.numbers).block(section.body, inner_axes, section.private)
        b.ret(ir.Constant(I32, 0))
        return self.b.call(b.function, [self.arguments, self.scratch, self.detail, *axes.values()])

    def _call_kernel(self, loop: Loop, axes: Axes) -> None:
        private = set(private_buffers([loop]))
        buffers = [b for b in dict.fromkeys(access.buffer for access in loop.accesses) if b not in private]
        values = [*map(self.address, buffers), *axes.values()]
        if loop.order is not Order.THREADS:
            self.b.call(_kernel(self.b.module, loop, buffers, list(axes)), values)
            return
        kernel = _kernel(self.b.module, loop, buffers, [*axes, loop.axis])
        layout = ir.LiteralStructType([value.type for value in values])
        field = lambda b, context, k: b.gep(context, [ir.Constant(I32, 0), ir.Constant(I32, k)])
        b = llvm.internal_function(self.b.module, f"{kernel.name}.chunk", VOID, [I64, BYTES])
        b.function.attributes.add("noinline")
        number, context = b.function.args[0], b.bitcast(b.function.args[1], layout.as_pointer())
        b.call(kernel, [*(b.load(field(b, context, k)) for k in range(len(values))), number])
        b.ret_void()
        context = llvm.stack_slot(self.b, layout)
        for k, value in enumerate(values):
            self.b.store(value, field(self.b, context, k))
        pool.emit_chunks(self.b, b.function, loop.axis.extent, self.b.bitcast(context, BYTES))


def _kernel(module: ir.Module, loop: Loop, buffers: Sequence[Buffer], axes: Sequence[Axis]) -> ir.Function:
    """The whole loop or, if its own axis is among `axes`, one iteration."""
    types = [*map(_pointer_type, buffers), *[I64] * len(axes)]
    b = llvm.internal_function(module, module.get_unique_name("kernel"), VOID, types)
    if work([loop]) > _INLINED_WORK:
        b.function.attributes.add("noinline")
    pointers = dict(zip(buffers, b.function.args, strict=False))
    for pointer in pointers.values():
        pointer.add_attribute("noalias")
    function = _Function(b, pointers.__getitem__)
    values = dict(zip(axes, b.function.args[len(buffers) :], strict=True))
    if loop.axis in values:
        function.block(loop.body, values, loop.private)
    else:
        function.block([loop], values)
    b.ret_void()
    return b.function


def generate(program: Program) -> ir.Module:
    module = jit.new_module()
    b = ir.IRBuilder(ir.Function(module, SIGNATURE, ENTRY).append_basic_block("entry"))
    main = _Section(b, program, {buffer: n for n, buffer in enumerate(program.arguments)})
    slots = [main.slot(buffer) for buffer in program.offsets if buffer.role is Role.GROWING]
    for address, capacity in slots:
        b.store(ir.Constant(BYTES, None), address)
        b.store(i64(0), capacity)
    (body,) = program.body
    assert isinstance(body, Loop)
    status = main.call_section(body, {})
    for address, _ in slots:
        llvm.call(b, "free", VOID, b.load(address))
    b.ret(status)
    return module
