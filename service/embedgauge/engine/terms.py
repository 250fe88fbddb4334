"""A score as a weighted mean of one term for each anchor, with a bound on each term's error."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.order import Floats, Integers, SweepOrder
from embedgauge.engine.reductions import Fold
from embedgauge.engine.space import Space, product_error
from embedgauge.engine.sweep import Readings
from embedgauge.scores.measurement import Estimate

TOLERANCE = 1e-5

# Each row is also in the others' neighbourhoods, so a score varies more than a mean of independent
# terms: up to twice for a mean over all pairs, and up to √2 times for mutual nearest neighbours.
# These lie in the middle of what benchmarks/standard_errors.py finds.
MANY_NEIGHBOURS = 1.6
ONE_NEIGHBOUR = 1.2
WEIGHTED_BY_CLASS_SIZE = 2.5


@dataclass(frozen=True, eq=False)
class Facts:
    """What a sweep found. `error` is the `product_error` under which each anchor was read."""

    space: Space
    readings: Readings
    error: Floats

    @classmethod
    def of(cls, space: Space, readings: Readings, dtype: torch.dtype) -> "Facts":
        error = np.full(space.layout.size, product_error(dtype, space.dimensions))
        return cls(space, readings, error)

    def redone(self, anchors: Integers, in_float64: Readings) -> "Facts":
        """Keeps only the folds that were read again, as `error` would not hold for the others."""
        readings = {fold: self.readings[fold].astype(np.float64) for fold in in_float64}
        for fold, values in in_float64.items():
            readings[fold][anchors] = values
        error = self.error.copy()
        error[anchors] = product_error(torch.float64, self.space.dimensions)
        return Facts(self.space, readings, error)

    def distance_error(self, squared: Floats) -> Floats:
        """Of each anchor's squared distances, (anchors, any), to vectors that far away."""
        own = self.space.anchors.radii[:, None]
        other = np.minimum(own + np.sqrt(squared), self.space.gallery.radii.max())
        error: Floats = self.error[:, None] * (own**2 + other**2)
        return error


@dataclass(frozen=True, eq=False)
class Terms:
    """Finite for every anchor; one that the score skips has no weight."""

    values: Floats
    doubts: Floats
    weights: NDArray[np.int64] | NDArray[np.bool_]

    @cached_property
    def shares(self) -> Floats:
        shares: Floats = self.weights / self.weights.sum()
        return shares

    @cached_property
    def mean(self) -> float:
        # A fixed order of summation, so that the machine's threads cannot change the last bit.
        return float((self.values * self.weights).sum() / self.weights.sum())

    @cached_property
    def doubt(self) -> float:
        return float((self.doubts * self.shares).sum())

    @property
    def tolerance(self) -> float:
        return TOLERANCE * (1 + max(0, abs(self.mean) - self.doubt))

    def estimate(self, layout: SweepOrder, dependence: float = 1) -> Estimate:
        counted = self.weights > 0
        # The partitions of a row are one draw, not several.
        by_row = (
            (self.shares * (self.values - self.mean)).reshape(-1, layout.partitions).sum(axis=1)
        )
        rows = np.count_nonzero(counted) // layout.partitions
        error = dependence * math.sqrt((by_row**2).sum() * rows / (rows - 1)) if rows > 1 else None
        terms = layout.in_input_order(np.where(counted, self.values, np.nan))
        return Estimate(self.mean, int(counted.sum()), error, terms=terms)


@dataclass(frozen=True)
class Definition:
    """How a score follows from the sweep."""

    folds: tuple[Fold, ...]
    terms: Callable[[Facts], Terms]
    # From the mean of the terms to the score, where the two differ.
    finish: Callable[[Estimate], Estimate] = lambda estimate: estimate
    # Whether a small error in the products means a small error in each term.
    smooth: bool = True
    dependence: float = MANY_NEIGHBOURS
