"""One call's attempts: what to send, when to try again, and what the last reply means."""

import random
import uuid
from typing import Generic, TypeVar

import httpx2
from pydantic import ValidationError

from embedgauge.client.calls import Call
from embedgauge.errors import (
    DeadlineError,
    EmbedgaugeError,
    UnreachableError,
    kinds_by_code,
)
from embedgauge.wire.reply import Problem, retry_after

T = TypeVar("T")
Answer = httpx2.Response | httpx2.RequestError

# 502 is a proxy's word for a failed connection.
_TRANSIENT = {429, 502, 503}
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0
_LONGEST_RETRY_AFTER = 300.0


class Exchange(Generic[T]):
    def __init__(self, call: Call[T], http: httpx2.Client | httpx2.AsyncClient, retries: int):
        # One key for every attempt, by which the service counts the batch once.
        headers = {"Idempotency-Key": str(uuid.uuid4())} if call.method == "POST" else {}
        if call.body:
            headers["Content-Type"] = call.body.media_type
        self.request = http.build_request(
            call.method,
            call.path,
            params=call.query or None,
            headers=headers,
            content=call.body.content if call.body else None,
        )
        self._call = call
        self._service = http.base_url.copy_with(userinfo=b"")
        self._retries = retries if call.when_down is None else 0
        self._retried = 0
        self._reply_lost = False

    def pause_after(self, answer: Answer) -> float | None:
        """Seconds to wait before sending the request again; None where `answer` is final."""
        if self._retried >= self._retries or not _is_transient(answer):
            return None
        asked = (
            retry_after(answer.headers.get("Retry-After", ""))
            if isinstance(answer, httpx2.Response)
            else 0.0
        )
        if asked > _LONGEST_RETRY_AFTER:
            return None
        self._reply_lost |= isinstance(answer, httpx2.ReadError | httpx2.RemoteProtocolError)
        back_off = min(_FIRST_PAUSE * 2.0 ** min(self._retried, 16), _LONGEST_PAUSE)
        self._retried += 1
        # Jitter keeps clients that were refused together from returning together.
        return asked + back_off * random.uniform(0.5, 1.0)

    def result(self, answer: Answer) -> T:
        call = self._call
        if call.when_down is not None and (isinstance(answer, Exception) or _is_transient(answer)):
            return call.when_down
        if isinstance(answer, Exception):
            raise self._failure(answer) from answer
        # A deletion whose reply was lost finds nothing left when it is sent again.
        deleted = self._reply_lost and call.method == "DELETE" and answer.status_code == 404
        try:
            if answer.is_success or deleted:
                return call.read(answer.content)
            error = _error_of(Problem.model_validate_json(answer.content))
        except (ValidationError, UnicodeDecodeError):
            raise UnreachableError(
                f"{self._service} answered {answer.status_code} {answer.reason_phrase}, and not "
                "as embedgauge does; check the address and any proxy before it"
            ) from None
        raise error

    def _failure(self, error: httpx2.RequestError) -> EmbedgaugeError:
        if isinstance(error, httpx2.ReadTimeout):
            return DeadlineError(f"{self._service} did not answer within the client's timeout")
        return UnreachableError(
            f"cannot reach {self._service} ({str(error) or type(error).__name__}); "
            "check the address, and that `embedgauge serve` runs there"
        )


def _is_transient(answer: Answer) -> bool:
    if isinstance(answer, httpx2.Response):
        return answer.status_code in _TRANSIENT
    # After a read timeout the service is probably still at work on the batch.
    return isinstance(answer, httpx2.TransportError) and not isinstance(answer, httpx2.ReadTimeout)


def _error_of(problem: Problem) -> EmbedgaugeError:
    return kinds_by_code().get(problem.code, EmbedgaugeError)(problem.detail)
