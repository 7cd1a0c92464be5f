"""Queries of k-d trees. SciPy finds the neighbours while the program runs, and their distances are differentiated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import spatial

from fad.errors import ShapeError, UnsupportedAttributeError
from fad.numpy.protocol.core import as_array
from fad.numpy.protocol.operators import StandIn
from fad.numpy.scipy.objects import doubles, fixed, form, methods, refuse
from fad.numpy.scipy.systems import LastFactor
from fad.ops.movement import StopGradient
from fad.tape import FLOAT, INDEX, Type, emit
from fad.trace.lifting import atom, wrap
from fad.trace.trace import this_trace
from fad.trace.tracer import Kind, Tracer
from fad.transforms.control.callback import Callback
from fad.transforms.control.linear_solve import NO_RULE

# These give indices or counts, in numbers that depend on the points.
_LISTS = ("count_neighbors", "query_ball_point", "query_ball_tree", "query_pairs")


def _stopped(x: Any) -> Any:
    return wrap(StopGradient()(x.atom), Kind.ARRAY)


def _query(
    tree_of: Callable[..., Any], data: Sequence[Any], size: tuple[int, int], box: Any, x: Any, k: Any = 1,
    eps: Any = 0.0, p: Any = 2.0, distance_upper_bound: Any = np.inf, workers: Any = 1,
) -> Any:  # fmt: skip
    """`tree_of` takes the values of `data`, which has the tree's points if they are traced."""
    points, (k, p, workers) = doubles(x), fixed((k, p, workers), "an option of a query")
    if points.shape[-1:] != size[1:]:
        raise ShapeError(f"x must consist of vectors of length {size[1]} but has shape {points.shape}")
    ranks = list(k) if np.ndim(k) else list(range(1, k + 1))
    shape = (*points.shape[:-1], len(ranks))

    def find(at: np.ndarray, slack: np.ndarray, bound: np.ndarray, *own: np.ndarray) -> list[np.ndarray]:
        tree = tree_of(*own)
        index = tree.query(at, ranks, slack.item(), p, bound.item(), workers)[1]
        return [index, tree.data[np.minimum(index, size[0] - 1)]]

    inputs = [_stopped(y).atom for y in (points, doubles(eps), doubles(distance_upper_bound), *data)]
    types = Type(shape, INDEX), Type((*shape, size[1]), FLOAT)
    index, nearest = (
        as_array(wrap(y)) for y in emit(Callback("cKDTree.query", find, types, NO_RULE), *inputs)
    )
    gaps = points[..., None, :] - (data[0][np.minimum(index, size[0] - 1)] if data else nearest)
    if box is not None:
        gaps = gaps - box * np.rint(gaps / np.where(box > 0, box, 1.0))
    distances = np.where(index < size[0], np.linalg.norm(gaps, p, -1), np.inf)
    if np.ndim(k) or k > 1:
        return distances, index
    kind = Kind.ARRAY if points.ndim > 1 else Kind.NUMBER
    return tuple(wrap(atom(y[..., 0]), kind) for y in (distances, index))


def query(tree: Any, *args: Any, **options: Any) -> Any:
    return _query(lambda: tree, [], (tree.n, tree.m), tree.boxsize, *args, **options)


methods(spatial.cKDTree, "query")(query)


class Tree(StandIn):
    def __init__(self, kind: type, data: Any, *args: Any, **options: Any) -> None:
        self.plain_type, self.data = kind, doubles(data).copy()
        args, options = (
            fixed(args, "an option of a tree"),
            {key: fixed(x, "an option of a tree") for key, x in options.items()},
        )
        self._build = lambda points: kind(points, *args, **options)
        self.boxsize, (self.n, self.m) = (
            self._build(np.zeros((1, *self.data.shape[1:]))).boxsize,
            self.data.shape,
        )
        self._built = LastFactor(self._build)

    def query(self, *args: Any, **options: Any) -> Any:
        return _query(self._built, [self.data], (self.n, self.m), self.boxsize, *args, **options)

    def _plain(self) -> Any:
        return self._build(np.array(np.asarray(_stopped(self.data))))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.plain_type, name):
            raise AttributeError(f"{self.plain_type.__name__!r} object has no attribute {name!r}")
        if name not in _LISTS and this_trace().carries_derivative(self.data.atom):
            raise UnsupportedAttributeError(f"fad cannot differentiate {name} of a tree.", "It has .query.")
        if callable(getattr(self.plain_type, name)):
            return functools.partial(self._listed, name)
        return getattr(self._plain(), name)

    def _listed(self, name: str, *args: Any, **options: Any) -> Any:
        """This needs the points while the function is traced, so it is traced again on every call."""
        others = [x.data.atom for x in (*args, *options.values()) if type(x) is Tree]
        if name not in _LISTS and any(map(this_trace().carries_derivative, others)):
            refuse(f"{name} of a tree whose points are differentiated", "It has .query.")
        plain = lambda x: (
            x._plain() if type(x) is Tree else np.asarray(_stopped(x)) if type(x) is Tracer else x
        )
        return getattr(self._plain(), name)(
            *map(plain, args), **{key: plain(x) for key, x in options.items()}
        )


for _kind in (spatial.cKDTree, spatial.KDTree):
    form(_kind)(functools.partial(Tree, _kind))
