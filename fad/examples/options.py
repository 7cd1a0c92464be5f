"""Types for the examples' command lines, so that a bad option is refused before any work is done."""

from __future__ import annotations

import importlib.util
import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path


def at_least(low: int) -> Callable[[str], int]:
    def integer(text: str) -> int:  # argparse calls a type by its name
        if not low <= int(text) < 2**63:
            raise ArgumentTypeError(f"must be from {low} to 2**63 - 1")
        return int(text)

    return integer


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError("must be a finite number above 0")
    return float(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise ArgumentTypeError(f"{path} must be a file in a folder that exists and can be written to")
    return path


def plot_file(text: str) -> Path:
    path = output_file(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentTypeError("must name a .png, .svg or .pdf file")
    if not importlib.util.find_spec("matplotlib"):
        raise ArgumentTypeError("needs matplotlib: pip install matplotlib")
    return path
