"""Threads that race, and user code that runs at awkward moments."""

import _thread
import contextlib
import gc
import itertools
import random
import signal
import sys
import threading
import time
import weakref
from collections import defaultdict
from functools import partial

import pytest
from support import (
    PATIENCE,
    PolledClock,
    check_invariants,
    in_threads,
    polled_by_hand,
    replay,
    wait_until,
)

from timeoutmap import Joined, Removed, TimeOut, TimeoutMap
from timeoutmap.testing import ManualClock


class Yielding(str):
    def __hash__(self):
        time.sleep(0)
        return super().__hash__()


class Hooked(str):
    """Runs `hook` at its `fuse`-th hashing, as a finalizer or a signal handler might."""

    fuse = 0

    def __hash__(self):
        self.fuse -= 1
        if self.fuse == 0:
            self.hook()
        return super().__hash__()


@pytest.fixture
def restless():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.usefixtures("restless")
@pytest.mark.parametrize("index", ["sorted", "scan"])
@pytest.mark.parametrize(("kind", "rounds"), [(str, 8000), (Yielding, 400)])
def test_events_alternate_under_a_race(index, kind, rounds):
    clock, heard, joins = PolledClock(), [], []
    keys = [kind(name) for name in "abcd"]
    m = TimeoutMap(0.01, index=index, clock=clock, pauses="count")
    m.subscribe(heard.append)
    moving = threading.Lock()

    def tick(_):
        with moving:
            clock.jump(0.004)

    def churn(seed):
        def beat(key):
            joins.append(m.insert_or_update(key))

        def batch(_):
            joins.append(m.insert_or_update_many(keys))

        calls = [beat, beat, beat, batch, m.touch, m.remove, m.get, tick, lambda _: len(m)]
        dice = random.Random(seed)
        for round in range(rounds):
            dice.choice(calls)(dice.choice(keys))
            if round % 100 == 0:
                check_invariants(m)

    in_threads(*(lambda seed=seed: churn(seed) for seed in range(4)))
    m.close(PATIENCE)
    assert replay(heard) == set(m)
    assert sum(joins) == m.stats().joins == sum(isinstance(event, Joined) for event in heard)
    assert {type(event) for event in heard} == {Joined, TimeOut, Removed}


@pytest.mark.usefixtures("restless")
def test_each_join_is_answered_once_when_no_one_listens_for_joins():
    clock, gone, counts = PolledClock(), [], defaultdict(int)
    m = TimeoutMap(10, clock=clock, pauses="count", on_timeout=gone.append)

    def churn(seed):
        dice = random.Random(seed)
        for _ in range(20_000):
            counts[seed] += m.insert_or_update(dice.randrange(50), "value")
            counts[seed] -= m.remove(dice.randrange(150))
            assert m.get(dice.randrange(50), "value") == "value"

    in_threads(*(lambda seed=seed: churn(seed) for seed in range(4)))
    clock.advance(10)
    m.close(PATIENCE)
    assert (len(gone), len(m)) == (sum(counts.values()), 0)


class CuttingClock(ManualClock):
    """Lets another caller cut in after a reading, at the first point where a thread could."""

    def __init__(self):
        super().__init__()
        self._alarms = ()
        self.read = partial(self.read)  # called through C, as the system's clock is

    def cut_in(self, caller):
        signal.signal(signal.SIGUSR1, lambda *_: caller())
        self._alarms = map(_thread.interrupt_main, [signal.SIGUSR1])

    def read(self):
        for _ in self._alarms:  # a call would run the handler at once
            break
        return self._reading


@pytest.fixture
def clock():
    usual = signal.getsignal(signal.SIGUSR1)
    yield CuttingClock()
    signal.signal(signal.SIGUSR1, usual)


