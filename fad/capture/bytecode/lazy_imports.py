"""Python 3.15's lazy imports. Hooks read namespaces directly, so they do the import that Python would."""

from __future__ import annotations

import sys
import types
from typing import Any

from fad.capture.state.kinds import dict_of
from fad.trace.trace import suspended

_LAZY = getattr(types, "LazyImportType", None)


def resolve_global(namespace: dict[str, Any], name: str) -> None:
    """Replaces an entry that is still to be imported. The import happens once, so it is no part of a trace."""
    if type(namespace.get(name)) is _LAZY:
        with suspended():
            namespace[name] = namespace[name].resolve()


def resolve_attribute(module: types.ModuleType, name: str) -> None:
    """Likewise. After `lazy import a.b`, `a` has no entry for `b` until that is read."""
    namespace = dict_of(module)
    resolve_global(namespace, name)
    if _LAZY and name not in namespace and f"{namespace.get('__name__')}.{name}" in sys.lazy_modules:  # type: ignore[attr-defined]
        with suspended():
            hasattr(module, name)
