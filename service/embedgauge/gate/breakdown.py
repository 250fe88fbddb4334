"""The classes and rows on which the candidate does worse."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.labels import Labels
from embedgauge.scores.table import SCORES
from embedgauge.wire.comparison import WorseClass, WorseRow

MOST_CLASSES = 20
MOST_ROWS = 50
# The losses' promised accuracy: a smaller fall may be rounding.
_ROUNDING = 1e-5

Terms = NDArray[np.float64]


@dataclass(frozen=True)
class Breakdown:
    score: str | None = None
    classes: list[WorseClass] = field(default_factory=list)
    classes_omitted: int = 0
    rows: list[WorseRow] = field(default_factory=list)
    rows_omitted: int = 0


def break_down(name: str, batch: Batch, current: Terms, candidate: Terms) -> Breakdown:
    """`current` and `candidate` hold each row's term of the score, NaN where it has none."""
    labels = batch.labels
    falls = _falls(name, current, candidate)
    worse = _largest_first(falls)
    rows = [
        WorseRow(
            id=batch.id_of(row),
            label=labels.classes[labels.codes[row]] if labels else None,
            current=current[row],
            candidate=candidate[row],
        )
        for row in worse[:MOST_ROWS]
    ]
    classes, omitted = _worse_classes(name, labels, current, candidate) if labels else ([], 0)
    return Breakdown(name, classes, omitted, rows, len(worse) - len(rows))


def _worse_classes(
    name: str, labels: Labels, current: Terms, candidate: Terms
) -> tuple[list[WorseClass], int]:
    scored = ~np.isnan(current + candidate)
    codes, size = labels.codes[scored], len(labels.classes)
    counts = np.bincount(codes, minlength=size)
    before, after = (
        np.bincount(codes, terms[scored], size) / np.maximum(counts, 1)
        for terms in (current, candidate)
    )
    falls = _falls(name, before, after)
    # Chosen by what they cost the score, or noisy classes of two rows would crowd out a large one.
    worse = _largest_first(falls * counts)
    shown = sorted(worse[:MOST_CLASSES], key=lambda code: -falls[code])
    return [
        WorseClass(
            label=labels.classes[code],
            rows=counts[code],
            current=before[code],
            candidate=after[code],
        )
        for code in shown
    ], len(worse) - len(shown)


def _falls(name: str, current: Terms, candidate: Terms) -> Terms:
    """How much worse each got, or else 0."""
    rise = candidate - current
    falls = {"higher": -rise, "lower": rise, "neither": np.abs(rise)}[SCORES[name].better]
    return np.where(falls > _ROUNDING * (1 + np.abs(current)), falls, 0.0)


def _largest_first(falls: Terms) -> list[int]:
    order: list[int] = np.argsort(-falls, kind="stable")[: np.count_nonzero(falls)].tolist()
    return order
