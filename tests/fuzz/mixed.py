"""Random programs that mix real and complex values: `python -m tests.fuzz.mixed FIRST COUNT [BACKEND]`.

Each is compared with plain NumPy, its two modes with each other, and both with differences.
"""

import collections
import dataclasses
import random
import sys
import warnings

import numpy as np
import scipy.linalg

import fad
from tests.support.complex import draw, like
from tests.support.guard_bytes import guarded

# x, y and z stand for any arrays of the program's one shape, r for a real one, c for a complex one, and s for a number.
ELEMENTARY = "sqrt log log2 log10 log1p arcsin arccos arccosh arctanh".split()  # noqa: SIM905
BOUNDED = "exp exp2 expm1 sin cos tan sinh cosh tanh arctan arcsinh reciprocal square conj".split()  # noqa: SIM905
EXPRESSIONS = [
    *(f"np.{name}({{c}})" for name in ELEMENTARY),
    *(f"np.{name}({{x}} / 2)" for name in BOUNDED),
    *[f"{{x}} {operator} {{y}}" for operator in "+-*/"] * 4,
    *[f"{{s}} {operator} {{x}}" for operator in "+-*/"] * 2,
    *["{c}.real", "{c}.imag", "abs({x})", "np.angle({c})", "abs({c}) ** 2", "{r} + 1j * {r}[::-1]"] * 2,
    *[
        "np.sign({c})",
        "np.exp(1j * {r})",
        "{c} ** {s}",
        "{c} ** ({y} / 3)",
        "{x} ** -2",
        "{c} ** 0.5",
        "-{x}",
    ],
    "np.where({r} > 0, {x}, {y})",
    "np.maximum({x}, {y})",
    "np.sort({x}, 0)",
    "{x}.astype(complex)",
    "{x}.astype(np.result_type({x}, np.float64)) * {s}",
    "{x}[::-1] * {y}.mean(0)",
    "np.roll({x}, 1) - {y}.var()",
    "np.cumsum({x}, -1) / 2",
    "np.cumprod(np.tanh({x}.real) + 1j * np.tanh({y}.imag), 0)",
    "{x} * np.prod({c} / abs({c}), 0)",
    "{x} @ ({y}.conj().T @ {z}) / {x}.size",
    "{x} * np.vdot({y}, {z}) / {x}.size",
    "{x}[np.arange(len({x})) ** 2 % len({x})]",
    "np.concatenate([{x}[1:], {y}[:1]])",
    "np.convolve({x}.ravel(), {y}[0], 'same').reshape({x}.shape)",
    "{x} / np.linalg.norm({c})",
    "({c} * 1).copy().view(float)[:, 1::2]",
    "np.fft.fft2({x}, norm='ortho')",
    "np.fft.ifft({x}, axis=0)",
    "np.fft.irfft(np.fft.rfft({r}) * {s}, {r}.shape[1])",
    "np.fft.hfft({c}, len({c}), 0, 'ortho')",
    "np.linalg.solve(gram({x}), {y}.T).T",
    "{x} @ np.linalg.cholesky(gram({y}))",
    "{x} * np.linalg.slogdet({y}.T @ {z} + gram({c}))[0]",
    "fad.fori_loop(0, 3, lambda i, u: np.sin(u / 3) * {s} + {y}, {c})",
    "fad.scan(lambda h, row: (h * {s} / 2 + row, h.conj() * row), {c}[0], {x})[1]",
    "fad.while_loop(lambda u: abs(u).max() > 0.4, lambda u: u * (0.3 + 0.4j), {c})",
    "fad.cond({r}[0, 0] > 0, lambda: {c} * {y}, lambda: {c}.conj() + {z})",
    "fad.checkpoint(lambda u: u * abs(u))({x})",
]
RARE = [
    "{x} @ linalg.expm(1j * gram({y}))",
    "{x} @ linalg.sqrtm(gram({c}))",
    "{x} @ np.linalg.eigh(gram({c}) + np.diag(np.arange({c}.shape[1])))[1] ** 2",
    "{x} * np.sum(np.exp(np.linalg.eigvals({c}.T @ {y} / {y}.size + np.diag(np.arange({c}.shape[1])))))",
    "{x} * np.sum(np.roots([1, {c}[0, 0], 9]) ** 2)",
    "{x} @ linalg.solve_continuous_lyapunov(gram({c}), gram({y}))",
    "{x} * linalg.solve_continuous_are({c}[:1, :1], [[1]], [[1]], [[1]])",
]
UPDATES = [
    "{v} = {c}.copy(); {v}.real = {r}",
    "{v} = {c}.copy(); {v}.imag[::2] *= {r}[::2]",
    "{v} = {c}.copy(); {v}[-1] = {x}[0]; {v} *= {y}",
    "{v} = {c}.copy(); np.add.at({v}, [0, 0], {x}[0])",
    "{v} = {c}.copy(); {v}.view(float)[:, 0] += {r}[:, 0]",
]
NUMBERS = ["2", "0.7", "1j", "(0.5 - 1j)", "-1", "np.complex64(1 + 0.5j)", "a0[0, 0]", "complex(a1[0, 0], 1)"]
NAMES = {"np": np, "linalg": scipy.linalg, "fad": fad}
PRELUDE = "gram = lambda m: m.conj().T @ m / m.size + np.eye(m.shape[1])\n"
VERDICTS = collections.Counter()


