"""Checks a range of seeds, and prints each failing case with as much removed as still fails."""

import argparse
import dataclasses
import faulthandler
import sys
import traceback

import numpy as np

from tests.fuzz.cases import KINDS, generate
from tests.fuzz.checks import check
from tests.fuzz.rounding import VERDICTS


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
    return case, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--backend", default="cpu")
    kinds = [kind.__name__ for kind in KINDS]
    parser.add_argument(
        "--favour", nargs="+", default=(), choices=kinds, metavar="KIND", help=", ".join(kinds)
    )
    parser.add_argument("--no-shrink", action="store_true")
    options = parser.parse_args()
    faulthandler.enable()
    failures = 0
    for seed in range(options.first, options.first + options.count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # it stays on the screen after a crash
        case = generate(seed, options.favour)
        if error := failure(case, options.backend):
            failures += 1
            case, error = (case, error) if options.no_shrink else shrunk(case, error, options.backend)
            print(
                f"FAILED {case}", "".join(traceback.format_exception(error, limit=-3)), sep="\n", flush=True
            )
    print(f"{options.count} programs, {failures} failed")
    print("Of the comparisons,", ", ".join(f"{count} {verdict}" for verdict, count in VERDICTS.most_common()))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