@pytest.mark.parametrize("key", ["a", ("a", 1), Yielding("a")], ids=["str", "tuple", "other"])
@pytest.mark.parametrize("timeout", [None, 10])
def test_a_stale_reading_never_moves_a_deadline_back(clock, key, timeout):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update(key)
    clock.cut_in(lambda: (clock.jump(5), m.insert_or_update(key)))
    m.insert_or_update(key, timeout=timeout)
    assert (m.remaining(key), clock.read()) == (10, 5 * 10**9)


def test_a_stale_reading_never_files_a_key_too_late(clock):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update("opens the way")
    clock.cut_in(lambda: (clock.jump(5), m.sweep(), m.insert_or_update("b")))
    m.insert_or_update("a")
    assert "b" in m
    clock.jump(5)
    assert len(m) == 1 + ("a" in m)


@pytest.mark.parametrize("key", ["a", Yielding("a")], ids=["plain", "other"])
def test_a_heartbeat_never_cuts_into_a_step(clock, key):
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update("opens the way")
    # The second reading falls between finding the key absent and adding it.
    clock.cut_in(lambda: clock.cut_in(lambda: m.update({key: "written"})))
    m.setdefault(key, "default")
    assert m[key] == "written"


def test_a_reading_from_before_a_pause_is_not_docked_for_it(clock, monkeypatch):
    poll = polled_by_hand(monkeypatch)
    clock.manual = False
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update("a")
    clock.jump(1.5)
    clock.cut_in(lambda: (clock.jump(1), poll()))
    m.insert_or_update("a")
    assert m.remaining("a") >= 9.5  # read at 1.5, and the poller then found half a second lost


@pytest.mark.parametrize("fuse", range(1, 5))
@pytest.mark.parametrize("outer", ["insert_or_update", "remove", "touch", "setdefault"])
@pytest.mark.parametrize("inner", ["remove", "insert_or_update", "clear", "popitem", "sweep"])
def test_a_call_from_inside_a_call(outer, inner, fuse, manual_clock):
    m, heard, key = TimeoutMap(10, clock=manual_clock), [], Hooked("a")
    m.subscribe(heard.append)
    m.update({"other": 0, key: 0})
    args = ["a"] if inner in ("remove", "insert_or_update") else []
    key.fuse, key.hook = fuse, lambda: (len(m), "a" in m, getattr(m, inner)(*args))
    getattr(m, outer)(key)
    key.fuse = 0
    m.flush()
    assert replay(heard) == set(m)
    manual_clock.advance(10)
    assert replay(heard) == set(m) == set()


def test_a_finalizer_removes_its_key_inside_a_call():
    class Connection:
        def __init__(self):
            self.cycle = self

    heard, key = [], Hooked("b")
    with TimeoutMap(1000) as m:
        m.subscribe(heard.append)
        m.insert_or_update("a")
        gc.disable()
        try:
            weakref.finalize(Connection(), m.remove, "a")
            key.fuse, key.hook = 1, gc.collect
            m.insert_or_update(key)
        finally:
            gc.enable()
        wait_until(lambda: Removed("a") in heard)
        assert list(m) == ["b"]


@pytest.mark.parametrize("outer", ["insert_or_update", "remove"])
def test_a_write_that_was_put_off_waits_for_no_later_call(outer, manual_clock):
    gone, key = [], Hooked("b")
    m = TimeoutMap(10, clock=manual_clock, on_timeout=gone.append)
    m.insert_or_update("a")
    m.insert_or_update(key, timeout=99)
    key.fuse, key.hook = 1, lambda: m.remove("a")
    getattr(m, outer)(key)
    manual_clock.jump(10)
    m.sweep()
    assert gone == []


def test_a_first_write_that_was_put_off_starts_the_poller():
    gone, key = [], Hooked("b")
    m = TimeoutMap(0.01, on_timeout=gone.append)
    key.fuse, key.hook = 1, lambda: m.insert_or_update("a")
    assert key not in m
    wait_until(lambda: gone == [TimeOut("a")])
    m.close()


