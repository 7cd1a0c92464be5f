"""The versions of Python that fad runs on."""

from __future__ import annotations

import contextlib
import platform
import sys
from collections.abc import Iterator

NEWEST = (3, 15)  # the newest that is tested. .ci/run reads this line


def require_tested() -> None:
    """fad rewrites bytecode and reads objects' memory, so on an unknown Python it could be silently wrong."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] > NEWEST:
        raise ImportError(
            f"fad does not run on {platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}: "
            "it rewrites bytecode, which changes with each version.\n"
            f"Use CPython 3.11 to {NEWEST[0]}.{NEWEST[1]}, or a newer release of fad."
        )


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For fad's own imports. Many of them fill tables, so `-X lazy_imports=all` must not put them off."""
    require_tested()
    if sys.version_info < (3, 15):
        yield
    else:
        mode = sys.get_lazy_imports()
        sys.set_lazy_imports("normal")
        try:
            yield
        finally:
            sys.set_lazy_imports(mode)
