"""from_torch: a torch function as an opaque call, whose rule is torch's own backward."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fad import tree
from fad.api.custom import custom_vjp
from fad.api.opaque import opaque
from fad.interop.tensors import array_of, tensor_of
from fad.runtime.compiled import name_of
from fad.runtime.decorator import check_callable
from fad.runtime.typed import Function
from fad.trace.lifting import is_weak


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | float | complex)


class _Foreign:
    """A function of one tree of tensors. Its pullback is another, so derivatives go to any order."""

    def __init__(self, function: Function, name: str) -> None:
        import torch

        self._torch, self._function, self.__name__ = torch, function, name

    def __call__(self, operands: Any, settings: Any) -> tuple[Any, np.ndarray]:
        """The result as arrays, and the state of torch's generator that it started from."""
        torch = self._torch
        state = torch.get_rng_state().numpy()
        # Copies, because the function may write into its arguments or keep them.
        as_tensor = lambda x: tensor_of(torch, np.array(x, order="C")) if _is_float(x) else x
        with torch.no_grad():
            result = self._function(tree.map(as_tensor, operands), settings)
        as_array = lambda y: np.array(array_of(y))[()] if isinstance(y, torch.Tensor) else y
        return tree.map(as_array, result), state

    def _pullback(self, operands: Any, settings: Any) -> Any:
        """Runs the function again, with the same random numbers."""
        torch, (primals, state, cotangents) = self._torch, operands
        leaves, structure = tree.flatten(primals)
        is_inexact = lambda x: isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            inputs = {
                k: x if x.requires_grad else x.detach().requires_grad_()
                for k, x in enumerate(leaves)
                if is_inexact(x)
            }
            copies = structure.unflatten(
                inputs[k].clone() if k in inputs else x for k, x in enumerate(leaves)
            )
            results = tree.flatten(self._function(copies, settings))[0]
            pairs = [
                (y, c)
                for y, c in zip(results, tree.flatten(cotangents)[0], strict=True)
                if is_inexact(y) and y.requires_grad
            ]
            found: Sequence[Any] = [torch.zeros_like(x) for x in inputs.values()]
            if pairs:
                outputs, weights = zip(*pairs, strict=True)
                found = torch.autograd.grad(
                    outputs, list(inputs.values()), weights, create_graph=is_nested, materialize_grads=True
                )
        gradients = dict(zip(inputs, found, strict=True))
        return structure.unflatten(map(gradients.get, range(len(leaves))))

    @functools.cached_property
    def _reverse(self) -> _Foreign:
        return _Foreign(self._pullback, f"the pullback of {self.__name__}")

    def applied(self, operands: Any, settings: Any) -> Any:
        """Differentiating by one of the `settings` raises, since the rule only closes over them."""
        run = lambda operands: opaque(self)(operands, settings)
        value = lambda operands: run(operands)[0]
        value.__name__ = self.__name__

        def forward(operands: Any) -> tuple[Any, Any]:
            result, state = run(operands)
            return result, (operands, state, settings)

        def reverse(saved: Any, cotangents: Any) -> tuple[Any]:
            operands, state, settings = saved
            return (self._reverse.applied((operands, state, cotangents), settings),)

        ruled = custom_vjp(value)
        ruled.defvjp(forward, reverse)
        return ruled(operands)


def from_torch(fn: Function) -> Function:
    """A function of torch tensors as one of arrays, which fad differentiates by torch's own backward.

    Arrays and floats become tensors, except for Python numbers that are passed by keyword.
    """
    check_callable(fn, "from_torch")
    foreign = _Foreign(lambda call, settings: fn(*call[0], **call[1], **settings), name_of(fn))

    def call(*args: Any, **kwargs: Any) -> Any:
        settings = {name: x for name, x in kwargs.items() if is_weak(x)}
        return foreign.applied(
            (args, {name: x for name, x in kwargs.items() if name not in settings}), settings
        )

    call.__name__ = name_of(fn)
    return call
