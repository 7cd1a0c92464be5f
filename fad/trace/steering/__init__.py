"""Finds where a differentiated value steers a function by comparisons, which no derivative passes through.

`flow` reads that off the tape, `probe` tries Python's branches at nearby points, and `watch` leaves the cases
that only a running program can see.
"""

from __future__ import annotations

from collections.abc import Sequence

from fad.ops.notice import warn
from fad.tape import Tape
from fad.trace.steering import probe
from fad.trace.steering.causes import ONLY_COMPARED
from fad.trace.steering.flow import Analysis, has_comparison
from fad.trace.steering.watch import armed
from fad.transforms.jvp import active_outputs


def reviewed(tape: Tape, arguments: Sequence[Sequence[bool]], results: int) -> Tape:
    """Gives the warnings for a tape that is about to be differentiated, and arms its notices that apply.

    Each of `arguments` flags the active inputs of one argument. The outputs after `results` are auxiliary.
    """
    if not arguments or not has_comparison(tape):
        return tape
    whole = Analysis(tape, list(map(any, zip(*arguments, strict=True))))
    found = dict.fromkeys(whole.searches(results), ONLY_COMPARED) | probe.causes(whole, is_reached=True)
    for active in arguments:
        if not whole.has_derivatives and not any(active_outputs(tape, active)[:results]):
            own = whole if len(arguments) == 1 else Analysis(tape, active)
            switches = dict.fromkeys(own.switches(results), ONLY_COMPARED)
            found = switches | probe.causes(own, is_reached=False) | found
    for source, cause in found.items():
        warn(*cause, source)
    return armed(tape, whole.applicable)
