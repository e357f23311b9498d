"""Exact times, pauses and bad input, on a watchdog in memory."""

from datetime import datetime, timedelta

import pytest
from support import START, PolledClock, at, listening, polled_by_hand

from timeoutmap import InvalidType, InvalidValue, MapFull
from timeoutmap.schedule import cron, every
from timeoutmap.watchdog import Down, FeedLost, Health, Late, Recovered, Watchdog, WatchdogEvent


def watching(clock, *args, **options):
    dog = Watchdog(*args, clock=clock, **options)
    return dog, listening(dog, dog.flush)


@pytest.fixture
def paused(monkeypatch, stack):
    """Makes a watchdog, and functions that let seconds pass with its poller running, and frozen."""

    def make(*args, **options):
        poll, clock = polled_by_hand(monkeypatch), PolledClock(START)
        dog = stack.enter_context(Watchdog(*args, clock=clock, frequency=1, **options))

        def freeze(seconds):
            clock.jump(seconds)
            poll()

        def run(seconds):
            for _ in range(seconds):
                freeze(1)

        return dog, run, freeze

    return make


@pytest.mark.parametrize("index", ["sorted", "scan"])
def test_deadlines_are_exact(clock, index):
    dog, news = watching(clock, 60, late_after=20, feed_timeout=70, remind_every=30, index=index)
    dog.heartbeat("a")
    for seconds, event in (20, Late("a")), (40, Down("a")), (10, FeedLost()), (20, Down("a")):
        clock.advance(timedelta(seconds=seconds, microseconds=-1))
        assert news() == []
        clock.advance(1e-6)
        assert news() == [event]


def test_a_heartbeat_at_the_deadline_is_too_late_whoever_has_polled(clock):
    dog, news = watching(clock, 60)
    dog.heartbeat("a")
    clock.jump(60)
    dog.heartbeat("a")
    assert news() == [Down("a"), Recovered("a")]


def test_missed_reminders_give_one_and_sweep_counts_only_alarms(clock):
    dog, news = watching(clock, 60, remind_every=10)
    dog.heartbeat("a")
    for count in 1, 0:
        clock.jump(1000)
        assert dog.sweep() == count
    assert [each.reminder for each in news()] == [0, 1]


def test_a_pause_is_forgiven_unless_pauses_count(paused):
    for options, health in ({}, Health.UP), ({"pauses": "count"}, Health.DOWN):
        dog, _, freeze = paused(60, **options)
        dog.heartbeat("a")
        freeze(1000)
        assert dog.get("a").health is health


def test_only_a_pause_after_a_slot_extends_its_grace(paused):
    dog, run, freeze = paused(100)
    dog.expect("job", schedule=cron("0 * * * *").in_zone("UTC"))
    freeze(3590)
    assert dog.get("job").deadline == at(3700)
    run(20)
    freeze(502)
    assert dog.get("job").deadline == at(4200)


def test_a_gap_that_spans_a_pause_teaches_nothing(paused):
    dog, run, freeze = paused(200, learn=True)
    for _ in range(8):
        run(10)
        dog.heartbeat("a")
    learnt = dog.get("a").timeout
    freeze(50)
    run(12)
    dog.heartbeat("a")
    assert dog.get("a").timeout == learnt < 200


def report(clock, dog, gaps):
    for gap in gaps:
        clock.advance(gap)
        dog.heartbeat("a")
    return dog.get("a").timeout


def test_nothing_is_learnt_from_less_than_a_tenth_of_the_timeout(clock):
    dog = Watchdog(1000, learn=True, clock=clock)
    assert report(clock, dog, [1] * 100) == 1000
    assert report(clock, dog, [1]) < 1000


def test_a_learnt_timeout_is_never_above_the_option(clock):
    assert report(clock, Watchdog(100, learn=True, clock=clock), [99] * 30) == 100


