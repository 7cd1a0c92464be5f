"""Rotations and k-d trees, against SciPy."""

import itertools
import warnings

import numpy as np
import pytest
from scipy.spatial import KDTree, cKDTree
from scipy.spatial.transform import Rotation

import fad
from tests.support.derivatives import agree, check_everywhere, check_first_order, mostly_exhaustive

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")

X = np.array([0.9, 1.7, 0.43, 1.21, 2.1, 0.62])
CLOUD = np.random.default_rng(0).uniform(0, 2, (9, 3))
TURN, TREE = Rotation.from_rotvec(CLOUD[:2]), cKDTree(CLOUD, boxsize=2.2)


def forms(r):
    parts = (
        r.as_quat(True, scalar_first=True),
        r.as_matrix(),
        r.as_rotvec(True) / 50,
        r.as_mrp(),
        r.as_euler("ZXY"),
        r.magnitude(),
    )
    return np.concatenate([np.ravel(x) for x in (*parts, r.as_quat())])


def aligned(a, b, weights):
    rotation, distance, sensitivity = Rotation.align_vectors(a, b, weights, True)
    return np.concatenate([rotation.as_quat(), [distance], sensitivity.ravel()])


def springs(x):
    points = CLOUD + np.outer(CLOUD[::-1, 0], x[:3])
    distances, index = KDTree(points).query(points, [2, 3], p=3)
    return distances + np.sum(points[index], -1)


CALLS = {
    "apply": lambda x: Rotation.from_rotvec(x[:3]).apply(CLOUD * x[3]),
    "near the identity": lambda x: (Rotation.from_rotvec(x[:3] - X[:3]) * TURN[0] * TURN[0].inv()).as_rotvec(),
    "from_quat": lambda x: forms(Rotation.from_quat(x[:4] - 1, scalar_first=True)),
    "euler": lambda x: forms(Rotation.from_euler("zyx", x.reshape(2, 3)) * Rotation.from_euler("XZ", 40 * x[:2], True)),
    "from_matrix": lambda x: forms(Rotation.from_matrix(Rotation.from_mrp(x.reshape(2, 3)).as_matrix() * x[:3])),
    "from a rotation matrix": lambda x: Rotation.from_matrix(TURN.as_matrix() + (x - X).reshape(2, 3, 1)).as_quat(),
    "powers and parts": lambda x: forms(Rotation.concatenate([TURN ** x[0], Rotation.from_rotvec(2 * x[:3]) ** -1])[1:]),
    "from outside": lambda x: TURN.apply(x.reshape(2, 3), inverse=True) * len(Rotation.from_rotvec(x.reshape(2, 3))),
    "align_vectors": lambda x: aligned(CLOUD * x[:3], CLOUD[::-1], np.resize(x, 9)),
    "align_vectors, mirrored": lambda x: aligned(CLOUD * x[:3], -CLOUD, None),
    "mean": lambda x: Rotation.from_rotvec(CLOUD * x[:3]).mean(np.resize(x, 9)).as_rotvec(),
    "approx_equal": lambda x: x[0] * TURN.approx_equal(TURN ** x[0], 0.2),
    "a tree from outside": lambda x: TREE.query(x.reshape(2, 3), 2)[0] * TREE.query(x[:3])[1],
    "a tree of traced points": springs,
}  # fmt: skip
IS_COMPILED = not hasattr(TURN, "__dict__")  # before SciPy 1.17
CALLS = {name: f for name, f in CALLS.items() if "tree" in name or not IS_COMPILED}
THOROUGH = ("near the identity", "a tree of traced points")


@pytest.mark.parametrize("name", CALLS)
def test_value_and_slope(name):
    check_first_order(CALLS[name], X)


@pytest.mark.parametrize("name", mostly_exhaustive(CALLS, THOROUGH))
def test_second_order_batches_and_loops(name):
    check_everywhere(CALLS[name], X)


@pytest.mark.skipif(not IS_COMPILED, reason="Rotation is written in Python")
def test_a_compiled_rotation_turns_traced_vectors_and_is_otherwise_refused():
    with pytest.warns(fad.PerformanceWarning):
        check_first_order(lambda x: TURN.apply(x.reshape(2, 3)), X)
    with pytest.raises(fad.UnsupportedError, match="from_rotvec"):
        fad.grad(lambda x: Rotation.from_rotvec(x[:3]).magnitude(), backend="numpy")(X)


@pytest.mark.skipif(IS_COMPILED, reason="Rotation is a compiled class")
def test_euler_angles_in_every_order_and_in_gimbal_lock():
    orders = [a + b + c for a, b, c in itertools.product("xyz", repeat=3) if a != b != c]
    angles = np.array(
        [[0.3, 0.5, -2.0], [0.3, 0.0, 0.4], [0.3, np.pi, 0.4], [0.3, np.pi / 2, 0.4], [0.3, -np.pi / 2, 0.4]]
    )
    f = lambda x: [
        Rotation.from_euler(seq, x).as_euler(seq) for seq in (*orders[::2], *map(str.upper, orders[1::2]))
    ]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        expected = f(angles)
    with pytest.warns(UserWarning, match="Gimbal lock"):
        gaps = np.array(fad.jit(f, backend="numpy")(angles)) - expected
    agree(np.sin(gaps / 2), 0 * gaps, 1e-9)


def test_missing_neighbours_are_as_in_scipy():
    f = lambda x: cKDTree(CLOUD * x[0]).query(x.reshape(2, 3), 4, distance_upper_bound=0.8)
    for found, expected in zip(fad.jit(f)(X), f(X), strict=True):
        np.testing.assert_allclose(found, expected, strict=True)


def test_any_other_method_gives_its_value_and_refuses_a_derivative():
    f = lambda x: (
        cKDTree(CLOUD * x[:3]).sparse_distance_matrix(cKDTree(CLOUD), 2.0, output_type="coo_matrix").sum()
    )
    with pytest.warns(fad.PerformanceWarning):
        agree(fad.jit(f, backend="numpy")(X), f(X), 1e-14)
    with pytest.raises(fad.UnsupportedError, match="sparse_distance_matrix"):
        fad.grad(f, backend="numpy")(X)


def test_lists_of_pairs_are_traced_on_every_call():
    def energy(x):
        points = CLOUD * x[:3]
        i, j = cKDTree(points).query_pairs(1.5, output_type="ndarray").T
        return np.sum((points[i] - points[j]) ** 2)

    with pytest.warns(fad.PerformanceWarning):
        check_first_order(energy, X)
