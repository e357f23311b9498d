"""The command beside a bare interpreter, and the status page by size."""

import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from bench_map import MILLION, TTL, names, shuffled
from report import US
from support import running

from timeoutmap.shared import SharedTimeoutMap

COMMAND = Path(sys.executable).with_name("timeoutmap")
BARE_LOOP = """
import sys, time, timeoutmap
m = timeoutmap.TimeoutMap(0.1)
m.on_timeout(lambda event: print("timeout", event.key))
for line in sys.stdin:
    if m.insert_or_update(key := line.strip()):
        print("joined", key)
while m:
    time.sleep(0.02)
m.close()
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
def bench_help(benchmark, record, who):
    command = [COMMAND, "--help"] if who == US else [sys.executable, "-c", ""]
    benchmark.pedantic(lambda: subprocess.run(command, capture_output=True, check=True), rounds=15)
    record("`--help`", who, benchmark.stats.stats.median * 1e3, "ms")


@pytest.mark.parametrize("size", [MILLION, 1000])
@pytest.mark.parametrize("engine", ["Redis", "SQLite"])
def bench_page(benchmark, record, engine, url, size):
    with SharedTimeoutMap(TTL, store=url, name="m", pauses="count") as m:
        m.insert_or_update_many(names(size))
    with running([COMMAND, "web", "--port", "0", "--store", url], stdout=subprocess.PIPE) as server:
        page = server.stdout.readline().split()[-1] + "/?map=m"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        benchmark.pedantic(lambda: opener.open(page).read(), rounds=31, warmup_rounds=1)
    who = US if size == MILLION else "with 1k keys"
    record(f"A page of 1M keys on {engine}", who, benchmark.stats.stats.median * 1e3, "ms")
