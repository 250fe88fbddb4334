"""What the front reads of a request before its body."""

from typing import Literal, Self
from urllib.parse import parse_qsl

from starlette.types import Scope

from embedgauge.errors import InvalidOptionError, UndecodableError, quote
from embedgauge.wire.options import OptionSet

BATCH_ROUTES: dict[tuple[str, str], Literal["score", "baseline", "compare"]] = {
    ("POST", "/score"): "score",
    ("PUT", "/baselines"): "baseline",
    ("POST", "/compare"): "compare",
}


class ClientLeftError(Exception):
    """Nobody is there to read an answer."""


class RouteQuery(OptionSet):
    """The query of a route that takes no batch. FastAPI's own would let unknown names pass."""

    @classmethod
    def of(cls, scope: Scope) -> Self:
        return cls._check(read_query(scope), strict=False)


def read_query(scope: Scope) -> dict[str, str]:
    """One text for each name. Only `scores` may be repeated with different values."""
    try:
        pairs = parse_qsl(scope["query_string"].decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise UndecodableError("the query is not UTF-8 text") from None
    query: dict[str, str] = {}
    for name, text in pairs:
        if query.setdefault(name, text) != text:
            if name != "scores":
                raise InvalidOptionError(f"the query gives {quote(name)} twice; give it once")
            query[name] += f",{text}"
    return query
