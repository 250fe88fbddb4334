"""Whether rows lie differently among the baseline's than its own rows do, which needs no labels.

Each row is held to its nearest landmarks: is it farther from them than they are from theirs? A
class that is merely more common brings its own landmarks, so another class mix cancels out.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from embedgauge.batch.labels import shorten
from embedgauge.engine.devices import upload
from embedgauge.verdict.baseline import Baseline
from embedgauge.verdict.match import (
    FEWEST_LANDMARKS,
    MOST_MATES,
    NEIGHBOURS,
    Case,
    Finding,
    Landmarks,
    Located,
    commonest_share,
)
from embedgauge.verdict.sensitivity import ErrorRate, critical_z
from embedgauge.verdict.strata import Floats, Integers, shuffled
from embedgauge.wire.verdict import Drift, Evidence, FarRow

_FEWEST_ROWS = 20
_SIGNALS = 4
_FARTHEST_ROWS = 10
# A row's distance is that to its 3 nearest landmarks, and what is usual there comes from 8.
_NEAREST, _AROUND = 3, 8
# In standard deviations of a usual row: what a harmless change may add, and the most that one
# row counts for.
_ALLOWANCE, _CLIP = 0.1, 4.0
# The least that a stuck vector adds to the baseline's share of its commonest one.
_STUCK_SHARE, _STUCK_FACTOR = 0.1, 1.5


def detect_drift(case: Case) -> Finding:
    if not case.same_shape:
        return Finding({"drifted": True})
    tail = case.sensitivity.false_alarm_rate / _SIGNALS
    stuck = stuck_share(case)
    evidence, farthest = [], []
    if len(case.landmarks.own.rows) >= 2 * FEWEST_LANDMARKS:
        usual, located = case.baseline.prepared(_Usual, case.device), case.located
        excess = usual.excess(located)
        # Rows that say that they are of a new class are expected to lie elsewhere.
        judged = ~case.unknown[located.rows] | case.landmarks.open_set
        if np.count_nonzero(judged) >= _FEWEST_ROWS:
            evidence = usual.weigh(located, excess, np.flatnonzero(judged), critical_z(tail))
        farthest = [
            FarRow(id=shorten(case.batch.id_of(int(located.rows[row]))), distance=excess[row, 0])
            for row in np.argsort(-excess[:, 0], kind="stable")[:_FARTHEST_ROWS]
        ]
    above = [each for each in (*stuck, *evidence) if each.observed > each.high]
    vectors = np.count_nonzero(np.bincount(case.draws.same_vector))
    drift = Drift(
        evidence=evidence + stuck,
        repeated_share=1 - vectors / case.batch.rows,
        farthest_rows=farthest,
    )
    fields = {"drifted": bool(above) if above or evidence else None, "drift": drift}
    if not above:
        return Finding(fields)
    if above[0] in stuck:
        return Finding(fields, f"{above[0].observed:.0%} of the rows have one and the same vector")
    return Finding(fields, "the rows have drifted from the baseline's")


def stuck_share(case: Case) -> list[Evidence]:
    """Of the commonest vector, where the batch has enough rows."""
    if case.batch.rows < _FEWEST_ROWS:
        return []
    expected, observed = case.baseline.commonest_share or 0.0, commonest_share(case.draws)
    rate = ErrorRate(expected, 1 / case.batch.rows, 1 / case.baseline.sample.rows)
    by_chance = rate.band(case.sensitivity.false_alarm_rate / _SIGNALS)[1]
    high = min(1.0, max(by_chance, expected + _STUCK_SHARE, expected * _STUCK_FACTOR))
    score, z = "commonest_vector_share", rate.z(observed)
    return [Evidence(score=score, observed=observed, expected=expected, low=0, high=high, z=z)]


@dataclass(frozen=True, eq=False)
class _Pull:
    """How often each landmark is around some rows, and their mean step away from those."""

    shares: Floats
    step: torch.Tensor


class _Usual:
    """How the baseline's own rows lie among its landmarks."""

    def __init__(self, baseline: Baseline, device: torch.device) -> None:
        self._landmarks = landmarks = baseline.prepared(Landmarks.of, device)
        own = landmarks.own
        # In an open set a row may or may not meet its own class, so it looks well past that.
        self._skip = MOST_MATES if landmarks.open_set else 0
        fresh = np.flatnonzero(~landmarks.is_landmark)
        self._rows = len(fresh)
        self._at_landmarks = self._signals(own)[landmarks.is_landmark]
        residues = self._residues(own)[fresh]
        low, self._middle, high = np.quantile(residues, [0.1, 0.5, 0.9], axis=0)
        # From quantiles, which a few odd rows leave alone; 2.56 is that range of a normal.
        self._deviation = np.maximum((high - low) / 2.56, 1e-3)
        clipped = self.excess(own)[fresh].clip(-_CLIP, _CLIP)
        self._mean, self._variance = clipped.mean(axis=0), np.maximum(clipped.var(axis=0), 1)
        spread = (self._at_landmarks - np.median(self._at_landmarks, axis=0)) / self._deviation
        self._landmark_variance = spread.clip(-_CLIP, _CLIP).var(axis=0)

        self._longest_step = float(np.quantile(own.distances[:, self._skip], 0.9))
        self._pull = self._pull_of(own, fresh)
        some = fresh[shuffled(len(fresh))[:256]]
        around = landmarks.points[upload(self._around(own)[some], device)].mean(dim=1)
        steps = (own.points[upload(some, device)] - around).double().numpy(force=True)
        steps *= self._caps(own)[some, None]
        products = steps @ steps.T
        self._step = max(math.sqrt(products.trace() / len(some)), 1e-6)
        # No one direction holds more of the steps' variance than this.
        self._widest = max(np.linalg.eigvalsh(products)[-1] / len(some) / self._step**2, 1e-6)

    def excess(self, located: Located) -> Floats:
        """Each row's two signals over those of the landmarks around it, in standard deviations."""
        found: Floats = (self._residues(located) - self._middle) / self._deviation
        return found

    def weigh(
        self, located: Located, excess: Floats, rows: Integers, reach: float
    ) -> list[Evidence]:
        pull = self._pull_of(located, rows)
        # A batch from a small part of the space rests on the luck of the few landmarks there.
        uneven = float(((pull.shares - self._pull.shares) ** 2).sum())
        sampling = 1 / len(rows) + 1 / self._rows
        means = excess[rows].clip(-_CLIP, _CLIP).mean(axis=0) - self._mean
        errors = np.sqrt(self._variance * sampling + self._landmark_variance * uneven)
        shift = float((pull.step - self._pull.step).norm()) / self._step
        noise = sampling + 2 * uneven
        least = -_CLIP - self._mean
        signals = (
            ("neighbour_distance", means[0], least[0], 0, errors[0]),
            ("neighbour_blur", means[1], least[1], 0, errors[1]),
            ("common_shift", shift, 0, math.sqrt(noise), math.sqrt(noise * self._widest)),
        )
        return [
            Evidence(
                score=score,
                observed=observed,
                expected=expected,
                low=low,
                high=expected + reach * error + _ALLOWANCE,
                z=(expected - observed) / error,
            )
            for score, observed, low, expected, error in signals
        ]

    def _around(self, located: Located) -> Integers:
        return located.neighbours[:, self._skip : self._skip + _AROUND]

    def _signals(self, located: Located) -> Floats:
        """The logarithms of a row's distance, and of its ratio to that of landmarks farther off."""
        distances = located.distances[:, self._skip :]
        near = np.log(distances[:, :_NEAREST].mean(axis=1))
        far = np.log(distances[:, NEIGHBOURS // 2 : NEIGHBOURS].mean(axis=1))
        return np.stack([near, near - far], axis=1)

    def _residues(self, located: Located) -> Floats:
        usual: Floats = self._at_landmarks[self._around(located)].mean(axis=1)
        return self._signals(located) - usual

    def _caps(self, located: Located) -> Floats:
        """What to scale each row's step by, so that an outlier's counts as a long usual one."""
        return np.minimum(1, self._longest_step / located.distances[:, self._skip])

    def _pull_of(self, located: Located, rows: Integers) -> _Pull:
        points, around = self._landmarks.points, self._around(located)[rows].ravel()
        weights = np.zeros(len(located.rows))
        weights[rows] = self._caps(located)[rows] / len(rows)
        of_landmarks = np.bincount(around, weights[rows].repeat(_AROUND), len(points)) / _AROUND
        these, those = (
            upload(each.astype(np.float32), points.device) for each in (weights, of_landmarks)
        )
        shares = np.bincount(around, minlength=len(points)) / len(around)
        return _Pull(shares, these @ located.points - those @ points)
