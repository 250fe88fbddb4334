"""The release gate: is a candidate encoder worse than the current one on the same rows?"""

import time
from collections.abc import Callable

from embedgauge.batch import Batch
from embedgauge.engine.compute import Compute
from embedgauge.gate.breakdown import Breakdown, break_down
from embedgauge.gate.interval import (
    FEWEST_ROWS,
    Change,
    Uncertainty,
    random_splits,
    row_terms,
    uncertainty,
)
from embedgauge.gate.outcome import decide
from embedgauge.gate.pairing import Pair, pair_rows
from embedgauge.scores.measure import measure
from embedgauge.scores.measurement import Estimate, Measurement, Request
from embedgauge.scores.table import SCORES
from embedgauge.wire.comparison import Comparison, Compatibility, Gate, ScoreChange
from embedgauge.wire.options import CompareOptions
from embedgauge.wire.reply import BatchShape, Notice

_RETRIEVAL = "map_at_r"
# Warnings about the labels, which both sides share.
_SAID_ONCE = {"no_positive"}

Changes = dict[str, Change | None]


def compare_batches(
    current: Batch, candidate: Batch, options: CompareOptions, compute: Compute
) -> Comparison:
    started = time.perf_counter()
    pair = pair_rows(current, candidate)
    partitions = min(current.partitions, candidate.partitions)
    panel = options.score_names(labelled=pair.current.labels is not None, partitions=partitions)
    names = tuple(dict.fromkeys((options.gate_score, *panel)))

    def score(batch: Batch, wanted: tuple[str, ...]) -> Measurement:
        return measure(batch, Request(wanted, options.params), compute)

    with_retrieval = tuple(dict.fromkeys((*names, _RETRIEVAL)))
    before, after = score(pair.current, with_retrieval), score(pair.candidate, names)
    changes = _changes(before, after, pair.current.rows)
    errors = _uncertainties(pair, changes, score)
    scores = {
        name: _describe(name, before.scores[name], after.scores[name], errors.get(name), options)
        for name in names
    }
    compatible, compatibility = _compatibility(pair, before.scores[_RETRIEVAL], options, compute)
    gate = Gate(
        score=options.gate_score,
        tolerance=options.tolerance,
        confidence=options.confidence,
        require_compatible=options.require_compatible,
    )
    gated = changes[gate.score]
    outcome, summary = decide(
        gate,
        scores[gate.score],
        scored_rows=gated.rows if gated else 0,
        collapsed="collapsed" in after.warnings,
        compatible=compatible,
        compatibility=compatibility,
    )
    breakdown = _breakdown(pair.current, names, before, after)
    return Comparison(
        outcome=outcome,
        index_compatible=compatible,
        summary=summary,
        encoder=options.encoder,
        version=options.version,
        dataset=options.dataset,
        gate=gate,
        current=BatchShape.of(pair.current),
        candidate=BatchShape.of(pair.candidate),
        scores=scores,
        compatibility=compatibility,
        breakdown_score=breakdown.score,
        worse_classes=breakdown.classes,
        worse_classes_omitted=breakdown.classes_omitted,
        worse_rows=breakdown.rows,
        worse_rows_omitted=breakdown.rows_omitted,
        warnings=[*pair.notices, *_notices(before, after)],
        device=compute.device,
        seconds=round(time.perf_counter() - started, 6),
    )


def _changes(before: Measurement, after: Measurement, rows: int) -> Changes:
    return {
        name: Change.between(before.scores[name], estimate, rows)
        for name, estimate in after.scores.items()
    }


def _uncertainties(
    pair: Pair, changes: Changes, score: Callable[[Batch, tuple[str, ...]], Measurement]
) -> dict[str, Uncertainty]:
    wholes = {name: whole for name, whole in changes.items() if whole and whole.rows >= FEWEST_ROWS}
    if not wholes:
        return {}
    names = tuple(wholes)

    def changes_in(part: Pair) -> Changes:
        before, after = score(part.current, names), score(part.candidate, names)
        return _changes(before, after, part.current.rows)

    rows, labels = pair.current.rows, pair.current.labels
    splits = [[changes_in(pair.take(part)) for part in split] for split in random_splits(rows)]
    same_geometry = pair.same_geometry()
    return {
        name: uncertainty(
            name,
            whole,
            [[part[name] for part in split] for split in splits],
            class_size=rows / len(labels.classes) if labels else 1,
            same_geometry=same_geometry,
        )
        for name, whole in wholes.items()
    }


def _describe(
    name: str, before: Estimate, after: Estimate, error: Uncertainty | None, options: CompareOptions
) -> ScoreChange:
    difference = low = high = None
    reason = before.reason or after.reason
    if before.value is not None and after.value is not None:
        difference = after.value - before.value
        if error:
            reach = error.reach(options.confidence)
            low, high = difference - reach, difference + reach
        else:
            reason = f"an interval needs at least {FEWEST_ROWS} scored rows"
    return ScoreChange(
        better=SCORES[name].better,
        current=before.value,
        candidate=after.value,
        difference=difference,
        low=low,
        high=high,
        standard_error=error.standard_error if error else None,
        anchors=after.anchors,
        reason=reason,
    )


def _compatibility(
    pair: Pair, own: Estimate, options: CompareOptions, compute: Compute
) -> tuple[bool | None, Compatibility]:
    def unmeasured(reason: str) -> Compatibility:
        return Compatibility(current_queries=own.value, candidate_queries=None, reason=reason)

    index, queries = pair.current, pair.candidate
    if queries.dimensions != index.dimensions:
        return False, unmeasured(
            f"they have {queries.dimensions} dimensions, not {index.dimensions}"
        )
    if own.value is None:
        return None, unmeasured(f"{_RETRIEVAL} is undefined ({own.reason})")
    if queries.partitions != index.partitions:
        return None, unmeasured("the encoders give unequal numbers of partitions")
    request = Request((_RETRIEVAL,), options.params)
    cross = measure(index, request, compute, queries=queries.vectors)
    value = cross.scores[_RETRIEVAL].value
    compatible = value is not None and own.value - value <= options.tolerance
    return compatible, Compatibility(current_queries=own.value, candidate_queries=value)


def _breakdown(
    batch: Batch, names: tuple[str, ...], before: Measurement, after: Measurement
) -> Breakdown:
    """By the first score that rows have a share in, which is the gate's if that is one."""
    for name in names:
        current, candidate = before.scores[name].terms, after.scores[name].terms
        has_a_worse = name == names[0] or SCORES[name].better != "neither"
        if current is not None and candidate is not None and has_a_worse:
            return break_down(name, batch, row_terms(current), row_terms(candidate))
    return Breakdown()


def _notices(before: Measurement, after: Measurement) -> list[Notice]:
    notices = [
        Notice(code=code, message=message if code in _SAID_ONCE else f"Candidate: {message}")
        for code, message in after.warnings.items()
    ]
    return notices + [
        Notice(code=f"current_{code}", message=f"Current: {message}")
        for code, message in before.warnings.items()
        if code not in _SAID_ONCE
    ]
