"""What a worker does with a job: decode it, check it, and hand it to the right evaluation."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from embedgauge.batch import Batch, choose_vectors, make_batch
from embedgauge.compare.gate import compare_batches
from embedgauge.encoders.repository import Embedded
from embedgauge.errors import EmbedgaugeError, InvalidInputError
from embedgauge.jobs.context import JobContext
from embedgauge.jobs.job import Job, Outcome
from embedgauge.jobs.scoring import score_batch
from embedgauge.verdict.build import build_baseline
from embedgauge.wire.body import open_body, read_options
from embedgauge.wire.fields import BATCH_FIELDS, COMPARE_FIELDS
from embedgauge.wire.models import Provenance
from embedgauge.wire.options import CompareOptions, Options
from embedgauge.wire.reply import Notice, with_notices

Body = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class _Given:
    """A batch, and what a model said while it made the vectors."""

    batch: Batch
    notices: list[Notice] = field(default_factory=list)
    provider: str | None = None


def run_job(job: Job, context: JobContext) -> Outcome:
    body: Body = {}
    try:
        body = open_body(job.media_type, job.body, context.limits, gzipped=job.gzipped)
        return _RUNNERS[job.kind](body, job.query, context)
    except EmbedgaugeError as error:
        error.encoder = _encoder_of(body, job.query)
        raise


def _score(body: Body, query: Mapping[str, str], context: JobContext) -> Outcome:
    started = time.perf_counter()
    options = read_options(Options, body, query, BATCH_FIELDS)
    given = _read_batch(body, context)
    result = score_batch(given.batch, options, context)
    seconds = round(time.perf_counter() - started, 6)
    return Outcome(
        with_notices(result, given.notices, provider=given.provider, seconds=seconds), options
    )


def _baseline(body: Body, query: Mapping[str, str], context: JobContext) -> Outcome:
    options = read_options(Options, body, query, BATCH_FIELDS)
    given = _read_batch(body, context)
    info, payload = build_baseline(given.batch, options, context.compute)
    return Outcome(with_notices(info, given.notices), options, baseline_payload=payload)


def _compare(body: Body, query: Mapping[str, str], context: JobContext) -> Outcome:
    options = read_options(CompareOptions, body, query, COMPARE_FIELDS)
    if (vectors := body.get("candidate")) is None:
        raise InvalidInputError("candidate is missing; give the same rows from the other encoder")
    labels, ids = body.get("candidate_labels"), body.get("candidate_ids")
    candidate = make_batch(vectors, labels, ids, field="candidate", limits=context.limits)
    current = _read_batch(body, context)
    for batch in (current.batch, candidate):
        context.limits.check_k(options.k, batch.rows * batch.partitions)
    comparison = compare_batches(current.batch, candidate, options, context.compute)
    return Outcome(with_notices(comparison, current.notices), options)


def _embed(body: Body, query: Mapping[str, str], context: JobContext) -> Outcome:
    made = _run_model(context, body["model"], body["inputs"])
    provenance = Provenance(provider=made.provider, truncated=made.truncated)
    return Outcome(provenance, Options(), vectors=made.batch.vectors)


_RUNNERS: dict[str, Callable[[Body, Mapping[str, str], JobContext], Outcome]] = {
    "score": _score,
    "baseline": _baseline,
    "compare": _compare,
    "embed": _embed,
}


def _read_batch(body: Body, context: JobContext) -> _Given:
    name, source = choose_vectors(
        **{name: body.get(name) for name in ("embeddings", "features", "inputs")}
    )
    model, labels, ids = body.get("model"), body.get("labels"), body.get("ids")
    if (model is None) == (name == "inputs"):
        raise InvalidInputError("model and inputs go together, in place of vectors")
    if model is None:
        return _Given(make_batch(source, labels, ids, field=name, limits=context.limits))
    made = _run_model(context, model, source, labels, ids)
    return _Given(made.batch, made.notices, made.provider)


def _run_model(context: JobContext, *fields: Any) -> Embedded:
    return context.models.embed(
        *fields,
        device=context.compute.device,
        limits=context.limits,
        progress=context.compute.progress,
    )


def _encoder_of(body: Body, query: Mapping[str, str]) -> str | None:
    """Whose batch was refused, where the request says so in a valid way."""
    with suppress(EmbedgaugeError):
        if "encoder" in query:
            return Options.parse({}, {"encoder": query["encoder"]}).encoder
        if body:
            return Options.parse({"encoder": body.get("encoder", "default")}).encoder
    return None
