"""The command beside a bare interpreter, and the status page by size."""

import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import pytest
from bench_map import MILLION, TTL, names, shuffled
from report import US

from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.viewer import StoreView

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


def median_ms(call, rounds=31):
    return statistics.median(timeit.repeat(call, number=1, repeat=rounds)) * 1e3


@pytest.mark.parametrize("engine", ["SQLite"])
@pytest.mark.parametrize("size", [MILLION, 1000])
def bench_page(benchmark, record, engine, url, size):
    """The view's share of the page: the overview, the first keys, and the latest events."""
    with SharedTimeoutMap(TTL, store=url, name="m", pauses="count") as m:
        m.insert_or_update_many(names(size))
    who = US if size == MILLION else "with 1k keys"
    with StoreView(url) as view:
        benchmark.pedantic(view.overview, rounds=31, warmup_rounds=1)
        record(f"The overview of 1M keys on {engine}", who, median_ms(view.overview), "ms")
        first = median_ms(
            lambda: (view.keys("m"), view.log("m", event="timeout"), view.events("m"))
        )
        record(f"A first page of 1M keys on {engine}", who, first, "ms")
