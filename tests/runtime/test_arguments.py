"""Arguments of every layout and kind give NumPy's answer, or are refused."""

import dataclasses
import os
import types

import numpy as np
import pytest

import fad
from tests.support.cells import cell


def read_only(x, folder):
    x.flags.writeable = False
    return x


def unaligned(x, folder):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", "r+")


def field(x, folder):
    records = np.zeros(x.shape, [("flag", "u1"), ("x", x.dtype)])
    records["x"] = x
    return records["x"]


class Subclass(np.ndarray):
    pass


LAYOUTS = {
    "read-only": read_only,
    "strided": lambda x, _: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x, _: x[::-1, ::-1].copy()[::-1, ::-1],
    "Fortran": lambda x, _: np.asfortranarray(x),
    "byte-swapped": lambda x, _: x.astype(x.dtype.newbyteorder()),
    "broadcast": lambda x, _: np.broadcast_to(x[0], x.shape),
    "unaligned": unaligned,
    "mapped": mapped,
    "field": field,
    "subclass": lambda x, _: x.view(Subclass),
    "empty": lambda x, _: x[:0],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def numbers():
    return np.arange(35.0).reshape(5, 7)


def mixed(x):
    return x[::-1] * 2 + x.sum(0)


def shift(x):
    x[1:] += x[:-1]
    return x.sum()


@each_layout
@pytest.mark.parametrize("donated", [(), 0])
def test_layouts(layout, donated, backend, tmp_path):
    compiled = fad.jit(mixed, donate_argnums=donated, backend=backend)
    compiled(numbers())  # so that there is a fast path to be misled
    x = layout(numbers(), tmp_path)
    before = np.array(x)
    result = compiled(x)
    np.testing.assert_array_equal(result, mixed(before))
    assert type(result) is np.ndarray and result.dtype.isnative and result.flags.writeable
    if donated == () or not x.flags.writeable:
        np.testing.assert_array_equal(x, before)


@each_layout
def test_updates_reach_the_caller_in_any_layout(layout, backend, tmp_path):
    compiled = fad.jit(shift, backend=backend)
    compiled(numbers())
    x = layout(numbers(), tmp_path)
    expected = np.array(x)
    if x.flags.writeable:
        assert compiled(x) == shift(expected)
    else:
        with pytest.raises(ValueError, match="read-only"):
            compiled(x)
    np.testing.assert_array_equal(x, expected)


PAIRS = {
    "same": lambda x: (x[:20], x[:20]),
    "shifted": lambda x: (x[:20], x[3:23]),
    "reversed": lambda x: (x[:20], x[19::-1]),
    "interleaved": lambda x: (x[::2], x[1::2]),
}


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
@pytest.mark.parametrize("donated", [(), 0, (0, 1)])
def test_arguments_that_share_memory(pair, donated, backend):
    plain = lambda a, b: (a + b[::-1], b * 2 - a[::-1])
    compiled = fad.jit(plain, donate_argnums=donated, backend=backend)
    compiled(np.ones(20), np.ones(20))
    a, b = pair(np.arange(40.0))
    expected, before = plain(a, b), b.copy()
    np.testing.assert_array_equal(compiled(a, b), expected)
    if donated != (0, 1):
        np.testing.assert_array_equal(b, before)


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_updates_of_arguments_that_share_memory(pair, backend):
    def plain(a, b):
        a += 1
        b *= 2
        return a - b

    compiled = fad.jit(plain, backend=backend)
    for split in (lambda x: (x[:20], x[20:]), pair, lambda x: (x[:20], x[20:]), pair):
        actual, expected = np.arange(40.0), np.arange(40.0)
        np.testing.assert_array_equal(compiled(*split(actual)), plain(*split(expected)))
        np.testing.assert_array_equal(actual, expected)


def test_a_donated_array_whose_elements_overlap(backend):
    x = np.lib.stride_tricks.as_strided(np.arange(11.0), (5, 7), (8, 8))
    expected = mixed(x)
    np.testing.assert_array_equal(fad.jit(mixed, donate_argnums=0, backend=backend)(x), expected)


def test_a_donated_array_that_is_also_captured(backend):
    table = np.arange(20.0)
    compiled = fad.jit(lambda x: x + table[::-1], donate_argnums=0, backend=backend)
    compiled(np.ones(20))
    np.testing.assert_array_equal(compiled(table), np.full(20, 19.0))
    np.testing.assert_array_equal(table, np.arange(20.0))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [np.matrix, lambda x: np.ma.masked_greater(x, 3), np.ma.array])
