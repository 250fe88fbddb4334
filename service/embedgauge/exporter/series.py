"""What is remembered of one encoder, version and dataset. Stored as JSON: only ever add fields."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from embedgauge.scores.table import SCORES, Params
from embedgauge.verdict.sensitivity import FEWEST_ROWS_FOR_GEOMETRY
from embedgauge.wire.reply import BatchShape
from embedgauge.wire.result import ScoreResult
from embedgauge.wire.verdict import Evidence, Status, Verdict

Event = Literal["degraded", "moved", "collapsed"]


class _State(BaseModel):
    """Replaced, never changed, so that the threads that render and save it need no lock."""

    model_config = ConfigDict(frozen=True)


class Reading(_State):
    """One score under one `params` label."""

    score: str
    params: str
    # All the options of the batch that set it. Readings that share them are one score set.
    options: Params
    value: float | None
    at: float
    # A counter cannot fall, so a signed score is summed in two parts.
    positive: float = 0
    negative: float = 0
    observations: int = 0

    def after(self, earlier: "Reading | None") -> Self:
        """This reading with its value added to the `earlier` one's sums."""
        sums, value = earlier or self, self.value or 0.0
        return self.model_copy(
            update={
                "positive": _add(sums.positive, max(value, 0.0)),
                "negative": _add(sums.negative, max(-value, 0.0)),
                "observations": sums.observations + (self.value is not None),
            }
        )


class VerdictState(_State):
    """Where a series stands against its baseline."""

    status: Status
    degraded: bool
    moved: bool
    evidence: list[Evidence]

    @classmethod
    def of(cls, verdict: Verdict, earlier: "VerdictState | None", *, too_few_rows: bool) -> Self:
        degraded = verdict.status == "degraded"
        if verdict.status == "inconclusive" and earlier:
            degraded = earlier.degraded
        moved = verdict.moved or bool(too_few_rows and earlier and earlier.moved)
        return cls(status=verdict.status, degraded=degraded, moved=moved, evidence=verdict.evidence)


class Series(_State):
    last_scored: float
    batch: BatchShape
    batches: int = 0
    collapsed: bool = False
    standing: VerdictState | None = None
    verdicts: dict[Status, int] = {}
    last_events: dict[Event, float] = {}
    readings: list[Reading] = []

    def with_batch(self, result: ScoreResult, now: float) -> Self:
        """The state after `result`, but for its scores."""
        verdict, too_few_rows = result.verdict, result.batch.rows < FEWEST_ROWS_FOR_GEOMETRY
        collapsed = any(notice.code == "collapsed" for notice in result.warnings)
        happened = {
            "collapsed": collapsed or bool(verdict and verdict.collapsed),
            "degraded": verdict and verdict.status == "degraded",
            "moved": verdict and verdict.moved,
        }
        verdicts = dict(self.verdicts)
        if verdict:
            verdicts[verdict.status] = verdicts.get(verdict.status, 0) + 1
        return self.model_copy(
            update={
                "last_scored": now,
                "batch": result.batch,
                "batches": self.batches + 1,
                "collapsed": happened["collapsed"] or (too_few_rows and self.collapsed),
                "standing": verdict
                and VerdictState.of(verdict, self.standing, too_few_rows=too_few_rows),
                "verdicts": verdicts,
                "last_events": self.last_events
                | {name: now for name in happened if happened[name]},
            }
        )

    def with_scores(self, result: ScoreResult, options: Params, now: float) -> Self:
        readings = {(reading.score, reading.params): reading for reading in self.readings}
        for name, score in result.scores.items():
            params = SCORES[name].params_label(options)
            reading = Reading(score=name, params=params, options=options, value=score.value, at=now)
            readings[name, params] = reading.after(readings.get((name, params)))
        return self.model_copy(update={"readings": list(readings.values())})

    def since(self, oldest: float) -> Self:
        """The state without the scores from before `oldest`."""
        kept = [reading for reading in self.readings if reading.at >= oldest]
        return (
            self if len(kept) == len(self.readings) else self.model_copy(update={"readings": kept})
        )

    def score_sets(self, oldest: float) -> set[Params]:
        return {reading.options for reading in self.readings if reading.at >= oldest}


def _add(total: float, part: float) -> float:
    """One huge loss would swallow all later ones, so the sum starts again: a counter reset."""
    return part if total > 1e9 * max(part, 1) else total + part
