"""A watchdog outlives its store's data, and its groups get the alarms that stand after a gap."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
import redis
from support import at

from timeoutmap import DataLost, Retry
from timeoutmap._stores import protocols
from timeoutmap.schedule import cron
from timeoutmap.shared._groups.parked import ParkedEvents
from timeoutmap.watchdog import Down, FeedLost, Health, Watchdog
from timeoutmap.watchdog._settings import IfNew


def ignore(error, event):
    pass


def other_process(stopped, timeout=60, **options):
    """Return a watchdog for a `with` block, during which those of the test are as if frozen."""
    stopped.jump(1)
    return Watchdog(timeout, store=stopped.url, clock=stopped.clock, pauses="count", **options)


def summary(dog):
    return {key: (each.health, each.timeout) for key, each in dog.watched().items()}


def back_up(url, stack):
    """Return a function that puts the store back as it is now."""
    if url.startswith("sqlite"):
        live, backup = (
            stack.enter_context(closing(sqlite3.connect(path)))
            for path in (url.removeprefix("sqlite:///"), ":memory:")
        )
        live.backup(backup)
        return lambda: backup.backup(live)
    if url.startswith("redis"):
        client = stack.enter_context(redis.Redis.from_url(url))
        dumps = {name: client.dump(name) for name in client.scan_iter()}
        return lambda: (client.flushall(), [client.restore(n, 0, d) for n, d in dumps.items()])
    db = stack.enter_context(psycopg.connect(url, autocommit=True))
    listing = "SELECT tablename FROM pg_tables WHERE tablename LIKE 'timeoutmap%'"
    tables = [name for (name,) in db.execute(listing)]
    for name in tables:
        db.execute(f"CREATE TEMP TABLE old_{name} AS TABLE {name}")
    return lambda: [db.execute(f"DELETE FROM {n}; INSERT INTO {n} TABLE old_{n}") for n in tables]


@pytest.fixture
def lose(stopped, lose_data):
    def lose():
        stopped.jump(1)
        lose_data(stopped.url)

    return lose


@pytest.fixture
def short_log(monkeypatch):
    """The log keeps little more than 2,000 events."""
    monkeypatch.setattr(protocols, "LOG_EVENTS", 10)


def outrun_the_log(dog):
    for _ in range(25):
        for _ in range(50):
            dog.fail("flapping", "again")
            dog.heartbeat("flapping")
        dog.flush()


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_monitor_puts_back_the_options_and_the_keys_of_others(stopped, lose, is_made_anew):
    with other_process(stopped, 100) as writer:
        writer.heartbeat("device")
        writer.expect("mute", timeout=50)
        writer.expect("snoozed", timeout=50)
        writer.snooze("snoozed", 1000)
        writer.fail("failed", "disk")
    stopped.made.append(monitor := Watchdog(store=stopped.url, clock=stopped.clock))
    stopped.advance(40)
    before = summary(monitor)
    lose()
    if is_made_anew:
        with Watchdog(IfNew(5), store=stopped.url, clock=stopped.clock) as command:
            command.fail("newcomer", "fan")
        before["newcomer"] = Health.DOWN, 100
    stopped.advance(49)
    assert summary(monitor) == before
    assert (monitor.get("failed").reason, monitor.get("failed").since) == ("disk", at(1))
    stopped.advance(52)
    assert {*monitor.watched(Health.DOWN)} == {*before} - {"snoozed"}


@pytest.mark.parametrize("of_all", [False, True])
def test_a_store_that_returns_empty_with_an_earlier_clock_revives_no_snooze(stopped, lose, of_all):
    dog = stopped.make(60)
    dog.heartbeat("pump")
    dog.snooze_all(10) if of_all else dog.snooze("pump", 10)
    stopped.advance(20)
    lose()
    stopped.clock._origin -= 86_400 * 10**9
    stopped.advance(62)
    assert list(dog.watched(Health.DOWN)) == ["pump"]


def test_a_job_is_missed_after_a_loss_only_if_it_has_not_reported(stopped, lose):
    dog = stopped.make(600)
    for key in "done", "missed":
        dog.expect(key, schedule=cron("0 * * * *").in_zone("UTC"))
        dog.heartbeat(key)
    stopped.advance(3700)
    dog.heartbeat("done")
    stopped.advance(100)
    lose()
    stopped.advance(599)
    assert not dog.watched(Health.DOWN)
    stopped.advance(2)
    assert {*dog.watched(Health.DOWN)} == {"missed"}
    stopped.advance(3600)
    assert {*dog.watched(Health.DOWN)} == {"missed", "done"}


def test_a_heartbeat_from_before_the_restoring_revives_a_key(stopped, lose):
    dog = stopped.make(60)
    dog.heartbeat("a")
    stopped.advance(61)
    lose()
    dog.heartbeat("a")
    stopped.jump(5)
    assert dog.get("a").health is Health.UP


def test_a_key_that_is_stored_just_before_a_loss_comes_back(stopped, lose):
    dog = stopped.make(60)
    stopped.advance(1)
    dog.expect("mute", timeout=5)
    assert dog.get("mute")  # it is stored, and the copy has yet to read of it in the log
    lose()
    stopped.advance(6)
    assert summary(dog) == {"mute": (Health.DOWN, 5)}


@pytest.mark.parametrize("call", ["flush", "close"])
def test_one_call_puts_back_every_key_of_a_big_fleet(stopped, lose, call):
    dog, size = stopped.make(600), 4500
    for key in range(size):
        dog.expect(key)
    dog.flush()
    lose()
    getattr(dog, call)()
    with Watchdog(store=stopped.url, clock=stopped.clock) as other:
        assert len(other.watched()) == size


def test_calls_that_come_after_a_loss_win_over_a_frozen_copy(stopped, lose):
    frozen = stopped.make(60)
    for key in "forgotten", "changed", "kept":
        frozen.expect(key, timeout=10)
    stopped.advance(1)
    lose()
    with other_process(stopped, 90) as other:
        other.expect("forgotten")
        other.forget("forgotten")
        other.expect("changed")
    stopped.advance(1)
    assert summary(frozen) == {"changed": (Health.NEW, 90), "kept": (Health.NEW, 10)}


@pytest.mark.parametrize("has_newer_writes", [False, True])
def test_a_rollback_is_a_loss(stopped, stack, has_newer_writes):
    dog, alarms = stopped.make(60, on_error=ignore), []
    dog.on_alarm(alarms.append, group="pager")
    dog.forget("again")
    stopped.advance(1)
    roll_back = back_up(stopped.url, stack)
    with other_process(stopped) as other:
        other.heartbeat("again")
        other.fail("failed", "disk")
    stopped.advance(1)
    roll_back()
    if has_newer_writes:
        with other_process(stopped) as other:
            other.heartbeat("newer")
    stopped.advance(1)
    assert {*dog.watched()} - {"newer"} == {"again", "failed"}
    assert alarms == [Down("failed")] * 2


def test_a_reader_that_has_only_fallen_behind_puts_nothing_back(short_log, stopped):
    frozen = stopped.make(10_000)
    frozen.expect("forgotten")
    stopped.advance(1)
    with other_process(stopped, 10_000) as other:
        other.forget("forgotten")
        other.flush()
        stopped.jump(1000)  # the removal is no longer remembered
        outrun_the_log(other)
    stopped.advance(1)
    assert {*frozen.watched()} == {"flapping"}


def test_after_a_loss_a_group_hears_once_of_each_alarm_that_stands(stopped, lose):
    dog, alarms = stopped.make(600, feed_timeout=20, on_error=ignore), []
    dog.on_alarm(alarms.append, group="pager")
    dog.fail("a", "disk")
    stopped.advance(21)
    alarms.clear()
    lose()
    stopped.advance(1)
    assert sorted(alarms, key=repr) == [Down("a"), FeedLost()]


@pytest.fixture
def missed(short_log, stopped):
    """The group "pager" has been away while two keys went down, and the log outran it."""
    with other_process(stopped) as pager:
        pager.on_alarm(print, group="pager")
    with other_process(stopped) as dog:
        for key in "ab":
            dog.fail(key, "disk")
        dog.flush()
        outrun_the_log(dog)


def test_after_a_gap_a_group_gets_the_alarms_that_stand_and_no_stale_one(missed, stopped):
    alarms, errors = [], []
    dog = stopped.make(60, on_error=lambda error, event: errors.append(type(error)))
    dog.on_alarm(alarms.append, group="pager")
    stopped.advance(1)
    dog.fail("later", "fan")
    stopped.advance(1)
    assert sorted(each.key for each in alarms) == ["a", "b", "later"]
    assert len({each.id for each in alarms}) == 3
    assert errors == [DataLost]


@pytest.mark.parametrize("group", ["pager", "new"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_the_alarms_that_stand_outlast_their_handler(missed, stopped, monkeypatch, group, is_saved):
    def fail(event):
        tried.append(event)
        raise OSError

    tried, alarms = [], []
    with monkeypatch.context() as patch:
        if not is_saved:  # as if it died before it had stored them
            patch.setattr(ParkedEvents, "save", lambda parked: not parked.unsaved)
        with other_process(stopped, retry=Retry(attempts=5, delay=5), on_error=ignore) as dying:
            dying.on_alarm(fail, group=group)
            dying.flush()
    stopped.make(60, on_error=ignore).on_alarm(alarms.append, group=group)
    stopped.advance(30)
    assert sorted(each.key for each in alarms) == ["a", "b"]
    assert {each.id for each in alarms} == {each.id for each in tried}
