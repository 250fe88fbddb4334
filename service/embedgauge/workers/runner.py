"""The worker's side of the conversation, the same in a local process and in a Ray actor."""

import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from embedgauge import __version__
from embedgauge.errors import DeviceError, EmbedgaugeError
from embedgauge.workers.config import Setup
from embedgauge.workers.frames import from_frames, to_frames
from embedgauge.workers.messages import Done, Failed, Parcel, Question, Stop, Task

if TYPE_CHECKING:
    from embedgauge.workers.tasks import Tasks


class _Abandoned(BaseException):
    """Not an Exception, so that nothing on the way up takes it for a fault to handle."""


class Runner:
    """`serve` takes a thread to itself; `interrupt` and `gpu_memory` are for other threads."""

    def __init__(
        self,
        send: Callable[[object], None],
        receive: Callable[[], Any],
        publish: Callable[[object], Parcel] = to_frames,
        fetch: Callable[[Any], Any] = from_frames,
    ) -> None:
        self._send, self._receive = send, receive
        # How a batch that is to be split gets to the other workers.
        self.publish, self.fetch = publish, fetch
        self._tasks: Tasks | None = None
        self._task = self._interrupted = 0

    def serve(self) -> None:
        try:
            self._tasks = self._warm_up(self._receive())
        except Exception as error:
            self._send(Failed(DeviceError(f"{type(error).__name__}: {error}"), broken=True))
            return
        self._send(Done(None))
        while True:
            self._send(self._attempt(self._tasks, self._receive()))

    def ask(self, question: Question) -> Any:
        self._send(question)
        answer = self._receive()
        if isinstance(answer, Stop):
            raise _Abandoned
        return answer

    def checkpoint(self, _progress: float = 0) -> None:
        """Leaves the task here if the front no longer wants it."""
        if self._interrupted == self._task:
            raise _Abandoned

    def interrupt(self, task: int) -> None:
        self._interrupted = max(self._interrupted, task)

    def gpu_memory(self) -> int | None:
        return None if self._tasks is None else self._tasks.gpu_memory()

    def _warm_up(self, setup: Setup) -> "Tasks":
        if setup.version != __version__:
            raise DeviceError(f"it has embedgauge {__version__}, and the service {setup.version}")
        # Imported here, so that a broken torch is reported to the front like any other fault.
        from embedgauge.workers.tasks import Tasks

        return Tasks(setup, self)

    def _attempt(self, tasks: "Tasks", task: Task) -> Done | Failed:
        self._task += 1
        try:
            self.checkpoint()
            return Done(tasks.run(task))
        except _Abandoned:
            return Failed(EmbedgaugeError("the task was abandoned"))
        except Exception as fault:
            error = tasks.as_error(fault)
            trace = _trace(fault) if error.status >= 500 else None
            # Its frames hold the batch, which the check below may need the room of.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        return Failed(error, trace, broken=trace is not None and not tasks.device_works())


def _trace(fault: BaseException) -> str:
    """Where it happened, without the exception's message, which may quote the batch."""
    cause = fault.__cause__
    here = "".join(traceback.format_tb(fault.__traceback__)) + type(fault).__name__
    return here if cause is None else f"{_trace(cause)}\nwhich caused:\n{here}"
