import numpy as np
import pandas as pd
import pytest

from embedgauge.batch.limits import Limits
from embedgauge.errors import EmbedgaugeError, TooLargeError
from embedgauge.files.inputs import read_inputs
from embedgauge.files.layout import ColumnSpec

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
    found = read_inputs(tmp_path / "a.txt", ColumnSpec(labels=tmp_path / "y.txt"))
    assert (found.inputs, found.labels) == (["one, two", '"three'], ["a", "b"])


def test_two_columns_of_text(tmp_path):
    (tmp_path / "a.csv").write_text("title,body,label\nhi,there,a\n")
    with pytest.raises(EmbedgaugeError, match="any of 'title', 'body'; choose with --input-column"):
        read_inputs(tmp_path / "a.csv")
    assert read_inputs(tmp_path / "a.csv", ColumnSpec(input_column="body")).inputs == ["there"]


@pytest.mark.parametrize("name", WRITERS)
def test_rows_of_a_tabular_model(tmp_path, name):
    rows = pd.DataFrame({"Hue": [0.5, 1.5], "y": [3, 4], "other": ["a", "b"], "class": [1, 2]})
    WRITERS[name](rows, tmp_path / name)
    found = read_inputs(tmp_path / name, columns=["y", "hue"])
    assert found.inputs == [{"y": 3, "hue": 0.5}, {"y": 4, "hue": 1.5}]
    assert found.labels == [1, 2]
    with pytest.raises(EmbedgaugeError, match="there is no column 'ash'"):
        read_inputs(tmp_path / name, columns=["hue", "ash"])
    WRITERS[name](rows.assign(Hue=[0.5, None]), tmp_path / name)
    with pytest.raises(EmbedgaugeError, match=r"(row 1|line [23]): 'Hue' holds NaN or an empty"):
        read_inputs(tmp_path / name, columns=["y", "hue"])


def test_too_many_rows(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    with pytest.raises(TooLargeError):
        read_inputs(tmp_path / "a.txt", limits=Limits(max_vectors=2))


ROWS = "lost my card,card\nhow much,question\nquestion,question\nquery,question\n"


@pytest.mark.parametrize(
    ("name", "text", "layout"),
    [
        ("a.csv", f"message,topic\n{ROWS}", {"input_column": "message", "label_column": "topic"}),
        ("a.csv", f"text,topic\n{ROWS}", {"label_column": "topic"}),
        ("a.csv", f"Exported,Monday\ntext,label\n{ROWS}", {}),
        ("a.txt", f"text,label\n{ROWS}".replace(",", "\t"), {}),
    ],
)
def test_a_row_of_usual_names_is_no_header(tmp_path, name, text, layout):
    (tmp_path / name).write_text(text)
    found = read_inputs(tmp_path / name, ColumnSpec(**layout))
    assert found.inputs == ["lost my card", "how much", "question", "query"]
    assert found.labels == ["card", *["question"] * 3]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "message,topic\na,card\nb,question\nc,card\n", "could be line 1 or line 3"),
        ("a.csv", "lost my card\nhow much\n", "'lost my card' could be the header or the first"),
        ("a.tsv", 'text\tlabel\n"a\tx\nb\ty\nc"\tx\nd\ty\n', "line 2 opens a quote that closes in"),
        ("a.csv", "text,label\na,x\n,y\n", "line 3: 'text' is empty"),
        ("a.jsonl", '{"embedding": [1, 2]}\n' * 2, "leave out --model"),
    ],
)
def test_no_text_is_lost_in_silence(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(EmbedgaugeError, match=message):
        read_inputs(tmp_path / name)
