"""What differs once a map is shared: buffering, drivers and bad input."""

import asyncio
import contextlib
import gc
import sqlite3
import sys
import threading

import pytest
from support import PATIENCE, free_port, our_threads, wait_until

from timeoutmap import (
    DataLost,
    Gap,
    IncompatibleStore,
    Joined,
    MapFull,
    Presence,
    Removed,
    StoreUnavailable,
    TimeOut,
    TimeoutMapError,
)
from timeoutmap.schedule import Scheduler
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.watchdog import Watchdog


def test_every_process_hears_each_event_under_one_id(connect, store):
    maps, heard = [connect(store), connect(store)], [[], []]
    for m, events in zip(maps, heard, strict=True):
        m.subscribe(events.append, group=None)
    assert maps[0].insert_or_update("a") is None
    wait_until(lambda: "a" in maps[1])
    assert maps[1].remove("a")
    wait_until(lambda: heard[0] == heard[1] == [Joined("a"), Removed("a")])
    assert [e.id for e in heard[0]] == [e.id for e in heard[1]] == sorted({e.id for e in heard[0]})


def test_the_latest_writers_default_timeout_applies(connect, store):
    slow, quick = connect(store, 1000), connect(store, 100)
    slow.insert_or_update("a")
    slow.flush()
    quick.touch("a")
    assert slow.remaining("a") <= 100


def test_the_manual_driver_runs_callbacks_in_flush(connect, store):
    m, heard = connect(store, driver="manual"), []
    m.subscribe(lambda event: heard.append(threading.current_thread()), group="g")
    m.insert_or_update("a")
    wait_until(lambda: m.stats().backlog)
    m.flush()
    assert heard == [threading.current_thread()]


def test_the_asyncio_driver(store):
    before, heard = our_threads(), []
    m = SharedTimeoutMap(0.05, store=store, name="m", pauses="forgive", driver="asyncio")

    @m.on_timeout(group="g")
    async def gone(event):
        await asyncio.sleep(0)
        heard.append(event)

    async def main():
        async with asyncio.timeout(PATIENCE), m, m.events() as stream:
            m.insert_or_update("a")
            assert [await anext(stream), await anext(stream)] == [Joined("a"), TimeOut("a")]
            await m.aflush()
            assert heard == [TimeOut("a")]

    asyncio.run(main())
    assert our_threads() <= before


def test_a_callback_can_use_and_close_the_map(connect, store):
    before, results = our_threads(), []
    m = connect(store, 0.01)
    m.on_timeout(lambda _: results.extend([len(m), m.remove("b"), m.close()]), group="g")
    m.insert_or_update("b", timeout=1000)
    m.insert_or_update("a")
    wait_until(lambda: results and our_threads() <= before)
    assert results == [1, True, None]


def test_a_dropped_map_sends_its_buffer_and_stops(connect, store):
    before = our_threads()
    SharedTimeoutMap(1000, store=store, name="m", pauses="count").insert_or_update("a")
    wait_until(lambda: gc.collect() >= 0 and our_threads() <= before)
    assert list(connect(store)) == ["a"]


def test_max_keys_bounds_the_buffer(connect):
    m = connect(f"redis://127.0.0.1:{free_port()}", max_keys=2)
    m.insert_or_update_many(["a", "b", "a"])
    with pytest.raises(MapFull, match="await the store"):
        m.insert_or_update("c")
    m.insert_or_update("b")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (1.5, 0, "float 1.5"),
        (True, 0, "bool True"),
        (("a", None), 0, "NoneType"),
        ("k" * 5000, 0, "4,096"),
        ("a", object(), "must be JSON"),
        ("a", float("nan"), "must be JSON"),
        ("a", [{1: 2}], "dict key 1"),
        ("a", "v" * 2_000_000, "1,000,000"),
    ],
    ids=range(8),
)
def test_what_cannot_be_stored_is_refused_in_the_caller(connect, sqlite_url, key, value, cause):
    m = connect(sqlite_url)
    with pytest.raises(TimeoutMapError, match=cause):
        m[key] = value
    assert len(m) == 0


