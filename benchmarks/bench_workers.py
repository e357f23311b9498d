"""What it costs to attach more processes to one store."""

import threading
import time

from report import US
from workers import in_processes

from timeoutmap.watchdog import Down, Watchdog

KEYS, TIMEOUT = 5000, 3


def watch(url, name):
    """Yield the CPU time that this process takes from before the first alarm to the last."""
    down, all_down = set(), threading.Event()

    def hear(event):
        if isinstance(event, Down):
            down.add(event.key)
            if len(down) == KEYS:
                all_down.set()

    with Watchdog(TIMEOUT, store=url, name=name, pauses="count") as dog:
        dog.subscribe(hear, group=None)
        yield
        dog.flush()
        began = time.process_time()
        assert not down, "the keys were not all there before the first went down"
        assert all_down.wait(60)
        yield time.process_time() - began


def seconds_of_cpu(url, processes):
    name = f"watched by {processes}"
    with in_processes(watch, [(url, name)] * processes) as step:
        with Watchdog(TIMEOUT, store=url, name=name, pauses="count") as dog:
            for key in range(KEYS):
                dog.heartbeat(key)
        return sum(step())


def bench_keys_that_go_down(record, postgresql_url):
    """One process decides each key, and all of them hear it. The server's time isn't counted."""
    measure = "CPU of 8 processes that hear 5k keys go down, on PostgreSQL"
    for who, processes in (US, 8), ("one process", 1):
        record(measure, who, seconds_of_cpu(postgresql_url, processes), "s")
