"""Small conveniences over llvmlite that treat scalars and vectors alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from fad.backends.cpu.jit import target

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
VOID = ir.VoidType()
BYTES = I8.as_pointer()


def memory_type(dtype: np.dtype) -> ir.Type:
    """The type of an array element. A bool is a byte in memory and a bit in a register."""
    if dtype.kind == "f":
        return F32 if dtype.itemsize == 4 else F64
    return ir.IntType(8 * dtype.itemsize)


def lanes(value: ir.Value) -> int:
    """The length of a vector, or 0 for a scalar."""
    return value.type.count if isinstance(value.type, ir.VectorType) else 0


def element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def widened(kind: ir.Type, count: int) -> ir.Type:
    return ir.VectorType(kind, count) if count else kind


class _Splat(ir.Constant):
    """A vector constant written once rather than lane by lane, which keeps the IR's text short."""

    def __init__(self, kind: ir.VectorType, number: Any) -> None:
        self.type, self.constant = kind, number

    def _get_reference(self) -> str:
        return f"splat ({ir.Constant(self.type.element, self.constant)})"


def constant(kind: ir.Type, number: Any) -> ir.Constant:
    """`number` in every lane of `kind`."""
    if isinstance(kind, ir.VectorType):
        return _Splat(kind, number)
    return ir.Constant(kind, number)


def i64(number: int) -> ir.Constant:
    return ir.Constant(I64, number)


def shuffle(b: ir.IRBuilder, first: ir.Value, second: ir.Value | None, picks: Sequence[int]) -> ir.Value:
    second = ir.Constant(first.type, ir.Undefined) if second is None else second
    order = None if not any(picks) else list(picks)
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), order))


