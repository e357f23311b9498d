"""The thread driver's workers leave room for the program's own threads."""

import sys
from types import SimpleNamespace

import pytest

from timeoutmap import TimeoutMap
from timeoutmap._runtime import pool


@pytest.fixture
def breaks_in(monkeypatch):
    """Work sixty shifts of a millisecond, and return those that began with a break."""

    def breaks_in(is_batch_next, break_seconds=0):
        done, breaks = [], []
        # A shift takes just over a millisecond, so that rounding can't decide when a break is due.
        clock = SimpleNamespace(
            monotonic=lambda: len(done) * 0.00101 + len(breaks) * break_seconds,
            sleep=lambda _: breaks.append(len(done)),
        )
        monkeypatch.setattr(pool, "time", clock)
        workers = pool.Pool(done.append, size=1)
        for _ in range(60):
            workers.offer(SimpleNamespace(is_batch_next=lambda: is_batch_next))
            workers._work_one()
        assert len(done) == 60
        return breaks

    return breaks_in


def test_a_batch_is_worked_off_with_a_break_every_two_milliseconds(breaks_in):
    assert breaks_in(is_batch_next=True) == list(range(1, 60, 2))


def test_breaks_are_rare_beside_a_busy_thread(breaks_in):
    long_seconds = 1.1 * sys.getswitchinterval()
    assert breaks_in(is_batch_next=True, break_seconds=long_seconds) == [1, 51]


def test_single_events_wait_for_no_break(breaks_in):
    assert breaks_in(is_batch_next=False) == []


def test_the_queue_tells_a_batch_from_single_events():
    with TimeoutMap(10, driver="manual") as m:
        m.subscribe(lambda _: None)
        delivery = m._runtime.delivery
        m.insert_or_update("a")
        assert not delivery.is_batch_next()
        m.flush()
        m.insert_or_update_many(["b", "c"])
        assert delivery.is_batch_next()
        m.flush()
        assert not delivery.is_batch_next()
