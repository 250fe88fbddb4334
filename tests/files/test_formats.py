import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from pyarrow import parquet

from embedgauge.batch.limits import DEFAULT_LIMITS, Limits
from embedgauge.errors import EmbedgaugeError, NonFiniteError, TooLargeError, UndecodableError
from embedgauge.files.layout import ColumnSpec
from embedgauge.files.reading import read_vector_file, spool_vector_file
from tests.support import saved_files as saved
from tests.support.bodies import claiming
from tests.support.saved_files import IDS, LABELS, VECTORS, assert_clean, read_batch

ALL = [*saved.WRITERS, *saved.OTHER_WRITERS]


@pytest.mark.parametrize("name", saved.WRITERS)
def test_every_format_gives_the_same_batch(tmp_path, name):
    file = read_vector_file(saved.save(tmp_path, name), ColumnSpec(), DEFAULT_LIMITS)
    assert_clean(file.take())
    assert file.notes == []


@pytest.mark.parametrize("name", ["bare.npy", "bare.tsv", "bare.txt", "bare.json"])
def test_bare_vectors(tmp_path, name):
    assert_clean(read_batch(saved.save(tmp_path, name)), labels=None, ids=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_safetensors(tmp_path, dtype):
    tensors = {"Embeddings": torch.tensor(VECTORS, dtype=dtype), "labels": torch.arange(12)}
    safetensors.torch.save_file(tensors | {"step": torch.tensor(3)}, tmp_path / "a.safetensors")
    assert_clean(read_batch(tmp_path / "a.safetensors"), list(range(12)), None)


FEATURES = VECTORS.reshape(12, 2, 5)
FEATURE_WRITERS = {
    "a.npz": lambda path: np.savez(path, features=FEATURES),
    "a.npy": lambda path: np.save(path, FEATURES),
    "a.json": lambda path: path.write_text(json.dumps({"features": FEATURES.tolist()})),
    "a.parquet": lambda path: parquet.write_table(pa.table({"features": FEATURES.tolist()}), path),
    "python.csv": lambda path: path.write_text(
        "features\n" + "".join(f'"{row}"\n' for row in FEATURES.tolist())
    ),
    "numpy.csv": lambda path: path.write_text(
        "features\n" + "".join(f'"{row}"\n' for row in FEATURES)
    ),
}


@pytest.mark.parametrize("name", FEATURE_WRITERS)
def test_features(tmp_path, name):
    FEATURE_WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(read_batch(tmp_path / name).vectors, FEATURES, strict=True)


def test_unpooled_embeddings_are_not_taken_for_partitions(tmp_path):
    np.savez(tmp_path / "a.npz", embeddings=FEATURES)
    with pytest.raises(EmbedgaugeError, match="has 2 vectors a row; pool them"):
        read_batch(tmp_path / "a.npz")
    assert read_batch(tmp_path / "a.npz", ColumnSpec(vector_column="embeddings")).partitions == 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": VECTORS, "y": LABELS},
        {"arr_0": VECTORS, "arr_1": LABELS},
        {"features": VECTORS, "labels": np.array(LABELS)[:, None], "classes": ["007", "7", "NA"]},
        {"pooled": VECTORS, "Target": LABELS, "texts": np.array(LABELS, object)},
    ],
)
def test_usual_names_of_arrays(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    assert_clean(read_batch(tmp_path / "a.npz"), ids=None)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "a.pkl", "a.pt", "pickled.npy"])
def test_nothing_is_unpickled(tmp_path, name):
    path, objects = tmp_path / name, np.array([Trap(tmp_path / "sprung")] * 12)
    if name == "a.npz":
        np.savez(path, embeddings=VECTORS, labels=objects)
    elif name == "a.npy":
        np.save(path, objects)
    else:
        path.write_bytes(pickle.dumps(objects))
    with pytest.raises(EmbedgaugeError, match=r"never loaded|not an array"):
        read_batch(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "name", [name for name in ALL if not name.endswith((".csv", ".tsv", ".txt"))]
)
def test_a_file_cut_short_is_refused(tmp_path, name):
    path = saved.save(tmp_path, name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UndecodableError, match=name):
        read_batch(path)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (None, "row 7: 'embedding' is empty"),
        ([1.0], "row 7: 'embedding' has 1 values but the rows before it have 10"),
        ([None] * 10, "row 7: 'embedding' holds NaN or an empty value"),
        ([float("inf")] * 10, "row 7: 'embedding' holds Infinity"),
        ([1e39] * 10, "row 7: 'embedding' holds a value beyond float32's range"),
    ],
)
@pytest.mark.parametrize("name", ["a.arrow", "a.json"])
def test_a_bad_vector_is_named_by_its_row(tmp_path, name, cell, message):
    table = saved.arrow(pa.array([*VECTORS[:7].tolist(), cell, *VECTORS[8:].tolist()]))
    if name == "a.arrow":
        saved.write_stream(table, tmp_path / name)
    else:
        (tmp_path / name).write_text(json.dumps(table.to_pylist()))
    with pytest.raises(EmbedgaugeError, match=message):
        read_batch(tmp_path / name)


