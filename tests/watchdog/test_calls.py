"""What each call and option does: under every driver, and on every store."""

from datetime import UTC, datetime, timedelta, timezone

from support import at

from timeoutmap._core.durations import LONGEST_NS, SECOND_NS
from timeoutmap.schedule import cron, every, once
from timeoutmap.watchdog import Down, FeedLost, FeedRestored, Health, Late, Recovered, Watched

HOURLY = cron("0 * * * *").in_zone("UTC")


def test_a_silent_key_is_late_then_down_and_is_kept_until_it_recovers(place):
    dog = place.make(60, late_after=20)
    news = place.listen(dog)
    dog.heartbeat("a")
    place.advance(5)
    dog.heartbeat("a")
    place.advance(19)
    assert news() == []
    assert dog.get("a") == Watched("a", Health.UP, at(0), at(5), 60, at(65), None)
    place.advance(2)
    assert dog.get("a") == Watched("a", Health.LATE, at(25), at(5), 60, at(65), None)
    place.advance(1000)
    assert dog.watched() == {"a": Watched("a", Health.DOWN, at(65), at(5), 60, None, None)}
    dog.heartbeat("a")
    late, down, recovered = events = news()
    assert events == [Late("a"), Down("a"), Recovered("a")]
    assert (late.last_seen, down.last_seen, down.reason, down.reminder) == (at(5), at(5), None, 0)
    assert (recovered.previous, recovered.silent_for) == (Health.DOWN, timedelta(seconds=1021))
    assert dog.get("a") == Watched("a", Health.UP, at(1026), at(1026), 60, at(1086), None)


def test_an_expected_key_is_new_and_alarms_though_it_never_reports(place):
    dog = place.make(60)
    news = place.listen(dog)
    for key in "mute", "heard":
        dog.expect(key, timeout=10, late_after=4)
    assert dog.get("mute") == Watched("mute", Health.NEW, at(0), None, 10, at(10), None)
    place.advance(3)
    dog.heartbeat("heard")
    place.advance(3)
    assert news() == [Late("mute")]
    dog.heartbeat("heard")
    place.advance(3)
    dog.heartbeat("heard")
    place.advance(3)
    assert [(each, each.last_seen) for each in news()] == [(Down("mute"), None)]


def test_a_key_with_another_timeout_is_late_at_the_same_share(place):
    dog = place.make(60, late_after=15)
    news = place.listen(dog)
    dog.expect("a", timeout=400)
    place.advance(99)
    assert news() == []
    place.advance(2)
    dog.heartbeat("a")
    late, recovered = news()
    assert (late, recovered, recovered.previous) == (Late("a"), Recovered("a"), Health.LATE)


def test_expecting_again_replaces_the_settings_and_revives_nothing(place):
    dog = place.make(60)
    news = place.listen(dog)
    dog.expect("a", timeout=500, late_after=100)
    dog.heartbeat("a")
    place.advance(30)
    dog.expect("a")
    assert (dog.get("a").timeout, dog.get("a").deadline) == (60, at(60))
    dog.expect("a", timeout=20)
    assert news() == [Down("a")]
    dog.expect("a", timeout=500)
    assert (news(), dog.get("a").health) == ([], Health.DOWN)


def test_keys_are_listed_by_health(place):
    dog = place.make(60, late_after=20)
    dog.heartbeat(("late", 1))
    place.advance(30)
    dog.heartbeat(7)
    dog.expect(b"new")
    dog.fail("down", "")
    keys = {Health.NEW: b"new", Health.UP: 7, Health.LATE: ("late", 1), Health.DOWN: "down"}
    assert {health: [*dog.watched(health)] for health in Health} == {
        health: [key] for health, key in keys.items()
    }
    assert dog.watched() == {key: dog.get(key) for key in keys.values()}
    assert [*dog.watched("down")] == ["down"]
    assert dog.get("other") is None


