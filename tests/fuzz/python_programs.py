"""Random Python programs with loops and branches, checked against the plain function and the unrolled trace.

`python -m tests.fuzz.python_programs FIRST COUNT [BACKEND]` runs a range of seeds, and prints each that fails, made short.
"""

import collections
import contextlib
import io
import linecache
import math
import random
import re
import types
import warnings
from unittest import mock

import numpy as np

import fad
from fad.capture.rolling import state, stepping
from fad.capture.rolling.iteration import generators
from tests.fuzz.seeds import check_range, command_line, fewer_lines

N = 6
LOOPS = collections.Counter()
_NUMBER = r"-?\d+\.?\d*(?:e[-+]?\d+)?"
_START = """
def helper(p, q, z):
    for h in range(len(z)):
        if z[h] > p:
            return q * z[h]
        q = math.sin(q) + 0.1 * h
    return q

def scale(z, p):
    for h in range(1, len(z)):
        z[h] = math.tanh(z[h - 1] * p + z[h])

class Box:
    def __init__(self, s):
        self.s = s
    def push(self, p):
        self.s = math.sin(self.s + p) if p > 0 else 0.5 * self.s
        return self.s

def f(x, y, out):
    a, b, c, k, m = x[0], 0, 0.5, 0, 2
    u, v, w = x.copy(), y * 0.5, np.outer(x, y)
    box, d, xs, table = Box(x[1]), {"e": 1.0, "f": x[2]}, [x[3]], [0.5] * 6
    pair, rng = (x[4], 1), np.random.default_rng(3)
"""
_TOTAL = (
    "a + 2 * b + 3 * c + 0.1 * k + 0.2 * m + np.sum(u * y) + v @ x + np.sum(np.sin(w)) + box.s + d['e'] - d['f']"
    " + np.sum(np.array(xs) * np.arange(len(xs))) + sum(table) + pair[0] * pair[1]"
)


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ints, self.floats = ["k", "m"], ["a", "b", "c"]
        self.indices, self.loops, self.serial = [], 0, 0
        self.may_fail = self.random.random() < 0.3
        self.kinds = [kind for kind in STATEMENTS if self.random.random() < 0.35] + [Writer.assign] * 2

    def pick(self, *options):
        chosen = self.random.choice(options)
        return chosen() if callable(chosen) else chosen

    def name(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def index(self):
        if self.may_fail and self.random.random() < 0.03:
            return f"{self.whole()} + 1"
        own = [*self.indices, *self.indices, *(f"-1 - {i}" for i in self.indices)]
        return self.pick(*own, lambda: str(self.random.randrange(-N, N)), lambda: f"({self.whole()}) % {N}")

    def whole(self, depth=1):
        leaf = lambda: self.pick(*self.ints, *self.indices, "1", "3")
        inner = lambda: self.whole(depth - 1)
        if not depth:
            return leaf()
        return self.pick(
            leaf,
            leaf,
            lambda: f"({inner()} {self.pick('+', '-', '*')} {inner()})",
            lambda: f"({inner()} // 2)",
            lambda: f"{self.pick('min', 'max')}({inner()}, {inner()})",
        )

    def real(self, depth=2):
        leaf = lambda: self.pick(
            *self.floats,
            lambda: f"{self.random.uniform(-1, 1):.3f}",
            lambda: f"{self.pick('x', 'y', 'u', 'v')}[{self.index()}]",
            lambda: f"{self.pick('x', 'u')}[{self.index()}]",
            lambda: f"w[{self.index()}, {self.index()}]",
            lambda: self.pick("box.s", "d['e']", "xs[-1]", "pair[0]", f"table[{self.index()}]", self.whole()),
        )
        inner = lambda: self.real(depth - 1)
        if not depth:
            return leaf()
        if self.may_fail and self.random.random() < 0.05:
            return self.pick(lambda: f"math.log({inner()} + 0.9)", lambda: f"(1 / {self.whole()})")
        return self.pick(
            leaf,
            lambda: f"({inner()} {self.pick('+', '-', '*')} {inner()})",
            lambda: f"({inner()} {self.pick('+', '-', '*')} {inner()})",
            lambda: f"{self.pick('math.sin', 'np.cos')}({inner()})",
            lambda: f"({inner()} if {self.test(0)} else {inner()})",
            lambda: f"{self.pick('min', 'max')}({inner()}, {self.random.uniform(-1, 1):.5f})",
        )

    def test(self, depth=1):
        edge = lambda: f"{self.random.uniform(-0.8, 0.8):.7f}"
        simple = lambda: self.pick(
            lambda: f"{self.real(0)} {self.pick('<', '>')} {edge()}",
            lambda: f"{self.real(0)} {self.pick('<=', '>=')} {edge()}",
            lambda: f"{self.whole()} {self.pick('==', '!=', '<', '>')} {self.whole(0)}",
            lambda: self.pick(
                f"{self.whole()} % 2", f"{self.whole()} in (1, 4)", f"-0.3217 < {self.real(0)} < 0.4713"
            ),
        )
        inner = lambda: self.test(depth - 1)
        if not depth:
            return simple()
        return self.pick(
            simple,
            simple,
            lambda: f"({inner()} {self.pick('and', 'or')} {inner()})",
            lambda: f"not ({inner()})",
        )

    def bounded(self):
        return f"{self.pick('math.sin', 'np.tanh')}({self.real()})"

    # ---- Statements

    def assign(self):
        return f"{self.pick('a', 'b', 'c')} {self.pick('=', '+=', '-=')} {self.bounded()}"

    def count(self):
        return self.pick(
            "k += 1",
            lambda: f"m = ({self.whole()} + 1) % 5",
            lambda: f"k += {self.test(0)}",
            "k, m = m, k % 7",
        )

    def element(self):
        place = self.pick(
            lambda: f"{self.pick('u', 'v', 'out')}[{self.index()}]",
            lambda: f"w[{self.index()}][{self.index()}]",
        )
        return f"{place} {self.pick('=', '+=', '*=')} {self.bounded()}"

    def slices(self):
        return self.pick(
            lambda: f"u[1:] = np.sin(v[:-1] + {self.real(0)})",
            lambda: f"v *= {self.bounded()}",
            lambda: f"w[{self.index()}] = np.tanh(u)",
            lambda: f"b = np.tanh(np.sum(u[: {self.index()}]))",
        )

    def rebind(self):
        return self.pick(
            "u, v = v, u",
            "u = np.sin(u + v)",
            "v = u",
            "v = u.copy()",
            "u = u[::-1]",
            lambda: f"v = w[{self.index()}]",
        )

    def state(self):
        return self.pick(
            lambda: f"box.s = {self.bounded()}",
            lambda: f"c = box.push({self.real(1)})",
            lambda: f"d[{self.pick('e', 'f')!r}] += {self.bounded()}",
            lambda: f"pair = ({self.bounded()}, pair[1] + 1)",
            lambda: f"box = Box({self.bounded()})",
            lambda: f"OUTSIDE.level = {self.bounded()} + OUTSIDE.level / 2",
        )

    def lists(self):
        return self.pick(
            lambda: f"xs.append({self.bounded()})",
            lambda: f"table[{self.index()}] = {self.bounded()}",
            "m = len(xs) % 4",
        )

    def effects(self):
        return self.pick(
            lambda: f"print('at', {self.whole()}, {self.bounded()})",
            lambda: f"print(f'{{{self.pick(*self.ints)}}} has {{{self.pick(*self.floats)} + 0.0:.9e}}')",
            lambda: f"KEPT.append(({self.whole()}, {self.bounded()}))",
        )

    def calls(self):
        return self.pick(
            lambda: f"a = np.tanh(helper({self.real(0)}, {self.real(0)}, y))",
            lambda: f"scale(u, {self.real(0)})",
        )

    def draws(self):
        return f"c = np.tanh(c + {self.pick('rng.normal()', 'rng.random(2)[1]', 'rng.integers(3)')})"

    def comprehension(self):
        i = self.name("g")
        source = self.pick(f"range({N})", *(f"range({outer})" for outer in self.indices))
        self.indices.append(i)
        item, only = self.real(1), self.pick("", lambda: f" if {self.test(0)}")
        text = self.pick(
            f"b = np.tanh(sum({item} for {i} in {source}{only}))",
            f"u = np.sin(np.array([{item} for {i} in range({N})], float))",
            f"k += {self.pick('any', 'all')}({self.test(0)} for {i} in {source})",
            f"c = np.tanh(max({item} + 0.01234 * {i} for {i} in range({N})))",
        )
        self.indices.pop()
        return text

    def late(self):
        return self.pick(lambda: f"late = {self.bounded()}", "c = late" if self.may_fail else "late = a")

    def leave(self):
        ways = ["break", "continue"] * 2 * bool(self.loops) + [f"return {_TOTAL} + 1"]
        if self.may_fail:
            ways += [f"raise ValueError(f'at {{{self.pick(*self.ints)}}}')", f"assert {self.test(0)}, 'no'"]
        return f"if {self.test()}:\n    {self.pick(*ways)}"

    # ---- Blocks

    def block(self, depth, most=3):
        lines = []
        for _ in range(self.random.randint(1, most)):
            nests = depth and self.random.random() < 0.45
            kinds = (Writer.loop, Writer.loop, Writer.branch, Writer.branch, Writer.guarded)
            lines.append(
                self.random.choice(kinds)(self, depth - 1) if nests else self.random.choice(self.kinds)(self)
            )
        return re.sub(r"(?m)^", "    ", "\n".join(lines))

    def branch(self, depth):
        text = f"if {self.test()}:\n{self.block(depth, 2)}"
        text += self.pick("", "", lambda: f"\nelif {self.test()}:\n{self.block(depth, 1)}")
        return text + self.pick("", lambda: f"\nelse:\n{self.block(depth, 2)}")

    def guarded(self, depth):
        if self.random.random() < 0.5:
            return f"with np.errstate(all='ignore'):\n{self.block(depth, 2)}"
        ending = self.pick("except (ValueError, IndexError, ZeroDivisionError)", "finally")
        return f"try:\n{self.block(depth, 2)}\n{ending}:\n    {self.assign()}"

    def loop(self, depth):
        if self.loops > 1:
            return self.assign()
        i, p = self.name("i"), self.name("p")
        outer = self.pick(*self.indices, "5")
        head, has_item = self.pick(
            (f"for {i} in range({N}):", False),
            (f"for {i} in range({N}):", False),
            (f"for {i} in range({outer}):", False),
            (f"for {i} in range({N} - 1, {outer} - 3 if {outer} > 2 else 0, -{self.pick(1, 2)}):", False),
            (f"for {i} in reversed(range({self.pick(2, 5)})):", False),
            (f"for {i}, {p} in enumerate({self.pick('x', 'u', '[0.5, -0.25, 0.125, 1.0, 0.75]')}):", True),
            (f"for {p}, {i} in zip(y, range(1, {N})):", True),
            (f"{i} = 0\nwhile {i} < 5:\n    {i} += 1", False),
            (f"{i} = 0\nwhile {i} < 5 and {self.test(0)}:\n    {i} += 1", False),
            (f"{i} = 0\nwhile True:\n    {i} += 1\n    if {i} > 4 or {self.test(0)}:\n        break", False),
        )
        floats, self.floats = self.floats, self.floats + [p] * has_item
        self.indices.append(i)
        self.loops += 1
        body = self.block(depth)
        self.loops -= 1
        self.indices.pop()
        self.floats = floats
        return f"{head}\n{body}" + self.pick("", "", "", lambda: f"\nelse:\n{self.block(0, 1)}")

    def program(self):
        loop = re.sub(r"(?m)^", "    ", self.loop(2))
        return "\n".join([loop, self.block(1, 2)])


STATEMENTS = [
    getattr(Writer, name)
    for name in "count element element slices rebind state lists effects calls draws comprehension late leave leave".split()  # noqa: SIM905
]


def source(body):
    return f"{_START}{body}\n    return {_TOTAL}\n"


def _defined(body):
    text = source(body)
    file = f"program{abs(hash(text))}.py"
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    namespace = {
        "np": np,
        "math": math,
        "KEPT": [],
        "OUTSIDE": types.SimpleNamespace(),
        "__name__": "program",
    }
    exec(compile(text, file, "exec"), namespace)
    return namespace


def _outcome(function, namespace, x, y):
    """The result or the error, what was printed, and the other effects."""
    out, printed = np.zeros(N), io.StringIO()
    namespace["KEPT"].clear()
    namespace["OUTSIDE"].level = 0.25
    with contextlib.redirect_stdout(printed), np.errstate(all="ignore"):
        try:
            result = function(x.copy(), y.copy(), out)
        except (ArithmeticError, AssertionError, IndexError, NameError, ValueError) as error:
            result = error
    return result, printed.getvalue(), [*out, namespace["OUTSIDE"].level, *np.ravel(namespace["KEPT"])]


def _assert_close(found, expected):
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=1e-7, atol=1e-9)


