"""The CPU time that the front and a worker spend on one request, for the capacity model."""

import tempfile
from functools import partial
from pathlib import Path

import psutil

from benchmarks.batches import unit_vectors
from benchmarks.timing import Table
from tests.support.bodies import JSON, NPZ, as_json, as_npz
from tests.support.server import serve

# Rows, how they are sent, and how many requests to take the mean of.
LOADS = ((16, NPZ, 1000), (1024, NPZ, 200), (1024, JSON, 100), (16_384, NPZ, 8))
SERIES = 1000


def cpu_milliseconds(server, request, times):
    """Of the front, and of its workers, for each request."""
    front = psutil.Process(server.process.pid)

    def used():
        groups = [front], front.children()
        return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]

    request().raise_for_status()
    before = used()
    for _ in range(times):
        request().raise_for_status()
    return [1000 * (end - start) / times for start, end in zip(before, used(), strict=True)]


def poster(server, rows, headers):
    vectors, labels = unit_vectors(rows, min(64, rows // 4))
    body = (as_npz if headers is NPZ else as_json)(embeddings=vectors, labels=labels)
    post = partial(server.http.post, "/score", content=body, headers=headers)
    return len(body), post


def main():
    table = Table("CPU time for one request, in ms: the default panel, D = 384, one-thread workers")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder), f"--workers={psutil.cpu_count()}", "--split-vectors=99999") as server,
    ):
        for rows, headers, times in LOADS:
            size, post = poster(server, rows, headers)
            name = f"{rows:,} rows as {'npz' if headers is NPZ else 'JSON'}, {size / 1e6:.2f} MB"
            front, worker = cpu_milliseconds(server, post, times)
            table.add(f"{name}: front", front)
            table.add(f"{name}: worker", worker)
        _, post = poster(server, 16, NPZ)
        for number in range(SERIES - 1):
            post(params={"encoder": number})
        assert server.metric("embedgauge_score_sets") == SERIES
        front, _ = cpu_milliseconds(server, lambda: server.http.get("/metrics"), 10)
        table.add(f"/metrics with {SERIES:,} series: front", front)


if __name__ == "__main__":
    main()
