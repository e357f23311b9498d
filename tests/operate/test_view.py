"""What `StoreView` says of maps, presences and watchdogs, on each store."""

from datetime import UTC, datetime, timedelta

import pytest
from support import outlast, wait_until

from timeoutmap import InvalidValue, Presence, Retry, StoreUnavailable
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView, _keys
from timeoutmap.watchdog import Watchdog


@pytest.fixture
def view(store, stack):
    return stack.enter_context(StoreView(store))


@pytest.fixture
def impatient(monkeypatch):
    """Whatever is overdue at all counts as left unpolled."""
    monkeypatch.setattr(_keys, "OVERDUE_SECONDS", 0)


def shared(store, timeout=1000, **options):
    return SharedTimeoutMap(timeout, store=store, **{"name": "m", "pauses": "count", **options})


def earlier():
    """Return a clock for a writer that ran a minute before the view looks."""
    return ManualClock(datetime.now(UTC) - timedelta(minutes=1))


def pages(call, *args, **options):
    found = [call(*args, **options)]
    while found[-1].next:
        found.append(call(*args, position=found[-1].next, **options))
    return found


def all_keys(view, *args, **options):
    return [each.key for page in pages(view.keys, *args, **options) for each in page.keys]


def trouble(view):
    return {each.kind: each for each in view.overview().trouble}


def test_all_is_well_and_nothing_private_is_given(store, view):
    with shared(store) as m, Presence(store=store, name="chat") as chat:
        m["a"] = "a secret"
        chat.heartbeat("ann")
        chat.set_info("ann", "a secret")
        chat.flush()
        overview = view.overview()
        assert (overview.trouble, [each.name for each in overview.maps]) == ([], ["chat", "m"])
        shown = [call(name) for call in (view.keys, view.log) for name in ("m", "chat")]
        assert "secret" not in repr(shown)


def test_every_timeout_is_listed_with_its_last_heartbeat(store, view):
    seen = datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=100)
    with shared(store) as m:
        for n in range(25):
            m.insert_or_update(f"gone-{n}", "x" * 20_000, timeout=1000, seen_at=seen)
        m.flush()
        for n in range(25):
            m.insert_or_update(f"gone-{n}", timeout=0.01)
        wait_until(lambda: m.stats().timeouts == 25)
        last = datetime.now(UTC)
        m.insert_or_update_many(range(3000))
    found = pages(view.log, "m", limit=10, event="timeout")
    assert [len(page.events) for page in found] == [10, 10, 5]
    events = [each for page in found for each in page.events]
    assert sorted(each.key for each in events) == sorted(f"gone-{n}" for n in range(25))
    assert all(seen < each.last_seen < each.time <= last + timedelta(seconds=1) for each in events)
    assert [each.key for each in view.log("m", "GONE-7", event="timeout").events] == ["gone-7"]
    assert view.log("m", "gone-7", event="joined").events[0].last_seen == seen
    assert sum(len(page.events) for page in pages(view.log, "m", limit=700)) == 3050


def test_keys_that_nothing_times_out_are_overdue(store, view, impatient, monkeypatch):
    with shared(store, clock=earlier()) as m:
        m.insert_or_update("fine")
        for n in range(30):
            m.insert_or_update(n, timeout=0.5)
    assert view.map("m").counts == {"present": 1, "overdue": 30}
    [found] = view.overview().trouble
    assert (found.kind, found.count, len(found.examples)) == ("overdue", 30, 5)
    assert sorted(all_keys(view, "m", limit=4, status="overdue")) == list(range(30))
    assert all_keys(view, "m", "2", status="overdue")[0] == 2
    assert (all_keys(view, "m"), view.map("m").timeouts) == (["fine"], 0)
    for most in 5, 1:  # so that SQL has too many to count on one side, and then on both
        monkeypatch.setattr("timeoutmap._stores.sql.keys.BATCH", most)
        assert view.map("m").counts == {"present": 1, "overdue": 30}


def test_a_presence_counts_as_stats_does_and_says_when_its_time_stopped(store, view, impatient):
    with Presence(store=store, name="chat") as chat:
        for user in range(205):
            chat.heartbeat(user, away=user == 204)
        chat.flush()
        for user in range(200):
            chat.disconnect(user, linger=0)
        wait_until(lambda: chat.stats().keys == 5)
        stats = chat.stats()
    closed, info = datetime.now(UTC), view.map("chat")
    assert info.counts == {"online": 4, "away": 1, "offline": 200}
    assert (info.keys, info.joins, info.removals) == (stats.keys, stats.joins, stats.removals)
    users = all_keys(view, "chat")
    assert (users[:5], sorted(users)) == ([200, 201, 202, 203, 204], list(range(205)))
    assert all_keys(view, "chat", status="away") == [204]
    assert all_keys(view, "chat", "20", status="offline") == [20, 120]
    stopped = wait_until(lambda: trouble(view).get("stopped"))
    assert abs(stopped.since - closed) < timedelta(seconds=5)
    assert view.map("chat").stopped_since == stopped.since


