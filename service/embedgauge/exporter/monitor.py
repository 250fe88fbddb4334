"""Decides what is remembered of each batch: once only, within the cap, and across restarts."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from embedgauge.errors import NotFoundError, quote
from embedgauge.exporter.series import Series
from embedgauge.exporter.writer import SeriesWriter
from embedgauge.scores.table import Params
from embedgauge.storage.store import SeriesKey, Store
from embedgauge.wire.options import Options
from embedgauge.wire.reply import Notice
from embedgauge.wire.result import ScoreResult

REMEMBERED_KEYS = 100_000


class Refusals(NamedTuple):
    total: int
    last: float


class Monitor:
    """Changed only on the event loop. Other threads may read copies of `series` and `refusals`."""

    def __init__(
        self,
        store: Store,
        *,
        score_ttl: float,
        max_score_sets: int,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.journal = SeriesWriter(store)
        self.series = self.journal.series
        self.refusals: dict[tuple[str, str], Refusals] = {}
        self.unexported = 0
        self.max_score_sets = max_score_sets
        self._score_ttl = score_ttl
        self._clock = clock
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    @property
    def oldest(self) -> float:
        """Scores from before this time have expired."""
        return self._clock() - self._score_ttl

    def count_score_sets(self) -> int:
        """A series whose scores have expired still counts as one: its state is exported."""
        oldest = self.oldest
        return sum(len(series.score_sets(oldest)) or 1 for series in list(self.series.values()))

    async def record(
        self, result: ScoreResult, options: Options, idempotency_key: str | None = None
    ) -> ScoreResult:
        """Exports and saves a result, and returns it with a warning for whatever was not done."""
        if not options.record:
            return result
        key = (result.encoder, result.version, result.dataset)
        notices, dropped = [], self._make_room(key, options.params)
        fits = self._fits(key, options.params)
        if idempotency_key and self._was_seen(idempotency_key, key):
            message = "a batch with this Idempotency-Key was already counted in the metrics"
            notices.append(Notice(code="already_recorded", message=message))
        else:
            self._apply(key, result, options.params if fits else None)
        if not fits:
            notices.append(self._not_exported())
        if error := await self.journal.save([key, *dropped]):
            message = f"a restart would lose this batch's metrics: {error.detail}"
            notices.append(Notice(code="not_saved", message=message))
        return result.model_copy(update={"warnings": [*result.warnings, *notices]})

    def count_refusal(self, encoder: str | None, code: str) -> None:
        """Past the cap a new encoder's refusals are still counted, but without its name."""
        key = (encoder or "", code)
        if key not in self.refusals and len(self.refusals) >= self.max_score_sets:
            key = ("", code)
        earlier = self.refusals.get(key, Refusals(0, 0))
        self.refusals[key] = Refusals(earlier.total + 1, self._clock())

    async def forget_verdicts(self, encoder: str, dataset: str) -> None:
        """Without a baseline no later verdict could ever clear an alert."""
        keys = self._matching(encoder, None, dataset)
        for key in keys:
            self.series[key] = self.series[key].model_copy(update={"standing": None})
        if error := await self.journal.save(keys):
            raise error

    async def delete(self, encoder: str, version: str | None, dataset: str | None) -> None:
        """Removes an encoder's series, or only those of one version or dataset."""
        keys = self._matching(encoder, version, dataset)
        whole_encoder = version is None and dataset is None
        refused = [key for key in self.refusals if key[0] == encoder and whole_encoder]
        if not keys and not refused:
            raise NotFoundError(f"no series of the encoder {quote(encoder)} matches")
        for key in keys:
            del self.series[key]
        for refusal in refused:
            del self.refusals[refusal]
        if error := await self.journal.save(keys):
            raise error

    def _matching(self, encoder: str, version: str | None, dataset: str | None) -> list[SeriesKey]:
        return [
            key
            for key in self.series
            if key[0] == encoder and version in (None, key[1]) and dataset in (None, key[2])
        ]

    def _was_seen(self, idempotency_key: str, key: SeriesKey) -> bool:
        digest = hashlib.blake2b(repr((idempotency_key, key)).encode(), digest_size=16).digest()
        if digest in self._seen:
            return True
        self._seen[digest] = None
        if len(self._seen) > REMEMBERED_KEYS:
            self._seen.popitem(last=False)
        return False

    def _fits(self, key: SeriesKey, params: Params) -> bool:
        if series := self.series.get(key):
            live = series.score_sets(self.oldest)
            if not live or params in live:
                return True
        return self.count_score_sets() < self.max_score_sets

    def _make_room(self, key: SeriesKey, params: Params) -> list[SeriesKey]:
        """At the cap, drops expired versions that a later one has replaced.

        The latest version of an encoder and dataset always stays: its silence is an alert.
        """
        if self._fits(key, params):
            return []
        by_age = sorted(self.series, key=lambda other: self.series[other].last_scored)
        latest = {(other[0], other[2]): other for other in [*by_age, key]}
        dropped = [
            other
            for other in by_age
            if self.series[other].last_scored < self.oldest and latest[other[0], other[2]] != other
        ]
        for other in dropped:
            del self.series[other]
        return dropped

    def _apply(self, key: SeriesKey, result: ScoreResult, params: Params | None) -> None:
        """Without `params` the scores do not fit, yet a known series still takes the verdict."""
        now = self._clock()
        self.unexported += params is None
        if params or key in self.series:
            series = self.series.get(key) or Series(last_scored=now, batch=result.batch)
            series = series.since(self.oldest).with_batch(result, now)
            self.series[key] = series.with_scores(result, params, now) if params else series

    def _not_exported(self) -> Notice:
        return Notice(
            code="not_exported",
            message=f"these scores are not in /metrics, which holds its limit of "
            f"{self.max_score_sets:,} score sets; DELETE /series or raise --max-score-sets",
        )
