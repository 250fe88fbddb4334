"""Reading users' files, against the call that an engineer would write for each format.

python -m benchmarks.files [ROWS]
"""

import ast
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import Table, ratio
from embedgauge.files.reading import read_vector_file

DIMENSIONS = 384


def stacked(column) -> np.ndarray:
    return np.array(column.tolist(), np.float32)


def cases(rows: int):
    """Each format's name, file name, writer and peer."""
    vectors = np.random.default_rng(0).normal(size=(rows, DIMENSIONS)).astype(np.float32)
    labels = [f"class {row % 64}" for row in range(rows)]
    wide = pd.DataFrame(vectors).assign(label=labels)
    listed = pd.DataFrame({"label": labels, "embedding": vectors.tolist()})
    yield (
        "CSV, a column a dimension; pandas.read_csv",
        "wide.csv",
        wide.to_csv,
        lambda path: pd.read_csv(path).iloc[:, 1:-1].to_numpy(np.float32),
    )
    yield (
        "CSV, a list a cell; read_csv and literal_eval",
        "listed.csv",
        listed.to_csv,
        lambda path: stacked(pd.read_csv(path)["embedding"].map(ast.literal_eval)),
    )
    yield (
        "JSON Lines; pandas.read_json",
        "listed.jsonl",
        lambda path: listed.to_json(path, orient="records", lines=True),
        lambda path: stacked(pd.read_json(path, lines=True)["embedding"]),
    )
    yield (
        "Parquet; pandas.read_parquet",
        "listed.parquet",
        listed.assign(embedding=list(vectors)).to_parquet,
        lambda path: stacked(pd.read_parquet(path)["embedding"]),
    )


def main(rows: int = 10_000) -> None:
    table = Table(f"Reading {rows:,} × {DIMENSIONS}, as a multiple of the peer's time")
    with tempfile.TemporaryDirectory() as folder:
        for title, name, write, peer in cases(rows):
            path = Path(folder, name)
            write(path)
            figure = ratio(
                lambda p=path: read_vector_file(p).take(), lambda p=path, f=peer: f(p), rounds=3
            )
            table.add(title, figure)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
