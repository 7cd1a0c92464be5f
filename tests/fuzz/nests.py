"""Nests of compiled loops and branches: triangular and data-dependent bounds, overwrites and early exits.

The value is checked against plain Python, and the reverse sweep against forward mode on the interpreter, which saves
nothing. `python -m tests.fuzz.nests FIRST COUNT [BACKEND]` checks a range of seeds.
"""

import contextlib
import itertools
import random
import warnings

import numpy as np

import fad
from tests.fuzz.seeds import check_range
from tests.fuzz.thresholds import low_thresholds
from tests.support.guard_bytes import guarded

# Two floats, a vector, a matrix and a permutation are carried. x and w are differentiated, and `at` holds indices.
_STATE = "s, r, v, m, p"
_ELEMENTS = ["v[I]", "v[I]", "m[I, I]", "m[I, I]", "m[I][I]", "x[I]", "x[I]", "w[I, I]", "w[I, I]", "s", "r"]
_UNCARRIED = ["x[I]", "w[I, I]"]
_VALUES = [
    "E * E",
    "E * E",
    "np.sin(E)",
    "np.tanh(E * E + E)",
    "E / (2 + E ** 2)",
    "0.5 * (E - E)",
    "max(E, E + 0.01)",
]
_ROWS = ["m[I]", "m[:, I]", "v", "x", "w[I]"]
_STATEMENTS = [
    *["v[I] = F", "m[I, I] = F", "s += F"] * 3,
    *["v[I] += 0.3 * F", "m[I, I] -= 0.3 * F", "s = np.sin(s + F)", "r = 0.5 * r + F", "r -= F"] * 2,
    "m[I][I] = F",
    "v[2] = F",
    "m[1:3, 0] = F",
    "m[I] = np.sin(R * R)",
    "m[I, 1:] += 0.1 * R[:-1]",
    "m.T[I, I] = F",
    "m.reshape(-1)[I] = F",
    "v = np.tanh(v * F + R)",
    "v[at[:3]] = np.cos(R[:3])",
    "s += 0.1 * (R @ R)",
    "r = max(r, F)",
    "s = s + F if_",
    "s, r = r, s",
    "old = v.copy(); v[I] = F; r += 0.1 * old[I] * v[I]",
    "a = I; b = I; p[a], p[b] = p[b], p[a]",
    "v[p[I]] = F",
    "s += m[p[I], I] * v[p[I]]",
    "m[I, K] -= 0.2 * m[I, K] * m[I, I]",
    "m[I, K] = np.sin(m[I, K] + v[K])",
]
_SUMS = ["s += F", "r -= F", "v[I] += F", "m[I, I] += F", "v[K] = F", "m[K, I] = F"]
_SUMS += ["v[K] = x[K - 1] * x[K] - x[K - 2] * F", "m[I, K] += w[I, K - 1] * w[I, K] * x[K - 3]"]


