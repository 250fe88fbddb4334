"""All that differs between local processes and Ray actors."""

from typing import Protocol

from embedgauge.workers.config import Setup

HEARTBEAT_SECONDS = 0.5


class LinkError(Exception):
    """The worker is gone. With `retry`, its job is unlikely to have been the cause."""

    def __init__(self, reason: str, *, retry: bool = False) -> None:
        super().__init__(reason)
        self.retry = retry


class Link(Protocol):
    """The line to one worker. Once that is gone, every pending or later wait raises LinkError."""

    async def exchange(self, message: object) -> object:
        """Takes the front's turn and returns the worker's."""

    async def heartbeat(self) -> int | None:
        """Waits for the next sign of life, which is the GPU memory in use."""

    def interrupt(self, task: int) -> None:
        """Asks the worker to abandon its task of that number. They count from 1."""

    def kill(self) -> None: ...

    async def close(self) -> None:
        """Frees what is left of a killed worker. No other call may be pending."""


class Transport(Protocol):
    async def survey(self) -> list[Setup]:
        """The workers that there is room for now."""

    async def launch(self, setup: Setup) -> Link: ...

    async def close(self) -> None: ...
