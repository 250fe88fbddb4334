"""Opens a path as a table, by its file name. A format's libraries load only when it is met."""

from collections.abc import Collection
from pathlib import Path

from embedgauge.batch.limits import Limits
from embedgauge.errors import UnsupportedMediaTypeError
from embedgauge.files.table import Table
from embedgauge.files.text import suffix_of

_PICKLES = {".pkl", ".pickle", ".pt", ".pth", ".joblib"}


def open_table(path: Path, header_words: Collection[str], limits: Limits) -> Table:
    if path.is_dir():
        from embedgauge.files.folder import open_folder

        return open_folder(path, lambda part: _open_file(part, header_words, limits))
    return _open_file(path, header_words, limits)


def _open_file(path: Path, header_words: Collection[str], limits: Limits) -> Table:
    path.stat()  # so that every format reports a missing file alike
    suffix = suffix_of(path)
    if not path.is_file():
        raise UnsupportedMediaTypeError("this is not a regular file; save the data to one")
    if suffix in (".npz", ".npy", ".safetensors"):
        from embedgauge.files.arrays import open_npy, open_npz, open_safetensors

        return {".npz": open_npz, ".npy": open_npy}.get(suffix, open_safetensors)(path)
    if suffix in (".parquet", ".pq", ".arrow", ".arrows", ".feather"):
        from embedgauge.files.arrow import open_arrow, open_parquet

        return open_parquet(path) if suffix.startswith(".p") else open_arrow(path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        from embedgauge.files.json_rows import open_json

        return open_json(path, limits)
    if suffix in (".csv", ".tsv", ".txt"):
        from embedgauge.files.delimited import open_delimited

        return open_delimited(path, header_words)
    if suffix in _PICKLES:
        raise UnsupportedMediaTypeError(
            "this is a pickle, which can run code and is never loaded; "
            "save it with numpy.savez or safetensors"
        )
    raise UnsupportedMediaTypeError(
        "the name must end in .npz, .npy, .safetensors, .parquet, .arrow, .json, .jsonl, "
        ".csv, .tsv or .txt"
    )
