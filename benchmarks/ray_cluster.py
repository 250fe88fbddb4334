"""What Ray gains and costs: tests/cluster/offline python -m benchmarks.ray_cluster."""

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.batches import unit_vectors
from benchmarks.timing import Table, ratio, seconds
from embedgauge.workers.local import usable_cores
from tests.support.bodies import NPZ, as_npz
from tests.support.cluster import ray_cluster
from tests.support.server import serve, wait_until


def poster(server, rows):
    vectors, labels = unit_vectors(rows)
    body = as_npz(embeddings=vectors, labels=labels)
    return lambda: server.http.post("/score", content=body, headers=NPZ).raise_for_status()


def main():
    table = Table("Ray, with one core to each worker; the default panel, D = 384")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        nodes = stack.enter_context(ray_cluster())
        for _ in range(3):
            nodes.add()

        def start(name, workers, *flags):
            server = stack.enter_context(serve(folder / name, f"--workers={workers}", *flags))
            wait_until(lambda: server.metric("embedgauge_ready_workers") == workers)
            return server

        one = start("one", 1, "--ray", nodes.address)
        two = start("two", 2, "--ray", nodes.address)
        local = start("local", usable_cores())

        on_ray, here = poster(one, 1024), poster(local, 1024)
        added = statistics.median(seconds(on_ray) - seconds(here) for _ in range(60))
        table.add("ms added to a 1,024×384 batch", 1000 * added, at_most=25)
        speed_up = ratio(poster(one, 32_768), poster(two, 32_768), rounds=3)
        table.add("speed of two actors over one, N = 32,768", speed_up, at_least=1.6)
    return table.exit_status


if __name__ == "__main__":
    raise SystemExit(main())
