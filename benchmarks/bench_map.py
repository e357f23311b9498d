"""`TimeoutMap` beside its peers. Each peer's loop is written out, so it pays for no wrapper."""

import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cachebox
import cachetools
import moka_py
import pytest
from measuring import bytes_held, label, percentile
from report import US

from timeoutmap import TimeoutMap
from timeoutmap.testing import ManualClock

TTL = 600
MILLION = 1_000_000


def ignore(*_):
    pass


def names(count):
    return [f"user-{number}" for number in range(count)]


def shuffled(keys, at_least=100_000):
    keys = keys * max(1, at_least // len(keys))
    random.Random(1).shuffle(keys)
    return keys


def ours(**options):
    m = TimeoutMap(TTL, on_timeout=ignore, **options)

    def beat(keys):
        for key in keys:
            m.insert_or_update(key)

    weakref.finalize(beat, m.close)  # or its callback would keep it alive through later benchmarks
    return beat


def locked_cachetools():
    cache, lock = cachetools.TTLCache(10 * MILLION, TTL), threading.Lock()

    def beat(keys):
        for key in keys:
            with lock:
                cache[key] = None

    return beat


def moka():
    cache = moka_py.Moka(10 * MILLION, ttl=TTL, eviction_listener=ignore)

    def beat(keys):
        for key in keys:
            cache.set(key, None)

    return beat


def boxed():
    cache = cachebox.TTLCache(0, TTL)

    def beat(keys):
        for key in keys:
            cache[key] = None

    return beat


def bare_dict():
    class Bare:
        seen = None

        def write(self, key):
            self.seen[key] = time.monotonic()

    bare = Bare()
    bare.seen = {}

    def beat(keys):
        for key in keys:
            bare.write(key)

    return beat


CONTENDERS = {
    US: ours,
    "cachetools": locked_cachetools,
    "moka-py": moka,
    "cachebox": boxed,
    "bare dict": bare_dict,
}


@pytest.mark.parametrize("who", CONTENDERS)
@pytest.mark.parametrize("size", [1000, MILLION])
def bench_refresh(timed, who, size):
    keys, beat = names(size), CONTENDERS[who]()
    beat(keys)
    order = shuffled(keys)
    timed(f"Refresh, {label(size)} keys", who, lambda: beat(order), len(order), rounds=5)


def bench_refresh_timers(timed):
    timers = {}

    def beat(keys):
        for key in keys:
            if key in timers:
                timers[key].cancel()
            timers[key] = threading.Timer(TTL, ignore)
            timers[key].start()

    keys = names(1000)
    beat(keys)
    timed("Refresh, a thread a key", "threading.Timer", lambda: beat(keys), len(keys), rounds=3)
    for timer in timers.values():
        timer.cancel()
        timer.join()


def bench_refresh_beside_timers(timed):
    keys, beat = names(1000), ours()
    beat(keys)
    timed("Refresh, a thread a key", US, lambda: beat(keys), len(keys), rounds=51)


@pytest.mark.parametrize("who", CONTENDERS)
def bench_new_key(timed, who):
    keys = names(200_000)
    timed("New key", who, lambda beat: beat(keys), len(keys), setup=CONTENDERS[who], rounds=5)


@pytest.mark.parametrize("who", [US, "cachebox", "cachebox update"])
def bench_batch(timed, keep, who):
    keys, m, cache = names(1000), keep(TimeoutMap(TTL)), cachebox.TTLCache(0, TTL)
    beat = {
        US: m.insert_or_update_many,
        "cachebox": boxed(),
        "cachebox update": lambda keys: cache.update(dict.fromkeys(keys)),
    }[who]
    beat(keys)
    timed("Refresh in a batch, per key", who, lambda: beat(keys), len(keys), rounds=501)


@pytest.mark.parametrize("who", [US, "cachetools", "bare dict"])
def bench_memory(record, who):
    keys = names(MILLION)

    def build():
        beat = CONTENDERS[who]()
        beat(keys)
        return beat

    record("Memory per key, 1M keys", who, bytes_held(build) / MILLION, "B")


@pytest.mark.parametrize("who", [US, "cachetools + submit"])
def bench_mass_expiry(timed, who):
    keys = names(200_000)

    def fill():
        clock = ManualClock()
        clock.manual = False  # the real poller and executor, on a clock that can be moved
        if who == US:
            m = TimeoutMap(TTL, on_timeout=ignore, clock=clock, pauses="count")
            for key in keys:
                m.insert_or_update(key)
                clock.jump(1e-6)
            return lambda: (clock.jump(TTL), m.close())
        cache = cachetools.TTLCache(MILLION, TTL)
        cache.update(dict.fromkeys(keys))

        def expire():
            with ThreadPoolExecutor() as pool:
                for key, _ in cache.expire(time.monotonic() + TTL):
                    pool.submit(ignore, key)

        return expire

    measure = "200k timeouts, to the last callback, per key"
    timed(measure, who, lambda expire: expire(), len(keys), setup=fill, rounds=3)


def loop_of(statement, m):
    scope = {"m": m}
    exec(f"def run(keys):\n for key in keys: {statement}", scope)
    return scope["run"]


@pytest.mark.parametrize("threads", [4, 1])
def bench_threads(timed, threads):
    keys, beat = names(1000), ours()
    share = shuffled(keys, 400_000 // threads)

    def run():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(beat, [share] * threads))

    who = US if threads == 4 else "one thread"
    timed("Refresh from four threads", who, run, 400_000, rounds=5)


def bench_lateness(record):
    """A million keys beat in turn, and meanwhile a thousand others fall silent one by one."""
    timeout, live, late, done = 10, names(MILLION), [], threading.Event()

    def note(event):
        late.append(time.monotonic() - event.value - timeout)
        if len(late) == 1000:
            done.set()

    with TimeoutMap(timeout, on_timeout=note, pauses="count") as m:
        turn = 0
        while not done.wait(0.002):
            m.insert_or_update_many(chunk(live, turn))
            if turn % 2 == 0 and 2000 <= turn < 4000:
                m[turn] = time.monotonic()
            turn += 1
    assert min(late) >= 0, "a timeout came early"
    record("Lateness among 1M beating keys, p99", US, percentile(late, 99) * 1e3, "ms")


def chunk(keys, turn):
    start = turn * 500 % len(keys)
    return keys[start : start + 500]
