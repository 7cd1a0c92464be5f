"""Programs whose arrays have sizes at run time: of arguments, masks and slices, in loops and branches too.

Each is called with several lengths. Values and errors are checked against NumPy, and gradients against differences.
`python -m tests.fuzz.sizes FIRST COUNT [BACKEND]` checks a range of seeds.
"""

import collections
import contextlib
import random
import re
import warnings

import numpy as np

import fad
from fad.runtime.lengths import ArgumentAxis
from tests.fuzz.seeds import check_range
from tests.fuzz.thresholds import low_thresholds
from tests.support.guard_bytes import guarded

WIDTH = 6
TALLY = collections.Counter()

# V and M stand for a vector and a matrix of one length, U for a vector of any, S for a float and I for an integer.
_SAME_LENGTH = {
    "V": [
        "np.tanh(V * V + S)",
        "V / (2 + V ** 2) - V",
        "np.where(V > 0.11, V, np.sin(V))",
        "np.cumsum(V) / 3",
        "M @ w[0]",
        "M.sum(1) / 2",
        "M.max(axis=1)",
        "M[:, 2]",
        "V[::-1] * 1",
        "np.sort(V) * V",
        "V[np.argsort(V, stable=True)]",
        "np.roll(V, I)",
        "np.cos(np.arange(len(V)) * S)",
        "np.ones(len(V)) * S + V",
        "np.tanh(np.outer(V, U).sum(1))",
        "np.cumprod(np.cos(V))",
        "np.tanh(np.tril(V[:, None] * V) @ V)",
        "V / (1 + np.linalg.norm(V))",
        "np.einsum('ij,ij->i', M, M) / 5",
        "fad.scan(lambda h, e: (np.sin(h + e), h * e), S, V)[1]",
        "fad.cond(S > 0.13, lambda: V * S, lambda: np.sin(V))",
        "np.log(np.abs(V) + 0.3)",
        "fad.vmap(lambda row: row[row > 0.17].sum())(M)",
    ],
    "M": [
        "np.tanh(M @ w)",
        "M * V[:, None]",
        "np.sin(M + w[1])",
        "np.outer(V, w[2])",
        "np.cumsum(M, 0) / 3",
        "M[::-1] * M",
        "np.tanh((M @ M.T) @ M / 9)",
        "np.stack([V, V] * 3, 1)",
        "np.sin(M.T.ravel()).reshape(6, -1).T",
    ],
}
_NEW_LENGTH = {
    "V": [
        "V[V > 0.07]",
        "V[(V < 0.9) & (V > -0.83)]",
        "V[I:]",
        "V[:I]",
        "V[I:I]",
        "V[I::2]",
        "V[I:I:-1]",
        "V[1:] - V[:-1]",
        "np.concatenate([V, U])",
        "M[M > 0.41]",
        "M[I:, 1]",
        "M[:I].ravel()",
        "V[np.nonzero(V > 0.21)[0]]",
        "np.unique(np.floor(V * 1.3 + 0.123))",
        "np.append(V, S)",
    ],
    "M": ["M[V > -0.23]", "M[I:I]", "np.concatenate([M, w[:I]])", "M[np.flatnonzero(V < 0.37)]"],
}
_SCALARS = [
    "np.sin(V.sum())",
    "np.tanh(V @ V)",
    "V.max(initial=-9.0)",
    "np.sum(V) / (1 + len(V))",
    "np.tanh((M.T @ M).sum())",
    "np.prod(np.cos(V / 3))",
    "np.sum(np.log((v := V)[v > 0.03])) / 9",
    "np.tanh(M.T @ V)[1]",
    "np.sum(M[V > 0.19] ** 2) / 9",
    "V[V > -0.77].min()",
    "V[I]",
    "np.sum(V[I:] * V[:I])",
]
_UPDATES = [
    "y[V > 0.29] *= 0.5",
    "c = V > 0.31; y[c] = np.sin(V[c])",
    "y[I:] = S",
    "c = slice(I, I); y[c] += np.cos(V[c])",
    "c = slice(I, None); y[c] = np.tanh(np.cumsum(y[c]) * y[c])",
    "c = slice(None, I); y[c] -= 0.2 * M[c] @ w[3]",
    "np.add.at(y, np.argsort(V, stable=True)[:I] // 2, 0.3 * S)",
    "y *= np.cos(U[I:I].sum())",
]


