"""Sees that every request gets one answer, one id, one count and one line in the log."""

import logging
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from embedgauge.errors import EmbedgaugeError
from embedgauge.exporter.monitor import Monitor
from embedgauge.server.logs import request_id
from embedgauge.server.metrics import ServiceMetrics
from embedgauge.server.problems import problem_response
from embedgauge.server.requests import BATCH_ROUTES, ClientLeftError

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499
_POLLED = {"/healthz", "/readyz", "/metrics"}


@dataclass(eq=False)
class _Answer:
    """A `send` that adds the request's id and remembers the status."""

    send: Send
    request_id: str
    status: int | None = None
    error: EmbedgaugeError | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id.encode())]
        await self.send(message)


@dataclass(frozen=True)
class AnswerMiddleware:
    app: ASGIApp
    metrics: ServiceMetrics
    monitor: Monitor
    # The methods of each known path.
    methods: Mapping[str, list[str]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, headers = time.perf_counter(), Headers(scope=scope)
        answer = _Answer(send, _id_of(headers))
        request_id.set(answer.request_id)
        try:
            await self.app(scope, receive, answer)
        except Exception as error:
            if isinstance(error, ClientLeftError):
                answer.status = _CLIENT_LEFT
            elif answer.status is None:
                answer.error = _as_known(error)
                response = problem_response(answer.error)
                if response.status_code == 405:
                    response.headers["Allow"] = ", ".join(self.methods[scope["path"]])
                if "expect" in headers:
                    # Whether a body will follow is now unknown.
                    response.headers["Connection"] = "close"
                await response(scope, receive, answer)
            _release_frames(error)
        self._account(scope, answer, time.perf_counter() - started)

    def _account(self, scope: Scope, answer: _Answer, seconds: float) -> None:
        """Only known routes and methods become labels. No detail is logged: it may quote data."""
        route = scope["path"] if scope["path"] in self.methods else "other"
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        status, error = answer.status or 500, answer.error
        self.metrics.count_request(route, method, status, seconds)
        if error and (method, route) in BATCH_ROUTES:
            self.monitor.count_refusal(error.encoder, error.code)
        level = logging.WARNING if status >= 500 else logging.INFO
        facts = {
            "method": method,
            "route": route,
            "status": status,
            "code": error and error.code,
            "encoder": error.encoder if error else scope["state"].get("encoder"),
            "verdict": scope["state"].get("verdict"),
            "seconds": round(seconds, 4),
            "client": scope["client"] and scope["client"][0],
        }
        routine = route in _POLLED and status != 401
        logger.log(logging.DEBUG if routine else level, "Request", extra=facts)


def _release_frames(error: BaseException | None) -> None:
    """An error's frames hold the body, in cycles that an idle server would never collect."""
    while error:
        error.__traceback__, error = None, error.__context__


def _id_of(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if re.fullmatch("[!-~]{1,128}", given) else uuid.uuid4().hex


def _as_known(error: Exception) -> EmbedgaugeError:
    if isinstance(error, EmbedgaugeError):
        return error
    logger.error("Unexpected error", exc_info=error)
    return EmbedgaugeError("the service failed; its log has the cause, under this X-Request-ID")
