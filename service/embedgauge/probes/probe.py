"""One probe: its schedule, and each run from the set to the recorded verdict."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.limits import Limits
from embedgauge.encoders.repository import ModelRepository
from embedgauge.errors import DeadlineError, EmbedgaugeError
from embedgauge.probes.endpoint import Endpoint
from embedgauge.probes.jobs import Embedding, Jobs
from embedgauge.probes.labelled_set import read_set
from embedgauge.probes.spec import ProbeSpec
from embedgauge.probes.verdict import SET_CHANGED, against_reference, without_reference
from embedgauge.storage.store import MAX_REFERENCE_BYTES, Store
from embedgauge.wire.npz import NpzArchive, encode_npz
from embedgauge.wire.options import Options
from embedgauge.wire.probes import ProbeInfo, ProbeRun
from embedgauge.wire.reply import with_notices
from embedgauge.wire.result import ScoreResult
from embedgauge.wire.verdict import Verdict

_log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 30

Record = Callable[[ScoreResult, Options], Awaitable[ScoreResult]]


@dataclass(frozen=True)
class Services:
    """What all probes share."""

    jobs: Jobs
    store: Store
    models: ModelRepository
    limits: Limits
    deadline: float
    record: Record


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
        if spec.table.url:
            self._stage = "waiting for the endpoint"
            made = Embedding(await Endpoint(spec, services.limits).embed(rows.inputs, deadline))
        else:
            self._stage = "embedding the set"
            made = await services.jobs.embed(str(spec.table.model), rows.inputs)
        self._stage = "scoring"
        batch = Batch(made.vectors, rows.labels, rows.ids)
        result = await services.jobs.score(batch, spec.options)
        async with self._reference_lock:
            if self._was_reset.is_set():
                return None
            verdict = await self._judge(batch, rows.fingerprint)
            result = with_notices(result, made.notices, verdict=verdict, provider=made.provider)
            return await services.record(result, spec.options)

    async def _judge(self, batch: Batch, fingerprint: str) -> Verdict:
        spec, jobs, store = self._spec, self._services.jobs, self._services.store
        reference = await asyncio.to_thread(store.find_reference, spec.name)
        self._set_changed = reference is not None and reference.fingerprint != fingerprint
        if self._set_changed:
            return SET_CHANGED
        earlier = (
            await asyncio.to_thread(_unpack, reference.payload) if reference else batch.vectors
        )
        comparison = await jobs.compare(earlier, batch, spec.options)
        if reference:
            return against_reference(comparison)
        if comparison.outcome != "fail":
            payload = await asyncio.to_thread(encode_npz, {"features": batch.vectors})
            await asyncio.to_thread(store.put_reference, spec.name, fingerprint, payload)
        return without_reference(comparison)


def _unpack(payload: bytes) -> NDArray[np.float32]:
    return NpzArchive(payload, MAX_REFERENCE_BYTES)["features"]
