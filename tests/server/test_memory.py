"""The front lets go of a body however its request ends, without waiting for a collection."""

import psutil
import pytest

from tests.support.bodies import NPZ
from tests.support.faults import Faults
from tests.support.raw_http import begin, code_of
from tests.support.server import serve, wait_until

SIZE = 128 << 20
WHOLE = NPZ | {"Content-Length": SIZE}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("memory"))
    faults.switch("no-collections", True)
    flags = "--deadline", 8, "--upload-timeout", 3
    with serve(faults.folder, *flags, env=faults.environment) as server:
        yield server, faults


@pytest.mark.parametrize(
    "ending", ["undecodable", "upload_timeout", "worker_lost", "deadline_exceeded", "departure"]
)
def test_a_body_is_freed(rig, ending):
    server, faults = rig
    wait_until(lambda: server.metric("embedgauge_workers", state="idle"))
    front = psutil.Process(server.process.pid)
    before = front.memory_info().rss
    line = "POST /score" if ending == "undecodable" else "POST /score?version=hold"
    with begin(server, WHOLE, line, bytes(SIZE - (ending == "upload_timeout"))) as connection:
        if ending in ("worker_lost", "departure"):
            (worker,) = wait_until(faults.held)
        if ending == "worker_lost":
            worker.kill()
        if ending != "departure":
            assert code_of(connection)[1] == ending
    wait_until(lambda: front.memory_info().rss < before + SIZE / 2, "the body to go", timeout=20)
