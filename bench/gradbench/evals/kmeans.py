"""kmeans: the cost of a clustering, and the Newton step for its centroids."""

from typing import Any

import numpy as np

import fad
from bench.gradbench.call import Call, floats


def cost(centroids: np.ndarray, points: np.ndarray) -> np.ndarray:
    total = 0.0
    for point in points:
        least, nearest = np.inf, 0
        for j, centroid in enumerate(centroids):
            distance = np.sum((point - centroid) ** 2)
            if distance < least:
                least, nearest = distance, j
        total += np.sum((point - centroids[nearest]) ** 2)
    return total


def direction(centroids: np.ndarray, points: np.ndarray) -> np.ndarray:
    # The Hessian is diagonal, so its product with ones is that diagonal.
    gradient = lambda centroids: fad.grad(cost)(centroids, points)
    slope, curvature = fad.jvp(gradient, (centroids,), (np.ones_like(centroids),))
    return slope / curvature


def arguments(given: Any) -> tuple[Any, ...]:
    return floats(given, "centroids", "points")


FUNCTIONS = {
    "cost": lambda given: Call(fad.jit(cost), arguments(given)),
    "dir": lambda given: Call(fad.jit(direction), arguments(given)),
}
