"""Evidence that quality has fallen, gathered over a series' batches. Imports no torch.

Each score that decides a verdict has a CUSUM of its z. A z holds fresh noise, which averages out,
and the baseline's own error, which is the same in every batch and does not. So a batch adds only
what it fell beyond three of those errors. The alarm starts when a sum reaches the threshold, and
ends when that sum is back at zero.
"""

from pydantic import BaseModel, ConfigDict

from embedgauge.wire.verdict import Evidence, Verdict

_THRESHOLD = 5.0
# One batch, however bad, raises no alarm, and three degraded ones in a row always do.
_LARGEST_STEP = 3.0
_DEGRADED_STEP = 1.75
_BASELINE_ERRORS = 3.0
# Against a large baseline, its error alone would leave too little room for the fresh noise.
_LEAST_ALLOWANCE = 1.5
# Two batches whose z agree this closely are taken for the same rows, sent again.
_SAME_Z = 1e-4


class Cusum(BaseModel):
    """One score's evidence. Stored with the series: only ever add fields."""

    model_config = ConfigDict(frozen=True)

    total: float = 0
    raised: bool = False
    last_z: float | None = None


# By score.
Alarm = dict[str, Cusum]


def gather(alarm: Alarm, verdict: Verdict) -> Alarm:
    """`alarm` after one more batch. Scores that the batch did not test stay as they were."""
    return alarm | {
        each.score: _add(alarm.get(each.score, Cusum()), each, verdict.status == "degraded")
        for each in deciding_evidence(verdict)
    }


def deciding_evidence(verdict: Verdict) -> list[Evidence]:
    """None for a collapse, which is certain in one batch and leaves no trace once it is over."""
    if verdict.collapsed or verdict.status == "inconclusive":
        return []
    return [each for each in verdict.evidence if each.baseline_error is not None]


def is_raised(alarm: Alarm) -> bool:
    return any(cusum.raised for cusum in alarm.values())


def progress(alarm: Alarm) -> float:
    """The largest sum, as a share of the threshold."""
    return max((cusum.total for cusum in alarm.values()), default=0) / _THRESHOLD


def _add(cusum: Cusum, evidence: Evidence, degraded: bool) -> Cusum:
    allowance = max(
        _BASELINE_ERRORS * (evidence.baseline_error or 0),
        _LEAST_ALLOWANCE,
        -(evidence.tolerated_z or 0),
    )
    step = min(-evidence.z - allowance, _LARGEST_STEP)
    if degraded and evidence.observed < evidence.low:
        step = max(step, _DEGRADED_STEP)
    elif cusum.last_z is not None and abs(evidence.z - cusum.last_z) < _SAME_Z:
        # Rows that passed once are no worse for being sent every minute.
        step = min(step, -_LEAST_ALLOWANCE)
    # Capped, so that a long fault takes no longer to end than a short one.
    total = min(max(cusum.total + step, 0), _THRESHOLD)
    raised = total >= _THRESHOLD or (cusum.raised and total > 0)
    return Cusum(total=total, raised=raised, last_z=evidence.z)
