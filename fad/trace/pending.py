"""Arrays with an axis whose length is costly to learn. They are traced when they are used, and only as far as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fad.tape import building, current
from fad.trace.tracer import Kind, Tracer

_ALL = slice(None)


@dataclass(frozen=True)
class Pending:
    shape: tuple[int | None, ...]  # None for that axis
    whole: Callable[[], Any]
    pick: Callable[[int], Any]  # the array at one position along that axis, or None if that takes the whole

    def item(self, key: Any) -> Tracer | None:
        """None if it takes the whole array."""
        key, axis = key if type(key) is tuple else (key,), self.shape.index(None)
        place = next((k for k, x in enumerate(key) if x is Ellipsis), len(key))
        given = (*key[:place], *key[place + 1 :])
        if len(given) > len(self.shape):
            return None
        key = (*given[:place], *[_ALL] * (len(self.shape) - len(given)), *given[place:])
        own, others = key[axis], (*key[:axis], *key[axis + 1 :])
        if not all(
            type(x) is int or (type(x) is slice and Tracer not in map(type, (x.start, x.stop, x.step)))
            for x in key
        ):
            return None
        if type(own) is int:
            picked = self.pick(own)
            return picked[others] if others and picked is not None else picked
        if own != _ALL:
            return None
        shape = [n and len(range(n)[x]) for n, x in zip(self.shape, key, strict=True) if type(x) is slice]
        return self._derived(shape, lambda x: x[key], lambda x: x[others])

    def transposed(self) -> Tracer:
        return self._derived(self.shape[::-1], lambda x: x.T, lambda x: x.T)

    def _derived(
        self, shape: Sequence[int | None], of_whole: Callable[[Any], Any], of_part: Callable[[Any], Any]
    ) -> Tracer:
        pick = lambda k: None if (part := self.pick(k)) is None else of_part(part)
        return _tracer(Pending(tuple(shape), lambda: of_whole(self.whole()), pick))


def pending(
    shape: Sequence[int | None],
    whole: Callable[[], Tracer],
    pick: Callable[[int], Tracer | None],
    on_use: Callable[[], None],
) -> Tracer:
    """`whole` and `pick` emit where the array was made, and `on_use` where it is used."""
    builder = current()

    def at_home(function: Callable[..., Any], *arguments: Any) -> Any:
        on_use()
        with building(builder if builder.is_open else None):
            return function(*arguments)

    made: list[Tracer] = []

    def once() -> Tracer:
        made[:] = made or [at_home(whole)]
        return made[0]

    return _tracer(Pending(tuple(shape), once, lambda k: None if made else at_home(pick, k)))


def _tracer(source: Pending) -> Tracer:
    """One whose other slots are empty, until `Tracer.__getattr__` fills them."""
    tracer = object.__new__(Tracer)
    tracer.kind, tracer.undecided, tracer.pending = Kind.ARRAY, None, source
    return tracer
