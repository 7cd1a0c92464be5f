"""Programs that alternate between work along rows and scalar work on each row, at sizes that are threaded and tiled.

They stress the order of the scheduler's passes, which general random programs seldom line up for.
`python -m tests.fuzz.rows FIRST COUNT [BACKEND]` checks a range of seeds.
"""

import contextlib
import random

import numpy as np

import fad
from tests.fuzz.seeds import check_range
from tests.fuzz.thresholds import low_thresholds
from tests.support.guard_bytes import guarded

# M is a matrix, R has a number for each row and C one for each column. K is a column's number.
_FORMS = {
    "M": [
        "np.log1p(abs(M))",
        "np.tanh(M) * M",
        "np.sin(M + M)",
        "M * np.cos(R)[:, None]",
        "np.exp(M - M.max(axis=1, keepdims=True))",
        "np.sin(M * C)",
        "np.sin(R[:, None] - C)",
        "np.cos(M[:, ::-1]) - M",
        "np.sin(np.roll(M, 1, axis=1)) * M",
        "np.cumsum(M, axis=1) / M.shape[1]",
        "np.concatenate([np.sin(R)[:, None], M[:, 1:]], axis=1)",
        "np.tanh(M @ np.sin(np.outer(C, c[:7])) / len(c)) @ np.cos(np.outer(c[:7], C))",
        "np.sin(M[:, :, None] * C[:3]).mean(axis=2)",
        "M[np.argsort(r)] * np.where(x > r[:, None], M, C)",
        "fad.scan(lambda s, row: (0.5 * s + row, np.sin(s)), C, M)[1]",
        "fad.fori_loop(0, 3, lambda i, z: 0.5 * np.sin(z) + z.mean(axis=1, keepdims=True), M)",
        "fad.vmap(lambda row, s: row * np.sin(s) - row.mean())(M, R)",
    ],
    "R": [
        "M.mean(axis=1)",
        "(M * M).mean(axis=1)",
        "np.sqrt(np.mean(M**2, axis=1) + 1)",
        "M @ C / M.shape[1]",
        "M[:, K] * R",
        "np.sin(R) + M[:, K]",
        "np.tanh(np.log1p(R**2) + np.sin(R)) * np.cos(R)",
        "fad.scan(lambda s, column: (0.5 * s + np.sin(column), None), R, M.T)[0]",
        "chain(R, M, 4)",
        "chain(R, M, 20)",
    ],
    "C": [
        "M.mean(axis=0)",
        "R @ M / M.shape[0]",
        "np.sin(C)",
        "M[-1] * C",
        "fad.scan(lambda s, row: (0.9 * s + row[0] * row[1], None), C, (R, M))[0]",
    ],
}
_SMALL = [(n, m) for n in (17, 37, 48, 130) for m in (2, 3, 5, 9, 33, 70, 200)]
_LARGE = [(20_000, 3), (5001, 9), (1500, 70), (300, 513), (64, 2100), (100, 2049), (37, 4100), (9, 20_000)]


def _chain(each, matrix, steps):
    for k in range(steps):
        each = 0.5 * np.sin(each) + matrix[:, k % matrix.shape[1]]
    return each


def _source(choose, columns):
    names = {"M": ["x"], "R": ["r"], "C": ["c"]}

    def filled(letter):
        if letter == "K":
            return str(choose.randrange(columns))
        return choose.choice(names[letter][-2:] + names[letter]) if letter in names else letter

    lines, made = [], []
    for k in range(choose.randint(3, 8)):
        kind = choose.choice("MMMRRRRC")
        lines.append(f"    v{k} = {''.join(map(filled, choose.choice(_FORMS[kind])))}")
        names[kind].append(f"v{k}")
        made.append(f"v{k}")
    results = [name for name in made if sum(name in line for line in lines) == 1 or choose.random() < 0.1]
    return "\n".join(["def f(x, r, c):", *lines, f"    return [{', '.join(results)}]"])


def check_rows(seed, backend="cpu"):
    choose = random.Random(seed)
    is_low = backend != "cpu" or choose.random() < 0.5
    n, m = choose.choice(_SMALL if is_low else _LARGE)
    source, names = _source(choose, m), {"np": np, "fad": fad, "chain": _chain}
    exec(source, names)
    f = names["f"]
    arguments = tuple(map(np.random.default_rng(seed).standard_normal, [(n, m), n, m]))
    loss = lambda *a: sum(np.sum(np.sin(y)) for y in f(*a))
    function = choose.choice([f, lambda *a: fad.jvp(f, a, a), fad.value_and_grad(loss, argnums=(0, 1, 2))])
    with guarded():
        expected = (f if function is f else fad.jit(function, backend="numpy"))(*arguments)
        with low_thresholds(seed) if is_low else contextlib.nullcontext():
            actual = fad.jit(function, backend=backend)(*arguments)
    for a, b in zip(fad.tree.leaves(actual), fad.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            a, b, 0, 1e-9 * (1 + np.max(abs(b))), err_msg=f"seed {seed}, {n} x {m}\n{source}"
        )


if __name__ == "__main__":
    check_range(check_rows)
