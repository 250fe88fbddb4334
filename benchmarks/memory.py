"""Peak memory beyond the input, each case in a process of its own. Linux only."""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import embedgauge
from benchmarks.batches import unit_vectors
from benchmarks.timing import Table

# Rows, classes, scores, and the most megabytes allowed.
CASES = ((65_536, 64, None, 500), (100_000, 64, "all", 1000), (100_000, 2, "all", 1000))


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def growth(rows: int, classes: int, scores: str | None) -> float:
    score, batch = embedgauge.score, unit_vectors(rows, classes)
    before = megabytes("VmRSS")
    score(*batch, scores=scores, device="cpu")
    return megabytes("VmHWM") - before


def main() -> int:
    table = Table("Memory beyond the input, in MB: D = 384")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for rows, classes, scores, most in CASES:
            name = f"N = {rows:,}, {classes} classes, {'scores=all' if scores else 'default panel'}"
            table.add(name, pool.submit(growth, rows, classes, scores).result(), at_most=most)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
