"""A user's program: `program.py URL ENCODER STEP...` prints what each step saw, as promises.

Each release keeps the copy that it was recorded with. Its answers leave out prose, times, and
the verdicts' statistics, which a later release may sharpen.
"""

import asyncio
import csv
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import embedgauge
from embedgauge.cli.main import main

random = np.random.RandomState(0)  # unlike default_rng, it promises its stream for good
LABELS = np.arange(240) % 8
FIRST, HEALTHY = np.eye(12)[LABELS] + random.normal(0, 0.25, (2, 240, 12))
BROKEN = HEALTHY[random.permutation(240)]


def values(result):
    return {name: score.value for name, score in result.scores.items()}


def baseline(client, encoder):
    info = client.set_baseline(FIRST, LABELS, encoder=encoder, version="v1")
    yield "set_baseline", {"version": info.version, "rows": info.batch.rows}


def verdicts(client, encoder):
    batches = {"healthy": HEALTHY, "moved": HEALTHY[:, ::-1], "collapsed": HEALTHY * 0 + 1}
    for version, vectors in (batches | {"broken": BROKEN}).items():
        verdict = client.score(vectors, LABELS, encoder=encoder, version=version).verdict
        asked = {"moved": ["moved"], "collapsed": ["status", "collapsed"], "broken": ["status"]}
        yield (
            f"verdict {version}",
            verdict.model_dump(include={*asked.get(version, ["status", "moved"])}),
        )


def scores(client, encoder):
    features = np.stack([FIRST, HEALTHY], axis=1)
    named = [f"class {label}" for label in LABELS]
    options = {"scores": "all", "encoder": encoder, "dataset": "other"}
    yield "default panel", values(client.score(HEALTHY, LABELS, record=False))
    yield "no labels", values(client.score(features=features, record=False))
    yield "all scores", values(client.score(features, named, **options))
    options |= {"k": 3, "margin": 0.2, "margin_type": "hard", "similarity": "cosine"}
    yield "options", values(client.score(HEALTHY, LABELS, **options))
    explained = client.score(HEALTHY, named, ids=np.arange(240) + 1000, explain=True, record=False)
    yield "explain", {"hardest": explained.explanation.hardest_rows[0].id}

    with Path("models/wine/held-out.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels = [row.pop("label") for row in rows]
    inputs = [{name: float(text) for name, text in row.items()} for row in rows]
    yield "model", values(client.score(model="wine", inputs=inputs, labels=labels, record=False))


def gate(client, encoder):
    for name, candidate in {"same": HEALTHY, "broken": BROKEN}.items():
        comparison = client.compare(HEALTHY, candidate, LABELS)
        yield f"compare {name}", {"outcome": comparison.outcome, "score": comparison.gate.score}


def listings(client, encoder):
    yield "health", {"healthy": client.healthy(), "ready": client.ready()}
    for model in client.models().models:
        yield f"model {model.name}", model.model_dump()
    for probe in client.probes():
        yield f"probe {probe.name}", {"dataset": probe.dataset, "ran": probe.last_run.success}

    async def listed():
        async with embedgauge.AsyncClient(URL) as waiting:
            return [info.encoder for info in await waiting.baselines()]

    yield "AsyncClient", {"lists the baseline": encoder in asyncio.run(listed())}


def refusals(client, encoder):
    client.set_baseline(FIRST, LABELS, encoder="short-lived")
    client.score(HEALTHY, LABELS, encoder="short-lived")
    calls = {
        "NaN": lambda: client.score(HEALTHY * np.nan, LABELS, encoder=encoder),
        "unknown model": lambda: client.score(model="none", inputs=["a"]),
        "delete_baseline": lambda: client.delete_baseline("short-lived"),
        "delete_baseline again": lambda: client.delete_baseline("short-lived"),
        "delete_series": lambda: client.delete_series("short-lived"),
        "unknown probe": lambda: client.reset_probe("none"),
    }
    for name, call in calls.items():
        try:
            call()
            yield name, {"raises": "nothing"}
        except embedgauge.EmbedgaugeError as error:
            yield name, {"raises": type(error).__name__, "code": error.code}


def commands(client, encoder):
    np.savez("healthy.npz", embeddings=HEALTHY, labels=LABELS)
    np.savez("broken.npz", embeddings=BROKEN, labels=LABELS)
    for command in (
        "score healthy.npz --no-record --json --encoder",
        "score broken.npz --no-record --encoder",
        "score missing.npz --encoder",
        "compare healthy.npz broken.npz --encoder",
    ):
        with redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            yield f"embedgauge {command}", {"exit": main([*command.split(), encoder, "--url", URL])}


if __name__ == "__main__":
    URL, name, *asked = sys.argv[1:]
    steps = [baseline, verdicts, scores, gate, listings, refusals, commands]
    with embedgauge.Client(URL) as connected:
        steps = [step for step in steps if step.__name__ in asked or not asked]
        answers = {subject: seen for step in steps for subject, seen in step(connected, name)}
    files = [module.__file__ for key, module in sys.modules.items() if key.startswith("embedgauge")]
    print(json.dumps({"answers": answers, "imported": files}))
