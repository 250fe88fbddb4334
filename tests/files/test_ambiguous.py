"""Files that would give a plausible wrong batch if they were taken at face value."""

import json

import numpy as np
import pandas as pd
import pytest

import embedgauge
from embedgauge.batch.limits import DEFAULT_LIMITS
from embedgauge.errors import InvalidInputError
from embedgauge.files.layout import ColumnSpec
from embedgauge.files.reading import read_vector_file
from tests.support.saved_files import read_batch

RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.normal(size=(150, 9)).astype(np.float32)
LABELS = ["question", "answer", "other"] * 50
IDS = 1000 + RANDOM.permutation(150)
NAMES = [f"dim_{number}" for number in range(9)]


@pytest.mark.parametrize("vectors", [VECTORS, (30 * VECTORS).astype(np.int8)])
@pytest.mark.parametrize("header", [True, False])
def test_ids_stacked_beside_the_dimensions(tmp_path, vectors, header):
    path = tmp_path / "a.csv"
    layout = ColumnSpec(label_column="label" if header else "1")

    def save(values):
        frame = pd.DataFrame(values, index=pd.Index(LABELS, name="label"))
        frame.to_csv(path, header=header)

    save(np.c_[IDS, vectors])
    with pytest.raises(InvalidInputError, match="may be a label or an id"):
        read_batch(path, layout)
    save(vectors)
    assert np.array_equal(read_batch(path, layout).vectors[:, 0], vectors)


def test_a_dead_unit_beside_labels_is_a_dimension(tmp_path):
    pd.DataFrame(np.c_[np.zeros(150), VECTORS]).assign(label=LABELS).to_csv(tmp_path / "a.csv")
    assert read_batch(tmp_path / "a.csv").dimensions == 10


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json", lambda path: path.write_text(json.dumps(dict(enumerate(VECTORS.tolist()))))),
        ("a.json", lambda path: pd.DataFrame(VECTORS).to_json(path, orient="index")),
        ("a.npz", lambda path: np.savez(path, *VECTORS)),
    ],
)
def test_numbered_keys_could_be_rows_or_dimensions(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(InvalidInputError, match="could be a row or a dimension"):
        read_batch(tmp_path / name)
    assert read_batch(tmp_path / name, ColumnSpec(vector_column="*")).rows == 9


@pytest.mark.parametrize(
    ("lines", "column", "message"),
    [
        (["category", *LABELS[1:]], None, "149 labels for 150 rows"),
        (["species", *LABELS[1:]], "species", "149 labels for 150 rows"),
        (["id", *IDS], None, "the labels could be any of 'id'"),
    ],
)
def test_a_header_is_no_label(tmp_path, lines, column, message):
    np.save(tmp_path / "a.npy", VECTORS)
    layout = ColumnSpec(labels=tmp_path / "y.csv", label_column=column)
    layout.labels.write_text("\n".join(map(str, lines)))
    with pytest.raises(InvalidInputError, match=message):
        read_batch(tmp_path / "a.npy", layout)
    layout.labels.write_text("\n".join(LABELS))
    assert read_batch(tmp_path / "a.npy", layout).labels.per_row() == LABELS


@pytest.mark.parametrize("late", ["dim_8", "label"])
def test_a_column_that_only_later_rows_have(tmp_path, late):
    frame = pd.DataFrame(VECTORS, columns=NAMES).assign(label=LABELS)
    parts = frame[:120].drop(columns=late), frame[120:]
    (tmp_path / "parts").mkdir()
    for number, part in enumerate(parts):
        part.to_parquet(tmp_path / "parts" / f"part-{number}.parquet")
    records = [record for part in parts for record in part.to_dict("records")]
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    for name in ("parts", "a.json", "a.jsonl"):
        with pytest.raises(InvalidInputError, match=f"later rows have '{late}'"):
            read_batch(tmp_path / name)


def test_ids_that_pandas_keeps_as_a_range(tmp_path):
    index = pd.RangeIndex(5, 6005, 2, name="id")
    pd.DataFrame({"embedding": [[1.0, 2.0]] * 3000}, index).to_parquet(tmp_path / "a.parquet")
    assert read_batch(tmp_path / "a.parquet").ids == list(index)


def test_labels_in_a_nameless_index_are_pointed_out(tmp_path):
    pd.DataFrame(VECTORS, index=LABELS).to_csv(tmp_path / "a.csv")
    (note,) = read_vector_file(tmp_path / "a.csv", ColumnSpec(), DEFAULT_LIMITS).notes
    assert "if they are among 'Unnamed: 0'" in note


def test_files_with_a_bom_joined_by_cat(tmp_path):
    text = "\ufeff" + pd.DataFrame(VECTORS, columns=NAMES).to_csv(index=False)
    (tmp_path / "a.csv").write_text(2 * text, encoding="utf-8")
    assert np.array_equal(read_batch(tmp_path / "a.csv").vectors[:, 0], np.r_[VECTORS, VECTORS])


def test_a_frames_label_column_is_no_dimension():
    with pytest.raises(InvalidInputError, match="the column 'Label'"):
        embedgauge.score(pd.DataFrame(VECTORS).assign(Label=1), LABELS)
