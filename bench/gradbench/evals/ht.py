"""ht: how far measured points lie from a posed and skinned model of a hand, and the Jacobian of that."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import fad
from bench.gradbench.call import Call, floats


@dataclass(frozen=True)
class Hand:
    """A skeleton and its skin. A bone's parent comes before it, and the root's is -1."""

    parents: np.ndarray
    base_relatives: np.ndarray
    inverse_base_absolutes: np.ndarray
    base_positions: np.ndarray
    weights: np.ndarray
    triangles: np.ndarray
    is_mirrored: bool


def joint(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A turn by a about x and then by b about z, in homogeneous coordinates."""
    cos_a, sin_a, cos_b, sin_b = np.cos(a), np.sin(a), np.cos(b), np.sin(b)
    about_x = np.array([[1, 0, 0, 0], [0, cos_a, -sin_a, 0], [0, sin_a, cos_a, 0], [0, 0, 0, 1]])
    about_z = np.array([[cos_b, -sin_b, 0, 0], [sin_b, cos_b, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    return about_z @ about_x


def rotation(r: np.ndarray) -> np.ndarray:
    """The matrix that turns about the axis r, by the angle |r|."""
    angle = np.linalg.norm(r)
    if angle < 1e-4:
        return np.eye(3)
    x, y, z = r / angle
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


def bone_transforms(fingers: np.ndarray, hand: Hand) -> np.ndarray:
    """For each bone, the map from the resting hand to the posed one. `fingers` has four angles a row."""
    count = len(hand.parents)
    a, b = np.zeros(count), np.zeros(count)
    a[2::4], b[2::4], a[3::4], a[4::4] = fingers.T
    absolutes = np.zeros((count, 4, 4))
    for j, parent in enumerate(hand.parents):
        relative = hand.base_relatives[j] @ joint(a[j], b[j])
        absolutes[j] = relative if parent < 0 else absolutes[parent] @ relative
    return absolutes @ hand.inverse_base_absolutes


def skin(theta: np.ndarray, hand: Hand) -> np.ndarray:
    """Every vertex of the posed hand, whether or not a point corresponds to it."""
    transforms = bone_transforms(theta[6:].reshape(5, 4), hand)
    vertices = np.einsum("vj,jab,vb->va", hand.weights, transforms[:, :3], hand.base_positions, optimize=True)
    if hand.is_mirrored:
        vertices = vertices * [-1, 1, 1]
    return vertices @ rotation(theta[:3]).T + theta[3:6]


def errors(theta: Any, us: Any, hand: Hand, correspondences: Any, points: Any) -> np.ndarray:
    """A point corresponds to a place `us` in a triangle or, where there are no `us`, to a vertex."""
    vertices = skin(theta, hand)
    if us.size == 0:
        return (points - vertices[correspondences]).ravel()
    a, b, c = vertices[hand.triangles[correspondences].T]
    u0, u1 = us[:, :1], us[:, 1:]
    return (points - (u0 * a + u1 * b + (1 - u0 - u1) * c)).ravel()


def jacobian(theta: np.ndarray, us: np.ndarray, *data: Any) -> np.ndarray:
    if us.size == 0:
        return fad.jacobian(errors)(theta, us, *data)
    # A row depends on its own point's u alone, so moving all of them together gives those two columns.
    moved = lambda shift, theta: errors(theta, us + shift, *data)
    return np.hstack(fad.jacobian(moved, argnums=(0, 1))(np.zeros(2), theta))


def arguments(given: Any) -> tuple[Any, ...]:
    data, model = given["data"], given["data"]["model"]
    arrays = "base_relatives", "inverse_base_absolutes", "base_positions", "weights"
    hand = Hand(
        parents=np.array(model["parents"]),
        triangles=np.array(model["triangles"]),
        is_mirrored=model["is_mirrored"],
        **dict(zip(arrays, floats(model, *arrays), strict=True)),
    )
    return *floats(given, "theta", "us"), hand, np.array(data["correspondences"]), *floats(data, "points")


FUNCTIONS = {
    "objective": lambda given: Call(fad.jit(errors), arguments(given)),
    "jacobian": lambda given: Call(fad.jit(jacobian), arguments(given)),
}
