"""Measuring a batch: choose the folds that its scores need, sweep once, settle the precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.engine.compute import CPU, Compute
from embedgauge.engine.devices import exact_products
from embedgauge.engine.order import SweepOrder, Vectors
from embedgauge.engine.precision import first_dtype, settle
from embedgauge.engine.ranks import WholeRows
from embedgauge.engine.reductions import Fold
from embedgauge.engine.space import Space
from embedgauge.engine.sweep import Progress, Readings, merge, sweep
from embedgauge.engine.terms import Definition, Facts
from embedgauge.errors import TooLargeError
from embedgauge.scores import contrastive, diagnosis, retrieval, spectrum, triplet
from embedgauge.scores.measurement import Estimate, Measurement, Request
from embedgauge.scores.table import SCORES, Params

_FROM_PAIRS: dict[str, Callable[[SweepOrder, Params], Definition]] = {
    "batch_hard_triplet_loss": triplet.batch_hard,
    "negative_only_triplet_loss": triplet.negative_only,
    "supervised_vpcl_loss": contrastive.supervised,
    "supervised_vpcl_paper_loss": contrastive.paper,
    "self_supervised_vpcl_loss": contrastive.self_supervised,
    "supervised_vpcl_gain": contrastive.gain,
    "uniformity": contrastive.uniformity,
    "precision_at_1": lambda layout, _: retrieval.precision_at_1(layout),
}
_FROM_VECTORS: dict[str, Callable[[SweepOrder, Vectors], Estimate]] = {
    "effective_rank": spectrum.effective_rank,
    "mean_norm": spectrum.mean_norm,
}


def measure(
    batch: Batch,
    request: Request,
    compute: Compute = CPU,
    *,
    queries: NDArray[np.float32] | None = None,
) -> Measurement:
    """Scores a batch.

    `queries`, shaped like the batch's vectors, do the querying in their place; only ranking scores
    can be asked of them.
    """
    count = compute.count_shares((batch.rows * batch.partitions) ** 2) if queries is None else 1
    work = partial(sweep_share, replace(batch, ids=None), request)
    shares = compute.run_shares(work, count) if count > 1 else []
    device, progress = torch.device(compute.device), compute.progress
    with _working_on(device):
        plan = _Plan(batch, request, device, queries)
        space, dtype = plan.space, first_dtype(plan.space)
        readings = merge(shares) if shares else sweep(space, plan.folds, dtype, progress=progress)
        return plan.conclude(Facts.of(space, readings, dtype), progress)


def sweep_share(
    batch: Batch, request: Request, compute: Compute, index: int, count: int
) -> Readings:
    """One of `count` equal parts of the sweep, for `measure` to join."""
    device = torch.device(compute.device)
    with _working_on(device):
        plan = _Plan(batch, request, device, None)
        dtype = first_dtype(plan.space)
        return sweep(plan.space, plan.folds, dtype, share=(index, count), progress=compute.progress)


@contextmanager
def _working_on(device: torch.device) -> Iterator[None]:
    try:
        with exact_products(device):
            yield
    except torch.OutOfMemoryError:
        raise TooLargeError(f"the batch does not fit in the memory of {device}") from None


class _Plan:
    def __init__(
        self,
        batch: Batch,
        request: Request,
        device: torch.device,
        queries: NDArray[np.float32] | None,
    ) -> None:
        self._request, self._labelled = request, batch.labels is not None
        normalize = request.params.normalize
        self._vectors = Vectors(batch.vectors, normalize, device)
        self.layout = SweepOrder(batch, self._vectors)
        querying = None if queries is None else Vectors(queries, normalize, device)
        self.space = Space(self.layout, self._vectors, querying)
        self._undefined = {
            name: Estimate(None, reason=reason)
            for name in request.names
            if (reason := diagnosis.unmet_need(SCORES[name].needs, self.layout, self._labelled))
        }
        self._definitions = {
            name: self._define(name)
            for name in request.names
            if name not in self._undefined and name not in _FROM_VECTORS
        }
        self._with_neighbours = request.neighbours and len(self.layout.class_sizes) > 1

    @cached_property
    def folds(self) -> list[Fold]:
        folds = [fold for definition in self._definitions.values() for fold in definition.folds]
        if self._with_neighbours:
            folds += retrieval.NEIGHBOUR_FOLDS
        return list(dict.fromkeys(folds))

    def conclude(self, facts: Facts, progress: Progress | None) -> Measurement:
        terms, ill_conditioned = settle(facts, self._definitions, progress)
        scores = {}
        for name in self._request.names:
            if name in self._undefined:
                scores[name] = self._undefined[name]
            elif name in terms:
                definition = self._definitions[name]
                mean = terms[name].estimate(self.layout, definition.dependence)
                scores[name] = definition.finish(mean)
            else:
                scores[name] = _FROM_VECTORS[name](self.layout, self._vectors)
        return Measurement(
            scores,
            diagnosis.warnings(self.space, ill_conditioned, self._labelled),
            retrieval.neighbours(facts, progress) if self._with_neighbours else None,
        )

    def _define(self, name: str) -> Definition:
        if name in _FROM_PAIRS:
            return _FROM_PAIRS[name](self.layout, self._request.params)
        names = self._request.names
        ranks = any(name in retrieval.RANK_FORMULAS for name in names)
        panel = WholeRows.of(ranks=ranks, class_means="silhouette" in names)
        if name == "silhouette":
            return retrieval.silhouette(self.layout, panel)
        return retrieval.ranking(self.layout, panel, name)
