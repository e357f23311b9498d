"""A store in production: a frozen writer, a logical replica, and many processes on one map."""

import subprocess

import psycopg
import pytest
from relay import eventually, freeze
from support import START, python, wait_until

from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import BATCH, CLAIM_MS, FAR, Pace, Revision, Terms
from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Watchdog
from timeoutmap.watchdog._stored import FEED_KEY, StoredWatchdog

# A frozen writer.

READ_IN_A_WRITE = """
import sys
from timeoutmap._stores import open_store
from timeoutmap._stores.sql import Access, Query

def step(db):
    # The pause lets the test freeze us before the reply, which no socket's buffer can hold.
    db.fetch(Query("SELECT pg_sleep(0.5)", []), Query("SELECT repeat('x', 30000000)", []))

open_store(sys.argv[1]).transact(step, Access.WRITE, "m")
"""


def test_a_writer_that_is_frozen_in_a_big_reply_loses_its_turn(connect, postgres_url, stack):
    db = stack.enter_context(psycopg.connect(postgres_url, autocommit=True))

    def is_waiting_for(event):
        return db.execute("SELECT FROM pg_stat_activity WHERE wait_event = %s", [event]).rowcount

    m = connect(postgres_url)
    writer = stack.enter_context(subprocess.Popen(python(READ_IN_A_WRITE, postgres_url)))
    stack.callback(writer.kill)
    wait_until(lambda: is_waiting_for("PgSleep"))
    freeze(writer)
    wait_until(lambda: is_waiting_for("ClientWrite"))
    eventually(m.setdefault, "a", 1)
    assert m["a"] == 1


# A logical replica.


def test_a_logical_replica_finds_each_row_by_its_primary_key(connect, postgres_url):
    connect(postgres_url)
    sql = """SELECT relname, relreplident,
            EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)
        FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"""
    with psycopg.connect(postgres_url) as db:
        tables = {name: (identity, has_key) for name, identity, has_key in db.execute(sql)}
    assert "timeoutmap_deadline" in tables
    assert tables == dict.fromkeys(tables, ("d", True))


# One process decides a due key.


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def open_keys(store, clock, stack):
    """Opens the same map as another process would."""

    def open_keys():
        stack.callback((opened := open_store(store)).close)
        return opened.keys("m", Terms("watchdog", "count"), clock)

    return open_keys


def put(keys, key, old, new, deadline):
    assert keys.revise([Revision(key, old, new, deadline, "line", [], [], "", "")], Pace()) == [
        True
    ]


def make_due(keys, clock, names):
    """Store keys whose deadlines are in the given order, and let those pass."""
    now = keys.look([], []).time.now
    revisions = [
        Revision(name, "", "up", now + later, "line", [], [], "", "")
        for later, name in enumerate(names, 1000)
    ]
    assert all(keys.revise(revisions, Pace()))
    clock.advance(10)


def claim(keys):
    return keys.sweep(Pace(), claims=True).due


def test_a_claimed_batch_is_withheld_only_from_sweeps_that_claim(open_keys, clock):
    one, other = open_keys(), open_keys()
    make_due(one, clock, "abc")
    assert other.sweep(Pace()).due == [*"abc"]  # which claims nothing
    assert claim(one) == [*"abc"]
    withheld = other.sweep(Pace(), claims=True)
    assert (withheld.due, withheld.wait) == ([], CLAIM_MS + 3)
    assert other.sweep(Pace()).due == [*"abc"]
    assert claim(other) == []


def test_a_claim_ends_when_its_first_key_is_decided(open_keys, clock):
    one, other = open_keys(), open_keys()
    make_due(one, clock, "abc")
    assert claim(one) == [*"abc"]
    put(one, "b", "up", "down", FAR)
    assert claim(other) == []
    put(one, "a", "up", "down", FAR)
    assert claim(other) == ["c"]
    assert claim(one) == []


@pytest.mark.parametrize("count", [1, BATCH + 1])
def test_a_claim_lapses(open_keys, clock, count):
    one, other, names = open_keys(), open_keys(), list(map(str, range(count)))
    make_due(one, clock, names)
    batch = names[:BATCH]
    assert claim(one) == batch
    clock.advance((CLAIM_MS + len(batch) - 1) / 1000)
    assert claim(other) == []
    clock.advance(0.001)
    assert claim(other) == batch
    assert claim(one) == []


def test_new_options_cost_one_run_of_the_rule_for_each_key(store, clock, stack, monkeypatch):
    def open_watchdog(timeout):
        return stack.enter_context(Watchdog(timeout, store=store, clock=clock))

    first, second, count = open_watchdog(600), open_watchdog(600), 2 * BATCH + 1
    for key in range(count):
        first.heartbeat(key)
    clock.advance(1)
    runs, run = [], StoredWatchdog.run
    monkeypatch.setattr(
        StoredWatchdog, "run", lambda rule, case: runs.append(case.key) or run(rule, case)
    )
    open_watchdog(60)
    clock.advance(1)
    assert sorted(int(key) for key in runs if key != FEED_KEY) == [*range(count)]
    clock.advance(60)
    assert second.stats().timeouts == count
