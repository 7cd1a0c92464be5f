"""Which of SciPy's special functions a GPU has."""

from __future__ import annotations

from fad.errors import UnsupportedError
from fad.loops.exprs import Apply, Literal
from fad.loops.statements import Block, Store, walk
from fad.ops.library import Library

# libdevice's names. It takes only whole orders, from 0 up.
IN_LIBDEVICE = {"j0": "j0", "j1": "j1", "y0": "y0", "y1": "y1", "jv": "jn", "yv": "yn", "yn": "yn"}


def _is_available(op: Library, call: Apply) -> bool:
    is_whole = lambda x: isinstance(x, Literal) and 0 <= x.number < 2**31 and x.number == int(x.number)
    return op.function in IN_LIBDEVICE and "D" not in op.kinds and all(map(is_whole, call.operands[:-1]))


def check_special_functions(block: Block) -> None:
    for statement in walk(block):
        for node in (node for expr in statement.own_exprs() for node in (*expr.nodes, expr)):
            if isinstance(node, Apply) and (op := Library.named(node.name)) and not _is_available(op, node):
                case = " of complex numbers" if "D" in op.kinds else ""
                if op.function in IN_LIBDEVICE and not case:
                    case = " of an order that is not a whole constant"
                raise UnsupportedError(
                    f"this needs scipy.special.{op.function}{case}, which the CUDA back end does not have.",
                    "Run this part on the CPU, with arrays from fad.to_host.",
                    statement.source if isinstance(statement, Store) else None,
                )