def _assert_agree(found, expected, is_repeated):
    (result, printed, effects), (wanted, wanted_printed, wanted_effects) = found, expected
    if isinstance(wanted, Exception):
        kind = NameError if isinstance(wanted, NameError) else type(wanted)
        assert isinstance(result, kind), f"{result!r} for {wanted!r}"
        if str(wanted).startswith(("at ", "no")):
            assert str(result) == str(wanted)
        if not is_repeated:
            return
    else:
        assert not isinstance(result, Exception), f"{result!r} for {wanted!r}"
        _assert_close([result[0], *effects], [wanted, *wanted_effects])
    assert re.sub(_NUMBER, "#", printed) == re.sub(_NUMBER, "#", wanted_printed)
    _assert_close(*(re.findall(_NUMBER, text) for text in (printed, wanted_printed)))


def check_program(seed, backend="numpy", body=None):
    """Gives what became of each loop."""
    namespace = _defined(body or Writer(seed).program())
    plain, points = namespace["f"], np.random.default_rng(seed).uniform(-1, 1, (3, 2, N))
    is_repeated = seed % 3 > 0  # otherwise the loops count as too long for Python to meet their errors
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if seed % 4:
            stack.enter_context(mock.patch.multiple(stepping, FEW=1, SHORT=2, _SMALL=0, _LONGEST_PLAIN=3))
        if not is_repeated:
            stack.enter_context(mock.patch.object(state, "_REPEATABLE", 0))
        rolled = fad.value_and_grad(plain, backend=backend)
        rolled._compiles_branches = seed % 5 == 0
        for x, y in points:
            found = _outcome(rolled, namespace, x, y)
            _assert_agree(found, _outcome(plain, namespace, x, y), is_repeated)
        if not isinstance(found[0], Exception):
            with mock.patch.object(generators, "plan_of", lambda entry: None):
                unrolled = _outcome(fad.value_and_grad(plain, backend="numpy"), namespace, x, y)
            _assert_close(found[0][1], unrolled[0][1])
    return [verdict.reason for variant in rolled._variants[-1:] for verdict in variant.loops]


def _check(seed, backend):
    LOOPS.update(
        re.sub(r" \(.*", "", reason or "loops were rolled") for reason in check_program(seed, backend)
    )


def _shrink(seed, backend, error):
    def fails(body):
        try:
            check_program(seed, backend, body)
        except Exception as again:
            return type(again) is type(error)
        return False

    return fewer_lines(Writer(seed).program(), fails).replace(_TOTAL, "TOTAL")


if __name__ == "__main__":
    check_range(_check, LOOPS, _shrink, command_line("numpy").parse_args())
