"""Runs that outlast their `max_duration` or their lease, and a `close` that can't wait."""

import contextlib
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, at, run_python, wait_until

from timeoutmap.schedule import Scheduler, current_run, every, once


def test_a_hung_function_is_abandoned_ten_times_at_most(place, stack, errors, caplog):
    release, runs, ticks = threading.Event(), [], []
    stack.callback(release.set)
    with Scheduler(store=place, on_error=lambda error, _: errors.append(error)) as jobs:
        jobs.add(
            "a",
            every(0.01),
            lambda: (runs.append(current_run()), release.wait()),
            max_duration=0.02,
        )
        wait_until(lambda: len(errors) == 10)
        jobs.add("other", every(0.02), lambda: ticks.append(0))
        wait_until(lambda: len(ticks) > 8)
        assert (len(runs), runs[0].cancelled, jobs.get("a").running) == (10, True, False)
        assert {type(error) for error in errors} == {TimeoutError}
        assert caplog.text.count("begins no more") == 1
        assert all("abandoned" in each.error for each in jobs.history("a"))
        release.set()
        wait_until(lambda: jobs.history("a")[0].error is None)


def test_neither_close_nor_an_executor_nor_the_exit_waits_for_an_abandoned_run():
    program = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from timeoutmap.schedule import Scheduler, once
        began = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            with Scheduler(executor=pool, on_error=lambda e, _: print(type(e).__name__)) as jobs:
                hang = lambda: (began.set(), threading.Event().wait())
                jobs.add("a", once(0), hang, max_duration=0.1)
                began.wait()
    """
    assert run_python(program) == ["TimeoutError"]


def test_a_function_within_its_max_duration_may_fail_or_close(errors):
    jobs = Scheduler(on_error=lambda error, _: errors.append(type(error)))
    jobs.add("a", once(0), lambda: (jobs.close(), 1 / 0), max_duration=PATIENCE)
    jobs.wait()
    jobs.close()
    assert errors == [ZeroDivisionError]


@pytest.mark.parametrize(("looks", "slots"), [("never", [1]), ("later", [1]), ("at once", [1, 1])])
def test_a_lapsed_lease_repeats_only_a_run_that_was_told_to_stop(
    make, job_store, clock, log, looks, slots
):
    def task():
        log()
        if current_run().attempt == 1:
            clock.jump(100)
            jobs._dispatcher.poll()
            if looks == "later":
                with ThreadPoolExecutor(1) as pool:  # as the link's thread would
                    pool.submit(jobs._stored.leases.keep).result()
            assert looks == "never" or current_run().cancelled == (looks == "at once")

    jobs = make(job_store).start()
    jobs.add("a", once(1), task)
    clock.advance(1)
    clock.advance(100)
    assert (log, jobs.get("a").last_error, jobs.get("a").last_run) == (slots, None, at(1))
    assert [bool(each.error) for each in jobs.history("a")] == [False, True][: len(slots)]


def test_close_keeps_its_timeout_while_the_store_is_locked(sqlite_url, caplog):
    jobs = Scheduler(store=sqlite_url).start()
    jobs.add("a", every(0.01), int)
    with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db:
        db.execute("BEGIN IMMEDIATE")
        wait_until(lambda: caplog.records)
        began = time.monotonic()
        with pytest.raises(TimeoutError):
            jobs.close(0.1)
        assert time.monotonic() - began < 0.8
    jobs.close()
    assert "NoneType" not in caplog.text
