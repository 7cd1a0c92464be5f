"""Checks a range of seeds, and prints each failing case with as much removed as still fails."""

import dataclasses

import numpy as np

from tests.fuzz.cases import KINDS, generate
from tests.fuzz.checks import check
from tests.fuzz.rounding import VERDICTS
from tests.fuzz.seeds import check_range, command_line


def failure(case, backend):
    try:
        check(case, backend)
    except Exception as error:
        return error
    return None


def _smaller(case):
    without = lambda items, k: items[:k] + items[k + 1 :]
    yield dataclasses.replace(case, mode="jit")
    yield dataclasses.replace(case, donated=())
    yield dataclasses.replace(case, has_low_thresholds=False)
    yield dataclasses.replace(case, has_special_values=False)
    for k in range(len(case.results)):
        yield dataclasses.replace(case, results=without(case.results, k))
    for k in reversed(range(len(case.statements))):
        yield dataclasses.replace(case, statements=without(case.statements, k))


def _is_valid(case):
    try:
        with np.errstate(all="ignore"):
            return bool(case.function(plain=True)(*case.arguments()))
    except NameError:
        return False


def shrunk(case, error, backend):
    for smaller in _smaller(case):
        if smaller != case and _is_valid(smaller) and type(again := failure(smaller, backend)) is type(error):
            return shrunk(smaller, again, backend)
    return case


def main():
    parser, kinds = command_line(), [kind.__name__ for kind in KINDS]
    parser.add_argument(
        "--favour", nargs="+", default=(), choices=kinds, metavar="KIND", help=", ".join(kinds)
    )
    options = parser.parse_args()
    case = lambda seed: generate(seed, options.favour)
    shrink = lambda seed, backend, error: shrunk(case(seed), error, backend)
    check_range(lambda seed, backend: check(case(seed), backend), VERDICTS, shrink, options)


if __name__ == "__main__":
    main()
