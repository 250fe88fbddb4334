"""All that a GPU does, checked and timed on one: `make gpu-check`.

The engine needs only torch, numpy and pytest. A part whose other packages are missing says so, and
counts as missed.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import embedgauge
from benchmarks.batches import unit_vectors
from benchmarks.timing import Table, best, ratio
from embedgauge.batch import make_batch
from embedgauge.engine.backends import backend_for
from embedgauge.engine.compute import Compute
from embedgauge.engine.devices import exact_products, resolve_devices
from embedgauge.scores.measure import measure
from embedgauge.scores.measurement import Request
from embedgauge.scores.selfcheck import choose_backend
from embedgauge.scores.table import LABELLED_PANEL, SCORES

TESTS = ["tests/scores/test_accuracy.py", "tests/scores/test_backends.py"]
# For an H100: the default panel, as a multiple of the bare product.
TARGETS = {16_384: 1.0, 131_072: 0.5}
# The whole product of 131,072 vectors would take 69 GB, so it is made in strips of this many rows.
STRIP = 16_384


def bare_product(vectors, device):
    x = torch.as_tensor(vectors, device=device)
    out = x.new_empty(min(STRIP, len(x)), len(x))

    def multiply():
        with exact_products(x.device):
            for strip in x.split(STRIP):
                torch.mm(strip, x.T, out=out)
        out[0, 0].item()  # Waits for the device.

    return multiply


def engine(table, device, shrink):
    """The upload is part of our time."""
    if reason := choose_backend(device, "auto"):
        print(f"  No fused kernel: {reason}")
    name, compute = backend_for(torch.device(device)).name, Compute(device)
    for rows, target in TARGETS.items():
        vectors, labels = unit_vectors(rows // shrink, dimensions=768)
        batch, unit = make_batch(vectors, labels), bare_product(vectors, device)
        for panel, scores in {"default panel": LABELLED_PANEL, "scores=all": tuple(SCORES)}.items():
            figure = ratio(lambda: measure(batch, Request(scores), compute), unit, 3)  # noqa: B023
            limit = target if scores is LABELLED_PANEL else None
            table.add(f"{name}, N = {batch.rows:,}: {panel} / product", figure, at_most=limit)
    del unit
    batch = make_batch(*unit_vectors(1_000_000 // shrink, dimensions=768))
    took = best(lambda: measure(batch, Request(LABELLED_PANEL), compute), 2)
    table.add(f"{name}, N = {batch.rows:,}: default panel, s", took, at_most=10)


def agree(table, name, run, device):
    """`run` takes a device, and gives numbers that must not depend on it."""
    found, expected = np.array(run(device), float), np.array(run("cpu"), float)
    error = np.abs(found - expected) / (1 + np.abs(expected))
    table.add(f"{name}: off the CPU's, in millionths", 1e6 * error.max(), at_most=20)
    table.add(f"{name}: ms", 1e3 * best(lambda: run(device), 3))


def verdict(table, device, shrink):
    vectors, labels = unit_vectors(8192, classes=16, dimensions=128)
    baseline = embedgauge.Baseline(vectors[:4096], labels[:4096], device=device)

    def run(device):
        found = embedgauge.score(vectors[4096:], labels[4096:], baseline=baseline, device=device)
        return [found.verdict.status == "ok", *(each.observed for each in found.verdict.evidence)]

    agree(table, "A verdict on 4,096 rows", run, device)


def gate(table, device, shrink):
    vectors, labels = unit_vectors(1024, classes=16)
    worse = vectors + np.roll(vectors, 1, axis=0)

    def run(device):
        found = embedgauge.compare(vectors, worse, labels, device=device)
        return [found.outcome == "fail", *(each.candidate for each in found.scores.values())]

    agree(table, "The gate on 1,024 rows", run, device)


def search(table, device, shrink):
    corpus, _ = unit_vectors(65_536 // shrink)
    queries = corpus[: 2048 // shrink] + 8 * np.roll(corpus, 1, axis=1)[: 2048 // shrink]
    qrels = {row: {row: 1} for row in range(len(queries))}

    def run(device):
        found = embedgauge.score(queries=queries, corpus=corpus, qrels=qrels, device=device)
        return [each.value for each in found.scores.values()]

    agree(table, f"Search, {len(queries):,} × {len(corpus):,}", run, device)


def onnx(table, device, shrink):
    from embedgauge.encoders.repository import ModelRepository
    from tests.support.models import MODELS, wine_rows

    models, (rows, _) = ModelRepository(MODELS), wine_rows()
    on_cuda = models.embed("wine", rows, device=device).provider == "CUDAExecutionProvider"
    table.add("An ONNX model runs on CUDA", on_cuda, at_least=device != "cpu")

    def run(device):
        return models.embed("wine", rows, device=device).batch.vectors

    agree(table, "An ONNX model", run, device)


def service(table, device, shrink):
    from tests.support.server import serve

    vectors, labels = unit_vectors(4096)
    with (
        TemporaryDirectory() as folder,
        serve(Path(folder), "--devices", device) as server,
        embedgauge.Client(server.url) as client,
    ):

        def run(wanted):
            served = client.score(vectors, labels)
            found = served if wanted == device else embedgauge.score(vectors, labels, device=wanted)
            return [found.device == wanted, *(each.value for each in found.scores.values())]

        agree(table, "4,096 rows through `serve`", run, device)


PARTS = engine, verdict, gate, search, onnx, service


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = resolve_devices(parser.parse_args().device)[0]
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *TESTS], check=False)
    table = Table(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    table.add("The accuracy tests' exit status", tests.returncode, at_most=0)
    for part in PARTS:
        try:
            part(table, device, 1)
        except ModuleNotFoundError as error:
            table.add(f"{part.__name__}: not run, for want of {error.name}", 0, at_least=1)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
