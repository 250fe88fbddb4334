"""Bearer tokens, checked before anything else of a request is read."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from embedgauge.errors import ConfigError, ForbiddenError, UnauthorizedError
from embedgauge.server.settings import Settings

Role = Literal["anyone", "scorer", "admin"]

_OPEN_PATHS = {"/", "/healthz", "/readyz", "/docs", "/openapi.json"}


def role_needed(method: str, path: str, *, guard_metrics: bool) -> Role:
    """By method, so that a route added later is guarded without anyone remembering to."""
    if path in _OPEN_PATHS or (path == "/metrics" and not guard_metrics):
        return "anyone"
    return "admin" if method in ("PUT", "DELETE") else "scorer"


@dataclass(frozen=True)
class Tokens:
    """Only digests are kept: they are of one length, and worthless in a log or a traceback."""

    scorers: list[bytes] = field(default_factory=list)
    admins: list[bytes] = field(default_factory=list)

    @classmethod
    def load(cls, settings: Settings, environment: Mapping[str, str]) -> Self:
        tokens = cls(
            _read("EMBEDGAUGE_TOKEN", environment, settings.token_file),
            _read("EMBEDGAUGE_ADMIN_TOKEN", environment, settings.admin_token_file),
        )
        if settings.guard_metrics and not tokens:
            raise ConfigError("--guard-metrics needs a token; set EMBEDGAUGE_TOKEN")
        return tokens

    def __bool__(self) -> bool:
        return bool(self.scorers or self.admins)

    def check(self, authorization: str, role: Role) -> None:
        if not self or role == "anyone":
            return
        scheme, _, token = authorization.partition(" ")
        digest = _digest(token.strip())
        is_scorer, is_admin = (
            sum(hmac.compare_digest(digest, known) for known in group)
            for group in (self.scorers, self.admins)
        )
        if scheme.lower() != "bearer" or not (is_scorer or is_admin):
            fault = "is not one of this service's" if authorization else "is missing"
            raise UnauthorizedError(f"the token {fault}; send Authorization: Bearer TOKEN")
        if role == "admin" and not is_admin:
            raise ForbiddenError(
                "this token may only score and read; send the service's EMBEDGAUGE_ADMIN_TOKEN"
            )


@dataclass(frozen=True)
class AccessMiddleware:
    app: ASGIApp
    tokens: Tokens
    guard_metrics: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        role = role_needed(scope["method"], scope["path"], guard_metrics=self.guard_metrics)
        self.tokens.check(Headers(scope=scope).get("authorization", ""), role)
        await self.app(scope, receive, send)


def _read(variable: str, environment: Mapping[str, str], file: Path | None) -> list[bytes]:
    sources = {variable: environment[variable]} if environment.get(variable) else {}
    if file:
        sources[str(file)] = file.read_text("utf-8-sig", "replace")
    digests: list[bytes] = []
    for source, text in sources.items():
        tokens = [line.strip() for line in text.splitlines() if line.strip()]
        if not tokens or not all(re.fullmatch("[!-~]+", token) for token in tokens):
            raise ConfigError(f"{source} must hold one token a line, in ASCII without spaces")
        digests += map(_digest, tokens)
    return digests


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