def splat(b: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    """`value` as a vector of `count` lanes; unchanged if it is one already, or if `count` is 0."""
    if not count or lanes(value):
        return value
    empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    return shuffle(b, b.insert_element(empty, value, ir.Constant(I32, 0)), None, [0] * count)


def suffix(kind: ir.Type) -> str:
    """How LLVM spells `kind` in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else str(kind.intrinsic_name)


def call(b: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an external function, declaring it on first use."""
    function = b.module.globals.get(name)
    if function is None:
        function = ir.Function(b.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return b.call(function, arguments)


def intrinsic(b: ir.IRBuilder, name: str, *arguments: ir.Value) -> ir.Value:
    """Calls `llvm.<name>`, whose result has its first argument's type."""
    kind = arguments[0].type
    return call(b, f"llvm.{name}.{suffix(kind)}", kind, *arguments)


def _halves(
    b: ir.IRBuilder, pointer: ir.Value, mask: ir.Value | None
) -> list[tuple[ir.Value, ir.Value, range]]:
    """On AVX, the address, mask and lanes of each half of a masked access that is wider than a register.

    Left to split it, LLVM 22 may drop the mask of a half that it finds to be wholly off.
    """
    element = pointer.type.pointee
    bits = element.width if isinstance(element, ir.IntType) else 32 if element == F32 else 64
    if mask is None or target().vector_bytes != 32 or lanes(mask) * bits <= 256:
        return []
    half = 1 << (lanes(mask) - 1).bit_length() - 1
    parts = range(half), range(half, lanes(mask))
    return [(b.gep(pointer, [i64(part.start)]), shuffle(b, mask, None, part), part) for part in parts]


def load_vector(b: ir.IRBuilder, pointer: ir.Value, count: int, mask: ir.Value | None = None) -> ir.Value:
    """`count` consecutive elements. Lanes that `mask` turns off are 0, and touch no memory."""
    if halves := _halves(b, pointer, mask):
        low, high = (load_vector(b, place, len(part), own) for place, own, part in halves)
        high = shuffle(b, high, None, [lane % lanes(high) for lane in range(lanes(low))])
        return shuffle(b, low, high, range(count))
    kind = ir.VectorType(pointer.type.pointee, count)
    address = b.bitcast(pointer, kind.as_pointer())
    if mask is None:
        return b.load(address, align=1)
    name = f"llvm.masked.load.{suffix(kind)}.p0"
    return call(b, name, kind, address, ir.Constant(I32, 1), mask, _zeros_for_masked_load(b, kind))


def _hidden_zeros(b: ir.IRBuilder, kind: ir.Type) -> ir.Value:
    """Zeros that LLVM cannot see through."""
    name = f"zeros.{suffix(kind)}"
    if name not in b.module.globals:
        zeros = ir.GlobalVariable(b.module, kind, name)
        zeros.linkage, zeros.initializer = "internal externally_initialized", ir.Constant(kind, None)
        zeros.global_constant = True
    return b.load(b.module.globals[name])


def _zeros_for_masked_load(b: ir.IRBuilder, kind: ir.VectorType) -> ir.Value:
    """LLVM 22 may turn the unused lanes of constant zeros into undefined ones.

    It then aborts the process on AVX, whose masked load has no form for the mixture.
    """
    return _hidden_zeros(b, kind) if target().vector_bytes == 32 else ir.Constant(kind, None)


def _mask_for_store(b: ir.IRBuilder, mask: ir.Value, kind: ir.Type) -> ir.Value:
    """On AVX-512, a store of narrow integers gets a mask that LLVM cannot take for a constant.

    LLVM 22 merges a truncation into the store. If it then finds that one lane is on, it stores that lane
    at its width before the truncation. It also makes truncations of its own, so no such store is exempt.
    """
    if target().vector_bytes != 64 or not isinstance(kind, ir.IntType) or kind.width == 64:
        return mask
    return b.or_(mask, splat(b, _hidden_zeros(b, I1), lanes(mask)))


def store_vector(b: ir.IRBuilder, value: ir.Value, pointer: ir.Value, mask: ir.Value | None = None) -> None:
    address = b.bitcast(pointer, value.type.as_pointer())
    if halves := _halves(b, pointer, mask):
        for place, own, part in halves:
            store_vector(b, shuffle(b, value, None, part), place, own)
    elif mask is None:
        b.store(value, address, align=1)
    else:
        mask = _mask_for_store(b, mask, value.type.element)
        call(b, f"llvm.masked.store.{suffix(value.type)}.p0", VOID, value, address, ir.Constant(I32, 1), mask)


def prefetch(b: ir.IRBuilder, pointer: ir.Value, offset: int) -> None:
    """Asks for the cache line `offset` bytes on, which need not exist."""
    line = b.gep(b.bitcast(pointer, BYTES), [i64(offset)])
    call(b, "llvm.prefetch.p0", VOID, line, *(ir.Constant(I32, n) for n in (0, 3, 1)))  # read, keep, data


def element_addresses(b: ir.IRBuilder, pointer: ir.Value, positions: ir.Value) -> ir.Value:
    """A vector of pointers. llvmlite can write this instruction, but types it only for a scalar."""
    addresses = b.gep(pointer, [i64(0)])
    addresses.indices = [positions]
    addresses.type = ir.VectorType(pointer.type, lanes(positions))
    return addresses


def stack_slot(b: ir.IRBuilder, kind: ir.Type, count: int | None = None) -> ir.Value:
    """Stack memory, reserved once in the function's entry block wherever `b` stands."""
    entry = ir.IRBuilder(b.function.entry_basic_block)
    entry.position_at_start(entry.block)
    slot = entry.alloca(kind, count)
    if count:
        slot.align = 64
    if b.block is entry.block:
        b.position_at_end(b.block)
    return slot


@contextlib.contextmanager
def counted(b: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """`for i in range(start, stop, step)` around whatever the `with` block emits."""
    before = b.block
    body, after = b.append_basic_block("loop"), b.append_basic_block("done")
    b.cbranch(b.icmp_signed("<", start, stop), body, after)
    b.position_at_end(body)
    i = b.phi(start.type)
    i.add_incoming(start, before)
    yield i
    following = b.add(i, ir.Constant(i.type, step), flags=["nsw"])
    i.add_incoming(following, b.block)
    b.cbranch(b.icmp_signed("<", following, stop), body, after)
    b.position_at_end(after)


def internal_function(
    module: ir.Module, name: str, result: ir.Type, parameters: Sequence[ir.Type]
) -> ir.IRBuilder:
    """Starts a function that only this module sees. The builder's `.function` is the function."""
    function = ir.Function(module, ir.FunctionType(result, parameters), name)
    function.linkage = "internal"
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block("entry"))
