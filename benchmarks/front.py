"""What a baseline costs the front: its CPU time for a judged request against an unjudged one."""

import sys
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

import embedgauge
from benchmarks.timing import Table
from tests.support.server import serve

ROWS, DIMENSIONS, CLASSES, REQUESTS = 4_096, 1_536, 32, 120


def batch(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    centres = np.random.default_rng(0).normal(size=(CLASSES, DIMENSIONS))
    labels = np.arange(rows) % CLASSES
    noise = np.random.default_rng(seed).normal(scale=4, size=(rows, DIMENSIONS))
    return (centres[labels] + noise).astype("f4"), labels


def main() -> int:
    table = Table(f"The front's CPU time, with baselines of {ROWS:,} × {DIMENSIONS:,}")
    encoders, rows = [f"judged-{number}" for number in range(6)], batch(128, seed=99)
    with (
        TemporaryDirectory() as folder,
        serve(Path(folder)) as server,
        embedgauge.Client(server.url) as client,
    ):
        front = psutil.Process(server.process.pid)
        for seed, encoder in enumerate(encoders, 1):
            client.set_baseline(*batch(ROWS, seed), encoder=encoder)
            assert client.score(*rows, encoder=encoder).verdict

        def cost(names: list[str]) -> float:
            before = sum(front.cpu_times()[:2])
            for name in islice(cycle(names), REQUESTS):
                client.score(*rows, encoder=name)
            return sum(front.cpu_times()[:2]) - before

        cost(["unjudged"])
        for title, names in {"one encoder": encoders[:1], "six in turn": encoders}.items():
            judged, plain = np.sum([(cost(names), cost(["unjudged"])) for _ in range(3)], axis=0)
            table.add(f"judged / unjudged, {title}", judged / plain, at_most=1.3)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
