"""ba: the errors of a bundle adjustment, and their sparse Jacobian."""

from typing import Any

import numpy as np

import fad
from bench.gradbench.call import Call, floats


def rotate(r: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Turns z about the axis r, by the angle |r|."""
    if r @ r > 0:
        angle = np.sqrt(r @ r)
        axis, cos = r / angle, np.cos(angle)
        return z * cos + np.cross(axis, z) * np.sin(angle) + axis * (axis @ z) * (1 - cos)
    return z + np.cross(r, z)


def reprojection_error(camera: np.ndarray, point: np.ndarray, w: np.ndarray, feature: np.ndarray) -> Any:
    focal, principal, (kappa1, kappa2) = camera[6], camera[7:9], camera[9:]
    y = rotate(camera[:3], point - camera[3:6])
    u = y[:2] / y[2]
    rho = u @ u
    return w * (focal * (1 + kappa1 * rho + kappa2 * rho**2) * u + principal - feature)


def weight_error(w: np.ndarray) -> np.ndarray:
    return 1 - w**2


def errors(cameras: Any, points: Any, weights: Any, features: Any, seen: Any) -> tuple[Any, Any]:
    """Row i of `seen` has the camera and the point of observation i."""
    reprojection = np.empty((len(seen), 2))
    for i, (camera, point) in enumerate(seen):
        reprojection[i] = reprojection_error(cameras[camera], points[point], weights[i], features[i])
    return reprojection, weight_error(weights)


def jacobian(cameras: Any, points: Any, weights: Any, features: Any, seen: Any) -> dict[str, np.ndarray]:
    """The whole matrix in CSR form: two rows of 15 entries for each observation, then one entry for each weight."""
    n, m, p = len(cameras), len(points), len(weights)
    block_of = fad.jacobian(reprojection_error, argnums=(0, 1, 2))
    vals, cols = np.empty(31 * p), np.empty(31 * p, np.int64)
    for i, (camera, point) in enumerate(seen):
        block = block_of(cameras[camera], points[point], weights[i], features[i])
        columns = np.hstack(
            [11 * camera + np.arange(11), 11 * n + 3 * point + np.arange(3), 11 * n + 3 * m + i]
        )
        vals[30 * i : 30 * i + 30] = np.column_stack(block).ravel()
        cols[30 * i : 30 * i + 30] = np.tile(columns, 2)
        vals[30 * p + i], cols[30 * p + i] = fad.grad(weight_error)(weights[i]), columns[-1]
    return {
        "rows": np.concatenate([15 * np.arange(2 * p), 30 * p + np.arange(p + 1)]),
        "cols": cols,
        "vals": vals,
    }


def arguments(given: Any) -> tuple[Any, ...]:
    """Real copies, so that the compiled function cannot know that they repeat."""
    n, m, p = given["n"], given["m"], given["p"]
    camera, point, w, feature = floats(given, "cam", "x", "w", "feat")
    seen = np.arange(p)[:, None] % [n, m]
    return np.tile(camera, (n, 1)), np.tile(point, (m, 1)), np.full(p, w), np.tile(feature, (p, 1)), seen


def _first_errors(result: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
    reprojection, weight = result
    return {
        "reproj_error": {"elements": reprojection[0].tolist(), "repeated": len(reprojection)},
        "w_err": {"element": float(weight[0]), "repeated": len(weight)},
    }


def _abridged(matrix: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: entries[:30].tolist() + entries[-1:].tolist() for name, entries in matrix.items()}


FUNCTIONS = {
    "objective": lambda given: Call(fad.jit(errors), arguments(given), _first_errors),
    "jacobian": lambda given: Call(fad.jit(jacobian), arguments(given), _abridged),
}
