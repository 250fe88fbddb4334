"""Where a command's work is done: in this process, or by a service."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from embedgauge.batch import Batch
from embedgauge.batch.limits import Limits
from embedgauge.cli.flags import flag_of, given_flags
from embedgauge.cli.progress import Advance
from embedgauge.errors import InvalidOptionError
from embedgauge.files.inputs import Inputs
from embedgauge.server.settings import Settings, variable_of
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.result import ScoreResult
from embedgauge.wire.verdict import BaselineInfo

_LOCAL_FLAGS = ("state", "models", "false_alarm_rate", "smallest_drop")
_SHARED_SETTINGS = (*_LOCAL_FLAGS, *Limits.__dataclass_fields__)


@dataclass(frozen=True)
class Scored:
    result: ScoreResult
    # None where the vectors were made, and stayed, in a service.
    batch: Batch | None


class Backend(Protocol):
    """`Inputs` go through the model that the command names."""

    limits: Limits

    def model_columns(self) -> list[str] | None:
        """The columns that the model reads, or None if it reads text."""

    def score(self, rows: Batch | Inputs, options: Options, advance: Advance) -> Scored: ...

    def record_non_finite(self, options: Options) -> None:
        """Says that this encoder's file was refused for NaN, for whoever alerts on that."""

    def compare(
        self, current: Batch, candidate: Batch, options: CompareOptions, advance: Advance
    ) -> Comparison: ...

    def set_baseline(
        self, rows: Batch | Inputs, options: Options, advance: Advance
    ) -> BaselineInfo: ...

    def baselines(self) -> list[BaselineInfo]: ...

    def delete_baseline(self, encoder: str, dataset: str) -> None: ...


def settings_of(arguments: argparse.Namespace) -> Settings:
    """The variables that set a service's limits and folders hold for this process too."""
    variables = {name: os.environ.get(name, "") for name in map(variable_of, _SHARED_SETTINGS)}
    return Settings.load(given_flags(arguments, _LOCAL_FLAGS), variables)


@contextmanager
def open_backend(arguments: argparse.Namespace, *, admin: bool = False) -> Iterator[Backend]:
    settings = settings_of(arguments)
    model = getattr(arguments, "model", None)
    if model is None and getattr(arguments, "input_column", None):
        raise InvalidOptionError("--input-column needs --model, to make the vectors")
    if arguments.url is None:
        from embedgauge.cli.local import LocalBackend
        from embedgauge.storage.store import Store

        if model is not None and settings.models is None:
            raise InvalidOptionError("--model needs --models DIR, or the --url of a service")
        with Store(settings.state) as store:
            yield LocalBackend(settings, store, getattr(arguments, "device", None) or "auto", model)
        return

    from embedgauge.cli.remote import RemoteBackend
    from embedgauge.client import Client

    for name in given_flags(arguments, (*_LOCAL_FLAGS, "device")):
        raise InvalidOptionError(f"{flag_of(name)} cannot go with --url: the service has its own")
    tokens = [os.environ.get(name) for name in ("EMBEDGAUGE_TOKEN", "EMBEDGAUGE_ADMIN_TOKEN")]
    token = next(filter(None, reversed(tokens) if admin else tokens), None)
    with Client(arguments.url, token=token) as client:
        yield RemoteBackend(client, settings.limits, model)
