"""The rows that a probe embeds. They are read for every run, so that a change is noticed."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.labels import as_text
from embedgauge.batch.limits import Limits
from embedgauge.encoders.inputs import read_table
from embedgauge.encoders.repository import ModelRepository
from embedgauge.errors import InvalidInputError
from embedgauge.files.inputs import read_inputs
from embedgauge.files.search import SearchFiles, read_search
from embedgauge.jobs.job import Fields
from embedgauge.probes.spec import ProbeSpec

# By the name of a job's field: `features`, or `queries` and `corpus`.
Vectors = Mapping[str, NDArray[np.float32]]


@dataclass(frozen=True, eq=False)
class ProbeSet:
    # What to embed: `inputs`, or `queries` and `corpus`.
    inputs: dict[str, list[Any]]
    # The job's other fields: labels, ids or judgements.
    fields: Fields
    fingerprint: str

    def scoring(self, vectors: Vectors) -> Fields:
        return {**self.fields, **vectors}

    def comparing(self, earlier: Vectors, vectors: Vectors) -> Fields:
        """Both hold the same rows in the same order, so labelled rows need no ids."""
        if "features" in vectors:
            return {**self.fields, **earlier, "ids": None, "candidate": vectors["features"]}
        return {**self.fields, **earlier} | {f"candidate_{n}": vectors[n] for n in vectors}


def read_set(spec: ProbeSpec, models: ModelRepository, limits: Limits) -> ProbeSet:
    if spec.is_search:
        return _read_search(spec, limits)
    columns = None if spec.table.url else models.describe(spec.table.model).columns
    rows = read_inputs(spec.set_path, spec.layout, columns, limits)
    if rows.labels is None:
        raise InvalidInputError(f"{spec.set_path}: has no labels; name them with label_column")
    if columns:
        # A worker sees the set in slices, and could not say which of its rows is at fault.
        read_table(rows.inputs, columns)
    labels = (None if label is None else as_text(label) for label in rows.labels)
    return ProbeSet(
        {"inputs": rows.inputs},
        {"labels": rows.labels, "ids": rows.ids},
        _fingerprint(zip(rows.inputs, labels, strict=True)),
    )


def _read_search(spec: ProbeSpec, limits: Limits) -> ProbeSet:
    bundle, queries = (None, spec.set_path) if spec.corpus_path else (spec.set_path, None)
    files = SearchFiles(bundle, queries, spec.corpus_path, spec.qrels_path)
    fields = read_search(files, spec.layout, limits, texts=True).fields
    fingerprint = _fingerprint([name, fields[name]] for name in sorted(fields))
    return ProbeSet({name: fields.pop(name) for name in ("queries", "corpus")}, fields, fingerprint)


def _fingerprint(records: Iterable[Any]) -> str:
    """Of the content alone, so that saving the same rows in another way changes nothing."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record, sort_keys=True).encode())
    return digest.hexdigest()
