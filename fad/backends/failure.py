"""Why a program ended without results."""

from __future__ import annotations

NO_MEMORY = -1


class Failure(Exception):
    """Runners return it in place of their results.

    `number` is that of a check, with its offending value as the `detail`. Or it is NO_MEMORY, with the bytes
    that the growing buffers would have needed, or 0 if something else did not fit.
    """

    def __init__(self, number: int, detail: float = 0.0) -> None:
        self.number, self.detail = number, detail
