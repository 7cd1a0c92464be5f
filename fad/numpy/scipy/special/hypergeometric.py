"""Hypergeometric and Airy functions, differentiated by their argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fad.numpy.scipy.special.registry import define_ufuncs
from fad.ops.elementwise import times
from fad.ops.library import library_row, no_rule
from fad.tape import Atom


def _series(name: str, parameters: str, ratio: Callable[..., Atom], has_complex_form: bool = True) -> Any:
    """Its derivative is `ratio` of the parameters, times the function with each of them raised by 1."""

    def slope(y: Atom, *inputs: Atom) -> Atom:
        return times(own(*(p + 1 for p in inputs[:-1]), inputs[-1]), ratio(*inputs[:-1]))

    refusals = [no_rule(name, f"its parameter {parameter}") for parameter in parameters]
    own = library_row(
        name, *refusals, slope, complex_kinds="d" * len(parameters) + "D" if has_complex_form else None
    )
    return own


def _airy(k: int) -> Any:
    """The results are Ai, Ai', Bi and Bi'."""
    slope = lambda y, x: times(_AIRY[k - 1](x), x) if k % 2 else _AIRY[k + 1](x)
    return library_row("airy", slope, result=k, complex_kinds="D")


_AIRY = [_airy(k) for k in range(4)]

define_ufuncs(
    hyp0f1=_series("hyp0f1", "v", lambda v: 1 / v),
    hyp1f1=_series("hyp1f1", "ab", lambda a, b: times(a, 1 / b)),
    hyp2f1=_series("hyp2f1", "abc", lambda a, b, c: times(a * b, 1 / c)),
    hyperu=_series("hyperu", "ab", lambda a, b: -a, has_complex_form=False),
    airy=lambda x: [row(x) for row in _AIRY],
)
