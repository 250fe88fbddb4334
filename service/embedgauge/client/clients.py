"""The blocking and the asyncio client: the same calls, and two ways to wait for them."""

import asyncio
import inspect
import os
import ssl
import time
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx2

from embedgauge.client import calls
from embedgauge.client.calls import Call
from embedgauge.client.exchange import Answer, Exchange
from embedgauge.errors import InvalidOptionError

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_URL = "http://localhost:8000"
# A little past the service's default deadline, so that its own answer arrives first.
DEFAULT_TIMEOUT = 330.0
_CONNECT_TIMEOUT = 5.0


def _blocking(describe: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    @wraps(describe)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.send(describe(*args, **kwargs))

    _sign_as_method(method)
    return method


def _awaitable(
    describe: Callable[P, Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(describe)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        # Checking and packing a large batch would stall the caller's event loop.
        return await self.send(await asyncio.to_thread(describe, *args, **kwargs))

    _sign_as_method(method)
    return method


def _sign_as_method(method: Any) -> None:
    """So that `help` and notebooks show every parameter, and what the method really returns."""
    described = inspect.signature(method)
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature(
        [own, *described.parameters.values()],
        return_annotation=described.return_annotation.__args__[0],
    )


class Client:
    """Talks to `embedgauge serve`. Threads may share one.

    `token` defaults to $EMBEDGAUGE_TOKEN. A call that meets 429, 503 or a failed connection is
    sent again up to `retries` times. `verify` takes an `ssl.SSLContext` for a private CA.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = 5,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        self._http = httpx2.Client(**_connection(url, token, timeout), verify=verify)
        self._retries = retries

    score = _blocking(calls.score)
    compare = _blocking(calls.compare)
    set_baseline = _blocking(calls.set_baseline)
    baselines = _blocking(calls.baselines)
    import_baseline = _blocking(calls.import_baseline)
    export_baseline = _blocking(calls.export_baseline)
    delete_baseline = _blocking(calls.delete_baseline)
    models = _blocking(calls.models)
    probes = _blocking(calls.probes)
    reset_probe = _blocking(calls.reset_probe)
    delete_series = _blocking(calls.delete_series)
    metrics = _blocking(calls.metrics)
    healthy = _blocking(calls.healthy)
    ready = _blocking(calls.ready)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, call: Call[T]) -> T:
        """Makes any call that `embedgauge.client.calls` describes."""
        exchange = Exchange(call, self._http, self._retries)
        while True:
            try:
                answer: Answer = self._http.send(exchange.request)
            except httpx2.RequestError as error:
                answer = error
            if (pause := exchange.pause_after(answer)) is None:
                return exchange.result(answer)
            time.sleep(pause)


class AsyncClient:
    """`Client` for asyncio: the same arguments and methods, awaited."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = 5,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        self._http = httpx2.AsyncClient(**_connection(url, token, timeout), verify=verify)
        self._retries = retries

    score = _awaitable(calls.score)
    compare = _awaitable(calls.compare)
    set_baseline = _awaitable(calls.set_baseline)
    baselines = _awaitable(calls.baselines)
    import_baseline = _awaitable(calls.import_baseline)
    export_baseline = _awaitable(calls.export_baseline)
    delete_baseline = _awaitable(calls.delete_baseline)
    models = _awaitable(calls.models)
    probes = _awaitable(calls.probes)
    reset_probe = _awaitable(calls.reset_probe)
    delete_series = _awaitable(calls.delete_series)
    metrics = _awaitable(calls.metrics)
    healthy = _awaitable(calls.healthy)
    ready = _awaitable(calls.ready)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def send(self, call: Call[T]) -> T:
        """Makes any call that `embedgauge.client.calls` describes."""
        exchange = Exchange(call, self._http, self._retries)
        while True:
            try:
                answer: Answer = await self._http.send(exchange.request)
            except httpx2.RequestError as error:
                answer = error
            if (pause := exchange.pause_after(answer)) is None:
                return exchange.result(answer)
            await asyncio.sleep(pause)


def _connection(url: str, token: str | None, timeout: float) -> dict[str, Any]:
    try:
        base = httpx2.URL(url)
    except httpx2.InvalidURL:
        base = httpx2.URL()
    if base.scheme not in ("http", "https") or not base.host or base.query:
        raise InvalidOptionError(f"url must be the service's address, such as {DEFAULT_URL}")
    token = (os.environ.get("EMBEDGAUGE_TOKEN", "") if token is None else token).strip()
    # Checked here, because the HTTP library's own complaint would print the token.
    if not (token.isascii() and token.isprintable()):
        raise InvalidOptionError("token must be one line of ASCII text")
    return {
        "base_url": base,
        "headers": {"Authorization": f"Bearer {token}"} if token else {},
        "timeout": httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
    }
