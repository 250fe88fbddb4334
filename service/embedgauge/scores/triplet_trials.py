"""A sample of the baseline's triplets, weighted so that they stand for a batch's class mix.

Every row meets the positives of one small group and the negatives of one block, both drawn at
random, so the cost grows with the rows and not with their square.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.scores.devices import upload
from embedgauge.scores.layout import Floats, Integers
from embedgauge.scores.strata import Strata, places, shuffled

_GROUP_ROWS = 12
_BLOCK_ROWS = 128
_MOST_PASSES = 4
_VALUES_AT_ONCE = 1 << 18
# Distances that differ by less than this share of the squared lengths are a tie.
_FLOAT64_NOISE = 2.0**-46


@dataclass(frozen=True, eq=False)
class Trials:
    """Arrays are (groups, slots), or (groups, slots, slots) for an anchor and its positive."""

    classes: Integers
    filled: NDArray[np.bool_]
    # The share of a batch's negatives that are no farther from the anchor than the positive.
    pair_errors: Floats
    # What one batch row like this one adds to the batch's error rate by being a negative.
    negative_errors: Floats


def anchor_shares(mix: Integers) -> Floats:
    """Each class's share of the anchors in a batch with these class counts."""
    anchors = np.where(mix > 1, mix, 0)
    shares: Floats = anchors / anchors.sum()
    return shares


def run_trials(baseline: Strata, mix: Integers, device: torch.device) -> Trials:
    """`mix` counts the batch's rows in each of the baseline's classes, which have two or more."""
    groups = _Groups(baseline)
    partitions = baseline.vectors.shape[1]
    passes = min(partitions, _MOST_PASSES)
    first_partition = np.random.default_rng(1).integers(partitions, size=baseline.rows)
    pairs, negatives = np.zeros(groups.members[groups.of_row].shape), np.zeros(baseline.rows)
    # A row's partitions take turns to stand for it, so that it never meets itself.
    for turn in range(passes):
        chosen = (first_partition + turn) % partitions
        points = (
            baseline.points if partitions == 1 else baseline.vectors[range(len(chosen)), chosen]
        )
        errors = _count_errors(upload(points, device), baseline, groups, mix)
        pairs += errors[0] / passes
        negatives += errors[1] / passes
    members = groups.members
    return Trials(
        baseline.classes[members[:, 0]], groups.filled, pairs[members], negatives[members]
    )


class _Groups:
    """Each class dealt evenly into groups. Empty slots repeat the group's first row."""

    def __init__(self, baseline: Strata) -> None:
        per_class = -(-baseline.counts // _GROUP_ROWS)
        self.slot, group = np.divmod(places(baseline.counts), per_class[baseline.classes])
        self.of_row = group + (np.cumsum(per_class) - per_class)[baseline.classes]
        members = np.full((per_class.sum(), self.slot.max() + 1), -1)
        members[self.of_row, self.slot] = np.arange(baseline.rows)
        self.filled = members >= 0
        self.members = np.where(self.filled, members, members[:, :1])


def _count_errors(
    points: torch.Tensor, baseline: Strata, groups: _Groups, mix: Integers
) -> tuple[Floats, Floats]:
    rows, device = baseline.rows, points.device
    blocks = np.array_split(shuffled(rows), -(-rows // _BLOCK_ROWS))
    chance_to_meet = sum(len(block) * (len(block) - 1) for block in blocks) / (rows * (rows - 1))

    def by_row(by_class: Floats) -> torch.Tensor:
        return upload(by_class[baseline.classes].astype(np.float32), device)

    per_negative = by_row(1 / (mix.sum() - mix) / chance_to_meet)
    as_negative = by_row(mix / baseline.counts)
    as_anchor = by_row(anchor_shares(mix) / baseline.counts)
    per_positive = upload(1 / (groups.filled.sum(1, dtype=np.float32) - 1)[groups.of_row], device)
    classes = upload(baseline.classes, device)
    to_positives = _positive_distances(points, groups)
    pairs, negatives = per_negative.new_empty(to_positives.shape), torch.empty_like(per_negative)
    for block in (upload(block, device) for block in blocks):
        to_others = _distances(points[block][None], -_FLOAT64_NOISE)[0]
        to_others.masked_fill_(classes[block, None] == classes[block], torch.inf)
        # Anchor by positive by negative.
        wrong = per_negative.new_empty(len(block), to_positives.shape[1], len(block))
        torch.le(to_others[:, None], to_positives[block, :, None], out=wrong)
        pairs[block] = (wrong @ as_negative[block]) * per_negative[block, None]
        negatives[block] = (as_anchor * per_positive * per_negative)[block] @ wrong.sum(dim=1)
    return pairs.double().numpy(force=True), negatives.double().numpy(force=True)


def _positive_distances(points: torch.Tensor, groups: _Groups) -> torch.Tensor:
    """From each row to each slot of its group; minus infinity, never wrong, where no positive."""
    device, slots = points.device, groups.members.shape[1]
    step = max(1, _VALUES_AT_ONCE // (slots * points.shape[1]))
    chunks = upload(groups.members, device).split(step)
    within = torch.cat([_distances(points[chunk], _FLOAT64_NOISE) for chunk in chunks])
    positives = groups.filled[:, None, :] & ~np.eye(slots, dtype=bool)
    within.masked_fill_(upload(~positives, device), -torch.inf)
    return within[upload(groups.of_row, device), upload(groups.slot, device)]


def _distances(sets: torch.Tensor, slack: float) -> torch.Tensor:
    """Squared, within each set. The slack leans a tie towards the negative, as the score does."""
    exact = sets.double()
    products = exact @ exact.mT
    squares = products.diagonal(dim1=1, dim2=2) * (1 + slack)
    return products.mul_(-2).add_(squares[:, :, None]).add_(squares[:, None, :])
