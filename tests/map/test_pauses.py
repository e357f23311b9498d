"""Pauses, step by step: the test plays a poller that is sometimes frozen."""

import time

import pytest
from support import START, PolledClock, at, polled_by_hand

from timeoutmap import TimeoutMap


@pytest.fixture
def clock(monkeypatch):
    clock = PolledClock(START)
    clock.poll = polled_by_hand(monkeypatch)
    return clock


def poll_for(clock, seconds):
    end = clock.read() + seconds * 10**9
    while clock.read() < end:
        clock.jump(min(clock.poll(), (end - clock.read()) / 10**9))
    clock.poll()


@pytest.mark.parametrize("first", [len, lambda m: "a" in m, lambda m: m.touch("a"), list])
def test_a_pause_is_forgiven_whoever_wakes_first(clock, first):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update_many(["a", "dead"])
    poll_for(clock, 3)
    clock.jump(60)
    assert first(m)
    poll_for(clock, 1)
    m.insert_or_update("a")
    assert (m.last_seen("dead"), m.last_seen("a")) == (at(0), at(64))
    poll_for(clock, 6)
    assert (list(m), m.stats().stalls, m.stats().timeouts) == (["a"], 1, 1)


@pytest.mark.parametrize("polls_first", [0, 1])
def test_a_heartbeat_after_a_pause_gets_its_timeout_and_no_more(clock, polls_first):
    m, key = TimeoutMap(10, clock=clock), "a"
    m.insert_or_update(key)
    clock.jump(5)
    for _ in range(polls_first):
        clock.poll()
    assert not m.insert_or_update(key)
    clock.poll()
    assert m.remaining(key) == 10


@pytest.mark.parametrize("call", ["insert_or_update", "insert_or_update_many"])
def test_a_busy_caller_makes_way_for_a_poller_that_is_overdue(clock, call, monkeypatch):
    m = TimeoutMap(10, clock=clock)
    monkeypatch.setattr(time, "sleep", lambda _: clock.poll())  # its only chance to run
    m.insert_or_update("dead")
    for _ in range(200):
        clock.jump(0.1)
        getattr(m, call)(("busy",))
    assert "dead" not in m


def test_count_forgives_nothing(clock):
    m = TimeoutMap(10, clock=clock, pauses="count")
    m.insert_or_update("a")
    clock.jump(10)
    assert (len(m), m.stats().stalls) == (0, 0)


def test_a_dead_key_leaves_under_recurring_stalls(clock):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update("dead")
    for _ in range(10):
        clock.jump(30)
        clock.poll()
    assert len(m) == 0


def test_a_short_timeout_of_its_own_is_protected_too(clock):
    m = TimeoutMap(1000, clock=clock)
    m.insert_or_update("quick", timeout=1)
    clock.jump(60)
    assert m.remaining("quick") >= 0.8
    poll_for(clock, 2)
    assert clock.poll() == 2


def test_a_heartbeat_queued_during_a_pause_counts(clock):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update("a")
    clock.jump(60)
    poll_for(clock, 1)
    m.insert_or_update("a", seen_at=at(58))
    assert m.remaining("a") == 9


def test_a_scan_waits_for_its_next_poll(clock):
    m = TimeoutMap(10, clock=clock, index="scan", pauses="count")
    for key in range(3000):
        m.insert_or_update(key)
        clock.jump(0.001)
    clock.jump(7)
    while (delay := clock.poll()) < 0.001:  # each takes part of the one scan
        clock.jump(0.01)
    assert (delay, clock.read() < 10.1e9) == (1, True)


def test_polls_that_are_always_late_do_not_slow_time_down(clock):
    m = TimeoutMap(3, clock=clock)
    m.insert_or_update("dead")
    while "dead" in m:
        m.insert_or_update("quick", timeout=0.05)
        clock.jump(clock.poll() + 0.03)
    assert 3e9 <= clock.read() < 3.3e9


@pytest.mark.parametrize("pause", [0.5, 3, 1000])
@pytest.mark.parametrize("timeout", [1, 100, 127])
def test_pauses_that_keep_coming_hide_no_dead_key_and_spare_the_longest(
    clock, caplog, pause, timeout
):
    m = TimeoutMap(0.1, clock=clock)
    m.insert_or_update("dead", timeout=timeout)
    assert m.insert_or_update("alive", timeout=timeout)
    while "dead" in m:
        clock.jump(clock.poll() + pause)
        assert not m.insert_or_update("alive")
        assert clock.read() / 1e9 <= 3 * timeout + 8 * pause
    assert caplog.text.count("keeps pausing") == 1


def test_a_few_pauses_are_forgiven_whole_once_time_has_caught_up(clock, caplog):
    m = TimeoutMap(1000, clock=clock)
    m.insert_or_update("a")
    for _ in range(3):
        for _ in range(3):
            clock.poll()
            clock.jump(63)  # of which the poll's period and its slack count
        poll_for(clock, 180)
    assert (m.remaining("a"), caplog.text) == (1000 - 3 * (3 * 3 + 180), "")


def test_time_stands_still_after_close_even_while_pauses_count(clock):
    m = TimeoutMap(100, clock=clock)
    for _ in range(5):
        m.insert_or_update("a")
        clock.poll()
        clock.jump(1000)
    m.close()
    left = m.remaining("a")
    clock.jump(1000)
    assert m.remaining("a") == left
