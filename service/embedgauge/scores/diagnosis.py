"""Why a score is undefined for a batch, and what the reader of its scores should know."""

import numpy as np

from embedgauge.engine.order import SweepOrder
from embedgauge.engine.space import Space
from embedgauge.scores.table import Needs

# Collapsed means that this share of the batch lies within this much of its length of one point.
COLLAPSED_SHARE = 0.9
COLLAPSED_SPREAD = 5e-5
# Fewer rows may be one input sent again. Rows under several labels hardly are.
_FEWEST_COLLAPSED_ROWS = 8
_FEWEST_COLLAPSED_ROWS_OF_TWO_CLASSES = 4


def unmet_need(needs: Needs, order: SweepOrder) -> str | None:
    largest_class = order.class_sizes.max()
    checks = (
        (Needs.QUERIES, False, "needs a search batch: queries and a corpus"),
        (Needs.LABELS, order.labelled, "the batch has no labels"),
        (Needs.PARTITIONS, order.partitions > 1, "needs features with two partitions or more"),
        (Needs.TWO_VECTORS, order.size > 1, "the batch has only one vector"),
        (Needs.TWO_CLASSES, len(order.class_sizes) > 1, "the batch has only one class"),
        (Needs.TWO_VECTORS_OF_A_CLASS, largest_class > 1, "no two vectors share a label"),
        (Needs.TWO_ROWS_OF_A_CLASS, largest_class > order.partitions, "no two rows share a label"),
    )
    return next((reason for need, met, reason in checks if need in needs and not met), None)


def no_anchor_counts(order: SweepOrder) -> str:
    """Why a score skipped every anchor, although the batch has what it needs."""
    if len(order.anchors) < order.size and order.positives_outside_group.any():
        return "the anchors that were drawn lack positives or negatives; ask for more anchors"
    return "no row has both a positive and a negative outside its own group"


def warnings(whole: Space, labelled: SweepOrder, ill_conditioned: list[str]) -> dict[str, str]:
    order, found = whole.order, {}
    rows = order.size // order.partitions
    if rows > 1 and _are_alike(whole):
        several = len(labelled.class_sizes) > 1
        if rows >= (_FEWEST_COLLAPSED_ROWS_OF_TWO_CLASSES if several else _FEWEST_COLLAPSED_ROWS):
            found["collapsed"] = (
                "nearly all rows have the same vector, so the encoder tells nothing apart; "
                "a low triplet loss is no good sign here"
            )
        else:
            found["identical_rows"] = (
                f"all {rows} rows have the same vector: too few to tell a repeated input from a "
                f"collapsed encoder, which takes {_FEWEST_COLLAPSED_ROWS}"
            )
    if zeros := np.count_nonzero(whole.candidates.lengths == 0):
        first = order.source[whole.candidates.lengths == 0].min() // order.partitions
        found["zero_vectors"] = (
            f"{zeros:,} of {order.size:,} vectors are all zeros (the first in row {first}); "
            "they have no direction, and their cosine with any vector counts as 0"
        )
    if labelled.labelled and (alone := np.count_nonzero(labelled.positives_outside_group == 0)):
        counted = f"{alone // order.partitions:,} of {labelled.size // order.partitions:,} rows"
        found["no_positive"] = (
            f"{counted} are alone in their class; scores that need a positive from another row "
            "skip them"
            if labelled.groups is None
            else f"{counted} have no positive outside their group; ranking scores skip them"
        )
    if ill_conditioned:
        found["ill_conditioned"] = (
            f"{', '.join(ill_conditioned)} may be inexact: the vectors are so long, for how little "
            "they differ, that even float64 cancels; centre or scale them"
        )
    return found


def _are_alike(space: Space) -> bool:
    rows = np.sort(space.order.row_hashes)
    # Rows can be all alike although their partitions differ. A majority holds the median.
    alike = np.mean(rows == rows[len(rows) // 2])
    together = np.mean(space.spread <= COLLAPSED_SPREAD * space.offset)
    return bool(max(alike, together) >= COLLAPSED_SHARE)
