"""The manual driver and the manual clock."""

import contextlib
import threading
import time
import tracemalloc
import weakref
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from support import START, at, our_threads, wait_until

from timeoutmap import Joined, MapFull, TimeOut, TimeoutMap
from timeoutmap.testing import ManualClock


def test_ten_tenths_are_one_second(manual_clock):
    m, start = TimeoutMap(1, clock=manual_clock), manual_clock.now()
    m.insert_or_update("a")
    for _ in range(10):
        assert "a" in m
        manual_clock.advance(0.1)
    assert ("a" in m, manual_clock.now() - start) == (False, timedelta(seconds=1))


def test_the_clock_counts_elapsed_time_across_a_change_of_offset():
    clock = ManualClock(datetime(2026, 3, 29, 1, 30, tzinfo=ZoneInfo("Europe/Berlin")))
    clock.jump(3600)
    assert clock.now().isoformat() == "2026-03-29T03:30:00+02:00"


@pytest.mark.parametrize("index", ["sorted", "scan"])
def test_advance_stops_at_each_deadline_of_each_map(index):
    clock, stops = ManualClock(START), []

    def note(event):
        stops.append((event.key, clock.now()))

    one, two = (TimeoutMap(10, clock=clock, index=index, on_timeout=note) for _ in range(2))
    one.insert_or_update("c", timeout=7.001)
    two.insert_or_update("b", timeout=7.0005)
    one.insert_or_update("a", timeout=7)
    clock.advance(100)
    assert stops == [("a", at(7)), ("b", at(7.0005)), ("c", at(7.001))]
    assert clock.now() == at(100)


def test_events_wait_for_sweep_or_flush_and_run_on_the_caller(manual_clock):
    before, heard = our_threads(), []
    with TimeoutMap(10, clock=manual_clock) as m:
        m.subscribe(lambda event: heard.append((event, threading.current_thread())))
        m.insert_or_update("a")
        manual_clock.jump(10)
        assert heard == []
        m.flush()
        assert heard == [(Joined("a"), threading.current_thread())]
        assert (m.sweep(), m.sweep(), heard[-1][0]) == (1, 0, TimeOut("a"))
        assert our_threads() <= before


def test_the_manual_driver_counts_all_real_time():
    before, gone = our_threads(), []
    with TimeoutMap(0.05, driver="manual", on_timeout=gone.append) as m:
        m.insert_or_update("a")
        wait_until(lambda: "a" not in m)
        assert (gone, m.stats().backlog, m.stats().stalls) == ([], 1, 0)
        m.sweep()
        assert gone == [TimeOut("a")]
        assert our_threads() <= before


def test_a_sweep_ends_though_new_events_keep_coming():
    m = TimeoutMap(1000, driver="manual")
    m.subscribe(lambda event: m.insert_or_update(event.key + 1))
    m.insert_or_update(0)
    m.sweep()
    assert (1 in m, m.stats().backlog) == (True, 1)


def test_advance_delivers_what_one_maps_callback_does_to_another(manual_clock):
    heard, first = [], TimeoutMap(10, clock=manual_clock)
    first.subscribe(heard.append)
    second = TimeoutMap(10, clock=manual_clock, on_timeout=lambda _: first.insert_or_update("b"))
    second.insert_or_update("a")
    manual_clock.advance(10)
    assert heard == [Joined("b")]


def test_ctrl_c_in_a_callback_reaches_the_caller(manual_clock):
    gone = []

    def interrupted(event):
        gone.append(event.key)
        if event.key == "a":
            raise KeyboardInterrupt

    m = TimeoutMap(10, clock=manual_clock, on_timeout=interrupted)
    m.insert_or_update_many(["a", "b"])
    with pytest.raises(KeyboardInterrupt):
        manual_clock.advance(10)
    m.flush()
    assert gone == ["a", "b"]


def test_joins_and_removals_stop_at_the_very_limit_of_undelivered_events():
    with TimeoutMap(600, driver="manual", max_keys=101) as m:
        m.subscribe(lambda event: None)
        m.insert_or_update("stays")
        for key in range(50):
            m.insert_or_update(key)
            m.remove(key)
        assert m.stats().backlog == 101
        with pytest.raises(MapFull, match="await callbacks"):
            m.insert_or_update("late")


