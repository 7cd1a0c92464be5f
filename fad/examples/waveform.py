"""Recovers the speed of sound under the ground from echoes: a small seismic inversion.

The solver is written as plain loops over shots and time steps. fad compiles them as they stand, with their reverse.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.optimize import minimize

import fad
from fad.examples.options import at_least, plot_file

DEPTH, WIDTH, EDGE = 50, 80, 10  # cells. Waves die away within the edge
STEPS, STEP = 400, 0.2  # in units in which a cell is 1 wide
SHOTS = np.array([15, 27, 40, 52, 64])  # the columns of the sources, which lie just below the surface
SHADES = " .:-=+*#%@"


def true_speed() -> np.ndarray:
    """It grows with depth, and a fast body lies buried."""
    z, x = np.mgrid[:DEPTH, :WIDTH]
    return 1.6 + 0.012 * z + 0.4 * (((z - 20) / 6) ** 2 + ((x - 44) / 11) ** 2 < 1)


def damping() -> np.ndarray:
    z, x = np.mgrid[:DEPTH, :WIDTH]
    inside = np.minimum(np.minimum(x, WIDTH - 1 - x), DEPTH - 1 - z)
    return 1 - 0.06 * np.clip(1 - inside / EDGE, 0, 1) ** 2


def record(speed: Any, frequency: float, fade: Any) -> Any:
    """What the receivers hear of each shot: a row of them at the surface, and a well at either side."""
    heard = np.zeros((len(SHOTS), STEPS, WIDTH + 2 * DEPTH))
    c = (STEP * speed[1:-1, 1:-1]) ** 2
    for shot, column in enumerate(SHOTS):
        old, now, new = np.zeros_like(speed), np.zeros_like(speed), np.zeros_like(speed)
        for t in range(STEPS):
            curve = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * now[1:-1, 1:-1]
            inner = fade[1:-1, 1:-1]
            new[1:-1, 1:-1] = inner * (2 * now[1:-1, 1:-1] - inner * old[1:-1, 1:-1] + c * curve)
            phase = (np.pi * (frequency * STEP * t - 1)) ** 2
            if phase < 10:
                new[3, column] += (1 - 2 * phase) * np.exp(-phase)
            heard[shot, t] = np.concatenate([new[2], new[:, EDGE], new[:, -EDGE]])
            old, now, new = now, new, old
    return heard


@fad.value_and_grad
def misfit(speed: Any, frequency: float, fade: Any, observed: Any) -> Any:
    roughness = np.sum(np.diff(speed, axis=0) ** 2) + np.sum(np.diff(speed, axis=1) ** 2)
    return np.sum((record(speed, frequency, fade) - observed) ** 2) / np.sum(observed**2) + 1e-5 * roughness


def sketch(*models: np.ndarray) -> str:
    """The models side by side, in characters."""
    cells = [
        np.clip((x[:-EDGE:3, EDGE:-EDGE:2] - 1.55) / 0.07, 0, len(SHADES) - 1).astype(int) for x in models
    ]
    return "\n".join(
        "  |  ".join("".join(SHADES[k] for k in row) for row in rows) for rows in zip(*cells, strict=True)
    )


def plot(path: Path, models: dict[str, np.ndarray]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, (title, speed) in zip(
        figure.subplots(1, len(models), sharey=True), models.items(), strict=True
    ):
        image = axes.imshow(speed[:-EDGE, EDGE:-EDGE], vmin=1.6, vmax=2.3)
        axes.set(title=title, xlabel="distance")
    figure.axes[0].set(ylabel="depth")
    figure.colorbar(image, label="speed of sound")
    figure.savefig(path)
    print(f"Plotted the models in {path}.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fad.examples.waveform", description=__doc__)
    add = parser.add_argument
    add("--plot", type=plot_file, metavar="FILE", help="draws the models in a .png, .svg or .pdf file")
    add("--iterations", type=at_least(1), default=15, help="for each of the two frequencies (default 15)")
    options = parser.parse_args(argv)

    truth, fade, started = true_speed(), damping(), time.perf_counter()
    start = speed = np.repeat(gaussian_filter(truth[:, :1], 3), WIDTH, axis=1)
    error = lambda found: np.sqrt(np.mean((found - truth)[:-EDGE, EDGE:-EDGE] ** 2))
    print(f"At the start the speeds are off by {error(start):.3f}.")

    def objective(flat: np.ndarray, *data: Any) -> tuple[float, np.ndarray]:
        value, slope = misfit(flat.reshape(truth.shape), *data)
        return 1e3 * value, 1e3 * slope.ravel()

    def report(intermediate_result: Any) -> None:
        off = error(intermediate_result.x.reshape(truth.shape))
        print(f"  misfit {intermediate_result.fun / 1e3:.5f}, speeds off by {off:.3f}", flush=True)

    for frequency in (0.07, 0.14):  # long waves first, since short ones have many local minima
        print(f"At a frequency of {frequency}:")
        data = frequency, fade, record(truth, frequency, fade)
        limits = {"bounds": [(1.3, 3.0)] * truth.size, "options": {"maxiter": options.iterations}}
        fit = minimize(objective, speed.ravel(), data, method="L-BFGS-B", jac=True, callback=report, **limits)
        speed = fit.x.reshape(truth.shape)
    print(
        f"{time.perf_counter() - started:.1f} s, compiling included. The true model, and the recovered one:"
    )
    print(sketch(truth, speed))
    if options.plot:
        try:
            plot(options.plot, {"true": truth, "start": start, "recovered": speed})
        except OSError as failure:
            parser.exit(1, f"cannot write {options.plot}: {failure.strerror}\n")


if __name__ == "__main__":
    main()
