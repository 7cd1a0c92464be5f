"""Values that can be used up. A compiled call leaves the same marks on them as the plain function would."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import CodeType
from typing import Any, NamedTuple, Self

from fad.errors import Source, StaleGradientError, user_frame, user_source
from fad.tree import Sealed


class Spent(NamedTuple):
    by: str
    source: Source | None
    donated: bool = False

    def error(self, attempt: str) -> StaleGradientError:
        where = f" at\n{self.source.quoted()}\n" if self.source else " "
        if self.donated:
            what = f"this gradient buffer was donated to {self.by}{where}and then used again at"
            return StaleGradientError(what, "Use the buffer that the call returned, or donate buf.copy().")
        return StaleGradientError(
            f"this gradient buffer was spent by {self.by}{where}and still holds those gradients. It was then {attempt} at",
            f"Use the zeroed buffer that {self.by} returned, or call buf.zero(). To keep the gradients on purpose, "
            "step with keep=True or read buf.grads.",
        )


# One element: None, or how the value was used up. Values derived from one another share the list.
SpentMark = list[Spent | None]


class Spender:
    """Calling it gives the mark of a value that the user's current line has given to the function `by`."""

    def __init__(self, by: str, donated: bool) -> None:
        self._by, self._donated = by, donated
        # Finding a line is slow, so this has the latest answer for each offset in the bytecode, with that code.
        self.known: dict[int, tuple[CodeType, Spent]] = {}

    def __call__(self) -> Spent:
        frame = user_frame()
        if frame is None:
            return Spent(self._by, None, self._donated)
        code, spent = self.known.get(frame.f_lasti, (None, None))
        if spent is None or code is not frame.f_code:
            spent = Spent(self._by, Source.of(frame), self._donated)
            self.known[frame.f_lasti] = frame.f_code, spent
        return spent


class Spendable(Sealed):
    """A tree node of a static layout, arrays and a mark, in slots that generated code reads and sets."""

    __slots__ = ("_arrays", "_layout", "_mark", "_sparse", "_unclaimed")
    _arrays: tuple[Any, ...]
    _layout: Any
    _mark: SpentMark
    _sparse: bool  # some arrays may turn out to need no memory, once their values are known
    _unclaimed: None  # deleted by a call that it is donated to. That is atomic, so only one thread succeeds

    @classmethod
    def _make(
        cls, layout: Hashable, arrays: Sequence[Any], mark: SpentMark | None = None, sparse: bool = False
    ) -> Self:
        made = object.__new__(cls)
        made._layout, made._arrays, made._mark, made._sparse = layout, tuple(arrays), mark or [None], sparse
        made._unclaimed = None
        return made

    def _with_arrays(self, arrays: Sequence[Any]) -> Self:
        """A value that is spent whenever this one is."""
        return self._make(self._layout, arrays, self._mark, self._sparse)

    def _traced(self, tracers: Sequence[Any], mark: SpentMark) -> Self:
        return self._make(self._layout, tracers, mark, any(x.strides is None for x in tracers))

    @property
    def _spent(self) -> Spent | None:
        return self._mark[0]

    def _spend(self, by: str) -> None:
        self._mark[0] = Spent(by, user_source())

    def _donate(self, to: str) -> None:
        """Unlike spending, this leaves the values that share the mark as they are."""
        self._mark = [Spent(to, user_source(), donated=True)]

    def _detach(self, is_sparse: bool) -> None:
        """Makes a value that has just been built independent of those that it was built from."""
        self._mark, self._sparse = [None], self._sparse or is_sparse

    def _check_owned(self) -> None:
        spent = self._mark[0]
        if spent is not None and spent.donated:
            raise spent.error("used")

    def _check_unspent(self, attempt: str) -> None:
        if self._mark[0] is not None:
            raise self._mark[0].error(attempt)

    def _has_layout(self, constant: Callable[[Any], str], name: str) -> str:
        """For generated code: the condition that the variable `name` holds a value of this layout."""
        layout = constant(self._layout)
        return f"{name}._layout is {layout} or {name}._layout == {layout}"

    def _rebuilding(self, constant: Callable[[Any], str], name: str, arrays: str, mark: str) -> list[str]:
        """For generated code: `_make` written out, given expressions for the real value's arrays and mark."""
        fields = {
            "_layout": constant(self._layout),
            "_arrays": arrays,
            "_mark": mark,
            "_sparse": False,
            "_unclaimed": None,
        }
        return [
            f"{name} = {constant(object.__new__)}({constant(type(self))})",
            *(f"{name}.{field} = {value}" for field, value in fields.items()),
            *self._auditing(constant, name),
            *[f"{name}._release()"] * self._sparse,
        ]

    def _auditing(self, constant: Callable[[Any], str], name: str) -> list[str]:
        """For generated code: what `_audited` does to the variable `name`."""
        return []

    def _release(self) -> Self:
        """Gives up the memory of the arrays that need none."""
        return self

    def _audited(self) -> Self:
        """Warns of any mistake that compiled code has noted in the arrays."""
        return self


class Standing(NamedTuple):
    """Whether a value was spent at some moment, and which mark it had."""

    value: Spendable
    mark: SpentMark
    spent: Spent | None

    @staticmethod
    def of(value: Spendable) -> Standing:
        return Standing(value, value._mark, value._spent)

    @property
    def is_current(self) -> bool:
        return self.value._mark is self.mark and self.mark[0] is self.spent

    def restore(self) -> None:
        self.value._mark, self.mark[0] = self.mark, self.spent


def claim(*donated: Spendable) -> None:
    """Reserves the arguments for this thread's call, or raises if another's has one of them."""
    for place, node in enumerate(donated):
        try:
            del node._unclaimed
        except AttributeError:
            if node not in donated[:place]:
                unclaim(*donated[:place])
                node._check_owned()
                raise StaleGradientError(
                    "this gradient buffer is being donated to a call on another thread, and was donated again at",
                    "Give each thread a buffer of its own, and add them with +.",
                ) from None


def unclaim(*donated: Spendable) -> None:
    """For a call that has written nothing."""
    for node in set(donated):
        node._unclaimed = None
