"""Bridges to torch's autograd, in both directions. torch is imported only when one of them is called."""

from fad.interop.into_torch import to_torch
from fad.interop.out_of_torch import from_torch

__all__ = ["from_torch", "to_torch"]
