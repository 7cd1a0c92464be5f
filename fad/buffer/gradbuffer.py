"""GradBuffer: accumulated gradients as a value.

Its methods are plain NumPy without updates in place, so they mean the same inside and outside a trace.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fad import tree
from fad.api.operands import check
from fad.buffer.contents import Contents
from fad.buffer.layout import Layout, Mode, Slot, float_leaves, make_layout, per_leaf
from fad.buffer.ledger import NOTHING, TAKEN, Ledger
from fad.buffer.values import (
    as_dtype,
    as_stored,
    non_negative,
    quietly,
    scalar,
    unshared,
    where_it_lies,
    zeros,
)
from fad.errors import ArgumentError, DTypeError, EmptyGradientError, user_source
from fad.runtime.device import placed_like, to_device, to_host
from fad.runtime.spendable import Mark, Spendable, Spent
from fad.tape import FLOAT, Type
from fad.trace.leaves import checked_dtype, is_on_gpu
from fad.trace.trace import active
from fad.trace.tracer import Tracer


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
        cls, params: Any, *, reduction: str = "sum", mode: Any = Mode.ACCUMULATE, dtype: Any = None
    ) -> GradBuffer:
        """A zeroed buffer for gradients of `params`.

        With reduction="mean", `grads` divides each sum by its weight. `mode` is one Mode, a prefix
        tree of them or a function of a leaf's path. `dtype` may be wider than the parameters'.
        """
        if reduction not in ("sum", "mean"):
            raise ArgumentError(f"reduction must be 'sum' or 'mean', not {reduction!r}.")
        structure, types = float_leaves(params)
        if dtype is not None:
            dtype = checked_dtype(dtype, "the buffer")
            if not all(dtype.kind == "f" and np.can_cast(type.dtype, dtype) for type in types.values()):
                raise DTypeError(
                    f"a buffer of {dtype} cannot hold these parameters' gradients.",
                    "Choose a float at least as wide.",
                )
            types = {place: Type(type.shape, dtype) for place, type in types.items()}
        modes = per_leaf(mode, structure, list(types), Mode, "mode")
        slots = [
            Slot(k, type, m, m is not Mode.FROZEN) for (k, type), m in zip(types.items(), modes, strict=True)
        ]
        sums = [zeros(slot.type) if slot.is_stored else None for slot in slots]
        empty = cls._assemble(make_layout(structure, slots, reduction), sums, Ledger.empty(len(slots)))
        return placed_like(empty, params)

    @classmethod
    def _assemble(
        cls,
        layout: Layout,
        sums: Sequence[Any],
        ledger: Ledger,
        mark: Mark | None = None,
        sparse: bool = False,
    ) -> GradBuffer:
        stored = [total for total, slot in zip(sums, layout.slots, strict=True) if slot.is_stored]
        made = cls._make(layout, [as_stored(array) for array in (*stored, ledger.pack())], mark, sparse)
        return made if active() else made._release()

    def _derived(
        self, sums: Sequence[Any], ledger: Ledger, mark: Mark | None = None, sparse: bool = False
    ) -> GradBuffer:
        """It shares no memory with this buffer, so that either can be donated."""
        own = [
            unshared(total) if total is not None and total is old else total
            for total, old in zip(sums, self._sums, strict=True)
        ]
        return self._assemble(self._layout, own, ledger, mark, sparse or self._sparse)

    def _release(self) -> Self:
        if is_on_gpu(self._arrays[-1]):  # reading its flags would wait for the device
            return self
        present = self._ledger.present
        if not present.all():
            stored = (
                total if present[i] else zeros(slot.type, absent=True)
                for i, slot, total in self._slots()
                if slot.is_stored
            )
            self._arrays = (*stored, self._arrays[-1])
        return self

    @classmethod
    def _from_contents(cls, contents: Contents, spent: Spent | None = None) -> GradBuffer:
        return cls._assemble(*contents.parts(), [spent])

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
        return [next(arrays) if slot.is_stored else None for slot in self._layout.slots]

    def _slots(self) -> Iterator[tuple[int, Slot, Any]]:
        return zip(range(len(self._layout.slots)), self._layout.slots, self._sums, strict=True)

    def _spend(self, by: str) -> None:
        self._mark[0] = Spent(by, user_source())

    def _in_mode(self, mode: Mode) -> list[bool]:
        return [slot.mode is mode for slot in self._layout.slots]

    def _per_leaf(self, choice: Any, kind: type, what: str) -> list[Any]:
        return per_leaf(
            choice, self._layout.structure, [slot.place for slot in self._layout.slots], kind, what
        )

    def _after_gradient(
        self, sums: Sequence[Any], weight: Any, taken: Any, has_entry: Sequence[bool]
    ) -> GradBuffer:
        modes = self._in_mode(Mode.ACCUMULATE), self._in_mode(Mode.OVERWRITE)
        return self._derived(sums, self._ledger.after_gradient(weight, taken, *modes, has_entry))

    # ---- Filling and emptying

    @where_it_lies
    @quietly
    def accumulate(self, grads: Any, weight: Any = 1.0, *, skip_nonfinite: bool = False) -> GradBuffer:
        """The buffer with `weight * grads` added. With `skip_nonfinite`, a gradient with inf or NaN is left out whole."""
        self._check_unspent("added to")
        entries = [
            None if entry is None or slot.mode is Mode.FROZEN else as_dtype(entry, slot.type.dtype)
            for slot, entry in zip(self._layout.slots, self._layout.entries(grads, "gradient"), strict=True)
        ]
        weight = non_negative(weight, "gradient's weight")
        taken = _all_finite(entries) if skip_nonfinite else np.True_
        adds, sums = taken & (weight > 0), []
        for (_, slot, total), entry in zip(self._slots(), entries, strict=True):
            term = None if entry is None else np.where(adds, entry * as_dtype(weight, entry.dtype), 0)
            if slot.mode is Mode.OVERWRITE:
                sums.append(np.where(taken, 0 if term is None else term, total))
            else:
                sums.append(total if term is None else total + term)
        return self._after_gradient(sums, weight, taken, [entry is not None for entry in entries])

    @where_it_lies
    def zero(self, set_to_none: bool = False, only: Any = None) -> GradBuffer:
        """The buffer with all leaves emptied, or those that `only` picks. With `set_to_none` they become absent."""
        if not (isinstance(set_to_none, bool) or tree.is_numeric(set_to_none)):
            raise ArgumentError(
                f"set_to_none must be True or False, not {tree.describe(set_to_none)}.",
                "To pick leaves, write buf.zero(only=...).",
            )
        return self._zeroed(self._per_leaf(True if only is None else only, bool, "only"), bool(set_to_none))

    def _zeroed(self, picked: Sequence[bool], set_to_none: bool) -> GradBuffer:
        sums = [
            zeros(slot.type, set_to_none) if picked[i] and slot.is_stored else total
            for i, slot, total in self._slots()
        ]
        return self._derived(sums, self._ledger.zeroed(picked, set_to_none), sparse=set_to_none)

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
            (zeros(slot.type) if total is None else unshared(total)) if slot.is_stored else None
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
        for (i, slot, total), other in zip(self._slots(), later._sums, strict=True):
            if total is None or other is None:
                either = other if total is None else total
                sums.append(None if either is None else unshared(either))
            elif slot.mode is Mode.OVERWRITE:
                sums.append(np.where(seen[i] == TAKEN, other, total))
            else:
                sums.append(total + other)
        ledger = self._ledger.followed_by(later._ledger, self._in_mode(Mode.OVERWRITE))
        return self._assemble(layout, sums, ledger, sparse=self._sparse or later._sparse)

    def __radd__(self, other: Any) -> GradBuffer:
        """So that Python's `sum` works on buffers."""
        return self.copy() if type(other) is int and other == 0 else NotImplemented

    # ---- Reading

    def _divisor(self, ledger: Ledger, i: int) -> Any:
        if self._layout.reduction == "sum":
            return 1
        return as_dtype(
            np.where(ledger.weights[i] > 0, ledger.weights[i], 1.0), self._layout.slots[i].type.dtype
        )

    @where_it_lies
    def _values(self) -> list[Any]:
        """Each leaf's sum or mean, with zeros if it is absent and None if it is frozen."""
        ledger, is_mean = self._ledger, self._layout.reduction == "mean"
        return [
            None if slot.mode is Mode.FROZEN else total / self._divisor(ledger, i) if is_mean else total * 1
            for i, slot, total in self._slots()
        ]

    @property
    @quietly
    def grads(self) -> Any:
        """A fresh tree of the sums or means. A frozen leaf is None, and so, outside a trace, is an absent one."""
        present = self._ledger.present
        return self._layout.tree_of(
            [value if active() or present[i] else None for i, value in enumerate(self._values())]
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
    def norm(self) -> Any:
        """The Euclidean norm of all of `grads`, in float64."""
        squares = (np.sum(np.square(as_dtype(x, FLOAT))) for x in self._values() if x is not None)
        return np.sqrt(sum(squares, np.float64(0)))

    @where_it_lies
    def _finite(self) -> Any:
        return _all_finite(self._values())

    @quietly
    def is_finite(self) -> Any:
        """Whether all of `grads` is free of inf and NaN."""
        result = self._finite()
        return result if isinstance(result, Tracer) else bool(result)

    @where_it_lies
    @quietly
    def scale(self, c: Any) -> GradBuffer:
        """The buffer with `grads` multiplied by `c`. Weights stay."""
        # An absent leaf must go on holding zeros, even if the factor is not finite.
        factors = np.where(self._ledger.present > 0, scalar(c, "factor"), 1.0)
        sums = [
            total if slot.mode is Mode.FROZEN else total * as_dtype(factors[i], slot.type.dtype)
            for i, slot, total in self._slots()
        ]
        return self._derived(sums, self._ledger, self._mark)

    @where_it_lies
    @quietly
    def clip(self, max_norm: Any) -> GradBuffer:
        """The buffer scaled so that `norm()` is at most `max_norm`, as by torch's clip_grad_norm_."""
        limit = scalar(max_norm, "max_norm")
        check(limit >= 0, limit, lambda found: ArgumentError(f"max_norm must be 0 or more, not {found}."))
        return self.scale(np.minimum(limit / (self.norm() + 1e-6), 1.0))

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
                sums.append(zeros(slot.type, absent=True))
            else:
                new = as_dtype(entry, slot.type.dtype)
                # Dividing and multiplying by the weight would round a sum that is to stay as it is.
                stays = (new == old) | (ledger.present[i] == 0)
                sums.append(np.where(stays, total, new * self._divisor(ledger, i)))
        kept = np.array([entry is not None for entry in entries]) | np.array(self._in_mode(Mode.FROZEN))
        return self._derived(sums, ledger._replace(present=ledger.present * kept), self._mark, not kept.all())

    def __repr__(self) -> str:
        layout, spent = self._layout, self._mark[0]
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
            f"  {layout.path(slot)}: {slot.type}, {slot.mode.value}, "
            + (f"weight {ledger.weights[i]:g}" if ledger.present[i] else "absent")
            for i, slot in enumerate(layout.slots)
        )
        return "\n".join(
            [f"{head}, count={self.count}, skipped={self.skipped}, weight={self.weight:g})", *leaves]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if is_on_gpu(self._arrays[-1]):
            return to_device, (to_host(self), str(self._arrays[-1].device))
        return GradBuffer._from_contents, (self._contents(), self._mark[0])


def _all_finite(arrays: Sequence[Any]) -> Any:
    finite = (np.all(np.isfinite(array)) for array in arrays if array is not None)
    return functools.reduce(np.logical_and, finite, np.True_)


@dataclass(frozen=True)
class _Static:
    """A buffer that is taken apart and rebuilt shares its mark, which is no part of its structure."""

    layout: Layout
    mark: Mark = field(compare=False, repr=False)
    sparse: bool = field(compare=False, repr=False)


def _split(buffer: GradBuffer) -> Any:
    buffer._check_owned()
    names = [buffer._layout.path(slot) for slot in buffer._layout.slots if slot.is_stored]
    return buffer._arrays, _Static(buffer._layout, buffer._mark, buffer._sparse), (*names, "ledger")


def _join(static: _Static, arrays: Sequence[Any]) -> GradBuffer:
    return GradBuffer._make(static.layout, arrays, static.mark, static.sparse)


tree.register(GradBuffer, _split, _join)
