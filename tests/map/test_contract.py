"""What a map promises under every driver and either index. The timeout is 10."""

import gc
import logging
import weakref
from datetime import timedelta

import pytest
from support import at

from timeoutmap import (
    Closed,
    Gap,
    InvalidCall,
    Joined,
    MapFull,
    Removed,
    Stats,
    TimeOut,
    TimeoutMap,
)


class Socket:
    pass


@pytest.fixture(params=["sorted", "scan"])
def make(request, world):
    return lambda **options: world.make(TimeoutMap, 10, index=request.param, **options)


@pytest.fixture
def m(make):
    return make()


@pytest.fixture
def heard(m):
    events = []
    m.subscribe(events.append)
    return events


def test_a_heartbeat_restarts_the_timeout(world, m, heard):
    assert m.insert_or_update("a") is True
    world.advance(9)
    assert m.insert_or_update("a") is False
    world.advance(9.999_999_999)
    assert "a" in m
    assert heard == [Joined("a")]
    world.advance(1e-9)
    assert heard == [Joined("a"), TimeOut("a")]
    assert [event.last_seen for event in heard] == [at(0), at(9)]


def test_a_key_that_rejoins_ignores_its_old_deadline(world, m, heard):
    m.insert_or_update("a")
    world.advance(1)
    assert (m.remove("a"), m.remove("a")) == (True, False)
    world.advance(4)
    m.insert_or_update("a")
    world.advance(9.9)
    assert heard == [Joined("a"), Removed("a"), Joined("a")]
    world.advance(0.1)
    assert heard[3:] == [TimeOut("a")]


def test_a_shorter_timeout_gives_one_earlier_event(world, m, heard):
    m.insert_or_update("a")
    m.insert_or_update("a", timeout=1)
    world.advance(1)
    assert heard == [Joined("a"), TimeOut("a")]
    world.advance(20)
    assert len(heard) == 2


def test_a_value_and_a_timeout_stay_until_the_key_leaves(world, m):
    m.insert_or_update("a", 1, timedelta(seconds=30))
    world.advance(20)
    m.insert_or_update("a")
    assert (m["a"], m.remaining("a")) == (1, 30)
    world.advance(20)
    m.insert_or_update_many(["a"])
    assert (m["a"], m.remaining("a")) == (1, 30)
    world.advance(30)
    m.insert_or_update("a")
    assert (m["a"], m.remaining("a")) == (None, 10)


@pytest.mark.parametrize("late", [10, 12])
def test_a_late_heartbeat_times_out_and_joins(world, m, heard, late):
    m["a"] = 1
    world.clock.jump(late)
    assert m.insert_or_update("a")
    world.settle()
    assert heard == [Joined("a", 1), TimeOut("a", 1), Joined("a")]


@pytest.mark.parametrize(
    "finds",
    [
        lambda m: "a" in m,
        len,
        list,
        lambda m: m.get("a"),
        lambda m: list(m.items()),
        lambda m: list(m.values()),
        lambda m: m.touch("a"),
        lambda m: m.remove("a"),
        lambda m: m.pop("a", None),
        lambda m: m.stats().keys,
        lambda m: m.clear(),
    ],
)
def test_an_overdue_key_is_absent_before_any_poll(world, m, heard, finds):
    m["a"] = 1
    world.clock.jump(11)
    assert not finds(m)
    world.advance(20)
    assert heard == [Joined("a", 1), TimeOut("a", 1)]


@pytest.mark.parametrize("method", ["__getitem__", "__delitem__", "pop", "last_seen", "remaining"])
def test_an_absent_key_raises_key_error(world, m, method):
    m["a"] = 1
    world.clock.jump(10)
    with pytest.raises(KeyError, match="a"):
        getattr(m, method)("a")


def test_reads_never_refresh(world, m):
    m["a"] = 1
    world.advance(6)
    assert (m["a"], m.get("a"), m.setdefault("a", 2), dict(m.items())) == (1, 1, 1, {"a": 1})
    assert (m.last_seen("a"), m.remaining("a")) == (at(0), 4)


def test_it_is_a_mutable_mapping(world, m, heard):
    m.update(a=1, b=2, c=3)
    assert m.setdefault("d", 4) == 4
    assert m == {"a": 1, "b": 2, "c": 3, "d": 4}
    assert m.keys() & {"a", "z"} == {"a"}
    assert (2 in m.values(), ("b", 2) in m.items(), 9 in m.values()) == (True, True, False)
    del m["a"]
    assert (m.pop("b"), m.popitem()) == (2, ("d", 4))
    m.clear()
    with pytest.raises(KeyError, match="empty"):
        m.popitem()
    world.settle()
    assert {(e.key, e.value) for e in heard if isinstance(e, Removed)} == set(
        zip("abcd", [1, 2, 3, 4], strict=True)
    )


