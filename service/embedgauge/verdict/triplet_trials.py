"""A sample of the baseline's triplets, weighted so that they stand for a batch's class mix.

Every row meets the positives of one small group and the negatives of one panel, both drawn at
random, so the cost grows with the rows and not with their square.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.devices import upload
from embedgauge.engine.order import Floats, Integers
from embedgauge.verdict.points import Points
from embedgauge.verdict.strata import Strata, places, shuffled
from embedgauge.verdict.triplet_ranks import SHORTLIST

_GROUP_ROWS = 12
_PANEL_ROWS = 96
_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class Trials:
    """Arrays are (groups, slots), or (groups, slots, slots) for an anchor and its positive."""

    classes: Integers
    filled: NDArray[np.bool_]
    pair_errors: Floats
    # What one batch row like this one adds to the batch's error rate by being a negative.
    negative_errors: Floats


def anchor_shares(mix: Integers) -> Floats:
    """Each class's share of the anchors in a batch with these class counts."""
    anchors = np.where(mix > 1, mix, 0)
    shares: Floats = anchors / anchors.sum()
    return shares


def most_of_others(values: Floats) -> Floats:
    """For each class, the largest value that another class has."""
    second, most = np.sort(values)[-2:]
    largest: Floats = np.where(values == most, second, most)
    return largest


def run_trials(baseline: Strata, mix: Integers, device: torch.device) -> list[Trials]:
    """For the triplet error, then the shortlist error. Each class has two rows or more."""
    groups = _Groups(baseline)
    # A row's partitions take turns to stand for it, so that it never meets itself.
    turns = upload(baseline.dealt().vectors, device).unbind(dim=1)
    passes = [_meet_negatives(Points(turn), groups, baseline, mix) for turn in turns]
    pairs, negatives = (np.mean(arrays, axis=0) for arrays in zip(*passes, strict=True))
    members, filled = groups.members, groups.filled
    return [
        Trials(
            classes=baseline.classes[members[:, 0]],
            filled=filled,
            pair_errors=pairs[members, kind] * filled[:, :, None],
            negative_errors=negatives[kind, members] * filled,
        )
        for kind in range(2)
    ]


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
        self.positives = self.filled.sum(axis=1)[self.of_row] - 1

    def distances(self, points: Points) -> torch.Tensor:
        """From each row to each slot of its group; minus infinity where that is no positive."""
        device, slots = points.values.device, self.members.shape[1]
        step = max(1, _VALUES_AT_ONCE // (slots * points.values.shape[1]))
        chunks = torch.split(upload(self.members, device), step)
        within = torch.cat([points.distances(chunk, chunk, positive=True) for chunk in chunks])
        positive = self.filled[:, None, :] & ~np.eye(slots, dtype=bool)
        within.masked_fill_(upload(~positive, device), -torch.inf)
        return within[upload(self.of_row, device), upload(self.slot, device)]


def _meetings(baseline: Strata, mix: Integers) -> tuple[list[tuple[Integers, Integers]], Floats]:
    """Blocks of anchors, each with its panel of negatives; and each row's chance of a seat."""
    blocks = np.array_split(shuffled(baseline.rows), -(-baseline.rows // _PANEL_ROWS))
    # A row sits on panels in proportion to its weight, so that no single meeting counts for much.
    weights = mix / baseline.counts * most_of_others(1 / (mix.sum() - mix))
    seats = np.rint(_PANEL_ROWS * len(blocks) * weights).clip(1, len(blocks))[baseline.classes]
    first_seat = np.random.default_rng(2).integers(len(blocks), size=baseline.rows)
    panels = [
        np.flatnonzero((turn - first_seat) % len(blocks) < seats) for turn in range(len(blocks))
    ]
    return list(zip(blocks, panels, strict=True)), seats / len(blocks)


def _meet_negatives(
    points: Points, groups: _Groups, baseline: Strata, mix: Integers
) -> tuple[Floats, Floats]:
    """Errors of anchors with their positives, (rows, 2, slots), and of negatives, (2, rows)."""
    rows, classes, device = baseline.rows, baseline.classes, points.values.device
    meetings, chances = _meetings(baseline, mix)
    # A negative's weight for an anchor is the batch rows that it stands for, over all negatives.
    stands_for, per_negative = (mix / baseline.counts)[classes], 1 / (mix.sum() - mix)[classes]
    pair_shares = (anchor_shares(mix) / baseline.counts)[classes] / groups.positives
    by_row = np.array([stands_for, per_negative, pair_shares * per_negative, 1 / chances])
    weight, per_anchor, per_pair, boost = upload(by_row.astype(np.float32), device)
    codes, to_positives = upload(classes, device), groups.distances(points)
    pairs, negatives = weight.new_empty(rows, 2, to_positives.shape[1]), weight.new_zeros(2, rows)
    for meeting in meetings:
        anchors, panel = (upload(side, device) for side in meeting)
        to_panel = points.distances(anchors, panel, positive=False)
        to_panel.masked_fill_(codes[anchors, None] == codes[panel], torch.inf)
        wrong = weight.new_empty(len(anchors), to_positives.shape[1], len(panel))
        torch.le(to_panel[:, None], to_positives[anchors, :, None], out=wrong)
        errors = _estimate(wrong, per_anchor[anchors, None] * weight[panel], boost[panel])
        pairs[anchors] = errors
        # How much one more wrong negative would add to each kind of error.
        slopes = torch.stack([torch.ones_like(errors[:, 0]), SHORTLIST * (1 - errors[:, 1])])
        slopes *= per_pair[anchors, None]
        negatives[:, panel] += slopes.flatten(1) @ wrong.flatten(0, 1) * boost[panel]
    return pairs.double().numpy(force=True), negatives.double().numpy(force=True)


def _estimate(wrong: torch.Tensor, weights: torch.Tensor, boost: torch.Tensor) -> torch.Tensor:
    """Both errors against all of the baseline's negatives, without bias, from one panel.

    `wrong` is (anchors, positives, panel), and `boost` is one over a negative's chance to sit on
    this panel. The triplet error is a sum over negatives, and one minus the shortlist error a
    product; seats are drawn independently, so each term, or factor, can be corrected alone.
    """
    factors = torch.expm1(-SHORTLIST * weights).mul_(boost).clamp_(min=-0.999).log1p_()
    errors = torch.stack([weights * boost, factors], dim=1) @ wrong.mT
    errors[:, 1].expm1_().neg_()
    return errors
