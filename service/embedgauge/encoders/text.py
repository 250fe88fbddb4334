"""Text encoders: tokenize, run in batches of like length, pool."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from embedgauge.batch.limits import Limits
from embedgauge.encoders.graph import Graph, blame, fetch
from embedgauge.encoders.manifest import Pooling, TextManifest
from embedgauge.errors import InvalidInputError

# Small batches stay in a CPU's cache; a GPU needs large ones to be busy.
_TOKENS_PER_RUN = {"CPUExecutionProvider": 512, "CUDAExecutionProvider": 16_384}

Tokens = NDArray[np.int64]


class TextEncoder:
    def __init__(self, graph: Graph, manifest: TextManifest, path: Path, threads: int) -> None:
        graph.require_inputs(("input_ids",), ("attention_mask", "token_type_ids", "position_ids"))
        self.provider = graph.provider
        self._graph = graph
        self._manifest = manifest
        file = fetch(path, manifest, "tokenizer", manifest.tokenizer)
        with blame(path, "tokenizer"):
            self._encode = _load_tokenizer(file, threads)
        prefixes = [manifest.prefix_of(role) for role in (None, "query", "document")]
        if manifest.max_length <= (fixed := max(map(len, self._tokenize(prefixes, 1 << 20)))):
            raise graph.fault("max_length", f"must exceed the {fixed} prefix and special tokens")

    def encode(
        self, texts: list[str], limits: Limits, progress: Callable[[float], None]
    ) -> tuple[NDArray[np.float32], int]:
        tokens, truncated = self._tokenize_within_limit(texts)
        lengths = np.array([len(ids) for ids in tokens])
        if not lengths.all():
            raise InvalidInputError(f"inputs row {lengths.argmin()} has no tokens; leave it out")
        order, pieces, done = [], [], 0
        for rows in _batches(lengths, _TOKENS_PER_RUN[self.provider]):
            order.append(rows)
            pieces.append(self._encode_batch(np.stack([tokens[row] for row in rows])))
            limits.check_shape("inputs", len(texts), pieces[-1].shape[-1])
            done += len(rows) * lengths[rows[0]]
            progress(done / lengths.sum())
        vectors = np.concatenate(pieces)[np.argsort(np.concatenate(order))]
        return vectors[:, None], truncated

    def _tokenize(self, texts: list[str], longest: int) -> list[Tokens]:
        return [np.array(encoding.ids, np.int64) for encoding in self._encode(texts, longest)]

    def _tokenize_within_limit(self, texts: list[str]) -> tuple[list[Tokens], int]:
        """Each text's tokens, and how many were cut: those that can fill one token more."""
        limit = self._manifest.max_length
        tokens = self._tokenize(texts, limit + 1)
        truncated = [row for row, ids in enumerate(tokens) if len(ids) > limit]
        cut = self._tokenize([texts[row] for row in truncated], limit)
        for row, ids in zip(truncated, cut, strict=True):
            tokens[row] = ids
        return tokens, len(truncated)

    def _encode_batch(self, ids: Tokens) -> NDArray[np.float32]:
        states = self._graph.run(
            {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
                "position_ids": np.tile(np.arange(ids.shape[1]), (len(ids), 1)),
            }
        )
        pooling: Pooling = "none" if self._graph.pools_itself else self._manifest.pooling
        if states.shape[:-1] != (ids.shape[:1] if pooling == "none" else ids.shape):
            wanted = "(rows, dimensions)" if pooling == "none" else "(rows, tokens, dimensions)"
            raise self._graph.fault(
                "pooling", f"{pooling!r} needs an output shaped {wanted}, not {states.shape}"
            )
        return _POOLS[pooling](states)


def _load_tokenizer(file: Path, threads: int) -> Callable[[list[str], int], Iterable[Any]]:
    """From texts and the most tokens to their encodings, whatever the file says of padding."""
    # Untyped, since 1.0 changed the API, and transformers holds many hosts to the old one.
    library: Any = tokenizers
    tokenizer = library.Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):
        library.set_max_threads(threads)
        compiled = tokenizer.compile()
        return lambda texts, longest: compiled.encode_batch(
            texts, padding=None, truncation=library.Truncation(longest)
        )

    def encode(texts: list[str], longest: int) -> Iterable[Any]:
        tokenizer.enable_truncation(longest)
        # One at a time: the old encode_batch takes every core.
        return map(tokenizer.encode, texts)

    tokenizer.no_padding()
    return encode


# Copies, since a view would keep every token's state alive.
_POOLS: dict[Pooling, Callable[[NDArray[np.float32]], NDArray[np.float32]]] = {
    "mean": lambda states: states.mean(axis=1),
    "max": lambda states: states.max(axis=1),
    "cls": lambda states: states[:, 0].copy(),
    "last": lambda states: states[:, -1].copy(),
    "none": lambda states: states,
}


def _batches(lengths: NDArray[np.int64], budget: int) -> Iterator[NDArray[np.intp]]:
    """Rows of one length at a time, so that no work is spent on padding and none can leak in."""
    order = np.argsort(lengths, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        runs = -(-len(rows) * int(lengths[rows[0]]) // budget)
        yield from np.array_split(rows, min(runs, len(rows)))
