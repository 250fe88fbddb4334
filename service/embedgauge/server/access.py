"""Bearer tokens, checked before anything else of a request is read."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from embedgauge.errors import ConfigError, ForbiddenError, UnauthorizedError
from embedgauge.server.router import Role
from embedgauge.server.settings import Settings


@dataclass(frozen=True)
class Tokens:
    """Only digests are kept: they are of one length, and worthless in a log or a traceback."""

    scorers: list[bytes] = field(default_factory=list)
    admins: list[bytes] = field(default_factory=list)
    guard_metrics: bool = False

    @classmethod
    def load(cls, settings: Settings, environment: Mapping[str, str]) -> Self:
        tokens = cls(
            _read("EMBEDGAUGE_TOKEN", environment, settings.token_file),
            _read("EMBEDGAUGE_ADMIN_TOKEN", environment, settings.admin_token_file),
            settings.guard_metrics,
        )
        if settings.guard_metrics and not tokens:
            raise ConfigError("--guard-metrics needs a token; set EMBEDGAUGE_TOKEN")
        return tokens

    def __bool__(self) -> bool:
        return bool(self.scorers or self.admins)

    def is_open(self, role: Role) -> bool:
        return not self or role == "anyone" or (role == "scraper" and not self.guard_metrics)

    def check(self, authorization: str, role: Role) -> None:
        if self.is_open(role):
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
