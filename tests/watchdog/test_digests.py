"""Digests: one call for a burst of alarms and all-clears."""

import asyncio
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
from support import START, at, wait_until

from timeoutmap import DataLost, InvalidType, InvalidValue, Retry
from timeoutmap._stores import open_store
from timeoutmap.shared._groups import bursts, remove_group
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import Digest, Down, FeedLost, FeedRestored, Recovered, Watchdog

DAY = 86_400
SENSORS = [f"sensor-{number}" for number in range(100)]


class Chat:
    """A callback that notes each digest, and the second at which it was tried."""

    def __init__(self, is_down=False):
        self.is_down, self.digests, self.tries = is_down, [], []

    def __call__(self, digest):
        self.tries.append((digest.made - START).total_seconds())
        if self.is_down:
            raise ConnectionError("the chat is down")
        self.digests.append(digest)

    @property
    def events(self):
        return [list(digest.events) for digest in self.digests]


@pytest.fixture
def errors():
    return []


@pytest.fixture
def open_dog(stack, clock, errors):
    def open_dog(store=None, timeout=DAY, **options):
        options = {"clock": clock, "on_error": lambda *pair: errors.append(pair), **options}
        return stack.enter_context(Watchdog(timeout, store=store, **options))

    return open_dog


@pytest.fixture(params=["memory", "own", "group"])
def where(request, sqlite_url):
    """A store and a group."""
    return sqlite_url if request.param != "memory" else None, {"group": "chat"}.get(request.param)


def test_an_outage_makes_one_digest_and_its_end_another(open_dog, where, clock):
    dog, chat = open_dog(where[0], 60), Chat()
    assert dog.on_digest(group=where[1])(chat) is chat
    for key in SENSORS:
        dog.heartbeat(key)
    clock.advance(69.9)
    dog.flush()
    assert not chat.tries
    clock.advance(530.1)
    for key in SENSORS:
        dog.heartbeat(key)
    clock.advance(30)
    down, back = chat.digests
    assert (chat.tries, down.down, back.down) == ([70, 610], 100, 0)
    assert sorted(down.events, key=str) == sorted(map(Down, SENSORS), key=str)
    assert set(back.events) == set(map(Recovered, SENSORS))


def test_it_has_alarms_and_all_clears_in_order_and_nothing_of_lateness(open_dog, where, clock):
    dog, chat = open_dog(where[0], 100, late_after=10, feed_timeout=50), Chat()
    dog.on_digest(chat, wait=80, group=where[1])
    for seconds, key in (20, "a"), (60, "a"), (1, "a"):
        dog.heartbeat(key)
        clock.advance(seconds)
    dog.fail("b", "no disk")
    clock.advance(1)
    dog.heartbeat("b")
    clock.advance(40)
    dog.heartbeat("a")
    clock.advance(40)
    assert chat.tries == [150]
    assert chat.events == [[FeedLost(), FeedRestored(), Down("b"), Recovered("b")]]


def test_close_delivers_an_open_window(open_dog, where):
    dog, chat = open_dog(where[0]), Chat()
    dog.on_digest(chat, group=where[1])
    dog.fail("a", "no disk")
    dog.close()
    assert chat.events == [[Down("a")]]


