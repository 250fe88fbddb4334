"""One probe: its schedule, and each run from the set to the recorded verdict."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.limits import Limits
from embedgauge.encoders.repository import ModelRepository
from embedgauge.errors import DeadlineError, EmbedgaugeError
from embedgauge.jobs.job import Job, Outcome
from embedgauge.jobs.operations import ROLES
from embedgauge.probes.endpoint import Endpoint
from embedgauge.probes.sets import ProbeSet, Vectors, read_set
from embedgauge.probes.spec import ProbeSpec
from embedgauge.probes.verdict import (
    LEADING_SCORE,
    SET_CHANGED,
    against_reference,
    without_reference,
)
from embedgauge.storage.store import MAX_REFERENCE_BYTES, Store
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.models import Provenance, truncation_notices
from embedgauge.wire.npz import NpzArchive, encode_npz
from embedgauge.wire.options import Options
from embedgauge.wire.probes import ProbeInfo, ProbeRun
from embedgauge.wire.reply import with_notices
from embedgauge.wire.result import ScoreResult
from embedgauge.wire.verdict import Verdict
from embedgauge.workers.pool import Pool

_log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 30
_ROWS_PER_JOB = 256

Record = Callable[[ScoreResult, Options], Awaitable[ScoreResult]]


@dataclass(frozen=True)
class Services:
    """What all probes share. They have one short job in the pool at a time, so requests get in."""

    pool: Pool
    store: Store
    models: ModelRepository
    limits: Limits
    deadline: float
    record: Record
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self, job: Job) -> Outcome:
        async with self._turn:
            return await self.pool.run(job)

    async def embed(
        self, model: str, name: str, inputs: list[Any]
    ) -> tuple[NDArray[np.float32], list[Provenance]]:
        vectors, made = [], []
        for start in range(0, len(inputs), _ROWS_PER_JOB):
            data = {"model": model, name: inputs[start : start + _ROWS_PER_JOB]}
            outcome = await self.run(Job("embed", data, Options()))
            vectors.append(cast(Vectors, outcome.vectors)[name])
            made.append(cast(Provenance, outcome.reply))
        return np.concatenate(vectors), made


def pause_after(took: float, interval: float, failures_in_a_row: int) -> float:
    """Until the next interval begins. Sooner after a failure, so a blip does not page all day."""
    pause = interval - took % interval
    if failures_in_a_row:
        return min(pause, _FIRST_RETRY_SECONDS * 2.0 ** min(failures_in_a_row - 1, 20))
    return pause


class Probe:
    def __init__(self, spec: ProbeSpec, services: Services) -> None:
        self._spec = spec
        self._services = services
        self._last_run: ProbeRun | None = None
        self._set_changed = False
        self._failures_in_a_row = 0
        self._stage = ""
        self._was_reset = asyncio.Event()
        # Held from reading the reference to recording the verdict, so a reset falls on one side.
        self._reference_lock = asyncio.Lock()
        self.runs_by_success: Counter[bool] = Counter()

    def info(self) -> ProbeInfo:
        return ProbeInfo(
            name=self._spec.name,
            **self._spec.options.model_dump(include={"encoder", "version", "dataset"}),
            interval_seconds=self._spec.table.interval_seconds,
            set_changed=self._set_changed,
            last_run=self._last_run,
        )

    async def keep_running(self) -> None:
        while True:
            started = time.monotonic()
            await self._run()
            took = time.monotonic() - started
            pause = pause_after(took, self._spec.table.interval_seconds, self._failures_in_a_row)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._was_reset.wait()

    async def reset(self) -> None:
        """Forgets the reference run. The next good run to begin takes its place."""
        async with self._reference_lock:
            await asyncio.to_thread(self._services.store.delete_reference, self._spec.name)
            self._set_changed = False
            self._was_reset.set()
        _log.info("Probe reset", extra={"probe": self._spec.name})

    async def _run(self) -> None:
        self._was_reset.clear()
        started = time.monotonic()
        try:
            if result := await self._run_in_time():
                self._finish(started, success=True, result=result)
        except EmbedgaugeError as error:
            self._finish(started, success=False, code=error.code, detail=error.detail)
        except Exception:
            # The schedule must outlive even a bug, or the probe would fall silent.
            _log.exception("Probe crashed", extra={"probe": self._spec.name})
            self._finish(started, success=False, code="internal", detail="see the service's log")

    def _finish(self, started: float, **fields: Any) -> None:
        run = ProbeRun(finished=time.time(), seconds=round(time.monotonic() - started, 6), **fields)
        self._last_run = run
        self.runs_by_success[run.success] += 1
        self._failures_in_a_row = 0 if run.success else self._failures_in_a_row + 1
        status = run.result.verdict.status if run.result and run.result.verdict else None
        _log.log(
            logging.INFO if status == "ok" else logging.WARNING,
            "Probe ran" if run.success else "Probe failed",
            extra={"probe": self._spec.name, "verdict": status}
            | run.model_dump(include={"seconds", "code", "detail"}),
        )

    async def _run_in_time(self) -> ScoreResult | None:
        seconds = self._spec.table.timeout_seconds or self._services.deadline
        deadline = asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(deadline):
                return await self._embed_and_judge(deadline)
        except TimeoutError:
            raise DeadlineError(
                f"the run was still {self._stage} after {seconds:g} s (timeout_seconds)"
            ) from None

    async def _embed_and_judge(self, deadline: float) -> ScoreResult | None:
        """None for a run that a reset overtook: its vectors may predate what the reset accepts."""
        spec, services = self._spec, self._services
        self._stage = "reading the set"
        rows = await asyncio.to_thread(read_set, spec, services.models, services.limits)
        vectors, made = await self._embed(rows, deadline)
        self._stage = "scoring"
        scored = await services.run(Job("score", rows.scoring(vectors), spec.options))
        cut = truncation_notices(
            sum(part.truncated for part in made), sum(map(len, rows.inputs.values()))
        )
        provider = ",".join(sorted({part.provider for part in made})) or None
        async with self._reference_lock:
            if self._was_reset.is_set():
                return None
            verdict = await self._judge(rows, vectors)
            result = with_notices(scored.reply, cut, verdict=verdict, provider=provider)
            return await services.record(cast(ScoreResult, result), spec.options)

    async def _embed(self, rows: ProbeSet, deadline: float) -> tuple[Vectors, list[Provenance]]:
        spec, services = self._spec, self._services
        self._stage = "waiting for the endpoint" if spec.table.url else "embedding the set"
        vectors: dict[str, NDArray[np.float32]] = {}
        made = []
        for name, inputs in rows.inputs.items():
            if spec.table.url:
                endpoint = Endpoint(spec, services.limits)
                embedded = await endpoint.embed(inputs, deadline, ROLES.get(name))
            else:
                embedded, parts = await services.embed(str(spec.table.model), name, inputs)
                made += parts
            vectors |= {"features": embedded} if name == "inputs" else {name: embedded[:, 0]}
        return vectors, made

    async def _judge(self, rows: ProbeSet, vectors: Vectors) -> Verdict:
        spec, store = self._spec, self._services.store
        reference = await asyncio.to_thread(store.find_reference, spec.name)
        self._set_changed = reference is not None and reference.fingerprint != rows.fingerprint
        if self._set_changed:
            return SET_CHANGED
        earlier = await asyncio.to_thread(_unpack, reference.payload) if reference else vectors
        scores = None if spec.is_search else (LEADING_SCORE,)
        options = spec.options.model_copy(update={"scores": scores, "explain": False})
        compared = await self._services.run(
            Job("compare", rows.comparing(earlier, vectors), options)
        )
        comparison = cast(Comparison, compared.reply)
        if reference:
            return against_reference(comparison)
        if comparison.outcome != "fail":
            payload = await asyncio.to_thread(encode_npz, vectors)
            await asyncio.to_thread(store.put_reference, spec.name, rows.fingerprint, payload)
        return without_reference(comparison)


def _unpack(payload: bytes) -> Vectors:
    return dict(NpzArchive(payload, MAX_REFERENCE_BYTES))
