"""What lets a batch in: a place in the queue, then its headers, and only then its body."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import parse_qsl

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from embedgauge.errors import (
    DeadlineError,
    EmbedgaugeError,
    InvalidOptionError,
    QueueFullError,
    ShuttingDownError,
    TooLargeError,
    UndecodableError,
    UnsupportedMediaTypeError,
    UploadTimeoutError,
    quote,
)
from embedgauge.jobs.job import Job, Upload
from embedgauge.jobs.operations import OPERATIONS
from embedgauge.server.settings import Settings
from embedgauge.wire.options import Options


@dataclass(eq=False)
class Place:
    """One batch's share of the queue, from before its first byte until its answer."""

    timeout: asyncio.Timeout
    size: int = 0


class Queue:
    def __init__(self, max_jobs: int, max_bytes: int, deadline: float) -> None:
        self.max_jobs = max_jobs
        self.max_bytes = max_bytes
        self.bytes = 0
        self.draining = False
        self._deadline = deadline
        self._places: set[Place] = set()

    @property
    def jobs(self) -> int:
        return len(self._places)

    @asynccontextmanager
    async def admit(self, size: int) -> AsyncIterator[Place]:
        """Holds a place for the block, and cancels the block at the deadline."""
        if self.draining:
            raise _shutting_down()
        due = asyncio.get_running_loop().time() + self._deadline
        place = Place(asyncio.timeout_at(due))
        if self.jobs >= self.max_jobs:
            raise QueueFullError(f"{self.jobs:,} batches are in the queue; try again shortly")
        self.grow(place, size)
        self._places.add(place)
        try:
            async with place.timeout:
                yield place
        except TimeoutError:
            if not place.timeout.expired():
                raise
            if place.timeout.when() != due:
                raise _shutting_down() from None
            raise DeadlineError(
                f"the batch was not done within {self._deadline:g} s; "
                "send fewer rows, or raise --deadline"
            ) from None
        finally:
            self._places.remove(place)
            self.bytes -= place.size

    def grow(self, place: Place, size: int) -> None:
        """Makes the place hold at least `size` bytes. A chunked upload grows as it arrives."""
        extra = max(size - place.size, 0)
        if size > self.max_bytes:
            raise TooLargeError(
                f"the body is larger than the whole queue's {self.max_bytes:,} bytes; "
                "send smaller batches, or raise --max-queue-bytes"
            )
        if self.bytes + extra > self.max_bytes:
            raise QueueFullError(f"the queue holds {self.bytes:,} bytes; try again shortly")
        self.bytes += extra
        place.size += extra

    def drain(self, seconds: float) -> None:
        """Admits nothing more, and gives what is admitted that long at most."""
        self.draining = True
        end = asyncio.get_running_loop().time() + seconds
        for timeout in (place.timeout for place in self._places):
            if not timeout.expired():
                timeout.reschedule(min(timeout.when() or end, end))


def _shutting_down() -> ShuttingDownError:
    return ShuttingDownError("the service is stopping and did not score this batch; send it again")


class ClientLeftError(Exception):
    """Nobody is there to read an answer."""


def read_query(scope: Scope) -> dict[str, str]:
    """One text for each name. Only a list may be repeated with different values."""
    try:
        pairs = parse_qsl(scope["query_string"].decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise UndecodableError("the query is not UTF-8 text") from None
    query: dict[str, str] = {}
    for name, text in pairs:
        if query.setdefault(name, text) != text:
            if name not in ("scores", "ignore_labels"):
                raise InvalidOptionError(f"the query gives {quote(name)} twice; give it once")
            query[name] += f",{text}"
    return query


@asynccontextmanager
async def admit(
    name: str, scope: Scope, receive: Receive, queue: Queue, settings: Settings
) -> AsyncIterator[None]:
    """Hands the block a `Job` as `request.state.job`, and cancels the block at the deadline."""
    operation, query, headers = OPERATIONS[name], read_query(scope), Headers(scope=scope)
    try:
        options = operation.options.parse({}, query)
        scope["state"]["facts"] |= {name: query[name] for name in options.series if name in query}
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        size, gzipped = int(headers.get("content-length", 0)), _is_gzipped(headers)
        check_size = partial(operation.check_size, media_type, limits=settings.limits)
        check_size(size)
        async with queue.admit(size) as place:

            def make_room(size: int) -> None:
                check_size(size)
                queue.grow(place, size)

            upload = Upload(media_type, await _read_body(receive, make_room, settings), gzipped)
            scope["state"]["job"] = Job(name, upload, options)
            yield
    except EmbedgaugeError as error:
        if error.encoder is None and "encoder" in query:
            with suppress(InvalidOptionError):
                error.encoder = Options.parse({}, {"encoder": query["encoder"]}).encoder
        raise
    finally:
        # The scope lives as long as an idle connection does; the body must not.
        scope["state"].pop("job", None)


async def _read_body(
    receive: Receive, make_room: Callable[[int], None], settings: Settings
) -> bytearray:
    """Each chunk earns the time that the slowest rate would take, up to the timeout."""
    patience, rate = settings.upload_timeout, settings.min_upload_rate
    now = asyncio.get_running_loop().time
    body, due, more = bytearray(), now() + patience, True
    try:
        async with asyncio.timeout_at(due) as timeout:
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientLeftError
                chunk, more = message.get("body", b""), message.get("more_body", False)
                make_room(len(body) + len(chunk))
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
