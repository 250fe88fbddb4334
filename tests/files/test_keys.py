"""Two files pair on their key, and by position only where nothing speaks against it."""

import json
import re
from uuid import UUID

import numpy as np
import pandas as pd
import pytest

from embedgauge.errors import EmbedgaugeError
from embedgauge.files.layout import ColumnSpec
from embedgauge.files.reading import key_alike, read_vector_file
from embedgauge.gate.pairing import pair_rows

ROWS = np.arange(24)
SHUFFLED = np.random.default_rng(0).permutation(24)
LABELS = [("fern", "moss", "reed")[row % 3] for row in ROWS]
# A row's first dimension is its number.
VECTORS = pd.DataFrame({"dim_0": ROWS + 0.0, "dim_1": 0.5})
FILES = [f"img{row}.jpg" for row in ROWS]
UUIDS = [UUID(int=2**127 + 99 * int(row)) for row in ROWS]
LONG = [f"{'so long ' * 50}{row}" for row in ROWS]


def save(frame, path, **style):
    if path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
    else:
        frame.to_csv(path, **{"index": False} | style)
    return path


@pytest.fixture
def join(tmp_path):
    def join(vectors, labels, name="y.csv", style=(), **layout):
        if isinstance(labels, str):
            (tmp_path / name).write_text(labels)
        else:
            save(labels, tmp_path / name, **dict(style))
        spec = ColumnSpec(labels=tmp_path / name, **layout)
        return read_vector_file(save(vectors, tmp_path / "x.parquet"), spec)

    return join


@pytest.fixture
def pair(tmp_path):
    def pair(*frames, asked=None):
        layout = ColumnSpec(paired=True, lenient=True, id_column=asked)
        paths = [save(frame, tmp_path / f"{n}.csv") for n, frame in enumerate(frames)]
        files = key_alike(*(read_vector_file(path, layout) for path in paths), asked)
        found = pair_rows(*(file.take() for file in files))
        np.testing.assert_array_equal(found.current.vectors, found.candidate.vectors)
        return " ".join([*files[1].notes, *(notice.message for notice in found.notices)])

    return pair


def labelled(**columns):
    return pd.DataFrame(columns | {"label": LABELS})


def assert_right(file, unlabelled=()):
    batch = file.take()
    rows = batch.vectors[:, 0, 0].astype(int)
    assert batch.labels.per_row() == [None if row in unlabelled else LABELS[row] for row in rows]


KEYS = {
    "one name": ({"filename": FILES}, {"filename": FILES}, "'filename'"),
    "two names": ({"path": FILES}, {"Image": FILES}, "'path' and 'Image'"),
    "integers": ({"sku": 7 * ROWS + 500}, {"item": 7 * ROWS + 500}, "'sku' and 'item'"),
    "small integers": ({"id": ROWS}, {"image": ROWS}, "'id' and 'image'"),
    "floats": ({"sku": ROWS + 500.0}, {"sku": ROWS + 500}, "'sku'"),
    "uuids": ({"key": [key.bytes for key in UUIDS]}, {"key": [*map(str, UUIDS)]}, "'key'"),
    "long texts": ({"text": LONG}, {"text": LONG}, "'text'"),
    "two columns": (*[{"video": ROWS // 6, "frame": ROWS % 6}] * 2, "'frame+video'"),
    "beside others": (
        {"file": FILES, "shard": ROWS % 4, "tokens": SHUFFLED},
        {"file": FILES, "split": "test", "rank": ROWS},
        "'file'",
    ),
}


@pytest.mark.parametrize("name", KEYS)
def test_labels_join_on_the_key(join, name):
    ours, theirs, shown = KEYS[name]
    file = join(VECTORS.assign(**ours).iloc[SHUFFLED], labelled(**theirs))
    assert_right(file)
    assert file.notes == [f"the labels in y.csv are paired on {shown}"]


@pytest.mark.parametrize("name", [name for name in KEYS if name != "uuids"])
def test_two_encoders_join_on_the_key(pair, name):
    ours, theirs, shown = KEYS[name]
    assert shown in pair(VECTORS.assign(**ours).iloc[SHUFFLED], VECTORS.assign(**theirs))


@pytest.mark.parametrize("counter", ["id", "index", "Unnamed: 0"])
def test_a_count_of_the_rows_does_not_hide_the_key(join, pair, counter):
    ours = VECTORS.assign(file=FILES).iloc[SHUFFLED].assign(**{counter: ROWS})
    assert_right(join(ours, labelled(file=FILES, **{counter: ROWS})))
    pair(ours, VECTORS.assign(file=FILES, **{counter: ROWS}))


def lines(separator):
    return "".join(f"{key}{separator}{label}\n" for key, label in zip(FILES, LABELS, strict=True))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("y.csv", "photo,species\n" + lines(",")),
        ("y.csv", lines(",")),
        ("y.tsv", lines("\t")),
        ("y.txt", lines(" ")),
        ("y.txt", "id label\n" + lines(" ")),
        ("y.txt", lines(",")),
        ("y.json", json.dumps(dict(zip(FILES, LABELS, strict=True)))),
        ("y.json", json.dumps({k: {"label": y} for k, y in zip(FILES, LABELS, strict=True)})),
    ],
)
def test_a_key_and_a_label_need_no_names(join, name, text):
    assert_right(join(VECTORS.assign(file=FILES).iloc[SHUFFLED], text, name))


def test_unmatched_and_repeated_keys_are_counted_and_named(join, pair):
    ours, theirs = VECTORS.assign(file=FILES).iloc[[*range(21), 4]], labelled(file=FILES)[2:]
    file = join(ours, theirs)
    assert_right(file, unlabelled={0, 1})
    assert file.notes[1:] == [
        "2 rows have no label there: 'img0.jpg', 'img1.jpg'",
        "3 labels there have no row: 'img21.jpg', 'img22.jpg', 'img23.jpg'",
        "1 keys have more than one row: 'img4.jpg'",
    ]
    assert "unlabelled_rows" in file.take().warnings
    said = pair(ours[:21], VECTORS.assign(file=FILES)[2:])
    assert "2 of the current encoder's ('img0.jpg', 'img1.jpg') and 3 of" in said
    with pytest.raises(EmbedgaugeError, match=r"repeated ids: 1, 'img4\.jpg'"):
        pair(ours, VECTORS.assign(file=FILES))


def test_chunks_take_their_documents_label(join):
    documents = pd.DataFrame({"doc": ["c", "b", "a"], "label": LABELS[2::-1]})
    assert_right(join(VECTORS.assign(doc=["a", "b", "c"] * 8), documents))


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"id": ROWS + 100}, {"id": ROWS + 200}, "'id' has nothing in common"),
        ({"file": FILES}, {"file": [f"x{key}" for key in FILES]}, "'file' has nothing in common"),
        (
            {"path": [f"data/{FILES[row]}" for row in SHUFFLED]},
            {"name": [key.removesuffix(".jpg") for key in FILES]},
            "'path' and 'name' has nothing in common",
        ),
        ({"id": ROWS}, {"id": ROWS + 1}, "counts from 0 in one file and from 1 in the other"),
        ({"id": SHUFFLED}, {"Unnamed: 0": ROWS}, "may only number them"),
        ({"language": SHUFFLED % 2}, {"language": ROWS % 2}, "another order by 'language'"),
        (
            {"a": FILES, "b": LONG},
            {"a": FILES, "b": LONG[::-1]},
            "'a' and 'b' pair the rows differently",
        ),
        ({"file": FILES}, {"file": [FILES[0], *FILES[:-1]]}, "more than one label ('img0.jpg')"),
    ],
)
def test_what_contradicts_the_order_is_refused(join, ours, theirs, message):
    with pytest.raises(EmbedgaugeError, match=re.escape(message)):
        join(VECTORS.assign(**ours), labelled(**theirs))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"id": ROWS + 1}, {"Unnamed: 0": ROWS}),
        ({"shard": ROWS % 4}, {"id": SHUFFLED}),
        ({"path": [f"v1/{key}" for key in FILES]}, {"path": [f"v2/{key}" for key in FILES]}),
        (
            {"at": [f"2025-01-01 10:{n:02}" for n in ROWS]},
            {"at": [f"2025-02-01 10:{n:02}" for n in ROWS]},
        ),
        ({"latency": 900 + 2 * SHUFFLED}, {"latency": 901 + 2 * ROWS}),
    ],
)
def test_position_where_nothing_speaks_against_it(join, pair, ours, theirs):
    file = join(VECTORS.assign(**ours), labelled(**theirs))
    assert_right(file)
    assert "by position" in file.notes[0]
    assert "by position" in pair(VECTORS.assign(**ours), VECTORS.assign(**theirs))


