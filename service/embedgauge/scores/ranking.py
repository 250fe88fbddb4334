"""The ranking scores, for labelled and for search batches: pure functions of ranks and grades.

Each takes the `Ranks` of some anchors and the cutoff, which is infinite for a score without one,
and gives one term for each anchor. It sees only anchors that have a positive, or its terms for
the others are thrown away.
"""

import torch
from torch import Tensor

from embedgauge.engine.ranks import Ranks


def hit_rate(found: Ranks, k: float) -> Tensor:
    return (found.first <= k).double()


def reciprocal_rank(found: Ranks, k: float) -> Tensor:
    return (found.first <= k) / found.first


def precision(found: Ranks, k: float) -> Tensor:
    return _hits(found, k) / k


def recall(found: Ranks, k: float | Tensor) -> Tensor:
    return _hits(found, k) / found.positives


def r_precision(found: Ranks, k: float) -> Tensor:
    return recall(found, found.positives[:, None])


def average_precision(found: Ranks, k: float | Tensor) -> Tensor:
    return (found.places / found.ranks).mul_(found.ranks <= k).sum(dim=1) / found.positives


def average_precision_at_r(found: Ranks, k: float) -> Tensor:
    return average_precision(found, found.positives[:, None])


def ndcg(found: Ranks, k: float) -> Tensor:
    def discounted(grades: Tensor, ranks: Tensor) -> Tensor:
        return (grades * (ranks <= k) / torch.log2(ranks + 1)).sum(dim=1)

    grades = (found.places <= found.positives[:, None]) if found.grades is None else found.grades
    best = grades.double().sort(dim=1, descending=True).values
    return discounted(grades, found.ranks) / discounted(best, found.places)


def triplet_accuracy(found: Ranks, k: float) -> Tensor:
    negatives_ahead = (found.ranks - found.places).nan_to_num_(posinf=0).sum(dim=1)
    return 1 - negatives_ahead / (found.positives * (found.candidates - found.positives))


def _hits(found: Ranks, k: float | Tensor) -> Tensor:
    return (found.ranks <= k).sum(dim=1, dtype=torch.float64)
