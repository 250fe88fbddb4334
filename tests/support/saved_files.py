"""One small batch, saved in every way that the readers know, by the libraries that people use."""

import base64
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.numpy
from pyarrow import feather, ipc, parquet

from embedgauge.batch.limits import DEFAULT_LIMITS
from embedgauge.files.layout import USUAL_LAYOUT
from embedgauge.files.reading import read_vector_file

# Sixty-fourths are exact in every dtype and every printed form. Ten columns take the fast path.
VECTORS = (np.random.default_rng(0).integers(-127, 128, (12, 10)) / 64).astype(np.float32)
LABELS = ["007", "7", "NA"] * 4
IDS = list(range(100, 112))

SPARK_VECTOR = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


def frame(cells=None):
    return pd.DataFrame({"id": IDS, "label": LABELS, "embedding": cells or VECTORS.tolist()})


def wide(name="d{}"):
    columns = {name.format(number): column for number, column in enumerate(VECTORS.T)}
    return pd.DataFrame({"id": IDS, "label": LABELS, **columns})


def arrow(vectors=None, name="embedding"):
    return pa.table({"id": IDS, "label": LABELS, name: vectors or pa.array(VECTORS.tolist())})


def spark_vectors(sparse_rows=()):
    def struct(row, vector):
        if row not in sparse_rows:
            return {"type": 1, "values": vector.tolist()}
        indices = np.flatnonzero(vector)
        return {"type": 0, "size": len(vector), "indices": indices, "values": vector[indices]}

    return pa.array([struct(*item) for item in enumerate(VECTORS)], SPARK_VECTOR)


def write_stream(table, path):
    with ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


def _npz(save=np.savez, vectors=VECTORS):
    return lambda path: save(path, embeddings=vectors, labels=LABELS, ids=IDS)


def _parquet(vectors, name="embedding"):
    return lambda path: parquet.write_table(arrow(vectors, name), path, row_group_size=5)


def _printed(show):
    return lambda path: frame([show(vector) for vector in VECTORS]).to_csv(path)


def _json(document):
    return lambda path: path.write_text(json.dumps(document))


def _base64(vector):
    return base64.b64encode(vector.tobytes()).decode()


_RECORDS = frame().to_dict("records")

WRITERS = {
    "plain.npz": _npz(),
    "compressed.npz": _npz(np.savez_compressed),
    "fortran.npz": _npz(vectors=np.asfortranarray(VECTORS, ">f8")),
    "list.parquet": _parquet(None),
    "large.parquet": _parquet(pa.array(VECTORS.tolist(), pa.large_list(pa.float32()))),
    "fixed.parquet": _parquet(pa.FixedSizeListArray.from_arrays(VECTORS.ravel().astype("f2"), 10)),
    "tensor.parquet": _parquet(pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)),
    "spark-dense.parquet": _parquet(spark_vectors(), "features"),
    "spark-sparse.parquet": _parquet(spark_vectors({2, 7}), "features"),
    "wide.parquet": lambda path: (
        wide().astype({"label": "category"}).set_axis(IDS).to_parquet(path)
    ),
    "file.feather": lambda path: feather.write_feather(arrow(), path),
    "stream.arrow": lambda path: write_stream(arrow(), path),
    "body.json": _json({"embeddings": VECTORS.tolist(), "labels": LABELS, "ids": IDS}),
    "base64.json": _json({"embeddings": [*map(_base64, VECTORS)], "labels": LABELS, "ids": IDS}),
    "openai.json": _json({"data": [{"index": n, **row} for n, row in enumerate(_RECORDS)][::-1]}),
    **{
        f"{orient}.json": lambda path, orient=orient: frame().to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "wide.json": lambda path: wide("{}").to_json(path),
    "lines.jsonl": lambda path: frame().to_json(path, orient="records", lines=True),
    "lines.json.gz": lambda path: wide().to_json(path, orient="records", lines=True),
    "wide.csv": lambda path: wide().to_csv(path, index=False),
    "indexed.csv": lambda path: wide("{}").to_csv(path),
    "reversed.csv": lambda path: wide("emb[{}]").iloc[:, ::-1].to_csv(path),
    "german.csv": lambda path: wide("{}").to_csv(path, sep=";", decimal=","),
    "quoted.csv.gz": lambda path: wide().to_csv(path, quoting=1),
    "wide.tsv": lambda path: wide().to_csv(path, sep="\t"),
    "python.csv": _printed(lambda vector: str(vector.tolist())),
    "numpy.csv": _printed(lambda vector: np.array2string(vector, max_line_width=30)),
    "repr.csv": _printed(repr),
    "scalars.csv": _printed(lambda vector: str(list(vector))),
    "tuple.csv": _printed(lambda vector: str(tuple(vector.tolist()))),
    "torch.csv": _printed(lambda vector: f"tensor({vector.tolist()}, device='cuda:0')"),
    "postgres.csv": _printed(lambda vector: "{" + ",".join(map(str, vector)) + "}"),
    "spaces.csv": _printed(lambda vector: " ".join(map(str, vector))),
}

# These formats cannot hold the labels as text.
OTHER_WRITERS = {
    "bare.npy": lambda path: np.save(path, VECTORS),
    "tensors.safetensors": lambda path: safetensors.numpy.save_file(
        {"embeddings": VECTORS, "labels": np.arange(12) % 3}, path
    ),
    "bare.tsv": lambda path: np.savetxt(path, VECTORS, delimiter="\t"),
    "bare.txt": lambda path: np.savetxt(path, VECTORS),
    "bare.json": _json(VECTORS.tolist()),
}


def save(folder, name):
    path = folder / name
    (WRITERS | OTHER_WRITERS)[name](path)
    return path


def assert_clean(batch, labels=LABELS, ids=IDS):
    np.testing.assert_array_equal(batch.vectors, VECTORS[:, None], strict=True)
    assert (batch.labels and batch.labels.per_row()) == labels
    assert batch.ids == ids


def read_batch(path, layout=USUAL_LAYOUT, limits=DEFAULT_LIMITS):
    return read_vector_file(path, layout, limits).take()
