"""How often the gate's 95% intervals cover the true change, and its outcomes on real files.

python -m benchmarks.gate                        # coverage, by simulation
python -m benchmarks.gate CURRENT CANDIDATE...   # outcomes and cost, from labelled npz files
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import embedgauge
from benchmarks.timing import Table, ratio
from tests.support.coverage import SCORES, Case, coverage

CASES = (
    Case(40, 4, "noise"),
    Case(120, 2, "warp"),
    Case(120, 60, "noise"),
    Case(400, 10, "rare"),
    Case(400, 40, "warp"),
    Case(1700, 77, "rare"),
)


def simulate(trials: int) -> int:
    print(f"Share of {trials} intervals that cover, in %; in brackets, were anchors independent")
    print(f"{'rows, classes, change':<22}" + "".join(f"{name[:11]:>13}" for name in SCORES))
    lowest = 1.0
    for case in CASES:
        covered = coverage(case, trials)
        cells = "".join(f"{f'{gate:.0%} ({naive:.0%})':>13}" for gate, naive in covered.values())
        print(f"{', '.join(map(str, case)):<22}{cells.replace('%', ' ')}", flush=True)
        lowest = min(lowest, *(gate for gate, _ in covered.values()))
    table = Table("Over all cases and scores")
    # Three standard errors of the simulation itself below 95%.
    floor = 0.95 - 3 * (0.95 * 0.05 / trials) ** 0.5
    table.add("lowest coverage", lowest, at_least=round(floor, 3))
    return table.exit_status


def gate_files(current: Path, candidates: list[Path]) -> int:
    with np.load(current) as file:
        vectors, labels = file["embeddings"], file["labels"]
    random = np.random.default_rng(0)
    rotation = np.linalg.qr(random.normal(size=(vectors.shape[1],) * 2))[0]
    encoders = {path.name: np.load(path)["embeddings"] for path in candidates}
    encoders |= {"rotated": vectors @ rotation, "collapsed": np.ones_like(vectors)}
    for name, candidate in encoders.items():
        found = embedgauge.compare(vectors, candidate, labels)
        print(f"{name}: {found.outcome}, compatible: {found.index_compatible}\n  {found.summary}")

    names, slightly_worse = list(found.scores), next(iter(encoders.values()))
    table = Table("With the first candidate")
    samples = [random.choice(len(vectors), 40, replace=False) for _ in range(20)]
    outcomes = [
        embedgauge.compare(vectors[s], slightly_worse[s], labels[s]).outcome for s in samples
    ]
    table.add("inconclusive, of 20 samples of 40 rows", outcomes.count("inconclusive"))
    cost = ratio(
        lambda: embedgauge.compare(vectors, slightly_worse, labels),
        lambda: [embedgauge.score(v, labels, scores=names) for v in (vectors, slightly_worse)],
        rounds=3,
    )
    table.add("time of a comparison, against scoring both sides", cost)
    return table.exit_status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    files = arguments.files
    sys.exit(gate_files(files[0], files[1:]) if files else simulate(arguments.trials))
