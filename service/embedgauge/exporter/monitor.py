"""Decides what is remembered of each batch: once only, within the cap, and across restarts."""

import asyncio
import hashlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pydantic import ValidationError

from embedgauge.errors import NotFoundError, StorageError, quote
from embedgauge.exporter.series import MAX_SEARCH_READINGS, Series
from embedgauge.scores.table import Params
from embedgauge.storage.store import SeriesKey, Store
from embedgauge.wire.options import Options
from embedgauge.wire.reply import Notice
from embedgauge.wire.result import ScoreResult

REMEMBERED_KEYS = 100_000

logger = logging.getLogger(__name__)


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
        try:
            stored = store.load_series().items()
            self.series = {key: Series.model_validate_json(text) for key, text in stored}
        except ValidationError as error:
            raise StorageError(f"{store.folder} holds series that cannot be read") from error
        self.journal = SeriesWriter(store)
        self.refusals: dict[tuple[str, str], Refusals] = {}
        self.unexported = 0
        self.max_score_sets = max_score_sets
        self._score_ttl = score_ttl
        self._clock = clock
        self._store = store
        self._seen = OrderedDict(store.load_idempotency_keys())
        self._unsaved_keys: dict[bytes, float | None] = {}

    @property
    def oldest(self) -> float:
        """Scores from before this time have expired."""
        return self._clock() - self._score_ttl

    def count_score_sets(self) -> int:
        """A series whose scores have expired still counts as one: its state is exported."""
        oldest = self.oldest
        return sum(len(series.score_sets(oldest)) or 1 for series in list(self.series.values()))

    def snapshot(self) -> list[tuple[SeriesKey, Series, bool]]:
        """Each series against today's baseline, whoever set it, and whether it has one. Blocks."""
        # Series first: one that was judged by a newer baseline than these would look replaced.
        series = self.series.copy()
        try:
            baselines = self._store.baseline_digests()
        except StorageError as error:
            logger.error("The baselines were not read", extra={"detail": error.detail})
            return [(key, each, each.standing is not None) for key, each in series.items()]
        found = []
        for key, each in series.items():
            baseline = baselines.get((key[0], key[2]))
            current = each.against(baseline)
            found.append((key, current, bool(baseline or current.standing)))
        return found

    async def record(
        self,
        result: ScoreResult,
        options: Options,
        idempotency_key: str | None = None,
        *,
        baseline: str | None = None,
    ) -> ScoreResult:
        """Exports and saves a result. Returns it with its alarm, and warns of what was not done.

        `baseline` is the digest of the one that judged it; a probe has none.
        """
        key = (result.encoder, result.version, result.dataset)
        if not options.record:
            return self._with_alarm(result, key, baseline)
        notices, dropped = [], self._make_room(key, options.params)
        fits = self._fits(key, options.params)
        if idempotency_key and self._was_seen(idempotency_key, key):
            message = "a batch with this Idempotency-Key was already counted in the metrics"
            notices.append(Notice(code="already_recorded", message=message))
        else:
            self._apply(key, result, options.params if fits else None, baseline)
        if reason := self._why_not_exported(key, result, options.params, fits=fits):
            notices.append(Notice(code="not_exported", message=reason))
        result = self._with_alarm(result, key, baseline)
        if error := await self._save([key, *dropped]):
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
        if error := await self._save(keys):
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
        if error := await self._save(keys):
            raise error

    def _matching(self, encoder: str, version: str | None, dataset: str | None) -> list[SeriesKey]:
        return [
            key
            for key in self.series
            if key[0] == encoder and version in (None, key[1]) and dataset in (None, key[2])
        ]

    def _with_alarm(self, result: ScoreResult, key: SeriesKey, baseline: str | None) -> ScoreResult:
        if result.verdict is None or baseline is None or key not in self.series:
            return result
        verdict = result.verdict.model_copy(
            update={"alarm": self.series[key].against(baseline).alarm}
        )
        return result.model_copy(update={"verdict": verdict})

    def _was_seen(self, idempotency_key: str, key: SeriesKey) -> bool:
        digest = hashlib.blake2b(repr((idempotency_key, key)).encode(), digest_size=16).digest()
        if digest in self._seen:
            return True
        self._seen[digest] = self._unsaved_keys[digest] = self._clock()
        if len(self._seen) > REMEMBERED_KEYS:
            self._unsaved_keys[self._seen.popitem(last=False)[0]] = None
        return False

    async def _save(self, changed: Iterable[SeriesKey]) -> StorageError | None:
        keys, self._unsaved_keys = self._unsaved_keys, {}
        return await self.journal.save({key: self.series.get(key) for key in changed}, keys)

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

    def _apply(
        self, key: SeriesKey, result: ScoreResult, params: Params | None, baseline: str | None
    ) -> None:
        """Without `params` the scores do not fit, yet a known series still takes the verdict."""
        now = self._clock()
        self.unexported += params is None
        if params or key in self.series:
            series = self.series.get(key) or Series(last_scored=now, batch=result.batch)
            series = series.since(self.oldest).with_batch(result, baseline, now)
            self.series[key] = series.with_scores(result, params, now) if params else series

    def _why_not_exported(
        self, key: SeriesKey, result: ScoreResult, params: Params, *, fits: bool
    ) -> str | None:
        if not fits:
            return (
                "these scores are not in /metrics, which holds its limit of "
                f"{self.max_score_sets:,} score sets; DELETE /series or raise --max-score-sets"
            )
        if key in self.series and (names := self.series[key].without_room(result, params)):
            return (
                f"/metrics leaves out {', '.join(names)}: a series may have {MAX_SEARCH_READINGS} "
                "search scores besides the default ones; ask for fewer cutoffs"
            )
        return None


class SeriesWriter:
    """Writes off the event loop and in order. Batches that end together share one write."""

    def __init__(self, store: Store) -> None:
        self.failures = 0
        self._store = store
        self._series: dict[SeriesKey, Series | None] = {}
        self._keys: dict[bytes, float | None] = {}
        self._turn = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "series-writer")

    async def save(
        self, series: dict[SeriesKey, Series | None], keys: dict[bytes, float | None]
    ) -> StorageError | None:
        """Returns once the changes are on disk, or with the reason why not. None removes."""
        with self._turn:
            self._series |= series
            self._keys |= keys
        # A client that leaves must not take the write with it.
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._write)))

    def close(self) -> None:
        self._thread.submit(self._write)
        self._thread.shutdown()

    def _write(self) -> StorageError | None:
        with self._turn:
            series, keys, self._series, self._keys = self._series, self._keys, {}, {}
        states = {key: state.model_dump_json() if state else None for key, state in series.items()}
        try:
            if states or keys:
                self._store.save_series(states, keys)
        except StorageError as error:
            with self._turn:
                self._series, self._keys = series | self._series, keys | self._keys
            self.failures += 1
            logger.error("The series were not saved", extra={"detail": error.detail})
            return error
        return None
