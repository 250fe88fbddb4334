"""Batches as request bodies, with every label and id kept exact."""

import base64
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.batch.labels import Label, read_column
from embedgauge.batch.limits import MIB
from embedgauge.errors import InvalidInputError
from embedgauge.wire.npz import NPZ_TYPE, encode_npz

_MOST_PADDING = 64 * MIB


@dataclass(frozen=True)
class Body:
    media_type: str
    content: bytes


def vectors_body(batch: Batch, candidate: Batch | None = None) -> Body:
    vectors = {"embeddings" if batch.partitions == 1 else "features": _squeezed(batch)}
    columns = _columns(batch)
    if candidate:
        vectors["candidate"] = _squeezed(candidate)
        columns |= _columns(candidate, "candidate_")
    if all(map(_fits_an_array, columns.values())):
        arrays = {name: column_array(column) for name, column in columns.items()}
        return Body(NPZ_TYPE, encode_npz(vectors | arrays))
    return _json_body({name: _as_base64(array) for name, array in vectors.items()} | columns)


def inputs_body(model: str, inputs: Any, labels: Any, ids: Any) -> Body:
    rows = input_rows(inputs)
    given = {"labels": labels, "ids": ids}
    columns = {
        name: read_column(name, column, len(rows))
        for name, column in given.items()
        if column is not None
    }
    return _json_body({"model": model, "inputs": rows, **columns})


def _squeezed(batch: Batch) -> NDArray[np.float32]:
    return batch.vectors[:, 0] if batch.partitions == 1 else batch.vectors


def _columns(batch: Batch, prefix: str = "") -> dict[str, list[Label]]:
    columns = {"labels": batch.labels and batch.labels.per_row(), "ids": batch.ids}
    return {prefix + name: column for name, column in columns.items() if column}


def _fits_an_array(column: list[Label]) -> bool:
    """numpy drops a text's final NULs, and pads every text to the longest at 4 bytes a letter."""
    texts = [label for label in column if isinstance(label, str)]
    padding = max(map(len, texts), default=0) * len(texts) - sum(map(len, texts))
    return 4 * padding <= _MOST_PADDING and not any(text.endswith("\0") for text in texts)


def column_array(column: list[Label]) -> NDArray[Any]:
    if type(column[0]) is not int:
        return np.array(column)
    # Left to itself numpy turns a mix of large integers into floats, which merges them.
    for dtype in (np.int64, np.uint64):
        with suppress(OverflowError):
            return np.array(column, dtype)
    return np.array([str(label) for label in column])


def _as_base64(array: NDArray[np.float32]) -> Any:
    if array.ndim > 1:
        return [_as_base64(row) for row in array]
    return base64.b64encode(array.astype("<f4").tobytes()).decode()


def input_rows(inputs: Any) -> list[Any]:
    if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):
        inputs = inputs.to_dict("records")
    elif isinstance(inputs, np.ndarray) and inputs.dtype.names:
        inputs = [dict(zip(inputs.dtype.names, row, strict=True)) for row in inputs.tolist()]
    elif hasattr(inputs, "tolist"):
        inputs = inputs.tolist()
    if not isinstance(inputs, list | tuple):
        raise InvalidInputError("inputs must be a list of texts, or of rows with named columns")
    return list(inputs)


def _json_body(fields: dict[str, Any]) -> Body:
    try:
        return Body("application/json", json.dumps(fields, default=_plain).encode())
    except TypeError as error:
        raise InvalidInputError(f"inputs cannot be sent as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"they hold a {type(value).__name__}; give text or numbers")
