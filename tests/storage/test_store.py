import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import textwrap
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy

from embedgauge.errors import NotFoundError, StorageError, TooLargeError
from embedgauge.storage import store as store_module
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
    start = "from tests.storage.test_store import *; store = Store(sys.argv[1])\n"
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
    assert store.export_baseline(odd, "007") == (info(odd, "007"), b"other")
    store.delete_baseline(odd, "007")
    for use in (store.delete_baseline, store.export_baseline):
        with pytest.raises(NotFoundError, match="has no baseline for the dataset '007'"):
            use(odd, "007")


def test_series_and_references_outlive_the_store(store):
    store.save_series({KEY: "old", ("gone", "", "default"): "{}"}, {b"a": 3, b"b": 1, b"c": 2})
    store.save_series({KEY: '{"é": 1}', ("gone", "", "default"): None}, {b"b": None})
    store.put_reference("probe", "abc", b"run")
    store.close()
    with Store(store.folder) as again:
        assert list(again.load_idempotency_keys().items()) == [(b"c", 2), (b"a", 3)]
        assert again.load_series() == {KEY: '{"é": 1}'}
        assert again.find_reference("probe") == Reference("abc", b"run")
        assert [again.delete_reference("probe") for _ in range(2)] == [True, False]
        assert again.find_reference("probe") is None


def test_the_digest_follows_changes_made_elsewhere_even_under_one_checksum(store):
    assert zlib.crc32(b"plumless") == zlib.crc32(b"buckeroo")
    digests = {store.baseline_digest("search", "default")}
    with Store(store.folder) as other:
        for version, payload in [("", b"plumless"), ("", b"buckeroo"), ("v2", b"buckeroo")]:
            other.put_baseline(info(version=version), payload)
            digest = store.baseline_digest("search", "default")
            assert store.fetch_baseline("search", "default", digests) == (digest, payload)
            digests.add(digest)
            assert store.fetch_baseline("search", "default", digests) == (digest, None)
            assert store.baseline_digests() == {("search", "default"): digest}
        other.delete_baseline("search", "default")
    assert len(digests) == 4
    assert store.fetch_baseline("search", "default", digests) is None


@pytest.mark.skipif(sys.platform != "linux", reason="Linux counts the bytes that a process reads")
def test_the_digest_is_found_without_reading_the_payload(store):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    store.put_baseline(info(), PAYLOAD * 200)
    store.close()
    before = bytes_read()
    assert store.baseline_digest("search", "default")
    assert bytes_read() - before < len(PAYLOAD) * 10


def test_a_read_does_not_wait_for_another_process_that_writes(store):
    with closing(sqlite3.connect(store.folder / "state.sqlite3")) as other:
        other.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(store.save_series, {KEY: "{}"})
            assert store.find_baseline("search", "default") == PAYLOAD
            assert not waiting.done()
            other.rollback()
    assert store.load_series() == {KEY: "{}"}


@pytest.fixture
def released(tmp_path):
    """A folder of release 0.1, with three more baselines than it came with."""
    folder = tmp_path / "released"
    folder.mkdir()
    with tarfile.open(ROOT / "tests/compat/releases/0.1.0-946c799.tar.xz") as archive:
        (folder / "state.sqlite3").write_bytes(archive.extractfile("state/state.sqlite3").read())
    with closing(sqlite3.connect(folder / "state.sqlite3")) as connection, connection:
        for name in "abc":
            payload = PAYLOAD * 100 + name.encode()  # More than SQLite holds back in memory.
            row = (name, "default", info(name).model_dump_json(), zlib.crc32(payload), payload)
            connection.execute("INSERT INTO baselines VALUES (?, ?, ?, ?, ?)", row)
    return folder


def contents(folder):
    """All that release 0.1 stores."""
    queries = [
        "encoder, dataset, info, checksum, payload FROM baselines",
        "* FROM series",
        "* FROM probe_references",
    ]
    with closing(sqlite3.connect(folder / "state.sqlite3")) as connection:
        return [sorted(connection.execute(f"SELECT {query}")) for query in queries]


def schema(folder):
    engine = sqlalchemy.create_engine(f"sqlite:///{folder / 'state.sqlite3'}")
    with engine.connect() as connection:
        run = connection.exec_driver_sql
        tables = sqlalchemy.inspect(connection).get_table_names()
        found = {table: run(f"PRAGMA table_info({table})").all() for table in tables}
        found["marks"] = run("SELECT * FROM pragma_application_id, pragma_user_version").all()
        if "alembic_version" in tables:
            found["revision"] = run("SELECT * FROM alembic_version").all()
    engine.dispose()
    return found


def test_a_released_file_is_adopted_whole_and_ends_like_a_new_one(released, store):
    before = contents(released)
    with Store(released).serving() as adopted:
        stored = adopted.fetch_baseline("a", "default")
    assert all(before)
    assert contents(released) == before
    assert schema(released) == schema(store.folder)
    store.put_baseline(info("a"), stored.payload)
    assert store.baseline_digest("a", "default") == stored.digest


def test_a_damaged_baseline_stays_damaged_and_does_not_stop_the_adoption(released):
    with closing(sqlite3.connect(released / "state.sqlite3")) as connection, connection:
        connection.execute("UPDATE baselines SET payload = 7 WHERE encoder = 'a'")
    with Store(released) as store:
        assert store.find_baseline("b", "default") == PAYLOAD * 100 + b"b"
        with pytest.raises(StorageError, match="is damaged"):
            store.find_baseline("a", "default")


def on_statement(start, action):
    """Calls `action` after each statement of this process that begins with `start`."""

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def listen(connection, cursor, statement, *_):
        if statement.lstrip().startswith(start):
            action()


@pytest.mark.parametrize("last", ["DELETE FROM released", "DROP TABLE", "PRAGMA user_version ="])
def test_a_migration_killed_half_way_loses_nothing(released, last):
    before = contents(released), schema(released)
    code = f"""
        on_statement({last!r}, lambda: (print("half-way"), input()))
        store.list_baselines()
    """
    with child(released, code) as process:
        assert process.stdout.readline() == "half-way\n"
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert (released / "state.sqlite3-wal").stat().st_size > len(PAYLOAD)
    assert (contents(released), schema(released)) == before
    with Store(released).serving() as store:
        assert len(store.baseline_digests()) == 4
    assert contents(released) == before[0]


def test_processes_that_start_together_migrate_once(released):
    code = """
        on_statement("PRAGMA journal_mode", lambda: (print("saw an old file"), input()))
        on_statement("DROP TABLE", lambda: print("migrated"))
        print(len(store.baseline_digests()))
    """
    with child(released, code) as first, child(released, code) as second:
        assert {first.stdout.readline(), second.stdout.readline()} == {"saw an old file\n"}
        for process in (first, second):
            print(file=process.stdin, flush=True)
        assert sorted([first.stdout.read(), second.stdout.read()]) == ["4\n", "migrated\n4\n"]


def test_slow_imports_wait_until_they_are_needed(tmp_path):
    code = """
        import sys
        from embedgauge.storage.store import Store

        with Store(sys.argv[1]) as store:
            assert store.find_baseline("search", "default") is None
            assert "sqlalchemy" not in sys.modules
            store.save_series({})
        assert Store(sys.argv[1]).list_baselines() == []
        assert "alembic" not in sys.modules
    """
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path]
    assert subprocess.run(command).returncode == 0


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
    with closing(sqlite3.connect(store.folder / "state.sqlite3")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = ?", [SCHEMA_VERSION + 1])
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
