"""Has a service do a command's work."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from embedgauge.batch import Batch
from embedgauge.batch.limits import Limits
from embedgauge.cli.backend import Scored
from embedgauge.cli.progress import Advance
from embedgauge.client import Client
from embedgauge.errors import ConfigError, EmbedgaugeError, InvalidOptionError, unknown_name
from embedgauge.files.inputs import Inputs
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.verdict import BaselineInfo


@dataclass
class RemoteBackend:
    client: Client
    limits: Limits
    model: str | None

    def model_columns(self) -> list[str] | None:
        offered = self.client.models()
        for broken in offered.broken:
            if broken.name == self.model:
                raise ConfigError(broken.detail)
        columns = {model.name: model.columns for model in offered.models}
        if self.model not in columns:
            raise InvalidOptionError(unknown_name("model", str(self.model), columns))
        return columns[self.model]

    def score(self, rows: Batch | Inputs, options: Options, advance: Advance) -> Scored:
        result = self.client.score(**self._body(rows), **_keywords(options))
        return Scored(result, rows if isinstance(rows, Batch) else None)

    def record_non_finite(self, options: Options) -> None:
        with suppress(EmbedgaugeError):
            self.client.score([[math.nan]], **_keywords(options))

    def compare(
        self, current: Batch, candidate: Batch, options: CompareOptions, advance: Advance
    ) -> Comparison:
        return self.client.compare(current, candidate, **_keywords(options))

    def set_baseline(
        self, rows: Batch | Inputs, options: Options, advance: Advance
    ) -> BaselineInfo:
        return self.client.set_baseline(**self._body(rows), **_keywords(options))

    def baselines(self) -> list[BaselineInfo]:
        return self.client.baselines()

    def delete_baseline(self, encoder: str, dataset: str) -> None:
        self.client.delete_baseline(encoder, dataset)

    def _body(self, rows: Batch | Inputs) -> dict[str, Any]:
        if isinstance(rows, Batch):
            return {"vectors": rows}
        return {"model": self.model, "inputs": rows.inputs, "labels": rows.labels, "ids": rows.ids}


def _keywords(options: Options) -> dict[str, Any]:
    return options.model_dump(exclude_unset=True)
