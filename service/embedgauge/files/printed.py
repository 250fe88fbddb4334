"""A whole vector in one cell of text, as Python, numpy, torch or a database prints it."""

import base64
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from embedgauge.errors import quote
from embedgauge.files.table import CellError

_VALUE = r"(?:[+-]?(?:\d|\.\d|nan|inf)[\w.+-]*)"
# A lone number in round brackets is an accountant's negative, not a vector.
_OPENING = re.compile(
    rf"(?:(?:array|tensor)\()?[\[({{][\s\[]*(?:np\.\w+\({_VALUE}\)|{_VALUE}(?:[\s;\]]|,(?!\d+\)$)))"
)
_DECIMAL = r"[+-]?\d+\.\d+(?:[eE][+-]?\d+)?"
_BARE = re.compile(rf"{_DECIMAL}(?:[ ,;]+{_DECIMAL})+")
_WRAPPED = re.compile(r"(?:array|tensor)\((\[.*\])(?:,[^\]]*)?\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w{1,12}\(([^()]{1,40})\)")
_BETWEEN_PARTITIONS = re.compile(r"\][\s,]*\[")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{6,}={0,2}")
_BRACKETS = {"[]", "()", "{}"}


def looks_printed(cell: str) -> bool:
    return bool((_OPENING.match(cell) and cell.endswith(("]", ")", "}"))) or _BARE.fullmatch(cell))


def parse_printed(row: int, cell: str) -> list[Any] | NDArray[Any]:
    text = cell.strip()
    if "..." in text or "…" in text:
        raise CellError(
            row, 'was cut short with "..." when it was printed; save .tolist(), or use Parquet'
        )
    try:
        return _parse(text)
    except ValueError:
        raise CellError(row, f"is not a vector of numbers: {quote(cell)}") from None


def _parse(text: str) -> list[Any] | NDArray[Any]:
    if _BASE64.fullmatch(text) and not text.isdigit():
        return np.frombuffer(base64.b64decode(text), "<f4")
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1]
    if "np." in text:
        text = _NUMPY_SCALAR.sub(r"\1", text)
    bracketed = text[:1] + text[-1:] in _BRACKETS
    inner = text[1:-1].strip() if bracketed else text
    if inner[:1] + inner[-1:] == "[]":
        return [_parse_flat(part) for part in _BETWEEN_PARTITIONS.split(inner[1:-1])]
    numbers = _parse_flat(inner)
    if len(numbers) < 2 and not bracketed:
        raise ValueError(text)
    return numbers


def _parse_flat(text: str) -> list[Any]:
    if ";" in text:
        return [float(value.replace(",", ".")) for value in text.split(";")]
    if "," not in text:
        return [float(value) for value in text.split()]
    if "." not in text and ", " in text and re.search(r"\d,\d", text):
        raise ValueError("decimal commas cannot be told from the commas between values")
    try:
        numbers: list[Any] = from_json(f"[{text}]")  # several times as fast as float()
    except ValueError:
        return [float(value) for value in text.split(",")]
    return numbers
