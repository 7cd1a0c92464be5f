"""Runs one case every way, and raises if two ways disagree."""

import contextlib
import functools

import numba
import numpy as np

import fad
from fad.tape.checker import check as check_tape
from tests.fuzz.rounding import VERDICTS, assert_agree
from tests.fuzz.thresholds import low_thresholds
from tests.support.guard_bytes import guarded

_REFUSALS = (
    "layout in memory",
    "which the CUDA back end does not have",
    "needs cuSOLVER",
)  # all are documented


def _is_float(x):
    return np.asarray(x).dtype.kind == "f"


def _run(function, arguments, donated=()):
    """The results, and then the arguments as the call has left them."""
    results = function(*arguments)
    return [*results, *(x for i, x in enumerate(arguments) if i not in donated)]


def _directions(models, seed):
    numbers = np.random.default_rng(seed)
    return [np.array(numbers.normal(size=np.shape(x)), x.dtype) for x in models]


def _pure(program, integers):
    """The program's float results as a function of its float arguments, which it leaves alone."""
    return lambda *floats: [y for y in program(*(x.copy() for x in (*floats, integers))) if _is_float(y)]


def _forward(case):
    tangents, program = _directions(case.arguments()[:-1], 1), case.function()

    def forward(*arguments):
        values, slopes = fad.jvp(_pure(program, arguments[-1]), arguments[:-1], tuple(tangents))
        return slopes + values

    return forward


def _loss(case, results):
    cotangents, program = _directions(filter(_is_float, results), 2), case.function()

    def loss(floats, integers):
        pairs = zip(_pure(program, integers)(*floats), cotangents, strict=True)
        return sum((np.sum(y * c) for y, c in pairs), 0.0)

    return loss


def _gradient(loss):
    return lambda *arguments: fad.grad(loss)(list(arguments[:-1]), arguments[-1])


def _accumulated(loss):
    """The gradient added into a buffer that holds the arguments, and the same sum made without a buffer."""

    def in_buffer(*arguments):
        *floats, integers = arguments
        return fad.backward(loss)(fad.GradBuffer.like(floats).accumulate(floats), floats, integers)[1].grads

    def by_hand(*arguments):
        slopes = fad.jit(_gradient(loss), backend="numpy")(*arguments)
        return [x + slope for x, slope in zip(arguments, slopes, strict=False)]

    return in_buffer, by_hand


def _inner_product(xs, ys):
    terms = [np.asarray(x, float) * y for x, y in zip(xs, ys, strict=False)]
    return sum(term.sum() for term in terms), sum(abs(term).sum() for term in terms)


def _check_derivatives(case):
    """The two modes against each other and, in float64 and away from kinks, against differences."""
    (*floats, integers), results = case.arguments(), case.function(plain=True)(*case.arguments())
    tangents, cotangents = _directions(floats, 1), _directions(filter(_is_float, results), 2)
    slopes = fad.jit(_forward(case), backend="numpy")(*floats, integers)
    gradients = fad.jit(_gradient(_loss(case, results)), backend="numpy")(*floats, integers)
    (forward, size), (backward, other_size) = (
        _inner_product(slopes, cotangents),
        _inner_product(gradients, tangents),
    )
    size += other_size + 1
    is_moderate = all((abs(y) < 1e6).all() for y in results if _is_float(y))
    assert case.has_special_values or not (is_moderate and np.isnan(size)), "a derivative is NaN"
    if not size < 1e6 or not all(np.isfinite(y).all() for y in results):
        return
    is_narrow = "float32" in str(case)
    assert abs(forward - backward) <= size * (1e-3 if is_narrow else 1e-9), f"jvp {forward}, vjp {backward}"
    if is_narrow or case.has_special_values:
        return
    plain = _pure(case.function(plain=True), integers)

    def at(step):
        return _inner_product(
            plain(*(np.asarray(x + step * t) for x, t in zip(floats, tangents, strict=True))), cotangents
        )[0]

    centre = at(0)
    differences = [(at(step) - centre) / step for step in (1e-7, -1e-7, 1e-8)]
    if np.ptp(differences) < 1e-5 * size and abs(centre) < 1e4 * size:
        assert abs(forward - differences[0]) <= 1e-4 * size, f"jvp {forward}, differences {differences}"
        VERDICTS["slopes agreed with differences"] += 1