class Writer:
    statements, sums = _STATEMENTS, _SUMS

    def __init__(self, choose, n):
        self.choose, self.n, self.numbers = choose, n, itertools.count()

    def index(self, counters):
        pick, n = self.choose.choice, self.n
        if not counters:
            return str(self.choose.randrange(n))
        i, j = pick(counters), pick(counters)
        return pick(
            [
                i,
                i,
                i,
                counters[-1],
                counters[-1],
                f"{i} - 1",
                f"{n - 1} - {i}",
                f"({i} + {j}) % {n}",
                f"at[{i}]",
                "1",
                pick(
                    [
                        f"({i} + 1) % {n}",
                        f"({i} - 2) % {n}",
                        f"min({i} + 1, {n - 1})",
                        f"max({i} - 1, 0)",
                        f"{i} // 2",
                    ]
                ),
            ]
        )

    def fill(self, text, counters, elements=_ELEMENTS):
        pick = self.choose.choice
        text = text.replace("s + F if_", "np.where(E > 0.1, s + F, s)[()]").replace(
            "K", counters[-1] if counters else "0"
        )
        makers = {
            "F": lambda: f"({pick(_VALUES)})",
            "E": lambda: pick(elements),
            "R": lambda: pick(_ROWS),
            "I": lambda: self.index(counters),
        }
        for letter, make in makers.items():
            text = "".join(make() if c == letter else c for c in text)
        return text

    def function(self, parameters, opening, lines, result=_STATE):
        name = f"f{next(self.numbers)}"
        return name, [
            f"def {name}({parameters}):",
            *(f"    {line}" for line in [*opening, *lines, f"return {result}"]),
        ]

    def block(self, counters, depth, is_independent):
        lines = []
        for _ in range(self.choose.choice([1, 1, 2, 2, 3])):
            if depth and self.choose.random() < 0.5:
                make = self.choose.choice([self.counted, self.counted, self.counted, self.branch, self.until])
                lines += make(counters, depth - 1, is_independent)
                depth -= self.choose.random() < 0.7
            elif is_independent:
                lines.append(self.fill(self.choose.choice(self.sums), counters, _UNCARRIED))
            else:
                lines.append(self.fill(self.choose.choice(self.statements), counters))
        return lines

    def counted(self, counters, depth, is_independent):
        n, i, outer = self.n, f"i{next(self.numbers)}", self.choose.choice(counters or ["2"])
        bounds = [
            f"0, {n}",
            f"0, {n}",
            f"1, {n}",
            f"0, {outer}",
            f"0, {outer} + 1",
            f"{outer} + 1, {n}",
            "0, 3",
        ]
        bounds += [f"0, at[{outer}]", f"at[{outer}], at[1]"]
        if counters and self.choose.random() < 0.15:  # adds into one element
            body = [
                self.fill(f"m[{counters[0]}, {outer}] -= 0.2 * m[{counters[0]}, {i}] * E", [*counters, i])
            ]
        else:
            body = self.block([*counters, i], depth, is_independent or self.choose.random() < 0.25)
        return self.loop(i, self.choose.choice(bounds), body)

    def loop(self, i, bounds, body):
        name, lines = self.function(f"{i}, state", [f"{_STATE} = state"], body)
        if self.choose.random() < 0.15:
            step = f"lambda c, i: ((c := {name}(i, c)), c[0] * c[2][:2])"
            scan = f"fad.scan({step}, ({_STATE}), np.arange({self.n}), reverse={self.choose.random() < 0.5})"
            return [*lines, f"({_STATE}), ys = {scan}", "r += np.sin(ys).mean()"]
        return [*lines, f"{_STATE} = fad.fori_loop({bounds}, {name}, ({_STATE}))"]

    def until(self, counters, depth, is_independent):
        i = f"i{next(self.numbers)}"
        body = self.block([*counters, i], depth, is_independent)
        elements = _UNCARRIED if is_independent else _ELEMENTS
        goes_on = self.fill(f"({i} + 1 < {self.n}) & (E < 0.9)", [*counters, i], elements)
        return self.repeated(i, self.fill("E < 1.2", counters, elements), body, goes_on)

    def repeated(self, i, first, body, goes_on):
        name, lines = self.function(
            "state", [f"_, {i}, {_STATE} = state"], body, f"{goes_on}, {i} + 1, {_STATE}"
        )
        return [*lines, f"_, _, {_STATE} = fad.while_loop(lambda c: c[0], {name}, ({first}, 0, {_STATE}))"]

    def branch(self, counters, depth, is_independent):
        elements = _UNCARRIED if is_independent else _ELEMENTS
        test = self.fill(
            self.choose.choice(["E > 0.05", "E < E + 0.01", "I % 2 == 0", "I < I", "K > 0", "K == 1"]),
            counters,
            elements,
        )
        arms = [self.block(counters, depth, is_independent), []]
        arms[1] = self.block(counters, depth, is_independent) if self.choose.random() < 0.5 else []
        return self.chosen(test, *self.choose.sample(arms, 2))

    def chosen(self, test, *arms):
        (yes, first), (no, second) = (self.function(_STATE, [], arm) for arm in arms)
        return [*first, *second, f"{_STATE} = fad.cond(np.bool_({test}), {yes}, {no}, {_STATE})"]


