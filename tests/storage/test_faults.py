"""What goes wrong around a state folder, as the users of its server meet it. In order."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from embedgauge.cli.main import main
from tests.deploy.test_stack import HEALTHY, MIXED_UP, score, set_baseline
from tests.support.bodies import NPZ, as_npz
from tests.support.server import serve, wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "state"


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder.parent) as server:
        assert '"baselines": 0' in server.log
        yield server


def warnings(reply):
    return {notice["code"]: notice["message"] for notice in reply["warnings"]}


def other_process(folder):
    return closing(sqlite3.connect(folder / "state.sqlite3", isolation_level=None))


def test_a_command_that_deletes_a_baseline_ends_its_verdicts(server, folder):
    set_baseline(server, "deleted")
    score(server, MIXED_UP, "deleted")
    assert server.metric("embedgauge_degraded", encoder="deleted") == 1
    assert main(["baseline", "delete", "--state", str(folder), "--encoder", "deleted"]) == 0
    assert server.metric("embedgauge_degraded", encoder="deleted") is None


def test_a_damaged_baseline_is_named_and_repaired_by_setting_it_again(server, folder):
    set_baseline(server, "damaged")
    with other_process(folder) as connection:
        connection.execute("UPDATE baselines SET payload = x'00' WHERE encoder = 'damaged'")
    assert "set that one again" in warnings(score(server, HEALTHY, "damaged"))["not_judged"]
    assert score(server, HEALTHY, "damaged", require_baseline=True)["code"] == "storage_failed"
    set_baseline(server, "damaged")
    assert score(server, HEALTHY, "damaged")["verdict"]["status"] == "ok"


def test_a_write_lock_holds_up_only_what_must_be_stored(server, folder):
    set_baseline(server, "locked")
    pair = as_npz(**HEALTHY, candidate=HEALTHY["embeddings"])
    with ThreadPoolExecutor(12) as clients, other_process(folder) as connection:
        connection.execute("BEGIN IMMEDIATE")
        held = [clients.submit(server.http.delete, "/baselines?encoder=none") for _ in range(12)]
        gate = server.http.post("/compare?encoder=locked", content=pair, headers=NPZ).json()
        assert (gate["outcome"], list(warnings(gate))) == ("pass", ["not_saved"])
        assert score(server, HEALTHY, "locked", record=False)["verdict"]["status"] == "ok"
        assert server.metric("embedgauge_state_readable") == 1
        assert server.metric("embedgauge_state_write_failures_total") == 0
        connection.execute("ROLLBACK")
    assert {each.result().status_code for each in held} == {404}
    wait_until(lambda: server.http.get("/runs?encoder=locked").json()["runs"], "the gate's run")


def test_with_its_folder_removed_a_server_acknowledges_nothing_and_says_so(server, folder):
    shutil.rmtree(folder)
    assert server.metric("embedgauge_state_readable") == 0
    refused = server.http.put("/baselines", content=as_npz(**HEALTHY), headers=NPZ)
    assert (refused.status_code, "removed or replaced" in refused.text) == (503, True)
    assert "not_saved" in warnings(score(server, HEALTHY, "removed"))
