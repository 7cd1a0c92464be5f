"""Loops over the letters of a text, and over what tables have for them."""

import math

import numpy as np
import pytest

import fad

X = np.array([0.3, -0.7, 1.1, 0.5])
TEXT = "".join(np.random.default_rng(0).choice(list("ACGT"), 120))
PLACES = {"A": 0, "C": 1, "G": 2, "T": 3}
PAIRS = {"AT": 0, "TA": 0, "CG": 1, "GC": 1}
SCORES = {a: {b: float(ord(a) % 5 - ord(b) % 3) for b in "ACGT"} for a in "ACGT"}
WORDS = ["buy", "sell", None, "hold"] * 30


def summed(term):
    def f(x):
        total = 0.0
        for i, c in enumerate(TEXT):
            total = 0.9 * total + term(x, i, c)
        return total

    return f


def paired(x, i, c):
    kind = PAIRS.get(c + TEXT[i - 1])
    if kind is None:
        return x[3]
    return x[kind] * (kind + 1) + math.sqrt(kind)


def matched(x, i, c):
    match c:
        case "A" | "G":
            return x[0]
        case "C":
            return x[1]
    return x[2]


ROLLED = {
    "equal": lambda x, i, c: x[0] if c == TEXT[i - 3] else x[1] if c != "A" else x[2],
    "less": lambda x, i, c: x[0] * (c < "D"),
    "in": lambda x, i, c: x[0] if c in "AG" else x[1] if c + TEXT[i - 1] not in PAIRS else x[2],
    "captured_dict": lambda x, i, c: x[PLACES[c]],
    "own_dict": lambda x, i, c: {"A": x[0], "C": x[1] ** 2, "G": 2.0, "T": x[3]}[c],
    "arrays": lambda x, i, c: {"A": x, "C": 2 * x, "G": x**2, "T": -x}[c].sum(),
    "nested": lambda x, i, c: x[1] * SCORES[c][TEXT[i - 1]],
    "tuple_key": lambda x, i, c: {("A", "A"): x[0], ("C", "T"): x[1]}.get((c, TEXT[i - 1]), x[2]),
    "index": lambda x, i, c: x["TGCA".index(c)] + x[["C", "A", "T", "G"].index(c)] ** 2,
    "methods": lambda x, i, c: x[0] * ord(c.lower()) + x[1] * c.startswith("G") + isinstance(c, str),
    "words": lambda x, i, c: x[0] if WORDS[i] == "buy" else x[1] if WORDS[i] is not None else x[2],
    "is": lambda x, i, c: x[0] * (WORDS[i] is None) + x[1] * (WORDS[i] is not None),
    "missing_but_tested": lambda x, i, c: x[PAIRS[c + "T"]] if c == "A" else x[3],
    "none": paired,
    "match": matched,
}
UNROLLED = {
    "join": lambda x, i, c: x[PAIRS.get("".join([c, "T"]), 3)],
    "format": lambda x, i, c: x[PAIRS.get(f"{c}T", 3)],
    "truth": lambda x, i, c: x[0] if PAIRS.get(c + "G") else x[1],
    "set": lambda x, i, c: x[len({c, TEXT[i - 1]})],
    "numpy": lambda x, i, c: x[0] * np.isscalar(c) + x[1] * hasattr(c, "upper"),
    "equal_to_a_number": lambda x, i, c: x[0] * (i % 2 == PAIRS.get(c + "G")),
}


@pytest.mark.parametrize("name", ROLLED | UNROLLED)
def test_against_python(name):
    f = summed((ROLLED | UNROLLED)[name])
    g = fad.jit(fad.value_and_grad(f), backend="numpy")
    value, gradient = g(X)
    np.testing.assert_allclose(value, f(X), 1e-12)
    np.testing.assert_allclose(gradient, [(f(X + e) - f(X - e)) / 2e-5 for e in 1e-5 * np.eye(4)], 1e-6, 1e-7)
    assert name in UNROLLED or any("is rolled: 120" in note for note in fad.explain(g, X).notes)


def test_a_missing_key_is_pythons_error_even_in_a_long_loop():
    def f(x, text):
        total = 0.0
        for c in text:
            total += x[PLACES[c]]
        return total

    with pytest.raises(KeyError, match="N"):
        fad.grad(f)(X, TEXT * 200 + "N")


def test_a_change_to_a_table_is_noticed():
    table = {"A": 0}
    f = summed(lambda x, i, c: x[table.get(c, 1)])
    g = fad.jit(f, backend="numpy")
    g(X)
    table["G"] = 2
    np.testing.assert_allclose(g(X), f(X))


def test_letters_that_outlast_a_step():
    def f(x):
        counts, kept, previous = dict.fromkeys("ACGT", 0.0), [], ""
        for c in TEXT:
            counts[c] += x[0]
        for c in TEXT:
            kept.append(c)
        for c in reversed(TEXT):
            counts["A"] += x[1] * (c == previous)
            previous = c
        return counts["A"] + counts[previous] * kept.count("G")

    np.testing.assert_allclose(fad.jit(f, backend="numpy")(X), f(X))
