"""What is particular to one store, or to a version of its driver."""

import asyncio
import random
import sqlite3
import subprocess
from contextlib import closing, suppress
from urllib.parse import quote

import pytest
from servers import LossyProxy, PostgresServer, redis_cluster
from support import program, python, run_python, wait_until

from timeoutmap import StoreUnavailable
from timeoutmap._stores import open_store, sqlite
from timeoutmap._stores.protocols import Record, Swap
from timeoutmap._stores.sqlite import schema as sqlite_schema
from timeoutmap.schedule import Scheduler, every
from timeoutmap.viewer import StoreView
from timeoutmap.web import create_app


def open_file(path):
    return closing(sqlite3.connect(path, isolation_level=None, timeout=0))


def turn_into_format_1(db):
    db.executescript(f"""{sqlite_schema._FORMAT_1.replace("_by_", "_by_old_")};
        INSERT INTO maps SELECT * FROM timeoutmap_map;
        INSERT INTO keys SELECT map, key, deadline, seen, timeout, value
            FROM timeoutmap_deadline JOIN timeoutmap_value USING (map, key);
        INSERT INTO log SELECT * FROM timeoutmap_log;
        INSERT INTO records SELECT * FROM timeoutmap_record_v3;
        DROP TABLE timeoutmap_map; DROP TABLE timeoutmap_deadline; DROP TABLE timeoutmap_log;
        DROP TABLE timeoutmap_record_v3; DROP TABLE timeoutmap_value;
        DROP TABLE timeoutmap_removal; DROP TABLE timeoutmap_tag;
        CREATE INDEX keys_by_deadline ON keys (map, deadline);
        CREATE INDEX records_by_wake ON records (space, wake, task) WHERE wake IS NOT NULL;
        PRAGMA user_version = 1""")


@pytest.mark.parametrize("format", [1, 3])
@pytest.mark.parametrize("way", ["vacuum", "dump"])
def test_a_restored_file(connect, sqlite_url, tmp_path, way, format):
    with connect(sqlite_url) as m, Scheduler(store=sqlite_url) as jobs:
        m["a"] = 1
        jobs.add("j", every(1000), "task")
    copy = tmp_path / "copy.db"
    with open_file(tmp_path / "store.db") as db:
        if format == 1:
            turn_into_format_1(db)
        if way == "vacuum":
            db.execute("VACUUM INTO ?", [str(copy)])
        else:
            with open_file(copy) as restored:
                restored.executescript("\n".join(db.iterdump()))

    content = copy.read_bytes()
    with StoreView(f"sqlite:///{copy}") as view:
        assert (view.map("m").keys, [job.id for job in view.jobs()]) == (1, ["j"])
    assert copy.read_bytes() == content

    m = connect(f"sqlite:///{copy}")
    assert m["a"] == 1
    with open_file(copy) as reader:
        reader.execute("BEGIN")
        assert reader.execute("PRAGMA user_version").fetchone() == (3,)
        m["b"] = 2  # which the reader would block, except in WAL mode


def test_edits_wait_for_the_disk_and_heartbeats_do_not(sqlite_url, tmp_path):
    code = """
        import os, sys
        from timeoutmap.schedule import Scheduler, every
        from timeoutmap.shared import SharedTimeoutMap

        m = SharedTimeoutMap(1000, store=sys.argv[1], name="m", pauses="count")
        jobs = Scheduler(store=sys.argv[1])
        m["first"] = 1
        for work in (
            lambda n: jobs.add(str(n), every(1000), "task"),
            lambda n: m.update({n: n}),
            m.remove,
            lambda n: (m.insert_or_update(n), m.flush()),
        ):
            os.access("next work", os.F_OK)
            for n in range(20):
                work(n)
        os.access("next work", os.F_OK)
    """
    trace = [program("strace"), "-fo", tmp_path / "trace", "-e", "trace=fsync,fdatasync,%file"]
    subprocess.run([*trace, *python(code, sqlite_url)], check=True)
    parts = (tmp_path / "trace").read_text().split("next work")[1:-1]
    *edits, heartbeats = [part.count("sync(") for part in parts]
    assert min(edits) >= 20
    assert heartbeats <= 3  # a checkpoint may fall among them


def test_no_one_can_commit_during_a_checkpoint(connect, sqlite_url, tmp_path, monkeypatch):
    path, open_connection, could_write = tmp_path / "store.db", sqlite.SQLiteStore._open, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            could_write.append(False)
            with open_file(path) as other, suppress(sqlite3.OperationalError):
                other.execute("BEGIN IMMEDIATE")
                could_write[-1] = True

    def traced(store):
        (db := open_connection(store)).set_trace_callback(try_to_write)
        return db

    monkeypatch.setattr(sqlite.SQLiteStore, "_open", traced)
    m = connect(sqlite_url)
    for number in range(60):
        m[number] = "v" * 200_000
        assert (tmp_path / "store.db-wal").stat().st_size < 5_000_000
    assert 3 <= len(could_write) <= 10
    assert not any(could_write)
    assert m._stored.link.store._db.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)


