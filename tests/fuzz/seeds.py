"""The command line of a generator: it checks a range of seeds in a child process, and outlives crashes and hangs."""

import argparse
import collections
import faulthandler
import gc
import multiprocessing
import re
import sys
import time
import traceback

_BATCH = 250  # seeds for each child, and between two lines of progress
_ENDS_A_LOOP = r"\s*(i\d+ \+?= |if i\d+ > 4|break)"


def fewer_lines(text, still_fails):
    """Leaves out each line, with the block that it opens, that the failure does not need."""
    lines, indent = text.split("\n"), lambda line: len(line) - len(line.lstrip())
    for k in reversed(range(len(lines))):
        end = next((j for j in range(k + 1, len(lines)) if indent(lines[j]) <= indent(lines[k])), len(lines))
        shorter = lines[:k] + lines[end:]
        if shorter and not re.match(_ENDS_A_LOOP, lines[k]) and still_fails("\n".join(shorter)):
            lines = shorter
    return "\n".join(lines)


def _work(seeds, check, shrink, tally, options, pipe):
    """Sends, for each seed, whether it failed and what it added to the tally."""
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(options.seconds, exit=True)
        tally.clear()
        try:
            check(seed, options.backend)
        except Exception as error:
            print(
                f"FAILED seed {seed}",
                "".join(traceback.format_exception(error, limit=-3)),
                sep="\n",
                flush=True,
            )
            counts = dict(tally)
            if shrink and not options.no_shrink:
                faulthandler.dump_traceback_later(5 * options.seconds, exit=True)
                print(f"Seed {seed}, made short:\n{shrink(seed, options.backend, error)}\n", flush=True)
            pipe.send((True, counts))
        else:
            pipe.send((False, dict(tally)))


def _outcomes(seeds, *job):
    """Ends early, after a failure, if the child dies."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_work, args=(seeds, *job, writer), daemon=True)
    child.start()
    writer.close()
    for seed in seeds:
        try:
            yield reader.recv()
        except EOFError:
            child.join()
            print(f"FAILED seed {seed}: it crashed or hung, with status {child.exitcode}", flush=True)
            yield True, {}
            return
    child.join()


def command_line(backend="cpu"):
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("backend", nargs="?", default=backend, choices=["cpu", "cuda", "numpy"])
    parser.add_argument("--seconds", type=float, default=300, help="after which a seed counts as hung")
    parser.add_argument("--no-shrink", action="store_true")
    return parser


def check_range(check, tally=None, shrink=None, options=None):
    """`check(seed, backend)` raises, or counts in `tally`. `shrink(seed, backend, error)` gives a short program."""
    options, total, failed = options or command_line().parse_args(), collections.Counter(), []
    seed, end, started = options.first, options.first + options.count, time.monotonic()
    gc.freeze()  # or each full collection walks all that was imported
    while seed < end:
        batch = range(seed, min(seed + _BATCH, end))
        for has_failed, counts in _outcomes(batch, check, shrink, {} if tally is None else tally, options):
            total.update(counts)
            failed += [seed] * has_failed
            seed += 1
        in_a_row = seed - 1 - failed[-1] if failed else seed - options.first
        print(
            f"{seed - options.first} programs in {time.monotonic() - started:.0f} s, {len(failed)} failed, "
            f"the last {in_a_row} passed. The next seed is {seed}.",
            flush=True,
        )
    print(*(f"{count:7} {what}" for what, count in total.most_common(20)), sep="\n")
    sys.exit(f"Failed seeds: {' '.join(map(str, failed))}" if failed else 0)
