"""cond: a branch that stays a branch when compiled. Outside a trace it is plain Python.

Either way a branch gets the operands' own arrays in new containers, and the result aliases nothing.
"""

from __future__ import annotations

from typing import Any

from fad import capture, tree
from fad.capture.control.reach import Reach
from fad.runtime.decorator import check_callable
from fad.runtime.typed import Function
from fad.tape import building, current
from fad.tape.sizes import padded, ragged
from fad.trace.agreement import agreed, check_key_order, traced_truth
from fad.trace.carries import buffers_in, check_unspent, with_own_marks
from fad.trace.copies import fresh
from fad.trace.flat import Flat, with_own_cell
from fad.trace.spendable import Standing
from fad.trace.steering.watch import watch_branch
from fad.trace.trace import active_trace, this_trace
from fad.trace.tracer import Kind, Tracer
from fad.transforms.control.cond import join

_RESULTS = "the result of the first branch", "the result of the second"
_RETURNED = "returned from fad.cond"


def cond(pred: Any, yes: Function, no: Function, *operands: Any) -> Any:
    """`yes(*operands)` if `pred` holds, else `no(*operands)`. Both must return the same shapes and dtypes."""
    for branch in (yes, no):
        check_callable(branch, "cond", "Write `lambda: value` for a branch that is a constant.")
    leaves, structure = tree.flatten(operands, tree.is_sealed)
    if active_trace() is None:
        result = (yes if pred else no)(*structure.unflatten(leaves))
        return with_own_marks(fresh(check_unspent(result, _RETURNED)))
    test = traced_truth(pred, "the test of fad.cond")
    watch_branch(test)
    arrays = [x for x in leaves if isinstance(x, Tracer) and x.kind is Kind.ARRAY]
    cells = [x.cell for x in arrays]
    updatable = [x for x in arrays if cells.count(x.cell) == 1 and not x.cell.is_aliased()]
    before = [padded(x.atom) for x in updatable]
    builders, results, updates, returned = [current().child(), current().child()], [], [], []
    reach = Reach(yes, no, *leaves)
    spent: list[Standing] = []
    try:
        for builder, branch in zip(builders, (yes, no), strict=True):
            with building(builder):
                copies = {
                    id(x): with_own_cell(ragged(atom, x.shape), x)
                    for x, atom in zip(updatable, before, strict=True)
                }
                result = capture.call(branch, *structure.unflatten(copies.get(id(x), x) for x in leaves))
                results.append(Flat.of(check_unspent(result, _RETURNED), with_bools=True).leaving())
                updates.append([padded(x.atom) for x in copies.values()])
            returned.append(buffers_in(result))
            reach.check_unchanged(
                "a branch of fad.cond, both of which are traced", "Return the new value from both branches."
            )
            spent += reach.undo_spending()
        # A Python number on one side takes the other side's dtype, which is emitted into its own branch.
        flats = []
        for side, builder in enumerate(builders):
            with building(builder):
                flats.append(agreed(results[side], results[1 - side], (_RESULTS[side], _RESULTS[1 - side])))
                updates[side] = flats[side].padded_like(results[1]) + updates[side]
        first, second = (flat.structure.unflatten(flat.leaves) for flat in results)
        check_key_order(first, second, _RESULTS)
    finally:
        for builder in builders:
            builder.is_open = False
    for standing in spent:  # which branch runs is not known, so what either spends is spent
        standing.restore()
    start = len(this_trace().equations)
    joined = join(test, builders, updates)
    this_trace().raise_from(start)
    count = len(flats[0].numbers)
    for x, old, new in zip(updatable, before, joined[count:], strict=True):
        if new is not old:
            x.write(ragged(new, x.shape))
    return with_own_marks(flats[1].with_padded(joined[:count]), returned[0])
