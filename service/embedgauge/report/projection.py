"""A small t-SNE. Two principal components would smear more than a few classes into one cloud."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_NEIGHBOURS = 12
_STEPS = 300
_EXAGGERATED_STEPS = 80

Points = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Graph:
    """All that a layout needs, so that the vectors themselves need not be kept."""

    neighbours: NDArray[np.int64]
    principal: Points
    # For each row the first with the same vector. Copies share a place, so a collapse shows.
    original: NDArray[np.int64]

    @classmethod
    def of(cls, vectors: NDArray[np.float64]) -> "Graph":
        place: dict[bytes, int] = {}
        original = np.array([place.setdefault(row.tobytes(), len(place)) for row in vectors])
        distinct = vectors[np.unique(original, return_index=True)[1]]
        distinct -= distinct.mean(axis=0)
        scaled = (distinct / (np.abs(distinct).max() or 1.0)).astype(np.float32)
        gram = scaled @ scaled.T
        farness = gram.diagonal() - 2 * gram
        np.fill_diagonal(farness, np.inf)
        count = min(_NEIGHBOURS, len(gram) - 1)
        neighbours = np.argpartition(farness, count, axis=1)[:, :count].copy()
        return cls(neighbours, _principal(gram), original)

    def layout(self, like: Points | None = None) -> Points:
        """A place for each row. Starting from another layout of them keeps the two comparable."""
        points = self.principal
        if len(points) > 2 * _NEIGHBOURS:
            if like is not None and like.std(axis=0).min() > 0:
                points = like[np.unique(self.original, return_index=True)[1]]
            points = _descend(points * np.float32(1e-2 / (points.std() or 1.0)), self.neighbours)
        return points[self.original]


def _principal(gram: Points) -> Points:
    """The rows along their two leading components, by subspace iteration."""
    basis = np.random.default_rng(0).normal(size=(len(gram), 2)).astype(np.float32)
    if len(gram) < 2:
        return np.zeros_like(basis)
    for _ in range(20):
        basis, stretch = np.linalg.qr(gram @ basis)
    return np.asarray(basis * np.sqrt(np.abs(stretch.diagonal())), np.float32)


def _descend(points: Points, neighbours: NDArray[np.int64]) -> Points:
    size = len(points)
    own, other = np.repeat(np.arange(size), neighbours.shape[1]), neighbours.ravel()
    tails, heads = np.concatenate([own, other]), np.concatenate([other, own])
    velocity, kernel = np.zeros_like(points), np.empty((size, size), np.float32)
    for step in range(_STEPS):
        exaggeration = 12.0 if step < _EXAGGERATED_STEPS else 1.5
        push = _repulsion(points, kernel)
        along = (points[heads] - points[tails]) * kernel[tails, heads, None] ** 0.5
        pull = np.column_stack([np.bincount(tails, axis, size) for axis in along.T]) / len(tails)
        velocity = 0.8 * velocity + (size * (pull + push / exaggeration)).astype(np.float32) / 2
        points = points + velocity
    return points


def _repulsion(points: Points, kernel: Points) -> Points:
    """Leaves in `kernel` the square of 1 / (1 + squared distance) for every pair."""
    squares, ones = (points**2).sum(axis=1), np.ones(len(points), np.float32)
    left = np.column_stack([-2 * points, squares + 1, ones])
    np.matmul(left, np.vstack([points.T, ones, squares]), out=kernel)
    np.reciprocal(kernel, out=kernel)
    total = (kernel @ ones).sum() - len(points)
    np.square(kernel, out=kernel)
    sums = kernel @ np.column_stack([points, ones])
    return np.asarray((points * sums[:, 2:] - sums[:, :2]) / total)