@pytest.mark.parametrize("leave", ["remove", "replace", "timeout", "late"])
@pytest.mark.parametrize("key", ["a", Yielding("a")], ids=["plain", "other"])
def test_a_value_is_finalized_outside_the_lock(leave, key, manual_clock):
    m, done = TimeoutMap(10, clock=manual_clock), []

    class Value:
        def __del__(self):
            in_threads(lambda: done.append(m.insert_or_update("b", timeout=99)))

    m[key] = Value()
    manual_clock.jump(10 if leave in ("timeout", "late") else 1)
    {"remove": m.remove, "timeout": lambda _: m.sweep()}.get(leave, lambda k: m.update({k: 0}))(key)
    assert done == [True]


def test_a_generator_of_keys_runs_outside_the_lock(manual_clock):
    m = TimeoutMap(10, clock=manual_clock)

    def keys():
        yield "a"
        in_threads(lambda: m.insert_or_update("b"))
        yield "c"

    assert m.insert_or_update_many(keys()) == 2
    assert sorted(m) == ["a", "b", "c"]


def test_a_sweep_that_is_interrupted_loses_no_key(manual_clock):
    gone, key = [], Hooked("b")
    m = TimeoutMap(10, clock=manual_clock, on_timeout=gone.append)
    m.insert_or_update_many(["a", key, "c"])
    manual_clock.jump(10)
    key.fuse, key.hook = 1, lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        m.sweep()
    assert (m.sweep(), len(gone)) == (3, 3)


def with_hook(events, place, hook, call):
    """Run `hook` at the `place`-th of these profile events. Return whether there were so many."""
    places = itertools.count()

    def profile(frame, event, function):
        of_lock = event != "call" and getattr(function, "__name__", "") in ("__enter__", "__exit__")
        if event in events and not of_lock and next(places) == place:
            hook()

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(profile)
            call()
        finally:
            sys.setprofile(None)
    return next(places) > place


def test_the_map_works_on_wherever_ctrl_c_lands():
    def interrupt():
        raise KeyboardInterrupt

    for place in itertools.count():
        clock, heard = PolledClock(), []
        m = TimeoutMap(10, clock=clock, pauses="count")
        m.subscribe(heard.append)
        m.insert_or_update("first")
        m.flush()
        beat = partial(m.insert_or_update, "a", timeout=1)
        landed = with_hook(["call", "c_return"], place, interrupt, beat)
        m.flush(PATIENCE)
        m.insert_or_update("later", timeout=1)
        clock.jump(1)
        assert len(m) == 1
        m.close(PATIENCE)
        assert TimeOut("later") in heard
        if not landed:
            break
    assert place > 20


def test_a_profiler_that_lets_a_sweep_in_loses_no_key():
    for place in itertools.count():
        clock = ManualClock()
        m = TimeoutMap(10, clock=clock)
        m.insert_or_update("opens the way")
        sweep = lambda clock=clock, m=m: (clock.jump(10), m.sweep())  # noqa: E731
        landed = with_hook(["c_call"], place, sweep, partial(m.insert_or_update, "a"))
        clock.jump(10)
        assert len(m) == 0
        if not landed:
            break


@pytest.mark.usefixtures("restless")
def test_snapshot_plus_events_equals_the_map_during_churn():
    m, copies, stop = TimeoutMap(0.01), [], threading.Event()

    def churn():
        dice = random.Random(1)
        while not stop.is_set():
            dice.choice([m.insert_or_update, m.insert_or_update, m.remove])(dice.randrange(300))

    def subscribe():
        for _ in range(10):
            copies.append(heard := [])
            m.subscribe(heard.append, initial=True)
            wait_until(lambda heard=heard: len(heard) > 50)
        stop.set()

    in_threads(churn, subscribe)
    m.close(PATIENCE)
    assert all(replay(heard) == set(m) for heard in copies)
