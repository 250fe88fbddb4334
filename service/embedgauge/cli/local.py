"""Does a command's work in this process. torch loads only once there is something to measure."""

import time
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from embedgauge.batch import Batch
from embedgauge.cli.backend import Scored
from embedgauge.cli.progress import Advance
from embedgauge.encoders.repository import Embedded, ModelRepository
from embedgauge.engine.compute import Compute
from embedgauge.files.inputs import Inputs
from embedgauge.server.settings import Settings
from embedgauge.storage.store import Store
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.reply import with_notices
from embedgauge.wire.verdict import BaselineInfo

if TYPE_CHECKING:
    from embedgauge.jobs.context import JobContext


class LocalBackend:
    def __init__(self, settings: Settings, store: Store, device: str, model: str | None) -> None:
        self.limits = settings.limits
        self._settings, self._store, self._device, self._model = settings, store, device, model
        self._models = ModelRepository(None if model is None else settings.models)

    def model_columns(self) -> list[str] | None:
        return self._models.describe(self._model).columns

    def score(self, rows: Batch | Inputs, options: Options, advance: Advance) -> Scored:
        from embedgauge.jobs.scoring import score_batch

        context = self._bench(advance if isinstance(rows, Batch) else lambda _: None)
        if "encoder" in options.model_fields_set:
            context = replace(context, find_baseline=self._find_baseline)
        if isinstance(rows, Batch):
            return Scored(score_batch(rows, options, context), rows)
        started = time.perf_counter()
        made = self._embed(rows, advance)
        result = score_batch(made.batch, options, context)
        seconds = round(time.perf_counter() - started, 6)
        result = with_notices(result, made.notices, provider=made.provider, seconds=seconds)
        return Scored(result, made.batch)

    def record_non_finite(self, options: Options) -> None:
        """This process has no metrics."""

    def compare(
        self, current: Batch, candidate: Batch, options: CompareOptions, advance: Advance
    ) -> Comparison:
        from embedgauge.compare.gate import compare_batches

        return compare_batches(current, candidate, options, self._bench(advance).compute)

    def set_baseline(
        self, rows: Batch | Inputs, options: Options, advance: Advance
    ) -> BaselineInfo:
        from embedgauge.verdict.build import build_baseline

        notices = []
        if isinstance(rows, Inputs):
            made = self._embed(rows, advance)
            rows, notices, advance = made.batch, made.notices, lambda _: None
        info, payload = build_baseline(rows, options, self._bench(advance).compute)
        info = with_notices(info, notices)
        self._store.put_baseline(info, payload)
        return info

    def baselines(self) -> list[BaselineInfo]:
        return self._store.list_baselines()

    def delete_baseline(self, encoder: str, dataset: str) -> None:
        self._store.delete_baseline(encoder, dataset)

    @cached_property
    def _resolved_device(self) -> str:
        from embedgauge.engine.devices import resolve_devices

        return resolve_devices(self._device)[0]

    def _bench(self, advance: Advance) -> "JobContext":
        from embedgauge.jobs.context import JobContext

        compute = Compute(self._resolved_device, advance)
        return JobContext(compute, self.limits, self._settings.sensitivity)

    def _find_baseline(self, encoder: str, dataset: str) -> Any:
        from embedgauge.verdict.baseline import Baseline

        payload = self._store.find_baseline(encoder, dataset)
        return None if payload is None else Baseline.decode(payload)

    def _embed(self, rows: Inputs, advance: Advance) -> Embedded:
        return self._models.embed(
            self._model,
            rows.inputs,
            rows.labels,
            rows.ids,
            device=self._resolved_device,
            limits=self.limits,
            progress=advance,
        )