class Writer:
    def __init__(self, choose):
        self.choose, self.lines = choose, []
        self.groups = [{"V": ["x"], "M": ["m"]}]  # the arrays of each length
        self.scalars, self.integers = ["w[0, 0]"], ["k[0]", "k[1]", "k[2]", "2", "-3", "len(x) // 2"]

    def text(self, templates, group, integers=()):
        usable = [t for t in templates if all(group[kind] for kind in set(re.findall(r"\b[VM]\b", t)))]
        vectors = [name for other in self.groups for name in other["V"]]
        names = group | {"U": vectors, "S": self.scalars, "I": [*self.integers, *integers]}
        return re.sub(
            r"\b[VMUSI]\b", lambda found: self.choose.choice(names[found[0]]), self.choose.choice(usable)
        )

    def statement(self):
        group, name, roll = self.choose.choice(self.groups), f"t{len(self.lines)}", self.choose.random()
        kind = self.choose.choice("VVM") if group["M"] else "V"
        if roll < 0.35:
            self.lines.append(f"{name} = {self.text(_SAME_LENGTH[kind], group)}")
            group[kind].append(name)
        elif roll < 0.6:
            self.lines.append(f"{name} = {self.text(_NEW_LENGTH[kind], group)}")
            self.groups.append(
                {"V": [name] if kind == "V" else [f"{name}[:, 0]"], "M": [name] * (kind == "M")}
            )
        elif roll < 0.72:
            self.lines.append(f"{name} = {self.text(_SCALARS, group)}")
            self.scalars.append(name)
        else:
            self.update(name, group, in_loop=roll < 0.88)

    def update(self, name, group, in_loop):
        counters = ["i", "i + 1", "2 * i - 3", "k[i % 3]"] * 2 * in_loop
        body = [self.text(_UPDATES, group, counters) for _ in range(self.choose.randint(1, 2))]
        if in_loop and self.choose.random() < 0.3:
            body = [
                "def arm(y):",
                f"    {body[0]}",
                "    return y",
                "y = fad.cond(i % 2 == 0, arm, np.sin, y)",
                *body[1:],
            ]
        self.lines += ["def step(i, y):", *(f"    {line}" for line in body), "    return y"]
        start, steps = self.text(["V * 1"], group), self.choose.choice(["3", "5", "k[0] % 4"])
        self.lines.append(
            f"{name} = fad.fori_loop(0, {steps}, step, {start})" if in_loop else f"{name} = step(0, {start})"
        )
        group["V"].append(name)


def source(choose):
    writer = Writer(choose)
    for _ in range(choose.randint(2, 6)):
        writer.statement()
    arrays = [names[-1] for group in writer.groups for names in group.values() if names]
    total = " + ".join(f"np.sum(np.sin({name}))" for name in (*arrays, writer.scalars[-1]))
    lines = [*writer.lines, f"return {total}, ({', '.join(arrays)},)"]
    return "\n    ".join(["def program(w, x, m, k):", *lines])


def _outcome(function, arguments):
    try:
        return function(*arguments)
    except (ValueError, IndexError) as error:
        return error


def _check_call(program, compiled, arguments, numbers):
    expected, actual = _outcome(program, arguments), _outcome(compiled, arguments)
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected)), (expected, actual)
        TALLY["errors"] += 1
        return
    if isinstance(actual, Exception):
        raise actual
    results, gradients = actual
    for a, b in zip(fad.tree.leaves(results), fad.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-9, strict=True)
    directions = [numbers.normal(size=x.shape) for x in arguments[:3]]
    slope = sum(np.sum(g * d) for g, d in zip(gradients, directions, strict=True))
    moved = lambda h: program(
        *(x + h * d for x, d in zip(arguments, directions, strict=False)), arguments[3]
    )[0]
    slopes = ((moved(h) - moved(-h)) / (2 * h) for h in (1e-6, 1e-8))  # the first may cross a jump
    assert any(abs(other - slope) < 1e-4 * (1 + abs(slope)) for other in slopes), slope
    TALLY["values"] += 1


def check_sizes(seed, backend="cpu"):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    text, namespace = source(choose), {"np": np, "fad": fad, "__name__": "program"}
    exec(text, namespace)
    program, most = namespace["program"], choose.choice([16, 16, 32, 128])
    compiled = fad.value_and_grad(program, (0, 1, 2), has_aux=True, backend=backend)
    for i, ndim in ((1, 1), (2, 2)) if compiled._history else ():  # as if it had seen other lengths
        compiled._history.lengths[ArgumentAxis(fad.tree.show_argument((i,)), ndim, 0)] = {most + 1, most + 2}
    thresholds = low_thresholds(seed) if choose.random() < 0.3 else contextlib.nullcontext()
    with (
        guarded(),
        thresholds,
        warnings.catch_warnings(),
        fad.options(disk_cache=False, strong_zero=seed % 4 > 0),
    ):
        warnings.simplefilter("ignore")
        k = numbers.integers(-9, most, 3)
        for n in numbers.integers(most // 2 + 1, most + 1, 2):
            arguments = (
                numbers.normal(size=(WIDTH, WIDTH)) / 2,
                numbers.normal(size=n),
                numbers.normal(size=(n, WIDTH)),
                k,
            )
            try:
                _check_call(program, compiled, arguments, numbers)
            except Exception as error:
                error.add_note(f"{text}\nn = {n}, k = {k}")
                raise
    TALLY["programs traced once"] += compiled.cache_info().traces == 1


if __name__ == "__main__":
    check_range(check_sizes, TALLY)
