"""How long a scheduler lives, and that no claim outlives whoever was to carry it out."""

import asyncio
import contextlib
import gc
import sqlite3
import threading
import weakref

import pytest
from support import our_threads, wait_until

from timeoutmap import Closed, IncompatibleStore
from timeoutmap._stores.sqlite import SQLiteStore
from timeoutmap.schedule import Scheduler, every, once


@pytest.mark.parametrize("stored", [False, True])
def test_a_started_scheduler_needs_no_reference_until_it_is_closed(sqlite_url, stored):
    before, ticks = our_threads(), []
    jobs = Scheduler(store=sqlite_url if stored else None).start()
    jobs.add("a", every(0.01), lambda: ticks.append(0))
    alive = weakref.ref(jobs)
    del jobs
    gc.collect()
    ticks.clear()
    wait_until(lambda: len(ticks) > 3, 10)
    alive().close(10)
    wait_until(lambda: (gc.collect(), alive() is None)[1], 10)
    assert our_threads() <= before


def test_a_claim_whose_caller_was_cancelled_is_given_back(sqlite_url, monkeypatch):
    ran, claiming, cancelled = [], threading.Event(), threading.Event()
    jobs = Scheduler(store=sqlite_url, driver="manual")
    claim = jobs._stored.leases.claim

    def slow_claim(*args):
        claiming.set()
        cancelled.wait(10)
        return claim(*args)

    async def main():
        pending = asyncio.create_task(jobs.arun_pending())
        await asyncio.to_thread(claiming.wait, 10)
        pending.cancel()
        await asyncio.wait([pending])
        cancelled.set()

    jobs.add("a", once(0), lambda: ran.append(0))
    wait_until(lambda: jobs.get("a").overdue > 0.002)
    monkeypatch.setattr(jobs._stored.leases, "claim", slow_claim)
    asyncio.run(main())
    wait_until(jobs.run_pending, 5)
    jobs.close(5)
    assert ran == [0]


def test_a_coroutine_is_cancelled_when_its_lease_ends_though_the_store_hangs(
    sqlite_url, monkeypatch
):
    answer = threading.Event()

    async def main():
        jobs, outcome = Scheduler(store=sqlite_url, driver="asyncio", lease=0.5), []

        async def task():
            monkeypatch.setattr(jobs._stored.leases, "keep", lambda: answer.wait(10))
            try:
                await asyncio.sleep(5)
            except asyncio.CancelledError:
                outcome.append("cancelled")
                raise
            finally:
                monkeypatch.undo()
                answer.set()

        jobs.add("a", once(0), task)
        while not answer.is_set():
            await jobs.arun_pending()
        await jobs.aclose()
        return outcome

    assert asyncio.run(main()) == ["cancelled"]


@pytest.mark.parametrize("call", ["arun_pending", "__aenter__"])
def test_close_does_not_wait_for_a_run_whose_loop_has_closed(caplog, call):
    loop, began = asyncio.new_event_loop(), asyncio.Event()
    loop.set_exception_handler(lambda *_: None)  # the task is left pending on purpose

    async def hang():
        began.set()
        await asyncio.Event().wait()

    jobs = Scheduler(driver="asyncio")
    jobs.add("a", once(0), hang)
    pending = loop.create_task(getattr(jobs, call)())
    loop.run_until_complete(began.wait())
    loop.close()
    jobs.close(2)
    assert (jobs.stats().running, jobs.get("a").running) == (0, False)
    assert "abandoned" in jobs.get("a").last_error
    pending.get_coro().close()
    assert not caplog.records


def test_making_and_closing_on_a_loop_do_not_wait_for_the_store(sqlite_url, monkeypatch):
    run, answer, unanswered = SQLiteStore.run, threading.Event(), []

    def frozen(*args):
        unanswered.append(0)
        assert answer.wait(5)
        return run(*args)

    async def main():
        jobs = Scheduler(store=sqlite_url, driver="asyncio").start()
        wait_until(lambda: unanswered)
        with monkeypatch.context() as patch:
            patch.setattr(jobs._stored.link, "ask", lambda *_: pytest.fail("close waits"))
            jobs.close()
        answer.set()

    before = our_threads()
    monkeypatch.setattr(SQLiteStore, "run", frozen)
    asyncio.run(main())
    wait_until(lambda: our_threads() <= before)


@pytest.mark.parametrize("on_loop", [True, False])
def test_async_with_refuses_a_store_that_does_not_fit(sqlite_url, on_loop):
    with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db:
        db.execute("CREATE TABLE theirs (x)")
        db.execute("PRAGMA user_version = 99")
    before = our_threads()
    made = None if on_loop else Scheduler(store=sqlite_url, driver="asyncio")

    async def main():
        jobs = made or Scheduler(store=sqlite_url, driver="asyncio")
        with pytest.raises(IncompatibleStore):
            await jobs.__aenter__()
        with pytest.raises(Closed):
            jobs.start()

    asyncio.run(main())
    assert our_threads() <= before
    with pytest.raises(IncompatibleStore):
        Scheduler(store=sqlite_url)


def test_ctrl_c_at_the_end_of_a_run_does_not_hang_close(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    jobs = Scheduler(driver="manual")
    jobs.add("a", once(0), int)
    monkeypatch.setattr(jobs._memory, "settle", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jobs.run_pending()
    jobs.close(2)
    assert not jobs.get("a").running
