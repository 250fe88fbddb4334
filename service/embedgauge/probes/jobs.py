"""A probe's work, done by the pool as ordinary jobs."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from embedgauge.batch import Batch
from embedgauge.jobs.job import Job, Outcome
from embedgauge.probes.verdict import LEADING_SCORE
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.encode import Body, inputs_body, vectors_body
from embedgauge.wire.models import Provenance, truncation_notices
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.reply import Notice
from embedgauge.wire.result import ScoreResult
from embedgauge.workers.pool import Pool

_ROWS_PER_JOB = 256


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
            body = inputs_body(model, inputs[start : start + _ROWS_PER_JOB], None, None)
            outcomes.append(await self._run("embed", body, {}))
        made = [cast(Provenance, outcome.reply) for outcome in outcomes]
        return Embedding(
            np.concatenate([np.asarray(outcome.vectors) for outcome in outcomes]),
            ",".join(sorted({part.provider for part in made})),
            tuple(truncation_notices(sum(part.truncated for part in made), len(inputs))),
        )

    async def score(self, batch: Batch, options: Options) -> ScoreResult:
        body = await asyncio.to_thread(vectors_body, batch)
        asked = options.model_dump(include=set(Options.model_fields))
        return cast(ScoreResult, (await self._run("score", body, asked)).reply)

    async def compare(
        self, earlier: NDArray[np.float32], batch: Batch, options: CompareOptions
    ) -> Comparison:
        """`earlier` holds the same rows in the same order, so ids play no part."""
        body = await asyncio.to_thread(
            vectors_body, Batch(earlier, batch.labels), Batch(batch.vectors)
        )
        asked = options.model_dump() | {"scores": LEADING_SCORE, "explain": False}
        return cast(Comparison, (await self._run("compare", body, asked)).reply)

    async def _run(
        self, kind: Literal["embed", "score", "compare"], body: Body, options: Mapping[str, Any]
    ) -> Outcome:
        async with self._turn:
            return await self._pool.run(Job(kind, body.media_type, body.content, _query(options)))


def _query(options: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: ",".join(value) if isinstance(value, tuple) else str(value)
        for name, value in options.items()
        if value is not None
    }