def _second_order(case, loss):
    """A Hessian's product with a vector by two reverse sweeps, and by a forward sweep over a reverse one."""
    vector = _directions(case.arguments()[:-1], 3)

    def along(floats, integers):
        return sum(np.sum(g * v) for g, v in zip(fad.grad(loss)(floats, integers), vector, strict=True))

    def forward_over_reverse(*arguments):
        *floats, integers = arguments
        return fad.jvp(lambda floats: fad.grad(loss)(floats, integers), (floats,), (vector,))[1]

    # Which of their elements an infinity spoils depends on the order of the products.
    is_comparable = not case.has_special_values
    return _gradient(along), fad.jit(forward_over_reverse, backend="numpy") if is_comparable else None


def _in_lanes(case, function, counterpart):
    lanes = 2 + case.seed % 4

    def arguments(draw=0):
        return [np.stack(xs) for xs in zip(*(case.arguments(draw + k) for k in range(lanes)), strict=True)]

    def each_lane(*stacks):
        rows = [[np.copy(y) for y in counterpart(*(x[k, ...] for x in stacks))] for k in range(lanes)]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    return fad.vmap(function), arguments, each_lane


def subject(case):
    """The function to compile, a maker of its arguments, and another way to its results if there is one."""
    plain = case.function(plain=True)
    if case.mode == "jit":
        return case.function(), case.arguments, plain
    if case.mode == "vmap":
        return _in_lanes(case, case.function(), plain)
    if case.mode == "jvp":
        return _forward(case), case.arguments, None
    loss = _loss(case, plain(*case.arguments()))
    if case.mode == "vjp":
        return _gradient(loss), case.arguments, None
    if case.mode == "vmap of vjp":
        return _in_lanes(case, _gradient(loss), fad.jit(_gradient(loss), backend="numpy"))
    function, counterpart = _accumulated(loss) if case.mode == "backward" else _second_order(case, loss)
    return function, case.arguments, counterpart


def check_one_thread(run, results):
    """This also shows a read of scratch memory that nothing has written, which the first run has changed."""
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        again = run()
    finally:
        numba.set_num_threads(threads)
    for k, (a, b) in enumerate(zip(again, results, strict=True)):
        np.testing.assert_array_equal(a, b, f"result {k} differs on one thread")


def check(case, backend="cpu"):
    try:
        _check(case, backend)
    except fad.UnsupportedError as error:
        if not any(words in error.what for words in _REFUSALS):
            raise
        VERDICTS["programs were refused as documented"] += 1


def _check(case, backend):
    with np.errstate(all="ignore"), guarded():
        if case.mode in ("jvp", "vjp"):
            _check_derivatives(case)
        function, arguments, counterpart = subject(case)
        interpreter = fad.jit(function, donate_argnums=case.donated, backend="numpy")
        compiled = fad.jit(function, donate_argnums=case.donated, backend=backend)
        for draw in (0, 1):  # the second meets a program that was traced for other values
            run = lambda f, draw=draw: _run(f, arguments(draw), case.donated)
            interpret = functools.partial(run, interpreter)
            expected = interpret()
            check_tape(interpreter._variants[0].job.tape)
            if counterpart is not None:
                assert_agree("the interpreter against the plain way", expected, run(counterpart), interpret)
            with low_thresholds(case.seed) if case.has_low_thresholds else contextlib.nullcontext():
                actual = run(compiled)
            assert_agree(f"{backend} against the interpreter", actual, expected, interpret)
            if backend == "cpu":
                check_one_thread(functools.partial(run, compiled), actual)