def test_json_lines_are_named_by_line(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"vector": [1, 2]}\n\n{"vector": [NaN, 2]}\n')
    with pytest.raises(NonFiniteError, match="line 3: 'vector' holds NaN"):
        read_batch(path)


def test_json_labels_keep_every_digit_and_may_be_nested(tmp_path):
    labels = [2**53, 2**53 + 1, 2**70, 2**70 + 1]
    rows = [{"values": [1, 2], "metadata": {"kind": label}} for label in labels]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batch = read_batch(tmp_path / "a.jsonl", ColumnSpec(label_column="metadata.kind"))
    assert batch.labels.per_row() == labels


def test_options_in_a_file_are_pointed_out(tmp_path):
    (tmp_path / "a.json").write_text('{"embeddings": [[1, 2]], "k": 5}')
    (note,) = read_vector_file(tmp_path / "a.json", ColumnSpec(), DEFAULT_LIMITS).notes
    assert "'k' in the file are not used" in note


def test_too_few_labels(tmp_path):
    np.savez(tmp_path / "a.npz", embeddings=VECTORS, labels=LABELS[:5])
    with pytest.raises(EmbedgaugeError, match="'labels' has 5 entries but 'embeddings' has 12"):
        read_batch(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "limit", [{"max_vectors": 11}, {"max_dimensions": 9}, {"max_body_bytes": 479}]
)
def test_limits(tmp_path, name, limit):
    with pytest.raises(TooLargeError):
        read_batch(saved.save(tmp_path, name), limits=Limits(**limit))


def test_a_limit_is_checked_on_the_header_alone(tmp_path):
    header = claiming((10**6, 10**4))
    with (tmp_path / "a.npy").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + 4 * 10**10)  # a hole, which takes no room
    with pytest.raises(TooLargeError, match=r"200,000 vectors; use a sample"):
        read_batch(tmp_path / "a.npy")


@pytest.mark.parametrize("name", saved.WRITERS)
def test_a_spooled_file_may_be_past_the_limit(tmp_path, name):
    rows = np.array([11, 0, 5])
    with spool_vector_file(saved.save(tmp_path, name), ColumnSpec(), Limits(max_vectors=3)) as file:
        batch = file.take(rows)
        with pytest.raises(TooLargeError):
            file.take()
    np.testing.assert_array_equal(batch.vectors[:, 0], VECTORS[rows])
    assert batch.ids == [IDS[row] for row in rows]
    assert batch.labels.per_row() == [LABELS[row] for row in rows]


@pytest.mark.parametrize("name", ["plain.npz", "fortran.npz"])
def test_arrays_stay_in_step_over_many_pieces(tmp_path, monkeypatch, name):
    monkeypatch.setattr("embedgauge.files.arrays.PIECE_VALUES", 50)
    assert_clean(read_batch(saved.save(tmp_path, name)))


def test_no_damaged_byte_of_a_parquet_footer_ends_the_process(tmp_path):
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"embedding": [[1.0, 2.0]] * 2}), path, store_schema=False)
    sound, refused = path.read_bytes(), 0
    footer = int.from_bytes(sound[-8:-4], "little")
    for position in range(len(sound) - 8 - footer, len(sound) - 8):
        for byte in (0, 2, 4):
            path.write_bytes(sound[:position] + bytes([byte]) + sound[position + 1 :])
            try:
                assert read_batch(path).dimensions == 2
            except EmbedgaugeError:
                refused += 1
    assert refused > footer
