"""`embedgauge serve --ray` on a real cluster: a head, and two nodes with one core each."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx2
import numpy as np
import psutil
import pytest

import embedgauge
from embedgauge.errors import DeviceError
from embedgauge.workers.pool import create_pool
from embedgauge.workers.protocol import PoolConfig
from tests.support.bodies import NPZ, as_npz, clusters
from tests.support.cluster import Nodes, actors_on, ray_cluster
from tests.support.faults import Faults, is_alive
from tests.support.server import Server, free_port, serve, wait_until

# Large enough to travel through the object store.
SMALL, LARGE = clusters(1), clusters(2, rows=4000)


@dataclass
class Rig:
    nodes: Nodes
    server: Server
    faults: Faults
    client: ThreadPoolExecutor

    def post(self, arrays, **query):
        body = as_npz(**arrays)
        return self.server.http.post("/score", params=query, content=body, headers=NPZ)

    def hold_split(self):
        """The reply to come, the job's own actor and its helper."""
        blocker = self.client.submit(self.post, SMALL, version="hold")
        (helper,) = wait_until(self.faults.held)
        self.faults.switch("hold-shares", True)
        reply = self.client.submit(self.post, LARGE, scores="all")
        (owner,) = wait_until(lambda: set(self.faults.held()) - {helper})
        self.faults.let_go_of(helper)
        blocker.result()
        wait_until(lambda: helper in self.faults.held())
        return reply, owner, helper

    def wait_for_idle(self, workers):
        wait_until(lambda: self.server.metric("embedgauge_workers", state="idle") == workers)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    faults = Faults(folder)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as client:
        for name, value in faults.environment.items():
            patch.setenv(name, value)
        with ray_cluster() as nodes:
            nodes.add(), nodes.add()
            flags = "--split-vectors=3000", "--workers=2", "--worker-timeout=10"
            with serve(folder, "--ray", nodes.address, *flags) as server:
                yield Rig(nodes, server, faults, client)
                actors = [actor for node in nodes.workers for actor in actors_on(node)]
                assert server.stop() == 0
                wait_until(lambda: not any(map(is_alive, actors)), "the actors to end")


@pytest.fixture
def rig(running):
    running.wait_for_idle(2)
    running.faults.take_trace("shares")
    yield running
    running.faults.let_go()


def assert_right(reply, arrays, **options):
    alone = embedgauge.score(arrays["embeddings"], arrays["labels"], device="cpu", **options)
    found = {name: score["value"] for name, score in reply.json()["scores"].items()}
    expected = {
        name: s.value and pytest.approx(s.value, rel=1e-6) for name, s in alone.scores.items()
    }
    assert found == expected


def test_routes_and_metrics_are_as_on_local_workers(rig):
    http = rig.server.http
    http.put("/baselines?encoder=a", content=as_npz(**clusters(3)), headers=NPZ).raise_for_status()
    reply = rig.post(SMALL, encoder="a")
    assert_right(reply, SMALL)
    assert reply.json()["verdict"] is not None
    assert rig.server.metric("embedgauge_batches_total", encoder="a") == 1
    pair = as_npz(**SMALL, candidate=SMALL["embeddings"])
    assert http.post("/compare", content=pair, headers=NPZ).json()["outcome"] == "pass"
    assert rig.post({"embeddings": SMALL["embeddings"][:0]}).status_code == 422


def test_a_long_job_reaches_a_worker_that_cannot_see_the_spool(rig):
    """Its upload takes more than one piece."""
    wide = {"embeddings": np.tile(SMALL["embeddings"], 600), "labels": SMALL["labels"]}
    with embedgauge.Client(rig.server.url) as client:
        run = client.run(client.score(**wide, wait=False).id, wait=True)
    assert_right(httpx2.Response(200, json=run.result.model_dump()), wide)


def test_the_front_has_no_torch_and_logs_only_its_own_lines(rig):
    front = psutil.Process(rig.server.process.pid)
    assert not any("libtorch" in each.path for each in front.memory_maps())
    lines = [json.loads(line) for line in rig.server.log.splitlines()]
    first = next(line for line in lines if line["message"] == "Listening")
    assert first.keys() == {"time", "level", "message", "url", "state", "baselines"}


def test_a_large_batch_is_split_across_the_nodes(rig):
    reply, owner, helper = rig.hold_split()
    assert rig.nodes.of(owner) is not rig.nodes.of(helper)
    rig.faults.let_go()
    assert_right(reply.result(), LARGE, scores="all")
    assert set(rig.faults.take_trace("shares")) == {str(owner.pid), str(helper.pid)}


def test_a_job_whose_client_left_is_stopped(rig):
    with pytest.raises(httpx2.ReadTimeout):
        rig.server.http.post("/score?version=hold", content=b"", headers=NPZ, timeout=3)
    wait_until(lambda: rig.server.metric("embedgauge_http_requests_total", status="499"))
    rig.wait_for_idle(2)
    assert not rig.faults.held()


def test_a_frozen_actor_is_replaced(rig):
    reply, _, helper = rig.hold_split()
    helper.suspend()
    rig.faults.let_go()
    assert_right(reply.result(), LARGE, scores="all")
    wait_until(lambda: not is_alive(helper), "the frozen actor to end")
    rig.wait_for_idle(2)


@pytest.mark.parametrize("victim", ["helper", "owner"])
def test_a_node_lost_mid_job_costs_no_answer_and_a_new_one_is_used(rig, victim):
    reply, owner, helper = rig.hold_split()
    rig.nodes.kill(rig.nodes.of(owner if victim == "owner" else helper))
    rig.faults.let_go()
    assert_right(reply.result(), LARGE, scores="all")
    wait_until(lambda: rig.server.metric("embedgauge_workers") == 1, "the pool to shrink")

    joined = rig.nodes.add()
    rig.wait_for_idle(2)
    reply, *actors = rig.hold_split()
    assert joined in map(rig.nodes.of, actors)
    rig.faults.let_go()
    assert_right(reply.result(), LARGE, scores="all")


def test_gpus_that_the_cluster_lacks_stop_the_start(rig, tmp_path):
    with (
        pytest.raises(AssertionError, match="the Ray cluster has no GPU"),
        serve(tmp_path, "--ray", rig.nodes.address, "--devices", "cuda"),
    ):
        pass


@pytest.mark.parametrize("address", ["local", "", "ray://127.0.0.1:10001", "127.0.0.1:{port}"])
def test_the_service_never_starts_a_cluster(address):
    before = set(psutil.Process().children())
    with pytest.raises(DeviceError, match=r"HOST:PORT|cannot join"):
        create_pool(PoolConfig(ray=address.format(port=free_port())), lambda *_: None)
    assert set(psutil.Process().children()) <= before
