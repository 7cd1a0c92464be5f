"""Tensors and arrays over the same memory, in bfloat16 too, for which torch knows no NumPy dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from fad.tape.dtypes import is_bfloat16
from fad.trace.leaves import from_dlpack


def tensor_of(torch: Any, x: np.ndarray) -> Any:
    if is_bfloat16(x.dtype):
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def array_of(tensor: Any) -> np.ndarray:
    """A copy, if it is on a GPU or a change of sign is pending."""
    return from_dlpack(tensor.detach().cpu().resolve_conj().resolve_neg())