def test_a_failure_is_down_at_once_and_another_changes_only_the_reason(place):
    dog = place.make(60)
    news = place.listen(dog)
    dog.heartbeat("a")
    place.advance(5)
    dog.fail("a", "disk")
    assert [(each, each.reason, each.last_seen) for each in news()] == [(Down("a"), "disk", at(0))]
    place.advance(5)
    dog.fail("a", "x" * 5000 + '"is_held":true, "told":9}\x1e\n')
    assert (news(), dog.get("a").since) == ([], at(5))
    (standing,) = place.listen(dog, initial=True)()
    assert standing.reason == dog.get("a").reason
    assert (standing.reason[-5:], len(standing.reason)) == (":9}\x1e\n", 4096)
    dog.heartbeat("a")
    assert (news(), dog.get("a").reason) == ([Recovered("a")], None)


def test_a_dated_heartbeat_counts_from_its_date_and_a_stale_one_revives_nothing(place):
    dog = place.make(60)
    news = place.listen(dog)
    place.advance(100)
    dog.heartbeat("a", at(90))
    dog.heartbeat("a", at(80))
    assert (dog.get("a").last_seen, dog.get("a").deadline) == (at(90), at(150))
    dog.fail("a", "no")
    place.advance(5)
    dog.heartbeat("a", at(99))
    place.advance(100)
    dog.heartbeat("a", at(140))
    assert news() == [Down("a")]
    dog.heartbeat("a", at(150))
    assert (news(), dog.get("a").deadline) == ([Recovered("a")], at(210))
    dog.heartbeat("a", at(9999))
    assert dog.get("a").last_seen == at(205)


def test_a_first_heartbeat_that_is_stale_only_begins_the_watch(place):
    dog = place.make(60)
    news = place.listen(dog)
    dog.heartbeat("a", at(-at(0).timestamp()))
    assert (news(), dog.get("a").health, dog.get("a").deadline) == ([], Health.NEW, at(60))


def test_reminders_repeat_while_a_key_is_down(place):
    dog = place.make(60, remind_every=100)
    news = place.listen(dog)
    dog.heartbeat("a")
    for seconds in 61, 100, 100:
        place.advance(seconds)
    assert [(each, each.reminder) for each in news()] == [(Down("a"), n) for n in range(3)]
    dog.heartbeat("a")
    place.advance(61)
    recovered, down = news()
    assert (recovered, down.reminder) == (Recovered("a"), 0)


def test_a_snooze_holds_alarms_back_heartbeats_or_not(place):
    dog = place.make(60, late_after=20)
    news = place.listen(dog)
    for key in "dead", "back", "failed":
        dog.heartbeat(key)
        dog.snooze(key, 200)
    dog.fail("failed", "oops")
    place.advance(100)
    dog.heartbeat("dead")
    place.advance(95)
    dog.heartbeat("back")
    assert (news(), dog.get("dead").snoozed_until) == ([], at(200))
    place.advance(6)
    assert {each: each.reason for each in news()} == {Down("dead"): None, Down("failed"): "oops"}
    assert dog.get("dead").snoozed_until is None


def test_a_key_that_fails_while_snoozed_is_down_at_once_and_its_alarm_waits(place):
    dog = place.make(600)
    news = place.listen(dog)
    for key in "failed", "back":
        dog.heartbeat(key)
        dog.snooze(key, 100)
    place.advance(10)
    for key in "failed", "back":
        dog.fail(key, "oops")
    down = dog.watched(Health.DOWN)
    assert [(each.since, each.deadline) for each in down.values()] == [(at(10), None)] * 2
    place.advance(10)
    dog.heartbeat("back")
    assert (news(), dog.watched(Health.UP)["back"].since) == ([], at(20))
    place.advance(81)
    assert (news(), dog.get("failed").since) == ([Down("failed")], at(10))


def test_a_snooze_holds_reminders_back_and_zero_ends_it(place):
    dog = place.make(60, remind_every=10)
    news = place.listen(dog)
    dog.fail("a", "no")
    dog.snooze("a", 1000)
    dog.snooze("unknown", 1000)
    place.advance(500)
    assert news() == [Down("a")]
    dog.snooze("a", 0)
    assert [each.reminder for each in news()] == [1]
    assert [*dog.watched()] == ["a"]