def test_large_values_pass(connect, store):
    m, heard = connect(store, 0.05), []
    m.on_timeout(heard.append, group=None)
    m.update(dict.fromkeys(range(8), "v" * 900_000))
    wait_until(lambda: len(heard) == 8)
    assert {len(event.value) for event in heard} == {900_000}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://me:hunter2@host/db", "such as sqlite"),
        ("host=x password=hunter2", "such as sqlite"),
        ("redis://me:hunter2/x@127.0.0.1/0", "percent-encode"),
        ("redis://:hunter2@127.0.0.1:port/0", "port"),
        ("redis://127.0.0.1/0?password=hunter2&colour=red", "options"),
        ("sqlite://two-slashes.db", "sqlite:///relative.db"),
        ("sqlite:///no/such/folder/x.db", "does not exist"),
        (5, "not a int"),
    ],
)
def test_a_bad_url(connect, url, cause):
    with pytest.raises(TimeoutMapError, match=cause) as caught:
        connect(url)
    assert "hunter2" not in str(caught.value)


def test_a_url_ignores_case_and_spaces(connect, sqlite_url):
    connect(sqlite_url).setdefault("a")
    assert "a" in connect(f" {sqlite_url.replace('sqlite', 'SQLite', 1)}\n")


def test_no_password_is_shown(connect, caplog):
    m = connect(f"redis://me:hunter2@127.0.0.1:{free_port()}/0")
    with pytest.raises(StoreUnavailable, match=r"redis://127\.0\.0\.1") as caught:
        len(m)
    assert "hunter2" not in f"{caught.value} {m!r} {caplog.text}"


@pytest.mark.parametrize(
    "mistake", [Watchdog, lambda url: Scheduler(tz=url), lambda url: Scheduler().pause(url)]
)
def test_a_url_in_the_wrong_place_is_quoted_without_its_password(mistake):
    with pytest.raises(TimeoutMapError, match=r"db://me:\*\*\*@host"):
        mistake("db://me:hunter2@host")


def test_a_missing_extra(connect, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "timeoutmap._stores.redis", raising=False)
    with pytest.raises(TimeoutMapError, match=r"timeoutmap\[redis\]"):
        connect(f"redis://127.0.0.1:{free_port()}")


def sql(url, statement):
    with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db, db:
        db.execute(statement)


@pytest.mark.parametrize("theirs", ["text", "database"])
def test_a_file_that_is_not_ours_is_left_alone(connect, sqlite_url, tmp_path, theirs):
    file = tmp_path / "store.db"
    if theirs == "text":
        file.write_text("a shopping list\n" * 50)
    else:
        sql(sqlite_url, "CREATE TABLE users (name)")
    content = file.read_bytes()
    with pytest.raises(IncompatibleStore, match="not a timeoutmap database"):
        connect(sqlite_url)
    assert file.read_bytes() == content


@pytest.fixture
def tamper(request, store):
    def tamper(statement, *command):
        if store.startswith("sqlite"):
            sql(store, statement)
        elif store.startswith("postgres"):
            import psycopg

            with psycopg.connect(store) as db:
                db.execute(
                    statement.replace("PRAGMA user_version", "UPDATE timeoutmap_format SET format")
                )
        else:
            request.getfixturevalue("redis_server").command(*command)

    return tamper


def test_a_newer_format_is_refused(connect, store, tamper):
    with connect(store) as m:
        m.insert_or_update("a")
    tamper("PRAGMA user_version = 4", "HSET", "timeoutmap:keys:{m}:meta", "format", 4)
    with pytest.raises(IncompatibleStore, match=r"format 4.*upgrade"):
        connect(store)


def test_other_settings_are_refused(connect, store):
    connect(store)
    with pytest.raises(IncompatibleStore, match="pauses='count', not pauses='forgive'"):
        connect(store, pauses="forgive")
    with pytest.raises(IncompatibleStore, match="a map, not a presence"):
        Presence(store=store, name="m")


def test_an_unreadable_entry_is_reported_and_the_rest_go_on(connect, store, tamper):
    errors, heard = [], []
    m = connect(store, on_error=lambda error, event: errors.append((type(error), event)))
    m.update(bad=1, good=2)
    m.flush()
    damage = "UPDATE timeoutmap_value SET value = '{' WHERE value = '1'"
    tamper(damage, "HSET", "timeoutmap:keys:{m}:values", '"bad"', "{")
    m.subscribe(heard.append, group=None)
    m.clear()
    m.flush()
    assert (heard, errors) == ([Removed("good", 2)], [(DataLost, Gap())])


def test_an_endless_value_is_refused_before_it_is_spelt_out(connect, sqlite_url):
    m, looped = connect(sqlite_url), []
    looped.append(looped)
    with pytest.raises(ValueError, match="holds itself"):
        m["a"] = looped
    with pytest.raises(ValueError, match="limited to"):
        m["a"] = [["x" * 100_000] * 100_000] * 100_000
    assert "a" not in m
