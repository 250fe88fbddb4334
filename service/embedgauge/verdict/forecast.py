"""The error rates to expect of a batch, and their variance, from the baseline alone.

They come from a sample of the baseline's triplets, weighted to stand for the batch's class mix.
Every row meets the positives of one small group and the negatives of one panel, both drawn at
random, so the cost grows with the rows and not with their square.

Each rate is a U-statistic. By Hoeffding's decomposition its variance has one part from single
rows, each of which acts as anchor, positive and negative at once, and one from pairs of rows in a
class, which matters where classes have few rows. Both are estimated class by class, and then
scaled to the batch's counts and to the baseline's.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.devices import download, upload, values_at_once
from embedgauge.verdict.sensitivity import ErrorRate
from embedgauge.verdict.strata import Floats, Integers, places, shuffled
from embedgauge.verdict.triplets import SHORTLIST, Sample

_GROUP_ROWS = 12
_PANEL_ROWS = 96
_VALUES_AT_ONCE = 1 << 19
# Fewer rows cannot tell a row's effect from a pair's.
_ROWS_TO_DECOMPOSE = 4


@dataclass(frozen=True, eq=False)
class Forecast:
    rate: ErrorRate
    class_errors: Floats


@dataclass(frozen=True, eq=False)
class _Trials:
    """Arrays are (groups, slots), or (groups, slots, slots) for an anchor and its positive."""

    classes: Integers
    filled: NDArray[np.bool_]
    pair_errors: Floats
    # What one batch row like this one adds to the batch's error rate by being a negative.
    negative_errors: Floats


def forecast(baseline: Sample, mix: Integers, new: Integers) -> tuple[Forecast, Forecast]:
    """Of the triplet error and the shortlist error.

    `mix` counts the batch's rows in each class. The classes in `new` only stand in for the batch's.
    """
    triplet, shortlist = _run_trials(baseline, mix)
    harm = _harm_of_wrong_labels(mix)
    return (
        _extrapolate(triplet, baseline, mix, new, harm / 2),
        _extrapolate(shortlist, baseline, mix, new, harm * (1 - 1 / SHORTLIST)),
    )


def _extrapolate(
    trials: _Trials, baseline: Sample, mix: Integers, new: Integers, harm: Floats
) -> Forecast:
    shares, classes, size = _anchor_shares(mix), trials.classes, trials.filled.sum(axis=1)
    part_of_class = size / baseline.counts[classes]
    group_errors = trials.pair_errors.sum(axis=(1, 2)) / (size * (size - 1))
    class_errors = np.bincount(classes, part_of_class * group_errors)
    expected = min(1.0, float(shares @ class_errors))

    n, share = mix[classes], shares[classes]
    of_row, of_pair = _components(trials, group_errors, expected, 2 * share / n)
    of_pair *= 2 * share**2
    in_batch = part_of_class @ (n * of_row + of_pair / np.maximum(n * (n - 1), 1))
    in_baseline = part_of_class**2 @ (n**2 * of_row / size + of_pair / (size * (size - 1)))

    if len(new) > 1:
        # Other classes would err otherwise, and mostly in pairs that are confused with each other.
        between = 2 * class_errors[new].var(ddof=1) * (shares[new] ** 2).sum()
        in_batch, in_baseline = in_batch + between, in_baseline + between

    # A baseline may by luck hold no bad row, so one on a wrong label is added to what it shows.
    unseen = (harm**2 / baseline.counts).sum() / harm.sum() ** 2
    mean = expected + unseen * harm.sum()
    batch_dispersion = (in_batch + unseen * (harm**2 / mix).sum()) / mean
    baseline_dispersion = (in_baseline + unseen * (harm**2 / baseline.counts).sum()) / mean
    rate = ErrorRate(expected, float(batch_dispersion), float(baseline_dispersion))
    return Forecast(rate, np.minimum(class_errors, 1))


def _components(
    trials: _Trials, group_errors: Floats, overall: float, weight: Floats
) -> tuple[Floats, Floats]:
    """For each group, the variance of what a row adds to the error rate, and of a pair's residue.

    `weight` is the share of the batch's anchor-positive pairs that one row is part of.
    """
    filled, size = trials.filled, trials.filled.sum(axis=1)
    paired = filled[:, :, None] & filled[:, None, :] & ~np.eye(filled.shape[1], dtype=bool)
    errors = (trials.pair_errors + trials.pair_errors.mT) / 2
    negatives = trials.negative_errors

    enough = np.maximum(size, _ROWS_TO_DECOMPOSE)
    centred = (errors - group_errors[:, None, None]) * paired
    effects = centred.sum(axis=2) / (enough - 2)[:, None]
    residues = (centred - effects[:, :, None] - effects[:, None, :]) * paired
    of_pair = (residues**2).sum(axis=(1, 2)) / (enough * (enough - 3))
    influence = weight[:, None] * effects + negatives - (negatives.sum(axis=1) / size)[:, None]
    of_row = ((influence * filled) ** 2).sum(axis=1) / (size - 1)
    # The effects were measured on few pairs, whose residues they include.
    of_row = np.maximum(of_row - weight**2 * of_pair / (enough - 2), 0)

    # For small groups, a bound: all of their distance from the overall rate counts as rows' noise.
    scatter = (((errors - overall) * paired) ** 2).sum(axis=(1, 2)) / (size * (size - 1))
    bound = weight**2 * scatter / 2 + (negatives**2).sum(axis=1) / size
    small = size < _ROWS_TO_DECOMPOSE
    return np.where(small, bound, of_row), np.where(small, 0, of_pair)


def _harm_of_wrong_labels(mix: Integers) -> Floats:
    """The share of triplets that each class's rows would leave to chance, were they of another.

    They do so as anchors, as positives, and as negatives of the class that they belong to, taken
    to be the one where that hurts most.
    """
    shares = _anchor_shares(mix)
    return 2 * shares + mix * _most_of_others(shares / (mix.sum() - mix))


def _anchor_shares(mix: Integers) -> Floats:
    """Each class's share of the anchors in a batch with these class counts."""
    anchors = np.where(mix > 1, mix, 0)
    shares: Floats = anchors / anchors.sum()
    return shares


