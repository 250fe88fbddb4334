"""Turning a healthy batch into a baseline: a sample of bounded size, and what it can judge."""

import time

import numpy as np
import torch

from embedgauge.batch import Batch
from embedgauge.batch.limits import MIB
from embedgauge.engine.compute import Compute
from embedgauge.engine.order import Integers
from embedgauge.errors import InvalidInputError
from embedgauge.scores.measure import measure
from embedgauge.scores.measurement import Request
from embedgauge.verdict.baseline import Baseline
from embedgauge.verdict.movement import measure_extent
from embedgauge.verdict.strata import Strata, places, shuffled, shuffled_by_class
from embedgauge.wire.options import Options
from embedgauge.wire.reply import BatchShape, Notice
from embedgauge.wire.verdict import BaselineInfo

# Rows kept in proportion to the classes' sizes. Small classes are topped up beyond that.
_USUAL_ROWS = 4_096
_TOPPED_UP_ROWS = 8_192
_MOST_ROWS = 32_768
_MOST_BYTES = 48 * MIB
_TOP_UPS = (256, 64, 16, 8, 4)
_FEW_ROWS = 100
_NEAR_CHANCE = 0.55


def build_baseline(batch: Batch, options: Options, compute: Compute) -> tuple[BaselineInfo, bytes]:
    """What to tell the user, and what to store. Of the score options only `normalize` counts."""
    sample, names = _sample(batch)
    if options.normalize:
        sample = sample.normalized()
    accuracy = _check_usable(sample, compute)
    extent = measure_extent(sample, torch.device(compute.device))
    info = BaselineInfo(
        encoder=options.encoder,
        dataset=options.dataset,
        version=options.version,
        batch=BatchShape.of(batch),
        created=time.time(),
        kept_rows=sample.rows,
        normalize=options.normalize,
        warnings=_shortcomings(batch, sample, accuracy),
    )
    return info, Baseline(sample, names, options.normalize, extent).encode()


def _sample(batch: Batch) -> tuple[Strata, list[str] | None]:
    codes = batch.labels.codes if batch.labels else np.zeros(batch.rows, np.int64)
    sizes = np.bincount(codes)
    room = max(2, min(_MOST_ROWS, _MOST_BYTES // batch.vectors[0].nbytes))
    counts = _allocate(sizes, room)
    rows = shuffled_by_class(codes)[places(sizes) < np.repeat(counts, sizes)]
    kept = np.flatnonzero(counts)
    names = [batch.labels.names[code] for code in kept.tolist()] if batch.labels else None
    return Strata(batch.vectors[rows], counts[kept]), names


def _allocate(sizes: Integers, room: int) -> Integers:
    """How many rows of each class to keep. Where not all classes fit, the largest do."""
    proportional = -(-sizes * min(_USUAL_ROWS, room * 3 // 4) // sizes.sum())
    for top_up in _TOP_UPS:
        counts: Integers = np.minimum(sizes, np.maximum(proportional, top_up))
        if counts.sum() <= min(room, _TOPPED_UP_ROWS):
            return counts
    # A class of one row judges nothing, and gets only room that is to spare.
    room = min(room, max(_TOPPED_UP_ROWS, counts[counts > 1].sum()))
    order = shuffled(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    counts[order] = np.diff(np.minimum(np.cumsum(counts[order]), room), prepend=0)
    return counts


def _check_usable(sample: Strata, compute: Compute) -> float | None:
    """Returns the sample's triplet accuracy, where that is defined."""
    if sample.rows < 2:
        raise InvalidInputError("one row cannot be a baseline; send a thousand or more")
    measured = measure(sample.as_batch(), Request(("triplet_accuracy",)), compute)
    if "collapsed" in measured.warnings:
        raise InvalidInputError(
            "nearly all rows have the same vector, and a collapsed encoder cannot be a baseline; "
            "send the vectors of a healthy one"
        )
    return measured.scores["triplet_accuracy"].value


def _shortcomings(batch: Batch, sample: Strata, accuracy: float | None) -> list[Notice]:
    found = {}
    paired = sample.counts[sample.counts > 1]
    if batch.labels is None or len(paired) < 2:
        lack = "labels" if batch.labels is None else "two classes of two rows or more"
        found["cannot_judge_quality"] = (
            f"the baseline has no {lack}, so it can show a move or a collapse, but no other fault"
        )
    elif paired.sum() < _FEW_ROWS:
        found["small_baseline"] = (
            f"only {paired.sum()} rows share their class with another, so most verdicts will be "
            "inconclusive; send a thousand or more"
        )
    if accuracy is not None and accuracy < _NEAR_CHANCE:
        found["near_chance"] = (
            f"the baseline's triplet accuracy is {accuracy:.2f}, and chance gives 0.5, so a broken "
            "encoder would pass; check its vectors, and that the labels are on the right rows"
        )
    if zeros := np.count_nonzero(~batch.vectors.any(axis=2)):
        found["zero_vectors"] = (
            f"{zeros:,} of the baseline's vectors are all zeros, which verdicts will take as normal"
        )
    if batch.labels and (dropped := len(batch.labels.classes) - len(sample.counts)):
        found["classes_dropped"] = (
            f"there was no room for the smallest {dropped:,} of {len(batch.labels.classes):,} "
            "classes, which verdicts will treat as unknown"
        )
    return [Notice(code=code, message=message) for code, message in found.items()]
