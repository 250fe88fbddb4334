"""Tells you whether a deployed encoder got worse."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from embedgauge.api import compare, score
    from embedgauge.client import AsyncClient, Client
    from embedgauge.errors import EmbedgaugeError
    from embedgauge.wire.comparison import Comparison
    from embedgauge.wire.result import ScoreResult

__all__ = [
    "AsyncClient",
    "Client",
    "Comparison",
    "EmbedgaugeError",
    "ScoreResult",
    "compare",
    "score",
]

# Imported on first use, so that the client and the command line start without torch.
_HOMES = {
    "AsyncClient": "client",
    "Client": "client",
    "Comparison": "wire.comparison",
    "EmbedgaugeError": "errors",
    "ScoreResult": "wire.result",
    "compare": "api",
    "score": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'embedgauge' has no attribute {name!r}")
    return getattr(import_module(f"embedgauge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
