"""Refuses a batch by its headers where it can, and only then reads its body, against the clock."""

import asyncio
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from embedgauge.errors import (
    EmbedgaugeError,
    UnsupportedMediaTypeError,
    UploadTimeoutError,
    quote,
)
from embedgauge.jobs.job import Job
from embedgauge.server.queue import Place, Queue
from embedgauge.server.requests import BATCH_ROUTES, ClientLeftError, read_query
from embedgauge.server.settings import Settings
from embedgauge.wire.body import check_body_size
from embedgauge.wire.options import CompareOptions, Options


@dataclass(frozen=True)
class AdmissionMiddleware:
    """Hands the route a `Job` as `request.state.job`, and cancels the route at the deadline."""

    app: ASGIApp
    queue: Queue
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = BATCH_ROUTES.get((scope["method"], scope["path"]))
        if kind is None:
            await self.app(scope, receive, send)
            return
        query, headers = read_query(scope), Headers(scope=scope)
        encoder = None
        try:
            if "encoder" in query:
                encoder = Options.parse({}, {"encoder": query["encoder"]}).encoder
            (CompareOptions if kind == "compare" else Options).parse({}, query)
            media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
            size, gzipped = int(headers.get("content-length", 0)), _is_gzipped(headers)
            check_body_size(media_type, size, self.settings.limits)
            async with self.queue.admit(size) as place:
                body = await self._upload(receive, media_type, place)
                scope["state"]["job"] = Job(kind, media_type, body, query, gzipped)
                await self.app(scope, receive, send)
        except EmbedgaugeError as error:
            error.encoder = error.encoder or encoder
            raise
        finally:
            # The scope lives as long as an idle connection does; the body must not.
            scope["state"].pop("job", None)

    async def _upload(self, receive: Receive, media_type: str, place: Place) -> bytearray:
        """Each chunk earns the time that the slowest rate would take, up to the timeout."""
        patience, rate = self.settings.upload_timeout, self.settings.min_upload_rate
        limits, now = self.settings.limits, asyncio.get_running_loop().time
        body, due, more = bytearray(), now() + patience, True
        try:
            async with asyncio.timeout_at(due) as timeout:
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientLeftError
                    chunk, more = message.get("body", b""), message.get("more_body", False)
                    check_body_size(media_type, len(body) + len(chunk), limits)
                    self.queue.grow(place, len(body) + len(chunk))
                    body += chunk
                    due = min(due + len(chunk) / rate, now() + patience)
                    timeout.reschedule(due)
        except TimeoutError:
            raise UploadTimeoutError(
                f"the upload stalled, or fell below {rate:,} bytes a second, "
                f"after {len(body):,} bytes; send it again"
            ) from None
        return body


def _is_gzipped(headers: Headers) -> bool:
    encoding = ",".join(headers.getlist("content-encoding")).lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        raise UnsupportedMediaTypeError(f"Content-Encoding is {quote(encoding)}; send gzip or none")
    return encoding.endswith("gzip")
