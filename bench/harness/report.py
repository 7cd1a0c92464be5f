"""Results as Markdown tables and as a chart."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence

from bench.harness.measure import Result, Timing
from bench.workloads.standard import STANDARD


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"


def row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def header(*cells: str) -> str:
    return row(cells) + "\n" + row("---" for _ in cells)


def steady_row(
    result: Result, tools: Sequence[str], cell: Callable[[Timing], str] = lambda t: duration(t.steady)
) -> str:
    times = [cell(result.timings[tool]) if tool in result.timings else "" for tool in tools]
    ratio = result.ratio
    verdict = "" if ratio is None else f"{ratio:.2f}x" + (" (a loss)" if ratio < 1 else "")
    return row([result.name, *times, verdict, f"{result.target:g}x"])


def means(results: Sequence[Result]) -> list[str]:
    standard = {workload.name for workload in STANDARD}
    lines = []
    for label, wanted in (("standard", True), ("extra", False)):
        ratios = [r.ratio for r in results if r.ratio and (r.name in standard) == wanted]
        lines += (
            [f"Geometric mean of {len(ratios)} {label}: {statistics.geometric_mean(ratios):.2f}x"]
            if ratios
            else []
        )
    return lines


def start_table(results: Sequence[Result], tools: Sequence[str]) -> str:
    def cell(result: Result, tool: str) -> str:
        t = result.timings.get(tool)
        return (
            f"{t.first_cold:.2f} / {t.first_warm:.2f} / {t.start_warm:.2f} s, {t.peak_bytes / 1e6:.0f} MB"
            if t
            else ""
        )

    title = "First call cold / first call warm / start to first result warm, and the process's peak memory:\n"
    return "\n".join(
        [title, header("Workload", *tools), *(row([r.name, *(cell(r, t) for t in tools)]) for r in results)]
    )


def chart(results: Sequence[Result], path: str) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    shown = sorted((r for r in results if r.ratio), key=lambda r: r.ratio or 0)
    varied = len({(r.scale, r.threads) for r in shown}) > 1
    labels = [f"{r.name}, size {r.scale:g}, {r.threads} threads" if varied else r.name for r in shown]
    figure, axes = pyplot.subplots(figsize=(7, 0.9 + 0.26 * len(shown)), layout="constrained")
    bars = axes.barh(labels, [(r.ratio or 1) - 1 for r in shown], left=1, color="#2a6f97")
    axes.bar_label(bars, [f"{r.ratio:.1f}x {r.fastest_peer}" for r in shown], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="the fastest peer's time over fad's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
