"""How often verdicts raise an alarm over random splits of a labelled file, and what they cost.

python -m benchmarks.verdicts [FILE.npz [--harmless FILE...] [--faulty FILE...]]

Each file holds `embeddings` and `labels` for the same rows. Without one, scikit-learn's digits
stand in, thinned so that the classes are unbalanced.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.timing import Table, seconds
from embedgauge.batch import make_batch
from embedgauge.engine.compute import CPU
from embedgauge.verdict.baseline import Baseline
from embedgauge.jobs.context import JobContext
from embedgauge.jobs.scoring import score_batch
from embedgauge.storage.store import Store
from embedgauge.verdict.build import build_baseline
from embedgauge.wire.options import Options

BATCH_ROWS = 512
# The noise is 0.06 for each of 384 dimensions of a unit vector, and in proportion for others.
NOISE_LENGTH = 0.06 * 384**0.5
RARELY, MOSTLY, NEARLY_ALWAYS = {"at_most": 1}, {"at_least": 95}, {"at_least": 99}


@dataclass(frozen=True)
class Case:
    """Bounds are percentages of the trials."""

    name: str
    degraded: dict | None
    moved: dict | None
    vectors: np.ndarray
    rows: int = BATCH_ROWS
    classes: int | None = None
    change: Callable = lambda vectors, rng: vectors
    labelled: bool = True

    def draw(self, labels, rest, rng):
        chosen = rng.permutation(np.unique(labels))[: self.classes]
        rows = rest[np.isin(labels[rest], chosen)][: self.rows]
        vectors = self.change(self.vectors[rows], rng)
        return make_batch(vectors, labels[rows] if self.labelled else None)


def rotate(vectors, rng):
    return vectors @ np.linalg.qr(rng.normal(size=(vectors.shape[1],) * 2)).Q


def misplace(vectors, rng):
    rows = rng.permutation(len(vectors))[: len(vectors) // 10]
    vectors[rows] = vectors[np.roll(rows, 1)]
    return vectors


def add_noise(vectors, rng):
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    noisy = vectors / lengths + rng.normal(0, NOISE_LENGTH / vectors.shape[1] ** 0.5, vectors.shape)
    return noisy * lengths / np.linalg.norm(noisy, axis=1, keepdims=True)


def collapse(vectors, rng):
    return vectors[0] + 0.01 * vectors


def list_cases(vectors, labels, harmless=(), faulty=()):
    """`harmless` and `faulty` are pairs of a name and the same rows from another encoder."""
    same = partial(Case, degraded=RARELY, moved=RARELY, vectors=vectors)
    fault = partial(Case, degraded=MOSTLY, moved=None, vectors=vectors)
    half = len(np.unique(labels)) // 2
    sizes = [rows for rows in (128, 256, 512, 1024) if rows <= len(labels) // 2]
    return [
        *(same(f"same encoder, {rows:,} rows", rows=rows) for rows in sizes),
        same("half of the classes", classes=max(2, half)),
        same("two classes", classes=2),
        same("no labels", labelled=False),
        same("no labels, one class", labelled=False, classes=1),
        *(same(name, vectors=other) for name, other in harmless),
        same("rotated", change=rotate, moved=NEARLY_ALWAYS),
        same("rotated, no labels", change=rotate, moved=NEARLY_ALWAYS, labelled=False),
        same("twice as long", change=lambda vectors, rng: 2 * vectors, moved=NEARLY_ALWAYS),
        *(fault(name, vectors=other) for name, other in faulty),
        fault("10% of vectors on the wrong rows", change=misplace, moved=RARELY),
        fault("Gaussian noise, renormalised", change=add_noise),
        fault("collapse", change=collapse),
        fault("collapse, no labels", change=collapse, labelled=False),
    ]


def count_alarms(vectors, labels, cases, trials, seed):
    """Each trial splits the rows afresh: half become the baseline, and batches come of the rest."""
    rng, alarms = np.random.default_rng(seed), Counter()
    options = Options(scores=("mean_norm",))
    for _ in range(trials):
        kept, rest = np.split(rng.permutation(len(labels)), [len(labels) // 2])
        _, payload = build_baseline(make_batch(vectors[kept], labels[kept]), options, CPU)
        bench = JobContext(find_baseline=lambda *_, kept=Baseline.decode(payload): kept)
        for case in cases:
            verdict = score_batch(case.draw(labels, rest, rng), options, bench).verdict
            alarms[case.name, verdict.status] += 1
            alarms[case.name, "moved"] += verdict.moved
    return alarms


def report_alarms(table, cases, alarms, trials):
    for case in cases:
        for event, bounds in (("degraded", case.degraded), ("moved", case.moved)):
            share = 100 * alarms[case.name, event] / trials
            table.add(f"{case.name}: {event}", share, **bounds or {})
        if case.labelled and (unsure := alarms[case.name, "inconclusive"]):
            table.add(f"{case.name}: inconclusive", 100 * unsure / trials)


def report_cost(table, vectors, labels, seed):
    rng = np.random.default_rng(seed)
    kept, rest = np.split(rng.permutation(len(labels)), [len(labels) // 2])
    by_class = rest[np.argsort(labels[rest], kind="stable")]
    two = rest[np.isin(labels[rest], np.unique(labels)[:2])]
    mixes = {
        "the baseline's mix": rest,
        "few classes": by_class,
        "two classes": two,
        "one class holds most rows": np.r_[rest[:64], np.resize(by_class[:16], BATCH_ROWS)],
    }
    baseline = make_batch(vectors[kept], labels[kept])
    for name, rows in mixes.items():
        rows = np.resize(rows, BATCH_ROWS)
        cost = added_milliseconds(baseline, make_batch(vectors[rows], labels[rows]))
        table.add(f"ms added: {name}", cost, at_most=50)
    table.add("ms added: no labels", added_milliseconds(baseline, make_batch(vectors[rows])))

    for classes, present in ((2, 2), (512, 512), (5_000, 128), (5_000, 256)):
        centres = rng.normal(size=(classes, vectors.shape[1])).astype(np.float32)
        batches = [
            make_batch(
                centres[codes] + rng.standard_normal(centres[codes].shape, np.float32), codes
            )
            for codes in (np.arange(200_000) % classes, np.arange(BATCH_ROWS) % present)
        ]
        name = f"ms added: {present} of {classes:,} classes, baseline of 200,000"
        table.add(name, added_milliseconds(*batches), at_most=50)


def added_milliseconds(baseline, batch):
    """Scoring with a baseline in a real store, less scoring without one."""
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        store.put_baseline(*build_baseline(baseline, Options(), JobContext()))
        judged = partial(
            score_batch, batch, Options(), JobContext(find_baseline=store.find_baseline)
        )
        plain = partial(score_batch, batch, Options(), JobContext())
        return 1000 * statistics.median(seconds(judged) - seconds(plain) for _ in range(15))


def unbalanced_digits():
    """The class 0 keeps all of its rows, and each later one fewer, down to a third."""
    vectors, labels = load_digits(return_X_y=True)
    kept = np.random.default_rng(0).random(len(labels)) < 1 - labels / 13.5
    return vectors[kept], labels[kept]


def read_file(path):
    with np.load(path) as arrays:
        return arrays["embeddings"], arrays["labels"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--harmless", nargs="*", type=Path, default=[], metavar="FILE")
    parser.add_argument("--faulty", nargs="*", type=Path, default=[], metavar="FILE")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["alarms", "cost"])
    arguments = parser.parse_args()
    vectors, labels = read_file(arguments.file) if arguments.file else unbalanced_digits()
    harmless, faulty = (
        [(path.stem, read_file(path)[0]) for path in paths]
        for paths in (arguments.harmless, arguments.faulty)
    )

    trials = arguments.trials
    table = Table(f"A baseline of {len(labels) // 2:,} rows; alarms in % of {trials} trials")
    if arguments.only != "cost":
        cases = list_cases(vectors, labels, harmless, faulty)
        alarms = count_alarms(vectors, labels, cases, trials, arguments.seed)
        report_alarms(table, cases, alarms, trials)
    if arguments.only != "alarms":
        report_cost(table, vectors, labels, arguments.seed)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
