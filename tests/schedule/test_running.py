"""Jobs under real threads, loops, processes and failing stores."""

import asyncio
import collections
import contextlib
import os
import signal
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import PostgresServer
from support import PATIENCE, our_threads, outlast, python, running, wait_until

from timeoutmap import StoreUnavailable, TimeoutMapError
from timeoutmap.schedule import Scheduler, current_run, every, once


def test_hung_and_failing_jobs_do_not_stop_the_others():
    before, release, ticks, hung = our_threads(), threading.Event(), [], []
    with Scheduler(on_error=lambda *_: None) as jobs:
        for number in range(50):
            jobs.add(str(number), every(0.01), lambda: (hung.append(0), release.wait()))
        jobs.add("failing", every(0.01), lambda: 1 / 0)
        wait_until(lambda: len(hung) == 50)
        jobs.add("good", every(0.01), lambda: ticks.append(0))
        wait_until(lambda: len(ticks) > 5)
        assert (len(hung), jobs.get("0").running) == (50, True)
        release.set()
    assert jobs.get("failing").last_error == "ZeroDivisionError: division by zero"
    assert our_threads() <= before


@pytest.mark.parametrize("call", ["pause", "remove"])
@pytest.mark.parametrize("where", ["memory", "elsewhere"])
def test_a_run_that_waits_for_a_worker_heeds_a_pause_or_a_removal(sqlite_url, stack, where, call):
    store, release, runs = None if where == "memory" else sqlite_url, threading.Event(), []
    pool = stack.enter_context(ThreadPoolExecutor(1))
    jobs = stack.enter_context(Scheduler(store=store, executor=pool))
    stack.callback(release.set)
    pool.submit(release.wait)
    jobs.add("a", once(0), lambda: runs.append(0))
    wait_until(lambda: jobs.stats().running)
    [waiting] = jobs._runs._sources
    getattr(stack.enter_context(Scheduler(store=store)) if store else jobs, call)("a")
    wait_until(lambda: waiting.check() or not store)
    release.set()
    jobs.flush()
    assert runs == []
    if call == "pause":
        jobs.resume("a")
        wait_until(lambda: runs)


def test_runs_overlap_when_asked():
    barrier, met = threading.Barrier(3, timeout=PATIENCE), []
    with Scheduler() as jobs:
        jobs.add("a", every(0.01).limit(3), lambda: met.append(barrier.wait()), overlap=True)
        wait_until(lambda: len(met) == 3)


def test_wait_ends_when_a_task_closes_the_scheduler(sqlite_url):
    before, jobs = our_threads(), Scheduler(store=sqlite_url)
    jobs.add("a", once(0), jobs.close)
    jobs.wait()
    wait_until(lambda: our_threads() <= before)
    assert (jobs.get("a").runs, jobs.get("a").running) == (1, False)


def test_the_manual_driver_runs_jobs_only_in_the_caller(job_store):
    threads = []
    with Scheduler(store=job_store, driver="manual") as jobs:
        jobs.add("a", every(0.01).limit(2), lambda: threads.append(threading.current_thread()))
        wait_until(lambda: jobs.run_pending() and len(threads) == 2)
    assert (threads, jobs.get("a").running) == ([threading.current_thread()] * 2, False)


@pytest.mark.parametrize("stored", [False, True])
def test_a_coroutine_is_cancelled_at_its_max_duration(sqlite_url, stored):
    async def main():
        began, errors = asyncio.Event(), []

        async def hang():
            began.set()
            await asyncio.Event().wait()

        options = {
            "store": sqlite_url if stored else None,
            "on_error": lambda e, _: errors.append(e),
        }
        async with asyncio.timeout(PATIENCE), Scheduler(driver="asyncio", **options) as jobs:
            jobs.add("a", once(0), hang, max_duration=0.05)
            await began.wait()
        assert [type(error) for error in errors] == [TimeoutError]
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_coroutines_on_a_manual_clock(manual_clock, sqlite_url):
    async def main():
        slots = []

        async def note():
            await asyncio.sleep(0)
            slots.append(current_run().slot)

        with pytest.raises(TypeError, match='driver="asyncio"'):
            Scheduler().add("a", every(1), note)
        jobs = Scheduler(driver="asyncio", clock=manual_clock, store=sqlite_url)
        jobs.add("a", every(10), note, catch_up="all")
        manual_clock.jump(10)
        assert await jobs.arun_pending() == 1
        async with jobs:
            manual_clock.advance(30)
            await jobs.aflush()
            assert len(slots) == 4

    asyncio.run(main())


