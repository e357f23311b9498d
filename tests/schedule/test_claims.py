"""A scheduler claims only what it can start, and one job's crashes cost no other its slot."""

import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, python, wait_until

from timeoutmap import TimeoutMapError
from timeoutmap.schedule import Scheduler, current_run, every, once


def add_many(jobs, count, task="work"):
    for number in range(count):
        jobs.add(f"{task} {number}", once(0), task)


def test_a_worker_with_a_small_executor_leaves_the_rest_to_another(job_store, stack):
    release, firsts, seconds = threading.Event(), [], []
    pool = stack.enter_context(ThreadPoolExecutor(4))
    first = stack.enter_context(Scheduler(store=job_store, executor=pool))
    stack.callback(release.set)
    add_many(first, 160)
    first.task("work")(lambda: (firsts.append(0), release.wait()))
    wait_until(lambda: len(firsts) == 4)
    assert first.stats().running == 4
    stack.enter_context(Scheduler(store=job_store)).task("work")(lambda: seconds.append(0))
    wait_until(lambda: len(seconds) == 156)


@pytest.mark.parametrize("driver", ["thread", "manual", "asyncio", "manual clock"])
def test_no_more_than_max_running_are_claimed_and_all_are_run(place, driver, clock):
    counts = []
    options = {"clock": clock} if driver == "manual clock" else {"driver": driver}
    jobs = Scheduler(store=place, max_running=3, **options)
    jobs.task("work")(lambda: counts.append(jobs.stats().running))
    add_many(jobs, 20)
    for number in range(20):
        jobs.add(f"local {number}", once(0), "work", singleton=False)

    async def main():
        async with asyncio.timeout(PATIENCE), jobs:
            while len(counts) < 40:
                await asyncio.sleep(0.005)

    if driver == "asyncio":
        asyncio.run(main())
    else:
        with jobs:
            clock.advance(1)
            wait_until(lambda: (driver == "manual" and jobs.run_pending(), len(counts) == 40)[1])
    assert len(counts) == 40
    assert max(counts) <= 3


@pytest.mark.parametrize("stored", [False, True])
def test_a_full_scheduler_lets_a_manual_clock_move_on(make, sqlite_url, clock, log, stored):
    async def main():
        async with make(sqlite_url if stored else None, driver="asyncio", max_running=2) as jobs:
            jobs.task("work")(log)
            add_many(jobs, 5)
            clock.advance(5)
            assert jobs.stats().running == 2
            await jobs.aflush()
            assert len(log) == 5

    asyncio.run(main())


def test_the_default_is_a_thousand(make, clock):
    jobs, counts = make(None), []
    jobs.task("work")(lambda: counts.append(jobs.stats().running))
    add_many(jobs, 1100)
    jobs.start()
    clock.advance(1)
    assert (len(counts), max(counts)) == (1100, 1000)


def test_jobs_that_are_always_due_take_turns(make, place, clock):
    jobs, ran = make(place, max_running=1), []

    def work():
        ran.append(current_run().job_id)
        if len(ran) < 12:
            clock.jump(2)

    for id in "abc":
        jobs.add(id, every(1), work)
    jobs.start()
    clock.advance(1)
    assert min(map(ran[:12].count, "abc")) >= 3


def test_a_stored_claim_is_given_back_if_a_local_job_took_the_room(
    make, sqlite_url, monkeypatch, log
):
    def overtaken(*args):
        found = claim(*args)
        jobs._dispatcher.poll()
        return found

    jobs = make(sqlite_url, max_running=1).start()
    jobs.add("stored", once(0), log)
    jobs.add("local", once(0), int, singleton=False)
    claim = jobs._stored.leases.claim
    monkeypatch.setattr(jobs._stored.leases, "claim", overtaken)
    jobs._stored.keep_up()
    assert jobs.stats().running == 1
    jobs.flush()
    jobs.run_pending()
    assert (log, [each.attempt for each in jobs.history("stored")]) == ([0], [1])


def test_an_abandoned_run_does_not_count(place, stack):
    release, ran = threading.Event(), threading.Event()
    stack.callback(release.set)
    with Scheduler(store=place, max_running=1, on_error=lambda *_: None) as jobs:
        jobs.add("hangs", once(0), release.wait, max_duration=0.05)
        wait_until(lambda: jobs.get("hangs").runs)
        jobs.add("next", once(0), ran.set)
        assert ran.wait(PATIENCE)


@pytest.mark.parametrize("wrong", [0, -1, 2.5, "4", True])
def test_a_wrong_max_running_is_named_and_opens_no_store(tmp_path, wrong):
    with pytest.raises(TimeoutMapError, match=f"max_running must be .*, not {wrong!r}"):
        Scheduler(store=f"sqlite:///{tmp_path}/new.db", max_running=wrong)
    assert not (tmp_path / "new.db").exists()


WORKER = """
    import os, sys, time
    from concurrent.futures import ThreadPoolExecutor
    from timeoutmap.schedule import Scheduler, current_run
    threads = int(sys.argv[2])
    pool = ThreadPoolExecutor(threads) if threads else None
    jobs = Scheduler(store=sys.argv[1], lease=1, executor=pool)
    jobs.task("kill")(lambda: (time.sleep(0.02), os._exit(1)))
    @jobs.task("mail")
    def mail():
        time.sleep(0.08)
        os.write(1, f"{current_run().job_id}\\n".encode())
    with jobs:
        while not all(job.last_error for job in jobs.jobs()):
            time.sleep(0.05)
"""


@pytest.mark.parametrize("threads", [0, 2])
def test_mails_beside_a_job_that_kills_its_process_are_all_sent(sqlite_url, threads):
    sent, codes = set(), []
    with Scheduler(store=sqlite_url, driver="manual") as jobs:
        jobs.add("killer", once(0), "kill")
        add_many(jobs, 20, "mail")
        for _ in range(5):
            command = python(WORKER, sqlite_url, threads)
            done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
            sent.update(done.stdout.splitlines())
            codes.append(done.returncode)
        assert (len(sent), codes) == (20, [1, 1, 1, 1, 0])
        assert [(job.id, "died" in job.last_error) for job in jobs.jobs()] == [("killer", True)]


@pytest.fixture
def claim_after(make, job_store, clock):
    """Make jobs that have seen so many deaths. Return a function that claims, and runs nothing."""

    def prepare(**deaths):
        jobs = make(job_store, lease=10)
        jobs.task("work")(int)

        def die(id, state, now_us):
            for _ in range(deaths[id]):
                state.claim(now_us, "dead", now_us)
            return state

        for id in deaths:
            jobs.add(id, once(0), "work")
            jobs._stored.change(id, die)
            clock.jump(0.01)

        def claim(after):
            clock.jump(after)
            jobs._stored.leases.keep()
            batches = [jobs._stored.leases.claim(None, True)[0] for _ in range(5)]
            return "".join(each.job_id for batch in batches for each in batch)

        return claim

    return prepare


@pytest.mark.parametrize(
    ("deaths", "turns"),
    [
        ({"a": 1, "b": 1, "c": 0}, ["abc", "", ""]),
        ({"a": 2, "b": 2, "c": 0}, ["ac", "", "b"]),
        ({"a": 2, "b": 1}, ["a", "", "b"]),
        ({"a": 3, "b": 0}, ["a", "", "b"]),
        ({"a": 0, "b": 3, "c": 0}, ["a", "", "b"]),
    ],
)
def test_a_slot_that_has_seen_deaths_waits_for_a_lease_at_most(claim_after, deaths, turns):
    claim = claim_after(**deaths)
    assert [claim(after) for after in (0, 6, 5)] == turns
