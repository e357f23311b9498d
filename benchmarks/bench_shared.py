"""`SharedTimeoutMap` beside the ways that people do it by hand."""

import asyncio
import contextlib
import itertools
import secrets
import sqlite3
import threading
import time

import psycopg
import pytest
import redis
import redis.asyncio
from bench_map import TTL, names
from report import US

from timeoutmap.shared import SharedTimeoutMap

KEYS = names(100_000)
FRESH = map(str, itertools.count())


@pytest.fixture
def connect(url):
    with contextlib.ExitStack() as stack:
        yield lambda timeout=TTL, pauses="count", **options: stack.enter_context(
            SharedTimeoutMap(timeout, store=url, name=next(FRESH), pauses=pauses, **options)
        )


def beat(m, keys=KEYS):
    for key in keys:
        m.insert_or_update(key)
    m.flush()


def bench_heartbeats(timed, engine, connect):
    timed(f"Heartbeat on {engine}", US, beat, len(KEYS), setup=connect, rounds=3)


@pytest.mark.parametrize("engine", ["SQLite", "PostgreSQL"])
def bench_heartbeats_of_present_keys(timed, engine, connect):
    beat(m := connect())
    timed(f"Heartbeat of a present key on {engine}", US, lambda: beat(m), len(KEYS), rounds=3)