WORKER = """
    import os, signal, sys
    from timeoutmap.schedule import Scheduler, current_run, every
    def say(what):
        os.write(1, f"{what} {current_run().slot.timestamp():.1f} {os.getpid()}\\n".encode())
    def work():
        say("began")
        fault = {3: 9, 6: 19}.get(jobs.get("a").runs)
        if fault and current_run().attempt == 1:
            say(f"signal-{fault}")
            signal.raise_signal(fault)
        say("cancelled" if current_run().cancelled else "finished")
    with Scheduler(store=sys.argv[1], lease=1) as jobs:
        jobs.add("a", every(0.1).limit(15), work, catch_up="all")
        jobs.wait()
"""


def test_four_workers_with_one_killed_and_one_frozen(job_store, stack, tmp_path):
    def heard(what):
        lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
        return [(float(slot), int(pid)) for word, slot, pid in lines if word == what]

    log = stack.enter_context((tmp_path / "log").open("a"))
    for _ in range(4):
        stack.enter_context(running(python(WORKER, job_store), stdout=log))
    wait_until(lambda: len(heard("finished")) >= 8)
    os.kill(heard("signal-19")[0][1], signal.SIGCONT)
    wait_until(lambda: heard("cancelled") and len(heard("finished")) == 15)
    slots = [slot for slot, _ in heard("finished")]
    assert slots == pytest.approx([slots[0] + n / 10 for n in range(15)], abs=0.01, rel=0)
    begun = collections.Counter(slot for slot, _ in heard("began"))
    assert [slot for slot in slots if begun[slot] > 1] == [slots[2], slots[5]]


def test_a_slot_that_kills_its_workers_is_given_up(sqlite_url):
    program = """
        import os, sys
        from timeoutmap.schedule import Scheduler
        jobs = Scheduler(store=sys.argv[1], lease=0.1)
        jobs.task("die")(lambda: os._exit(1))
        jobs.task("fine")(int)
        while not jobs.get("a").last_error:
            jobs.run_pending()
    """
    with Scheduler(store=sqlite_url, driver="manual") as jobs:
        jobs.add("a", once(0), "die")
        jobs.add("bystander", once(0.001), "fine")
        codes = [subprocess.run(python(program, sqlite_url)).returncode for _ in range(5)]
        assert (codes, "died" in jobs.get("a").last_error) == ([1, 1, 1, 1, 0], True)
        jobs.task("fine")(int)
        wait_until(lambda: (jobs.run_pending(), jobs.get("bystander") is None)[1])


def test_a_start_with_an_earlier_clock_takes_over_a_killed_workers_run(job_store):
    program = """
        import os, sys
        from datetime import UTC, datetime, timedelta
        from timeoutmap.schedule import Scheduler, once
        from timeoutmap.testing import ManualClock
        clock = ManualClock(datetime.now(UTC).replace(microsecond=0) + timedelta(minutes=30))
        jobs = Scheduler(store=sys.argv[1], lease=0.2, clock=clock)
        jobs.task("work")(lambda: os._exit(9))
        jobs.add("a", once(0), "work")
        jobs.run_pending()
    """
    assert subprocess.run(python(program, job_store)).returncode == 9
    with Scheduler(store=job_store) as jobs:
        attempts = []
        jobs.task("work")(lambda: attempts.append(current_run().attempt))
        assert wait_until(lambda: attempts, 10) == [2]


def test_a_long_run_keeps_its_lease_and_another_process_changes_jobs(job_store):
    attempts = []

    def slow():
        outlast(2)
        attempts.append((current_run().attempt, current_run().cancelled))

    with Scheduler(store=job_store, lease=1) as one, Scheduler(store=job_store, lease=1) as two:
        for jobs in one, two:
            jobs.task("slow")(slow)
        with Scheduler(store=job_store, driver="manual") as operator:
            operator.add("a", once(0), "slow")
            wait_until(lambda: operator.get("a") is None)
    assert attempts == [(1, False)]


@contextlib.contextmanager
def locked(url):
    with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.parametrize("engine", ["sqlite", "redis", "postgres"])
def test_an_outage_loses_no_job(engine, request, stack):
    if engine == "sqlite":
        outage = locked(url := request.getfixturevalue("sqlite_url"))
    else:
        own = engine == "redis" and request.getfixturevalue("own_redis")
        server = own or stack.enter_context(PostgresServer())
        url, outage = server.url, server.killed()
    slots, ticks, errors = [], [], []
    with Scheduler(store=url, lease=1, on_error=lambda error, _: errors.append(error)) as jobs:
        jobs.add("a", every(0.1), lambda: slots.append(current_run().slot), catch_up="all")
        jobs.add("local", every(0.01), lambda: ticks.append(0), singleton=False)
        wait_until(lambda: slots)
        with outage:
            wait_until(lambda: errors)
            ticks.clear()
            wait_until(lambda: ticks)
            count = len(slots)
        wait_until(lambda: len(slots) > count + 3)
    distinct = sorted(set(slots))
    assert (distinct[-1] - distinct[0]).total_seconds() == pytest.approx((len(distinct) - 1) / 10)
    assert {type(error) for error in errors} == {StoreUnavailable}


