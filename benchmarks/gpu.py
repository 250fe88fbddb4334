"""The engine against a bare product on a GPU, upload included. Needs only torch and numpy."""

import sys

import torch

from benchmarks.batches import THREE_LOSSES, unit_vectors
from benchmarks.timing import Table, ratio
from embedgauge.batch import make_batch
from embedgauge.engine.compute import Compute
from embedgauge.engine.devices import exact_products, resolve_devices
from embedgauge.scores.measure import measure
from embedgauge.scores.measurement import Request
from embedgauge.scores.table import LABELLED_PANEL, SCORES

PANELS = {
    "three losses": (THREE_LOSSES, None),
    "default panel": (LABELLED_PANEL, 1.0),
    "scores=all": (tuple(SCORES), None),
}
# The whole product of 131,072 vectors would take 69 GB, so it is made in strips of this many rows.
STRIP = 16_384


def bare_product(vectors, device: str):
    x = torch.as_tensor(vectors, device=device)
    out = x.new_empty(min(STRIP, len(x)), len(x))

    def multiply() -> None:
        with exact_products(x.device):
            for strip in x.split(STRIP):
                torch.mm(strip, x.T, out=out)
        out[0, 0].item()  # Waits for the device.

    return multiply


def run(table: Table, device: str, rows: int) -> None:
    vectors, labels = unit_vectors(rows, dimensions=768)
    batch, unit = make_batch(vectors, labels), bare_product(vectors, device)
    for name, (scores, target) in PANELS.items():
        figure = ratio(
            lambda scores=scores: measure(batch, Request(scores), Compute(device)), unit, rounds=3
        )
        table.add(f"N = {rows:,}: {name} / bare product", figure, at_most=target)


def main() -> int:
    device = resolve_devices("cuda")[0]
    table = Table(f"{torch.cuda.get_device_name(device)}: D = 768, torch {torch.__version__}")
    for rows in (16_384, 131_072):
        run(table, device, rows)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
