"""Mixed load on memory, SQLite, Redis and PostgreSQL, with random faults.

    python tests/soak.py [SECONDS]

Workers use a map, a presence, a watchdog and a scheduler, and record what they see. They are
killed and frozen, their links are cut and slowed, and the servers are frozen and restarted. Then
the record is checked: no event or alarm lost or early, each key's events in order, each slot
finished, and memory and threads flat.
"""

import collections
import contextlib
import json
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from relay import Relay
from servers import PostgresServer, RedisServer

from timeoutmap import Presence, StoreUnavailable, TimeoutMap
from timeoutmap.presence import StatusChanged
from timeoutmap.schedule import Scheduler, current_run, every
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.watchdog import Down, Health, Watchdog

TIMEOUT, PERIOD, LEASE = 2, 0.5, 2
HEALTHY = [f"healthy-{number}" for number in range(50)]


def work(folder, store):
    """Beat at random until told to stop, then wait for the map to empty."""
    logging.disable()  # outages are expected
    out = os.open(folder / "record", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(*fields):
        os.write(out, json.dumps(fields).encode() + b"\n")

    def handle(event):
        id = event.id or time.monotonic_ns()
        logged = event.id / 1e6 if event.id else time.time()
        note("event", id, type(event).__name__, event.key, logged - event.last_seen.timestamp())

    def job():
        run = current_run()
        time.sleep(0.05)
        if not run.cancelled:
            note("slot", round(run.slot.timestamp() / PERIOD), run.attempt)

    def see_status(event):
        if isinstance(event, StatusChanged):
            note("status", os.getpid(), time.time(), event.user, event.previous, event.status)

    def see_health(event):
        seen = event.last_seen.timestamp()
        note("health", os.getpid(), time.time(), event.key, isinstance(event, Down), seen)

    def page(event):
        note("paged", event.key, event.last_seen.timestamp())

    def problem(error, event):
        if not isinstance(error, StoreUnavailable):
            note("error", repr(error), repr(event))

    if store:
        options = {"name": "soak", "pauses": "forgive", "lease": LEASE, "on_error": problem}
        m = SharedTimeoutMap(TIMEOUT, store=store, **options)
        patiently(lambda: m.subscribe(handle, group="soak"))
    else:
        m = TimeoutMap(TIMEOUT, on_error=problem)
        m.subscribe(handle)
    shared = {"store": store or None, "lease": LEASE, "on_error": problem}
    chat = Presence(TIMEOUT, away_after=None, linger=0, remember=TIMEOUT, name="chat", **shared)
    chat.subscribe(see_status, initial=True)
    fleet = Watchdog(TIMEOUT, name="fleet", **shared)
    fleet.subscribe(see_health, initial=True, group=None)
    patiently(lambda: fleet.on_alarm(page, group="pager" if store else None))
    jobs = Scheduler(**shared)
    patiently(lambda: jobs.add("job", every(PERIOD), job, catch_up="all"))
    dice, next_sample = random.Random(), 0

    # These wait for the store, which would be true silence if the heartbeats waited behind them.
    def ask():
        while not (folder / "stop").exists():
            with contextlib.suppress(StoreUnavailable):
                key, value = random_item(dice)
                m[key] = value
                dice.choice([m.touch, m.remove, m.get, int, int, int])(dice.randrange(300))
            time.sleep(0.02)

    with m, chat, fleet, jobs, ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        while not (folder / "stop").exists():
            m.insert_or_update_many(HEALTHY)
            for _ in range(4):
                m.insert_or_update(*random_item(dice))
            for key in *HEALTHY[:5], dice.randrange(100):
                fleet.heartbeat(key)
                chat.heartbeat(key, device=os.getpid())
            user, room = dice.randrange(100), dice.randrange(5)
            dice.choice([chat.join, chat.leave, chat.typing])(room, user, device=os.getpid())
            chat.disconnect(dice.randrange(1000), device=os.getpid())
            if time.monotonic() > next_sample:
                next_sample = time.monotonic() + 1
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                note("sample", os.getpid(), peak, threading.active_count())
            time.sleep(0.02)
        note("stopping", time.monotonic_ns() if not store else time.time() * 1e6)
        note("quiet", time.time())
        asking.result()
        while patiently(lambda: len(m) or chat.users() or fleet.watched(Health.UP)):
            time.sleep(0.1)
        time.sleep(LEASE)  # whoever holds the group by now hears the last events
        for each in m, chat, fleet:
            patiently(each.flush)
        stats = patiently(m.stats)
        note("total", stats.joins + stats.timeouts + stats.removals)


def random_item(dice):
    return int(dice.paretovariate(0.3)) % 50_000, "x" * dice.randrange(200)


def patiently(call):
    while True:
        with contextlib.suppress(StoreUnavailable):
            return call()
        time.sleep(0.1)


def torment(folder, store, seconds, server=None):
    """Run workers and hurt them. The first is only ever frozen, so that a leak can show."""

    def start(number):
        url = links[number].url if server else store
        return subprocess.Popen([sys.executable, __file__, "work", folder, url])

    folder.mkdir()
    dice, faults, ends = random.Random(), collections.Counter(), time.monotonic() + seconds
    stack = contextlib.ExitStack()
    links = [stack.enter_context(Relay(store)) for _ in range(3 if server else 0)]
    workers = [start(number) for number in range(3 if store else 1)]
    try:
        while time.sleep(dice.uniform(3, 8)) or time.monotonic() < ends:
            kinds = ["freeze"] + ["kill"] * bool(store)
            kinds += ["frozen", "killed", "partition", "slow"] * bool(server)
            faults[fault := dice.choice(kinds)] += 1
            if fault == "freeze":
                (victim := dice.choice(workers)).send_signal(signal.SIGSTOP)
                time.sleep(dice.uniform(0.5, 2 * TIMEOUT))
                victim.send_signal(signal.SIGCONT)
            elif fault == "kill":
                workers[number := dice.choice([1, 2])].kill()
                workers[number].wait()
                workers[number] = start(number)
            elif fault == "partition":
                with dice.choice(links).held(dice.choice(["requests", "replies"])):
                    time.sleep(dice.uniform(0.5, 2 * TIMEOUT))
            elif fault == "slow":
                (link := dice.choice(links)).latency = dice.uniform(0.01, 0.1)
                time.sleep(2 * TIMEOUT)
                link.latency = 0
            else:
                with getattr(server, fault)():
                    time.sleep(dice.uniform(0.5, 2 * TIMEOUT))
        (folder / "stop").touch()
        assert [worker.wait(120) for worker in workers] == [0] * len(workers), "a worker failed"
    finally:
        for worker in workers:
            worker.kill()
        stack.close()
    return check(folder, workers[0].pid, faults)


def check(folder, steady, faults):
    record = collections.defaultdict(list)
    for kind, *fields in map(json.loads, (folder / "record").read_text().splitlines()):
        record[kind].append(fields)
    assert record["error"] == [], record["error"][:3]

    events, present = {id: rest for id, *rest in record["event"]}, set()
    assert len(events) == max(record["total"])[0], "events were lost"
    for id, (kind, key, silence) in sorted(events.items()):
        assert (kind == "Joined") == (key not in present), f"{key} doesn't alternate at {id}"
        present ^= {key}
        if kind == "TimeOut":
            assert silence >= TIMEOUT, f"{key} timed out early"
            assert key not in HEALTHY or id > min(record["stopping"])[0], f"{key} timed out"
    assert not present, "keys never left"

    statuses, alarms = check_presence(record, steady), check_watchdog(record, steady)

    slots = collections.Counter(slot for slot, _ in record["slot"])
    assert len(slots) == max(slots) - min(slots) + 1, "a slot never finished"
    assert len(set(map(tuple, record["slot"]))) == slots.total(), "an attempt was claimed twice"
    # Only a fault between a run's end and the storing of its outcome can repeat a slot.
    repeats = slots.total() - len(slots)
    assert repeats <= faults.total(), "slots were repeated without cause"

    samples = [sample for pid, *sample in record["sample"] if pid == steady]
    (early, _), (late, _) = samples[len(samples) // 3], samples[-1]
    threads = max(count for _, count in samples)
    assert late < 1.15 * early, f"peak memory grew from {early} to {late}"
    assert sorted(count for _, count in samples[-20:])[10] < 50, "threads pile up"
    return (
        f"{folder.name}: {len(events):,} events ({len(record['event']) - len(events)} repeats), "
        f"{statuses:,} changes of status, {alarms:,} alarms, "
        f"{len(slots):,} slots ({repeats} repeats), faults {dict(faults)}, "
        f"peak memory {late / early - 1:+.1%}, {threads} threads at most"
    )


def check_presence(record, steady):
    """Follow what the steady worker heard, and return how many changes that was."""
    changes, statuses = [rest for pid, *rest in record["status"] if pid == steady], {}
    for heard_at, user, previous, status in changes:
        assert previous == statuses.get(user, "offline"), f"{user} skipped a status"
        statuses[user] = status
        if user in HEALTHY and status == "offline":
            assert heard_at > min(record["quiet"])[0], f"{user} went offline"
    assert set(statuses.values()) == {"offline"}, "users never left"
    return len(changes)


def check_watchdog(record, steady):
    """Follow what the steady worker heard, and return how many alarms that was."""
    alarms, down = set(), {}
    for heard_at, key, is_down, seen in (rest for pid, *rest in record["health"] if pid == steady):
        assert is_down != down.get(key, False), f"{key} doesn't alternate"
        down[key] = is_down
        if is_down:
            alarms.add((key, seen))
            assert heard_at - seen >= TIMEOUT, f"{key} went down early"
            assert key not in HEALTHY or heard_at > min(record["quiet"])[0], f"{key} went down"
    assert all(down.values()), "keys never went down"
    assert alarms == set(map(tuple, record["paged"])), "the pager heard other alarms"
    return len(alarms)


def main(seconds=600):
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        root = Path(scratch)
        with (
            RedisServer(root, "--appendonly", "yes", "--appendfsync", "always") as redis,
            PostgresServer() as postgres,
        ):
            runs = [
                pool.submit(torment, root / "memory", "", seconds),
                pool.submit(torment, root / "sqlite", f"sqlite:///{root}/soak.db", seconds),
                pool.submit(torment, root / "redis", redis.url, seconds, redis),
                pool.submit(torment, root / "postgres", postgres.url, seconds, postgres),
            ]
            for run in runs:
                print(repr(run.exception()) if run.exception() else run.result(), flush=True)
    return any(run.exception() for run in runs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(Path(sys.argv[2]), sys.argv[3])
    else:
        sys.exit(main(*map(float, sys.argv[1:])))
