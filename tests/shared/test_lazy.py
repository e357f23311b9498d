"""On SQL a heartbeat leaves a key filed where it was, and all answers go by its true deadline."""

import contextlib
import random
import sqlite3

import psycopg
import pytest
from support import START

from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import (
    BATCH,
    BEAT,
    FAR,
    IDLE_AFTER_MS,
    SET,
    TOUCH,
    Detail,
    Pace,
    Terms,
    wall_us_of,
)
from timeoutmap.testing import ManualClock

on_sql = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)


class Stored:
    """A map's steps, with nothing that sweeps unasked."""

    def __init__(self, store):
        self.clock = ManualClock(START)
        self.keys = store.keys("m", Terms("map", "count"), self.clock)

    def write(self, names, seconds, kind=BEAT, value=""):
        now_us = wall_us_of(self.clock)
        detail = Detail(value, now_us) if value else None
        operations = [(kind, name, now_us, detail) for name in names]
        return self.keys.apply(operations, now_us, seconds * 1000, Pace()).answers


@pytest.fixture
def stored(store):
    with contextlib.closing(open_store(store)) as opened:
        yield Stored(opened)


def query(url, sql):
    if url.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db, db:
            return db.execute(sql).fetchall()
    with psycopg.connect(url) as db:
        return db.execute(sql).fetchall()


@on_sql
def test_a_key_is_filed_anew_only_halfway_to_its_look(stored, store):
    filings = set()
    for _ in range(100):
        stored.write(["1"], 40)
        filings.update(query(store, "SELECT look_at FROM timeoutmap_deadline"))
        stored.clock.advance(1)
    assert len(filings) == 5


@pytest.mark.parametrize("kind", [BEAT, TOUCH])
def test_a_heartbeat_neither_fetches_nor_rewrites_the_value(stored, store, kind):
    stored.write(["1"], 40, SET, '"big"')
    stored.clock.advance(30)
    if store.startswith("postgres"):
        before = query(store, "SELECT xmin::text FROM timeoutmap_value")
    assert [row.value for row in stored.write(["1"], 40, kind)] == [""] * (kind == TOUCH)
    if store.startswith("postgres"):
        assert query(store, "SELECT xmin::text FROM timeoutmap_value") == before
    assert stored.keys.get(["1"])[2][0].value == '"big"'


def test_a_heartbeat_that_comes_too_late_ends_the_old_value(stored):
    stored.write(["1"], 40, SET, '"old"')
    stored.clock.advance(40)
    stored.write(["1"], 40)
    lines = [line.split("\t") for line in stored.keys.tail(1, 2 * FAR)[0].text.split("\n")]
    assert [(line[0], line[3]) for line in lines] == [("T", '"old"'), ("J", "")]
    assert stored.keys.get(["1"])[2][0].value == ""


def test_counts_listings_and_sweeps_go_by_the_true_deadline(stored):
    chance, deadlines = random.Random(1), {}
    for second in range(150):
        seconds = chance.choice([20, 30, 30, 30, 100])
        names = [str(number) for number in chance.sample(range(60), 4)]
        stored.write(names, seconds)
        deadlines |= dict.fromkeys(names, second + seconds)
        stored.clock.advance(1)
        due = sorted((at, name) for name, at in deadlines.items() if at <= second + 1)
        summary = stored.keys.summary()
        assert (summary.live, summary.overdue) == (len(deadlines) - len(due), len(due))
        listed = stored.keys.by_deadline(0, summary.now + 1, 1, 3)
        assert [row.key for row in listed] == [name for _, name in due[1:4]]
        if second % 20 == 0:
            assert sorted(stored.keys.sweep(Pace()).due) == sorted(name for _, name in due)
            deadlines = {name: at for name, at in deadlines.items() if at > second + 1}
    assert summary.timeouts > 20


def test_a_due_key_is_found_behind_a_batch_of_early_filings(connect, store):
    clock, heard = ManualClock(START), []
    m = connect(store, 30, clock=clock)
    m.on_timeout(lambda event: heard.append(event.key), group=None)
    m.insert_or_update_many(range(BATCH + 1))
    clock.advance(1)
    m.insert_or_update_many(range(BATCH + 1))
    m.insert_or_update("due", timeout=29)
    clock.advance(29)
    assert heard == ["due"]


def test_an_early_filing_does_not_keep_a_map_from_being_idle(store):
    with contextlib.closing(open_store(store)) as opened:
        stored = Stored(opened)
        stored.keys = opened.keys("m", Terms("map", "forgive"), stored.clock)
        for wait in 45, 5:
            stored.write(["1"], 100)
            stored.keys.revise([], Pace(wait * 1000))
            stored.clock.advance(wait)
        assert stored.keys.sweep(Pace(400, idle=12_000)).wait == 95_000 > IDLE_AFTER_MS
