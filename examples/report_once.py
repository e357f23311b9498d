"""Three workers declare the same report, and each slot is run by exactly one of them."""

import multiprocessing
import os
import tempfile
import time

from timeoutmap.schedule import Scheduler, current_run, every


def build_report(to):
    # `key` is the same on every attempt at a slot, so a mail service can drop a repeat by it.
    print(f"{current_run().key} sent to {to} by process {os.getpid()}", flush=True)


def worker(store):
    with Scheduler(store=store) as jobs:
        jobs.add("report", every(seconds=1).limit(3), build_report, params={"to": "ops"})
        while jobs.get("report").next_run:  # a real worker calls jobs.wait()
            time.sleep(0.1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(3) as pool:
        pool.map(worker, [f"sqlite:///{folder}/jobs.db"] * 3, chunksize=1)
