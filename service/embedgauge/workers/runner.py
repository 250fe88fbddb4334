"""The worker's side of the conversation, the same in a local process and in a Ray actor."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from embedgauge import __version__
from embedgauge.errors import DeviceError, EmbedgaugeError
from embedgauge.workers.frames import fetch_shared, share
from embedgauge.workers.protocol import (
    Done,
    Failed,
    Parcel,
    Pause,
    Question,
    RunShare,
    Setup,
    Stop,
    Task,
)

if TYPE_CHECKING:
    from embedgauge.workers.tasks import Tasks


# A job that has run this long reports its progress, and lets small ones through.
LONG_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
# One guest is often followed by another.
_BUSY_PAUSE_SECONDS = 0.005
# The most that a guest may do, or it would keep other guests waiting: in its CPU time, and in the
# pairs of vectors of one sweep.
_GUEST_SECONDS = 3
_GUEST_PAIRS = 8192**2
_GUEST_SWITCH_SECONDS = 0.0002


class _Abandoned(BaseException):
    """Not an Exception, so that nothing on the way up takes it for a fault to handle."""


class _Evicted(BaseException):
    """A guest is too large for one."""


@dataclass(eq=False)
class Attempt:
    """One task in hand. Its methods are for the thread that works on it."""

    is_unwanted: Callable[[], bool]
    guest: bool
    progress: float = 0
    started: float = field(default_factory=time.monotonic)
    _cpu_started: float = field(default_factory=time.thread_time)

    def checkpoint(self, progress: float = 0) -> None:
        """Leaves the task here if the front no longer wants it."""
        self.progress = max(self.progress, progress)
        if self.is_unwanted():
            raise _Abandoned
        if self.guest and time.thread_time() - self._cpu_started > _GUEST_SECONDS:
            raise _Evicted

    def before_sweep(self, pairs: int) -> None:
        if self.guest and pairs > _GUEST_PAIRS:
            raise _Evicted


class Runner:
    """`serve` takes a thread to itself; `interrupt` and `gpu_memory` are for other threads."""

    def __init__(
        self,
        send: Callable[[object], None],
        receive: Callable[[], Any],
        publish: Callable[[object], Parcel] = share,
        fetch: Callable[[Any], Any] = fetch_shared,
    ) -> None:
        self._send, self._receive = send, receive
        # How a batch that is to be split gets to the other workers.
        self.publish, self.fetch = publish, fetch
        self._tasks: Tasks | None = None
        self._count = 0
        self._interrupted: tuple[int, ...] = ()
        self._host: Attempt | None = None
        # Held from a message to its answer, since a job and its guests share one line.
        self._line = threading.RLock()

    def serve(self) -> None:
        try:
            tasks = self._tasks = self._warm_up(self._receive())
        except Exception as error:
            self._send(Failed(DeviceError(f"{type(error).__name__}: {error}"), broken=True))
            return
        threading.Thread(target=self._serve_guests, args=[tasks], daemon=True).start()
        self._send(Done(tasks.ready))
        while True:
            self._send(self._attempt(tasks, self._receive(), guest=False))

    def ask(self, question: Question) -> Any:
        with self._line:
            self._send(question)
            answer = self._receive()
        if isinstance(answer, Stop):
            raise _Abandoned
        return answer

    def interrupt(self, task: int) -> None:
        self._interrupted = (*self._interrupted[-7:], task)

    def gpu_memory(self) -> int | None:
        return None if self._tasks is None else self._tasks.gpu_memory()

    def _warm_up(self, setup: Setup) -> "Tasks":
        if setup.version != __version__:
            raise DeviceError(f"it has embedgauge {__version__}, and the service {setup.version}")
        # Imported here, so that a broken torch is reported to the front like any other fault.
        from embedgauge.workers.tasks import Tasks

        return Tasks(setup, self)

    def _serve_guests(self, tasks: "Tasks") -> None:
        """On a thread of its own, so that a guest need not wait for the long job's checkpoints."""
        last_guest = 0.0
        try:
            tasks.prepare_for_guests()
            while True:
                is_busy = time.monotonic() - last_guest < LONG_SECONDS
                time.sleep(_BUSY_PAUSE_SECONDS if is_busy else _PAUSE_SECONDS)
                with self._line:
                    if self._host and time.monotonic() - self._host.started > LONG_SECONDS:
                        self._send(Pause(self._host.progress))
                        while self._serve_guest(tasks, self._receive()):
                            last_guest = time.monotonic()
        except BaseException:
            os._exit(1)  # The line may have been left in the middle of a turn.

    def _serve_guest(self, tasks: "Tasks", task: Task | None) -> bool:
        if task:
            # Or each of the guest's many short steps could wait 5 ms for the interpreter.
            usual = sys.getswitchinterval()
            sys.setswitchinterval(_GUEST_SWITCH_SECONDS)
            self._send(self._attempt(tasks, task, guest=True))
            sys.setswitchinterval(usual)
        return task is not None

    def _attempt(self, tasks: "Tasks", task: Task, *, guest: bool) -> Done | Failed:
        number = self._count = self._count + 1
        attempt = Attempt(lambda: number in self._interrupted, guest)
        # A share takes no guests: its worker is only on loan, and is called in instead.
        if guest or isinstance(task, RunShare):
            return self._run(tasks, task, attempt)
        self._host = attempt
        reply = self._run(tasks, task, attempt)
        with self._line:
            self._host = None
        return reply

    def _run(self, tasks: "Tasks", task: Task, attempt: Attempt) -> Done | Failed:
        try:
            attempt.checkpoint()
            return Done(tasks.run(task, attempt))
        except _Evicted:
            return Done(None)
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
