"""The resident memory of this process."""

from __future__ import annotations

import ctypes
import gc
import re
import resource
import sys
from pathlib import Path


def status_bytes(name: str) -> int:
    """A line of Linux's /proc/self/status."""
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_bytes() -> int:
    """Linux's `ru_maxrss` is no use here: it starts at the size of the process that launched this one."""
    if sys.platform == "linux":
        return status_bytes("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak() -> None:
    """On Linux. Memory that has been freed is handed back first, since reusing it would not show as growth."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