def test_a_search_finds_each_match_once_and_at_once(store, view):
    odd = [b"\xff\x00", ("room", 7), "zoë", " a", "می\u200cروم"]
    with shared(store) as m:
        m.insert_or_update_many([*(f"key-{n}" for n in range(12_000)), *odd])
    page = view.keys("m", "key-9999")
    assert ([each.key for each in page.keys], page.next) == (["key-9999"], "")
    found = all_keys(view, "m", "key-11", limit=400)
    assert (found[0], len(found), len(set(found))) == ("key-11", 1111, 1111)
    assert 50 <= len(view.keys("m", "KEY-11").keys) < 70
    for key, typed in zip(odd, [r"b'\xff\x00'", "'room', 7", "ZOË", "␣a", odd[-1]], strict=True):
        assert all_keys(view, "m", typed) == [key]


def test_a_watchdog_lists_the_worst_first(store, view):
    with Watchdog(1000, store=store, name="dog") as dog:
        for n in range(60):
            dog.heartbeat(f"fine-{n}")
        dog.expect("unheard", timeout=500)
        dog.fail("zz", "no route to amqp://me:hunter2@broker")
        dog.flush()
        first, second = view.keys("dog").keys[:2]
        assert (first.key, first.status, first.since) == ("zz", "down", dog.get("zz").since)
        assert first.reason == view.events("dog")[0].reason == "no route to amqp://me:***@broker"
        assert (second.status, second.last_seen, second.timeout) == ("new", None, 500)
        info = view.map("dog")
        assert info.counts == {"down": 1, "late": 0, "new": 1, "up": 60}
        assert (info.keys, info.joins, info.timeouts) == (62, 62, 1)
        assert len(all_keys(view, "dog", limit=7)) == 62
        assert trouble(view)["down"].examples == ("zz",)


def test_a_named_devices_heartbeat_moves_last_seen(store, view):
    with Presence(1000, store=store, name="chat") as chat:
        for device, away in [("tab", False), ("phone", True), ("tab", True)] * 2 + [("tab", True)]:
            outlast(0.005)
            chat.heartbeat("ann", device, away=away)
            chat.flush()
            assert view.keys("chat").keys[0].last_seen == chat.last_seen("ann")


@pytest.mark.parametrize("judged", [1000, 4])
def test_a_watchdog_that_nothing_polls_is_judged_as_of_now(
    store, view, impatient, monkeypatch, judged
):
    monkeypatch.setattr(_keys, "BATCH", 2)
    monkeypatch.setattr(_keys, "_MOST_JUDGED", judged)
    with Watchdog(1000, store=store, name="dog", pauses="count", clock=earlier()) as dog:
        dog.heartbeat("fine")
        for n in range(9):
            dog.expect(n, timeout=0.5)
    down = list(range(9))
    assert sorted(all_keys(view, "dog", limit=2, status="down")) == down
    assert sorted(all_keys(view, "dog", limit=2), key=str) == [*down, "fine"]
    assert "unpolled" in (found := trouble(view))
    assert (found["down"].count, view.events("dog")) == (min(judged, 9), [])


def test_a_lost_feed(store, view):
    with Watchdog(1000, store=store, name="dog", feed_timeout=0.2) as dog:
        dog.heartbeat("a")
        assert wait_until(lambda: trouble(view).get("feed_lost")).since
        assert wait_until(lambda: view.events("dog"))[0].event == "feed_lost"


def test_retries_and_a_group_without_a_handler(store, view):
    with shared(store, 0.01, retry=Retry(attempts=3, delay=600), on_error=lambda *_: None) as m:
        m.on_timeout(lambda event: 1 / 0, group="pager")
        m.insert_or_update("pump")
        found = wait_until(lambda: trouble(view).get("retrying"))
        assert (found.group, found.count, found.examples) == ("pager", 1, ("pump",))
        assert "no_handler" not in trouble(view)
    assert trouble(view)["no_handler"].count == 1


def test_mistakes_are_refused(store, view):
    shared(store).close()
    Presence(store=store, name="chat").close()
    for call in [
        lambda: view.keys("m", status="down"),
        lambda: view.keys("m", position="\0"),
        lambda: view.keys("m", position="x", status="overdue"),
        lambda: view.keys("m", limit=0),
        lambda: view.log("m", position="9" * 30 + ".1"),
        lambda: view.log("nope"),
        lambda: view.job_page(state="nope"),
    ]:
        with pytest.raises(InvalidValue):
            call()
    for search in "\0", "\ud800", "(" * 3000, "1.5", "9" * 9000:
        assert view.keys("m", search).keys == view.keys("chat", search).keys == []


def test_a_file_that_is_yet_to_be_made(sqlite_url, tmp_path):
    with StoreView(sqlite_url) as view:
        with pytest.raises(StoreUnavailable, match="does not exist"):
            view.overview()
        assert (view.label, list(tmp_path.iterdir())) == (sqlite_url, [])
        shared(sqlite_url).close()
        assert view.map_names() == ["m"]


def test_looking_moves_no_time_and_finds_an_exact_key_at_once(store):
    with shared(store, 100, pauses="forgive", clock=earlier()) as m:
        m.insert_or_update_many(range(30_000))
        m.insert_or_update("zzz")
    with StoreView(store) as view:
        [first] = view.keys("m", "zzz").keys
        outlast(0.05, view.maps)
        assert view.keys("m", "zzz").keys == [first]
        assert view.keys("m", "29999").keys[0].key == 29999
