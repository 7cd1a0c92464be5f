"""The tape: fad's typed, pure program in single assignment. Private."""

from fad.tape.builder import Builder, building, current, emit, inline, subtape
from fad.tape.dtypes import BOOL, FLOAT, INDEX
from fad.tape.primitive import Maybe, Primitive, Sweep
from fad.tape.types import DYNAMIC, Atom, Const, Equation, Shape, Tape, Type, Var, constant, full

__all__ = [
    "BOOL",
    "DYNAMIC",
    "FLOAT",
    "INDEX",
    "Atom",
    "Builder",
    "Const",
    "Equation",
    "Maybe",
    "Primitive",
    "Shape",
    "Sweep",
    "Tape",
    "Type",
    "Var",
    "building",
    "constant",
    "current",
    "emit",
    "full",
    "inline",
    "subtape",
]