def opening(n):
    return f"{_STATE} = x[0], w[0, 1], np.sin(x), 0.5 * w, np.arange({n})"


def generate(seed):
    choose = random.Random(seed)
    n, depth = choose.choice([(5, 2), (5, 2), (6, 1), (9, 1), (17, 0), (11, 1), (22, 0), (19, 1)])
    writer = Writer(choose, n)
    outermost = choose.choice([writer.counted] * 7 + [writer.until] * 2 + [writer.branch])
    body = outermost([], depth + (outermost == writer.branch), False)
    ending = choose.choice(
        ["s + r", "s * r + np.sum(v * v) + np.sum(np.sin(m))", "s + np.sum(m * w)", "v @ x - r"]
    )
    name, lines = writer.function("x, w, at", [opening(n)], body, ending)
    exec(source := "\n".join(lines), names := {"np": np, "fad": fad})
    return names[name], source, n


def _along(f, u):
    """By forward mode: the function and its slope along `u`."""
    return lambda x, w, at: fad.jvp(lambda x, w: f(x, w, at), (x, w), u)


def _dot(gradient, u):
    return sum(np.sum(g * t) for g, t in zip(gradient, u, strict=True))


def check_nest(seed, backend="cpu"):
    f, source, n = generate(seed)
    choose, numbers = random.Random(-seed), np.random.default_rng(seed)
    draw = lambda *lanes: (numbers.normal(size=(*lanes, n)), numbers.normal(size=(*lanes, n, n)))
    mode = choose.choice(["grad"] * 12 + ["vmap of grad", "grad of vmap", "jvp of grad", "grad of grad"])
    lanes = (2,) * ("vmap" in mode)
    arguments, u, t = (*draw(*lanes), numbers.integers(0, n, (*lanes, n))), draw(), draw()
    gradient = fad.value_and_grad(f, (0, 1))
    first = lambda *a: (lambda value, g: (value, _dot(g, u)))(*gradient(*a))
    reference = _along(f, u)
    match mode:
        case "grad":
            subject = first
        case "vmap of grad":
            subject, reference = fad.vmap(first), fad.vmap(reference)
        case "grad of vmap":
            total = lambda *a: fad.vmap(f)(*a).sum()
            subject = lambda *a: (lambda value, g: (value, _dot(g, u)))(
                *fad.value_and_grad(total, (0, 1))(*a)
            )
            reference = _along(total, tuple(np.stack([x, x]) for x in u))
        case _:
            slope, reference = lambda *a: first(*a)[1], _along(lambda *a, inner=reference: inner(*a)[1], t)
            by_reverse = lambda *a: (lambda value, g: (value, _dot(g, t)))(
                *fad.value_and_grad(slope, (0, 1))(*a)
            )
            subject = _along(slope, t) if mode == "jvp of grad" else by_reverse
    limit = choose.choice([None] * 5 + [40 * (n + 2) ** 2 * (4 if mode != "grad" else 1)])
    is_low = choose.random() < 0.6
    note = f"seed {seed}, {mode}, limit {limit}, low thresholds {is_low}\n{source}"
    with warnings.catch_warnings(action="ignore", category=fad.GradientWarning):
        expected = fad.jit(reference, backend="numpy")(*arguments)
        with (
            guarded(),
            fad.options(memory_limit=limit),
            low_thresholds(seed) if is_low else contextlib.nullcontext(),
        ):
            try:
                actual = fad.jit(subject, backend=backend)(*arguments)
            except fad.OutOfMemoryError:
                assert limit, note
                return
    if mode == "grad":
        np.testing.assert_allclose(actual[0], f(*arguments), 1e-8, 1e-9, err_msg=note)
    np.testing.assert_allclose(actual, expected, 1e-7, 1e-8, err_msg=note)


if __name__ == "__main__":
    check_range(check_nest)
