"""The scores of an anchor's neighbourhood: the ranking scores and the silhouette."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.order import Floats, SweepOrder
from embedgauge.engine.precision import first_dtype, redo
from embedgauge.engine.ranks import Column, WholeRows
from embedgauge.engine.reductions import NEGATIVES, PEERS, Argmax, Extremes
from embedgauge.engine.space import Closeness
from embedgauge.engine.sweep import Progress
from embedgauge.engine.terms import MANY_NEIGHBOURS, ONE_NEIGHBOUR, Definition, Facts, Terms
from embedgauge.scores.measurement import Neighbours

NEAREST_PEER = Extremes(Closeness(), PEERS)
NEAREST_NEGATIVE = Extremes(Closeness(), NEGATIVES)
WHICH_NEGATIVE = Argmax(Closeness(), NEGATIVES)
NEIGHBOUR_FOLDS = (NEAREST_PEER, NEAREST_NEGATIVE, WHICH_NEGATIVE)

_FLOAT32_RESOLUTION = 2.0**-24
# A ranking is redone when the error bound, some ten times the usual error, is this share of the
# distance at which positives and negatives begin to mix.
_RANKING_RESOLUTION = 3e-5

# From the panel's columns and each anchor's numbers of positives and negatives.
RankFormula = Callable[[NDArray[Any], NDArray[Any], NDArray[Any]], NDArray[Any]]

RANK_FORMULAS: dict[str, RankFormula] = {
    "recall_at_10": lambda found, r, negatives: found[Column.FIRST_RANK] <= 10,
    "r_precision": lambda found, r, negatives: found[Column.HITS_WITHIN_R] / r,
    "map_at_r": lambda found, r, negatives: found[Column.PRECISION_SUM] / r,
    "mean_reciprocal_rank": lambda found, r, negatives: 1 / np.maximum(found[Column.FIRST_RANK], 1),
    "triplet_accuracy": lambda found, r, negatives: (
        1 - found[Column.NEGATIVES_AHEAD] / (r * negatives)
    ),
}


def precision_at_1(layout: SweepOrder) -> Definition:
    def terms(facts: Facts) -> Terms:
        nearest = _nearest(facts)
        error = facts.distance_error(nearest).sum(axis=1)
        lead = nearest[:, 1] - nearest[:, 0]
        open_question = ~_lost_to_a_twin(facts)
        too_close = (np.abs(lead) <= error) & (error > _FLOAT32_RESOLUTION * nearest[:, 1])
        hits, doubts = (lead > error) & open_question, too_close & open_question
        return Terms(hits.astype(float), doubts.astype(float), _peers(layout) > 0)

    return Definition(
        (NEAREST_PEER, NEAREST_NEGATIVE), terms, smooth=False, dependence=ONE_NEIGHBOUR
    )


def ranking(layout: SweepOrder, panel: WholeRows, name: str) -> Definition:
    def terms(facts: Facts) -> Terms:
        peers, negatives = _peers(layout), layout.size - layout.class_size
        values = RANK_FORMULAS[name](facts.readings[panel].T, np.maximum(peers, 1), negatives)
        blurred = _is_blurred(facts, _nearest(facts).max(axis=1, keepdims=True))
        # Twins of both kinds mix at distance 0, and tie there exactly.
        blurred &= ~(_lost_to_a_twin(facts) & (facts.error < _FLOAT32_RESOLUTION))
        return Terms(values.astype(float), blurred.astype(float), peers > 0)

    first_hit_only = name in ("recall_at_10", "mean_reciprocal_rank")
    dependence = ONE_NEIGHBOUR if first_hit_only else MANY_NEIGHBOURS
    folds = panel, NEAREST_PEER, NEAREST_NEGATIVE
    return Definition(folds, terms, smooth=False, dependence=dependence)


def silhouette(layout: SweepOrder, panel: WholeRows) -> Definition:
    def terms(facts: Facts) -> Terms:
        peers, found = _peers(layout), facts.readings[panel].T
        within = found[Column.OWN_CLASS_DISTANCE_SUM] / np.maximum(peers, 1)
        between = found[Column.NEAREST_CLASS_DISTANCE]
        # As in scikit-learn, a class of one row scores 0, and so does 0 / 0.
        larger = np.maximum(within, between)
        larger[(larger == 0) | (peers == 0)] = np.inf
        nearest = _nearest(facts)
        root_error = np.sqrt(nearest + facts.distance_error(nearest)) - np.sqrt(nearest)
        doubts = root_error.sum(axis=1) / larger
        return Terms((between - within) / larger, doubts, np.ones(layout.size, bool))

    return Definition((panel, NEAREST_PEER, NEAREST_NEGATIVE), terms)


def neighbours(facts: Facts, progress: Progress | None) -> Neighbours:
    layout = facts.space.layout
    if first_dtype(facts.space) == torch.float32:
        blurred = np.flatnonzero(_is_blurred(facts, _nearest(facts)[:, 1:]))
        facts = redo(facts, NEIGHBOUR_FOLDS, blurred, progress) if len(blurred) else facts
    peer, negative = _nearest(facts).T
    which = facts.readings[WHICH_NEGATIVE][:, 1].astype(np.int64)
    return Neighbours(
        positive_distance=layout.in_input_order(np.where(_peers(layout) > 0, peer, np.nan)),
        negative_distance=layout.in_input_order(np.where(layout.has_stranger_twin, 0, negative)),
        negative_row=layout.in_input_order(layout.order[which] // layout.partitions),
        duplicate_group=layout.in_input_order(layout.twin),
    )


def _peers(layout: SweepOrder) -> NDArray[np.int64]:
    return layout.class_size - layout.partitions


def _nearest(facts: Facts) -> Floats:
    """Each anchor's squared distances to its nearest peer and to its nearest negative."""
    closeness = np.hstack([facts.readings[NEAREST_PEER], facts.readings[NEAREST_NEGATIVE]])
    squared: Floats = 2 * np.maximum(-closeness.astype(np.float64), 0)
    return squared


def _is_blurred(facts: Facts, squared: Floats) -> NDArray[np.bool_]:
    return (facts.distance_error(squared) > _RANKING_RESOLUTION * squared)[:, 0]


def _lost_to_a_twin(facts: Facts) -> NDArray[np.bool_]:
    """Anchors with a negative at distance 0, which nothing can come before."""
    return facts.space.layout.has_stranger_twin & (facts.space.anchors is facts.space.gallery)
