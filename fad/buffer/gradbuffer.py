"""GradBuffer: accumulated gradients as a value.

Its methods are plain NumPy without updates in place, so they mean the same inside and outside a trace.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fad import tree
from fad.buffer import mistakes
from fad.buffer.contents import Contents
from fad.buffer.layout import Layout, Mode, Slot, per_leaf
from fad.buffer.ledger import NOTHING, TAKEN, Ledger, in_one_unit
from fad.buffer.norms import norm_and_unit
from fad.buffer.rows import RowGradient, Rows, Terms
from fad.buffer.values import (
    all_finite,
    as_dtype,
    as_stored,
    may_be_nonzero,
    narrowed,
    non_negative,
    quietly,
    rescaled,
    scalar,
    scaled,
    unshared,
    where_it_lies,
    zeros,
)
from fad.errors import ArgumentError, DTypeError, EmptyGradientError, RangeError
from fad.numpy.protocol.operands import check
from fad.runtime.device.transfer import placed_like, to_device, to_host
from fad.tape.dtypes import real_of, working
from fad.trace.leaves import is_on_gpu
from fad.trace.spendable import Spendable, Spent, SpentMark
from fad.trace.trace import active_trace
from fad.trace.tracer import Tracer


def _emptied(slot: Slot, absent: bool = False) -> Any:
    return Rows.empty(slot.type) if slot.is_sparse else zeros(slot.type, absent)


def _arrays_of(total: Any) -> tuple[Any, ...]:
    return total.arrays if isinstance(total, Rows) else (total,)


class GradBuffer(Spendable):
    """For each leaf of the parameters, a weighted sum of gradients and the sum of their weights.

    A buffer is a value and a tree: every method returns a new one, and its numbers never change.
    Make one with `GradBuffer.like(params)`.
    """

    __slots__ = ()
    _layout: Layout

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise DTypeError("a GradBuffer is made with GradBuffer.like(params).")

    @classmethod
    def like(
        cls,
        params: Any,
        *,
        reduction: str = "sum",
        mode: Any = Mode.ACCUMULATE,
        dtype: Any = None,
        sparse: Any = None,
    ) -> GradBuffer:
        """A zeroed buffer for gradients of `params`.

        With reduction="mean", `grads` divides each sum by its weight. `mode` is one Mode, a prefix
        tree of them or a function of a leaf's path. `dtype` may be wider than the parameters'.
        The leaves that `sparse` picks, as `only` would, hold just the rows that have a gradient.
        """
        layout = Layout.of(params, reduction, mode, dtype, sparse)
        mistakes.warn_if_tied(params, {slot.place: slot.is_stored for slot in layout.slots})
        sums = [_emptied(slot) if slot.is_stored else None for slot in layout.slots]
        empty = cls._assemble(layout, sums, Ledger.empty(len(sums)))
        return placed_like(empty, params)

    @classmethod
    def _assemble(
        cls,
        layout: Layout,
        sums: Sequence[Any],
        ledger: Ledger,
        mark: SpentMark | None = None,
        sparse: bool = False,
    ) -> GradBuffer:
        stored = [
            x
            for total, slot in zip(sums, layout.slots, strict=True)
            if slot.is_stored
            for x in _arrays_of(total)
        ]
        arrays = [as_stored(array) for array in (*stored, ledger.pack())]
        made = cls._make(layout, arrays, mark, sparse)._audited()
        return made if active_trace() else made._release()

    def _derived(
        self, sums: Sequence[Any], ledger: Ledger, mark: SpentMark | None = None, sparse: bool = False
    ) -> GradBuffer:
        """It shares no memory with this buffer, so that either can be donated."""
        own = [
            unshared(total) if total is not None and _arrays_of(total)[0] is _arrays_of(old)[0] else total
            for total, old in zip(sums, self._sums, strict=True)
        ]
        return self._assemble(self._layout, own, ledger, mark, sparse or self._sparse)

    def _release(self) -> Self:
        if is_on_gpu(self._arrays[-1]):  # reading its flags would wait for the device
            return self
        present = self._ledger.present
        if not present.all():
            stored = (
                x if present[i] or slot.is_sparse else zeros(slot.type, absent=True)
                for i, slot, total in self._slots()
                if slot.is_stored
                for x in _arrays_of(total)
            )
            self._arrays = (*stored, self._arrays[-1])
        return self

    def _audited(self) -> Self:
        packed = self._arrays[-1]
        # Reading a GPU's would wait for the device, so that is left to the next step.
        may_leak = packed.item(-1) if type(packed) is np.ndarray else type(packed) is Tracer
        if may_leak and mistakes.report_leak(self._layout, packed[-1]):
            self._arrays = (*self._arrays[:-1], as_stored(np.concatenate([packed[:-1], np.zeros(1)])))
        return self

    def _auditing(self, constant: Callable[[Any], str], name: str) -> list[str]:
        on_host = f"type({name}_ledger := {name}._arrays[-1]) is {constant(np.ndarray)}"
        return [f"if {on_host} and {name}_ledger.item(-1): {name}._audited()"]

    @classmethod
    def _from_contents(cls, contents: Contents, spent: Spent | None) -> GradBuffer:
        """Pickles name this. Out of band, their arrays are views of memory that is not ours to donate."""
        layout, sums, ledger = contents.parts()
        return cls._assemble(
            layout, [None if total is None else unshared(total) for total in sums], ledger, [spent]
        )

    def _contents(self) -> Contents:
        here = to_host(self) if is_on_gpu(self._arrays[-1]) else self
        return Contents.of(here._layout, here._sums, here._ledger)

    @property
    def _ledger(self) -> Ledger:
        self._check_owned()
        packed = self._arrays[-1]
        return Ledger.unpack(to_host(packed) if is_on_gpu(packed) else packed)

    @property
    def _sums(self) -> list[Any]:
        self._check_owned()
        arrays = iter(self._arrays)
        take = lambda slot: (
            Rows(*itertools.islice(arrays, len(Rows.PARTS))) if slot.is_sparse else next(arrays)
        )
        return [take(slot) if slot.is_stored else None for slot in self._layout.slots]

    def _slots(self) -> Iterator[tuple[int, Slot, Any]]:
        return zip(range(len(self._layout.slots)), self._layout.slots, self._sums, strict=True)

    def _in_mode(self, mode: Mode) -> list[bool]:
        return [slot.mode is mode for slot in self._layout.slots]

    def _per_leaf(self, choice: Any, kind: type, what: str) -> list[Any]:
        return per_leaf(
            choice, self._layout.structure, [slot.place for slot in self._layout.slots], kind, what
        )

    def _picked(self, only: Any, method: str) -> list[bool]:
        picked = self._per_leaf(True if only is None else only, bool, "only")
        mistakes.warn_if_none_picked(picked, method)
        return picked

    def _after_gradient(
        self, ledger: Ledger, weight: Any, taken: Any, has_entry: Sequence[bool], is_nonzero: Sequence[bool]
    ) -> Ledger:
        mistakes.warn_if_all_frozen(self._layout)
        modes = self._in_mode(Mode.ACCUMULATE), self._in_mode(Mode.OVERWRITE)
        is_mean = self._layout.reduction == "mean"
        return ledger.after_gradient(weight, taken, *modes, has_entry, is_nonzero, is_mean)

    def _with_room_for(self, weight: Any, taken: Any) -> tuple[Ledger, Any]:
        """The ledger that one more gradient is to be added to, and the factor for the sums so far."""
        if self._layout.reduction == "sum":
            return self._ledger, 1.0
        return self._ledger.with_room_for(weight, taken, self._in_mode(Mode.OVERWRITE))

    # ---- Filling and emptying

    @where_it_lies
    @quietly
    def accumulate(self, grads: Any, weight: Any = 1.0, *, skip_nonfinite: bool = False) -> GradBuffer:
        """The buffer with `weight * grads` added. With `skip_nonfinite`, a gradient with inf or NaN is left out whole."""
        self._check_unspent("added to")
        entries = [
            None
            if entry is None or slot.mode is Mode.FROZEN
            else (Terms.of if slot.is_sparse else as_dtype)(entry, slot.type.dtype)
            for slot, entry in zip(self._layout.slots, self._layout.entries(grads, "gradient"), strict=True)
        ]
        weight = non_negative(weight, "gradient's weight")
        values = [entry.values if isinstance(entry, Terms) else entry for entry in entries]
        taken = all_finite(values) if skip_nonfinite else np.True_
        ledger, factor = self._with_room_for(weight, taken)
        adds, relative = taken & (weight > 0), weight / ledger.unit
        sums: list[Any] = []
        for (_, slot, old), entry, value in zip(self._slots(), entries, values, strict=True):
            total = rescaled(old, factor)
            term = None if value is None else np.where(adds, scaled(value, relative), 0)
            if isinstance(total, Rows):
                total = total.cleared(taken) if slot.mode is Mode.OVERWRITE else total
                sums.append(total if entry is None else total.plus(Terms(entry.rows, term)))
            elif slot.mode is Mode.OVERWRITE:
                sums.append(np.where(taken, 0 if term is None else term, total))
            else:
                sums.append(total if term is None else total + term)
        flags = [entry is not None for entry in entries], [may_be_nonzero(value) for value in values]
        return self._derived(sums, self._after_gradient(ledger, weight, taken, *flags))

    @where_it_lies
    def zero(self, set_to_none: bool = False, only: Any = None) -> GradBuffer:
        """The buffer with all leaves emptied, or those that `only` picks. With `set_to_none` they become absent."""
        if not (isinstance(set_to_none, bool) or tree.is_numeric(set_to_none)):
            raise ArgumentError(
                f"set_to_none must be True or False, not {tree.describe(set_to_none)}.",
                "To pick leaves, write buf.zero(only=...).",
            )
        return self._zeroed(self._picked(only, "zero"), bool(set_to_none))

    def _zeroed(self, picked: Sequence[bool], set_to_none: bool, carries: bool = False) -> GradBuffer:
        sums = [
            (total.cleared() if slot.is_sparse else zeros(slot.type, set_to_none))
            if picked[i] and slot.is_stored
            else total
            for i, slot, total in self._slots()
        ]
        return self._derived(sums, self._ledger.zeroed(picked, set_to_none, carries), sparse=set_to_none)

    def take(self) -> tuple[Any, GradBuffer]:
        """(grads, a zeroed buffer), for hand-written updates. This buffer is then spent."""
        self._check_steppable([True] * len(self._layout.slots))
        result = self.grads, self.zero()
        self._spend("take")
        return result

    def _check_steppable(self, owned: Sequence[bool]) -> None:
        self._check_unspent("stepped with")
        fault = lambda _: EmptyGradientError(
            "this gradient buffer has been offered no gradient since it was zeroed, so there is nothing to step with.",
            "Step with the buffer that backward or accumulate returned, and zero only after the step.",
        )
        check(np.any((self._ledger.seen > NOTHING) & np.array(owned)), None, fault)

    @where_it_lies
    def with_mode(self, mode: Any) -> GradBuffer:
        """The buffer with other modes: one Mode, a prefix tree of them, or a function of a leaf's path."""
        layout = self._layout.with_modes(self._per_leaf(mode, Mode, "mode"))
        sums = [
            (_emptied(slot) if total is None else unshared(total)) if slot.is_stored else None
            for slot, total in zip(layout.slots, self._sums, strict=True)
        ]
        return self._assemble(layout, sums, self._ledger, self._mark, self._sparse)

    @where_it_lies
    def copy(self) -> GradBuffer:
        """An independent buffer."""
        self._check_unspent("copied")
        return self._derived(self._sums, self._ledger)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> GradBuffer:
        return self.copy()

    @where_it_lies
    @quietly
    def __add__(self, later: Any) -> GradBuffer:
        if not isinstance(later, GradBuffer):
            return NotImplemented
        for operand in (self, later):
            operand._check_unspent("added to")
        layout, seen, sums = self._layout.joined(later._layout), later._ledger.seen, []
        replaces, sides = self._in_mode(Mode.OVERWRITE), [(self._ledger, 1.0), (later._ledger, 1.0)]
        if layout.reduction == "mean":
            sides = in_one_unit([self._ledger, later._ledger], replaces)
        (first, factor), (second, later_factor) = sides
        for (i, slot, own), theirs in zip(self._slots(), later._sums, strict=True):
            total, other = rescaled(own, factor), rescaled(theirs, later_factor)
            if total is None or other is None:
                either = other if total is None else total
                sums.append(None if either is None else unshared(either))
            elif slot.mode is Mode.OVERWRITE and slot.is_sparse:
                sums.append(total.cleared(seen[i] == TAKEN).merged(other, seen[i] == TAKEN))
            elif slot.mode is Mode.OVERWRITE:
                sums.append(np.where(seen[i] == TAKEN, other, total))
            else:
                sums.append(total + other)
        ledger = first.followed_by(second, replaces)
        return self._assemble(layout, sums, ledger, sparse=self._sparse or later._sparse)

    def __radd__(self, other: Any) -> GradBuffer:
        """So that Python's `sum` works on buffers."""
        return self.copy() if type(other) is int and other == 0 else NotImplemented

    # ---- Reading

    def _divisor(self, ledger: Ledger, i: int) -> Any:
        if self._layout.reduction == "sum":
            return 1
        return as_dtype(
            np.where(ledger.weights[i] > 0, ledger.weights[i], 1.0),
            working(real_of(self._layout.slots[i].type.dtype)),
        )

    def _check_divisors(self, weights: Any) -> None:
        """All leaves share one unit of weight, so one that was zeroed apart may weigh too little beside the others."""
        least = [
            0 if s.mode is Mode.FROZEN else np.finfo(working(s.type.dtype)).tiny for s in self._layout.slots
        ]
        fault = lambda _: RangeError(
            "the leaves of this mean buffer hold total weights that are too far apart for its dtype.",
            "Zero all leaves together, or make the buffer with dtype=np.float64.",
        )
        check(np.all((weights == 0) | (weights >= np.array(least, float))), None, fault)

    def _gradients(self) -> list[Any]:
        """Each leaf's sum or mean, with zeros if it is absent and None if it is frozen. Sparse ones stay sparse."""
        ledger, is_mean = self._ledger, self._layout.reduction == "mean"
        if is_mean:
            self._check_divisors(ledger.weights)

        def gradient(i: int, slot: Slot, total: Any) -> Any:
            if slot.is_sparse:
                return RowGradient(total, self._divisor(ledger, i))
            return total / self._divisor(ledger, i) if is_mean else total * 1

        return [
            None if slot.mode is Mode.FROZEN else gradient(i, slot, total) for i, slot, total in self._slots()
        ]

    @where_it_lies
    def _values(self) -> list[Any]:
        values = [x.sums.dense() / x.divisor if isinstance(x, RowGradient) else x for x in self._gradients()]
        pairs = zip(values, self._layout.slots, strict=True)
        return [x if x is None else narrowed(x, slot.type.dtype) for x, slot in pairs]

    @property
    @quietly
    def grads(self) -> Any:
        """A fresh tree of the sums or means. A frozen leaf is None, and so, outside a trace, is an absent one."""
        present = self._ledger.present
        return self._layout.tree_of(
            [value if active_trace() or present[i] else None for i, value in enumerate(self._values())]
        )

    def _report(self, value: Any, kind: type) -> Any:
        return as_dtype(value, np.dtype(kind)).item()

    @property
    def count(self) -> int:
        """Gradients taken since the last whole zero."""
        return self._report(self._ledger.count, int)

    @property
    def skipped(self) -> int:
        """Gradients left out since the last whole zero."""
        return self._report(self._ledger.skipped, int)

    @property
    def weight(self) -> float:
        """The total weight taken since the last whole zero."""
        return self._report(self._ledger.weight, float)

    @where_it_lies
    @quietly
    def norm(self, only: Any = None) -> Any:
        """The Euclidean norm of all of `grads`, or of the leaves that `only` picks, in float64."""
        length, unit = norm_and_unit(self._picked_gradients(self._picked(only, "norm")))
        return length * unit

    def _picked_gradients(self, picked: Sequence[bool]) -> list[Any]:
        return [x for x in itertools.compress(self._gradients(), picked) if x is not None]

    @where_it_lies
    def _finite(self) -> Any:
        zero_if_finite = lambda x: abs(x - x) if x.dtype.kind == "c" else x - x
        return all_finite(
            [x.total(zero_if_finite) if isinstance(x, RowGradient) else x for x in self._gradients()]
        )

    @quietly
    def is_finite(self) -> Any:
        """Whether all of `grads` is free of inf and NaN."""
        result = self._finite()
        return result if isinstance(result, Tracer) else bool(result)

    @where_it_lies
    @quietly
    def scale(self, c: Any) -> GradBuffer:
        """The buffer with `grads` multiplied by `c`. Weights stay."""
        return self._scaled(scalar(c, "factor"), [True] * len(self._layout.slots))

    def _scaled(self, factor: Any, picked: Sequence[bool]) -> GradBuffer:
        # An absent leaf must go on holding zeros, even if the factor is not finite.
        factors = np.where(self._ledger.present > 0, factor, 1.0)
        sums = [
            rescaled(total, factors[i]) if picked[i] and slot.mode is not Mode.FROZEN else total
            for i, slot, total in self._slots()
        ]
        return self._derived(sums, self._ledger, self._mark)

    @where_it_lies
    @quietly
    def clip(self, max_norm: Any, only: Any = None) -> GradBuffer:
        """The buffer with the picked leaves scaled so that `norm(only)` is at most `max_norm`, as by clip_grad_norm_."""
        limit, picked = scalar(max_norm, "max_norm"), self._picked(only, "clip")
        check(limit >= 0, limit, lambda found: ArgumentError(f"max_norm must be 0 or more, not {found}."))
        length, unit = norm_and_unit(self._picked_gradients(picked))
        return self._scaled(np.minimum(limit / (length + 1e-6 / unit) / unit, 1.0), picked)

    def _shown(self) -> Any:
        return self.grads

    @where_it_lies
    @quietly
    def _showing(self, shown: Any) -> GradBuffer:
        """The buffer whose `grads` are these, with the same weights. A leaf that gets None becomes absent."""
        ledger, entries, sums = self._ledger, self._layout.entries(shown, "mapped gradient"), []
        for (i, slot, total), old, entry in zip(self._slots(), self._values(), entries, strict=True):
            if slot.mode is Mode.FROZEN:
                sums.append(total)
            elif entry is None:
                sums.append(_emptied(slot, absent=True))
            else:
                new = as_dtype(entry, slot.type.dtype)
                # Dividing and multiplying by the weight would round a sum that is to stay as it is.
                stays = (new == old) | (ledger.present[i] == 0)
                new = np.where(
                    stays,
                    total.dense() if slot.is_sparse else total,
                    narrowed(new * self._divisor(ledger, i), new.dtype),
                )
                sums.append(total.showing(new) if slot.is_sparse else new)
        kept = np.array([entry is not None for entry in entries]) | np.array(self._in_mode(Mode.FROZEN))
        ledger = ledger._replace(present=ledger.present * kept, held=ledger.held * kept)
        return self._derived(sums, ledger, self._mark, not kept.all())

    def __repr__(self) -> str:
        layout, spent = self._layout, self._spent
        state = (
            ""
            if spent is None
            else f", {'donated to' if spent.donated else 'spent by'} {spent.by} at {spent.source}"
        )
        head = f"GradBuffer(reduction={layout.reduction!r}{state}"
        if (spent and spent.donated) or not (
            isinstance(self._arrays[-1], np.ndarray) or is_on_gpu(self._arrays[-1])
        ):
            return f"{head})"
        ledger = self._ledger
        leaves = (
            f"  {layout.path(slot)}: {slot.type}, {'sparse, ' * slot.is_sparse}{slot.mode.value}, "
            + (f"weight {float(ledger.weights[i]) * float(ledger.unit):g}" if ledger.present[i] else "absent")
            for i, slot in enumerate(layout.slots)
        )
        return "\n".join(
            [f"{head}, count={self.count}, skipped={self.skipped}, weight={self.weight:g})", *leaves]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if is_on_gpu(self._arrays[-1]):
            return to_device, (to_host(self), str(self._arrays[-1].device))
        return GradBuffer._from_contents, (self._contents(), self._spent)


@dataclass(frozen=True)
class _Static:
    """A buffer that is taken apart and rebuilt shares its mark, which is no part of its structure."""

    layout: Layout
    mark: SpentMark = field(compare=False, repr=False)
    sparse: bool = field(compare=False, repr=False)


def _split(buffer: GradBuffer) -> Any:
    buffer._check_owned()
    stored = (slot for slot in buffer._layout.slots if slot.is_stored)
    names = [
        buffer._layout.path(slot) + part
        for slot in stored
        for part in (Rows.PARTS if slot.is_sparse else [""])
    ]
    return buffer._arrays, _Static(buffer._layout, buffer._mark, buffer._sparse), (*names, "ledger")


def _join(static: _Static, arrays: Sequence[Any]) -> GradBuffer:
    return GradBuffer._make(static.layout, arrays, static.mark, static.sparse)


tree.register(GradBuffer, _split, _join)