def test_an_emoji_reaches_sqlite_unescaped(sqlite_url, stack):
    store, statements = stack.enter_context(closing(open_store(sqlite_url))), []
    records, record = store.records("space"), Record("tea 🍵", "1", None, "task", "body")
    records.swap([Swap(record.id, "", record)])
    store._db.set_trace_callback(statements.append)
    assert records.get([record.id])[1] == [record]
    assert any(record.id in statement for statement in statements)


def test_a_cluster_is_replaced_behind_a_stable_address(connect, tmp_path, stack):
    def writes():
        with suppress(StoreUnavailable):
            m["b"] = 2
            return True

    for name in "old", "new":
        (tmp_path / name).mkdir()
    with redis_cluster(tmp_path / "old") as nodes:
        address = stack.enter_context(closing(LossyProxy(nodes[0].port)))
        m = connect(f"redis://127.0.0.1:{address.port}")
        m["a"] = 1
        address.target = stack.enter_context(redis_cluster(tmp_path / "new"))[0].port
    wait_until(writes)
    m.close()


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_strict_default_isolation_does_not_reach_the_records(postgres_url, stack, level):
    import psycopg

    option = quote("-c default_transaction_isolation=" + level.replace(" ", r"\ "), safe="")
    store = stack.enter_context(closing(open_store(f"{postgres_url}?options={option}")))
    records = store.records("space")
    # At a stricter level, a swap that lost a race would fail, and that would pass for an outage.
    with psycopg.connect(postgres_url, autocommit=True) as db:
        records.get(["a"])  # which makes the tables
        db.execute("""ALTER TABLE timeoutmap_record_v3
            ADD level text DEFAULT current_setting('transaction_isolation')""")
        assert records.swap([Swap("a", "", Record("a", "1", None, "task", "body"))]) == [True]
        assert [*db.execute("SELECT level FROM timeoutmap_record_v3")] == [("read committed",)]


def test_only_a_viewer_uses_a_standby(connect, postgres_url, stack):
    standby = stack.enter_context(PostgresServer())
    with connect(standby.url) as m:
        m["a"] = "stale"
    standby.restart_as_standby()
    with StoreView(standby.url) as view:
        assert len(view.keys("m").keys) == 1
    with pytest.raises(StoreUnavailable, match="read-only"):
        connect(standby.url).get("a")
    m = connect(postgres_url.replace("@", f"@127.0.0.1:{standby.port},"))
    m["b"] = "fresh"
    assert dict(m) == {"b": "fresh"}


def test_a_page_of_ten_thousand_keys(connect, store):
    connect(store).update(dict.fromkeys(range(10_000)))
    with StoreView(store) as view:
        assert len(view.keys("m", limit=10_000).keys) == 10_000


@pytest.mark.parametrize("letters", [range(0x30, 0x7F), range(0x4E00, 0x9FFF)])
def test_the_longest_keys(connect, store, letters):
    # These two differ only at the end, and are too long for an index of PostgreSQL's.
    usable = [chr(code) for code in letters if code != ord("\\")]
    count = 4093 if usable[0].isascii() else 4093 // 6
    start = "".join(random.Random(0).choices(usable, k=count))
    m = connect(store)
    m.update({f"{start}a": 1, f"{start}b": 2})
    assert dict(m) == {f"{start}a": 1, f"{start}b": 2}
    del m[f"{start}a"]
    assert list(m) == [f"{start}b"]


def test_a_fork_while_the_pool_of_a_client_is_locked(redis_url):
    code = """
        import os, signal, sys, threading, warnings, redis
        from timeoutmap._stores import open_store
        from timeoutmap.shared import SharedTimeoutMap

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        client = redis.Redis.from_url(sys.argv[1])
        holder = threading.Thread(target=client.connection_pool._lock.acquire)
        holder.start()
        holder.join()
        # A new thread may get a dead one's id, and with it the lock, so the child asks in this one.
        if os.fork() == 0:
            signal.alarm(5)
            open_store(client).names()
            SharedTimeoutMap(1000, store=client, name="m", pauses="count")["a"] = 1
            os._exit(0)
        print(os.wait()[1], flush=True)
        os._exit(0)
    """
    assert run_python(code, redis_url) == ["0"]


def test_the_page_answers_to_the_loopback_of_ipv6(redis_url):
    async def ask():
        async with app.router.lifespan_context(app):
            await app(scope, asyncio.Queue().get, sent.put)
        return (await sent.get())["status"]

    app, sent = create_app(redis_url), asyncio.Queue()
    scope = {"type": "http", "method": "GET", "path": "/", "query_string": b""}
    scope["headers"] = [(b"host", b"[::1]:8000")]
    assert asyncio.run(ask()) == 200
