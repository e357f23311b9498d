"""Jobs: starts, the slots that a report answers, and snoozes for maintenance."""

from datetime import timedelta

import pytest
from support import START, at

from timeoutmap.schedule import cron, every
from timeoutmap.watchdog import Down, FeedLost, Health, Late, Recovered, Watchdog

HOUR = 3600


def in_utc(line):
    return cron(line).in_zone("UTC")


def test_a_run_has_its_max_duration_and_a_further_start_adds_nothing(place):
    dog = place.make(60, late_after=30)
    news = place.listen(dog)
    dog.expect("job", max_duration=300)
    dog.expect("never", timeout=400, late_after=399)
    for wait in 10, 200:
        place.advance(wait)
        dog.start("job")
    job = dog.get("job")
    assert (job.health, job.last_seen, job.started, job.deadline) == ("new", None, at(10), at(310))
    place.advance(99)
    assert news() == []
    place.advance(92)
    assert {(type(e), e.key, getattr(e, "started", None)) for e in news()} == {
        (Down, "job", at(10)),
        (Late, "never", None),
        (Down, "never", None),
    }
    dog.heartbeat("job")
    [recovered] = news()
    assert (recovered.down_for, dog.get("job").started) == (timedelta(seconds=91), None)


def test_a_start_ignores_a_key_that_is_unknown_or_down(place):
    dog = place.make(60)
    dog.fail("down", "disk")
    for key in "unknown", "down":
        dog.start(key)
    assert {key: each.started for key, each in dog.watched().items()} == {"down": None}


def test_a_heartbeat_ends_a_run_however_short(place):
    dog = place.make(60)
    news = place.listen(dog)
    dog.expect("job", max_duration=5)
    for _ in range(3):
        dog.start("job")
        dog.heartbeat("job")
        place.advance(20)
    dog.heartbeat("job")
    dog.start("job")
    assert (news(), dog.get("job").deadline) == ([], at(65))
    place.advance(6)
    assert news() == [Down("job")]


def test_a_key_that_was_only_late_was_down_for_no_time(place):
    dog = place.make(60, late_after=30)
    news = place.listen(dog)
    dog.heartbeat("a")
    place.advance(40)
    dog.heartbeat("a")
    assert (events := news()) == [Late("a"), Recovered("a")]
    assert events[1].down_for == timedelta(0)


@pytest.mark.parametrize("is_started_first", [True, False])
def test_two_processes_calls_count_in_the_order_in_which_they_were_made(stopped, is_started_first):
    one, other = stopped.make(60), stopped.make(60)
    one.heartbeat("job")
    stopped.advance(1)
    calls = [one.start, other.heartbeat] if is_started_first else [one.heartbeat, other.start]
    for call in calls:
        call("job")
        stopped.jump(0.01)
    other.flush()  # so the later call arrives first
    assert one.get("job").started == (None if is_started_first else at(1.01))


def test_a_slow_report_does_not_count_for_the_next_slot(place):
    dog = place.make(60)
    news = place.listen(dog)
    place.advance(HOUR - 1 - START.timestamp() % HOUR)
    dog.expect("job", schedule=in_utc("*/5 * * * *"), timeout=290)
    place.advance(1 + 4 * 60 + 35)
    dog.heartbeat("job")
    place.advance(25 + 291)
    assert news() == [Down("job")]


def test_a_moved_slot_that_has_passed_is_not_awaited(stopped):
    dog = stopped.make(60)
    news = stopped.listen(dog)
    stopped.advance(24 * HOUR - START.timestamp() % (24 * HOUR))
    dog.expect("job", schedule=in_utc("0 2 * * *"), timeout=HOUR)
    stopped.advance(2 * HOUR + 600)
    dog.heartbeat("job")
    stopped.advance(10 * HOUR)
    dog.expect("job", schedule=(moved := in_utc("0 4 * * *")), timeout=HOUR)
    stopped.advance(16 * HOUR)
    assert (news(), dog.get("job").schedule) == ([], moved)
    stopped.advance(HOUR)
    assert news() == [Down("job")]


def test_snooze_all_holds_the_feed_and_keys_that_come_later(place):
    dog = place.make(60, feed_timeout=100)
    news = place.listen(dog)
    dog.heartbeat("old")
    dog.snooze_all(500)
    place.advance(1)
    dog.expect("job", schedule=every(10))
    dog.start("job")
    dog.fail("new", "disk")
    place.advance(498)
    assert (news(), dog.get("new").snoozed_until) == ([], at(500))
    place.advance(2)
    assert {*news()} == {FeedLost(), Down("new")}  # the lost feed goes on holding the others


def test_a_report_counts_early_whatever_an_old_schedule_made_of_an_older_report(place):
    dog, minutely = place.make(10), cron("* * * * *").in_zone("UTC")
    dog.expect("job", schedule=minutely)
    place.advance(61)
    dog.heartbeat("job")  # which answers a slot, and so isn't early for the next
    dog.expect("job", timeout=HOUR)
    place.advance(57)
    dog.heartbeat("job")
    dog.expect("job", schedule=minutely)
    assert dog.get("job").deadline == at(190)


def test_a_snooze_of_all_keys_can_be_ended(place):
    dog = place.make(HOUR)
    news = place.listen(dog)
    dog.snooze_all(HOUR)
    dog.fail("a", "disk")
    place.advance(10)
    dog.snooze_all(0)
    place.advance(0.1)
    assert news() == [Down("a")]


@pytest.mark.parametrize("snooze", [Watchdog.snooze_all, lambda dog, span: dog.snooze("a", span)])
@pytest.mark.parametrize("stop", [50, 200])
def test_a_snooze_does_not_grow_while_the_monitor_is_stopped(stopped, snooze, stop):
    dog = stopped.make(HOUR, pauses="forgive")
    dog.heartbeat("a")
    snooze(dog, 100)
    dog.fail("a", "disk")
    stopped.advance(10)
    stopped.close()
    stopped.advance(stop)
    news = stopped.listen(stopped.make(pauses="forgive"), initial=True)
    if stop < 90:
        stopped.advance(89 - stop)
        assert news() == []
    stopped.advance(1.1)
    assert news() == [Down("a")]


def test_runs_and_snoozes_come_back_after_a_loss_of_data(stopped, lose_data):
    dog = stopped.make(HOUR, on_error=lambda error, event: None)
    dog.expect("job", max_duration=50)
    dog.start("job")
    dog.snooze_all(100)
    stopped.advance(10)
    lose_data(stopped.url)
    stopped.advance(1)
    job = dog.get("job")
    assert (job.health, job.started, job.snoozed_until) == (Health.NEW, at(0), at(100))
    stopped.advance(90)
    assert dog.get("job").health is Health.DOWN


def test_a_long_reason_keeps_its_end(place):
    dog = place.make(60)
    dog.fail("job", "x" * 6000 + "the error")
    assert dog.get("job").reason == "x" * 4087 + "the error"
    dog.fail("job", "at https://ann:hunter2@host " + "x" * 4085)
    assert dog.get("job").reason.startswith("@host")
    dog.fail("job", "at https://host/?password=hunter2&page=2 " + "x" * 4085)
    assert dog.get("job").reason.startswith("&page=2")