def test_forgetting_gives_no_event_and_leaves_nothing(place):
    dog = place.make(60, remind_every=10)
    dog.expect("a", timeout=5)
    dog.fail("a", "no")
    dog.heartbeat("b")
    place.settle()
    news = place.listen(dog)
    for key in "a", "b", "unknown":
        dog.forget(key)
    place.advance(100)
    assert dog.watched() == {}
    dog.heartbeat("a")
    assert (news(), dog.get("a").timeout, place.listen(dog, initial=True)()) == ([], 60, [])


def test_listeners_get_what_stands_and_on_alarm_gets_only_alarms(place):
    dog, alarms = place.make(60, late_after=20, feed_timeout=30), []

    @dog.on_alarm(group=None)
    def page(event):
        alarms.append(event)

    dog.heartbeat("late")
    dog.fail("down", "no")
    place.advance(31)
    standing = {Late("late"), Down("down"), FeedLost()}
    assert {*place.listen(dog, initial=True)()} == standing
    with dog.events(initial=True) as stream:
        assert {next(stream) for _ in standing} == standing
    dog.heartbeat("down")
    place.settle()
    assert (len(alarms), {*alarms}, page.__name__) == (2, {Down("down"), FeedLost()}, "page")


def test_stats_count_keys_and_not_the_feed(place):
    dog = place.make(60, feed_timeout=100, remind_every=10)
    for key in "abc":
        dog.heartbeat(key)
    place.settle()
    dog.forget("c")
    place.advance(61)
    place.advance(100)
    stats = dog.stats()
    assert (stats.keys, stats.joins, stats.timeouts, stats.removals) == (2, 3, 2, 1)


# Schedules.


def test_silence_counts_from_the_first_slot_after_the_last_heartbeat(place):
    dog = place.make(60)
    news = place.listen(dog)
    place.advance(600)
    dog.expect("job", schedule=HOURLY, timeout=300, late_after=100)
    assert dog.get("job").deadline == at(3900)
    place.advance(3050)
    dog.heartbeat("job")
    place.advance(3649)
    assert (news(), dog.get("job").deadline) == ([], at(7500))
    place.advance(202)
    assert news() == [Late("job"), Down("job")]


def test_a_heartbeat_just_before_a_slot_counts_for_it(place):
    dog, minutely = place.make(30), cron("* * * * *").in_zone("UTC")
    cases = [(HOURLY, 3539, 3630), (HOURLY, 3541, 7230), (minutely, 3593, 3630)]
    for key, (schedule, seen, deadline) in enumerate([*cases, (minutely, 3595, 3690)]):
        place.advance(seen - (cases[key - 1][1] if key else 0))
        dog.expect(key, schedule=schedule)
        dog.heartbeat(key)
        assert dog.get(key).deadline == at(deadline)


def test_an_interval_and_a_schedule_that_ends(place):
    dog = place.make(30)
    news = place.listen(dog)
    dog.expect("often", schedule=every(100))
    dog.expect("once", schedule=once(at(100)))
    place.advance(110)
    dog.heartbeat("once")
    place.advance(1000)
    assert (news(), dog.get("once").deadline) == ([Down("often")], None)


# The feed.


def test_a_lost_feed_is_one_alarm_and_its_return_gives_each_key_its_timeout(place):
    dog = place.make(60, late_after=50, feed_timeout=20)
    news = place.listen(dog)
    dog.expect("slow", timeout=5000)
    for key in "ab":
        dog.heartbeat(key)
    place.advance(21)
    place.advance(979)
    (lost,) = news()
    assert (lost, lost.key, lost.last_seen) == (FeedLost(), None, at(0))
    assert dog.watched(Health.DOWN) == {}
    dog.heartbeat("a")
    (restored,) = news()
    assert (restored, restored.key, restored.silent_for.seconds) == (FeedRestored(), None, 1000)
    assert dog.get("b").deadline == at(1060)
    assert dog.get("slow").deadline >= at(5000)
    for _ in range(4):
        place.advance(16)
        dog.heartbeat("a")
    assert news() == [Late("b"), Down("b")]