@pytest.mark.parametrize("engine", ["PostgreSQL"])
@pytest.mark.parametrize("size", [10, 20_000])
def bench_write_ahead_log(record, url, connect, size):
    m, keys, rounds = connect(), KEYS[:1000], 20
    m.update({key: secrets.token_hex(size // 2) for key in keys})
    with psycopg.connect(url, autocommit=True) as db:
        ((before,),) = db.execute("SELECT pg_current_wal_insert_lsn()")
        for _ in range(rounds):
            beat(m, keys)
        ((written,),) = db.execute("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [before])
    each = float(written) / len(keys) / rounds
    record(f"PostgreSQL's WAL for a heartbeat, with a value of {size:,} B", US, each, "B")


def bench_heartbeats_by_hand_on_redis(timed, redis_url):
    def run(_):
        pipeline = client.pipeline(transaction=False)
        for count, key in enumerate(KEYS, 1):
            pipeline.set(key, 1, px=TTL * 1000)
            if count % 500 == 0:
                pipeline.execute()

    with redis.Redis.from_url(redis_url) as client:
        timed("Heartbeat on Redis", "SET PX, pipelined", run, len(KEYS), client.flushall, rounds=3)


@pytest.mark.parametrize("which", ["", " of a present key"])
def bench_heartbeats_by_hand_on_sqlite(timed, tmp_path, which):
    def run():
        for key in KEYS:
            db.execute("REPLACE INTO keys VALUES (?, ?)", (key, time.time() + TTL))

    with contextlib.closing(sqlite3.connect(tmp_path / "peer.db", isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE keys (key TEXT PRIMARY KEY, deadline REAL) WITHOUT ROWID;"
            "CREATE INDEX by_deadline ON keys (deadline)"
        )
        if which:
            run()
        timed(f"Heartbeat{which} on SQLite", "a commit each", run, len(KEYS), rounds=1)


@pytest.mark.parametrize("which", ["", " of a present key"])
def bench_heartbeats_by_hand_on_postgres(timed, postgresql_url, which):
    upsert = """INSERT INTO keys VALUES (%s, now() + interval '600 s')
        ON CONFLICT (key) DO UPDATE SET deadline = excluded.deadline"""
    with psycopg.connect(postgresql_url, autocommit=True) as db:
        db.execute("CREATE TABLE keys (key text PRIMARY KEY, deadline timestamptz)")
        db.execute("CREATE INDEX ON keys (deadline)")
        cursor, keys = db.cursor(), KEYS[:10_000]

        def run():
            for key in keys:
                cursor.execute(upsert, [key])

        if which:
            run()
        timed(f"Heartbeat{which} on PostgreSQL", "an upsert each", run, len(keys), rounds=1)


def fifty_at_a_time(timed, measure, who, runner, ask):
    async def visitor(keys):
        for key in keys:
            assert await ask(key)

    async def visits():
        await asyncio.gather(*(visitor(KEYS[first:10_000:50]) for first in range(50)))

    timed(measure, who, lambda: runner.run(visits()), 10_000, rounds=5)


def bench_awaited_sessions(timed, engine, connect):
    m, measure = connect(), f"`aget(touch=True)` on {engine}, 50 at a time"
    m.update(dict.fromkeys(KEYS[:10_000], "ann"))
    with asyncio.Runner() as runner:
        fifty_at_a_time(timed, measure, US, runner, lambda key: m.aget(key, touch=True))


def bench_awaited_sessions_by_hand(timed, redis_url):
    client = redis.asyncio.Redis.from_url(redis_url)
    measure = "`aget(touch=True)` on Redis, 50 at a time"
    with asyncio.Runner() as runner:
        runner.run(client.mset(dict.fromkeys(KEYS[:10_000], "ann")))
        fifty_at_a_time(timed, measure, "GETEX", runner, lambda key: client.getex(key, ex=TTL))
        runner.run(client.aclose())


@pytest.mark.parametrize("call", ["get", "touch"])
def bench_round_trip(timed, engine, connect, call):
    m = connect()
    m.insert_or_update_many(KEYS)
    m.flush()
    timed(f"`{call}` on {engine}", US, lambda: list(map(getattr(m, call), KEYS[::100])), 1000)


@pytest.mark.parametrize("call", ["get", "touch"])
def bench_round_trip_by_hand(timed, redis_url, call):
    with redis.Redis.from_url(redis_url) as client:
        client.mset(dict.fromkeys(KEYS, 1))
        who, ask = (
            ("GET", client.get) if call == "get" else ("EXPIRE", lambda k: client.expire(k, TTL))
        )
        timed(f"`{call}` on Redis", who, lambda: list(map(ask, KEYS[::100])), 1000)


def bench_mass_expiry(record, engine, connect):
    m, times, done = connect(3), [], threading.Event()
    m.on_timeout(lambda _: (times.append(0), len(times) == len(KEYS) and done.set()), group="g")
    m.insert_or_update_many(KEYS)
    m.flush()
    m._stored.link.submit(lambda: time.sleep(3.1)).result()  # so that all are due at once
    began = time.perf_counter()
    done.wait()
    cost = (time.perf_counter() - began) / len(KEYS) * 1e9
    record(f"100k timeouts to a group on {engine}, per key", US, cost, "ns")


@pytest.mark.parametrize("engine", ["Redis"])
def bench_lateness(record, engine, connect):
    m, late = connect(), []
    m.on_timeout(
        lambda event: late.append(time.time() - event.last_seen.timestamp() - 1), group=None
    )
    m.insert_or_update_many(KEYS)
    m.flush()
    for number in range(200):
        m.insert_or_update(number, timeout=1)
        time.sleep(0.005)
    time.sleep(3)
    record(
        f"Of 200 timeouts among 100k keys on {engine}, missing 2 s later", US, 200 - len(late), ""
    )
    record(f"The latest of those on {engine}", US, max(late) * 1e3, "ms")


def bench_keyspace_notifications(record, redis_url):
    with redis.Redis.from_url(redis_url) as client, client.pubsub() as listener:
        client.config_set("notify-keyspace-events", "Ex")
        listener.subscribe("__keyevent@0__:expired")
        with client.pipeline(transaction=False) as pipeline:
            for key in KEYS:
                pipeline.set(key, 1, ex=TTL)
            pipeline.execute()
        for number in range(200):
            client.set(number, 1, ex=1)
            time.sleep(0.005)
        time.sleep(3)
        heard = sum(message["type"] == "message" for message in iter(listener.get_message, None))
    measure = "Of 200 timeouts among 100k keys on Redis, missing 2 s later"
    record(measure, "keyspace notifications", 200 - heard, "")
