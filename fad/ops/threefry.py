"""The Threefry-2x32 block function with 20 rounds, from which all random numbers are made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fad.loops.arrays import Array, Lowering
from fad.loops.exprs import apply, literal
from fad.ops.movement import Rowwise
from fad.tape import Type

WORD = np.dtype(np.uint32)

_PARITY = 0x1BD11BDA
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _encrypted(
    do: Callable[[str, Any, Any], Any], word: Callable[[int], Any], *inputs: Any
) -> tuple[Any, Any]:
    """`do` applies the ufunc of a name to two words, and `word` makes a constant."""
    first_key, second_key, left, right = inputs
    keys = first_key, second_key, do("bitwise_xor", do("bitwise_xor", first_key, second_key), word(_PARITY))
    left, right = do("add", left, keys[0]), do("add", right, keys[1])
    for step in range(1, 6):
        for bits in _ROTATIONS[(step - 1) % 2]:
            left = do("add", left, right)
            rotated = do(
                "bitwise_or", do("left_shift", right, word(bits)), do("right_shift", right, word(32 - bits))
            )
            right = do("bitwise_xor", rotated, left)
        left = do("add", left, keys[step % 3])
        right = do("add", right, do("add", keys[(step + 1) % 3], word(step)))
    return left, right


@dataclass(frozen=True)
class Threefry(Rowwise):
    """Two key words and two counter words give two random words, element by element.

    It is one primitive so that its hundred operations reach a kernel as one expression.
    """

    def infer(self, *inputs: Type) -> Sequence[Type]:
        assert list(inputs) == [Type(inputs[0].shape, WORD)] * 4
        return inputs[:2]

    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        return _encrypted(lambda name, a, b: getattr(np, name)(a, b), WORD.type, *inputs)

    def lower(self, lowering: Lowering, *inputs: Array) -> Sequence[Array]:
        do = lambda name, a, b: apply(name, WORD, a, b)
        words = _encrypted(do, lambda number: literal(number, WORD), *(x.expr for x in inputs))
        return [Array(inputs[0].shape, word) for word in words]
