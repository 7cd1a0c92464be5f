"""GradBuffer under any sequence of operations, against a model that only lists each leaf's gradients."""

import functools
import os
import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import fad
from fad import GradBuffer, Mode

PARAMS = {"a": np.ones(6), "b": np.ones(6)}


class Model:
    """For each leaf, the (weight, gradient) pairs that count."""

    def __init__(self, modes, reduction):
        self.modes, self.reduction = modes, reduction
        self.terms, self.absent, self.offered = {key: [] for key in PARAMS}, set(), set()
        self.count = self.skipped = self.weight = 0

    def offer(self, grads, weight, is_skipped=False):
        thawed = [key for key in PARAMS if self.modes[key] is not Mode.FROZEN]
        self.offered.update(thawed)
        if is_skipped and thawed:
            self.skipped += 1
            return
        self.count, self.weight = self.count + 1, self.weight + weight
        for key in thawed:
            kept = [] if self.modes[key] is Mode.OVERWRITE else self.terms[key]
            self.terms[key] = [*kept, (weight, grads.get(key, 0.0))]
        self.absent -= set(thawed) & set(grads)

    def zero(self, keys, set_to_none):
        self.terms.update({key: [] for key in keys})
        self.offered -= set(keys)
        self.absent = self.absent | set(keys) if set_to_none else self.absent - set(keys)
        if len(keys) == len(PARAMS):
            self.count = self.skipped = self.weight = 0

    def read(self, key):
        if key in self.absent or self.modes[key] is Mode.FROZEN:
            return None
        weight = sum(w for w, _ in self.terms[key]) if self.reduction == "mean" else 1
        return sum((w * g for w, g in self.terms[key] if w), np.zeros(6)) / (weight or 1)


def loss(params, x, uses_b):
    return np.sum(params["a"] * x) + (np.sum(params["b"] * x**2) if uses_b else 0.0)


def gradient(x, uses_b):
    return {"a": x, "b": x**2} if uses_b else {"a": x}


BACKWARD, SGD = fad.backward(loss, backend="numpy"), fad.optim.sgd(1.0)
OPERATIONS = {
    "backward": lambda buf, x, uses_b, w, skip: BACKWARD(
        buf, PARAMS, x, uses_b, weight=w, skip_nonfinite=skip
    )[1],
    "accumulate": lambda buf, x, uses_b, w, skip: buf.accumulate(
        {"b": None, **gradient(x, uses_b)}, w, skip_nonfinite=skip
    ),
    "zero": lambda buf, set_to_none, only: buf.zero(set_to_none, only),
    "scale": lambda buf, c: buf.scale(c),
    "add": lambda buf, later: buf + later,
    "take": lambda buf: buf.take(),
    "step": lambda buf, set_to_none: SGD.step(PARAMS, SGD.init(PARAMS), buf, set_to_none=set_to_none),
}


@functools.cache
def operation(name, way):
    function = OPERATIONS[name]
    if way == "plain":
        return function
    return fad.jit(function, backend="numpy") if way == "traced" else fad.jit(function, donate_argnums=0)


ways = st.sampled_from(["plain", "traced", "donated"])
vectors = st.integers(-3, 3).map(lambda n: n + np.arange(6) / 4)
weights = st.sampled_from([0.0, 0.5, 1.0, 3.0])
modes = st.sampled_from(
    [{"a": Mode.ACCUMULATE, "b": b} for b in Mode] + [{"a": Mode.OVERWRITE, "b": Mode.ACCUMULATE}]
)


