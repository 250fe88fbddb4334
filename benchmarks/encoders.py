"""MiniLM through the model repository, against sentence-transformers on the same threads."""

import argparse
import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

import embedgauge
from benchmarks.timing import Table, ratio, seconds
from embedgauge.encoders.repository import ModelRepository
from embedgauge.files.inputs import read_inputs

MODELS = Path(__file__).parents[1] / "models"
LOSSES = (
    "batch_hard_triplet_loss",
    "negative_only_triplet_loss",
    "supervised_vpcl_loss",
    "supervised_vpcl_paper_loss",
)
RANKINGS = (
    "precision_at_1",
    "recall_at_10",
    "r_precision",
    "map_at_r",
    "mean_reciprocal_rank",
    "triplet_accuracy",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="labelled texts, such as Banking77's test split")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = read_inputs(arguments.file)
    repository = ModelRepository(MODELS)
    vectors = {}

    def ours(model: str = "minilm") -> None:
        vectors[model] = repository.embed(model, rows.inputs).batch.vectors

    table = Table(f"{len(rows):,} texts on {torch.get_num_threads()} threads")
    peer = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    speed = ratio(lambda: vectors.update(peer=peer.encode(rows.inputs)), ours, arguments.rounds)
    table.add("speed, as a multiple of sentence-transformers'", speed, at_least=1)
    repository.embed("minilm-int8", rows.inputs[:1])
    table.add("int8: texts a second", len(rows) / seconds(lambda: ours("minilm-int8")))

    mine, theirs = (
        embedgauge.score(vectors[side], rows.labels, scores=LOSSES + RANKINGS).scores
        for side in ("minilm", "peer")
    )
    for kind, names, most in (("a loss", LOSSES, 100), ("a ranking score", RANKINGS, 2000)):
        gap = max(abs(mine[name].value - theirs[name].value) for name in names)
        table.add(f"largest difference in {kind}, in millionths", gap * 1e6, at_most=most)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
