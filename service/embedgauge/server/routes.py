"""The routes. Their docstrings are their descriptions in the OpenAPI file."""

import asyncio

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import Field

from embedgauge.errors import (
    ConfigError,
    NoWorkerError,
    StorageError,
)
from embedgauge.jobs.job import Outcome
from embedgauge.server.openapi import BATCH_ERRORS, DELETE_ERRORS, batch_operation, query_parameters
from embedgauge.server.problems import problems
from embedgauge.server.requests import ClientLeftError, RouteQuery
from embedgauge.server.state import AppState
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.models import ModelList
from embedgauge.wire.options import Name
from embedgauge.wire.reply import Reply
from embedgauge.wire.result import ScoreResult
from embedgauge.wire.service import BaselineList, Health
from embedgauge.wire.verdict import BaselineInfo

router = APIRouter()


class BaselineQuery(RouteQuery):
    encoder: Name = Field("default", min_length=1, description="The baseline's encoder")
    dataset: Name = Field("default", min_length=1, description="The baseline's dataset")


class SeriesQuery(RouteQuery):
    encoder: Name = Field(min_length=1, description="The encoder whose series go")
    version: Name | None = Field(None, description="Only those of this version")
    dataset: Name | None = Field(None, description="Only those of this dataset")


@router.post(
    "/score",
    response_model=ScoreResult,
    responses=BATCH_ERRORS,
    openapi_extra=batch_operation("score"),
)
async def score(request: Request) -> Response:
    """Scores one batch, judges it against its baseline, and exports the result to /metrics."""
    outcome = await _run_job(request)
    assert isinstance(outcome.reply, ScoreResult)
    request.state.verdict = outcome.reply.verdict and outcome.reply.verdict.status
    key = request.headers.get("idempotency-key")
    return _json(await _parts(request).monitor.record(outcome.reply, outcome.options, key))


@router.post(
    "/compare",
    response_model=Comparison,
    responses=BATCH_ERRORS,
    openapi_extra=batch_operation("compare"),
)
async def compare(request: Request) -> Response:
    """Gates a candidate encoder against the current one on the same rows. Records nothing."""
    return _json((await _run_job(request)).reply)


@router.put(
    "/baselines",
    response_model=BaselineInfo,
    responses=BATCH_ERRORS,
    openapi_extra=batch_operation("baseline"),
)
async def set_baseline(request: Request) -> Response:
    """Makes a batch the baseline of its encoder and dataset, for every version."""
    outcome = await _run_job(request)
    assert isinstance(outcome.reply, BaselineInfo)
    assert outcome.baseline_payload is not None
    store = _parts(request).store
    await asyncio.to_thread(store.put_baseline, outcome.reply, outcome.baseline_payload)
    return _json(outcome.reply)


@router.get("/baselines", responses=problems(StorageError))
async def list_baselines(request: Request) -> BaselineList:
    """Every stored baseline."""
    return BaselineList(baselines=await asyncio.to_thread(_parts(request).store.list_baselines))


@router.delete(
    "/baselines",
    status_code=204,
    responses=DELETE_ERRORS,
    openapi_extra={"parameters": query_parameters(BaselineQuery)},
)
async def delete_baseline(request: Request) -> None:
    """Removes a baseline, and with it the verdict gauges of its encoder and dataset."""
    parts, query = _parts(request), BaselineQuery.of(request.scope)
    await asyncio.to_thread(parts.store.delete_baseline, query.encoder, query.dataset)
    await parts.monitor.forget_verdicts(query.encoder, query.dataset)


@router.delete(
    "/series",
    status_code=204,
    responses=DELETE_ERRORS,
    openapi_extra={"parameters": query_parameters(SeriesQuery)},
)
async def delete_series(request: Request) -> None:
    """Removes a retired encoder from /metrics, which ends its alerts. Its baselines stay."""
    query = SeriesQuery.of(request.scope)
    await _parts(request).monitor.delete(query.encoder, query.version, query.dataset)


@router.get("/models", responses=problems(ConfigError))
async def list_models(request: Request) -> ModelList:
    """The ONNX encoders that `model` and `inputs` can run in place of vectors."""
    return await asyncio.to_thread(_parts(request).models.list_models)


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def metrics(request: Request) -> Response:
    """Scores, verdicts and the service's health, for Prometheus."""
    service = _parts(request).metrics
    service.sample()
    text = await asyncio.to_thread(generate_latest, service.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/healthz")
async def liveness() -> Health:
    """Answers as long as the process does."""
    return Health()


@router.get("/readyz", responses=problems(NoWorkerError))
async def readiness(request: Request) -> Health:
    """Succeeds only while a worker is warm."""
    if not _parts(request).pool.status().ready:
        raise NoWorkerError("no worker is warm; they are starting, or the log says why they cannot")
    return Health()


def _parts(request: Request) -> AppState:
    parts: AppState = request.app.state.parts
    return parts


def _json(reply: Reply) -> Response:
    return Response(reply.model_dump_json(), media_type="application/json")


async def _run_job(request: Request) -> Outcome:
    """Drops the work if the client leaves, which by itself would not cancel a handler."""
    work = asyncio.ensure_future(_parts(request).pool.run(request.state.job))
    # The body has been read, so the only message left to receive is the disconnect.
    departure = asyncio.ensure_future(request.receive())
    try:
        done, _ = await asyncio.wait((work, departure), return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        departure.cancel()
    if work not in done:
        raise ClientLeftError
    outcome = work.result()
    request.state.encoder = outcome.options.encoder
    return outcome
