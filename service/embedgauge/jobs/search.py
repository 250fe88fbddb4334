"""Scoring one search batch: its scores, and on request its explanation and its verdict."""

import time

import numpy as np

from embedgauge.batch.limits import Limits
from embedgauge.batch.search import SearchBatch
from embedgauge.errors import TooLargeError
from embedgauge.jobs.context import JobContext
from embedgauge.jobs.scoring import find_baseline
from embedgauge.scores.measurement import Request
from embedgauge.scores.search import (
    REPORTED,
    SearchMeasurement,
    measure_search,
    report_queries,
    search_names,
)
from embedgauge.scores.table import find_score
from embedgauge.verdict.search import judge_search
from embedgauge.wire.explanation import Explanation
from embedgauge.wire.options import Options
from embedgauge.wire.reply import BatchShape, Notice
from embedgauge.wire.result import ScoreResult, ScoreValue

MOST_QUERIES = 20
# For each vector that a batch may have, its queries' lists may hold this many documents.
_LISTED_FOR_A_VECTOR = 128


def score_search(batch: SearchBatch, options: Options, context: JobContext) -> ScoreResult:
    started = time.perf_counter()
    names = search_names(batch, options.scores)
    check_search_limits(batch, names, options, context.limits)
    baseline = find_baseline(options, context)
    reported = (REPORTED.name,) if options.explain or baseline else ()
    request = Request(
        tuple(dict.fromkeys(names + reported)), options.params, anchors=options.anchors
    )
    measurement = measure_search(batch, request, context.compute)
    verdict = None
    if baseline:
        verdict = judge_search(
            batch, measurement, baseline, options, context.sensitivity, context.compute
        )
    warnings = batch.warnings | measurement.warnings
    return ScoreResult(
        encoder=options.encoder,
        version=options.version,
        dataset=options.dataset,
        batch=BatchShape.of(batch),
        scores={
            name: ScoreValue.model_validate(measurement.scores[name], from_attributes=True)
            for name in names
        },
        warnings=[Notice(code=code, message=text) for code, text in warnings.items()],
        verdict=verdict,
        explanation=_explain(batch, measurement) if options.explain else None,
        device=context.compute.device,
        seconds=time.perf_counter() - started,
    )


def search_score_names(batch: SearchBatch, options: Options) -> tuple[str, ...]:
    return search_names(batch, options.scores)


def check_search_limits(
    batch: SearchBatch, names: tuple[str, ...], options: Options, limits: Limits
) -> None:
    limits.check_k(options.k, batch.documents)
    deepest = max(names, key=lambda name: find_score(name).cutoff or 0)
    queries = batch.rows if batch.results is not None else int(np.count_nonzero(batch.positives))
    queries = min(queries, options.anchors or queries)
    # An ideal list also holds the relevant documents that the corpus lacks.
    depth = min(find_score(deepest).cutoff or 0, max(batch.documents, int(batch.positives.max())))
    if queries * depth > (most := _LISTED_FOR_A_VECTOR * limits.max_vectors):
        raise TooLargeError(
            f"{deepest} lists {depth:,} documents for each of {queries:,} queries and the limit is "
            f"{most:,} in all; choose a smaller cutoff, or fewer queries with anchors"
        )


def _explain(batch: SearchBatch, measurement: SearchMeasurement) -> Explanation:
    estimate = measurement.scores[REPORTED.name]
    if estimate.terms is None:
        return Explanation(reason=estimate.reason)
    terms = estimate.terms[:, 0]
    # Among equals, the query with more to find has missed more.
    order = np.lexsort((-batch.positives, terms))
    short = order[terms[order] < 1 - 1e-12]
    reports = report_queries(batch, measurement, short[:MOST_QUERIES])
    return Explanation.model_validate(
        {"worst_queries": reports, "worst_queries_omitted": len(short) - len(reports)}
    )
