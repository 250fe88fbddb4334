"""What a worker does with a job: decode it, check it, and hand it to the right evaluation."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from embedgauge.batch import Batch, choose_vectors, make_batch
from embedgauge.encoders.repository import Embedded
from embedgauge.errors import EmbedgaugeError, InvalidInputError
from embedgauge.evaluate.baseline import build_baseline
from embedgauge.evaluate.compare import compare_batches
from embedgauge.evaluate.job import Job, Outcome
from embedgauge.evaluate.scoring import score_batch
from embedgauge.evaluate.workbench import Workbench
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


def run_job(job: Job, bench: Workbench) -> Outcome:
    body: Body = {}
    try:
        body = open_body(job.media_type, job.body, bench.limits, gzipped=job.gzipped)
        return _RUNNERS[job.kind](body, job.query, bench)
    except EmbedgaugeError as error:
        error.encoder = _encoder_of(body, job.query)
        raise


def _score(body: Body, query: Mapping[str, str], bench: Workbench) -> Outcome:
    started = time.perf_counter()
    options = read_options(Options, body, query, BATCH_FIELDS)
    given = _read_batch(body, bench)
    result = score_batch(given.batch, options, bench)
    seconds = round(time.perf_counter() - started, 6)
    return Outcome(
        with_notices(result, given.notices, provider=given.provider, seconds=seconds), options
    )


def _baseline(body: Body, query: Mapping[str, str], bench: Workbench) -> Outcome:
    options = read_options(Options, body, query, BATCH_FIELDS)
    given = _read_batch(body, bench)
    info, payload = build_baseline(given.batch, options, bench)
    return Outcome(with_notices(info, given.notices), options, baseline_payload=payload)


def _compare(body: Body, query: Mapping[str, str], bench: Workbench) -> Outcome:
    options = read_options(CompareOptions, body, query, COMPARE_FIELDS)
    if (vectors := body.get("candidate")) is None:
        raise InvalidInputError("candidate is missing; give the same rows from the other encoder")
    labels, ids = body.get("candidate_labels"), body.get("candidate_ids")
    candidate = make_batch(vectors, labels, ids, field="candidate", limits=bench.limits)
    current = _read_batch(body, bench)
    comparison = compare_batches(current.batch, candidate, options, bench)
    return Outcome(with_notices(comparison, current.notices), options)


def _embed(body: Body, query: Mapping[str, str], bench: Workbench) -> Outcome:
    made = _run_model(bench, body["model"], body["inputs"])
    provenance = Provenance(provider=made.provider, truncated=made.truncated)
    return Outcome(provenance, Options(), vectors=made.batch.vectors)


_RUNNERS: dict[str, Callable[[Body, Mapping[str, str], Workbench], Outcome]] = {
    "score": _score,
    "baseline": _baseline,
    "compare": _compare,
    "embed": _embed,
}


def _read_batch(body: Body, bench: Workbench) -> _Given:
    name, source = choose_vectors(
        **{name: body.get(name) for name in ("embeddings", "features", "inputs")}
    )
    model, labels, ids = body.get("model"), body.get("labels"), body.get("ids")
    if (model is None) == (name == "inputs"):
        raise InvalidInputError("model and inputs go together, in place of vectors")
    if model is None:
        return _Given(make_batch(source, labels, ids, field=name, limits=bench.limits))
    made = _run_model(bench, model, source, labels, ids)
    return _Given(made.batch, made.notices, made.provider)


def _run_model(bench: Workbench, *fields: Any) -> Embedded:
    return bench.models.embed(
        *fields, device=bench.device, limits=bench.limits, progress=bench.progress
    )


def _encoder_of(body: Body, query: Mapping[str, str]) -> str | None:
    """Whose batch was refused, where the request says so in a valid way."""
    with suppress(EmbedgaugeError):
        if "encoder" in query:
            return Options.parse({}, {"encoder": query["encoder"]}).encoder
        if body:
            return Options.parse({"encoder": body.get("encoder", "default")}).encoder
    return None
