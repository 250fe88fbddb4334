"""What the engine is asked, and what it answers. Arrays are (rows, partitions), in input order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from embedgauge.scores.table import DEFAULT_PARAMS, Params

if TYPE_CHECKING:
    from embedgauge.engine.copies import Draws


@dataclass(frozen=True)
class Request:
    names: tuple[str, ...]
    params: Params = DEFAULT_PARAMS
    neighbours: bool = False
    # Only this many rows, drawn by a fixed seed, are anchors. Every row is still a neighbour.
    anchors: int | None = None


@dataclass(frozen=True, eq=False)
class Estimate:
    """One score. Where it is a mean over anchors, `terms` holds each one's, NaN if skipped."""

    value: float | None
    anchors: int = 0
    standard_error: float | None = None
    sum: float | None = None
    reason: str | None = None
    terms: NDArray[np.float64] | None = None


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Squared distances to each vector's nearest positive (in another row) and negative."""

    positive_distance: NDArray[np.float64]
    negative_distance: NDArray[np.float64]
    negative_row: NDArray[np.int64]
    # Equal vectors, and only they, share a number.
    duplicate_group: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Measurement:
    scores: dict[str, Estimate]
    # From a warning's code to its message.
    warnings: dict[str, str]
    # Where they were asked for and the batch has two classes.
    neighbours: Neighbours | None = None
    # Which rows are not independent of each other. None for a search batch without such rows.
    draws: "Draws | None" = None
