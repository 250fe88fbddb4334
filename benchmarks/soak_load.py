"""The soak's load: far more requests than there is room for, and what they leave behind."""

import http.client
import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import psutil

from benchmarks.batches import unit_vectors
from benchmarks.soak_client import Call, scoring
from tests.support.bodies import JSON, NPZ, as_json, as_npz
from tests.support.server import wait_until

CLIENTS = 64
MIB = 1 << 20


def mixed_calls():
    """Each with its weight."""
    vectors, labels = unit_vectors(256, 8, 64)
    medium = scoring(256, 64)
    pair = as_npz(embeddings=vectors, labels=labels, candidate=vectors)
    return [
        (30, scoring(64, 16, as_json)),
        (20, medium.asking("encoder=other")),
        (15, medium.asking("encoder=watched&explain=true")),
        (5, scoring(1024, 384)),
        (2, Call(medium.body, NPZ, method="PUT", route="/baselines", query="encoder=watched")),
        (3, Call(pair, NPZ, route="/compare")),
        (5, Call(as_npz(embeddings=vectors * np.nan), NPZ, "non_finite")),
        (5, Call(b'{"embeddings": [[1, 2], [3', JSON, "undecodable")),
        (5, replace(medium, body=medium.body[:-99], fate="undecodable")),
        (5, replace(medium, query="temprature=1", fate="invalid_option")),
        (5, replace(medium, headers={"Content-Type": "text/plain"}, fate="unsupported_media_type")),
    ]


def overload(ledger, table, scratch, requests):
    weights, calls = zip(*mixed_calls(), strict=True)
    _storm(ledger, calls, weights, requests // 5)
    warm, before = _footprint(ledger.server, scratch), ledger.outcomes.copy()
    with _health_checks(ledger.server.port) as milliseconds:
        _storm(ledger, calls, weights, requests)
    after, seen = _footprint(ledger.server, scratch), ledger.outcomes - before
    failed = seen.total() - sum(seen[fate] for fate in {"queue_full", *(c.fate for c in calls)})
    table.add(f"requests from {CLIENTS} clients", seen.total(), at_least=requests)
    table.add("  done", seen["ok"], at_least=1)
    table.add("  refused with 429", seen["queue_full"], at_least=1)
    table.add("  failed in any way that they did not deserve", failed, at_most=0)
    table.add("  /healthz at p99, ms", np.percentile(milliseconds, 99), at_most=50)
    table.add("  growth of the front's memory, MiB", after["front"] - warm["front"], at_most=20)
    table.add("  growth of the workers', MiB", after["workers"] - warm["workers"], at_most=50)
    table.add("  descriptors leaked", after["descriptors"] - warm["descriptors"], at_most=0)
    table.add("  shared memory segments held", after["segments"], at_most=0)
    table.add("  temporary files left", after["files"], at_most=0)


def largest_body(ledger, table, scratch):
    call = Call(bytes(512 * MIB), NPZ, "undecodable")
    before = _footprint(ledger.server, scratch)
    with _health_checks(ledger.server.port) as milliseconds:
        outcomes = [ledger.send(call) for _ in range(3)]
    after = _footprint(ledger.server, scratch)
    kept = sum(after[part] - before[part] for part in ("front", "workers"))
    table.add("512 MiB bodies taken to a worker", outcomes.count("undecodable"), at_least=3)
    table.add("  /healthz at p99, ms", np.percentile(milliseconds, 99), at_most=50)
    table.add("  memory kept afterwards, MiB", kept, at_most=50)


def _storm(ledger, calls, weights, requests):
    def client(number):
        chance = random.Random(number)
        with closing(ledger.connect()) as connection:
            for call in chance.choices(calls, weights, k=len(range(number, requests, CLIENTS))):
                if ledger.send(call, connection) == "queue_full":
                    time.sleep(chance.uniform(0, 0.4))

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(client, range(CLIENTS)))


def _footprint(server, scratch):
    wait_until(lambda: server.metric("embedgauge_queue_jobs") == 0)
    time.sleep(1)  # for the clients' last connections to close
    front = psutil.Process(server.process.pid)
    family = [front, *front.children(recursive=True)]
    paths = [each.path for process in family for each in process.memory_maps()]
    return {
        "front": front.memory_info().rss / MIB,
        "workers": sum(process.memory_info().rss for process in family[1:]) / MIB,
        "descriptors": sum(process.num_fds() for process in family),
        "segments": sum(path.startswith(("/dev/shm", "/memfd", "/SYSV")) for path in paths),
        "files": len(list(scratch.iterdir())),
    }


@contextmanager
def _health_checks(port):
    """Timed in a process of their own, where the clients' threads cannot delay them."""
    context, milliseconds = multiprocessing.get_context("fork"), []
    ours, theirs = context.Pipe()
    checker = context.Process(target=_check_health, args=(port, theirs), daemon=True)
    checker.start()
    theirs.close()
    yield milliseconds
    ours.send("stop")
    milliseconds += ours.recv()
    checker.join()


def _check_health(port, line):
    connection, milliseconds = http.client.HTTPConnection("127.0.0.1", port, timeout=60), []
    while not line.poll(0.01):
        started = time.perf_counter()
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        response.read()
        assert response.status == 200
        milliseconds.append(1000 * (time.perf_counter() - started))
    line.send(milliseconds)
