"""The main program of a local worker. Its arguments are its two sockets."""

import ctypes
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import partial

from embedgauge.workers import frames
from embedgauge.workers.protocol import HEARTBEAT_SECONDS
from embedgauge.workers.runner import Runner

_PR_SET_PDEATHSIG = 1


def main() -> None:
    turns, control = (socket.socket(fileno=int(end)) for end in sys.argv[1:])
    if sys.platform == "linux":
        # Ends with the front even when frozen. Elsewhere the heartbeat finds the socket closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    runner = Runner(partial(frames.send, turns), partial(frames.receive, turns.makefile("rb")))
    threading.Thread(target=_beat, args=(control, runner), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        runner.serve()


def _beat(control: socket.socket, runner: Runner) -> None:
    with suppress(OSError), control:
        watch = select.poll()
        watch.register(control, select.POLLIN)
        while True:
            if not watch.poll(HEARTBEAT_SECONDS * 1000):
                frames.send(control, runner.gpu_memory())
            elif task := control.recv(8, socket.MSG_WAITALL):
                runner.interrupt(int.from_bytes(task))
            else:
                break
    os._exit(1)


if __name__ == "__main__":
    main()
