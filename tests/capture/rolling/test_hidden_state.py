"""State that a step changes out of plain sight: through a copy, in a subclass's attributes, or inside an iterator."""

import collections
import itertools
import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import fad
from tests.support.loops import Cases, N, P, Y

cases = Cases()


@dataclass
class Box:
    size: float


class Node:
    def __init__(self):
        self.visits = 0


class Ledger(list):
    def __init__(self):
        self.count = 0


@cases.right
def lists_in_a_defaultdict(p):
    history = collections.defaultdict(list)
    for y in Y:
        for name in "ABCD":
            history[name].append(p[0] * y)
    return sum(history["C"])


@cases.right
def object_chosen_by_nested_branches(p):
    boxes = Box(0.0), Box(0.0), Box(0.0), Box(0.0)
    for y in Y:
        box = (boxes[0] if y > 1 else boxes[1]) if y > 0 else (boxes[2] if y > -1 else boxes[3])
        box.size += p[0] * y
    return boxes[1].size


@cases.right
def best_of_a_list_is_changed_afterwards(p):
    boxes, best = [Box(p[0] * y) for y in Y], Box(-9.0)
    for box in boxes:
        if box.size > best.size:
            best = box
    best.size = p[1]
    return sum(box.size for box in boxes)


@cases.right
def first_object_outlasts_all_steps(p):
    best = first = Box(9.0)
    for y in Y:
        if p[0] * y > best.size:
            best = Box(p[0] * y)
    best.size = p[1]
    return first.size * p[0]


@cases.right
def original_changes_in_a_later_step(p):
    counter, chosen, s = Box(0.0), Box(1.0), 0.0
    for y in Y:
        counter.size += p[0]
        s += chosen.size
        if y > 1:
            chosen = counter
    return s


@cases.rolled
def attribute_of_a_list_subclass(p):
    ledger, s = Ledger(), 0
    for y in Y:
        ledger.count += 1
        s += ledger.count * y * p[0]
    return s


def _cycle():
    signs = itertools.cycle([1.0, 2.0, 3.0])
    return signs, list(itertools.islice(signs, 4))


def _tee():
    ahead, behind = itertools.tee(range(3 * N))
    return behind, list(ahead)


def _counter():
    state = {"n": 0}
    while True:
        state["n"] += 1
        yield state["n"]


def _begun():
    return (counter := _counter()), next(counter)


def _polled():
    counter = _counter()
    return iter(lambda: counter.send(None), -1), None


@pytest.mark.parametrize("make", [_cycle, _tee, _begun, _polled])
def test_an_iterator_that_hides_its_position_is_advanced_by_every_step(make):
    def f(p):
        items, s = make()[0], 0
        for y in Y:
            for _, item in zip(range(2), items, strict=False):
                s += p[0] * y * item
        return s

    np.testing.assert_allclose(fad.jit(f, backend="numpy")(P), f(P))


@cases.right
def counter_behind_its_method(p):
    number = itertools.count().__next__
    return sum(p[0] * y * number() for y in Y)


@cases.right
def objects_as_keys(p):
    weights, s = {Node(): 1.0, Node(): 2.0}, 0.0
    for y in Y:
        for node, weight in weights.items():
            node.visits += 1
            s += p[0] * y * weight * node.visits
    return s


@cases.right
def record_of_a_structured_array(p):
    record, s = np.zeros(1, [("count", int)])[0], 0.0
    for y in Y:
        record["count"] += 1
        s += p[0] * y * record["count"]
    return s


@cases.right
def attribute_of_a_new_class(p):
    kind, s = type("Kind", (), {"count": 0}), 0.0
    for y in Y:
        kind.count += 1
        s += p[0] * y * kind.count
    return s


@cases.rolled
def zipped_with_a_cycle(p):
    s = 0
    for y, weight in zip(Y, itertools.cycle((1.0, 4.0, 2.0))):
        s = p[0] * s + y * weight
    return s


@cases.rolled
def range_without_an_end(p):
    x = 1.0
    for k in range(sys.maxsize):
        x += p[0] / (1 + x)
        if x > 5 and k > 2:
            break
    return x


@pytest.mark.parametrize("name", cases.names)
def test_it_agrees_with_python(name, capsys):
    cases.check(name, capsys)


def test_a_refusal_has_a_public_name():
    with pytest.raises(fad.UnsupportedError) as caught:
        fad.grad(lambda x: np.sum(x.astype(np.longdouble)), backend="numpy")(P)
    assert getattr(fad, caught.type.__qualname__) is fad.UnsupportedError
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("make", [_cycle, _tee, _begun, _polled, lambda: (iter(Y), None)])
def test_fad_s_own_loops_refuse_to_advance_an_iterator(make):
    def f(x):
        items = make()[0]
        return fad.fori_loop(0, 9, lambda _, s: s + next(items), x)

    with pytest.raises(fad.UnsupportedError, match="runs only once"):
        fad.jit(f, backend="numpy")(1.0)
