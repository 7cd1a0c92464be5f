"""Primitives between an array with slack and its elements in use, packed without gaps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fad.loops.arrays import Array, Limits, Lowering, Point
from fad.loops.exprs import apply, as_index, load, position
from fad.loops.index import ZERO, Index
from fad.ops.gather import Axes
from fad.ops.ragged import Sized, in_use, limits_of, slack
from fad.tape import INDEX, Shape, Type


def packed_place(at: Point, shape: Shape, limits: Limits) -> Index:
    place = ZERO
    for index, extent, limit in zip(at, shape, limits, strict=True):
        if limit is None or not place.terms:
            place = (place * extent if limit is None else limit * place.offset) + index
        else:
            place = as_index(apply("multiply", INDEX, position(place), position(limit))) + index
    return place


def unpacked(flat: Any, type: Type, ragged: Axes, lengths: Sequence[Any]) -> Any:
    result = slack(type)
    part = result[in_use(ragged, lengths)]
    part[...] = flat[: math.prod(part.shape)].reshape(part.shape)
    return result


@dataclass(frozen=True)
class Argument(Sized):
    """An input of the program, whose type gives its capacity. The caller's array ends with its last element in use."""

    shape: Shape
    ragged: Axes

    cheap = False

    def result(self, *inputs: Type) -> Type:
        return inputs[0]

    def compute(self, *inputs: Any) -> Any:
        x, *lengths = inputs
        return unpacked(x.reshape(-1), Type(self.shape, x.dtype), self.ragged, lengths)

    def lower(self, lowering: Lowering, *inputs: Array) -> Array:
        x, limits = inputs[0], limits_of(lowering, len(self.shape), self.ragged)
        assert x.region is not None
        buffer = x.region.buffer
        source = Array.of(x.shape, lambda at: load(buffer, packed_place(at, x.shape, limits), trusted=True))
        return lowering.copy(
            source.within(limits), "an argument whose length varies, with room to read past its end"
        )