def test_a_frozen_postgres_is_an_outage(postgres_url):
    with Scheduler(store=postgres_url, driver="manual") as jobs:
        backend = jobs._stored.link.store._cursor.connection.info.backend_pid
        os.kill(backend, signal.SIGSTOP)
        try:
            with pytest.raises(StoreUnavailable, match="in time"):
                jobs.get("a")
        finally:
            os.kill(backend, signal.SIGCONT)
        assert jobs.get("a") is None


def test_a_locked_table_leaves_no_backend_waiting(postgres_url):
    import psycopg

    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with (
        Scheduler(store=postgres_url, driver="manual") as jobs,
        psycopg.connect(postgres_url) as db,
    ):
        db.execute("LOCK timeoutmap_record_v3")
        with pytest.raises(StoreUnavailable, match="in time"):
            jobs.get("a")
        wait_until(lambda: db.execute(waiting).fetchone() == (0,))


def test_a_database_without_an_encoding_takes_any_id(postgres_url):
    import psycopg

    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute("CREATE DATABASE raw ENCODING 'SQL_ASCII' TEMPLATE template0")
    with Scheduler(store=postgres_url.removesuffix("postgres") + "raw", driver="manual") as jobs:
        jobs.add("café", once(0), lambda: None)
        assert jobs.run_pending() == 1


def test_a_future_that_a_task_returns_is_its_outcome():
    async def fail():
        raise KeyError("inside")

    async def main():
        jobs = Scheduler(driver="asyncio", on_error=lambda *_: None)
        jobs.add("a", once(0), lambda: asyncio.gather(fail()))
        await jobs.arun_pending()
        await jobs.aclose()
        return jobs.get("a").last_error

    assert asyncio.run(main()) == "KeyError: 'inside'"


@pytest.mark.parametrize(
    "rest", ["hunter2/x@127.0.0.1/db", "hunter2%@127.0.0.1/db", "a@hunter2@127.0.0.1"]
)
def test_a_bad_postgres_url_shows_no_password(rest):
    with pytest.raises(TimeoutMapError, match="percent-encode") as caught:
        Scheduler(store=f"postgresql://me:{rest}")
    assert "hunter2" not in str(caught.value)


def test_close_waits_for_a_claim_that_is_under_way(sqlite_url, monkeypatch):
    ran, claiming, jobs = [], threading.Event(), Scheduler(store=sqlite_url)
    claim = jobs._stored.leases.claim

    def slow_claim(*args):
        claims, wait_seconds = claim(*args)
        if claims:  # holding up an earlier round would hold up `start` or `add`
            claiming.set()
            wait_until(lambda: jobs._runtime.closed)
            outlast(0.1)
        return claims, wait_seconds

    monkeypatch.setattr(jobs._stored.leases, "claim", slow_claim)
    jobs.start()
    jobs.add("a", once(0), lambda: ran.append(0))
    claiming.wait()
    jobs.close(PATIENCE)
    assert ran == [0]


def test_an_interrupted_run_pending_gives_its_slots_back(sqlite_url):
    ran = []

    async def main():
        began = asyncio.Event()

        async def task():
            began.set()
            await asyncio.Event().wait()

        jobs = Scheduler(store=sqlite_url, driver="asyncio")
        for id in "ab":
            jobs.add(id, once(0), "task")
        jobs.task("task")(task)
        outlast(0.01)
        pending = asyncio.create_task(jobs.arun_pending())
        await began.wait()
        pending.cancel()
        await asyncio.wait([pending])
        await jobs.aclose()

    asyncio.run(main())
    with Scheduler(store=sqlite_url) as jobs:
        jobs.task("task")(lambda: ran.append(current_run().job_id))
        wait_until(lambda: sorted(ran) == ["a", "b"], 10)


def test_max_duration_holds_in_arun_pending():
    async def main():
        jobs = Scheduler(driver="asyncio", on_error=lambda *_: None)
        jobs.add("a", once(0), lambda: asyncio.sleep(PATIENCE), max_duration=0.05)
        await asyncio.wait_for(jobs.arun_pending(), PATIENCE / 2)
        await jobs.aclose()
        return jobs.get("a").last_error

    assert "max_duration" in asyncio.run(main())


def test_a_locked_row_holds_up_only_its_job(postgres_url):
    import psycopg

    release, ticks = threading.Event(), []
    with Scheduler(store=postgres_url) as jobs, psycopg.connect(postgres_url) as operator:
        jobs.add("locked", once(0), release.wait)
        wait_until(lambda: jobs.get("locked").running)
        operator.execute("SELECT FROM timeoutmap_record_v3 WHERE id = 'locked' FOR UPDATE")
        release.set()
        jobs.add("other", every(0.02), lambda: ticks.append(0))
        wait_until(lambda: len(ticks) > 3)
        with pytest.raises(StoreUnavailable, match="locked"):
            jobs.pause("locked")
