"""The command beside a bare interpreter, and the status page by size."""

import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import pytest
from bench_map import MILLION, TTL, names, shuffled
from report import US

from timeoutmap._stores.redis.steps import RedisKeys
from timeoutmap._stores.sql.keys import SqlKeys
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import Watchdog

COMMAND = Path(sys.executable).with_name("timeoutmap")
# It prints from one thread, since threads that print at once are many times slower.
BARE_LOOP = """
import sys, time, timeoutmap
sys.stdout.reconfigure(line_buffering=False, write_through=False)
gone = []
m = timeoutmap.TimeoutMap(0.1, on_timeout=gone.append)
for line in sys.stdin:
    if m.insert_or_update(key := line.strip()):
        print("joined", key)
while m:
    time.sleep(0.02)
m.close()
for event in gone:
    print("timeout", event.key)
"""


@pytest.mark.parametrize("who", [US, "a bare loop"])
@pytest.mark.parametrize(
    ("kind", "keys", "lines"), [("few", 1000, 2 * MILLION), ("new", 200_000, 0)]
)
def bench_watch(timed, tmp_path, who, kind, keys, lines):
    heard = shuffled(names(keys), lines)
    (path := tmp_path / "lines").write_text("\n".join(heard))
    command = (
        [COMMAND, "watch", "--timeout", "0.1"] if who == US else [sys.executable, "-c", BARE_LOOP]
    )

    def run():
        with path.open() as file:
            subprocess.run(command, stdin=file, stdout=subprocess.DEVNULL, check=True)

    timed(f"`watch`, per line, {kind} keys", who, run, len(heard), rounds=3)


@pytest.mark.parametrize("who", [US, "a bare interpreter"])
def bench_help(benchmark, record, who, monkeypatch, tmp_path):
    # An installed package has its bytecode, so that must not be compiled anew in each round.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    command = [COMMAND, "--help"] if who == US else [sys.executable, "-c", ""]
    benchmark.pedantic(lambda: subprocess.run(command, capture_output=True, check=True), rounds=15)
    record("`--help`", who, benchmark.stats.stats.median * 1e3, "ms")


def fill(url, kind, size):
    if kind == "map":
        with SharedTimeoutMap(TTL, store=url, name="m", pauses="count") as m:
            m.insert_or_update_many(names(size))
        return
    with Watchdog(TTL, store=url, name="m", pauses="count") as dog:
        for number, key in enumerate(names(size)):
            dog.heartbeat(key)
            if number % 5000 == 0:
                dog.flush()
        dog.fail(key, "stuck")
        dog.flush()


def median_ms(call, rounds=31):
    return statistics.median(timeit.repeat(call, number=1, repeat=rounds)) * 1e3


@pytest.fixture
def steps(monkeypatch):
    """The seconds that each step of a map takes. The store is held for less than that."""
    taken = []

    def timing(step):
        def timed(*args, **options):
            start = time.perf_counter()
            result = step(*args, **options)
            taken.append(time.perf_counter() - start)
            return result

        return timed

    for kind in SqlKeys, RedisKeys:
        for name in "summary", "scan", "get", "look", "tagged", "tail", "by_deadline":
            monkeypatch.setattr(kind, name, timing(getattr(kind, name)))
    return taken


@pytest.mark.parametrize("size", [MILLION, 1000])
def bench_page(benchmark, record, engine, url, size, steps):
    """The view's share of the page: the overview, the first keys, and the latest events."""
    fill(url, "map", size)
    who = US if size == MILLION else "with 1k keys"
    with StoreView(url) as view:
        steps.clear()
        benchmark.pedantic(view.overview, rounds=31, warmup_rounds=1)
        record(f"The overview of 1M keys on {engine}", who, median_ms(view.overview), "ms")
        first = median_ms(
            lambda: (view.keys("m"), view.log("m", event="timeout"), view.events("m"))
        )
        record(f"A first page of 1M keys on {engine}", who, first, "ms")
        view.keys("m", "no such key")
        view.log("m", "no such key")
        record(f"The longest step among 1M keys on {engine}", who, max(steps) * 1e3, "ms")


@pytest.mark.parametrize("kind", ["map", "watchdog"])
def bench_search(benchmark, record, engine, url, kind):
    fill(url, kind, 50_000)
    with StoreView(url) as view:
        page = benchmark.pedantic(view.keys, ("m", "no such key"), rounds=5)
    assert not page.next  # it has looked at them all
    took = benchmark.stats.stats.median * 1e3
    record(f"A search of a {kind}'s 50k keys on {engine}", US, took, "ms")
