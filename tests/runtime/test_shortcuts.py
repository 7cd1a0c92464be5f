"""From its second call on, a function is served by native code that follows a translation of its fast path."""

import dataclasses
import gc
import sys
import sysconfig
from collections import OrderedDict, namedtuple
from unittest import mock

import numpy as np
import pytest

import fad
from fad.runtime import compiled

pytestmark = pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it needs the GIL")

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    name: str


def frames_of(call):
    """The result of `call()`, and the names of the Python functions that it has entered."""
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code) if event == "call" else None)
    try:
        result = call()
    finally:
        sys.setprofile(None)
    return result, [code.co_name for code in entered if code.co_filename != __file__]


def test_trees_keywords_and_captured_state_need_no_python_frame():
    settings = {"gain": 2.0, "offsets": [np.ones(2)]}

    @fad.jit
    def f(layer, pair, *, items):
        total = settings["gain"] * layer.w + settings["offsets"][0]
        return Layer(total, layer.name), Pair({"a": pair.first + items[0]}, [pair.second])

    given, items = (Layer(np.arange(2.0), "top"), Pair(np.ones(2), 3.0)), [np.ones(2)]
    call = lambda: f(*given, items=items)
    call(), call()
    settings["gain"] = 3.0
    (layer, pair), frames = frames_of(call)
    assert frames == []
    assert (type(layer), layer.w.tolist(), layer.name) == (Layer, [1, 4], "top")
    assert (type(pair), pair.first["a"].tolist(), pair.second) == (Pair, [2, 2], [3])


def test_a_call_of_very_many_arrays_stays_with_python():
    f, arrays = fad.jit(lambda arrays: arrays[-1]["a"] + 1), [{"a": np.full(1, k)} for k in range(400)]
    f(arrays)
    result, frames = frames_of(lambda: f(arrays))
    assert result == 400 and frames[0] == "__call__"


def training_step():
    opt, params = fad.optim.sgd(0.25), {"w": np.ones(2)}
    backward = fad.backward(lambda params: np.sum(params["w"] ** 2))

    @fad.jit(donate_argnums=(0, 1, 2))
    def step(params, state, buf):
        return opt.step(params, state, backward(buf, params)[1])

    return step, [params, opt.init(params), fad.GradBuffer.like(params)]


def test_a_donating_step_needs_no_python_frame_and_names_each_line():
    step, carried = training_step()
    call = lambda: step(*carried)
    for _ in range(4):
        given = carried[2]
        carried[:], frames = frames_of(call)
    assert frames == []
    assert carried[0]["w"].tolist() == [1 / 16, 1 / 16]
    with pytest.raises(fad.StaleGradientError, match=r"call = lambda: step\(\*carried\)"):
        step(*carried[:2], given)
    elsewhere = lambda: step(*carried)  # at the same offset of other code
    elsewhere()
    with pytest.raises(fad.StaleGradientError, match="elsewhere = lambda"):
        carried[2].grads  # noqa: B018


def test_calls_keep_no_memory_and_no_reference():
    step, carried = training_step()
    x, key = np.ones(2), "".join(["k", "ey"])
    pick = fad.jit(lambda tree, i: tree[key][i])

    def work():
        carried[:] = step(*carried)
        pick({key: x}, np.int64(1))
        pick({key: x[::-1]}, np.int64(1))  # a miss

    for _ in range(20):
        work()
    gc.collect()
    counts = [sys.getrefcount(value) for value in (x, key, carried[0]["w"])]
    before = sys.getallocatedblocks()
    for _ in range(1000):
        work()
    gc.collect()
    assert sys.getallocatedblocks() - before < 500
    assert [sys.getrefcount(value) for value in (x, key, carried[0]["w"])] == counts


@pytest.mark.parametrize(
    "other",
    [{"b": 1.0, "a": 2.0}, {"a": 1.0}, {"a": 1.0, "c": 2.0}, OrderedDict(a=1.0, b=2.0), {1: 1.0, 2: 2.0}],
)
def test_another_dict_is_a_miss(other):
    f = fad.jit(lambda tree: (type(tree).__name__, [*tree], [2 * x for x in tree.values()]), backend="cpu")
    for tree in (*[{"a": 1.0, "b": 2.0}] * 3, other, other, other):
        assert f(tree) == (type(tree).__name__, [*tree], [2 * x for x in tree.values()])