def test_a_walk_is_of_one_snapshot(world, m):
    m.update(a=1, b=2)
    walks = iter(m.keys()), iter(m.values()), iter(m.items())
    world.advance(10)
    assert [list(walk) for walk in walks] == [["a", "b"], [1, 2], [("a", 1), ("b", 2)]]


def test_touch_refreshes_only_a_present_key(world, m):
    assert m.touch("a") is False
    m["a"] = 1
    world.advance(9)
    assert m.touch("a", 2) is True
    assert (dict(m.items()), m.remaining("a")) == ({"a": 2}, 10)


def test_seen_at_dates_a_heartbeat(world, m):
    world.advance(100)
    assert not m.insert_or_update("stale", seen_at=at(90))
    assert m.insert_or_update("a", 1, seen_at=at(95))
    assert not m.insert_or_update("a", 2, timeout=99, seen_at=at(94))
    assert (dict(m.items()), m.last_seen("a"), m.remaining("a")) == ({"a": 1}, at(95), 5)
    m.insert_or_update("a", 3, seen_at=at(5000))
    assert (m["a"], m.last_seen("a")) == (3, at(100))


def test_seen_at_is_no_older_for_lacking_nanoseconds(world, m):
    world.advance(1.000_000_5)
    m["a"] = 1
    m.insert_or_update("a", 2, seen_at=world.clock.now())
    assert (m["a"], m.remaining("a")) == (2, 10)


def test_a_key_that_joins_after_a_dated_one_keeps_its_own_deadline(world, m):
    world.advance(9)
    m.insert_or_update("dated", seen_at=at(0))
    m.insert_or_update("now")
    world.advance(1)
    assert list(m) == ["now"]


def test_a_batch_counts_joins(world, m):
    assert m.insert_or_update_many(n % 2500 for n in range(3000)) == 2500
    world.clock.jump(10)
    assert m.insert_or_update_many([1, 1, -1]) == 2
    assert sorted(m) == [-1, 1]


def test_a_batch_loses_nothing_to_a_bad_key_or_a_failing_generator(m):
    def failing():
        yield "c"
        raise OSError

    with pytest.raises(TypeError, match="unhashable"):
        m.insert_or_update_many(["a", [], memoryview(bytearray(1)), "b"])
    with pytest.raises(OSError):  # noqa: PT011
        m.insert_or_update_many(failing())
    assert sorted(m) == ["a", "b", "c"]


def test_a_generator_that_waits_holds_back_none_of_its_keys(m):
    def arriving():
        for key in "ab":
            yield key
            assert key in m

    m.insert_or_update_many(arriving())
    assert sorted(m) == ["a", "b"]


def test_a_callback_that_raises_is_reported_and_the_rest_go_on(world, make):
    errors, gone = [], []

    def fail(event):
        if event.key == "a":
            raise SystemExit("no")

    m = make(on_timeout=fail, on_error=lambda error, event: errors.append((str(error), event)))
    m.on_timeout(lambda event: gone.append(event.key))
    m.insert_or_update_many(["a", "b"])
    world.advance(10)
    assert (errors, sorted(gone)) == ([("no", TimeOut("a"))], ["a", "b"])
    assert m.stats().callback_errors == 1


@pytest.mark.parametrize("on_error", [None, lambda error, event: 1 / 0])
def test_a_failure_is_logged_without_the_value(world, make, caplog, on_error):
    m = make(on_timeout=lambda event: {}["x"], on_error=on_error)
    m["a"] = "sec" + "ret"
    world.advance(10)
    [record] = caplog.records
    assert (record.name, record.levelno) == ("timeoutmap", logging.ERROR)
    assert "TimeOut for 'a'" in caplog.text
    assert "secret" not in caplog.text


def test_a_key_is_logged_without_its_password(world, make, caplog):
    make(on_timeout=lambda event: 1 / 0).insert_or_update("db://me:hunter" + "2@host")
    world.advance(10)
    assert "TimeOut for 'db://me:***@host'" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_key_that_cannot_be_logged_stops_no_other_callback(world, make, monkeypatch):
    class Nameless:
        def __repr__(self):
            raise RuntimeError

    monkeypatch.setattr(logging.getLogger("timeoutmap"), "propagate", False)
    m, gone = make(on_timeout=lambda event: 1 / 0), []
    m.on_timeout(gone.append)
    m.insert_or_update(Nameless())
    world.advance(10)
    assert len(gone) == 1


def test_a_callback_can_put_its_key_back(world, make):
    seen = []

    def put_back(event):
        seen.append(event.last_seen)
        m.insert_or_update(event.key)

    m = make(on_timeout=put_back)
    m.insert_or_update("a")
    for _ in range(35):
        world.advance(1)
    assert seen == [at(0), at(10), at(20)]


def test_a_callback_can_call_any_method(world, m):
    results = []

    @m.on_timeout
    def meddle(event):
        results.extend([len(m), m.remove("b"), m.sweep()])
        with pytest.raises(InvalidCall, match="wait for itself"):
            m.flush()
        results.extend([m.close(), m.insert_or_update("ignored")])

    m.insert_or_update("a")
    m.insert_or_update("b", timeout=99)
    world.advance(10)
    assert (results, list(m)) == ([1, True, 0, None, False], [])


