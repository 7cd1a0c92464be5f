"""Which of SciPy's special functions a GPU has."""

from __future__ import annotations

from fad.errors import UnsupportedError
from fad.ops.library import Library
from fad.tape import Atom, Tape

# libdevice's names. It takes only whole orders, from 0 up.
IN_LIBDEVICE = {"j0": "j0", "j1": "j1", "y0": "y0", "y1": "y1", "jv": "jn", "yv": "yn", "yn": "yn"}


def _is_whole(order: Atom) -> bool:
    return order.fill is not None and 0 <= order.fill < 2**31 and order.fill == int(order.fill)


def check_special_functions(tape: Tape) -> None:
    for equation in (equation for inner in tape.walk() for equation in inner.equations):
        if not isinstance(op := equation.op, Library):
            continue
        if op.function not in IN_LIBDEVICE:
            case = ""
        elif "D" in op.kinds:
            case = " of complex numbers"
        elif not all(map(_is_whole, equation.inputs[:-1])):
            case = " of an order that is not a whole constant"
        else:
            continue
        raise UnsupportedError(
            f"this needs scipy.special.{op.function}{case}, which the CUDA back end does not have.",
            "Run this part on the CPU, with arrays from fad.to_host.",
            equation.source,
        )
