"""What a verdict adds to a 512-row request, beside what an earlier release's adds.

python -m benchmarks.verdicts_cost EARLIER_CHECKOUT/service [FILE.npz]

Both run as real servers, and requests take turns. The file holds `embeddings` and `labels`; without
one, the rows are 77 simulated classes in 384 dimensions.
"""

import argparse
import io
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Table, seconds
from benchmarks.verdicts import read_file
from tests.support.server import serve
from tests.support.verdicts import encode

ROUNDS, ROWS = 60, 512


def send(server, method, path, encoder, body):
    headers = {"content-type": "application/x-npz"}
    reply = server.http.request(
        method, path, params={"encoder": encoder}, headers=headers, content=body
    )
    reply.raise_for_status()


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def added_milliseconds(servers, body):
    score = partial(send, method="POST", path="/score", body=body)
    times = [
        [
            seconds(partial(score, server, encoder="judged"))
            - seconds(partial(score, server, encoder="plain"))
            for server in servers
        ]
        for _ in range(ROUNDS)
    ]
    return [1000 * statistics.median(each) for each in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("earlier", type=Path)
    parser.add_argument("file", nargs="?", type=Path)
    arguments = parser.parse_args()
    labels = np.arange(3_080) % 77
    vectors = encode(labels, noise=2.5, shape=(384,)).astype(np.float32)
    if arguments.file:
        vectors, labels = read_file(arguments.file)
    kept, rest = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 2])
    by_class = rest[np.argsort(labels[rest], kind="stable")][:ROWS]
    bodies = {
        "the baseline's mix": npz(embeddings=vectors[rest[:ROWS]], labels=labels[rest[:ROWS]]),
        "a third of the classes": npz(embeddings=vectors[by_class], labels=labels[by_class]),
        "no labels": npz(embeddings=vectors[rest[:ROWS]]),
    }

    table = Table(f"What a verdict adds, against {len(kept):,} rows, over the earlier release's")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder, "now")) as now,
        serve(Path(folder, "then"), env={"PYTHONPATH": str(arguments.earlier)}) as then,
    ):
        for server in (now, then):
            baseline = npz(embeddings=vectors[kept], labels=labels[kept])
            send(server, "PUT", "/baselines", "judged", baseline)
        for name, body in bodies.items():
            added, before = added_milliseconds((now, then), body)
            table.add(f"{name}: {added:.1f} ms and {before:.1f} ms", added / before, at_most=1)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
