"""Files that are damaged, or far larger than they look, and a machine that lacks something."""

import gzip
import json
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from embedgauge.batch.limits import DEFAULT_LIMITS, Limits
from embedgauge.errors import TooLargeError
from embedgauge.files.inputs import read_inputs
from embedgauge.files.layout import USUAL_LAYOUT, ColumnSpec
from embedgauge.files.reading import spool_vector_file
from tests.cli.conftest import command  # noqa: F401
from tests.support import saved_files as saved

# Runs a command with the libraries loaded, then 1 GiB more memory and 20 s of a processor.
CAPPED = """
import resource, sys, psutil, pyarrow.csv, pyarrow.parquet
from embedgauge.cli.main import main
pyarrow.set_cpu_count(1), pyarrow.set_memory_pool(pyarrow.system_memory_pool())
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
sys.exit(main(sys.argv[1:]))
"""


def one_batch(path):
    vectors = pa.FixedSizeListArray.from_arrays(np.zeros(700_000 * 1024, np.float32), 1024)
    feather.write_feather(pa.table({"embedding": vectors}), path, "zstd", chunksize=700_000)


def one_long_row(position, rows=2):
    def write(path):
        sizes = np.where(np.arange(rows) == position, 30_000_000, 4)
        values = np.zeros(sizes.sum(), np.float32)
        table = pa.table({"embedding": pa.ListArray.from_arrays([0, *sizes.cumsum()], values)})
        if path.suffix == ".parquet":
            parquet.write_table(table, path, compression="zstd")
        else:
            feather.write_feather(table, path, "zstd")

    return write


def shared_labels(path):
    names = [letter * 200_000 for letter in "abcd"]
    labels = pa.DictionaryArray.from_arrays(np.arange(20_000, dtype=np.int32) % 4, names)
    table = pa.table({"embedding": [[0.5, 1.5]] * 20_000, "label": labels})
    if path.suffix == ".parquet":
        parquet.write_table(table, path, store_schema=False)
    else:
        feather.write_feather(table, path)


def gzipped(start, repeated, millions, end=""):
    """A gzip file may be many joined together."""
    parts = [gzip.compress(text.encode()) for text in (start, repeated * 1_000_000, end)]
    return lambda path: path.write_bytes(parts[0] + parts[1] * millions + parts[2])


def packed_bits(path):
    np.savez_compressed(path, embeddings=np.zeros((20_000, 2048), np.uint8))


ROW = '{"embedding": [1, 2]}\n'
BOMBS = {
    "one-batch.feather": (one_batch, "one record batch inflates to"),
    "second-row.parquet": (one_long_row(1), "far more values"),
    "first-row.parquet": (one_long_row(0, rows=5000), "far more values"),
    "late-row.feather": (one_long_row(2000, rows=5000), "far more values"),
    "labels.parquet": (shared_labels, "'label' holds over"),
    "labels.feather": (shared_labels, "'label' holds over"),
    "lists.json.gz": (gzipped("[", "[],", 40, "[]]"), "one JSON document is limited"),
    "values.json.gz": (gzipped("[[", "0,", 60, "0]]"), "one JSON document is limited"),
    "blank.csv.gz": (gzipped("", "\n", 1000), "blank lines"),
    "blank-later.csv.gz": (gzipped("d0,d1\n1,2\n", "\n", 1000), "blank lines"),
    "blank.jsonl.gz": (gzipped(2 * ROW, "\n", 1000), "blank lines"),
    "wide.csv.gz": (gzipped("", "1,", 8), "limit of 50,000 cells"),
    "bits.npz": (packed_bits, "bytes of float32"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_inflates_is_refused_cheaply(tmp_path, name):
    write, message = BOMBS[name]
    write(tmp_path / name)
    assert (tmp_path / name).stat().st_size < 2_000_000
    flags = ["--state", tmp_path, *["--vector-encoding", "bits"] * name.startswith("bits")]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, "score", tmp_path / name, *flags],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, message in " ".join(done.stderr.split())) == (2, True), done.stderr


def test_long_lines_of_labels_or_texts_are_refused_early(tmp_path):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress(b"a" * 10_000_000 + b"\n") * 1000)
    with pytest.raises(TooLargeError, match="holds over"):
        saved.read_batch(saved.save(tmp_path, "bare.npy"), ColumnSpec(labels=path))
    with pytest.raises(TooLargeError, match="holds over"):
        read_inputs(path, limits=Limits(max_body_bytes=1_000_000))


def test_a_full_tmpdir_is_named(tmp_path):
    path, before = saved.save(tmp_path, "plain.npz"), resource.getrlimit(resource.RLIMIT_FSIZE)
    message = f"kept in {re.escape(tempfile.gettempdir())} .*set TMPDIR"
    with pytest.raises(TooLargeError, match=message):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
        try:
            with spool_vector_file(path, USUAL_LAYOUT, DEFAULT_LIMITS):
                pass
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_long_file_is_read_whole_only_where_its_rows_are_sampled(command, monkeypatch):  # noqa: F811
    vectors = np.random.default_rng(0).normal(size=(600, 4))
    np.savez("a.npz", embeddings=vectors, labels=np.arange(600) % 3)
    monkeypatch.setenv("EMBEDGAUGE_MAX_VECTORS", "500")
    assert "--batch-size" in command("score", "a.npz").err
    refusal = command("compare", "a.npz", "a.npz").err
    assert ("--anchors" in refusal, "--batch-size" in refusal) == (True, False)
    assert command("score", "a.npz", "--anchors", 50, "--json").replies[0]["batch"]["rows"] == 600
    assert command("compare", "a.npz", "a.npz", "--anchors", 50).status == 0
    assert command("baseline", "set", "a.npz", "--encoder", "e").status == 0


def test_the_usual_formats_need_only_numpy_and_pydantic(tmp_path):
    paths = [saved.save(tmp_path, name) for name in ("plain.npz", "wide.csv", "lines.jsonl")]
    program = """
import sys
sys.modules.update(dict.fromkeys("pyarrow torch h5py simdjson safetensors ml_dtypes".split()))
import embedgauge.files.search
from embedgauge.files.reading import read_vector_file
print([read_vector_file(path).vectors()[:, 0].tolist() for path in sys.argv[1:]])
"""
    printed = subprocess.check_output([sys.executable, "-c", program, *paths])
    assert json.loads(printed) == [saved.VECTORS.tolist()] * 3


def test_a_mutated_file_gives_a_batch_or_a_refusal():
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.fuzz_files", "0", "1500"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    read, refused = map(int, re.findall(r"\d+", done.stdout))
    assert min(read, refused) > 100
