"""to_torch: a compiled function as a node of torch's graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from fad import capture, tree
from fad.api.products import Pullback, vjp
from fad.errors import UnsupportedError
from fad.interop.tensors import array_of, tensor_of
from fad.ops.movement import Mark, Reshape, Transpose
from fad.runtime.compiled import Compiled, name_of
from fad.runtime.decorator import check_callable
from fad.runtime.typed import Function
from fad.tape import Atom, Primitive
from fad.tape.caching import cached_property
from fad.trace.copies import fresh
from fad.trace.lifting import wrap
from fad.trace.tracer import Tracer

Needs = Sequence[
    bool | None
]  # for each leaf of (args, kwargs): whether it requires grad, or None if it is no tensor


def _array(tensor: Any) -> Any:
    """The same memory, unless a change of sign is pending. A GPU's tensor is read through DLPack."""
    try:
        return tensor.numpy(force=True) if tensor.is_cpu else tensor.detach()
    except (RuntimeError, TypeError):
        return array_of(tensor)


def _replaced(leaves: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    result = list(leaves)
    for place, value in zip(places, values, strict=True):
        result[place] = value
    return result


def _varying(f: Function, call: Any, places: Sequence[int]) -> tuple[Function, list[Any]]:
    """`f` as a function of some leaves of (args, kwargs), and those leaves.

    It works on copies, since torch would not know of an update in place.
    """
    leaves, structure = tree.flatten(call)

    def varied(*chosen: Any) -> Any:
        args, kwargs = fresh(structure.unflatten(_replaced(leaves, places, chosen)))
        return capture.call(f, *args, **kwargs)

    return varied, [leaves[place] for place in places]


def _as_view(atom: Atom, inputs: dict[Atom, int]) -> tuple[int, list[Primitive]] | None:
    """The input that an atom is a rearrangement of, and the steps from that."""
    steps: list[Primitive] = []
    while atom not in inputs and type(atom.op) in (Mark, Reshape, Transpose):
        steps += [] if type(atom.op) is Mark else [atom.op]  # type: ignore[list-item]
        atom = atom.operands[0]
    return (inputs[atom], steps[::-1]) if atom in inputs else None


class _Trace:
    """What all calls that share one trace have in common: the result's tree, and the reverse sweep.

    A residual that is only a view of an input is not copied, since torch keeps the inputs.
    """

    def __init__(
        self, f: Function, call: Any, needs_grad: Needs, result: Any, pullback: Pullback | None
    ) -> None:
        self._f, self._places = f, [k for k, flag in enumerate(needs_grad) if flag]
        self._needs_grad = [flag for flag in needs_grad if flag is not None]
        leaves, self._structure = tree.flatten(result)
        self.numbers = [k for k, leaf in enumerate(leaves) if tree.is_numeric(leaf)]
        self._statics = _replaced(leaves, self.numbers, [None] * len(self.numbers))
        self._is_one_number = tree.is_numeric(result)
        if pullback is not None:
            tensors = (
                x for x, flag in zip(tree.flatten(call)[0], needs_grad, strict=True) if flag is not None
            )
            inputs = {x.atom: k for k, x in enumerate(tensors)}
            self._reverse, self.views = (
                pullback._reverse,
                [_as_view(x.atom, inputs) for x in pullback._residuals],
            )
            self.backward = Compiled(self._backward, name=f"the pullback of {name_of(f)}")

    def result(self, numbers: Sequence[Any]) -> Any:
        if self._is_one_number:
            return numbers[0]
        is_whole = len(numbers) == len(self._statics)
        return self._structure.unflatten(
            numbers if is_whole else _replaced(self._statics, self.numbers, numbers)
        )

    def for_each_input(self, gradients: Iterable[Any]) -> Iterable[Any]:
        if all(self._needs_grad):
            return gradients
        rest = iter(gradients)
        return [next(rest) if flag else None for flag in self._needs_grad]

    def _backward(
        self, inputs: Sequence[Tracer], residuals: Sequence[Tracer], cotangents: Sequence[Any]
    ) -> Any:
        def viewed(place: int, steps: Sequence[Primitive]) -> Tracer:
            return wrap(functools.reduce(lambda x, step: step(x), steps, inputs[place].atom))

        own = iter(residuals)
        whole = [next(own) if view is None else viewed(*view) for view in self.views]
        return self._reverse.pullback(whole, self.result(cotangents))

    @cached_property
    def again(self) -> Function:
        """Both sweeps as one function of tensors, for a backward pass that is itself differentiated."""

        def both(call: Any, cotangents: Sequence[Any]) -> Any:
            varied, primals = _varying(self._f, call, self._places)
            result, pullback = vjp(varied, *primals)
            leaves = tree.flatten(result)[0]
            return [leaves[k] for k in self.numbers], pullback(self.result(cotangents))

        return to_torch(both)


def _forward(f: Function) -> Function:
    def forward(call: Any, needs_grad: Needs) -> tuple[_Trace, list[Any], list[Any]]:
        places = [k for k, flag in enumerate(needs_grad) if flag]
        varied, primals = _varying(f, call, places)
        result, pullback = vjp(varied, *primals) if places else (varied(), None)
        trace, leaves = _Trace(f, call, needs_grad, result, pullback), tree.flatten(result)[0]
        kept = (
            [x for x, view in zip(pullback._residuals, trace.views, strict=True) if not view]
            if pullback
            else []
        )
        return trace, [leaves[k] for k in trace.numbers], kept

    return forward


def _check_repeated(first: Sequence[Any], second: Sequence[Any]) -> None:
    for old, new in zip(first, second, strict=True):
        if not old._version and old.numel() and (old.is_floating_point() or old.is_complex()):
            rounding = _node_class()[0].finfo(old.dtype).eps ** 0.5
            if (old - new.detach()).abs().max() > rounding * (1 + old.abs().max()):
                raise UnsupportedError(
                    "a backward pass with create_graph=True runs the function again, and it has given another result.",
                    "Pass its random numbers, and whatever else changes, as arguments.",
                )


@functools.cache
def _node_class() -> Any:
    import torch

    def tensor(x: Any) -> Any:
        if type(x) is np.ndarray:
            return tensor_of(torch, x)
        return tensor_of(torch, np.array(x)) if isinstance(x, np.generic) else torch.from_dlpack(x)

    class FadFunction(torch.autograd.Function):
        """Its first argument is the forward sweep's outcome, and the others are all tensors of the call."""

        @staticmethod
        def forward(ctx: Any, outcome: Any, *inputs: Any) -> Any:
            results = tuple(map(tensor, outcome[1]))
            ctx.outcome, ctx.results = outcome, [*map(torch.Tensor.detach, results)]
            ctx.save_for_backward(*inputs)
            return results

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            trace, _, residuals, inputs, call = ctx.outcome
            _ = ctx.saved_tensors  # raises if an input has been updated in place since
            if torch.is_grad_enabled():
                results, gradients = trace.again(call, cotangents)
                _check_repeated(ctx.results, results)
            else:
                given = [*map(_array, map(torch.Tensor.contiguous, cotangents))]
                gradients = map(tensor, trace.backward(inputs, residuals, given))
            return None, *trace.for_each_input(gradients)

    return torch, FadFunction.apply, tensor


def to_torch(f: Function) -> Function:
    """`f`, compiled, as a function of torch tensors or trees of them, which torch's autograd can differentiate."""
    check_callable(f, "to_torch")
    torch, apply, tensor = _node_class()
    forward, plain_types = Compiled(f, _forward), {torch.Tensor, torch.nn.Parameter}

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        is_recording = torch.is_grad_enabled()
        if not kwargs and plain_types.issuperset(map(type, args)):  # the usual call needs no walk over a tree
            inputs, arrays = args, tuple(map(_array, args))
            needs_grad, given = [is_recording and x.requires_grad for x in args], (arrays, kwargs)
        else:
            leaves, structure = tree.flatten((args, kwargs))
            places = [k for k, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
            inputs = tuple(leaves[k] for k in places)
            arrays = tuple(map(_array, inputs))
            needs_grad = _replaced(
                [None] * len(leaves), places, [is_recording and x.requires_grad for x in inputs]
            )
            given = cast(Any, structure.unflatten(_replaced(leaves, places, arrays)))
        trace, results, residuals = forward(given, needs_grad)
        if not any(needs_grad):
            return trace.result([*map(tensor, results)])
        return trace.result(apply((trace, results, residuals, arrays, (args, kwargs)), *inputs))

    return call
