"""A stored map's time: the manual clock, the limit on forgiveness, and the idle store."""

import asyncio
import contextlib
import itertools
import sqlite3
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from support import START, at, our_threads, outlast, wait_until

from timeoutmap import Gap, Joined, Presence, Retry, TimeOut
from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import BEAT, PAUSES_KEPT, Pace, Terms
from timeoutmap._stores.redis.server import Server
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.shared._steps import Steps
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import Down, Watchdog

DAY = 86_400


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def worker(connect, store, clock):
    return lambda timeout, **options: connect(
        store, timeout, clock=clock, **{"pauses": "forgive", **options}
    )


# The manual clock.


def test_objects_that_share_a_clock_hear_each_other_on_time_and_start_no_thread(worker, clock):
    before, one, other, heard = our_threads(), worker(30), worker(30), []
    other.subscribe(lambda event: heard.append((event, clock.now())), group=None)
    one.insert_or_update("a")
    clock.advance(29.999)
    assert (other.remaining("a"), other.last_seen("a")) == (0.001, START)
    clock.advance(DAY)
    assert heard == [(Joined("a"), START), (TimeOut("a"), at(30))]
    assert our_threads() <= before


def test_advance_stops_for_each_retry_and_the_holder_keeps_its_group(worker, clock):
    tries = []

    def page(name):
        def callback(event):
            tries.append((name, (clock.now() - START).total_seconds()))
            raise OSError("the pager is down")

        return callback

    options = {"retry": Retry(attempts=3, delay=100), "on_error": lambda error, event: None}
    standby, holder = worker(30, **options), worker(30, **options)
    holder.on_timeout(page("holder"), group="g")
    standby.on_timeout(page("standby"), group="g")
    standby["a"] = 1
    clock.advance(200)
    holder.close()
    clock.advance(DAY)
    assert tries == [("holder", 30), ("holder", 130), ("standby", 330)]


def test_time_with_no_object_open_is_a_pause_and_a_jump_is_none(worker, clock):
    with worker(100) as m:
        m.insert_or_update("a")
        clock.jump(40)
    clock.advance(DAY)
    assert (worker(100).remaining("a"), worker(100).stats().stalls) == (60, 1)


def test_a_dropped_map_sends_its_buffer(store, worker, clock):
    m = worker(30)
    SharedTimeoutMap(30, store=store, name="m", pauses="forgive", clock=clock).insert_or_update(1)
    assert list(m) == [1]


def test_a_map_that_its_callback_closes_gives_up_its_group(worker, clock):
    first, second, heard = worker(10), worker(10), []
    first.on_timeout(lambda event: first.close(), group="g")
    second.on_timeout(lambda event: heard.append((event.key, clock.now())), group="g")
    second.insert_or_update("a")
    second.insert_or_update("b", timeout=11)
    clock.advance(20)
    assert heard == [("b", at(11))]


def test_presence_on_a_manual_clock(open_chat, store, clock):
    one, other = (open_chat(store, timeout=30, away_after=10, clock=clock) for _ in range(2))
    one.join("lobby", "ann")
    clock.advance(0)
    assert other.members("lobby") == {"ann": "online"}
    clock.advance(10)
    assert other.members("lobby") == {"ann": "away"}
    clock.advance(20)
    assert (other.users(), other.last_seen("ann")) == ({}, START)


# The limit on forgiveness.


def check_from_cron(open_one, clock, pause, is_done):
    """Open, sweep and close after each pause. Return how long that went on."""
    began = clock.now()
    for _ in range(100):
        clock.advance(pause)
        with open_one() as checker:
            clock.advance(0.01)
            if is_done(checker):
                break
    return (clock.now() - began).total_seconds()