def test_a_feed_that_keeps_failing_hides_no_dead_key_and_blames_no_live_one(place):
    dog = place.make(60, feed_timeout=20)
    news = place.listen(dog)
    for key in "dead", "quick", "slow":
        dog.heartbeat(key)
    for key in "quick", "slow":
        place.advance(100)
        dog.heartbeat(key)
    events = news()
    assert [each for each in events if each.key is None] == [FeedLost(), FeedRestored()] * 2
    assert [each for each in events if each.key] == [Down("dead")]


def test_the_queue_that_a_feed_hands_over_on_its_return_raises_no_alarm(place):
    dog = place.make(60, feed_timeout=20)
    news = place.listen(dog)
    dog.heartbeat("a")
    place.advance(1000)
    for seconds in range(100, 1001, 100):
        dog.heartbeat("a", at(seconds))
        place.settle()
    assert news() == [FeedLost(), FeedRestored()]


def test_a_feed_that_never_comes_up_is_lost_and_reminded_of_and_a_failure_still_counts(place):
    dog = place.make(60, feed_timeout=20, remind_every=100)
    news = place.listen(dog)
    place.advance(21)
    place.advance(100)
    assert [(each, each.reminder, each.last_seen) for each in news()] == [
        (FeedLost(), 0, None),
        (FeedLost(), 1, None),
    ]
    dog.fail("a", "no")
    assert news() == [Down("a")]


# Learning.


def report(place, dog, gaps, keys="a"):
    for gap in gaps:
        place.advance(gap)
        for key in keys:
            dog.heartbeat(key)


def test_a_timeout_is_learnt_only_for_a_key_without_its_own(place):
    dog = place.make(1000, learn=True)
    news = place.listen(dog)
    dog.expect("b", timeout=900)
    dog.expect("c", schedule=every(30))
    report(place, dog, [30] * 4, "abc")
    assert dog.get("a").timeout == 1000
    report(place, dog, [30] * 12, "abc")
    learnt = dog.get("a").timeout
    assert 30 < learnt < 500
    assert (dog.get("b").timeout, dog.get("c").timeout) == (900, 1000)
    place.advance(learnt - 1)
    assert news() == []
    place.advance(2)
    assert news() == [Down("a")]


def test_a_gap_that_is_no_period_teaches_nothing(place):
    dog = place.make(1000, learn=True, feed_timeout=400)
    report(place, dog, [30] * 8)
    learnt = dog.get("a").timeout
    dog.snooze("a", 100)
    report(place, dog, [300])
    report(place, dog, [500])  # the feed is lost
    report(place, dog, [500], "b")
    report(place, dog, [10])
    report(place, dog, [350] * 3, "b")
    report(place, dog, [0])  # a gap past `timeout`
    assert dog.get("a").timeout == learnt < 1000


def test_the_longest_durations_overflow_nothing(place):
    longest = LONGEST_NS // SECOND_NS
    dog = place.make(longest, remind_every=longest, feed_timeout=longest, learn=True)
    dog.heartbeat("up")
    dog.expect("job", schedule=HOURLY)
    dog.fail("down", "no")
    for key in "up", "down":
        dog.snooze(key, longest)
    place.advance(1)
    assert [dog.get(key).health for key in ("up", "job", "down")] == ["up", "new", "down"]
    assert dog.get("up").deadline == at(longest)


def test_a_time_that_has_no_date_stops_no_alarm_and_no_listing(place):
    dog = place.make(60)
    news = place.listen(dog)
    last_slot = once(datetime(9998, 12, 1, tzinfo=UTC))
    dog.expect("far", schedule=last_slot, timeout=timedelta(days=36_500))
    dog.expect("old", schedule=HOURLY)
    dog.heartbeat("old", seen_at=datetime.min.replace(tzinfo=timezone(timedelta(hours=5))))
    place.advance(3700)
    assert news() == [Down("old")]
    far, old = map(dog.watched().get, ["far", "old"])
    assert (far.deadline, old.last_seen) == (None, datetime.min.replace(tzinfo=UTC))
