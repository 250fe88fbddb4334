import pyarrow as pa
import pytest
from pyarrow import parquet

from embedgauge.errors import EmbedgaugeError
from tests.support import saved_files as saved
from tests.support.saved_files import IDS, LABELS, VECTORS, assert_clean, read_batch


@pytest.fixture
def spark(tmp_path):
    table = saved.arrow(saved.spark_vectors({7}), "features")
    for number, part in enumerate([table[:0], table[:5], table[5:]]):
        parquet.write_table(part, tmp_path / f"part-0000{number}-7a7f-c000.snappy.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-00000-7a7f-c000.snappy.parquet.crc").write_bytes(b"crc")
    return tmp_path


@pytest.fixture
def hugging_face(tmp_path):
    saved.write_stream(saved.arrow()[:7], tmp_path / "data-00000-of-00002.arrow")
    saved.write_stream(saved.arrow()[7:], tmp_path / "data-00001-of-00002.arrow")
    saved.write_stream(saved.arrow(), tmp_path / "cache-1b44ee2218bcbbd8.arrow")
    (tmp_path / "state.json").write_text("{}")
    return tmp_path


def test_spark(spark):
    assert_clean(read_batch(spark))


def test_hugging_face(hugging_face):
    assert_clean(read_batch(hugging_face))


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_text_parts_of_one_row_or_none(tmp_path, suffix):
    for number in range(13):
        rows, path = saved.wide()[number : number + 1], tmp_path / f"part.{number}.{suffix}"
        if suffix == "csv":
            rows.to_csv(path, index=False)
        else:
            rows.to_json(path, orient="records", lines=True)
    assert_clean(read_batch(tmp_path))


def test_labels_in_the_names_of_partition_folders(tmp_path):
    parquet.write_to_dataset(saved.arrow(), tmp_path, partition_cols=["label"])
    batch = read_batch(tmp_path)
    order = [IDS.index(row_id) for row_id in batch.ids]
    assert batch.labels.per_row() == [LABELS[row] for row in order]
    assert (batch.vectors[:, 0] == VECTORS[order]).all()
    assert len(order) == 12


def test_a_bad_part_is_named(spark):
    table = pa.table({"id": [1, None], "label": ["a", "b"], "features": VECTORS[:2].tolist()})
    parquet.write_table(table, spark / "part-00003.parquet")
    with pytest.raises(EmbedgaugeError, match=r"part-00003\.parquet: row 1: 'id' is empty"):
        read_batch(spark)


@pytest.mark.parametrize(
    ("marker", "message"), [("_delta_log", "Delta"), ("_temporary", "finished")]
)
def test_parts_that_are_not_the_table(spark, marker, message):
    (spark / marker).mkdir()
    with pytest.raises(EmbedgaugeError, match=message):
        read_batch(spark)


def test_a_missing_shard(hugging_face):
    (hugging_face / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(EmbedgaugeError, match="1 of 2 shards"):
        read_batch(hugging_face)


def test_splits_are_not_mixed(hugging_face):
    saved.write_stream(saved.arrow(), hugging_face / "test-00000-of-00001.arrow")
    with pytest.raises(EmbedgaugeError, match="mixes the splits 'data', 'test'"):
        read_batch(hugging_face)


def test_unrelated_files_are_not_joined(tmp_path):
    saved.save(tmp_path, "list.parquet"), saved.save(tmp_path, "wide.parquet")
    with pytest.raises(EmbedgaugeError, match=r"among 'list\.parquet', 'wide\.parquet'"):
        read_batch(tmp_path)
