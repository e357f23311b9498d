"""Callbacks that hang, and threads that hog the interpreter. All in real time."""

import logging
import threading
import time

import pytest
from support import PATIENCE, our_threads, outlast, wait_until

from timeoutmap import TimeOut, TimeoutMap

FIRST_POOL = 32


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def m(release):
    m = TimeoutMap(0.05)
    yield m
    release.set()
    m.close(PATIENCE)


def test_forty_hung_callbacks_hold_up_no_other_key_and_are_logged_once(m, release, caplog):
    heard = []
    m.on_timeout(lambda event: release.wait() if event.value else heard.append(event))
    m.update({f"stuck-{n}": "secret" for n in range(40)})
    wait_until(lambda: not m)
    m.insert_or_update("other")
    assert wait_until(lambda: heard, 10) == [TimeOut("other")]
    wait_until(lambda: caplog.records, 10)
    release.set()
    m.close(PATIENCE)
    [(logger, level, line)] = caplog.record_tuples
    assert (logger, level) == ("timeoutmap", logging.WARNING)
    assert "stuck-" in line
    assert "secret" not in caplog.text


def test_the_pool_doubles_each_second_up_to_a_thousand_and_shrinks_when_idle(m, release, caplog):
    before, starts, began = our_threads(), [], time.monotonic()
    m.on_timeout(lambda _: (starts.append(time.monotonic() - began), release.wait()))
    m.insert_or_update_many(range(1100))
    for seconds in range(1, 6):
        size = FIRST_POOL << seconds - 1
        wait_until(lambda size=size: len(starts) > size, 10)
        assert starts[size] > 0.9 * seconds
    wait_until(lambda: len(starts) >= 1000)
    outlast(1.2)
    assert (len(starts), len(caplog.records)) == (1000, 1)
    release.set()
    m.flush(PATIENCE)
    assert len(starts) == 1100
    wait_until(lambda: len(our_threads() - before) <= FIRST_POOL + 1, 15)  # and the poller


def test_the_pool_does_not_grow_while_callbacks_return(m, release, caplog):
    def handle(event):
        running.add(event.key)
        at_once.append(len(running))
        release.wait(0.05)
        running.remove(event.key)

    running, at_once = set(), []
    m.on_timeout(handle)
    m.insert_or_update_many(range(2000))
    outlast(1.3)
    assert m.stats().backlog > 0
    assert max(at_once) <= FIRST_POOL
    assert caplog.records == []


def test_a_short_timeout_beside_a_long_one_does_not_slow_time_among_busy_threads(release):
    def spin():
        while not release.is_set():
            pass

    def is_in_time():
        gone, waited = [], 0
        with TimeoutMap(3, on_timeout=gone.append) as m:
            m.insert_or_update("long")
            while TimeOut("long") not in gone and waited < 4.2:
                began = time.monotonic()
                m.insert_or_update("short", timeout=0.05)
                time.sleep(0.01)
                # A longer gap than this is the host freezing us, which is rightly forgiven.
                waited += min(time.monotonic() - began, 0.3)
            return TimeOut("long") in gone

    for _ in range(4):
        threading.Thread(target=spin, daemon=True).start()
    # A busy host can also hold up the poller alone, which looks like a pause and is forgiven.
    assert any(is_in_time() for _ in range(3))
