"""JSON text to a mapping: simdjson where it can, and never more objects than a batch needs."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import simdjson
from numpy.typing import NDArray

from embedgauge.batch.limits import MIB, Limits
from embedgauge.errors import InvalidInputError, TooLargeError, UndecodableError, quote

_MAX_DEPTH = 32
_MAX_KEYS = 256
_SCAN_BYTES = 1 << 18
# A parser that is kept saves a third of the time, but holds ten times its largest document.
_KEPT_PARSER = simdjson.Parser()
_KEPT_PARSER_BYTES = 16 * MIB


def count_containers(text: bytes | bytearray, limits: Limits) -> int:
    """How many arrays and objects there are. Refuses too many, or too deep, before parsing."""
    # With a candidate, each vector and each row of features can be an array twice over.
    most = 4 * limits.max_vectors + 100_000
    containers = depth = 0
    for brackets in _brackets_outside_strings(text):
        opens = (brackets | 0x20) == ord("{")
        depths = depth + np.cumsum(np.where(opens, 1, -1))
        containers, depth = containers + int(opens.sum()), int(depths[-1])
        if depths.max() > _MAX_DEPTH:
            raise TooLargeError(
                f"the JSON is nested more than {_MAX_DEPTH} deep; vectors need at most 3 levels"
            )
        if containers > most:
            raise TooLargeError(
                f"the JSON holds more arrays than {limits.max_vectors:,} vectors need, which is "
                "the limit; send a sample or smaller batches"
            )
        if depth < 0:
            break  # The parser will stop here too, and say where.
    return containers


def parse_object(text: bytes | bytearray) -> dict[str, Any]:
    """The top-level members. Arrays and objects among them may still be simdjson's proxies."""
    try:
        document = _parse_quickly(text)
    except ValueError:
        document = _parse_leniently(text)
    if not isinstance(document, dict | simdjson.Object):
        raise InvalidInputError('the body must be a JSON object, such as {"embeddings": [[…]]}')
    if len(document) > _MAX_KEYS:
        raise TooLargeError(f"the body has more than {_MAX_KEYS} keys; put the rows in embeddings")
    # A proxy's items() would convert every value.
    return _unique((key, document.get(key)) for key in document)


def _brackets_outside_strings(text: bytes | bytearray) -> Iterable[NDArray[np.uint8]]:
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(text, np.uint8)
    in_string = False
    for start in range(0, len(codes), _SCAN_BYTES):
        piece = codes[start : start + _SCAN_BYTES]
        folded = piece | 0x20  # Maps [ and ] onto { and }.
        marks = piece[(piece == ord('"')) | (folded == ord("{")) | (folded == ord("}"))]
        if marks.size:
            quotes = marks == ord('"')
            inside = np.logical_xor.accumulate(quotes) ^ in_string
            in_string = bool(inside[-1])
            if (brackets := marks[~(inside | quotes)]).size:
                yield brackets


def _parse_quickly(text: bytes | bytearray) -> Any:
    if len(text) <= _KEPT_PARSER_BYTES:
        with suppress(RuntimeError):  # A traceback can keep the last document alive.
            return _KEPT_PARSER.parse(text)
    try:
        return simdjson.Parser().parse(text)
    except RuntimeError as error:
        raise ValueError from error


def _parse_leniently(text: bytes | bytearray) -> Any:
    """Python's parser also reads NaN, Infinity and huge integers, and says where text breaks."""
    try:
        return json.loads(text.decode("utf-8-sig"), object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UndecodableError(
            f"the body is not JSON: {error.msg.removesuffix(' at')} at {place}"
        ) from None
    except UnicodeError:
        raise UndecodableError(
            "the body is not UTF-8 text; for an npz, send Content-Type: application/x-npz"
        ) from None
    except InvalidInputError:
        raise
    except ValueError:
        raise TooLargeError("the body holds an integer of thousands of digits") from None


def _unique(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys counts, so neither does."""
    unique: dict[str, Any] = {}
    for key, value in members:
        if key in unique:
            raise InvalidInputError(f"the body gives {quote(key)} twice; give it once")
        unique[key] = value
    return unique
