"""The engine's speed through `embedgauge.score()`, against a bare product and against its peers."""

import sys
from functools import partial

import numpy as np
import torch
from pytorch_metric_learning import distances, losses, miners
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from sklearn.metrics import silhouette_score

import embedgauge
from benchmarks.batches import THREE_LOSSES, unit_vectors
from benchmarks.timing import Table, ratio


def ours(vectors, labels, **options):
    return partial(embedgauge.score, vectors, labels, device="cpu", **options)


def bare_product(vectors):
    x, out = torch.from_numpy(vectors), torch.empty(len(vectors), len(vectors))
    return lambda: torch.mm(x, x.T, out=out)


@torch.inference_mode()
def peer_losses(vectors, labels):
    """pytorch-metric-learning's batch-hard triplet loss plus its SupCon loss."""
    x, y = torch.as_tensor(vectors), torch.as_tensor(labels)
    squared = distances.LpDistance(normalize_embeddings=False, power=2)
    triplet = losses.TripletMarginLoss(margin=0, smooth_loss=True, distance=squared)
    hardest = miners.BatchHardMiner(distance=squared)(x, y)
    return triplet(x, y, hardest).item(), losses.SupConLoss(temperature=10)(x, y).item()


def peer_panel(vectors, labels):
    peer_losses(vectors, labels)
    wanted = ("precision_at_1", "r_precision", "mean_average_precision_at_r")
    AccuracyCalculator(include=wanted, k="max_bin_count").get_accuracy(vectors, labels)
    silhouette_score(vectors, labels)


def against_the_product(table: Table, rows: int, targets: tuple[float, ...], rounds: int) -> None:
    batch = unit_vectors(rows)
    unit = bare_product(batch[0])
    panels = {"three losses": THREE_LOSSES, "default panel": None, "scores=all": "all"}
    for (name, scores), target in zip(panels.items(), targets, strict=True):
        figure = ratio(ours(*batch, scores=scores), unit, rounds)
        table.add(f"N = {rows:,}: {name} / bare product", figure, at_most=target)


def against_the_plain_case(table: Table, rows: int, rounds: int) -> None:
    vectors, labels = unit_vectors(rows)
    lengths = np.random.default_rng(1).uniform(10, 30, (rows, 1)).astype(np.float32)
    cases = {
        "two classes": unit_vectors(rows, 2),
        "N/2 classes": unit_vectors(rows, rows // 2),
        "unnormalised": (vectors * lengths, labels),
        "collapsed": (np.tile(vectors[0], (rows, 1)), labels),
    }
    figure = ratio(ours(vectors, labels, k=16), ours(vectors, labels), rounds)
    table.add(f"N = {rows:,}: k = 16 / k = 1", figure, at_most=2)
    for scores, panel in ((None, "default panel"), ("all", "scores=all")):
        for name, batch in cases.items():
            plain = ours(vectors, labels, scores=scores)
            figure = ratio(ours(*batch, scores=scores), plain, rounds)
            table.add(f"N = {rows:,}: {name} / plain, {panel}", figure, at_most=2.5)


def against_the_peers(table: Table) -> None:
    for rows, target, rounds in ((256, 1, 51), (4096, 15, 3)):
        batch = unit_vectors(rows)
        figure = ratio(partial(peer_losses, *batch), ours(*batch), rounds)
        table.add(f"N = {rows:,}: peer's two losses / default panel", figure, at_least=target)
    figure = ratio(partial(peer_panel, *batch), ours(*batch, scores="all"), 3)
    table.add("N = 4,096: peers' losses, retrieval and silhouette / scores=all", figure)


def main() -> int:
    table = Table(f"Engine: D = 384, {torch.get_num_threads()} threads, torch {torch.__version__}")
    against_the_product(table, 4096, (0.8, 1.0, 4), rounds=21)
    against_the_product(table, 16384, (0.65, 0.8, 4), rounds=5)
    against_the_plain_case(table, 4096, rounds=9)
    against_the_peers(table)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
