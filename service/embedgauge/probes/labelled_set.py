"""The rows that a probe embeds. They are read for every run, so that a change is noticed."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from embedgauge.batch.labels import Label, Labels, as_text
from embedgauge.batch.limits import Limits
from embedgauge.encoders.inputs import read_table
from embedgauge.encoders.repository import ModelRepository
from embedgauge.errors import InvalidInputError
from embedgauge.files.inputs import read_inputs
from embedgauge.probes.spec import ProbeSpec


@dataclass(frozen=True, eq=False)
class LabelledSet:
    inputs: list[Any]
    labels: Labels
    ids: list[Label] | None
    fingerprint: str


def read_set(spec: ProbeSpec, models: ModelRepository, limits: Limits) -> LabelledSet:
    columns = None if spec.table.url else models.describe(spec.table.model).columns
    rows = read_inputs(spec.set_path, spec.layout, columns, limits)
    if rows.labels is None:
        raise InvalidInputError(f"{spec.set_path}: has no labels; name them with label_column")
    if columns:
        # A worker sees the set in slices, and could not say which of its rows is at fault.
        read_table(rows.inputs, columns)
    fingerprint = _fingerprint(rows.inputs, rows.labels)
    return LabelledSet(rows.inputs, Labels.of(rows.labels), rows.ids, fingerprint)


def _fingerprint(inputs: list[Any], labels: list[Label]) -> str:
    """Of the content alone, so that saving the same rows in another way changes nothing."""
    digest = hashlib.sha256()
    for row, label in zip(inputs, labels, strict=True):
        digest.update(json.dumps([row, as_text(label)], sort_keys=True).encode())
    return digest.hexdigest()
