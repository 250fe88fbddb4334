"""A probe's work, done by the pool as ordinary jobs."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from embedgauge.evaluate.job import Job, Outcome
from embedgauge.server.probes.verdict import LEADING_SCORE
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.models import Provenance, truncation_notices
from embedgauge.wire.npz import NPZ_TYPE, encode_npz
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.reply import Notice
from embedgauge.wire.result import ScoreResult
from embedgauge.workers.pool import Pool

_ROWS_PER_JOB = 256

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Embedding:
    """`vectors` is (rows, partitions, dimensions)."""

    vectors: NDArray[np.float32]
    provider: str | None = None
    notices: tuple[Notice, ...] = ()


class Jobs:
    """All probes together have one short job in the pool at a time, so requests get their turn."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._turn = asyncio.Lock()

    async def embed(self, model: str, inputs: list[Any]) -> Embedding:
        outcomes = []
        for start in range(0, len(inputs), _ROWS_PER_JOB):
            body = json.dumps({"model": model, "inputs": inputs[start : start + _ROWS_PER_JOB]})
            outcomes.append(await self._run(Job("embed", "application/json", body.encode(), {})))
        made = [cast(Provenance, outcome.reply) for outcome in outcomes]
        return Embedding(
            np.concatenate([np.asarray(outcome.vectors) for outcome in outcomes]),
            ",".join(sorted({part.provider for part in made})),
            tuple(truncation_notices(sum(part.truncated for part in made), len(inputs))),
        )

    async def score(self, arrays: Arrays, options: Options) -> ScoreResult:
        query = _query(options.model_dump(include=set(Options.model_fields)))
        body = await asyncio.to_thread(encode_npz, arrays)
        return cast(ScoreResult, (await self._run(Job("score", NPZ_TYPE, body, query))).reply)

    async def compare(self, arrays: Arrays, options: CompareOptions) -> Comparison:
        query = _query(options.model_dump() | {"scores": LEADING_SCORE, "explain": False})
        body = await asyncio.to_thread(encode_npz, arrays)
        return cast(Comparison, (await self._run(Job("compare", NPZ_TYPE, body, query))).reply)

    async def _run(self, job: Job) -> Outcome:
        async with self._turn:
            return await self._pool.run(job)


def _query(options: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: ",".join(value) if isinstance(value, tuple) else str(value)
        for name, value in options.items()
        if value is not None
    }