def test_a_burst_causes_no_alarm_and_a_longer_period_is_learnt_anew(clock):
    dog, news = watching(clock, 10_000, learn=True)
    report(clock, dog, [60] * 30 + [0.5] * 40 + [60] * 5)
    assert news() == []
    report(clock, dog, [900] * 20)
    assert Down("a") in news()
    assert 900 < report(clock, dog, [900] * 20) < 10_000
    assert news() == []


def test_a_timeout_that_has_shrunk_is_kept_to(clock):
    dog, news = watching(clock, 10_000, late_after=5000, learn=True)
    learnt = report(clock, dog, [500] * 5 + [20] * 500)
    clock.advance(learnt / 2 + 0.001)
    assert news() == [Late("a")]


def test_max_keys_counts_the_keys_that_are_down_and_not_the_feed(clock):
    dog = Watchdog(60, feed_timeout=100, max_keys=2, clock=clock)
    dog.heartbeat("a")
    dog.expect("b")
    clock.advance(61)
    for add in dog.heartbeat, dog.expect, lambda key: dog.fail(key, "no"):
        with pytest.raises(MapFull):
            add("c")
        add("a")
    dog.forget("b")
    dog.heartbeat("c")
    assert {*dog.watched()} == {"a", "c"}


def test_events_are_of_the_union():
    assert isinstance(FeedLost(), WatchdogEvent)
    assert not isinstance("a", WatchdogEvent)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"timeout": 0}, InvalidValue),
        ({"timeout": None}, InvalidType),
        ({"timeout": float("nan")}, InvalidValue),
        ({"late_after": 60}, InvalidValue),
        ({"learn": "yes"}, InvalidType),
        ({"remind_every": 0}, InvalidValue),
        ({"feed_timeout": -1}, InvalidValue),
        ({"pauses": "ignore"}, InvalidValue),
        ({"index": "heap"}, InvalidValue),
        ({"max_keys": 0}, InvalidValue),
        ({"clock": 5}, InvalidType),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_bad_option_is_refused_by_name(sqlite_url, is_stored, options, error):
    with pytest.raises(error, match=next(iter(options))):
        Watchdog(**{"timeout": 60, **options}, store=sqlite_url if is_stored else None).close()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda dog: dog.heartbeat(None), InvalidValue),
        (lambda dog: dog.heartbeat([]), TypeError),
        (lambda dog: dog.heartbeat("a", 5), InvalidType),
        (lambda dog: dog.heartbeat("a", datetime(2026, 1, 1)), InvalidValue),  # noqa: DTZ001
        (lambda dog: dog.expect(None), InvalidValue),
        (lambda dog: dog.expect("a", timeout=0), InvalidValue),
        (lambda dog: dog.expect("a", late_after=60), InvalidValue),
        (lambda dog: dog.expect("a", timeout=5, late_after=6), InvalidValue),
        (lambda dog: dog.expect("a", schedule="0 2 * * *"), InvalidType),
        (lambda dog: dog.expect("a", schedule=every(5).limit(2)), InvalidValue),
        (lambda dog: dog.fail("a", OSError()), InvalidType),
        (lambda dog: dog.snooze("a", -1), InvalidValue),
        (lambda dog: dog.forget(None), InvalidValue),
        (lambda dog: dog.get(None), InvalidValue),
        (lambda dog: dog.watched("dead"), InvalidValue),
        (lambda dog: dog.on_alarm(5, group=None), InvalidType),
        (lambda dog: dog.subscribe(print, initial=True, group="g"), InvalidValue),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_bad_call_is_refused_and_changes_nothing(sqlite_url, is_stored, call, error):
    with Watchdog(60, store=sqlite_url if is_stored else None) as dog:
        with pytest.raises(error):
            call(dog)
        assert dog.watched() == {}


def test_a_group_needs_a_store(clock):
    with pytest.raises(InvalidValue, match="store="):
        Watchdog(60, clock=clock).on_alarm(print, group="pager")
