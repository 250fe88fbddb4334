"""Trains the wine encoder with Supervised-VPCL, and writes model.onnx and held-out.csv.

python models/wine/recipe.py [FOLDER]
"""

import csv
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from embedgauge.encoders.partitions import partition_masks
from embedgauge.losses import SupervisedVPCL

HERE = Path(__file__).parent
SEED = 0
STEPS = 300
NOISE = 0.5  # In standard deviations. A hundred rows would otherwise be learnt by heart.


class Encoder(nn.Module):
    """Raw values and a 0/1 mask of the partition's columns, to one vector."""

    def __init__(self, training_rows: Tensor) -> None:
        super().__init__()
        self.mean = nn.Buffer(training_rows.mean(0))
        self.spread = nn.Buffer(training_rows.std(0))
        self.layers = nn.Sequential(nn.Linear(2 * len(self.mean), 64), nn.ReLU(), nn.Linear(64, 16))

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        scaled = (values - self.mean) / self.spread * mask
        return self.layers(torch.cat([scaled, mask], -1))


def train(rows: Tensor, labels: Tensor, masks: Tensor) -> Encoder:
    encoder = Encoder(rows)
    loss = SupervisedVPCL(temperature=0.2, base_temperature=0.2, similarity="cosine")
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=3e-3)
    masks = masks.expand(len(rows), -1, -1)
    for _ in range(STEPS):
        noisy = rows[:, None] + NOISE * encoder.spread * torch.randn(masks.shape)
        optimizer.zero_grad()
        loss(encoder(noisy, masks), labels).backward()
        optimizer.step()
    return encoder.eval()


def export(encoder: Encoder, example: Tensor, path: Path) -> None:
    any_rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        encoder,
        (example, torch.ones_like(example)),
        input_names=["values", "mask"],
        output_names=["embedding"],
        dynamic_shapes=(any_rows, any_rows),
        opset_version=18,
        verbose=False,
    )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    onnx.save(model, path)


def main(folder: Path) -> None:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)
    manifest = tomllib.loads((HERE / "model.toml").read_text(encoding="utf-8"))
    columns = manifest["columns"]
    wine = load_wine()
    table = wine.data[:, [wine.feature_names.index(name) for name in columns]]
    training, held_out = train_test_split(
        np.arange(len(table)), test_size=0.4, stratify=wine.target, random_state=SEED
    )
    masks = partition_masks(len(columns), manifest["partitions"], manifest["overlap_ratio"])
    rows = torch.tensor(table[training], dtype=torch.float32)
    encoder = train(rows, torch.tensor(wine.target[training]), torch.tensor(masks))
    export(encoder, rows, folder / "model.onnx")

    with (folder / "held-out.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "label", *columns])
        for row in sorted(held_out):
            writer.writerow([row, f"cultivar_{wine.target[row] + 1}", *table[row].tolist()])


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
