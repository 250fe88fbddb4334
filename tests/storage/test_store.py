import pickle
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from embedgauge.monitor import store as store_module

from embedgauge.errors import NotFoundError, StorageError, TooLargeError
from embedgauge.storage.database import SCHEMA_VERSION
from embedgauge.storage.store import Reference, Store, default_folder
from embedgauge.wire.reply import BatchShape
from embedgauge.wire.verdict import BaselineInfo

ROOT = Path(__file__).parents[2]
KEY = ("search", "v1", "default")
PAYLOAD = b"vectors " * 5_000


def info(encoder="search", dataset="default", version=""):
    shape = BatchShape(rows=9, partitions=1, dimensions=2, classes=3)
    return BaselineInfo(encoder=encoder, dataset=dataset, version=version, batch=shape, created=1)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "state") as store:
        store.put_baseline(info(), PAYLOAD)
        yield store


def state_file(store):
    store.close()
    return store.folder / "state.sqlite3"


@contextmanager
def child(folder, code, wrapper=()):
    """Another process, which has this module's names and a `store` on that folder."""
    start = "from tests.monitor.test_store import *; store = Store(sys.argv[1])\n"
    command = [*wrapper, sys.executable, "-u", "-c", start + textwrap.dedent(code), folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_baseline_belongs_to_an_encoder_and_dataset_across_versions(store):
    odd = "o'rg/モデル; DROP TABLE baselines"
    store.put_baseline(info(version="v2"), b"newer")
    store.put_baseline(info(odd, "007"), b"other")
    assert store.list_baselines() == [info(odd, "007"), info(version="v2")]
    assert store.find_baseline("search", "default") == b"newer"
    assert store.find_baseline(odd, "7") is None
    store.delete_baseline(odd, "007")
    with pytest.raises(NotFoundError, match="has no baseline for the dataset '007'"):
        store.delete_baseline(odd, "007")


def test_series_and_references_outlive_the_store(store):
    store.save_series({KEY: "old", ("gone", "", "default"): "{}"})
    store.save_series({KEY: '{"é": 1}'})
    store.delete_series([("gone", "", "default")])
    store.put_reference("probe", "abc", b"run")
    store.close()
    with pickle.loads(pickle.dumps(store)) as again:
        assert again.load_series() == {KEY: '{"é": 1}'}
        assert again.find_reference("probe") == Reference("abc", b"run")
        assert [again.delete_reference("probe") for _ in range(2)] == [True, False]
        assert again.find_reference("probe") is None


def test_a_cached_baseline_follows_changes_made_elsewhere(store):
    assert store.find_baseline("search", "default") is store.find_baseline("search", "default")
    with Store(store.folder) as other:
        other.put_baseline(info(), b"replaced")
        assert store.find_baseline("search", "default") == b"replaced"
        other.delete_baseline("search", "default")
        assert store.find_baseline("search", "default") is None


def test_limits_refuse_new_entries_but_not_replacements(store, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_BASELINES", 1)
    monkeypatch.setattr(store_module, "MAX_REFERENCES", 0)
    with pytest.raises(TooLargeError, match="holds 1 baselines"):
        store.put_baseline(info("second"), b"")
    with pytest.raises(TooLargeError, match="probe references"):
        store.put_reference("probe", "", b"")
    with pytest.raises(TooLargeError, match="the limit is 64 MiB"):
        store.put_baseline(info(), bytes(store_module.MAX_BASELINE_BYTES + 1))
    store.put_baseline(info(version="v2"), b"")
    assert store.list_baselines() == [info(version="v2")]


@pytest.mark.skipif(sys.platform != "linux", reason="the variable is Linux's")
def test_the_default_folder_is_the_users_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert Store().folder == default_folder() == tmp_path / "embedgauge"


def test_many_can_create_and_fill_one_folder_at_once(tmp_path):
    def put(job):
        with Store(tmp_path / str(job // 8)) as store:
            store.put_baseline(info(str(job)), PAYLOAD)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(put, range(80)))
    for folder in tmp_path.iterdir():
        with Store(folder) as store:
            assert len(store.list_baselines()) == 8


@pytest.mark.parametrize("writes", [1, 7, 40])
def test_what_was_acknowledged_survives_kill_9(tmp_path, writes):
    code = """
        for number in range(900):
            store.put_baseline(info(str(number)), PAYLOAD * 10 + bytes(number))
            store.save_series({KEY: str(number)})
            print(number)
    """
    with child(tmp_path, code) as process:
        acknowledged = [int(process.stdout.readline()) for _ in range(writes)]
        process.kill()
        acknowledged += map(int, process.stdout.read().split())
    with Store(tmp_path).serving() as store:
        stored = sorted(int(each.encoder) for each in store.list_baselines())
        assert stored[: len(acknowledged)] == acknowledged
        assert int(store.load_series()[KEY]) >= acknowledged[-1]
        for number in stored:
            assert store.find_baseline(str(number), "default") == PAYLOAD * 10 + bytes(number)


def test_a_second_server_is_refused_until_the_first_dies_but_commands_are_not(store):
    code = """
        with store.serving():
            print("serving")
            input()
            print(store.find_baseline("beside", "default"))
            input()
    """
    with child(store.folder, code) as server:
        assert server.stdout.readline() == "serving\n"
        with pytest.raises(StorageError, match="another server is using"), store.serving():
            pass
        store.put_baseline(info("beside"), b"seen")
        print(file=server.stdin, flush=True)
        assert server.stdout.readline() == "b'seen'\n"
    with store.serving():
        assert len(store.list_baselines()) == 2


def test_a_full_disk_harms_nothing_and_is_got_over(tmp_path):
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"]).returncode:
        pytest.skip("a small disk needs unshare and a mount namespace")
    code = """
        store.put_baseline(info(), PAYLOAD)
        with pytest.raises(StorageError, match="the disk is full"):
            store.put_baseline(info(), PAYLOAD * 100)
        with pytest.raises(OSError, match="No space"):
            (store.folder / "filler").write_bytes(PAYLOAD * 100)
        with pytest.raises(StorageError, match="the disk is full"):
            store.put_reference("probe", "", PAYLOAD * 100)
        assert store.find_baseline("search", "default") == PAYLOAD
        store.close()
        (store.folder / "filler").unlink()
        with store.serving():
            store.put_baseline(info("later"), PAYLOAD)
            assert store.find_baseline("search", "default") == PAYLOAD
            print(len(store.list_baselines()))
    """
    with child(tmp_path, code, small_disk) as process:
        assert process.stdout.read() == "2\n"


DAMAGE = {
    "overwritten": lambda data: b"not a database" * 999,
    "cut short": lambda data: data[: len(data) // 2],
    "a page wiped": lambda data: data[:4096] + bytes(4096) + data[8192:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_reported_and_left_as_it_is(store, damage):
    path = state_file(store)
    path.write_bytes(damaged := DAMAGE[damage](path.read_bytes()))
    for use in (
        store.serving().__enter__,
        store.list_baselines,
        lambda: store.put_baseline(info(), b""),
    ):
        with pytest.raises(StorageError, match=r"state\.sqlite3 is damaged; restore it"):
            use()
    assert state_file(store).read_bytes() == damaged


def test_a_flipped_bit_in_a_value_is_noticed_and_spares_the_others(store):
    store.put_baseline(info("other"), b"fine")
    store.save_series({KEY: '{"degraded": 1}'})
    path = state_file(store)
    data = path.read_bytes().replace(b"vectors", b"vectorr").replace(b'ded": 1', b'ded": 0')
    path.write_bytes(data)
    for use in (lambda: store.find_baseline("search", "default"), store.load_series):
        with pytest.raises(StorageError, match="is damaged"):
            use()
    assert store.find_baseline("other", "default") == b"fine"


def test_a_newer_schema_is_refused_also_by_a_store_that_is_open(store):
    with closing(sqlite3.connect(store.folder / "state.sqlite3")) as connection:
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    for use in (lambda: store.save_series({KEY: ""}), Store(store.folder).list_baselines):
        with pytest.raises(StorageError, match=r"schema version \d+ .* upgrade embedgauge"):
            use()


def test_another_programs_database_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.sqlite3")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    with pytest.raises(StorageError, match="belongs to another program"):
        Store(tmp_path).list_baselines()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"file/state.* cannot be made"):
        Store(tmp_path / "file" / "state").list_baselines()
