"""Scoring one batch: its scores, and on request its explanation and its verdict."""

import time

from embedgauge.batch import Batch
from embedgauge.errors import NoBaselineError, quote
from embedgauge.jobs.context import JobContext
from embedgauge.jobs.explain import NEEDED_SCORES, explain
from embedgauge.scores.measure import measure
from embedgauge.scores.measurement import Request
from embedgauge.verdict.baseline import Baseline
from embedgauge.verdict.judge import judge
from embedgauge.wire.options import Options
from embedgauge.wire.reply import BatchShape, Notice
from embedgauge.wire.result import ScoreResult, ScoreValue


def score_batch(batch: Batch, options: Options, context: JobContext) -> ScoreResult:
    started = time.perf_counter()
    context.limits.check_k(options.k, batch.rows * batch.partitions)
    baseline = find_baseline(options, context)
    names = options.score_names(labelled=batch.labels is not None, partitions=batch.partitions)
    measured = tuple(dict.fromkeys(names + NEEDED_SCORES)) if options.explain else names
    request = Request(measured, options.params, neighbours=options.explain, anchors=options.anchors)
    measurement = measure(batch, request, context.compute)
    warnings, verdict = batch.warnings | measurement.warnings, None
    if baseline is not None:
        collapsed, draws = "collapsed" in warnings, measurement.draws
        verdict = judge(batch, baseline, collapsed, context.sensitivity, context.compute, draws)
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
        explanation=explain(batch, measurement) if options.explain else None,
        device=context.compute.device,
        seconds=time.perf_counter() - started,
    )


def find_baseline(options: Options, context: JobContext) -> Baseline | None:
    baseline = context.find_baseline(options.encoder, options.dataset)
    if baseline is None and options.require_baseline:
        raise NoBaselineError(
            f"the encoder {quote(options.encoder)} has no baseline for the dataset "
            f"{quote(options.dataset)}; check both names, or set one"
        )
    return baseline