@pytest.mark.parametrize("pause", [0.5, 5, 3600])
def test_a_checker_that_runs_from_cron_finds_a_dead_key_and_spares_a_live_one(
    store, clock, pause, caplog
):
    def open_one():
        return Watchdog(10, store=store, clock=clock)

    def is_done(checker):
        checker.heartbeat("alive")
        return checker.watched("down")

    with open_one() as dog:
        dog.heartbeat("dead")
    assert check_from_cron(open_one, clock, pause, is_done) <= 3 * 10 + 8 * pause
    with open_one() as dog:
        assert (list(dog.watched("down")), list(dog.watched("up"))) == (["dead"], ["alive"])
    assert "keeps pausing" in caplog.text


def test_a_loop_that_blocks_in_each_round_hides_no_dead_key(sqlite_url):
    async def main():
        async with Watchdog(2, late_after=0.4, store=sqlite_url) as dog:
            dog.on_alarm(alarms.append, group=None)
            dog.heartbeat("dead")
            for _ in range(9):  # in which it gets far less than the timeout to run
                dog.heartbeat("alive")
                await asyncio.sleep(0.01)
                outlast(0.9)
                if alarms:
                    break

    alarms = []
    asyncio.run(main())
    assert alarms == [Down("dead")]


def test_a_keys_own_long_timeout_is_within_the_limit(worker, clock):
    with worker(1) as m:
        m.insert_or_update("dead", timeout=1000)
    assert check_from_cron(lambda: worker(1), clock, 500, lambda m: not m) <= 3 * 1000 + 8 * 500


def test_presence_goes_by_its_timeout_and_not_by_how_long_it_remembers(store, clock):
    def open_one():
        return Presence(30, store=store, clock=clock)

    def is_done(chat):
        chat.heartbeat("alive")
        return "dead" not in chat.users()

    with open_one() as chat:
        chat.join("lobby", "alive")
        chat.heartbeat("dead")
    assert check_from_cron(open_one, clock, 60, is_done) <= 3 * 30 + 8 * 60
    with open_one() as chat:
        assert list(chat.members("lobby")) == ["alive"]


def test_a_few_pauses_are_forgiven_whole_each_time_that_time_has_caught_up(worker, clock, caplog):
    with worker(1000) as m:
        m["a"] = 1
    for _ in range(3):
        for _ in range(3):
            clock.advance(100)
            with worker(1000):
                clock.advance(1)
        with worker(1000):
            clock.advance(300)
    assert (worker(1000).remaining("a"), caplog.text) == (1000 - 3 * 303, "")


def test_the_view_shows_pauses_that_keep_coming_until_time_catches_up(connect, store, stack):
    # The view goes by the real time, so the clock ends there.
    for name, catches_up in ("pausing", False), ("well", True):
        clock = ManualClock(datetime.now(UTC) - timedelta(seconds=600 + 700 * catches_up))
        for _ in range(6):
            clock.advance(99)
            with connect(store, DAY, name=name, pauses="forgive", clock=clock) as m:
                m["a"] = 1
                clock.advance(1)
        with connect(store, DAY, name=name, pauses="forgive", clock=clock):
            clock.advance(700 * catches_up)
    trouble = stack.enter_context(StoreView(store)).overview().trouble
    assert [each.name for each in trouble if each.kind == "pausing"] == ["pausing"]


# How far a write lets time run.


@pytest.fixture
def keys(store, clock):
    with contextlib.closing(open_store(store)) as opened:
        yield opened.keys("m", Terms("map", "forgive"), clock)


def beat(keys, key, timeout_ms, pace, made_us=None):
    now_us = keys.look([], []).time.clock_us
    return keys.apply([(BEAT, key, made_us or now_us, None)], now_us, timeout_ms, pace).now


def time_of(keys):
    return keys.look([], []).time.now


def test_time_runs_for_the_lead_past_the_oldest_heartbeat_that_is_unsent(keys, clock):
    heard_us, began = keys.sweep(Pace(1000)).clock_us, time_of(keys)
    clock.jump(0.7)
    keys.sweep(Pace(1000, heard_us))
    beat(keys, "1", 60_000, Pace(1000, heard_us))
    clock.jump(10)
    assert time_of(keys) == began + 1000