def test_a_guard_that_raises_is_a_miss():
    settings = {"gain": 2.0}
    f = fad.jit(lambda x: settings["gain"] * x)
    assert [f(1.0) for _ in range(3)] == [2] * 3
    del settings["gain"]
    with pytest.raises(KeyError):
        f(1.0)


def test_a_run_that_fails_inside_a_try_is_traced_again():
    @fad.jit
    def f(x, places):
        total = 0.0
        try:
            for i in range(len(places)):
                total += x[places[i]]
        except IndexError:
            return -1.0
        return total

    x, places = np.ones(3), np.zeros(200, int)
    assert (f(x, places), f(x, places), f(x, places + 3), f(x, places)) == (200, 200, -1, 200)


def test_an_exception_from_the_program_uses_up_a_donated_buffer():
    def checked(x):
        if x[0] > 1:
            raise KeyboardInterrupt
        return x

    add = fad.jit(lambda buf, x: buf.accumulate(fad.opaque(checked)(x)), donate_argnums=0)
    buf = add(add(fad.GradBuffer.like(np.ones(2)), np.ones(2)), np.ones(2))
    with pytest.raises(KeyboardInterrupt):
        add(buf, np.full(2, 2.0))
    with pytest.raises(fad.StaleGradientError, match="donated"):
        buf.norm()


def test_a_function_with_a_shortcut_is_still_inlined_in_a_trace():
    data = np.ones(2)
    inner = fad.jit(lambda: data.sum())
    inner(), inner(), inner()
    outer = fad.jit(lambda x: x * inner() + x * inner.__call__())
    assert outer(1.0) == 4
    data[0] = 2
    assert outer(1.0) == 6


def test_forgetting_the_traces_forgets_the_shortcuts():
    f = fad.jit(lambda x: x + 1)
    f(1.0), f(1.0), f(1.0)
    f.cache_clear()
    assert (f(1.0), f.cache_info().traces) == (2, 1)
    assert compiled.Compiled.__call__(f, 2.0) == 3


@pytest.mark.parametrize("count", [2, 8, 9, 19])
def test_an_overlap_is_found_among_any_number_of_inputs(count):
    def f(arrays):
        arrays[-1] += 1
        return sum(arrays)

    g = fad.jit(f)
    for twin in (None, None, 0, count - 2):
        arrays = [np.zeros(2) for _ in range(count)]
        if twin is not None:
            arrays[twin] = arrays[-1]
        assert g(arrays).tolist() == [1 + (twin is not None)] * 2


@pytest.mark.parametrize("base", [dict, OrderedDict, list])
def test_a_dataclass_with_a_native_base_is_refused_on_every_call(base):
    """Made by `object`'s slot alone, it would crash whatever then used it as its base."""
    kind = dataclasses.make_dataclass("Output", ["loss"], bases=(base,))
    f = fad.jit(lambda x: kind(2 * x))
    for call in (lambda: f(1.0), lambda: f(1.0), lambda: fad.tree.map(abs, kind(1.0))):
        with pytest.raises(fad.TreeError, match="the dataclass Output is also a"):
            call()


def test_a_patch_of_call_sees_every_call():
    f, own = fad.jit(lambda x: x + 1), compiled.Compiled.__call__
    with mock.patch.object(type(f), "__call__", autospec=True, side_effect=own) as patched:
        assert [f(1.0) for _ in range(3)] == [2] * 3
    assert (patched.call_count, f(2.0)) == (3, 3)


def test_a_function_may_be_cleared_and_dropped_during_its_own_call():
    def drop(x):
        if x[0]:
            functions.pop().cache_clear()
            gc.collect()
        return x

    functions = [fad.jit(lambda x: {"twice": 2 * fad.opaque(drop)(x)})]
    assert [functions[0](np.full(1, k))["twice"][0] for k in (0.0, 0.0, 1.0)] == [0, 0, 2]
