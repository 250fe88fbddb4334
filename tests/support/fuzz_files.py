"""Mutates sound files of every format and reads them under a cap on memory and time.

    python -m tests.support.fuzz_files SEED ROUNDS
    python -m tests.support.fuzz_files atheris SECONDS    # text formats, guided by coverage

A file must give a finite batch or a one-line refusal. A CSV must give the same whether Arrow or
Python parses it.
"""

import faulthandler
import inspect
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa

from embedgauge.batch.limits import MIB, Limits
from embedgauge.batch.search import make_search_batch
from embedgauge.errors import EmbedgaugeError
from embedgauge.files.inputs import read_inputs
from embedgauge.files.layout import ColumnSpec
from embedgauge.files.search import SearchFiles, read_search
from tests.support import fuzz_bodies, saved_files
from tests.support.saved_files import read_batch

LIMITS = Limits(max_body_bytes=8 * MIB, max_json_bytes=8 * MIB)
SPARE_MEMORY = 1024 * MIB
CPU_SECONDS = 5
FIELD = Path(__file__).parents[1] / "data" / "field"
TEXT_SUFFIXES = [".csv", ".tsv", ".txt", ".json", ".jsonl"]
TEXT_PIECES = [b"\n", b"\r", b'"', b' "', b";", b"\t", b" ", b",,", b"...", b"nan", b"\xef\xbb\xbf"]


def mutate(data, rng):
    if rng.random() < 0.3:
        start = rng.randrange(len(data) + 1)
        data = data[:start] + rng.choice(TEXT_PIECES) * rng.choice((1, 1, 2, 5000)) + data[start:]
    elif rng.random() < 0.2:
        lines = data.splitlines(keepends=True)
        data = b"".join(rng.choices(lines, k=rng.randrange(1, 6)))
    else:
        data = fuzz_bodies.mutate(data, rng)
    return data


def read_as_vectors(path, _):
    batch = read_batch(path, limits=LIMITS)
    assert batch.vectors.dtype == np.float32
    assert batch.vectors.size
    assert np.isfinite(batch.vectors).all()
    labels = batch.labels and batch.labels.per_row()
    assert all(len(column) == batch.rows for column in (labels, batch.ids) if column is not None)
    return batch.vectors.tolist(), labels, batch.ids


def read_as_labels(path, vectors):
    labels = read_batch(vectors, ColumnSpec(labels=path), LIMITS).labels
    return labels and labels.per_row()


def read_as_judgements(path, vectors):
    role = ("qrels", "results")[path.stat().st_size % 2]
    found = read_search(SearchFiles(None, vectors, vectors, **{role: path}), ColumnSpec(), LIMITS)
    return str(make_search_batch(**found.fields).warnings)


def read_as_texts(path, _):
    return read_inputs(path, ColumnSpec(input_column="label"), limits=LIMITS).inputs


def read_as_rows(path, _):
    return str(read_inputs(path, columns=["d1", "d2"], limits=LIMITS).inputs)


def attempt(read, path, vectors):
    try:
        return "read", read(path, vectors)
    except EmbedgaugeError as error:
        message = error.detail
    assert len(message.encode()) < 2000
    return "refused", None


def check(path, vectors, rng):
    read = rng.choice(
        [read_as_vectors] * 5 + [read_as_labels, read_as_judgements, read_as_texts, read_as_rows]
    )
    outcome = attempt(read, path, vectors)
    if path.suffix in (".csv", ".tsv"):
        with mock.patch("embedgauge.files.delimited._parse_plain", return_value=None):
            assert attempt(read, path, vectors) == outcome, "Arrow and Python disagree"
    return outcome[0]


def out_of_time(*_):
    raise TimeoutError


def main(seed, rounds):
    faulthandler.enable()
    warnings.simplefilter("error")
    pa.set_cpu_count(1)
    rng, outcomes, faults = random.Random(seed), Counter(), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        names = [*saved_files.WRITERS, *saved_files.OTHER_WRITERS]
        sound = {name: saved_files.save(folder, name).read_bytes() for name in names}
        for name in names:
            read_batch(folder / name)  # loads every library before memory is capped
        cap = psutil.Process().memory_info().vms + SPARE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        signal.signal(signal.SIGPROF, out_of_time)
        for round_number in range(rounds):
            name = rng.choice(names)
            path = folder / f"mutated-{name}"
            path.write_bytes(mutate(sound[name], rng))
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                outcomes[check(path, folder / "plain.npz", rng)] += 1
            except BaseException as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                report = f"round {round_number}, {name}: {path.read_bytes()[:600]}"
                faults.setdefault(
                    (type(error), place.lineno), f"{report}\n{traceback.format_exc(-3)}"
                )
        signal.setitimer(signal.ITIMER_PROF, 0)
    print(*faults.values(), f"read {outcomes['read']}, refused {outcomes['refused']}", sep="\n")
    return bool(faults)


def guided(seconds):
    import atheris

    warnings.simplefilter("error")
    pa.set_cpu_count(1)
    for name, module in list(sys.modules.items()):
        if name.startswith("embedgauge.files."):
            members = [*vars(module).values()]
            members += [
                m for kind in members if isinstance(kind, type) for m in vars(kind).values()
            ]
            for member in members:
                if inspect.isfunction(member) and member.__module__ == name:
                    atheris.instrument_func(member)
    with tempfile.TemporaryDirectory() as scratch:
        folder, seeds = Path(scratch), Path(scratch, "seeds")
        seeds.mkdir()
        vectors = saved_files.save(folder, "wide.csv").rename(folder / "vectors.csv")
        saved = [saved_files.save(folder, name) for name in saved_files.WRITERS]
        for path in [*saved, *FIELD.iterdir()]:
            if path.suffix in TEXT_SUFFIXES:
                kind = bytes([TEXT_SUFFIXES.index(path.suffix)])
                (seeds / path.name).write_bytes(kind + path.read_bytes())

        def one(data):
            path = folder / f"mutated{TEXT_SUFFIXES[sum(data[:1]) % len(TEXT_SUFFIXES)]}"
            path.write_bytes(data[1:])
            check(path, vectors, random.Random(len(data)))

        atheris.Setup(["fuzz", str(seeds), f"-max_total_time={seconds}", "-timeout=20"], one)
        atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[1] == "atheris":
        guided(int(sys.argv[2]))
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