def test_arrays_with_other_arithmetic_are_refused(kind, backend):
    square = fad.jit(lambda x: (x * x).sum(), backend=backend)
    square(np.ones((2, 2)))
    with pytest.raises(fad.DTypeError, match=r"argument 0 is a (matrix|MaskedArray)"):
        square(kind(np.arange(4.0).reshape(2, 2)))


def test_a_subclass_with_its_own_arithmetic_is_refused(backend):
    class Doubling(np.ndarray):
        def __add__(self, other):
            return 2 * np.add(self, other)

    with pytest.raises(fad.DTypeError, match="Doubling"):
        fad.jit(lambda x: x + 1, backend=backend)(np.ones(2).view(Doubling))


def test_kinds_of_number_do_not_share_a_trace(backend):
    plain = lambda x, c: x * c
    compiled, x = fad.jit(plain, backend=backend), np.ones(3, np.float32)
    for c in [
        2.0,
        2,
        True,
        np.float64(2),
        np.float32(2),
        np.int8(2),
        np.array(2.0),
        np.longlong(2),
        np.True_,
    ] * 2:
        assert compiled(x, c).dtype == plain(x, c).dtype
        np.testing.assert_array_equal(compiled(x, c), plain(x, c))
    with pytest.raises(OverflowError):
        compiled(x, 2**63)


def test_bools_whose_bytes_are_not_one(backend):
    flags = np.array([0, 1, 2, 255] * 5, np.uint8).view(bool)
    assert fad.jit(lambda x: (x & ~x[::-1]).sum(), backend=backend)(flags) == 5


def test_keys_never_become_code(backend):
    keys = ["it's", 'a "b"', "line\nbreak", "'); raise SystemExit #", "{0}", "\\", "\0", "é"]
    compiled = fad.grad(lambda p, **named: sum(p[key] * named[key] for key in p), backend=backend)
    named = {key: float(k) for k, key in enumerate(keys)}
    for _ in range(2):
        assert compiled(dict.fromkeys(keys, 1.0), **named) == named


def test_names_and_paths_never_become_code(backend, tmp_path, monkeypatch):
    text = "it's \"odd\"\n'); raise SystemExit #"
    monkeypatch.setenv("FAD_CACHE_DIR", str(tmp_path / text))
    namespace = {}
    exec(compile("def f(p, i): return p.w[i] * vars(p)[TEXT]", text, "exec"), {"TEXT": text}, namespace)
    f = namespace["f"]
    f.__name__ = f.__qualname__ = text
    kind = dataclasses.make_dataclass("Params", ["w"])
    kind.__name__, params = text, kind(np.arange(3.0))
    setattr(params, text, 5.0)
    backward = fad.backward(f, donate=True, backend=backend)
    for _ in range(2):
        assert vars(backward(fad.GradBuffer.like(params), params, 2)[1].grads)[text] == 2
    with pytest.raises(IndexError, match="raise SystemExit"):
        backward(fad.GradBuffer.like(params), params, 3)


def test_keys_and_static_values_that_are_equal_but_differ(backend):
    first_key = fad.jit(lambda d: np.arange(3) * next(iter(d)), backend=backend)
    assert [first_key({key: 0.0}).dtype.kind for key in (1, 1.0, 1)] == ["i", "f", "i"]
    inverse = fad.jit(lambda x, c: np.copysign(x, c), static_argnums=1, backend=backend)
    assert [inverse(1.0, c) for c in (0.0, -0.0, 0)] == [1, -1, 1]


def test_many_leaves_and_deep_trees(backend):
    @dataclasses.dataclass
    class Link:
        value: float
        rest: object

    chain = None
    for k in range(40):
        chain = Link(float(k), [chain])
    assert fad.jit(lambda tree: tree, backend=backend)(chain) == chain
    assert fad.jit(lambda xs: xs[::-1], backend=backend)(list(range(300))) == list(range(300))[::-1]


def test_indices_beyond_an_int32(tmp_path):
    """The file is one large hole, of which only a few pages are touched."""
    n = 2**31 + 1000
    x = np.asarray(np.memmap(tmp_path / "sparse", np.int8, "w+", shape=n))
    x[[5, n - 7]] = 1, 3

    @fad.jit
    def survey(x, at, i):
        x[i - 1] = 2
        return x[at], x[-20:].sum(), x.reshape(2, -1)[1, -7], x[993 :: 2**21].sum()

    picked, tail, corner, strided = survey(x, np.array([5, n - 7, -7]), n - 7)
    assert (picked.tolist(), tail, corner, strided, x[n - 8]) == ([1, 3, 3], 5, 3, 3, 2)


