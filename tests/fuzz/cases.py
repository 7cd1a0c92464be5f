"""A whole test case from a seed: a program, its arguments, and how it is to be compiled."""

import dataclasses
import functools
import itertools
import random
import re

import numpy as np

import fad
from tests.fuzz import libraries, nesting, statements
from tests.fuzz.scope import MODULES, PLAIN, Scope

# Either side of the lengths that are unrolled, of vector widths, and of tiles and blocks.
EXTENTS = [1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 37, 64, 65]
LONG_EXTENTS = [0, 130, 257, 1031, 2100, 4099]
LAYOUTS = ["C"] * 6 + ["F", "strided", "reversed"]
MODES = ["jit"] * 5 + ["vjp"] * 3 + ["jvp", "vmap", "backward", "vmap of vjp", "second order"]
FLAT = statements.WEIGHTS | libraries.WEIGHTS
KINDS = [*FLAT, *nesting.WEIGHTS]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.0, -0.0, 1.0]


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    statements: tuple[str, ...]
    results: tuple[str, ...]
    parameters: tuple[tuple[tuple[int, ...], str, str], ...]  # the shape, dtype and layout of each
    mode: str  # one of MODES
    donated: tuple[int, ...]
    has_special_values: bool
    has_low_thresholds: bool

    @property
    def source(self):
        lines = [line for statement in self.statements for line in statement.split("\n")]
        header = f"def program({', '.join(f'a{i}' for i in range(len(self.parameters)))}):"
        return "\n    ".join([header, *lines, f"return [{', '.join(self.results)}]"])

    @functools.cached_property
    def code(self):
        return compile(self.source, f"program{self.seed}.py", "exec")

    def function(self, plain=False):
        names = {**MODULES, "fad": PLAIN if plain else fad}
        exec(self.code, names)
        return names["program"]

    def arguments(self, draw=0):
        numbers = np.random.default_rng([self.seed, draw])
        return [array(numbers, *parameter, self.has_special_values) for parameter in self.parameters]

    def __str__(self):
        fields = dataclasses.asdict(self)
        del fields["statements"], fields["results"]
        return f"{fields}\n{self.source}"


def array(numbers, shape, dtype, layout, has_special_values):
    x = np.array(numbers.normal(size=shape) if "float" in dtype else numbers.integers(-9, 99, shape), dtype)
    if has_special_values and "float" in dtype and x.size:
        x.flat[numbers.integers(x.size, size=3)] = numbers.choice(SPECIAL, 3)
    if not shape or layout == "C":
        return x
    if layout == "strided":
        return np.repeat(x, 2, -1)[..., ::2]
    return np.asfortranarray(x) if layout == "F" else x[::-1].copy()[::-1]


def _skewed_weights(choose):
    """Each program favours a few kinds, which then meet each other far more often than in an even mix."""
    flat = {kind: weight * choose.choice([0.05, 0.05, 1, 1, 4]) for kind, weight in FLAT.items()}
    share = sum(flat.values()) / sum(FLAT.values())  # of nesting, which must not explode
    return flat | {
        kind: share * weight * choose.choice([0, 0, 1, 3]) for kind, weight in nesting.WEIGHTS.items()
    }


def generate(seed, favoured=()):
    """The kinds of statement whose names are `favoured` make up most of the program."""
    choose = random.Random(seed)
    extents = [choose.choice(EXTENTS) for _ in range(choose.choice([1, 2, 2, 3]))]
    if choose.random() < 0.15:
        extents[0] = choose.choice(LONG_EXTENTS)
    floats = choose.choice([["float64"], ["float64"], ["float32"], ["float64", "float32"]])

    def parameter(dtypes, ranks):
        shape = tuple(choose.choice(extents) for _ in range(choose.choice(ranks)))
        while np.prod(shape) > 20_000:
            shape = shape[1:]
        return shape, choose.choice(dtypes), choose.choice(LAYOUTS)

    parameters = [parameter(floats, [1, 2, 2, 2, 3]) for _ in range(choose.randint(1, 2))]
    parameters += [parameter(floats, [0, 1, 1, 2]), parameter(["int64", "int64", "int32"], [1, 1, 2])]
    case = Case(
        seed,
        (),
        (),
        tuple(parameters),
        mode=choose.choice(MODES),
        donated=tuple(i for i in range(len(parameters)) if choose.random() < 0.4),
        has_special_values=choose.random() < 0.15,
        has_low_thresholds=choose.random() < 0.5,
    )
    skewed = _skewed_weights(choose)
    share = 2 * sum(skewed.values()) / max(len(favoured), 1)
    skewed |= {kind: share for kind in KINDS if kind.__name__ in favoured}
    if "vmap" in case.mode:  # lanes cannot take different paths through Python
        skewed[nesting.decision] = 0

    def weights(depth):
        return skewed if depth < 3 else {kind: skewed[kind] for kind in FLAT}

    scope = Scope(choose, extents, weights, {f"a{i}": x for i, x in enumerate(case.arguments())})
    with np.errstate(all="ignore"):
        scope.fill(choose.randint(3, 12))
    made = scope.own[len(parameters) :]
    used = lambda name: sum(name in statement for statement in scope.lines) > 1
    results = [name for name in made if choose.random() < (0.15 if used(name) else 0.9)]
    results += [name for name in scope.own[: len(parameters)] if choose.random() < 0.3]
    return dataclasses.replace(case, statements=tuple(scope.lines), results=(*results, scope.own[-1]))


def sample(kind, draws):
    """A case with one statement for each set of functions and operators that so many draws of a kind give."""
    parameters = ((6, 6), "float64", "C"), ((6,), "int64", "C")
    case = Case(0, (), (), parameters, "vjp", (), has_special_values=False, has_low_thresholds=False)
    arguments = {f"a{i}": x for i, x in enumerate(case.arguments())}
    weights = lambda depth: {statements.unary if depth else kind: 1}
    choose, names, found = random.Random(0), itertools.count(), {}
    for _ in range(draws):
        scope = Scope(choose, [2, 6], weights, arguments)
        scope.names = names
        scope.fill(1)
        for line in scope.lines:
            found.setdefault(frozenset(re.findall(r"\w+(?=\()|[*/%<>=!&|^~]+", line)), scope)
    lines = tuple(scope.lines[0] for scope in found.values())
    results = tuple(scope.own[-1] for scope in found.values())
    return dataclasses.replace(case, statements=lines, results=results)
