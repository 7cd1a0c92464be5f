"""`python -m bench [NAME...]`: times the workloads beside whichever peers are installed."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
from pathlib import Path

from bench.harness import cuda, report
from bench.harness.measure import Result, cores, measure, tools_for
from bench.harness.tools import TOOLS
from bench.harness.worker import WORKLOADS
from bench.real import run as real
from bench.real.models import MODELS
from bench.studies import programs
from bench.workloads.programs import PROGRAMS


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)} (default: all)"
    )
    parser.add_argument(
        "--real", action="store_true", help=f"time the real models instead: {', '.join(MODELS)}"
    )
    parser.add_argument("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS))
    parser.add_argument(
        "--threads", nargs="+", type=int, default=[len(cores())], help="each in turn (default: all cores)"
    )
    parser.add_argument(
        "--scale", nargs="+", type=float, default=[1.0], help="multiples of the usual sizes, such as 0.1 1 10"
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help=f"cuda has its own: {', '.join(cuda.WORKLOADS)}",
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="of steady timing, for each tool")
    parser.add_argument(
        "--steady", action="store_true", help="leave out the first calls, which halves the time"
    )
    parser.add_argument(
        "--loops", action="store_true", help="only the unchanged programs with loops, beside numba"
    )
    parser.add_argument("--json", metavar="FILE", help="also write every figure here")
    parser.add_argument(
        "--chart", metavar="FILE", help="also draw the ratios, as PNG or SVG (needs matplotlib)"
    )
    options = parser.parse_args()
    known = PROGRAMS if options.loops else MODELS if options.real else WORKLOADS
    if options.real and (options.device == "cuda" or options.scale != [1]):
        parser.error("--real runs on the CPU, at the models' own sizes")
    for name in options.names:
        if name not in known and options.device == "cpu":
            parser.error(f"there is no workload {name!r}; choose from {', '.join(known)}")
    if min(options.scale) <= 0 or not 1 <= min(options.threads) <= max(options.threads) <= len(cores()):
        parser.error(f"--scale must be above 0, and --threads from 1 to {len(cores())}")
    if options.chart and options.device == "cuda":
        parser.error("--chart is for --device cpu")
    return options


def _workloads(options: argparse.Namespace) -> list[Result]:
    workloads = [WORKLOADS[name] for name in options.names or WORKLOADS]
    tools = [tool for tool in options.tools if any(tool in tools_for(w, options.tools) for w in workloads)]
    everything: list[Result] = []
    for threads, scale in itertools.product(options.threads, options.scale):
        print(
            f"\nMedian time a call on {threads} thread{'s' * (threads > 1)}, at {scale:g} times the usual size:\n"
        )
        print(report.header("Workload", *tools, "Ratio", "Target"), flush=True)
        results = []
        for workload in workloads:
            results.append(
                measure(
                    workload, tools_for(workload, tools), scale, threads, options.seconds, not options.steady
                )
            )
            print(report.steady_row(results[-1], tools), flush=True)
        print("", *report.means(results), sep="\n")
        if not options.steady:
            print("\n" + report.start_table(results, tools))
        everything += results
    return everything


def main() -> None:
    options = _parse()
    if options.device == "cuda":
        return cuda.main(options.names, options.tools, options.scale, options.seconds, options.json)
    if options.loops:
        return programs.main(options.names)
    if options.real:
        names = options.names or list(MODELS)
        everything = [r for n in options.threads for r in real.main(names, options.tools, n, options.seconds)]
    else:
        everything = _workloads(options)
    if options.json:
        figures = [dataclasses.asdict(result) | {"ratio": result.ratio} for result in everything]
        Path(options.json).write_text(json.dumps(figures, indent=1))
    if options.chart:
        report.chart(everything, options.chart)
    if not (options.names or options.real or options.steady):
        print()
        programs.main()


if __name__ == "__main__":
    main()
