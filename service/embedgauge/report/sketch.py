"""What the charts need of a batch: a seeded sample, whose size does not grow with the batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.labels import Label, Labels
from embedgauge.report.projection import Graph

MAP_ROWS = 1_200
MAP_CLASSES = 100
_PAIRS = 20_000
_VALUES_AT_ONCE = 1 << 20

Rows = NDArray[np.int64]
Distances = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Sketch:
    rows: int
    # Euclidean, between random rows of one class and of two. Without labels all are negative.
    positive: Distances
    negative: Distances
    # Of the rows on the map.
    labels: Labels | None
    graph: Graph


def sketch(batch: Batch, notable: Sequence[Label], *, normalize: bool) -> Sketch:
    """Batches with the same labels give the same sample, in which `notable` classes appear."""
    random = np.random.default_rng(0)
    codes = batch.labels.codes if batch.labels else np.arange(batch.rows)
    positive, negative = _draw_pairs(codes, random)
    mapped = _map_rows(batch, notable, random)

    def vectors(rows: Rows) -> NDArray[np.float64]:
        chosen = batch.vectors[rows, rows % batch.partitions].astype(np.float64)
        if normalize:
            lengths = np.linalg.norm(chosen, axis=1, keepdims=True)
            chosen /= np.where(lengths > 0, lengths, 1)
        return chosen

    def distances(pairs: Rows) -> Distances:
        blocks = np.array_split(pairs, len(pairs) * batch.dimensions // _VALUES_AT_ONCE + 1)
        gaps = (vectors(block[:, 0]) - vectors(block[:, 1]) for block in blocks)
        return np.concatenate([np.linalg.norm(gap, axis=1) for gap in gaps])

    return Sketch(
        batch.rows,
        distances(positive),
        distances(negative),
        batch.labels and batch.labels.take(mapped),
        Graph.of(vectors(mapped)),
    )


def _draw_pairs(codes: Rows, random: np.random.Generator) -> tuple[Rows, Rows]:
    """For random anchors, a random other row of their class, and one outside it."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    size, start = sizes[codes[order]], (np.cumsum(sizes) - sizes)[codes[order]]

    def anchors(eligible: NDArray[np.bool_]) -> Rows:
        return random.choice(np.flatnonzero(eligible), _PAIRS if eligible.any() else 0)

    a = anchors(size > 1)
    inside = start[a] + (a - start[a] + random.integers(1, size[a])) % size[a]
    b = anchors(size < len(codes))
    outside = (start[b] + random.integers(size[b], len(codes))) % len(codes)
    return order[np.column_stack([a, inside])], order[np.column_stack([b, outside])]


def _map_rows(batch: Batch, notable: Sequence[Label], random: np.random.Generator) -> Rows:
    """Equally many rows, as far as they go, of the notable classes and then the largest."""
    rows = random.permutation(batch.rows)
    if not batch.labels:
        return rows[:MAP_ROWS]
    wanted = set(notable)
    priority = np.bincount(batch.labels.codes) + batch.rows * np.array(
        [label in wanted for label in batch.labels.classes]
    )
    chosen = np.argsort(-priority, kind="stable")[:MAP_CLASSES]
    rows = rows[np.isin(batch.labels.codes[rows], chosen)]
    rows = rows[np.argsort(batch.labels.codes[rows], kind="stable")]
    codes = batch.labels.codes[rows]
    place_in_class = np.arange(len(rows)) - np.searchsorted(codes, codes)
    return rows[np.argsort(place_in_class, kind="stable")[:MAP_ROWS]]
