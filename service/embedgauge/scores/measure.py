"""Measuring a batch: gather the reductions that its scores need, sweep once, refine, conclude."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.labels import MISSING
from embedgauge.engine.compute import CPU, Compute, Progress
from embedgauge.engine.copies import find_draws
from embedgauge.engine.devices import working_on
from embedgauge.engine.order import Integers, SweepOrder, Vectors
from embedgauge.engine.precision import SweepResult, Terms, first_dtype, refine_in_float64
from embedgauge.engine.space import Space
from embedgauge.engine.sweep import Reduced, merge, sweep
from embedgauge.scores import diagnosis, neighbours
from embedgauge.scores.measurement import (
    Definition,
    Estimate,
    Measurement,
    Request,
    draw_anchors,
    variance_of_mean,
)
from embedgauge.scores.table import Needs, Score, find_score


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
    draws = request.draws or find_draws(batch, compute)
    request = replace(request, draws=draws)
    pairs = min(request.anchors or batch.rows, batch.rows) * batch.rows * batch.partitions**2
    count = compute.count_shares(pairs) if queries is None else 1
    work = partial(sweep_share, replace(batch, ids=None), request)
    shares = compute.run_shares(work, count) if count > 1 else []
    with working_on(compute.device) as device:
        plans = _plans(batch, request, device, queries)
        reduced = list(map(merge, zip(*shares, strict=True))) or _sweep(plans, compute, (0, 1))
        scores: dict[str, Estimate] = {}
        ill_conditioned, nearest = [], None
        for plan, found in zip(plans, reduced, strict=True):
            result = SweepResult.of(plan.space, found, plan.dtype)
            concluded, doubted = plan.conclude(result, compute.progress)
            scores |= concluded
            ill_conditioned += doubted
            if plan.with_neighbours:
                nearest = neighbours.find_neighbours(result, compute.progress)
        warnings = diagnosis.warnings(plans[0].space, plans[-1].space.order, ill_conditioned)
    if not warnings.keys() & {"collapsed", "identical_rows"}:
        warnings |= draws.warnings
    return Measurement({name: scores[name] for name in request.names}, warnings, nearest, draws)


def sweep_share(
    batch: Batch, request: Request, compute: Compute, index: int, count: int
) -> list[Reduced]:
    """One of `count` equal parts of the sweep, for `measure` to join."""
    with working_on(compute.device) as device:
        return _sweep(_plans(batch, request, device, None), compute, (index, count))


class _Plan:
    """Some scores, over the rows that they cover."""

    def __init__(self, space: Space, scores: list[Score], request: Request) -> None:
        self.space = space
        self.with_neighbours = request.neighbours and len(space.order.class_sizes) > 1
        self._definitions: dict[str, Definition] = {}
        self._without_sweep: dict[str, Callable[[], Estimate]] = {}
        for score in scores:
            defined: Definition | Callable[[], Estimate]
            if reason := diagnosis.unmet_need(score.needs, space.order):
                defined = partial(Estimate, None, reason=reason)
            elif score.from_ranks:
                defined = neighbours.from_ranks(space, score)
            else:
                defined = score.function(space, request.params)
            if isinstance(defined, Definition):
                self._definitions[score.name] = defined
            else:
                self._without_sweep[score.name] = defined
        needed = [each for defined in self._definitions.values() for each in defined.reductions]
        if self.with_neighbours:
            needed += neighbours.neighbour_reductions(space.order)
        self.reductions = list(dict.fromkeys(needed))
        self.dtype = first_dtype(space, self._definitions.values())

    def conclude(
        self, result: SweepResult, progress: Progress | None
    ) -> tuple[dict[str, Estimate], list[str]]:
        """The scores, and the names of those that are ill-conditioned."""
        terms, ill_conditioned = refine_in_float64(result, self._definitions, progress)
        scores = {name: self._estimate(self._definitions[name], terms[name]) for name in terms}
        return scores | {
            name: find() for name, find in self._without_sweep.items()
        }, ill_conditioned

    def _estimate(self, definition: Definition, terms: Terms) -> Estimate:
        order, counted = self.space.order, terms.weights > 0
        if not counted.any():
            return Estimate(None, reason=diagnosis.no_anchor_counts(order))
        deviations = terms.shares * (terms.values - terms.mean)
        variance = variance_of_mean(deviations[counted], order.draws[order.anchors[counted]])
        # Drawing anchors adds variance of the plain kind: only the whole batch's part is widened.
        widening = 1 + (definition.dependence**2 - 1) * len(order.anchors) / order.size
        error = None if variance is None else math.sqrt(widening * variance + terms.shared_variance)
        by_row = order.in_input_order(np.where(counted, terms.values, np.nan))
        return definition.finish(Estimate(terms.mean, int(counted.sum()), error, terms=by_row))


def _plans(
    batch: Batch, request: Request, device: torch.device, queries: NDArray[np.float32] | None
) -> list[_Plan]:
    """One for all the rows and, if some lack a label, a second for those that have one."""
    draws = (request.draws or find_draws(batch)).codes
    vectors = Vectors(batch.vectors, request.params.normalize, device)
    querying = None if queries is None else Vectors(queries, request.params.normalize, device)

    def plan(rows: Integers, scores: list[Score]) -> _Plan:
        drawn = draw_anchors(len(rows), request.anchors)
        anchors = rows[drawn] if len(drawn) < len(rows) else None
        order = SweepOrder(batch, vectors, draws, rows, anchors)
        return _Plan(Space(order, vectors, querying), scores, request)

    scores, every_row = [find_score(name) for name in request.names], np.arange(batch.rows)
    if batch.labels is None or not batch.labels.missing:
        return [plan(every_row, scores)]
    labelled = np.flatnonzero(batch.labels.codes != MISSING)
    return [
        plan(every_row, [score for score in scores if Needs.LABELS not in score.needs]),
        plan(labelled, [score for score in scores if Needs.LABELS in score.needs]),
    ]


def _sweep(plans: list[_Plan], compute: Compute, share: tuple[int, int]) -> list[Reduced]:
    work = [len(p.space.order.anchors) * p.space.order.size * bool(p.reductions) for p in plans]
    ends = (np.cumsum([0, *work]) / max(1, sum(work))).tolist()
    return [
        sweep(
            plan.space,
            plan.reductions,
            plan.dtype,
            share=share,
            progress=compute.part(*ends[index : index + 2]).progress,
        )
        for index, plan in enumerate(plans)
    ]