def test_writes_that_leave_the_time_stopped_are_all_in_one_pause(keys, clock):
    heard_us, began = keys.sweep(Pace(50)).clock_us, beat(keys, "1", 60_000, Pace(50))
    for _ in range(2 * PAUSES_KEPT):
        clock.jump(0.1)
        beat(keys, "2", 60_000, Pace(50, heard_us))
    assert (keys.summary().stalls, time_of(keys)) == (1, began + 50)
    assert keys.look([], []).time.since(heard_us // 1000) == 50


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("step_seconds", [0.5, 2, 5])
def test_keys_that_return_together_to_an_overloaded_store_stay_up(
    redis_url, clock, monkeypatch, step_seconds, learn
):
    """The test plays the link's thread, and each of the store's steps takes a while."""
    monkeypatch.setattr("timeoutmap.shared._outbox.BATCH", 4)
    dog, heard, fleet = Watchdog(8, learn=learn, store=redis_url, clock=clock), [], range(20)
    dog.subscribe(heard.append, group=None)
    dog.on_alarm(lambda event: None, group="pager")
    for key in fleet:
        dog.heartbeat(key)
    clock.advance(100)
    stored, run, ticks = dog._runner._stored, Server.run, itertools.count()

    def pass_time(seconds):
        for _ in range(round(seconds * 10)):
            clock._reading += 10**8
            dog.heartbeat(next(ticks) % len(fleet))  # so each beats four times in a timeout

    def slow_run(*args):
        pass_time(min(step_seconds, 1))  # any longer on its way, and it would be refused
        reply = run(*args)
        pass_time(max(step_seconds - 1, 0))
        return reply

    with contextlib.closing(dog), monkeypatch.context() as patch:
        patch.setattr(stored.steps, "_by_clock", False)
        patch.setattr(Server, "run", slow_run)
        dog.heartbeat("dead")
        while not (Down("dead") in heard and clock.now() > at(300)):
            pass_time(max(stored.link.submit(dog._runner._source._round).result(), 0.1))
            dog._runtime.lend_thread()
            assert clock.now() < at(3000)
    by_kind = Counter(type(event).__name__ for event in heard if event.key != "dead")
    assert by_kind == {"Down": 20, "Recovered": 20}


def poll(keys, clock, seconds, pace):
    """Return the wall times at which the map's time was let run on."""
    horizons = set()
    for _ in range(seconds * 4):
        keys.sweep(pace)
        horizons.add(keys.summary().horizon)
        clock.jump(0.25)
    return horizons


def test_an_idle_map_seldom_writes_and_a_near_deadline_ends_that(keys, clock):
    pace = Pace(400, idle=12_000)
    began = beat(keys, "1", 3_600_000, pace)
    assert len(poll(keys, clock, 30, pace)) <= 1 + 30 / 5
    assert time_of(keys) == began + 30_000
    beat(keys, "2", 1000, pace)
    clock.jump(60)
    assert time_of(keys) == began + 30_400


def test_a_heartbeat_does_not_age_in_an_outage_that_an_idle_map_has_missed(keys, clock):
    made_us = keys.sweep(Pace(400, idle=12_000)).clock_us
    clock.jump(5)
    now = beat(keys, "1", 1000, Pace(400), made_us)
    assert [row.deadline - now for row in keys.get(["1"])[2]] == [600]


def test_an_idle_watchdog_stops_writing(sqlite_url):
    with (
        Watchdog(DAY, store=sqlite_url) as dog,
        contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db,
    ):
        dog.heartbeat("pump")
        idle = "SELECT json_extract(meta, '$.idle') FROM timeoutmap_map"
        dog.flush()
        assert wait_until(lambda: db.execute(idle).fetchone()[0]) >= 10_000


# A store's clock that is set back.


def test_a_dead_holders_group_is_taken_over_within_the_lease(connect, store):
    clock, heard = ManualClock(START), []
    dead = connect(store, 1, clock=clock, lease=10)
    dead.on_timeout(heard.append, group="g")  # its clock never moves again
    earlier = ManualClock(START - timedelta(minutes=30))
    m = connect(store, 1, clock=earlier, lease=60)
    m.on_timeout(heard.append, group="g")
    m["a"] = 1
    earlier.advance(10)
    assert heard == [TimeOut("a", 1)]


def test_a_retry_comes_after_its_wait_at_the_latest(connect, store):
    def refuse(event):
        raise OSError("the pager is down")

    clock, heard = ManualClock(START), []
    with connect(store, 1, clock=clock, retry=Retry(delay=5), on_error=lambda *_: None) as m:
        m.on_timeout(refuse, group="g")
        m["a"] = 1
        clock.advance(1)
    earlier = ManualClock(START - timedelta(minutes=30))
    connect(store, 1, clock=earlier, retry=Retry(delay=5)).on_timeout(heard.append, group="g")
    earlier.advance(5)
    assert heard == [TimeOut("a", 1)]


def test_the_logs_ids_go_on_telling_the_time(worker, clock):
    m, heard = worker(1000), []
    m.subscribe(heard.append, group=None)
    clock._origin -= 1800 * 10**9
    for key in "abc":
        m[key] = 1
        clock.advance(1)
    assert heard[2].id - heard[1].id == 1_000_000


def test_an_alarm_after_a_rollback_is_not_taken_for_the_one_that_was_undone(
    connect, sqlite_url, clock, stack
):
    db, backup = (
        stack.enter_context(contextlib.closing(sqlite3.connect(path)))
        for path in (sqlite_url.removeprefix("sqlite:///"), ":memory:")
    )
    m, heard = connect(sqlite_url, 10, clock=clock), []
    m.subscribe(heard.append, group="g")
    clock._origin -= 1800 * 10**9
    m["a"] = 1
    clock.advance(1)
    db.backup(backup)
    m.remove("a")
    clock.advance(10)
    backup.backup(db)
    clock.advance(0)
    assert heard[-2:] == [Gap(), TimeOut("a", 1)]


def test_a_key_that_waits_for_a_retry_gets_its_events_from_a_log_with_lower_ids(
    worker, store, clock, lose_data
):
    def page(event):
        heard.append(event.value)
        if len(heard) == 1:
            raise OSError("the pager is down")

    m, heard = worker(1, retry=Retry(delay=60), on_error=lambda *_: None), []
    m.on_timeout(page, group="g")
    m["a"] = "before"
    clock.advance(1)
    clock._origin -= 1800 * 10**9
    lose_data(store)
    clock.advance(1)
    m["a"] = "after"
    clock.advance(120)
    assert heard[-1] == "after"


def test_a_slow_worker_does_not_undo_a_later_heartbeat_of_a_device(
    store, clock, stack, monkeypatch
):
    slow, quick = (stack.enter_context(Presence(30, store=store, clock=clock)) for _ in range(2))
    quick.heartbeat("ann", device="phone")
    clock.advance(1)
    revise, timeouts = Steps.revise, []
    slow.on_timeout(lambda event: timeouts.append(clock.now()))

    def revise_late(steps, revisions):
        monkeypatch.undo()
        clock.jump(20)
        quick.heartbeat("ann", device="phone")
        quick.flush()
        return revise(steps, revisions)

    monkeypatch.setattr(Steps, "revise", revise_late)
    slow.join("lobby", "ann", device="phone")
    slow.flush()
    clock.advance(60)
    assert timeouts == [at(51)]


def test_a_heartbeat_counts_if_it_repeats_an_earlier_wall_time(store, stack):
    clock, alarms = ManualClock(START), []
    dog = stack.enter_context(Watchdog(10, store=store, clock=clock))
    dog.on_alarm(alarms.append, group=None)
    for second in range(3):
        clock._origin -= 6 * 10**9 * (second == 2)
        dog.heartbeat("a")
        clock.advance(2)
    dog.heartbeat("a")  # at the wall time of the first
    clock.advance(9)
    assert (alarms, dog.get("a").health) == ([], "up")
    clock.advance(1)
    assert alarms == [Down("a")]