class Machine(RuleBasedStateMachine):
    @initialize(modes=modes, reduction=st.sampled_from(["sum", "mean"]))
    def start(self, modes, reduction):
        self.buf, self.model = (
            GradBuffer.like(PARAMS, mode=modes, reduction=reduction),
            Model(modes, reduction),
        )

    def run(self, name, way, *args):
        """The old buffer is left as it was or, if it was donated, refuses to be read."""
        before = self.buf.grads
        result = operation(name, way)(self.buf, *args)
        if way == "donated":
            with pytest.raises(fad.StaleGradientError):
                self.buf.norm()
        else:
            np.testing.assert_equal(self.buf.grads, before)
        return result

    @rule(
        name=st.sampled_from(["backward", "accumulate"]), way=ways, x=vectors, uses_b=st.booleans(), w=weights
    )
    def offer(self, name, way, x, uses_b, w):
        self.buf = self.run(name, way, x if w else x * np.nan, uses_b, w, False)
        self.model.offer(gradient(x, uses_b), w)

    @rule(name=st.sampled_from(["backward", "accumulate"]), way=ways, x=vectors, is_bad=st.booleans())
    def offer_unless_nonfinite(self, name, way, x, is_bad):
        self.buf = self.run(name, way, x + np.inf if is_bad else x, True, 2.0, True)
        self.model.offer(gradient(x, True), 2.0, is_bad)

    @rule(way=ways, set_to_none=st.booleans(), keys=st.sampled_from(["ab", "b"]))
    def zero(self, way, set_to_none, keys):
        self.buf = self.run("zero", way, set_to_none, {key: key in keys for key in PARAMS})
        self.model.zero(keys, set_to_none)

    @rule(way=ways, c=st.sampled_from([0.5, -2.0]))
    def scale(self, way, c):
        self.buf = self.run("scale", way, c)
        for key, terms in self.model.terms.items():
            if self.model.modes[key] is not Mode.FROZEN:
                terms[:] = [(w, c * g) for w, g in terms]

    @rule(way=ways, x=vectors, uses_b=st.booleans(), w=weights)
    def add(self, way, x, uses_b, w):
        later = GradBuffer.like(PARAMS, mode=self.model.modes, reduction=self.model.reduction)
        later = OPERATIONS["accumulate"](later.zero(set_to_none=True), x, uses_b, w, False)
        self.buf = self.run("add", way, later)
        self.model.offer(gradient(x, uses_b), w)

    @rule(modes=modes)
    def change_modes(self, modes):
        self.buf, self.model.modes = self.buf.with_mode(modes), modes

    @rule(name=st.sampled_from(["take", "step"]), way=ways, set_to_none=st.booleans())
    def spend(self, name, way, set_to_none):
        args = (set_to_none,) if name == "step" else ()
        if not self.model.offered:
            with pytest.raises(fad.EmptyGradientError):
                operation(name, way)(self.buf.copy(), *args)
            return
        spent, (first, *_, self.buf) = self.buf, self.run(name, way, *args)
        with pytest.raises(fad.StaleGradientError):
            spent.copy()
        for key in PARAMS:
            read = self.model.read(key)
            if name == "step":
                np.testing.assert_allclose(first[key], 1.0 if read is None else 1 - read, atol=1e-12)
            elif read is not None:
                np.testing.assert_allclose(first[key], read, atol=1e-12)
        self.model.zero("ab", set_to_none and name == "step")

    @rule(with_like=st.booleans())
    def save_and_load(self, with_like):
        like = GradBuffer.like(PARAMS, reduction=self.model.reduction) if with_like else None
        with tempfile.TemporaryDirectory() as folder:
            fad.save(path := os.path.join(folder, "buffer"), self.buf)
            self.buf = fad.load(path, like)

    @rule()
    def pickle(self):
        self.buf = pickle.loads(pickle.dumps(self.buf))

    @invariant()
    def agrees(self):
        buf, model = self.buf, self.model
        assert (buf.count, buf.skipped, buf.weight) == (model.count, model.skipped, model.weight)
        for key, found in buf.grads.items():
            if (expected := model.read(key)) is None:
                assert found is None
            else:
                np.testing.assert_allclose(found, expected, atol=1e-12)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=25, stateful_step_count=20)
