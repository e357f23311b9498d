"""Order, counts and flushes while several workers share the queue."""

import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, check_invariants, wait_until

from timeoutmap import Joined, Removed, TimeoutMap


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def held_back(pool, workers):
    """Keep a pool busy, so that events pile up. Return the event that frees it."""
    free = threading.Event()
    for _ in range(workers):
        pool.submit(free.wait, PATIENCE)
    return free


@pytest.mark.parametrize("blocker", [0, 100, 199])
def test_a_callback_that_blocks_amid_quick_ones_holds_up_only_its_key(pool, blocker):
    heard, release, free = [], threading.Event(), held_back(pool, 4)

    def handle(event):
        if event == Joined(blocker):
            release.wait(PATIENCE)
        heard.append(event)

    with TimeoutMap(1000, executor=pool) as m:
        m.subscribe(handle)
        for key in range(200):
            m.insert_or_update(key)
            m.remove(key)
        free.set()
        wait_until(lambda: m.stats().backlog == 2)
        assert sorted(event.key for event in heard) == sorted([*{*range(200)} - {blocker}] * 2)
        release.set()
    assert heard[398:] == [Joined(blocker), Removed(blocker)]


def test_a_flush_does_not_wait_for_a_later_event_even_with_one_worker():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool, TimeoutMap(1000, executor=pool) as m:
        free = held_back(pool, 1)
        m.subscribe(lambda event: event.key == "later" and release.wait(2 * PATIENCE))
        for key in range(10):
            m.insert_or_update(key)
        (flush := threading.Thread(target=m.flush)).start()
        wait_until(lambda: m._runtime.delivery._flushes)
        m.insert_or_update("later")
        free.set()
        flush.join(PATIENCE)
        has_returned = not flush.is_alive()
        release.set()
    assert has_returned


def test_the_backlog_is_exact_in_each_callback():
    backlogs = []
    with TimeoutMap(1000, driver="manual") as m:
        m.subscribe(lambda event: backlogs.append(m.stats().backlog))
        for key in range(600):
            m.insert_or_update(key)
    assert backlogs == list(range(600, 0, -1))


@pytest.mark.parametrize("seed", range(3))
def test_each_keys_events_come_once_and_in_order_as_workers_cut_in(seed):
    dice, heard, running = random.Random(seed), defaultdict(list), set()
    errors, sent = [], defaultdict(list)

    def handle(event):
        assert event.key not in running
        running.add(event.key)
        if event.value % 97 == 0:
            time.sleep(0)  # which lets a spare worker in
        heard[event.key].append(event.value)
        running.remove(event.key)

    with TimeoutMap(1000, on_error=lambda error, event: errors.append(error)) as m:
        m.subscribe(handle)
        for value in range(20_000):
            m[key := dice.randrange(20)] = value
            m.remove(key)
            sent[key] += value, value
            if dice.random() < 0.001:
                dice.choice([m.flush, lambda: check_invariants(m)])()
    assert (errors, heard) == ([], sent)


@pytest.mark.parametrize("begins_at", [5, 15])
def test_a_flush_that_begins_amid_callbacks_waits_for_exactly_its_events(begins_at):
    errors, flushes = [], []

    def handle(event):
        if event.key == begins_at:
            flushes.append(waiting.submit(m.flush, PATIENCE / 3))
            wait_until(lambda: m._runtime.delivery._flushes)
        if event.key == 19:
            assert m._runtime.delivery._flushes

    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as waiting:
        free = held_back(pool, 1)
        m = TimeoutMap(1000, executor=pool, on_error=lambda error, event: errors.append(error))
        m.subscribe(handle)
        for key in range(20):
            m.insert_or_update(key)
        free.set()
        wait_until(lambda: flushes)[0].result()
        assert (errors, m.stats().backlog) == ([], 0)
        m.close()