def test_undelivered_events_fill_the_map(manual_clock):
    gone = []
    m = TimeoutMap(10, clock=manual_clock, max_keys=3, on_timeout=gone.append)
    m.insert_or_update("stays", timeout=99)
    for key in "abc":
        m.insert_or_update(key)
        manual_clock.jump(10)
        assert key not in m
    with pytest.raises(MapFull, match="await callbacks"):
        m.insert_or_update("d")
    with pytest.raises(MapFull, match="await callbacks"):
        m.insert_or_update_many(["d"])
    assert m.touch("stays")
    m.flush()
    assert (len(gone), m.insert_or_update("d")) == (3, True)


def test_a_batch_s_list_may_be_used_again_before_its_events_are_delivered(manual_clock):
    m, keys, events = TimeoutMap(10, clock=manual_clock), ["a", "b"], []
    m.subscribe(events.append)
    m.insert_or_update_many(keys)
    keys[:] = "c", "a", "d"
    m.insert_or_update_many(keys)
    keys.clear()
    manual_clock.advance(10)
    assert events == [*map(Joined, "abcd"), *map(TimeOut, "abcd")]


def test_a_refused_batch_keeps_no_dropped_map_alive():
    m = TimeoutMap(10, max_keys=1, driver="manual")
    alive = weakref.ref(m)
    with contextlib.suppress(MapFull):
        m.insert_or_update_many(["a", "b"])
    del m
    assert alive() is None


def test_setting_the_wall_clock_changes_no_deadline_and_no_earlier_last_seen(monkeypatch):
    with TimeoutMap(1000, driver="manual") as m:
        m.insert_or_update("before")
        seen, real = m.last_seen("before"), time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: real() + 86_400 * 10**9)
        assert m.sweep() == 0
        m.insert_or_update("after")
        assert m.last_seen("before") == seen
        assert abs(m.last_seen("after") - seen - timedelta(days=1)) < timedelta(minutes=1)


@pytest.mark.parametrize(("step", "age"), [(3600, 0), (-3600, 0), (-3600, 1), (-3600, 4)])
def test_seen_at_goes_by_a_wall_clock_that_was_set_since_the_last_poll(manual_clock, step, age):
    m = TimeoutMap(10, clock=manual_clock)
    m.insert_or_update("before")
    manual_clock.jump(5)
    manual_clock._origin += step * 10**9
    m.insert_or_update("a", seen_at=manual_clock.now() - timedelta(seconds=age))
    assert m.remaining("a") == 10 - age


def come_and_go(m, clock):
    m.insert_or_update_many(range(100_000))
    m.clear()


def rejoin(m, clock):
    for _ in range(30_000):
        m.insert_or_update("a")
        m.remove("a")


def shorten(m, clock):
    for n in range(30_000):
        m.insert_or_update("a", timeout=100_000 - n)


def beat(m, clock):
    for _ in range(30_000):
        m.insert_or_update("a")
        clock.jump(0.01)


def expire(m, clock):
    for n in range(50_000):
        m.insert_or_update(n, n, timeout=5)
    clock.jump(5)
    m.sweep()


@pytest.mark.parametrize("load", [come_and_go, rejoin, shorten, beat, expire])
def test_memory_follows_the_live_keys(load, manual_clock):
    m = TimeoutMap(10, clock=manual_clock)
    m.insert_or_update("stays", timeout=1e6)
    tracemalloc.start()
    try:
        load(m, manual_clock)
        held = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/timeoutmap/*.py")]
        )
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 200_000
    manual_clock.advance(1e6)
    assert len(m) == 0


def test_a_batch_reports_the_keys_that_joined_whatever_another_key_raises(manual_clock):
    class Unfinished:
        def __hash__(self):
            raise AttributeError("name")

    m, events = TimeoutMap(10, clock=manual_clock), []
    m.subscribe(events.append)
    with pytest.raises(AttributeError):
        m.insert_or_update_many(["a", Unfinished()])
    manual_clock.advance(10)
    assert events == [Joined("a"), TimeOut("a")]
