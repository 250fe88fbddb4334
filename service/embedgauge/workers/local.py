"""Workers as processes on this machine."""

import asyncio
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import cycle

from embedgauge.errors import DeviceError
from embedgauge.workers.config import PoolConfig, Setup
from embedgauge.workers.cores import default_workers, share_out, usable_cores
from embedgauge.workers.frames import receive_async, send_async
from embedgauge.workers.link import LinkError
from embedgauge.workers.messages import RunJob

_SURVEY_SECONDS = 300
_REAP_SECONDS = 5
_SOCKET_BUFFER_BYTES = 1 << 20
# -P: a torch.py in the user's folder must not stand in for torch.
_PYTHON = (sys.executable, "-P", "-m")


class LocalTransport:
    def __init__(self, config: PoolConfig) -> None:
        devices, cores = _find_devices(config.devices), usable_cores()
        workers = config.workers or (default_workers(cores) if devices == ["cpu"] else len(devices))
        self._setups = [
            Setup(config, device, threads)
            for device, threads in zip(cycle(devices), share_out(cores, workers))
        ]

    async def survey(self) -> list[Setup]:
        return self._setups

    async def launch(self, setup: Setup) -> "ProcessLink":
        try:
            return ProcessLink(setup)
        except OSError as error:
            raise LinkError(f"its process cannot be made: {error}") from error

    async def close(self) -> None:
        pass


class ProcessLink:
    """Two sockets: one for the turns, and one that stays free for heartbeats and interrupts."""

    def __init__(self, setup: Setup) -> None:
        self._turns, their_turns = socket.socketpair()
        self._control, their_control = socket.socketpair()
        for end in (self._turns, their_turns):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._turns.setblocking(False)
        self._control.setblocking(False)
        with their_turns, their_control:
            ends = (their_turns.fileno(), their_control.fileno())
            # Not asyncio's subprocess: under uvloop that forks, which stalls a large front.
            self._process = subprocess.Popen(
                [*_PYTHON, "embedgauge.workers.process", *map(str, ends)],
                stdin=subprocess.DEVNULL,
                pass_fds=ends,
                env=os.environ | setup.environment,
                start_new_session=True,  # Ctrl-C is for the front, which drains first
            )

    async def exchange(self, message: object) -> object:
        try:
            await send_async(self._turns, message)
            return await receive_async(self._turns)
        except (OSError, EOFError) as error:
            # A socket is reset, not just ended, when its peer died with data still unread.
            unread = isinstance(error, ConnectionError) and isinstance(message, RunJob)
            raise LinkError(await self._fate(), retry=unread) from error

    async def heartbeat(self) -> int | None:
        try:
            memory = await receive_async(self._control)
        except (OSError, EOFError) as error:
            raise LinkError(await self._fate()) from error
        return memory if isinstance(memory, int) else None

    def interrupt(self, task: int) -> None:
        with suppress(OSError):  # the heartbeat reports a dead worker
            self._control.send(task.to_bytes(8))

    def kill(self) -> None:
        self._process.kill()

    async def close(self) -> None:
        self._turns.close()
        self._control.close()
        await self._fate()

    async def _fate(self) -> str:
        for _ in range(_REAP_SECONDS * 100):
            if (status := self._process.poll()) is not None:
                if status == -signal.SIGKILL:
                    return "it was killed, perhaps for lack of memory"
                return f"it ended with status {status}"
            await asyncio.sleep(0.01)
        return "it hung up"


def _find_devices(wanted: str) -> list[str]:
    """Asks torch in a passing process, unless the answer is plain without it."""
    if wanted == "cpu" or (wanted == "auto" and not _has_cuda_driver()):
        return ["cpu"]
    try:
        survey = subprocess.run(
            [*_PYTHON, "embedgauge.workers.survey", wanted],
            stdout=subprocess.PIPE,
            timeout=_SURVEY_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        raise DeviceError("torch failed to list the devices; check it and the driver") from error
    found: list[str] | str = json.loads(survey.stdout.splitlines()[-1])
    if isinstance(found, str):
        raise DeviceError(found)
    return found


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
