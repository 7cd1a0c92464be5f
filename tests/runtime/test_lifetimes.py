"""A compiled function does not keep the user's objects alive, and is right after they have gone."""

import functools
import gc
import tracemalloc
import types
import weakref

import numpy as np
import pytest

import fad


class Batch:
    def __init__(self, x):
        self.x = x

    def data(self):
        return self.x


class Slotted:
    __slots__ = ("x",)
    __init__ = Batch.__init__


def most_held(call, calls):
    """The peak in MB over calls that each get a fresh array of 8 MB, and give its first element."""
    assert call(np.zeros(1_000_000)) == 0
    tracemalloc.start()
    try:
        for n in range(calls):
            assert call(np.full(1_000_000, float(n))) == n
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_two_hundred_fresh_objects():
    slope = fad.grad(lambda w, batch: w * batch.x[0])
    with fad.options(disk_cache=False):
        assert most_held(lambda x: slope(1.0, Batch(x)), 200) < 50
    assert slope.cache_info().compiles == 1


HOLDERS = {
    "slots": (Slotted, lambda held: held.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda held: held.x),
    "nested": (lambda x: Batch(Slotted([x])), lambda held: held.x.x[0]),
    "in a tree": (lambda x: {"batch": [Batch(x)]}, lambda held: held["batch"][0].x),
    "closure": (lambda x: lambda: x, lambda held: held()),
    "method": (lambda x: Batch(x).data, lambda held: held()),
    "partial": (lambda x: functools.partial(np.abs, x), lambda held: held()),
    "unwatchable": (lambda x: Batch(x), lambda held: eval("held").x),
}


@pytest.mark.filterwarnings("ignore:.*traced again on every call")
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("name", HOLDERS)
def test_whatever_holds_the_data(name, is_captured):
    (make, read), state = HOLDERS[name], {}
    slope = fad.grad(lambda w, held: w * read(state["held"] if is_captured else held)[0])

    def call(x):
        state["held"] = make(x)
        return slope(1.0, None if is_captured else state["held"])

    assert most_held(call, 8) < 30


class Model:
    def __init__(self, is_cyclic=False):
        self.w, self.calls = np.full(3, 2.0), 0
        if is_cyclic:
            self.child, self.bound, self.closure = Batch(self), self.scaled, lambda x: self.w * x
            self.compiled = fad.jit(self.scaled)

    def scaled(self, x):
        return self.w * x

    @fad.grad
    def slope(self, x):
        self.calls += 1
        self.last = self.scaled(x)
        return np.sum(self.last)

    @fad.jit
    def around(self, x):
        return self.child.x.scaled(x) + self.bound(x) + self.closure(x) + self.compiled(x), self


def test_self_goes_with_its_last_reference():
    model = Model()
    assert [model.slope(1.0), model.slope(2.0), model.calls] == [6, 6, 2]
    references = weakref.ref(model), weakref.ref(model.w)
    del model
    assert [reference() for reference in references] == [None, None]


def test_self_goes_though_what_it_holds_refers_back_to_it():
    model = Model(is_cyclic=True)
    for x in (1.0, 2.0):
        gc.collect()
        total, same = model.around(x)
        assert same is model and list(total) == [8 * x] * 3
    assert Model.around.cache_info().traces == 1
    reference = weakref.ref(model)
    del model, same
    gc.collect()
    assert reference() is None


def test_an_object_that_is_gone_is_not_taken_for_none_or_for_its_successor():
    state = Batch(Batch(2))
    scaled = fad.jit(lambda x, other: x * (state.x.x if state.x else -1) * (other.x if other else -1))
    for n in range(1, 4):
        assert scaled(1.0, Batch(n)) == 2 * n
    assert scaled(1.0, None) == -2
    state.x = None
    assert scaled(1.0, None) == 1


def test_a_function_may_drop_the_last_reference_to_what_it_reads():
    state = Batch(None)

    @fad.jit
    def take(x):
        taken, state.x = state.x, None
        taken.x += 1
        return x * taken.x, taken

    for n in range(3):
        state.x = Batch(n)
        product, taken = take(2.0)
        assert (product, taken.x, state.x) == (2 * n + 2, n + 1, None)


def test_an_object_for_each_call_gets_a_warning():
    scaled = fad.jit(lambda x, batch: x * batch.x, backend="numpy")
    with pytest.warns(fad.PerformanceWarning, match="new function or object for each call"):
        for n in range(270):
            assert scaled(2.0, Batch(float(n))) == 2 * n
