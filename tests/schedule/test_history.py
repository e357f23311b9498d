"""Runs by hand, and the history of attempts, in memory and on each store."""

from dataclasses import astuple

import pytest
from support import at

from timeoutmap.schedule import Retry, UnknownJob, current_run, every, once


def test_a_run_by_hand_moves_no_slot_and_requests_merge(jobs, clock, log):
    jobs.add("a", every(10).limit(2), log)
    for _ in range(2):
        clock.jump(2)
        jobs.run_now("a")
    clock.advance(0)
    assert (log, jobs.get("a").next_run, jobs.get("a").runs) == ([2], at(10), 0)
    clock.advance(46)
    jobs.run_now("a")
    clock.advance(0)
    assert log == [2, 10, 20, 50]


def test_a_run_by_hand_has_a_key_of_its_own(jobs, clock):
    keys = []
    jobs.add("a", every(10), lambda: keys.append(current_run().key))
    clock.advance(10)
    for _ in range(2):
        jobs.run_now("a")
        clock.advance(0)
    assert len(set(keys)) == 3


def test_a_run_by_hand_and_its_retries_ignore_a_pause(jobs, clock):
    jobs.add("a", every(10), lambda: 1 / 0, retry=Retry(2, delay=30))
    clock.advance(11)
    jobs.pause("a")
    assert jobs.run_now("a").paused
    clock.advance(100)
    tries = [(each.slot, each.attempt, each.manual) for each in jobs.history("a")]
    assert tries == [(at(11), 2, True), (at(11), 1, True), (at(10), 1, False)]


def test_a_run_by_hand_waits_for_the_run_in_progress(make, job_store, clock, log):
    def ask():
        second.run_now("a")
        log.append(second.run_pending())

    first, second = make(job_store), make(job_store)
    second.task("t")(log)
    first.add("a", every(10), "t")
    clock.jump(10)
    first.task("t")(lambda: (ask(), first.unschedule("a")))
    assert (first.run_pending(), second.run_pending(), log) == (1, 1, [0, 10])


def test_history_has_the_last_twenty_attempts(jobs, clock):
    def task():
        clock.jump(2)
        if current_run().attempt == 1:
            raise OSError("no")

    jobs.add("a", every(60), task, retry=Retry(2, delay=5))
    assert jobs.history("a") == []
    clock.advance(70)
    assert list(map(astuple, jobs.history("a"))) == [
        (at(60), 2, at(67), at(69), None, False),
        (at(60), 1, at(60), at(62), "OSError: no", False),
    ]
    clock.advance(720)
    assert (len(jobs.history("a", 99)), jobs.history("a", 1)[0].slot) == (20, at(780))
    assert jobs.add("a", every(7), task).history == jobs.history("a")


def test_a_run_starts_when_its_task_is_called(jobs, clock):
    jobs.add("a", once(1), lambda: clock.jump(3))
    jobs.add("b", once(2), lambda: None)
    clock.jump(2)
    jobs.run_pending()
    assert jobs.history("b")[0].started == at(5)


def test_mistakes(jobs):
    for call in jobs.run_now, jobs.history:
        with pytest.raises(UnknownJob):
            call("a")
    with pytest.raises(ValueError, match="limit"):
        jobs.history("a", -1)


def test_no_password_reaches_the_log_or_the_history(make, clock, caplog):
    url, jobs = "db://me:hunter2@host", make(None).start()

    def connect():
        raise OSError(f"no route to {url}")

    jobs.add("a", every(10), connect)
    clock.advance(10)
    assert jobs.history("a")[0].error == "OSError: no route to db://me:***@host"
    assert "OSError: no route to db://me:***@host" in caplog.text
    assert "hunter2" not in caplog.text
