"""A silent key is reported though the feed keeps failing, or the wall clock is set back."""

import pytest
from support import at

from timeoutmap.schedule import cron, every
from timeoutmap.watchdog import Health

HOUR, DAY = 3600, 86_400

on_the_manual_clock = pytest.mark.parametrize(
    "place", ["manual", "sqlite", "redis", "postgres"], indirect=True
)


def set_back(place, seconds):
    getattr(place, "world", place).clock._origin -= seconds * 10**9


@on_the_manual_clock
def test_a_feed_that_is_lost_72_times_a_day_hides_no_key(place):
    dog = place.make(DAY, feed_timeout=600)
    dog.heartbeat("dead")
    for outage in range(1, 75):
        place.advance(1200)
        dog.heartbeat("alive")
        if outage == 71:
            assert not dog.watched(Health.DOWN)
    assert {*dog.watched(Health.DOWN)} == {"dead"}


@on_the_manual_clock
@pytest.mark.parametrize("schedule", [cron("*/5 * * * *").in_zone("UTC"), every(300)], ids=str)
def test_a_schedule_follows_a_clock_that_is_corrected(place, schedule):
    dog = place.make(60)
    for key in "mute", "before", "after":
        dog.expect(key, schedule=schedule)
    place.advance(10)
    dog.heartbeat("before")
    place.advance(10)
    dog.flush()
    set_back(place, HOUR)
    place.advance(10)
    dog.heartbeat("after")
    place.advance(240)
    assert not dog.watched(Health.DOWN)
    place.advance(130)
    down = dog.watched(Health.DOWN)
    assert {*down} == {"mute", "before", "after"}
    assert all(each.since <= at(400 - HOUR) for each in down.values())


@on_the_manual_clock
def test_a_timeout_and_a_snooze_keep_their_lengths_when_the_clock_is_corrected(place):
    dog = place.make(60)
    for key in "plain", "snoozed":
        dog.heartbeat(key)
    dog.snooze("snoozed", 200)
    dog.flush()
    set_back(place, HOUR)
    dog.flush()
    place.advance(61)
    assert {*dog.watched(Health.DOWN)} == {"plain"}
    assert dog.get("plain").since <= at(61 - HOUR)
    place.advance(140)
    assert {*dog.watched(Health.DOWN)} == {"plain", "snoozed"}
