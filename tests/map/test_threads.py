"""The thread driver, in real time."""

import gc
import inspect
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from support import PATIENCE, PolledClock, our_threads, wait_until

from timeoutmap import Joined, Removed, TimeOut, TimeoutMap
from timeoutmap._runtime import listeners as streams


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("pauses", ["forgive", "count"])
@pytest.mark.parametrize("index", ["sorted", "scan"])
def test_a_timeout_comes_on_a_worker_and_never_early(index, pauses):
    calls = []

    def note(event):
        calls.append((event, time.monotonic(), threading.current_thread().name))

    with TimeoutMap(0.05, index=index, pauses=pauses, on_timeout=note) as m:
        began, before = time.monotonic(), datetime.now(UTC)
        m.insert_or_update("a")
        [(event, when, thread)] = wait_until(lambda: calls)
    assert when - began >= 0.05
    assert before <= event.last_seen <= datetime.now(UTC)
    assert thread.startswith("timeoutmap-worker")


def test_polling_starts_with_the_first_key_and_close_leaves_no_thread():
    before = our_threads()
    m = TimeoutMap(10)
    m.subscribe(lambda event: None)
    assert (len(m), our_threads() - before) == (0, set())
    m.insert_or_update("a")
    m.flush()
    assert our_threads() - before
    m.close()
    assert our_threads() <= before


def test_closed_and_dropped_maps_leave_no_thread():
    class Client:
        def __init__(self):
            self.map = TimeoutMap(1000)
            self.map.subscribe(self.handle)
            self.map.insert_or_update("a", timeout=0.01)

        def handle(self, event):
            heard.append(event)

    before, heard = our_threads(), []
    for _ in range(100):
        Client().map.close()
        Client()
    wait_until(lambda: gc.collect() >= 0 and our_threads() <= before)
    assert heard.count(Joined("a")) == 200


def test_a_stream_that_ends_just_as_its_reader_begins_to_wait_does_not_hang(monkeypatch):
    with TimeoutMap(1000) as m:
        stream = m.events()

        class EndsTheStream(streams.Signal):
            def __init__(self):
                super().__init__()
                stream.close()

        monkeypatch.setattr(streams, "Signal", EndsTheStream)
        assert list(stream) == []


def test_dropping_an_empty_map_ends_its_streams():
    maps = [TimeoutMap(1000)]
    stream = maps[0].events()
    maps[0].insert_or_update("a")
    maps[0].remove("a")
    heard = []
    reader = threading.Thread(target=heard.extend, args=[stream], daemon=True)
    reader.start()
    wait_until(lambda: not stream.backlog)
    maps.clear()
    # Without the GIL, an object is freed by the thread that made it, so this one must not block.
    wait_until(lambda: not reader.is_alive())
    assert heard == [Joined("a"), Removed("a")]


def test_a_return_waits_for_the_slow_timeout_callback_but_other_keys_do_not(release):
    clock, log = PolledClock(), []

    def handle(event):
        if event == TimeOut("a"):
            log.append("began")
            release.wait()
        log.append(event)

    with TimeoutMap(10, clock=clock, pauses="count") as m:
        m.subscribe(handle)
        m.insert_or_update("a")
        clock.advance(10)
        wait_until(lambda: "began" in log)
        m.insert_or_update("a")
        m.insert_or_update("b")
        wait_until(lambda: Joined("b") in log)
        with pytest.raises(TimeoutError):
            m.flush(0.01)
        release.set()
    assert log == [Joined("a"), "began", Joined("b"), TimeOut("a"), Joined("a")]


def test_all_workers_run_at_once():
    barrier = threading.Barrier(32, timeout=PATIENCE)
    with TimeoutMap(1000) as m:
        m.subscribe(lambda event: barrier.wait())
        m.insert_or_update_many(range(64))
    assert m.stats().callback_errors == 0


def test_a_mass_expiry_with_a_stuck_callback(release):
    clock, before, gone = PolledClock(), our_threads(), []
    with TimeoutMap(10, clock=clock, pauses="count") as m:
        m.on_timeout(lambda event: (release.wait(), gone.append(event)))
        m.insert_or_update_many(range(100_000))
        clock.advance(10)
        wait_until(lambda: len(our_threads() - before) >= 33)
        assert m.insert_or_update("new")
        assert m.stats().backlog == 100_000
        release.set()
    assert len(gone) == 100_000


def test_heartbeats_go_on_during_a_big_snapshot(release):
    with TimeoutMap(1000) as m:
        m.insert_or_update_many(range(1_000_000))
        with m.subscribe(lambda event: release.wait(), initial=True):
            assert (m.touch(0), m.insert_or_update("new")) == (True, True)
            assert m.stats().backlog == 1_000_001
        release.set()


def test_flush_returns_though_new_events_keep_coming():
    with TimeoutMap(1000) as m:
        m.subscribe(lambda event: m.insert_or_update(event.key + 1))
        m.insert_or_update(0)
        m.flush(PATIENCE)
        assert 1 in m


def test_close_gives_up_after_its_timeout_and_can_be_repeated(release):
    before, m = our_threads(), TimeoutMap(1000)
    m.subscribe(lambda event: release.wait())
    m.insert_or_update("a")
    with pytest.raises(TimeoutError, match="1 event"):
        m.close(0.01)
    release.set()
    m.close()
    assert our_threads() <= before


def test_a_close_from_a_callback_ends_the_threads():
    before, m = our_threads(), TimeoutMap(0.01)
    m.on_timeout(lambda event: m.close())
    m.insert_or_update("a")
    wait_until(lambda: m.stats().timeouts and our_threads() <= before)


def test_callbacks_run_on_a_thread_pool_executor_that_ends_when_it_is_idle():
    before, stacks = our_threads(), []
    with TimeoutMap(1000) as m:
        m.subscribe(lambda event: stacks.append(traceback.extract_stack()))
        for key in "ab":
            m.insert_or_update(key)
            m.flush(PATIENCE)
            assert inspect.getfile(ThreadPoolExecutor) in [each.filename for each in stacks.pop()]
            wait_until(lambda: len(our_threads() - before) == 1)


def test_a_callers_executor_is_used_and_left_running():
    names = []
    with ThreadPoolExecutor(1, "theirs") as pool:
        with TimeoutMap(1000, executor=pool) as m:
            m.subscribe(lambda event: names.append(threading.current_thread().name))
            m.insert_or_update("a")
        assert (names, pool.submit(int).result()) == (["theirs_0"], 0)


def test_our_executor_takes_over_from_an_executor_that_is_shut_down(release):
    pool, heard = ThreadPoolExecutor(1), []
    pool.submit(release.wait)
    with TimeoutMap(1000, executor=pool) as m:
        m.subscribe(heard.append)
        m.insert_or_update("a")
        wait_until(pool._work_queue.qsize)
        pool.shutdown(wait=False, cancel_futures=True)
        m.flush(PATIENCE)
    assert heard == [Joined("a")]


def test_a_short_timeout_wakes_a_slow_poller():
    gone = threading.Event()
    with TimeoutMap(1e6, frequency=1000, on_timeout=lambda event: gone.set()) as m:
        m.insert_or_update("slow")
        m.insert_or_update("quick", timeout=0.02)
        assert gone.wait(PATIENCE)
