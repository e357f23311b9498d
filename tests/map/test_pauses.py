"""Promise 5, step by step: the test plays a poller that is sometimes frozen."""

from uuid import UUID

import pytest
from support import START, PolledClock, at

from timeoutmap import TimeoutMap
from timeoutmap._runtime import engine
from timeoutmap._runtime.threads import ThreadDriver


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(ThreadDriver, "start", lambda *_: None)
    return PolledClock(START)


def poll_for(m, clock, seconds):
    end = clock.read() + seconds * 10**9
    while clock.read() < end:
        clock.jump(min(m._poll(), (end - clock.read()) / 10**9))
    m._poll()


@pytest.mark.parametrize("first", [len, lambda m: "a" in m, lambda m: m.touch("a"), list])
def test_a_pause_is_forgiven_whoever_wakes_first(clock, first):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update_many(["a", "dead"])
    poll_for(m, clock, 3)
    clock.jump(60)
    assert first(m)
    poll_for(m, clock, 1)
    m.insert_or_update("a")
    assert (m.last_seen("dead"), m.last_seen("a")) == (at(0), at(64))
    poll_for(m, clock, 6)
    assert (list(m), m.stats().stalls, m.stats().timeouts) == (["a"], 1, 1)


@pytest.mark.parametrize("key", ["a", UUID(int=0)], ids=["plain", "locked"])
@pytest.mark.parametrize("polls_first", [0, 1])
def test_a_heartbeat_after_a_pause_gets_its_timeout_and_no_more(clock, key, polls_first):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update(key)
    clock.jump(5)
    for _ in range(polls_first):
        m._poll()
    assert not m.insert_or_update(key)
    m._poll()
    assert m.remaining(key) == 10


@pytest.mark.parametrize("call", ["insert_or_update", "insert_or_update_many"])
def test_a_busy_caller_makes_way_for_a_poller_that_is_overdue(clock, call, monkeypatch):
    m = TimeoutMap(10, clock=clock)
    monkeypatch.setattr(engine, "sleep", lambda _: m._poll())  # its only chance to run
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
        m._poll()
    assert len(m) == 0


def test_a_short_timeout_of_its_own_is_protected_too(clock):
    m = TimeoutMap(1000, clock=clock)
    m.insert_or_update("quick", timeout=1)
    clock.jump(60)
    assert m.remaining("quick") >= 0.8
    poll_for(m, clock, 2)
    assert m._poll() == 2


def test_a_heartbeat_queued_during_a_pause_counts(clock):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update("a")
    clock.jump(60)
    poll_for(m, clock, 1)
    m.insert_or_update("a", seen_at=at(58))
    assert m.remaining("a") == 9


def test_a_scan_waits_for_its_next_poll(clock):
    m = TimeoutMap(10, clock=clock, index="scan", pauses="count")
    for key in range(3000):
        m.insert_or_update(key)
        clock.jump(0.001)
    clock.jump(7)
    delays = []
    for _ in range(3):
        delays.append(m._poll_once())
        clock.jump(0.01)
    assert delays[-1] == 1
