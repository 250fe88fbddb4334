import json

import numpy as np
import pytest

from embedgauge.batch.limits import DEFAULT_LIMITS
from embedgauge.errors import EmbedgaugeError
from embedgauge.files.layout import ColumnSpec
from embedgauge.files.reading import spool_vector_file
from tests.support import saved_files as saved
from tests.support.saved_files import IDS, LABELS, VECTORS, assert_clean, read_batch

LINES = "\n".join(LABELS) + "\n"
PAIRS = "id,label\n" + "".join(f"{row},{label}\n" for row, label in zip(IDS, LABELS, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(name, text, vectors="bare.npy", **layout):
        (tmp_path / name).write_text(text)
        return read_batch(
            saved.save(tmp_path, vectors), ColumnSpec(labels=tmp_path / name, **layout)
        )

    return read


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        ("y.txt", LINES, None),
        ("y.txt", f"\ufefflabel\n{LINES}\n", None),
        ("y.csv", LINES, None),
        ("y.csv", f"0\n{LINES}", None),
        ("y.csv", f"intent\n{LINES}", None),
        ("y.csv", PAIRS, IDS),
        ("y.csv", PAIRS.replace(",", ";"), IDS),
        ("y.csv", PAIRS.replace(",", "\t"), IDS),
        ("y.tsv", PAIRS.replace(",", "\t"), IDS),
        ("y.json", json.dumps(LABELS), None),
    ],
)
def test_a_file_of_labels(read, name, text, ids):
    assert_clean(read(name, text), ids=ids)


def test_npy_labels(tmp_path):
    np.save(tmp_path / "y.npy", LABELS)
    layout = ColumnSpec(labels=tmp_path / "y.npy")
    assert_clean(read_batch(saved.save(tmp_path, "bare.npy"), layout), ids=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES[4:], "11 labels for 12 rows"),
        (LINES + "7\n", "13 labels for 12 rows"),
        ("label\n" + LINES[4:], "11 labels for 12 rows"),
        (PAIRS.replace("id,label", "a,b"), "could be any of 'a', 'b'"),
    ],
)
def test_labels_that_do_not_fit(read, text, message):
    with pytest.raises(EmbedgaugeError, match=rf"y\.csv: .*{message}"):
        read("y.csv", text)


@pytest.mark.parametrize("given", ["", "tensors.tsv"])
def test_the_projector_pair(tmp_path, given):
    labels = ['"quoted', "a, b", "label"] * 4
    np.savetxt(tmp_path / "tensors.tsv", VECTORS, delimiter="\t")
    (tmp_path / "metadata.tsv").write_text("\n".join(labels))
    assert_clean(read_batch(tmp_path / given), labels, None)


def test_projector_metadata_of_several_columns_is_not_quoted(tmp_path):
    rows = [f'"so it begins\t{label}\t{"de" if n < 4 else "en"}' for n, label in enumerate(LABELS)]
    (tmp_path / "m.tsv").write_text("\n".join(["Text\tTopic\tLanguage", *rows]))
    layout = ColumnSpec(labels=tmp_path / "m.tsv", label_column="topic", by="language")
    with spool_vector_file(saved.save(tmp_path, "bare.tsv"), layout, DEFAULT_LIMITS) as file:
        assert_clean(file.take(), ids=None)
        assert file.identities.slices == ["de"] * 4 + ["en"] * 8
