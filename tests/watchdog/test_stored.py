"""Several watchdogs on one store, restarts, and faults, in a time that the test moves."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from functools import partial
from operator import attrgetter

import pytest
from relay import Relay, eventually
from support import at, free_port, wait_until

from timeoutmap import (
    IncompatibleStore,
    InvalidType,
    InvalidValue,
    MapFull,
    Presence,
    Retry,
    StoreUnavailable,
)
from timeoutmap._engine.writer import Writer
from timeoutmap.schedule import cron
from timeoutmap.shared._groups import Group
from timeoutmap.shared._steps import Steps
from timeoutmap.watchdog import Down, FeedLost, FeedRestored, Health, Late, Recovered, Watchdog
from timeoutmap.watchdog._settings import IfNew

on_sqlite = pytest.mark.parametrize("stopped", ["sqlite"], indirect=True)
on_redis = pytest.mark.parametrize("stopped", ["redis"], indirect=True)
on_servers = pytest.mark.parametrize("stopped", ["redis", "postgres"], indirect=True)


def join(stopped, **options):
    """Return a watchdog that has no options of its own."""
    stopped.made.append(Watchdog(store=stopped.url, clock=stopped.clock, **options))
    return stopped.made[-1]


def test_states_settings_and_what_was_learnt_outlive_a_restart(stopped):
    dog = stopped.make(1000, late_after=500, learn=True)
    dog.expect("job", schedule=cron("0 2 * * *").in_zone("Europe/Oslo"), timeout=7)
    dog.expect("late", timeout=300)
    dog.fail("failed", "disk")
    dog.snooze("failed", 5000)
    for _ in range(8):
        stopped.advance(30)
        dog.heartbeat("learnt")
    before = dog.watched()
    stopped.close()
    after = join(stopped).watched()
    assert after == before
    assert (after["failed"].reason, after["late"].health) == ("disk", Health.LATE)
    assert after["learnt"].timeout < 1000


def test_max_keys_limits_the_keys_of_all_processes(stopped):
    one, two = (stopped.make(60, feed_timeout=100, max_keys=2) for _ in range(2))
    one.heartbeat("a")
    one.flush()
    one.expect("b")
    stopped.advance(61)
    assert {*two.watched()} == {"a", "b"}
    for add in two.heartbeat, two.expect, lambda key: two.fail(key, "no"):
        with pytest.raises(MapFull, match="max_keys is 2"):
            add("c")
    two.forget("b")
    two.flush()
    two.heartbeat("c")
    assert {*two.watched()} == {"a", "c"}


def test_options_that_are_given_change_for_all_and_the_others_stay(stopped):
    old = stopped.make(1000)
    news = stopped.listen(old)
    old.heartbeat("a")
    stopped.advance(50)
    stopped.make(100, feed_timeout=60).close()
    stopped.made.pop()
    stopped.make(IfNew(5))
    stopped.advance(5)
    old.heartbeat("b")
    stopped.advance(50)
    assert (news(), old.get("b").timeout) == ([Down("a")], 100)
    stopped.advance(100)
    assert news() == [FeedLost()]
    stopped.make(100)
    assert news() == []
    stopped.make(feed_timeout=None)
    assert news() == [FeedRestored()]
    stopped.advance(101)
    assert news() == [Down("b")]


def test_pauses_default_to_what_is_stored(stopped):
    stopped.make(60, name="counts").close()
    stopped.made.pop()
    dogs = [stopped.make(60, name=name, pauses=None) for name in ("counts", "new")]
    for dog in dogs:
        dog.heartbeat("a")
    stopped.close()
    stopped.advance(100)
    dogs = [stopped.make(60, name=name, pauses=None) for name in ("counts", "new")]
    assert [dog.get("a").health for dog in dogs] == [Health.DOWN, Health.UP]


@pytest.mark.parametrize(
    ("old", "new", "health"), [("count", "forgive", Health.UP), ("forgive", "count", Health.DOWN)]
)
def test_pauses_can_be_changed_and_a_running_process_goes_along(stopped, old, new, health):
    running = stopped.make(60, pauses=old)
    join(stopped, pauses=new)
    running.heartbeat("a")
    stopped.advance(61)
    assert running.get("a").health is Health.DOWN
    running.heartbeat("a")
    stopped.close()
    stopped.advance(100)
    assert join(stopped).get("a").health is health


def test_a_change_is_logged_and_joining_is_not(stopped, caplog):
    stopped.make(60, late_after=40, remind_every=600, learn=True)
    stopped.make(60)
    join(stopped)
    assert not caplog.messages
    join(stopped, timeout=30, learn=False)
    assert caplog.messages == [
        "The watchdog 'default' has changed: timeout from 1 minute to 30 seconds, "
        "late_after from 40 seconds to off, learn from on to off"
    ]
    with pytest.raises(InvalidValue, match="late_after must be less than the timeout of 30 s"):
        join(stopped, late_after=40)


def test_a_change_of_pauses_is_logged_and_naming_the_default_is_not(stopped, caplog):
    stopped.make(60, pauses=None)
    join(stopped, pauses="forgive")
    assert not caplog.messages
    join(stopped, pauses="count")
    assert caplog.messages == ["The watchdog 'default' has changed: pauses from forgive to count"]


def test_joining_needs_a_watchdog_and_a_store_that_answers(stopped):
    with pytest.raises(InvalidValue, match=r"does not exist|has no watchdog"):
        join(stopped)
    with pytest.raises(StoreUnavailable):
        Watchdog(store=f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(InvalidValue, match="needs a timeout"):
        Watchdog()


def test_the_feed_holds_whoever_polls_and_whoever_hears(stopped):
    stopped.make(60, feed_timeout=20).heartbeat("a")
    stopped.close()
    poller, hearer = join(stopped), join(stopped)
    news = stopped.listen(poller)
    stopped.advance(500)
    assert news() == [FeedLost()]
    for _ in range(5):
        hearer.heartbeat("b")
        stopped.advance(14)
    assert (news(), poller.get("a").since) == ([FeedRestored(), Down("a")], at(560))


@on_servers
def test_a_heartbeat_before_the_stores_first_answer_counts_for_the_feed(stopped, stack):
    news = stopped.listen(stopped.make(60, feed_timeout=20))
    stopped.advance(21)
    relay = stack.enter_context(Relay(stopped.url))

    async def ping():
        relay.latency = 0.01
        dog = Watchdog(store=relay.url, driver="asyncio", clock=stopped.clock)
        dog.heartbeat("a")
        await dog.aclose()

    asyncio.run(ping())
    assert news() == [FeedLost(), FeedRestored()]


def test_a_new_group_first_gets_the_alarms_that_stand_once(stopped):
    dog, first, second = stopped.make(60, late_after=10, feed_timeout=20), [], []
    dog.heartbeat("late")
    for key in "down", "back":
        dog.fail(key, "disk")
    dog.heartbeat("back")
    stopped.advance(21)
    for groups in {"first": first}, {"first": first, "second": second}, {"second": second}:
        stopped.close()
        dog = stopped.make(60, late_after=10, feed_timeout=20)
        others = stopped.listen(dog)
        for name, heard in groups.items():
            dog.on_alarm(heard.append, group=name)
        assert others() == []
    for heard in first, second:
        assert sorted(heard, key=repr) == [Down("down"), FeedLost()]
        assert {each.reason for each in heard} == {"disk", None}


def test_a_key_that_fails_just_after_a_group_joins_is_reported_once(stopped):
    dog, heard = stopped.make(60), []
    for number in range(5):
        dog.on_alarm(heard.append, group=f"group {number}")
        dog.fail(number, "disk")
        dog.flush()
        dog.heartbeat(number)
        dog.flush()
    assert sorted(event.key for event in heard) == [n for n in range(5) for _ in range(n + 1)]


@on_servers
def test_writes_that_wait_out_an_outage_keep_their_order(stopped, stack):
    relay = stack.enter_context(Relay(stopped.url))
    dog = stack.enter_context(Watchdog(60, store=relay.url, pauses="count", clock=stopped.clock))
    news = stopped.listen(stopped.make(60))
    dog.heartbeat("a")
    dog.flush()
    with relay.down():
        for reason in "one", "two":
            dog.fail("a", reason)
            dog.heartbeat("a")
        dog.fail("a", "three")
        dog.expect("b", timeout=5)
        dog.forget("b")
        dog.heartbeat("b")
        dog.heartbeat("c")
        dog.forget("c")
    eventually(dog.flush)
    events = news()
    assert events == [Down("a"), Recovered("a")] * 2 + [Down("a")]
    assert [each.reason for each in events[::2]] == ["one", "two", "three"]
    assert {key: each.timeout for key, each in dog.watched().items()} == {"a": 60, "b": 60}


def before_next(monkeypatch, owner, name, action, on_any_thread=False):
    """Have an action cut in just before the next call that this thread makes of a method."""
    method, thread = getattr(owner, name), threading.current_thread()

    def late(*args, **options):
        if on_any_thread or threading.current_thread() is thread:
            monkeypatch.setattr(owner, name, method)
            action()
        return method(*args, **options)

    monkeypatch.setattr(owner, name, late)


def race(stopped, monkeypatch, dog, call, rival):
    """Have `rival` come between the look that `call` needs and its write, a second later."""

    def cut_in():
        stopped.jump(1)
        rival()

    def call_and_send():  # this holds the link, so that its thread can't send the call first
        call()
        before_next(monkeypatch, Steps, "revise", cut_in)
        stored.send()

    (stored := dog._runner._stored).ask(call_and_send)


@pytest.mark.parametrize("learn", [False, True])
def test_no_call_undoes_a_heartbeat_that_races_with_it(stopped, monkeypatch, learn):
    dog, other = stopped.make(600, learn=learn), stopped.make(600, learn=learn)
    calls = {
        "shorter": lambda key: dog.expect(key, timeout=100),
        "snooze": lambda key: dog.snooze(key, 50),
        "fail": lambda key: dog.fail(key, "disk"),
        "forget": dog.forget,
    }
    if learn:  # otherwise a heartbeat is a refresh, and has no look to race with
        calls["heartbeat"] = dog.heartbeat
    for key in calls:
        dog.heartbeat(key)
    stopped.advance(20)
    news = stopped.listen(dog)
    for second, (key, call) in enumerate(calls.items(), 21):
        rival = lambda key=key: (other.heartbeat(key), other.flush())  # noqa: E731
        race(stopped, monkeypatch, dog, partial(call, key), rival)
        stopped.advance(0.001)
        assert dog.get(key).health is Health.UP, key
        assert abs(dog.get(key).last_seen - at(second)).total_seconds() < 0.01, key
    assert news() == [Down("fail"), Recovered("fail")]
    stopped.advance(90)
    assert news() == []
    stopped.advance(10)
    assert news() == [Down("shorter")]


def test_learning_keeps_to_a_keys_own_late_after_and_logs_nothing(stopped):
    dog = stopped.make(1000, learn=True)
    dog.expect("own", late_after=40)
    news, keys = stopped.listen(dog), dog._runner._stored.keys
    for count in range(8):
        for key in "own", "usual":
            dog.heartbeat(key)
        stopped.advance(30)
        if count == 0:
            logged = dog._runner._stored.ask(keys.summary).total
    assert dog._runner._stored.ask(keys.summary).total == logged
    assert dog.get("own").timeout == dog.get("usual").timeout < 1000
    stopped.advance(11)
    assert news() == [Late("own")]


def test_a_call_that_arrives_late_undoes_no_later_one(stopped):
    def call_and_be_overtaken():  # this holds the link, so the calls wait in the buffer
        slow.expect("expected", timeout=5)
        slow.snooze("snoozed", 0)
        for key in "heard", "again", "failed":
            slow.forget(key)
        stopped.jump(1)
        for key in "expected", "again":
            quick.expect(key, timeout=30)
        quick.snooze("snoozed", 99)
        quick.heartbeat("heard")
        quick.fail("failed", "disk")
        quick.flush()

    slow, quick = stopped.make(60), stopped.make(60)
    for key in "snoozed", "heard", "again", "failed":
        quick.expect(key, timeout=10)
    stopped.settle()
    slow._runner._stored.ask(call_and_be_overtaken)
    assert {key: (each.timeout, each.health) for key, each in slow.watched().items()} == {
        "expected": (30, "new"),
        "again": (30, "new"),
        "snoozed": (10, "new"),
        "heard": (60, "up"),
        "failed": (60, "down"),
    }
    assert slow.get("snoozed").snoozed_until == at(100)


def test_new_options_reach_the_keys_though_the_process_that_brought_them_dies(stopped, monkeypatch):
    stopped.make(1000).heartbeat("a")
    stopped.close()
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "sweep", lambda writer: writer._steps.sweep())  # it settles no key
        stopped.make(10)
        stopped.close()
    news = stopped.listen(join(stopped))
    stopped.advance(11)
    assert news() == [Down("a")]


def test_a_group_that_joins_as_a_key_goes_down_hears_it_once(stopped, monkeypatch):
    dog, other, heard = stopped.make(60), stopped.make(60), []
    other.fail("before", "disk")
    other.flush()
    before_next(monkeypatch, Group, "claim", lambda: (other.fail("a", "no"), other.flush()), True)
    dog.on_alarm(heard.append, group="pager")
    stopped.settle()
    assert sorted(each.key for each in heard) == ["a", "before"]


def test_an_event_has_one_id_in_every_process_and_attempt(stopped):
    def page(event):
        attempts.append(event.id)
        if len(attempts) == 1:
            raise OSError

    dog = stopped.make(60, retry=Retry(attempts=2, delay=0.001), on_error=lambda *_: None)
    attempts, here, there = [], stopped.listen(dog), stopped.listen(stopped.make(60))
    dog.on_alarm(page, group="pager")
    dog._runner._stored.ask(  # so that all this is one change of each key
        lambda: [(dog.fail(key, "disk"), dog.heartbeat(key), dog.fail(key, "fan")) for key in "ab"]
    )
    events = sorted(here(), key=attrgetter("id"))
    assert [type(each) for each in events] == [Down, Recovered, Down] * 2
    assert len(ids := {each.id for each in events}) == 6
    assert ids == {each.id for each in there()}
    wait_until(lambda: stopped.advance(1) or len(attempts) == 5)
    assert attempts.count(attempts[0]) == 2
    assert {*attempts} == {each.id for each in events if isinstance(each, Down)}


@on_redis
def test_after_a_loss_of_data_the_options_and_our_expectations_come_back(stopped, lose_data):
    dog, alarms = stopped.make(60, late_after=30), []
    other = join(stopped)
    dog.on_alarm(alarms.append, group="pager")
    for key in "mute", "heard", "changed", "forgotten", "again":
        dog.expect(key, timeout=10)
    dog.forget("again")
    dog.flush()
    dog.expect("again", timeout=10)
    stopped.settle()
    other.expect("changed", timeout=500)
    other.forget("forgotten")
    other.close()
    stopped.made.pop()
    stopped.advance(1)

    def lose_and_hear():
        lose_data(stopped.url)
        stopped.jump(1)
        with stopped.make(60, late_after=30) as first:
            first.heartbeat("heard")

    dog._runner._stored.ask(lose_and_hear)  # so that `dog` can't heal before the heartbeat
    stopped.settle()
    timeouts = {key: each.timeout for key, each in dog.watched().items()}
    assert timeouts == {"mute": 10, "heard": 10, "changed": 500, "again": 10}
    stopped.advance(11)
    wait_until(lambda: {*alarms} == {Down("mute"), Down("heard"), Down("again")}, 5)


@on_redis
def test_after_a_loss_of_data_a_process_that_took_the_stored_options_restores_them(
    stopped, lose_data
):
    stopped.make(60, feed_timeout=20)
    stopped.close()
    dog = join(stopped)
    stopped.advance(1)
    lose_data(stopped.url)
    stopped.advance(1)
    dog.heartbeat("a")
    news = stopped.listen(dog)
    stopped.advance(21)
    assert (dog.get("a").timeout, news()) == (60, [FeedLost()])


@on_redis
def test_after_a_loss_of_data_pauses_still_count(stopped, lose_data):
    stopped.make(60, pauses="count")
    stopped.close()
    dog = stopped.make(60, pauses=None)
    lose_data(stopped.url)
    stopped.advance(1)
    dog.heartbeat("a")
    stopped.advance(100)
    assert stopped.make(60, pauses="count").get("a").health is Health.DOWN


@on_sqlite
@pytest.mark.parametrize(
    ("damage", "down"),
    [
        ("DELETE FROM timeoutmap_deadline WHERE key LIKE '\"a\"_%'", ""),
        ("UPDATE timeoutmap_value SET value = '?' WHERE key LIKE '\"a\"_%'", ""),
        ("UPDATE timeoutmap_value SET value = '?' WHERE key = '\"a\"'", ""),
        ("UPDATE timeoutmap_value SET value = 'x t []' WHERE key = '\"a\"'", "a"),
        ("UPDATE timeoutmap_value SET value = '?' WHERE key = 'null'", ""),
        ("DELETE FROM timeoutmap_deadline WHERE key LIKE 'null_%'", ""),
    ],
)
def test_a_damaged_row_costs_no_key(stopped, damage, down):
    dog = stopped.make(60)
    for key in "ab":
        dog.heartbeat(key)
    stopped.close()
    with closing(sqlite3.connect(stopped.url.removeprefix("sqlite:///"))) as db, db:
        assert db.execute(damage).rowcount == 1
    dog = stopped.make(60, on_error=lambda error, event: None)
    assert {*dog.watched()} == {"a", "b"}
    assert {*dog.watched(Health.DOWN)} == {*down}
    for _ in range(2):
        dog.heartbeat("a")
        stopped.advance(1)
    stopped.advance(61)
    assert {*dog.watched(Health.DOWN)} == {"a", "b"}


def test_what_a_store_requires(sqlite_url):
    with Watchdog(60, store=sqlite_url) as dog:
        for listen in dog.on_alarm, dog.subscribe:
            with pytest.raises(InvalidType, match="group"):
                listen(print)
        with pytest.raises(InvalidValue, match="zone"):
            dog.expect("a", schedule=cron("0 2 * * *"))
        with pytest.raises(InvalidType):
            dog.heartbeat(object())
    with pytest.raises(InvalidValue, match="it has 'default'"):
        Watchdog(store=sqlite_url, name="other")
    with pytest.raises(IncompatibleStore):
        Presence(store=sqlite_url, name="default")
