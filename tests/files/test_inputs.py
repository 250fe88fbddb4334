import math

import numpy as np
import pandas as pd
import pytest

from embedgauge.errors import EmbedgaugeError, TooLargeError
from embedgauge.files.inputs import read_inputs
from embedgauge.files.layout import Layout
from embedgauge.limits import Limits

TEXTS = ["label", "lost; stolen, or both", 'say "hi"\nagain', "NA", "12"]
LABELS = ["007", "7", "NA", "7", "7"]
WRITERS = {
    "a.csv": pd.DataFrame.to_csv,
    "a.tsv": lambda rows, path: rows.to_csv(path, sep="\t", index=False),
    "a.parquet": pd.DataFrame.to_parquet,
    "a.jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("column", ["Text", "customer_said"])
def test_texts(tmp_path, name, column):
    WRITERS[name](pd.DataFrame({column: TEXTS, "category": LABELS}), tmp_path / name)
    found = read_inputs(tmp_path / name)
    assert (found.inputs, found.labels, found.ids) == (TEXTS, LABELS, None)
    some = found.take(np.array([3, 1]))
    assert (some.inputs, some.labels, some.ids) == (["NA", TEXTS[1]], ["7", "7"], [3, 1])


def test_a_text_a_line(tmp_path):
    (tmp_path / "a.txt").write_text('one, two\n\n"three\n')
    (tmp_path / "y.txt").write_text("a\nb\n")
    found = read_inputs(tmp_path / "a.txt", Layout(labels=tmp_path / "y.txt"))
    assert (found.inputs, found.labels) == (["one, two", '"three'], ["a", "b"])


def test_two_columns_of_text(tmp_path):
    (tmp_path / "a.csv").write_text("title,body,label\nhi,there,a\n")
    with pytest.raises(EmbedgaugeError, match="any of 'title', 'body'; choose with --input-column"):
        read_inputs(tmp_path / "a.csv")
    assert read_inputs(tmp_path / "a.csv", Layout(input_column="body")).inputs == ["there"]


@pytest.mark.parametrize("name", WRITERS)
def test_rows_of_a_tabular_model(tmp_path, name):
    rows = pd.DataFrame({"Hue": [0.5, None], "y": [3, 4], "other": ["a", "b"], "class": [1, 2]})
    WRITERS[name](rows, tmp_path / name)
    found = read_inputs(tmp_path / name, columns=["y", "hue"])
    assert found.inputs[0] == {"y": 3, "hue": 0.5}
    assert math.isnan(found.inputs[1]["hue"])
    assert found.labels == [1, 2]
    with pytest.raises(EmbedgaugeError, match="there is no column 'ash'"):
        read_inputs(tmp_path / name, columns=["hue", "ash"])


def test_too_many_rows(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    with pytest.raises(TooLargeError):
        read_inputs(tmp_path / "a.txt", limits=Limits(max_vectors=2))
