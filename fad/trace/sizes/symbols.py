"""A trace's sizes at run time: which integers become symbols, their bounds, and the guards that they need."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fad import ops
from fad.errors import IndexingError, ShapeError, Source, UnsupportedError, user_source
from fad.ops import table
from fad.tape import INDEX, Atom, Shape, current
from fad.tape.sizes import (
    Extent,
    Size,
    Symbol,
    as_atom,
    bounds,
    capacities,
    capacity,
    of_symbol,
    reduced,
    sizes_in,
)
from fad.trace.sizes.padding import emit_padded

if TYPE_CHECKING:
    from fad.trace.trace import Trace

UNBOUNDED = 2**62
_DEEPEST = 12  # operations looked through in an integer's definition
_ROOMY = 2**20  # elements. A larger array should not be mostly slack
_MOST_ROOM = 2**31
LEAST_CAPACITY = 16
_ARITHMETIC = {
    table.add: operator.add,
    table.subtract: operator.sub,
    table.multiply: operator.mul,
    table.negative: operator.neg,
}


def next_capacity(length: int) -> int:
    return max(1 << (length - 1).bit_length(), LEAST_CAPACITY)


def is_found_here(n: Extent) -> bool:
    """Whether the present step or arm computes this length, so that nothing outside it can know the length."""
    builder = current()
    if type(n) is not Size or not builder.depth:
        return False
    atoms = {symbol.atom for symbol in n.symbols}
    return n.depth >= builder.depth or any(not atoms.isdisjoint(e.outputs) for e in builder.equations)


def _evaluated(size: Size, value: Callable[[Symbol], int]) -> int:
    values = {symbol: value(symbol) for symbol in size.symbols}
    return sum(n * math.prod(values[s] for s in symbols) for symbols, n in size.terms.items())


@dataclass(frozen=True)
class Policy:
    """Which sizes may vary, of those that a guard could fix instead. Inside a compiled loop there is no such choice."""

    masks: bool = False
    lines: Collection[Source | None] = (
        frozenset()
    )  # where an integer has given different sizes on earlier calls
    lists: bool = False  # those that a rolled loop fills


class Sizes:
    """Implements `tape.sizes.Judge`."""

    as_number: Callable[[Atom], Any]  # makes a traced Python int; set by the layer that can

    def __init__(self, trace: Trace) -> None:
        self.trace, self.policy = trace, Policy()
        self.symbols: dict[Atom, Symbol] = {}
        self.fixed_at: dict[Source | None, list[int]] = {}  # the integers that became sizes under guards
        self._narrowed: dict[Symbol, None] = {}  # those whose bounds rest on guards
        self.has_lists = False  # whose lengths are left to run time
        self.fallbacks: dict[Source | None, None] = {}  # the lines that needed an exact length

    @property
    def may_retry(self) -> bool:
        """Whether an error should be met again with exact sizes, where it is NumPy's own or does not arise."""
        is_optional = self.policy != Policy() and any(atom.depth <= 0 for atom in self.symbols)
        return is_optional and not self.trace.volatile

    # ---- Integers as sizes

    def symbol(self, atom: Atom, low: int, high: int, usual: int | None = None) -> Extent:
        if atom.fill is not None:
            return atom.fill
        if atom not in self.symbols:
            self.symbols[atom] = Symbol(atom, low, max(low, high), self, current(), usual)
            self.trace.padding = emit_padded
        return of_symbol(self.symbols[atom])

    def found(self, atom: Atom, most: int) -> Extent:
        """A length that a loop or a branch hands on."""
        return (
            self.symbol(atom, 0, most)
            if atom.depth > 0 or self.policy.masks
            else int(self.trace.assume(atom))
        )

    def of(self, atom: Atom, depth: int = _DEEPEST) -> Extent:
        """An int64 as a polynomial. This adds no guard."""
        if atom in self.symbols:
            return of_symbol(self.symbols[atom])
        if atom.depth < 0:
            return int(self.trace.peek(atom))
        if depth and atom.op in _ARITHMETIC:
            return _ARITHMETIC[atom.op](*(self.of(x, depth - 1) for x in atom.operands))  # type: ignore[index, operator]
        return self.symbol(atom, *self._range(atom, depth))

    def _range(self, atom: Atom, depth: int) -> tuple[int, int]:
        if known := self.trace.range_of(atom):
            return max(known[0], -UNBOUNDED), min(known[1], UNBOUNDED)
        op, operands = atom.op, atom.operands[atom.op is ops.where :]
        divisor = operands[-1].fill if op in (table.floor_divide, table.remainder) else None
        if not depth or not (op in (table.maximum, table.minimum, ops.where) or (divisor or 0) > 0):
            return -UNBOUNDED, UNBOUNDED
        lows, highs = zip(*(bounds(self.of(x, depth - 1)) for x in operands), strict=True)
        if divisor:
            return (0, divisor - 1) if op is table.remainder else (lows[0] // divisor, highs[0] // divisor)
        return (max if op is table.maximum else min)(lows), (min if op is table.minimum else max)(highs)

    def may_vary(self, atoms: Sequence[Atom]) -> bool:
        """Whether sizes made of these integers should vary. If not, the caller puts guards on them."""
        if any(x.depth > 0 for x in atoms) or any(s.low < s.high for x in atoms for s in self._behind(x)):
            return True
        if not self.policy.masks or all(x.depth < 0 for x in atoms):
            return False
        if (line := user_source()) in self.policy.lines:
            return True
        self.fixed_at.setdefault(line, []).extend(int(self.trace.peek(x)) for x in atoms)
        return False

    def may_vary_with(self, integers: Atom) -> bool:
        """Likewise for an array of counts or positions."""
        weights = ops.reshape(ops.iota((integers.size,)) + 1, integers.shape)
        return integers.depth >= 0 and self.may_vary([ops.reduce("add", ops.cast(integers, INDEX) * weights)])

    def is_from_a_length(self, atom: Atom) -> bool:
        return any(self._behind(atom))

    def _behind(self, atom: Atom) -> Iterator[Symbol]:
        """The symbols that a number is computed from."""
        level = {atom}
        for _ in range(_DEEPEST if self.symbols else 0):
            yield from (self.symbols[x] for x in level if x in self.symbols)
            level = {x for value in level for x in value.operands if not x.shape}

    def extent(self, atom: Atom) -> Extent:
        """An integer as the length of an axis."""
        if not self.may_vary([atom]):
            return int(self.trace.assume(atom, "an integer"))
        return self.bounded(self.of(ops.cast(atom, INDEX)))

    def bounded(self, size: Extent) -> Extent:
        """One without a bound gets a capacity from its value on this call."""
        if type(size) is Size and capacity(size) > _MOST_ROOM:
            for symbol in size.symbols:
                self._bracket(symbol, "a bound of an array's length")
        return reduced(size)

    def _bracket(self, symbol: Symbol, purpose: str, headroom: int = 1) -> None:
        """Puts guards on a symbol that hold until it doubles."""
        value = int(self.trace.peek(symbol.atom, purpose))
        low, high = min(value, 0), next_capacity(abs(value) * headroom)
        if symbol.low < low or symbol.high > high:
            self.trace.assume((symbol.atom >= low) & (symbol.atom <= high), purpose)
            symbol.low, symbol.high = max(symbol.low, low), min(symbol.high, high)
            self._narrowed[symbol] = None

    def guard_again(self, gone: Collection[Atom]) -> None:
        """After equations were taken back, among which such guards may have been."""
        for symbol in [s for s in self._narrowed if s.atom not in gone and s.scope.is_open]:
            self.trace.assume((symbol.atom >= symbol.low) & (symbol.atom <= symbol.high))

    def narrow(self, shape: Shape, operand: int) -> None:
        """Before an array is made whose capacity may be far more than any run needs, such as all pairs of a few."""
        if math.prod(capacities(shape)) <= max(_ROOMY, 4 * operand):
            return
        for symbol in dict.fromkeys(s for n in sizes_in(shape) for s in n.symbols):
            if symbol.atom.depth <= 0 and symbol.high > 4 * int(self.trace.peek(symbol.atom)):
                self._bracket(symbol, "a bound of an array's length", headroom=2)
        if math.prod(capacities(shape)) > max(_MOST_ROOM, operand):
            for n in shape:
                operator.index(n)

    def extreme(self, pick: Callable[..., int], first: Extent, second: Extent) -> Extent:
        """The `max` or `min` of two sizes."""
        low, high = bounds(first - second)
        if low >= 0 or high <= 0:
            return first if (low >= 0) == (pick is max) else second
        row = table.maximum if pick is max else table.minimum
        return self.symbol(row(as_atom(first), as_atom(second)), *map(pick, bounds(first), bounds(second)))

    def quotient(self, size: Size, divisor: Extent) -> Extent:
        divisor = divisor if type(divisor) is Size and bounds(divisor)[0] > 0 else int(divisor)
        ends = [a // b for a, b in itertools.product(bounds(size), bounds(divisor))]
        return self.symbol(table.floor_divide(as_atom(size), as_atom(divisor)), min(ends), max(ends))

    def number(self, size: Extent) -> Any:
        if type(size := reduced(size)) is not Size:
            return size
        atom = as_atom(size)
        self.trace.ranges.setdefault(atom, bounds(size))
        return Sizes.as_number(atom)

    # ---- What bounds do not settle

    def decide(self, comparison: Callable[[Any, Any], Any], difference: Size) -> bool:
        if difference.depth > 0:
            return comparison(self.fix(difference), 0)
        test = {operator.eq: table.equal, operator.ne: table.not_equal}.get(comparison, comparison)
        outcome = bool(self.trace.assume(test(as_atom(difference), 0), "a length"))
        if comparison in (operator.eq, operator.ne) and outcome == (comparison is operator.eq):
            symbol, *others = difference.symbols
            if not others:
                self._fixed(symbol)
        return outcome

    def fix(self, size: Size) -> int:
        return _evaluated(size, self._fixed)

    def _fixed(self, symbol: Symbol) -> int:
        if symbol.atom.depth <= 0:
            return int(self.trace.assume(symbol.atom, "a length"))
        if (usual := symbol.usual) is None:
            raise UnsupportedError(
                "an exact length is needed here, but this one differs between the steps of a compiled loop, "
                "the branches of fad.cond or the lanes of fad.vmap.",
                "Reduce the array, or assign it to a part of one whose shape is fixed.",
            )
        fault = lambda n: IndexingError(
            f"a slice of {usual} elements does not lie inside its array, which leaves {n:.0f}.",
            "This line needs the same length on every step of a compiled loop.",
        )
        self.trace.require(table.equal(symbol.atom, usual), fault, symbol.atom)
        if current() is symbol.scope:  # a check in a branch says nothing outside it
            symbol.low = symbol.high = usual
        return usual

    def note_guard(self, atom: Atom) -> None:
        """An integer now has a guard on its value. So has a length that it is computed from."""
        behind = [s for s in self._behind(atom) if s.low < s.high and s.atom.depth <= 0]
        if atom in self.symbols and behind:
            symbol = self.symbols[atom]
            symbol.low = symbol.high = int(self.trace.peek(atom))
            self.fallbacks[user_source()] = self._narrowed[symbol] = None
        elif len(behind) == 1 and atom.op in _ARITHMETIC:
            self.trace.assume(behind[0].atom)

    def agree(self, first: Extent, second: Extent) -> Extent | None:
        difference = first - second
        low, high = bounds(difference)
        if difference.depth <= 0 or low > 0 or high < 0:
            if first != second:
                return None
        else:
            other = next((f"{n}" for n in (second, first) if type(n) is not Size), "another length")
            fault = lambda n: ShapeError(
                f"operands could not be broadcast together: an axis of length {n:.0f} meets one of {other}.",
                "Inside a compiled loop, a length that varies is not broadcast when it is 1." * (n == 1),
            )
            own = as_atom(first if type(first) is Size else second)
            self.trace.require(table.equal(as_atom(first), as_atom(second)), fault, own)
        rank = lambda n: (type(n) is Size, capacity(n), [s.serial for s in getattr(n, "symbols", ())])
        return min(reduced(first), reduced(second), key=rank)

    def refuse_if_wasteful(self, shape: Shape) -> None:
        """For an array that is too late to `narrow`. The function is then traced again, with exact sizes."""
        room = math.prod(capacities(shape))
        is_large = room > 4 * _ROOMY and all(getattr(n, "depth", 0) <= 0 for n in shape)
        if self.may_retry and is_large and room > 4 * self.value(math.prod(shape)):
            raise UnsupportedError("this array would be mostly slack.")

    def shown(self, size: Size) -> str:
        if size.depth > 0 or not self.trace.is_open:
            return f"up to {capacity(size)}"
        return str(self.value(size))

    def value(self, size: Extent) -> int:
        """On this call."""
        return (
            _evaluated(size, lambda symbol: int(self.trace.peek(symbol.atom))) if type(size) is Size else size
        )
