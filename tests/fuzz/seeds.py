"""The command line of a narrow generator: FIRST COUNT [BACKEND]."""

import sys


def check_range(check):
    first, count, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for seed in range(first, first + count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
        try:
            check(seed, *sys.argv[3:])
        except Exception as error:
            failures += 1
            print(
                f"FAILED seed {seed}: {type(error).__name__}: {error}",
                *getattr(error, "__notes__", ()),
                sep="\n",
                flush=True,
            )
    print(f"{count} programs, {failures} failed")
    sys.exit(bool(failures))
