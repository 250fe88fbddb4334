"""Why a score is undefined for a batch, and what the reader of its scores should know."""

import numpy as np

from embedgauge.engine.order import SweepOrder
from embedgauge.engine.space import Space
from embedgauge.scores.table import Needs

# Collapsed means that this share of the batch lies within this much of its length of one point.
_COLLAPSED_SHARE = 0.9
_COLLAPSED_SPREAD = 5e-5


def unmet_need(needs: Needs, layout: SweepOrder, labelled: bool) -> str | None:
    largest_class = layout.class_sizes.max()
    checks = (
        (Needs.LABELS, labelled, "the batch has no labels"),
        (Needs.PARTITIONS, layout.partitions > 1, "needs features with two partitions or more"),
        (Needs.TWO_VECTORS, layout.size > 1, "the batch has only one vector"),
        (Needs.TWO_CLASSES, len(layout.class_sizes) > 1, "the batch has only one class"),
        (Needs.TWO_VECTORS_OF_A_CLASS, largest_class > 1, "no two vectors share a label"),
        (Needs.TWO_ROWS_OF_A_CLASS, largest_class > layout.partitions, "no two rows share a label"),
    )
    return next((reason for need, met, reason in checks if need in needs and not met), None)


def warnings(space: Space, ill_conditioned: list[str], labelled: bool) -> dict[str, str]:
    layout, found = space.layout, {}
    if _is_collapsed(space):
        found["collapsed"] = (
            "nearly all rows have the same vector, so the encoder tells nothing apart; "
            "a low triplet loss is no good sign here"
        )
    if zeros := np.count_nonzero(space.gallery.lengths == 0):
        first = layout.order[space.gallery.lengths == 0].min() // layout.partitions
        found["zero_vectors"] = (
            f"{zeros:,} of {layout.size:,} vectors are all zeros (the first in row {first}); "
            "they have no direction, and their cosine with any vector counts as 0"
        )
    if labelled and (alone := np.count_nonzero(layout.class_sizes == layout.partitions)):
        found["no_positive"] = (
            f"{alone:,} of {layout.size // layout.partitions:,} rows are alone in their class; "
            "scores that need a positive from another row skip them"
        )
    if ill_conditioned:
        found["ill_conditioned"] = (
            f"{', '.join(ill_conditioned)} may be inexact: the vectors are so long, for how little "
            "they differ, that even float64 cancels; centre or scale them"
        )
    return found


def _is_collapsed(space: Space) -> bool:
    rows = np.sort(space.layout.row_hashes)
    # Rows can be all alike although their partitions differ. A majority holds the median.
    alike = np.mean(rows == rows[len(rows) // 2])
    together = np.mean(space.spread <= _COLLAPSED_SPREAD * space.offset)
    return len(rows) > 1 and bool(max(alike, together) >= _COLLAPSED_SHARE)
