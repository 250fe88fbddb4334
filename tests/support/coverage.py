"""Fresh samples from a known pair of encoders, to see how often the gate's intervals cover."""

from typing import NamedTuple

import numpy as np

import embedgauge
from embedgauge.batch import make_batch
from embedgauge.gate.interval import Change
from embedgauge.scores import measure as engine
from embedgauge.scores.measurement import Request

SCORES = (
    "map_at_r",
    "precision_at_1",
    "triplet_accuracy",
    "batch_hard_triplet_loss",
    "supervised_vpcl_gain",
    "silhouette",
    "effective_rank",
    "uniformity",
)
DIMENSIONS = 32


class Case(NamedTuple):
    rows: int
    classes: int
    # noise: a little on every row; warp: a linear distortion; rare: 2% of rows are ruined.
    change: str


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def sample(case, seed):
    """Current vectors, candidate vectors and labels. Some rows are far noisier than others."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    centres = world.normal(size=(case.classes, DIMENSIONS)) * (1 if case.classes > 4 else 0.5)
    warp = np.eye(DIMENSIONS) + 0.08 * world.normal(size=(DIMENSIONS, DIMENSIONS))
    labels = random.integers(case.classes, size=case.rows)
    scatter, other = random.normal(size=(2, case.rows, DIMENSIONS))
    current = unit(centres[labels] + scatter * random.lognormal(0, 0.4, (case.rows, 1)))
    candidate = {
        "noise": current + 0.03 * other,
        "warp": current @ warp,
        "rare": np.where(random.random((case.rows, 1)) < 0.02, other, current + 0.005 * other),
    }[case.change]
    return current, unit(candidate), labels


def coverage(case, trials, scores=SCORES):
    """By score: the coverage of the gate's interval, and of one that takes anchors as independent.

    The truth is the mean change over three times as many samples.
    """
    changes = [_changes(case, seed, scores) for seed in range(3 * trials)]
    options = {"scores": scores, "gate_score": scores[0]}
    gated = [embedgauge.compare(*sample(case, seed), **options) for seed in range(trials)]
    covered = {}
    for name in scores:
        truth = np.mean([change[name].difference for change in changes])
        gate = [found.scores[name].low <= truth <= found.scores[name].high for found in gated]
        naive = [
            abs(c.difference - truth) <= 1.96 * np.sqrt(c.row_variance / c.rows)
            for c in (change[name] for change in changes)
        ]
        covered[name] = (np.mean(gate), np.mean(naive))
    return covered


def _changes(case, seed, scores):
    *sides, labels = sample(case, seed)
    before, after = (engine.measure(make_batch(v, labels), Request(scores)).scores for v in sides)
    return {name: Change.between(before[name], after[name], case.rows) for name in scores}
