"""The body of a Ray actor: the same runner as a local worker's, behind three methods."""

import os
import threading
import time
from queue import SimpleQueue

import ray

from embedgauge.workers.link import HEARTBEAT_SECONDS
from embedgauge.workers.runner import Runner


class Actor:
    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self._inbox: SimpleQueue[object] = SimpleQueue()
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._runner = Runner(self._outbox.put, self._inbox.get, publish=ray.put, fetch=ray.get)
        threading.Thread(target=self._serve, daemon=True).start()

    def exchange(self, message: object) -> object:
        self._inbox.put(message)
        return self._outbox.get()

    def heartbeat(self) -> int | None:
        time.sleep(HEARTBEAT_SECONDS)
        return self._runner.gpu_memory()

    def interrupt(self, task: int) -> None:
        self._runner.interrupt(task)

    def _serve(self) -> None:
        try:
            self._runner.serve()
        except BaseException:
            os._exit(1)  # or the heartbeat would go on vouching for a worker that does nothing
