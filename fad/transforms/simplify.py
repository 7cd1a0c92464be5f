"""The last pass over a tape, once nothing more will be differentiated.

Constants are folded and repeated work is shared whenever an equation is emitted. This pass also
merges loops, replaces each primitive that has an expansion, and drops what nothing uses.
"""

from __future__ import annotations

from collections.abc import Sequence

from fad.tape import Atom, Builder, Primitive, Tape, building, inline
from fad.transforms.control.merging import merged


class _Expanding(Builder):
    def child(self) -> Builder:
        return _Expanding(self)

    def emit(self, op: Primitive, inputs: Sequence[Atom]) -> tuple[Atom, ...]:
        expanded = op.expand(*inputs)
        return super().emit(op, inputs) if expanded is None else tuple(expanded)


def simplify(tape: Tape) -> Tape:
    tape = merged(tape)
    builder = _Expanding()
    with building(builder):
        return builder.finish(inline(tape, [builder.new_input(var.type) for var in tape.inputs]))[0]
