"""A watched key's outages, as `StoreView` finds them in the log."""

from datetime import UTC, datetime, timedelta

import pytest

from timeoutmap import InvalidValue
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView, _log
from timeoutmap.watchdog import Watchdog


@pytest.fixture
def clock():
    return ManualClock(datetime.now(UTC).replace(microsecond=0) - timedelta(days=1))


@pytest.fixture
def open_dog(store, clock):
    return lambda **options: Watchdog(60, store=store, pauses="count", clock=clock, **options)


@pytest.fixture
def outages(store, clock, stack):
    """Returns a key's outages, with their times in seconds since the test began."""
    view, origin = (
        stack.enter_context(StoreView(store)),
        clock.now(),
    )

    def seconds(time):
        return time and round((time - origin).total_seconds())

    return lambda key, **options: [
        (seconds(each.began), seconds(each.ended), each.reason)
        for each in view.outages("default", key, **options)
    ]


def test_warnings_reminders_and_other_keys_add_no_outage(open_dog, clock, outages, monkeypatch):
    monkeypatch.setattr(_log, "BATCH", 2)
    with open_dog(late_after=30, remind_every=100) as dog:
        dog.fail("dev-10", '\t"dev-1"\t')
        for silence in 40, 460, 10:
            dog.heartbeat("dev-1")
            clock.advance(silence)
        for reason in "no redis://me:hunter2@host", "again":
            dog.fail("dev-1", reason)
            clock.advance(250)
    assert outages("dev-1") == [(510, None, "no redis://me:***@host"), (100, 500, None)]
    assert outages("dev-1", limit=1) == outages("dev-1")[:1]
    assert outages("unknown") == []


def test_an_outage_has_its_true_times_though_no_process_saw_it_begin(open_dog, clock, outages):
    for _ in range(2):
        with open_dog() as dog:
            dog.heartbeat("a")
        clock.advance(1000)
    assert outages("a") == [(1060, None, None), (60, 1000, None)]


def test_forgetting_a_key_ends_its_outage(open_dog, clock, outages):
    with open_dog() as dog:
        dog.expect("a")
        clock.advance(100)
        dog.fail("a", "found dead")
        clock.advance(100)
        dog.forget("a")
    assert outages("a") == [(60, 200, "found dead")]


def test_outages_that_were_stored_in_one_step_stay_apart(open_dog, clock, outages):
    with open_dog() as dog:
        dog.fail("a", "first")
        clock.advance(10)
        dog.heartbeat("a")
        dog.fail("a", "second")
    assert outages("a") == [(10, None, "second"), (0, 10, "first")]


def test_a_map_has_no_outages(sqlite_url):
    SharedTimeoutMap(1, store=sqlite_url, name="m", pauses="count").close()
    with StoreView(sqlite_url) as view, pytest.raises(InvalidValue, match="is a map"):
        view.outages("m", "a")


def test_times_are_true_after_the_stores_clock_has_been_corrected(open_dog, clock, outages, store):
    clock._origin += 3600 * 10**9
    with open_dog() as dog, StoreView(store) as view:
        clock._origin -= 3600 * 10**9
        dog.heartbeat("a")
        clock.advance(60)
        assert view.events("default")[0].time - clock.now() < timedelta(seconds=1)
        clock.advance(40)
        dog.forget("a")
        clock.advance(0)
    assert outages("a") == [(60, 100, None)]
