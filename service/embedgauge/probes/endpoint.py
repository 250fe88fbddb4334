"""Embeds texts through a live endpoint, one request at a time."""

import asyncio
import json
import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import httpx2
import numpy as np
from numpy.typing import NDArray

from embedgauge.batch.limits import Limits
from embedgauge.batch.vectors import read_vectors
from embedgauge.errors import EndpointError, InvalidInputError, NonFiniteError, quote
from embedgauge.probes.apis import APIS, error_message, is_out_of_quota
from embedgauge.probes.spec import ProbeSpec
from embedgauge.wire.retry import retry_after

# How often each passing trouble is tried; None stands for no answer. Waits double from
# _FIRST_WAIT, so that nine tries outlast a rate limit that is counted by the minute.
_TRIES = {429: 9} | dict.fromkeys((None, 408, 500, 502, 503, 504), 3)
_FIRST_WAIT = 0.25
# How too large a batch is refused: by OpenAI, and by older and newer text-embeddings-inference.
_TOO_MANY = (400, 413, 422)
_CONNECT_SECONDS = 10
_BYTES_PER_NUMBER = 48


@dataclass(frozen=True)
class _Answer:
    status: int | None
    body: Any = None
    retry_after: float = 0


class Endpoint:
    def __init__(self, spec: ProbeSpec, limits: Limits) -> None:
        self._table = spec.table
        self._api = APIS[str(spec.table.api)]
        self._key = spec.api_key.get_secret_value() if spec.api_key else None
        self._limits = limits

    async def embed(self, texts: list[str], deadline: float) -> NDArray[np.float32]:
        """`deadline`, on the loop's clock, only rules out pointless waits: the caller holds it."""
        pieces: list[NDArray[np.float32]] = []
        done, size = 0, self._table.batch_size
        async with await asyncio.to_thread(self._open) as client:
            while done < len(texts):
                batch = texts[done : done + size]
                answer = await self._ask_patiently(client, batch, deadline)
                if answer.status in _TOO_MANY and len(batch) > 1:
                    size = len(batch) // 2
                    continue
                pieces.append(await asyncio.to_thread(self._read, answer, done, len(batch)))
                done += len(batch)
                if pieces[-1].shape[1] != pieces[0].shape[1]:
                    raise EndpointError("the vectors' length changed from one reply to the next")
                self._limits.check_shape("the endpoint's output", len(texts), pieces[0].shape[1])
        return np.concatenate(pieces)[:, None]

    def _open(self) -> httpx2.AsyncClient:
        """Redirects are not followed: the operator's file alone says where inputs and keys go."""
        return httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            follow_redirects=False,
        )

    async def _ask_patiently(
        self, client: httpx2.AsyncClient, texts: list[str], deadline: float
    ) -> _Answer:
        """The first answer that is not worth another try."""
        for tries in count(1):
            answer = await self._ask(client, texts)
            backoff = _FIRST_WAIT * 2 ** (tries - 1) * random.uniform(1, 1.25)
            wait = max(backoff, answer.retry_after)
            too_late = asyncio.get_running_loop().time() + wait >= deadline
            if tries >= _TRIES.get(answer.status, 1) or too_late or is_out_of_quota(answer.body):
                break
            await asyncio.sleep(wait)
        return answer

    async def _ask(self, client: httpx2.AsyncClient, texts: list[str]) -> _Answer:
        request = self._api.request(texts, self._table.model) | self._table.parameters
        most = len(texts) * self._limits.max_dimensions * _BYTES_PER_NUMBER
        most = min(most, self._limits.max_json_bytes)
        content = bytearray()
        try:
            async with client.stream("POST", str(self._table.url), json=request) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > most:
                        raise EndpointError(f"a reply ran past {most:,} bytes; lower batch_size")
        except httpx2.RequestError as error:
            return _Answer(None, {"message": f"{type(error).__name__}: {error}"})
        body = await asyncio.to_thread(_parse, content)
        return _Answer(
            response.status_code, body, retry_after(response.headers.get("Retry-After", ""))
        )

    def _read(self, answer: _Answer, first: int, rows: int) -> NDArray[np.float32]:
        inputs = f"input {first}" if rows == 1 else f"inputs {first} to {first + rows - 1}"
        try:
            if answer.status != 200:
                raise EndpointError(self._explain(answer))
            vectors = self._api.vectors(answer.body)
            if len(vectors) != rows:
                raise EndpointError(f"the reply holds {len(vectors):,} vectors")
            return read_vectors("the reply", vectors, 2, self._limits)
        except (EndpointError, InvalidInputError) as error:
            kind = NonFiniteError if isinstance(error, NonFiniteError) else EndpointError
            raise kind(f"for {inputs}, {error.detail}") from None

    def _explain(self, answer: _Answer) -> str:
        if answer.status in (401, 403):
            # OpenAI's message quotes a part of the key.
            return f"the endpoint answered {answer.status}; check the key that api_key_env names"
        message = error_message(answer.body)
        if self._key:
            message = message.replace(self._key, "[key]")
        what = f"answered {answer.status}" if answer.status else "did not answer"
        return f"the endpoint {what}" + (f": {quote(message, 200)}" if message else "")


def _parse(content: bytearray) -> Any:
    """None for anything but JSON, such as a proxy's error page."""
    with suppress(ValueError, RecursionError):
        return json.loads(content)
    return None