def function_of(parameters, lines, results):
    names = dict(NAMES)
    body = "\n    ".join([f"def program({', '.join(parameters)}):", *lines, f"return [{', '.join(results)}]"])
    exec(compile(PRELUDE + body, "mixed.py", "exec"), names)
    return names["program"]


@dataclasses.dataclass
class Program:
    arguments: list
    lines: list
    results: list

    @staticmethod
    def of(seed):
        choose, numbers = random.Random(seed), np.random.default_rng(seed)
        shape = choose.choice([1, 2, 3, 5, 8, 17]), choose.choice([1, 2, 3, 4, 6, 9])
        arguments = [
            draw(numbers, *shape, kind=kind) for kind in (complex, float, choose.choice([complex, float]))
        ]
        values = dict(NAMES, **{f"a{i}": x for i, x in enumerate(arguments)})
        exec(PRELUDE, values)
        made, lines = ["a0", "a1", "a2"], []

        def pick(kinds):
            found = [name for name in made if values[name].dtype.kind in kinds]
            return choose.choices(found, [1 + 6 / k**2 for k in range(len(found), 0, -1)])[0]

        for k in range(choose.randint(3, 8)):
            kind = choose.choices([EXPRESSIONS, UPDATES, RARE], [88, 11, 1])[0]
            operands = dict(zip("xyzrc", map(pick, ["fc", "fc", "fc", "f", "c"]), strict=True))
            line = choose.choice(kind).format(v=f"v{k}", s=choose.choice(NUMBERS), **operands)
            line = line if kind is UPDATES else f"v{k} = {line}"
            with np.errstate(all="ignore"):
                exec(line, values)
            if (abs(values[f"v{k}"]) < 1e3).all():
                made.append(f"v{k}")
                lines.append(line)
        return Program(arguments, lines, [name for name in made[3:-1] if choose.random() < 0.4] + made[-1:])

    def __str__(self):
        return "\n".join(
            [str([(x.shape, x.dtype.name) for x in self.arguments]), *self.lines, str(self.results)]
        )


_ALL = [f"v{k} = {text}" for k, text in enumerate(dict.fromkeys(EXPRESSIONS + RARE))]
EVERYTHING = function_of(
    ["a0"],
    [line.format(x="a0", y="a0[::-1]", z="a0", c="a0", r="a0.real", s="1j") for line in _ALL],
    [f"v{k}" for k in range(len(_ALL))],
)


def pulled_back(function):
    def both(*arguments):
        values, pullback = fad.vjp(function, *arguments)
        return values, pullback(values)

    return both


def _inner_product(xs, ys):
    terms = [x.conj() * y for x, y in zip(xs, ys, strict=True)]
    return sum(term.sum().real for term in terms), sum(abs(term).sum() for term in terms)


def check(seed, backend="numpy"):
    program = Program.of(seed)
    function, arguments = function_of(["a0", "a1", "a2"], program.lines, program.results), program.arguments
    expected, numbers = function(*arguments), np.random.default_rng([seed, 1])
    tangents, cotangents = like(numbers, arguments), like(numbers, expected)

    def everything(arguments, tangents, cotangents):
        values, slopes = fad.jvp(function, arguments, tangents)
        return values, slopes, fad.vjp(function, *arguments)[1](cotangents)

    with (
        guarded(),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=fad.GradientWarning),
    ):
        values, slopes, gradients = fad.jit(everything, backend=backend)(arguments, tangents, cotangents)
        moved = lambda step: function(*(x + step * t for x, t in zip(arguments, tangents, strict=True)))
        nearby = [moved(1e-14 * k) for k in (1, -1, 2, -2, 3, -3, 4, -4)]
        at = lambda step: _inner_product(moved(step), cotangents)[0]
        differences = [(at(step) - at(0)) / step for step in (1e-7, -1e-7, 1e-8)]
    assert [y.dtype for y in values] == [y.dtype for y in expected], program
    # Where rounding picks the side of a cut, or a zero is divided by, NumPy's own result is noise.
    if not all(
        np.allclose(a, b, 1e-8, 1e-8) for other in nearby for a, b in zip(other, expected, strict=True)
    ):
        VERDICTS["were decided by rounding"] += 1
        return
    for ours, theirs in zip(values, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6, 1e-6, err_msg=str(program))
    (forward, size), (backward, other) = (
        _inner_product(slopes, cotangents),
        _inner_product(gradients, tangents),
    )
    is_smooth = np.ptp(differences) < 1e-5 * (1 + abs(differences[0]))
    if not size + other < 1e6:
        VERDICTS["agreed in value, at a singular point" + " that differences pass" * bool(is_smooth)] += 1
        return
    assert abs(forward - backward) <= 1e-8 * (1 + size + other), f"jvp {forward}, vjp {backward}\n{program}"
    assert not is_smooth or abs(forward - differences[0]) <= 1e-4 * (1 + size), (
        f"{forward}, {differences}\n{program}"
    )
    VERDICTS["agreed in value and both modes" + ", and with differences" * bool(is_smooth)] += 1


def main(first, count, backend="numpy"):
    failures = 0
    for seed in range(int(first), int(first) + int(count)):
        try:
            check(seed, backend)
        except Exception as error:
            failures += 1
            print(f"FAILED {seed}: {type(error).__name__} {error}", flush=True)
    print(
        f"{count} programs, {failures} failed;",
        "; ".join(f"{n} {what}" for what, n in VERDICTS.most_common()),
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
