"""`SharedTimeoutMap` beside the ways that people do it by hand."""

import contextlib
import itertools
import sqlite3
import threading
import time

import pytest
import redis
from bench_map import TTL, ignore, names
from report import US

from timeoutmap.shared import SharedTimeoutMap

KEYS = names(100_000)
FRESH = map(str, itertools.count())


@pytest.fixture(params=["Redis", "SQLite"])
def engine(request):
    return request.param


@pytest.fixture
def connect(engine, request):
    url = request.getfixturevalue(f"{engine.lower()}_url")
    with contextlib.ExitStack() as stack:
        yield lambda timeout=TTL, pauses="count", **options: stack.enter_context(
            SharedTimeoutMap(timeout, store=url, name=next(FRESH), pauses=pauses, **options)
        )


def bench_heartbeats(timed, engine, connect):
    def run(m):
        for key in KEYS:
            m.insert_or_update(key)
        m.flush()

    timed(f"Heartbeat on {engine}", US, run, len(KEYS), setup=connect, rounds=3)


@pytest.mark.parametrize("who", ["SET PX", "SET PX, pipelined"])
def bench_heartbeats_by_hand_on_redis(timed, redis_url, who):
    def run(_):
        target = client if who == "SET PX" else client.pipeline(transaction=False)
        for count, key in enumerate(KEYS, 1):
            target.set(key, 1, px=TTL * 1000)
            if count % 500 == 0 and target is not client:
                target.execute()

    with redis.Redis.from_url(redis_url) as client:
        rounds = 1 if who == "SET PX" else 3
        timed("Heartbeat on Redis", who, run, len(KEYS), setup=client.flushall, rounds=rounds)


def bench_heartbeats_by_hand_on_sqlite(timed, tmp_path):
    def run():
        for key in KEYS:
            db.execute("REPLACE INTO keys VALUES (?, ?)", (key, time.time() + TTL))

    with contextlib.closing(sqlite3.connect(tmp_path / "peer.db", isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE keys (key TEXT PRIMARY KEY, deadline REAL) WITHOUT ROWID;"
            "CREATE INDEX by_deadline ON keys (deadline)"
        )
        timed("Heartbeat on SQLite", "a commit each", run, len(KEYS), rounds=1)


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


@pytest.mark.parametrize("group", [None, "g"])
def bench_mass_expiry(record, engine, connect, group):
    m, times, done = connect(3), [], threading.Event()
    m.on_timeout(lambda _: (times.append(0), len(times) == len(KEYS) and done.set()), group=group)
    m.insert_or_update_many(KEYS)
    m.flush()
    m._stored.ask(time.sleep, 3.1)  # hold the link up, so that all are due at once
    began = time.perf_counter()
    done.wait()
    to = "a group" if group else "a callback"
    cost = (time.perf_counter() - began) / len(KEYS) * 1e9
    record(f"100k timeouts to {to} on {engine}, per key", US, cost, "ns")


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


def bench_idle(record, engine, connect):
    m = connect(pauses="forgive")
    m.on_timeout(ignore, group="g")
    m.insert_or_update_many(KEYS)
    m.flush()
    time.sleep(0.5)
    cpu = time.process_time()
    time.sleep(5)
    record(f"Idle on {engine}: share of one core", US, (time.process_time() - cpu) / 5 * 100, "%")
