"""The builder that replaces each primitive by its expansion, if it has one."""

from __future__ import annotations

from collections.abc import Sequence

from fad.tape import Atom, Builder, Primitive


class Expanding(Builder):
    def child(self) -> Builder:
        return type(self)(self)

    def emit(self, op: Primitive, inputs: Sequence[Atom]) -> tuple[Atom, ...]:
        expanded = op.expand(*inputs)
        return super().emit(op, inputs) if expanded is None else tuple(expanded)
