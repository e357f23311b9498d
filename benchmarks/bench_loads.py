"""Each call by size, each driver and index, and loads that nothing was tuned to."""

import asyncio
import csv
import os
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from bench_map import MILLION, TTL, ignore, locked_cachetools, loop_of, names, ours, shuffled
from measuring import label
from report import US

from timeoutmap import TimeoutMap

PEER = "a cachetools write"
SAMPLE = 50_000
CALLS = {
    "`m[key] = value`": "m[key] = 1",
    "Heartbeat with its own timeout": "m.insert_or_update(key, timeout=60)",
    "`touch`": "m.touch(key)",
    "`get(touch=True)`": "m.get(key, touch=True)",
    "`get`": "m.get(key)",
}


def cost(run, keys):
    """Return the median of five rounds after a first, in nanoseconds a key."""
    rounds = []
    for _ in range(6):
        began = time.perf_counter()
        run(keys)
        rounds.append(time.perf_counter() - began)
    return sorted(rounds[1:])[2] / len(keys) * 1e9


def compare(record, measure, run, order, peer):
    record(measure, US, cost(run, order), "ns")
    record(measure, PEER, cost(peer, order), "ns")


@pytest.mark.parametrize("size", [1000, MILLION])
def bench_calls(record, size):
    keys, peer = names(size), locked_cachetools()
    order = shuffled(keys)[:SAMPLE]
    peer(keys)
    for call, statement in CALLS.items():
        with TimeoutMap(TTL, on_timeout=ignore) as m:
            m.insert_or_update_many(keys)
            compare(record, f"{call}, {label(size)} keys", loop_of(statement, m), order, peer)


@pytest.mark.parametrize(
    "options", [{"driver": "manual"}, {"driver": "asyncio"}, {"index": "scan"}]
)
def bench_options(record, options):
    async def main():
        [(name, value)] = options.items()
        order = shuffled(names(100_000))
        compare(
            record, f"Heartbeat, `{name}={value!r}`", ours(**options), order, locked_cachetools()
        )

    asyncio.run(main())


def bench_traces(record):
    if not (folder := os.environ.get("TIMEOUTMAP_TRACES")):
        pytest.skip("TIMEOUTMAP_TRACES doesn't name a folder of heartbeat traces")
    with Path(folder, "irc_ubuntu_minutes.csv").open(newline="") as file:
        order = [row["key"] for row in csv.DictReader(file)]
    compare(record, "Heartbeat, a recorded chat's keys", ours(), order, locked_cachetools())


def bench_mixed_timeouts(record):
    keys = names(100_000)
    with TimeoutMap(TTL) as m:
        for number, key in enumerate(keys):
            m.insert_or_update(key, timeout=60 + number % 1000)
        run = loop_of("m.insert_or_update(key)", m)
        compare(record, "Heartbeat, mixed timeouts", run, shuffled(keys), locked_cachetools())


def bench_general_path(record):
    with TimeoutMap(TTL, on_timeout=ignore) as m:

        def run(keys):
            for key in keys:
                m.insert_or_update(key, seen_at=datetime.now(UTC))

        order = shuffled(names(1000), SAMPLE)
        compare(record, "Heartbeat with `seen_at`", run, order, locked_cachetools())


@pytest.mark.parametrize("who", [US, PEER])
def bench_steady_run(record, who):
    keys = names(100_000)
    with TimeoutMap(2, on_timeout=ignore) as m:
        beat = loop_of("m.insert_or_update(key)", m) if who == US else locked_cachetools()
        began, cpu = time.monotonic(), time.process_time()
        for tick in range(500):
            beat(keys[tick % 50 * 2000 : (tick % 50 + 1) * 2000])
            time.sleep(max(began + tick / 100 - time.monotonic(), 0))
        record(
            "A steady run, CPU per heartbeat", who, (time.process_time() - cpu) / 1e6 * 1e9, "ns"
        )
        assert m.stats().timeouts == 0