@pytest.mark.skipif(not os.environ.get("FAD_TEST_HUGE"), reason="needs 5 GB; set FAD_TEST_HUGE=1")
def test_more_elements_than_an_int32_counts():
    n = 2**31 + 1000
    x = np.zeros(n, np.int8)
    x[[5, n - 7]] = 1, 3

    @fad.jit
    def survey(x, at):
        return x.sum(), x.argmax(), x[at], x.reshape(2, -1)[1, -7], x.reshape(-1, 8).max(0), x[::-1] + 1

    total, place, picked, corner, columns, flipped = survey(x, np.array([5, n - 7, -7]))
    assert (total, place, picked.tolist(), corner) == (4, n - 7, [1, 3, 3], 3)
    assert columns.tolist() == [0, 3, 0, 0, 0, 1, 0, 0]
    assert flipped[[0, 6, n - 6, n - 1]].tolist() == [1, 4, 2, 1]


def _cycles():
    items, entries, node = [np.ones(2)], {"x": np.ones(2)}, dataclasses.make_dataclass("Node", ["link"])(None)
    items.append((items,))
    entries["self"] = entries
    node.link = node
    return [(items, r"\[1\]\[0\]"), (entries, r"\['self'\]"), (node, r"\['link'\]")]


@pytest.mark.parametrize("transform", [fad.jit, fad.grad, fad.vmap])
def test_an_argument_that_contains_itself_is_refused(transform):
    for cycle, path in _cycles():
        with pytest.raises(fad.TreeError, match=f"argument 0 contains itself, at {path}") as caught:
            transform(lambda tree: 1.0)(cycle)
        assert caught.value.source[0] == __file__


def test_a_container_may_be_in_an_argument_twice():
    shared = [2.0]
    assert fad.jit(lambda tree: tree[0][0] * tree[1][0])([shared, shared]) == 4


def test_a_result_that_contains_itself_is_refused():
    def knot(x):
        items = [x]
        items.append(items)
        return items

    with pytest.raises(fad.TreeError, match="contains itself"):
        fad.jit(knot)(1.0)


@pytest.mark.parametrize("transform", [fad.jit, fad.grad])
def test_an_argument_may_be_another(transform):
    compiled, a = transform(lambda x, y: x[0] * (2 if x is y else 1), backend="numpy"), np.ones(1)
    with pytest.warns(fad.PerformanceWarning, match="`is`"):
        assert [compiled(a, y).item() for y in (a.copy(), a, a[:])] == [1, 2, 1]


@pytest.mark.filterwarnings("error::fad.PerformanceWarning")
@pytest.mark.parametrize("transform", [fad.jit, fad.grad, fad.hessian])
def test_a_stored_argument_is_the_callers_array(transform, backend):
    seen = types.SimpleNamespace()

    def function(x):
        seen.whole, seen.tail, seen.copy, seen.first = np.asarray(x), x[1:], x.copy(), x[0]
        return x @ x

    compiled = transform(function, backend=backend)
    for x in (np.array([1.0, 2]), np.array([1.0, 2])):
        compiled(x)
        x += 10
        assert seen.whole is x
        assert (seen.tail.tolist(), seen.copy.tolist(), seen.first) == ([12], [1, 2], 1)


@dataclasses.dataclass
class Box:
    k: float


@pytest.mark.filterwarnings("error::fad.PerformanceWarning")
@pytest.mark.parametrize(
    ("make", "body"),
    [
        ("[1.0]", "p[0] = 5.0; return P[0]"),
        ("[1.0]", "P.append(5.0); return p[-1]"),
        ("{'k': 1.0}", "P['k'] = 5.0; return p['k']"),
        ("Box(1.0)", "p.k = 5.0; return P.k"),
    ],
)
def test_changing_a_container_that_has_two_names_is_refused(make, body):
    world = cell(f"P = {make}\ndef f(p): {body}", {"__name__": "notebook", "Box": Box})
    compiled = fad.jit(world["f"], backend="numpy")
    assert compiled(eval(make)) == 1
    world["P"] = eval(make)
    with pytest.raises(fad.UnsupportedError, match="another name"):
        compiled(world["P"])
    assert world["P"] == eval(make)


@pytest.mark.filterwarnings("error::fad.PerformanceWarning")
def test_one_list_may_be_passed_twice_only_to_be_read():
    def function(a, b):
        a[0] = 5.0
        return b[0]

    shared = [1.0]
    assert fad.jit(lambda a, b: a[0] + b[0] + shared[0], backend="numpy")(shared, shared) == 3
    with pytest.raises(fad.UnsupportedError, match="another name"):
        fad.jit(function, backend="numpy")(shared, shared)
