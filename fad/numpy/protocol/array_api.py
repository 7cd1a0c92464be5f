"""What the array API standard asks of an array itself. The namespace is NumPy's, as it is for an ndarray."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import numpy as np

from fad.numpy.protocol.registry import attribute
from fad.trace.tracer import Tracer

_PLAIN: Any = np.empty(0)  # it refuses the versions and devices that NumPy does not have


def _namespace(self: Tracer, /, *, api_version: str | None = None) -> ModuleType:
    return _PLAIN.__array_namespace__(api_version=api_version)


def _to_device(x: Tracer, device: Any, /, *, stream: None = None) -> Tracer:
    _PLAIN.to_device(device, stream=stream)
    return x


Tracer.__array_namespace__ = _namespace  # type: ignore[attr-defined]
attribute("device", lambda x: _PLAIN.device)
attribute("to_device", lambda x: functools.partial(_to_device, x))