def test_flags_settle_a_doubt(join):
    ours = VECTORS.assign(a=FILES, b=LONG[::-1]).iloc[SHUFFLED]
    assert_right(join(ours, labelled(a=FILES, b=LONG), id_column="a"))
    assert_right(join(ours, labelled(a=FILES, b=LONG), ignore_columns=("b",)))
    assert_right(join(VECTORS.assign(id=ROWS).iloc[SHUFFLED], labelled(index=ROWS), id_column="id"))
    assert_right(join(VECTORS.assign(id=ROWS), labelled(id=ROWS + 1), ignore_columns=("id",)))


@pytest.mark.parametrize("header", ["", "label\n", "species\n"])
@pytest.mark.parametrize("blank", ["", '""', "\\N"])
def test_a_blank_among_labels_one_a_line(join, header, blank):
    text = header + "".join(f"{blank if row == 4 else LABELS[row]}\n" for row in ROWS)
    if (header, blank) == ("species\n", ""):
        with pytest.raises(EmbedgaugeError, match="'species' could be a header or a label"):
            join(VECTORS, text)
        return
    file = join(VECTORS, text)
    assert_right(file, unlabelled={4})
    assert any("'species', is taken as a header" in note for note in file.notes) == (
        header == "species\n"
    )


def test_numbered_keys_are_rows_where_the_labels_say_so(tmp_path):
    (tmp_path / "x.json").write_text(json.dumps({int(n): [n + 0.0, 0.5] for n in SHUFFLED}))
    labels = save(labelled(id=ROWS), tmp_path / "y.csv")
    assert_right(read_vector_file(tmp_path / "x.json", ColumnSpec(labels=labels)))


def test_a_key_alone_is_no_label(join):
    with pytest.raises(EmbedgaugeError, match="the labels could be any of 'file'"):
        join(VECTORS.assign(file=FILES), pd.DataFrame({"file": FILES}))


def test_rows_out_of_their_own_order_are_pointed_out(join):
    ours = VECTORS.assign(custom_id=[f"request-{row}" for row in SHUFFLED])
    (note,) = join(ours, "\n".join(LABELS)).notes
    assert note.endswith("by position, though the rows are out of order by 'custom_id'")


def test_a_pickled_key_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "x.npz", embeddings=VECTORS, paths=np.array(FILES, object))
    layout = ColumnSpec(labels=save(labelled(file=FILES), tmp_path / "y.csv"))
    with pytest.raises(EmbedgaugeError, match="'paths' may be the key, but holds pickled"):
        read_vector_file(tmp_path / "x.npz", layout)
