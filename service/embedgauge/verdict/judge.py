"""Judging a batch against its baseline: is it worse, has it moved, has it collapsed?"""

import torch

from embedgauge.batch import Batch
from embedgauge.engine.compute import Compute
from embedgauge.engine.devices import exact_products
from embedgauge.verdict.baseline import Baseline
from embedgauge.verdict.evidence import Findings, count_anchors, weigh
from embedgauge.verdict.match import Match, match_classes, sample_rows
from embedgauge.verdict.movement import has_collapsed, has_shifted, has_strayed
from embedgauge.verdict.sensitivity import FEWEST_ROWS_FOR_GEOMETRY, Sensitivity
from embedgauge.verdict.strata import Strata
from embedgauge.wire.verdict import Evidence, Status, Verdict

_FEWEST_ANCHORS = 20
# With fewer rows of known classes, a move is also looked for without labels.
_ROWS_TO_TRUST_CLASSES = 64
_KNOWN_SHARE = 0.5
# A batch that could lose this much triplet accuracy and still pass is not called ok.
_WIDEST_BAND = 0.15


def judge(
    batch: Batch, baseline: Baseline, collapsed: bool, sensitivity: Sensitivity, compute: Compute
) -> Verdict:
    """`collapsed` is the engine's finding. None of the request's options counts."""
    device = torch.device(compute.device)
    match, sample = match_classes(batch, baseline), sample_rows(batch, baseline)
    if sample.rows >= FEWEST_ROWS_FOR_GEOMETRY:
        collapsed = collapsed or has_collapsed(sample.points, baseline.extent)
    obstacle = _find_obstacle(batch, match, baseline)
    with exact_products(device):
        move = _find_move(batch, sample, match, baseline, sensitivity, compute)
        findings = weigh(match, sensitivity, device) if match and not obstacle else None

    status: Status
    if collapsed:
        status, text = "degraded", "The encoder has collapsed: its vectors are nearly all alike"
    elif findings:
        status, text = _conclude(findings, sensitivity)
    else:
        status, text = "inconclusive", str(obstacle)
    summary = f"Cannot tell: {text.partition(';')[0]}" if status == "inconclusive" else text
    if move and not collapsed:
        summary += f"; {move}, so indexes built on the baseline's vectors need rebuilding"
    return Verdict(
        status=status,
        moved=move is not None,
        collapsed=collapsed,
        summary=f"{summary}.",
        reason=text if status == "inconclusive" else None,
        judged_rows=match.batch.rows if match and findings else None,
        evidence=findings.evidence if findings else [],
        fallen_classes=findings.fallen_classes if findings else [],
    )


def _conclude(findings: Findings, sensitivity: Sensitivity) -> tuple[Status, str]:
    """The status, with its summary, or with the reason where it is inconclusive."""
    triplet = findings.triplet
    fall = triplet.expected - triplet.observed
    below = [each for each in (triplet, findings.shortlist) if each.observed < each.low]
    if below and fall > sensitivity.smallest_drop:
        return "degraded", f"Worse than the baseline: {_describe(below[0])}"
    if triplet.expected - triplet.low > _WIDEST_BAND + sensitivity.smallest_drop:
        return "inconclusive", (
            "the batch or its baseline is too small to show even a large fall; "
            "send more rows, of more classes"
        )
    standing = "Better than" if triplet.observed > triplet.high else "In line with"
    return "ok", f"{standing} the baseline: {_describe(triplet)}"


def _describe(evidence: Evidence) -> str:
    return (
        f"{evidence.score.replace('_', ' ')} is {evidence.observed:.3f} where "
        f"{evidence.expected:.3f} was expected ({evidence.low:.3f} to {evidence.high:.3f})"
    )


def _find_obstacle(batch: Batch, match: Match | None, baseline: Baseline) -> str | None:
    """Why quality cannot be judged; then the remedy."""
    if baseline.names is None:
        return "the baseline has no labels; set one that has"
    if batch.labels is None:
        return "the batch has no labels; send them with the vectors"
    if (baseline.sample.counts > 1).sum() < 2:
        return "the baseline has no two classes of two rows or more; set a larger one"
    if match is None or match.known_share < _KNOWN_SHARE:
        unknown = 1 - (match.known_share if match else 0)
        return (
            f"{unknown:.0%} of the rows are of classes unknown to the baseline, or with one row in "
            "it; check how the labels are spelt, or set a new baseline"
        )
    if len(match.labels) < 2:
        return "the batch has only one class that the baseline knows; send two or more"
    if (anchors := count_anchors(match.batch)) < _FEWEST_ANCHORS:
        return (
            f"the batch is too small, with {anchors} rows that share a known class with another; "
            f"send at least {_FEWEST_ANCHORS}, and hundreds to see small faults"
        )
    return None


def _find_move(
    batch: Batch,
    sample: Strata,
    match: Match | None,
    baseline: Baseline,
    sensitivity: Sensitivity,
    compute: Compute,
) -> str | None:
    """How the vectors left the baseline's space, if they did."""
    _, partitions, dimensions = baseline.sample.vectors.shape
    if batch.dimensions != dimensions:
        return f"the vectors have {batch.dimensions:,} dimensions and had {dimensions:,}"
    if batch.partitions != partitions:
        return f"the number of partitions went from {partitions:,} to {batch.partitions:,}"
    tail, device = sensitivity.false_alarm_rate, torch.device(compute.device)
    known_rows = match.batch.rows if match else 0
    moved = False
    if match and known_rows >= FEWEST_ROWS_FOR_GEOMETRY:
        moved = has_shifted(match.batch, match.baseline, tail, device)
    if not moved and known_rows < _ROWS_TO_TRUST_CLASSES:
        labelled = batch.labels is not None and baseline.names is not None
        new_classes = labelled and (match is None or match.known_share < 1)
        moved = has_strayed(
            sample.points, baseline.sample, baseline.extent, tail, device, new_classes=new_classes
        )
    return "the vectors have left the baseline's space" if moved else None