def test_a_program_that_ends_without_closing_delivers_its_open_window():
    program = """if True:
        from timeoutmap.watchdog import Watchdog
        dog = Watchdog(60)
        dog.on_digest(print, wait=3600)
        dog.fail("a", "no disk")
        dog.forget("a")
        del dog
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.stderr, done.stdout.splitlines()[1]) == (b"", b"a is down: no disk")


@pytest.mark.parametrize("is_stored", [False, True])
def test_without_a_group_a_failure_is_reported_once(open_dog, sqlite_url, clock, errors, is_stored):
    dog, chat = open_dog(sqlite_url if is_stored else None), Chat(is_down=True)
    dog.on_digest(chat, group=None)
    dog.fail("a", "no disk")
    clock.advance(1000)
    [(error, digest)] = errors
    assert (type(error), digest, chat.tries) == (ConnectionError, Digest((Down("a"),), 1), [10])


def test_bad_arguments_are_refused(open_dog, sqlite_url):
    async def post(digest):
        pass

    with pytest.raises(InvalidType, match="group="):
        open_dog(sqlite_url).on_digest(print)
    with pytest.raises(InvalidValue, match="needs a store"):
        open_dog().on_digest(print, group="chat")
    with pytest.raises(InvalidValue, match="wait"):
        open_dog().on_digest(print, wait=-1)
    with pytest.raises(InvalidType, match="asyncio"):
        open_dog().on_digest(post)


# In real time.


def test_calls_do_not_overlap_and_one_that_hangs_holds_up_no_other(open_dog, where):
    dog, began, others, go_on = open_dog(where[0], clock=None), [], [], threading.Event()
    dog.on_digest(lambda digest: began.append(digest) or go_on.wait(30), wait=0, group=where[1])
    dog.on_digest(others.append, wait=0.01, group=None)
    for count, key in enumerate("abc", 1):
        dog.fail(key, "no disk")
        wait_until(lambda: began and len(others) == count)  # noqa: B023
    assert len(began) == 1
    go_on.set()
    wait_until(lambda: [event.key for each in began for event in each.events] == list("abc"))


def test_a_coroutine_gets_digests_on_the_loop(where):
    async def main():
        digests = asyncio.Queue()
        async with Watchdog(0.05, store=where[0], driver="asyncio") as dog:
            dog.on_digest(digests.put, wait=0.05, group=where[1])
            dog.heartbeat("a")
            return await asyncio.wait_for(digests.get(), 30)

    assert asyncio.run(main()) == Digest((Down("a"),), 1)


def test_the_manual_driver_delivers_in_a_sweep(open_dog, where):
    dog, chat = open_dog(where[0], clock=None, driver="manual"), Chat()
    dog.on_digest(chat, wait=0.01, group=where[1])
    dog.fail("a", "no disk")
    wait_until(lambda: (dog.sweep(), chat.events)[1])
    assert chat.events == [[Down("a")]]


# Groups.


def test_a_group_retries_until_it_succeeds_and_later_events_join_in(open_dog, store, clock, errors):
    dog, chat = open_dog(store, retry=Retry(attempts=2, delay=5, max_delay=20)), Chat(is_down=True)
    dog.on_digest(chat, group="chat")
    dog.fail("a", "no disk")
    clock.advance(50)
    dog.heartbeat("a")
    chat.is_down = False
    clock.advance(100)
    assert (chat.tries, len(errors)) == ([10, 15, 25, 45, 65], 4)
    assert chat.events == [[Down("a"), Recovered("a")]]


def test_a_successor_gets_what_was_not_delivered_and_no_more(open_dog, store, clock):
    first, broken, chat = open_dog(store), Chat(is_down=True), Chat()
    first.fail("old", "no disk")
    clock.advance(1)
    first.on_digest(broken, group="chat")
    first.fail("a", "no disk")
    clock.advance(1)
    first.heartbeat("a")
    clock.advance(30)
    for _ in range(2):
        first.close()
        (first := open_dog(store)).on_digest(chat, group="chat")
        clock.advance(30)
    assert broken.tries
    assert chat.events == [[Down("old"), Down("a"), Recovered("a")]]


def test_a_backlog_comes_in_bounded_calls_without_a_wait_between(
    open_dog, sqlite_url, clock, monkeypatch
):
    monkeypatch.setattr(bursts, "_MOST_EVENTS", 40)
    dog, chat = open_dog(sqlite_url), Chat()
    dog.on_digest(chat, group="chat")
    for key in SENSORS:
        dog.fail(key, "no power")
    clock.advance(100)
    assert (chat.tries, list(map(len, chat.events))) == ([10, 10, 10], [40, 40, 20])
    assert {event.key for events in chat.events for event in events} == set(SENSORS)


def test_after_a_gap_a_group_gets_the_alarms_that_stand(
    open_dog, redis_url, clock, lose_data, errors
):
    dog, chat = open_dog(redis_url), Chat()
    dog.on_digest(chat, group="chat")
    dog.fail("a", "no disk")
    clock.advance(20)
    lose_data(redis_url)
    clock.advance(100)
    assert chat.events == [[Down("a")], [Down("a")]]
    assert {type(error) for error, _ in errors} == {DataLost}


def test_the_viewer_shows_a_groups_lag_and_a_retired_one_can_be_removed(
    open_dog, sqlite_url, clock, stack
):
    dog, chat = open_dog(sqlite_url), Chat(is_down=True)
    view = stack.enter_context(StoreView(sqlite_url))
    dog.on_digest(chat, group="chat")
    dog.heartbeat("a")
    clock.advance(1)
    assert [group.lag for group in view.map("default").groups] == [0]
    dog.fail("a", "no disk")
    clock.advance(20)
    assert [group.lag for group in view.map("default").groups] == [1]
    chat.is_down = False
    clock.advance(100)
    assert [group.lag for group in view.map("default").groups] == [0]
    dog.close()
    stack.callback((opened := open_store(sqlite_url)).close)
    assert remove_group(opened, "default", "chat")
    assert not view.map("default").groups


# The message.


def test_the_message_counts_and_gives_reasons_and_durations():
    events = (
        Down("hung", last_seen=START, started=at(DAY - 3 * 3600)),
        Down("missed", last_seen=START),
        Down("new"),
        Down(("site", 7), reason="no disk\n", reminder=1),
        Recovered("pump", down_for=timedelta(minutes=9)),
        FeedLost(last_seen=at(DAY - 30)),
        FeedRestored(silent_for=timedelta(seconds=45)),
    )
    assert str(Digest(events, 4, made=at(DAY))).splitlines() == [
        "3 went down, 1 still down, 1 recovered, feed lost, feed restored; 4 down now",
        "hung is down: it started 3 h ago, and has not finished",
        "missed is down: nothing heard for 24 h",
        "new is down: never heard from",
        "('site', 7) is still down: no disk",
        "pump recovered after 9 min down",
        "The feed is lost: nothing heard for 30 s",
        "The feed is back after 45 s of silence",
    ]


def test_the_message_is_short_and_harmless_and_has_no_secret():
    reason = "x" * 4000 + f" redis://me:{'hunter2' * 60}@db token=hunter2\x1b[2J\nb recovered"
    events = tuple(Down(f"{n}\npassword=hunter2 " + "k" * 500, reason=reason) for n in range(100))
    first, *middle, last = (text := str(Digest(events, 100))).splitlines()
    assert len(text) <= 2000
    assert "hunter2" not in text
    assert (first, last) == ("100 went down; 100 down now", f"and {100 - len(middle)} more")
    assert middle
    assert all(line.isprintable() and line.endswith(r"\nb recovered") for line in middle)