def _most_of_others(values: Floats) -> Floats:
    """For each class, the largest value that another class has."""
    second, most = np.sort(values)[-2:]
    largest: Floats = np.where(values == most, second, most)
    return largest


def _run_trials(baseline: Sample, mix: Integers) -> list[_Trials]:
    """For the triplet error, then the shortlist error. Each class has two rows or more."""
    groups = _Groups(baseline)
    # A row's partitions take turns to stand for it, so that it never meets itself.
    passes = [_meet_negatives(turn, groups, baseline, mix) for turn in baseline.vectors.T]
    pairs, negatives = (np.mean(arrays, axis=0) for arrays in zip(*passes, strict=True))
    members, filled = groups.members, groups.filled
    return [
        _Trials(
            classes=baseline.classes[members[:, 0]],
            filled=filled,
            pair_errors=pairs[members, kind] * filled[:, :, None],
            negative_errors=negatives[kind, members] * filled,
        )
        for kind in range(2)
    ]


class _Groups:
    """Each class dealt evenly into groups. Empty slots repeat the group's first row."""

    def __init__(self, baseline: Sample) -> None:
        per_class = -(-baseline.counts // _GROUP_ROWS)
        self.slot, group = np.divmod(places(baseline.counts), per_class[baseline.classes])
        self.of_row = group + (np.cumsum(per_class) - per_class)[baseline.classes]
        members = np.full((per_class.sum(), self.slot.max() + 1), -1)
        members[self.of_row, self.slot] = np.arange(baseline.rows)
        self.filled = members >= 0
        self.members = np.where(self.filled, members, members[:, :1])
        self.positives = self.filled.sum(axis=1)[self.of_row] - 1

    def distances(self, baseline: Sample, turn: torch.Tensor) -> torch.Tensor:
        """From each row to each slot of its group; minus infinity where that is no positive."""
        device, slots = turn.device, self.members.shape[1]
        step = _step(device, slots * baseline.values.shape[1])
        chunks = map(baseline.gather, torch.split(turn[upload(self.members, device)], step))
        within = torch.cat([baseline.distances(chunk, chunk, positive=True) for chunk in chunks])
        positive = self.filled[:, None, :] & ~np.eye(slots, dtype=bool)
        within.masked_fill_(upload(~positive, device), -torch.inf)
        return within[upload(self.of_row, device), upload(self.slot, device)]


def _meetings(baseline: Sample, mix: Integers) -> tuple[Integers, Integers, Floats]:
    """Blocks of anchors and their panels of negatives, and each row's chance of a seat.

    Both are filled up with the number one past the last row's.
    """
    rows, blocks = baseline.rows, -(-baseline.rows // _PANEL_ROWS)
    anchors = np.pad(shuffled(rows), (0, -rows % blocks), constant_values=rows)
    # A row sits on panels in proportion to its weight, so that no single meeting counts for much.
    weights = mix / baseline.counts * _most_of_others(1 / (mix.sum() - mix))
    seats = np.rint(_PANEL_ROWS * blocks * weights).clip(1, blocks).astype(int)[baseline.classes]
    first_seat = np.random.default_rng(2).integers(blocks, size=rows)
    block = (first_seat.repeat(seats) + places(seats)) % blocks
    sizes, order = np.bincount(block, minlength=blocks), np.argsort(block, kind="stable")
    panels = np.full((blocks, sizes.max()), rows)
    panels[block[order], places(sizes)] = np.arange(rows).repeat(seats)[order]
    return anchors.reshape(-1, blocks).T, panels, seats / blocks


def _meet_negatives(
    turn: torch.Tensor, groups: _Groups, baseline: Sample, mix: Integers
) -> tuple[Floats, Floats]:
    """Errors of anchors with their positives, (rows, 2, slots), and of negatives, (2, rows)."""
    rows, classes, device = baseline.rows, baseline.classes, turn.device
    anchors, panels, chances = _meetings(baseline, mix)
    # A negative's weight for an anchor is the batch rows that it stands for, over all negatives.
    stands_for, per_negative = (mix / baseline.counts)[classes], 1 / (mix.sum() - mix)[classes]
    pair_shares = (_anchor_shares(mix) / baseline.counts)[classes] / groups.positives
    by_row = np.array([stands_for, 1 / chances, per_negative, pair_shares * per_negative])
    # A filler is row 0 again, with no weight.
    by_row = np.pad(by_row, [(0, 0), (0, 1)]).astype(np.float32)
    these, those = upload(anchors % rows, device), upload(panels % rows, device)
    kin = classes[anchors % rows, None] == classes[panels % rows][:, None]
    by_block = (
        turn[these],
        turn[those],
        upload(kin, device),
        groups.distances(baseline, turn)[these],
        *upload(by_row[:2, panels, None].mT, device),
        *upload(by_row[2:, anchors, None], device),
    )
    step = _step(device, kin[0].size * groups.members.shape[1])
    chunks = zip(*(each.split(step) for each in by_block), strict=True)
    met = zip(*(_meet(baseline, *chunk) for chunk in chunks), strict=True)
    errors, harms = download(*(torch.cat(each).double() for each in met))
    pairs = np.empty((rows + 1, *errors.shape[2:]))
    pairs[anchors] = errors
    negatives = [np.bincount(panels.ravel(), harms[:, kind].ravel(), rows + 1) for kind in range(2)]
    return pairs[:rows], np.array(negatives, np.float64)[:, :rows]


def _step(device: torch.device, values_each: int) -> int:
    return max(1, values_at_once(device, _VALUES_AT_ONCE) // values_each)


def _meet(baseline: Sample, *blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both errors against all of the baseline's negatives, without bias, from one panel each.

    `boost` is one over a negative's chance to sit on its panel. The triplet error is a sum over
    negatives, and one minus the shortlist error a product; seats are drawn independently, so each
    term, or factor, can be corrected alone. Also returns what each negative adds to the errors.
    """
    anchors, panels, kin, to_positives, weight, boost, per_anchor, per_pair = blocks
    to_panel = baseline.distances(baseline.gather(anchors), baseline.gather(panels), positive=False)
    # (blocks, anchors, positives, panel)
    wrong = weight.new_empty(*to_positives.shape, panels.shape[1])
    torch.le(to_panel.masked_fill_(kin, torch.inf)[:, :, None], to_positives[..., None], out=wrong)
    weights = per_anchor * weight
    factors = torch.expm1(-SHORTLIST * weights).mul_(boost).clamp_(min=-0.999).log1p_()
    errors = torch.stack([weights * boost, factors], dim=2) @ wrong.mT
    errors[:, :, 1].expm1_().neg_()
    # How much one more wrong negative would add to each kind of error.
    shortlist = SHORTLIST * (1 - errors[:, :, 1]) * per_pair
    slopes = torch.stack([per_pair.expand_as(shortlist), shortlist], dim=1)
    return errors, slopes.flatten(2) @ wrong.flatten(1, 2) * boost