@pytest.mark.parametrize("leave", ["timeout", "remove", "replace"])
def test_a_value_is_released_when_its_key_has_left(world, make, leave):
    carried = []
    m = make(on_timeout=lambda event: carried.append(type(event.value)))
    m["a"] = Socket()
    socket = weakref.ref(m["a"])
    if leave == "timeout":
        world.advance(10)
        assert carried == [Socket]
    elif leave == "remove":
        m.remove("a")
    else:
        m["a"] = None
    assert socket() is None


def test_a_subscription_ends_when_cancelled(world, m):
    heard = []
    with m.subscribe(heard.append) as subscription:
        m.insert_or_update("a")
        world.settle()
    subscription.cancel()
    m.insert_or_update("b")
    world.advance(10)
    assert heard == [Joined("a")]


def test_initial_gives_the_present_keys_first(world, m):
    m["gone"] = 0
    world.advance(5)
    m["a"] = 1
    world.clock.jump(5)
    heard = []
    m.subscribe(heard.append, initial=True)
    stream = m.events(initial=True)
    m.remove("a")
    m.close()
    assert heard == list(stream) == [Joined("a", 1), Removed("a", 1)]
    assert heard[0].last_seen == at(5)


def test_a_stream_is_live_from_the_call_until_its_block_ends(m):
    m.insert_or_update("before")
    with m.events() as stream:
        m.insert_or_update("a")
    m.insert_or_update("after")
    assert list(stream) == [Joined("a")]


@pytest.mark.parametrize("initial", [False, True])
def test_a_stream_that_falls_behind_gets_a_gap(world, make, initial):
    m = make(max_keys=6)
    stream = m.events(initial=initial, max_backlog=3)
    m.insert_or_update_many(range(3))
    assert [next(stream) for _ in range(3)] == [Joined(n) for n in range(3)]
    for _ in range(10):
        m.insert_or_update_many(range(5))
        m.remove(0)
    world.settle()
    assert next(stream) == Gap()
    m.remove(4)
    m.close()
    assert list(stream) == [Joined(n) for n in (1, 2, 3, 4) if initial] + [Removed(4)]


def test_a_dropped_stream_stops_holding_values(m):
    m.events()
    gc.collect()
    m["a"] = Socket()
    socket = weakref.ref(m["a"])
    m.remove("a")
    assert socket() is None


def test_a_full_map_refuses_only_new_keys(world, make):
    m = make(max_keys=3)
    for key in "abc":
        m.insert_or_update(key)
    with pytest.raises(MapFull, match="max_keys is 3"):
        m["d"] = 1
    world.advance(5)
    with pytest.raises(MapFull):
        m.insert_or_update_many(["d", "a"])
    world.clock.jump(5)
    assert m.insert_or_update("d")
    assert dict(m.items()) == {"a": None, "d": None}


def test_single_keys_and_batches_share_the_room(make):
    m = make(max_keys=4)
    m.insert_or_update("a")
    with pytest.raises(MapFull):
        m.insert_or_update_many(list("bcde"))
    m.clear()
    m.insert_or_update("a")
    m.insert_or_update_many(list("bcd"))
    with pytest.raises(MapFull):
        m.insert_or_update("e")
    assert list(m) == list("abcd")


def test_stats_count_each_change(world, m):
    m.insert_or_update_many(["a", "b", "c"])
    m.remove("a")
    world.advance(10)
    m.insert_or_update("d")
    assert m.stats() == Stats(
        keys=1, joins=4, timeouts=2, removals=1, backlog=0, callback_errors=0, stalls=0
    )


def test_close_delivers_what_is_due_and_stops_time(world, m, heard):
    m.insert_or_update("due")
    m.insert_or_update("live", 1, timeout=15)
    world.clock.jump(10)
    m.close()
    assert [event for event in heard if isinstance(event, TimeOut)] == [TimeOut("due")]
    world.advance(100)
    m.close()
    assert (dict(m.items()), m.remaining("live"), len(heard)) == ({"live": 1}, 5, 3)


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.insert_or_update("a"),
        lambda m: m.insert_or_update("new"),
        lambda m: m.insert_or_update_many(["a"]),
        lambda m: m.touch("a"),
        lambda m: m.remove("a"),
        lambda m: m.pop("a"),
        lambda m: m.popitem(),
        lambda m: m.setdefault("b"),
        lambda m: m.clear(),
        lambda m: m.subscribe(print),
        lambda m: m.__enter__(),
    ],
)
def test_a_write_after_close_raises(m, write):
    m.insert_or_update("a")
    m.close()
    with pytest.raises(Closed, match="TimeoutMap is closed"):
        write(m)
    assert list(m) == ["a"]
