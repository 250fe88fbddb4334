"""The HTTP client. It never imports torch."""

from embedgauge.client.clients import AsyncClient, Client
from embedgauge.client.recorder import Recorder

__all__ = ["AsyncClient", "Client", "Recorder"]
