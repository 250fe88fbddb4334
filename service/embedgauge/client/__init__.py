"""The HTTP client. It never imports torch."""

from embedgauge.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
