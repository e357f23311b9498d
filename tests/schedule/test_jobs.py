"""One suite for jobs in memory and on each store, on a manual clock."""

from contextlib import closing

import pytest
from support import PATIENCE, at, our_threads

from timeoutmap import Closed, DataLost, InvalidCall, TimeoutMapError
from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import Record, Swap
from timeoutmap.schedule import Retry, UnknownJob, cron, current_run, every, once


def test_nothing_runs_before_the_start(make, place, clock, log):
    jobs = make(place)
    jobs.add("a", every(10), log)
    clock.advance(15)
    assert (log, jobs.get("a").overdue) == ([], 5)
    assert (jobs.run_pending(), jobs.run_pending(), log) == (1, 0, [10])


def test_a_run_that_takes_time_causes_no_drift(jobs, clock, log):
    jobs.add("a", every(60), lambda: (log(), clock.jump(1)))
    clock.advance(6000)
    job = jobs.get("a")
    assert log == list(range(60, 6001, 60))
    assert (job.runs, job.missed, job.last_run, job.next_run) == (100, 0, at(6000), at(6060))


def test_a_run_knows_itself(jobs, clock):
    runs = []

    def task(to):
        runs.append((to, current_run()))

    hourly = cron("@hourly").in_zone("Asia/Tokyo")
    jobs.add("a", hourly, task, params={"to": "ops"}, headers={"trace": 7})
    clock.advance(3600)
    [(to, run)] = runs
    assert (to, run.job_id, run.attempt, run.headers) == ("ops", "a", 1, {"trace": 7})
    assert (run.slot.isoformat(), run.cancelled) == ("2026-03-01T22:00:00+09:00", False)
    assert run.key == "a@2026-03-01T13:00:00+00:00"
    with pytest.raises(InvalidCall):
        current_run()


@pytest.mark.parametrize(
    ("options", "slots", "missed"),
    [
        ({}, [50], 4),
        ({"catch_up": "all"}, [10, 20, 30, 40, 50], 0),
        ({"catch_up": "all", "grace": 25}, [30, 40, 50], 2),
        ({"grace": 4}, [], 5),
    ],
)
def test_catching_up(jobs, clock, log, options, slots, missed):
    jobs.add("a", every(10), log, **options)
    clock.jump(55)
    assert (jobs.run_pending(), log) == (len(slots), slots)
    assert (jobs.get("a").missed, jobs.get("a").next_run) == (missed, at(60))


def test_a_jump_of_ten_years_gives_one_run(jobs, clock, log):
    jobs.add("a", every(1), log)
    clock.jump(years := 10 * 365 * 86_400)
    clock.advance(0)
    assert (log, jobs.get("a").missed) == ([years], years - 1)


def test_catching_up_on_all_starves_no_other_job(jobs, clock):
    order = []
    jobs.add("behind", every(1), lambda: order.append("behind"), catch_up="all")
    jobs.add("other", once(50), lambda: order.append("other"))
    clock.jump(50)
    clock.advance(0)
    assert (len(order), order.index("other") < 3) == (51, True)


def test_retries_back_off(jobs, clock, errors):
    tries = []

    def fail():
        tries.append((clock.now(), current_run().attempt, current_run().key))
        raise OSError("no")

    jobs.add("a", once(0), fail, retry=Retry(attempts=4, delay=10, factor=3, max_delay=50))
    clock.advance(1000)
    assert [each[:2] for each in tries] == [(at(0), 1), (at(10), 2), (at(40), 3), (at(90), 4)]
    assert (len({each[2] for each in tries}), len(errors), errors[0][1].job_id) == (1, 4, "a")
    assert (jobs.get("a").last_error, jobs.get("a").runs) == ("OSError: no", 1)
    assert (jobs.stats().runs, jobs.stats().failures) == (4, 4)


def test_a_function_past_its_max_duration_sees_cancelled(jobs, clock):
    seen = []

    def slow():
        for _ in range(2):
            clock.jump(3)
            seen.append(current_run().cancelled)

    jobs.add("a", once(1), slow, max_duration=5)
    clock.advance(1)
    assert seen == [False, True]
    assert "max_duration" in jobs.get("a").last_error


def test_a_pause_skips_its_slots_and_survives_a_new_declaration(jobs, clock, log):
    jobs.add("a", every(10), log)
    jobs.pause("a")
    clock.advance(25)
    assert jobs.add("a", every(20), log).paused
    clock.advance(30)
    assert jobs.resume("a").next_run == at(60)
    clock.advance(5)
    assert (log, jobs.get("a").missed) == ([60], 0)


def test_declaring_again(jobs, clock, log):
    schedule = every(10).starting(5).limit(2)
    jobs.add("a", schedule, log)
    clock.advance(7)
    assert jobs.add("a", schedule, log, params={"new": 1}).next_run == at(15)
    clock.advance(100)
    assert (jobs.add("a", schedule, log, params={"new": 1}).next_run, log) == (None, [5, 15])
    assert jobs.add("a", every(10), log).next_run == at(110)


def test_an_edit_outlives_an_unchanged_declaration(jobs, log):
    jobs.add("a", every(10), log)
    jobs.update("a", schedule=every(7), params={"x": 1})
    job = jobs.add("a", every(10), log)
    assert (job.schedule, job.params) == (every(7), {"x": 1})
    assert jobs.add("a", every(20), log).params == {}


def test_once(jobs, clock, log):
    jobs.task("remind")(log)
    jobs.task("fail")(lambda: 1 / 0)
    jobs.add("named", once(10), "remind")
    jobs.add("failing", once(1), "fail")
    jobs.add("past", once(at(-5)), log)
    clock.advance(6)
    jobs.add("named", once(10), "remind")
    jobs.add("past", once(at(-5)), log)
    clock.advance(100)
    assert (log, [job.id for job in jobs.jobs()]) == ([-5, 16], ["failing", "past"])


def test_a_task_can_arm_itself_anew_or_remove_itself(jobs, clock, log):
    @jobs.task("again")
    def again():
        log()
        jobs.add("a", once(10), "again")
        if len(log) == 3:
            jobs.remove("a")

    jobs.add("a", once(10), "again")
    clock.advance(100)
    assert (log, jobs.jobs(), jobs.remove("a")) == ([10, 20, 30], [], False)


def test_mistakes_change_nothing(jobs, log):
    jobs.add("a", every(10), log)
    for call, named in [
        (lambda: jobs.add("a", "@daily", log), "schedule"),
        (lambda: jobs.add("a", every(1), lambda x: x), "missing a required argument"),
        (lambda: jobs.add("a", every(1), log, params={"x": object()}), "must be JSON"),
        (lambda: jobs.update("a", params={"x": {1}, "url": "db://me:pw@h"}), r"me:\*\*\*@"),
        (lambda: jobs.add("a", every(1), log, catch_up="some"), "'some'"),
        (lambda: jobs.add("a", every(1).until(at(-1)), log), "no time left"),
        (lambda: jobs.add(" ", every(1), log), "id"),
        (lambda: jobs.update("a", colour="red"), "colour"),
        (lambda: Retry(attempts=0), "attempts"),
    ]:
        with pytest.raises(TimeoutMapError, match=named):
            call()
    with pytest.raises(UnknownJob, match="no job 'b'"):
        jobs.pause("b")
    assert [job.schedule for job in jobs.jobs()] == [every(10)]
    jobs.close()
    with pytest.raises(Closed):
        jobs.add("b", every(1), log)


@pytest.mark.parametrize(("back", "slots"), [(25, [10, 20, 30]), (86_400, [10, 20, -86_370])])
def test_a_clock_that_is_set_back(jobs, clock, log, back, slots):
    jobs.add("a", every(10), log)
    clock.advance(20)
    clock._origin -= back * 10**9
    jobs.run_pending()
    clock.advance(35 if back == 25 else 10)
    assert log == slots


def test_an_unreadable_job_stops_no_other_when_the_clock_is_set_back(make, sqlite_url, clock, log):
    jobs = make(sqlite_url).start()
    jobs.add("a", every(10), log)
    clock.advance(10)
    with closing(open_store(sqlite_url)) as opened:
        opened.records("jobs:default").swap([Swap("b", "", Record("b", "1", None, "task", "{"))])
    clock._origin -= 86_400 * 10**9
    jobs.run_pending()
    clock.advance(10)
    assert log == [10, -86_380]


def test_a_job_that_is_damaged_in_its_run_stops_no_other(make, sqlite_url, clock, log):
    def damage():
        with closing(open_store(sqlite_url)) as opened:
            [old] = (records := opened.records("jobs:default")).get(["b"])[1]
            records.swap([Swap("b", old.version, old._replace(version="1", body="{"))])

    jobs = make(sqlite_url, on_error=lambda *_: None).start()
    jobs.add("a", every(10), log)
    jobs.add("b", once(1), damage)
    clock.advance(10)
    assert log == [10]


def test_jobs_that_have_ended_are_not_remembered(make, sqlite_url, clock, log, monkeypatch):
    monkeypatch.setattr("timeoutmap.schedule._stored.declarations._FEW_ENDINGS", 5)
    jobs = make(sqlite_url).start()
    jobs.task("t")(log)
    for number in range(50):
        jobs.add(str(number), every(1).limit(1), "t")
        clock.advance(1)
    assert len(log) == 50
    assert len(jobs._stored.declarations._all) < 10


def test_five_workers_declare_one_job(make, job_store, clock, log, other):
    for _ in range(5):
        jobs = make(job_store).start()
        jobs.add("a", every(10), log)
        jobs.add("everywhere", once(5), other, singleton=False)
    clock.advance(30)
    assert (log, other, len(make(job_store).jobs())) == ([10, 20, 30], [5] * 5, 1)


@pytest.mark.parametrize(("catch_up", "slots"), [("latest", [10, 40]), ("all", [10, 20, 30, 40])])
def test_a_restart_after_downtime(make, job_store, clock, log, catch_up, slots):
    for downtime in 30, 0:
        with make(job_store) as jobs:
            jobs.add("a", every(10), log, catch_up=catch_up)
            jobs.add("paused", every(7).starting(3), log)
            assert jobs.pause("paused").next_run == at(3)
            clock.advance(10 if downtime else 0)
        clock.jump(downtime)
    assert log == slots


def test_a_job_whose_task_is_unknown_is_left_for_others(make, job_store, clock, log):
    jobs = make(job_store).start()
    jobs.task("new name")(log)
    for number in range(150):
        jobs.add(f"old-{number}", once(1), "old name")
    jobs.add("new", once(2), "new name")
    clock.advance(60)
    assert (log, len(jobs.jobs()), jobs.get("old-0").overdue) == ([2], 150, 59)
    jobs.task("old name")(log)
    clock.advance(0)
    assert (len(log), jobs.jobs()) == (151, [])


def test_unschedule_is_for_this_process_only(make, job_store, clock, log, other):
    one, two = make(job_store).start(), make(job_store)
    two.add("a", every(10), other)
    assert one.add("a", every(10), log).unschedule()
    clock.advance(10)
    assert (two.run_pending(), log, other) == (1, [], [10])


def test_what_a_store_refuses(make, sqlite_url, log):
    jobs = make(sqlite_url, tz=None)
    for schedule in cron("@daily"), every(hours=2), every("mon"):
        with pytest.raises(ValueError, match="needs a zone"):
            jobs.add("a", schedule, log)
    with pytest.raises(ValueError, match="singleton=False"):
        jobs.add("a", every(1), log, overlap=True)
    jobs.add("a", every(hours=1) | cron("5 * * * *") | every("mon").in_zone("UTC"), log)


def test_the_store_loses_its_jobs(make, job_store, clock, log, lose_data, errors):
    jobs = make(job_store, on_error=lambda error, run: errors.append((type(error), run))).start()
    jobs.add("a", every(10), log)
    clock.advance(10)
    lose_data(job_store)
    clock.advance(2)
    clock.advance(8)
    assert (log, errors) == ([10, 20], [(DataLost, None)])


def test_reminders_outlive_a_loss_as_they_last_stood(make, job_store, clock, log, lose_data):
    jobs, other = make(job_store, on_error=lambda *_: None).start(), make(job_store)
    other.task("remind")(log)
    for id, second in {"sent": 1, "overdue": 3, "waiting": 100, "moved": 7, "cancelled": 8}.items():
        jobs.add(id, once(at(second)), "remind")
    jobs.add("timer", once(110), "remind")
    other.add("moved", once(at(120)), "remind")
    other.remove("cancelled")
    clock.advance(2)
    other.run_pending()
    clock.advance(3)
    lose_data(job_store)
    clock.advance(1)
    jobs.task("remind")(log)
    clock.advance(200)
    assert log == [1, 3, 100, 110, 120]


def test_a_reminder_that_ran_just_before_a_loss_stays_done(make, sqlite_url, clock, log, lose_data):
    jobs = make(sqlite_url, on_error=lambda *_: None)
    jobs.task("remind")(lambda: (log(), lose_data(sqlite_url)))
    jobs.add("a", once(at(1)), "remind")
    jobs.start()
    clock.advance(100)
    assert log == [1]


def test_another_zone_resets_only_a_job_that_depends_on_it(make, sqlite_url, clock, log):
    for zone in "UTC", "Asia/Tokyo":
        with make(sqlite_url, tz=zone) as jobs:
            jobs.add("once", once(at(1)), log)
            daily = jobs.add("daily", every(days=1), log)
            clock.advance(2)
    assert (log, daily.next_run) == ([1], at(3 * 3600))


def test_a_job_that_is_removed_after_its_claim_does_not_run(jobs, clock, log):
    jobs.add("a", once(1), lambda: jobs.remove("b"))
    jobs.add("b", once(2), log)
    clock.jump(2)
    clock.advance(0)
    assert log == []


@pytest.mark.parametrize("back", [1800, 1_000_000])
def test_a_step_back_brings_a_waiting_retry_along(make, clock, errors, back):
    jobs = make(None, on_error=lambda *args: errors.append(args)).start()
    jobs.add("a", once(0), lambda: 1 / 0, retry=Retry(2, delay=10))
    clock.advance(0)
    clock._origin -= back * 10**9
    clock.advance(10)
    assert len(errors) == 2


def test_a_manual_clock_starts_no_thread_for_the_store(make, job_store, clock, log):
    before = our_threads()
    with make(job_store) as jobs:
        jobs.add("a", every(10), log)
        clock.advance(10)
        jobs.flush(PATIENCE)
        assert (log, our_threads() - before) == ([10], set())


def test_a_manual_clock_moves_through_an_outage(make, own_redis, clock, log, errors):
    jobs = make(own_redis.url, on_error=lambda *args: errors.append(args)).start()
    jobs.add("a", every(10), log)
    clock.advance(1)
    with own_redis.killed():
        clock.advance(24)
    clock.advance(0)
    assert (log, len(errors)) == ([20], 1)


@pytest.mark.parametrize("call", ["pause", "remove"])
def test_a_run_that_waits_its_turn_heeds_a_pause_or_a_removal(jobs, clock, call):
    runs = []
    jobs.add("a", once(1), lambda: getattr(jobs, call)("b"))
    jobs.add("b", once(2), lambda: runs.append(current_run().slot))
    clock.jump(2)
    assert (jobs.run_pending(), runs, jobs.stats().runs) == (1, [], 1)
    clock.advance(100)
    assert runs == []
    if call == "pause":
        jobs.resume("b")
        clock.advance(1)
        assert runs == [at(2)]


def test_a_job_keeps_the_params_that_it_was_given(jobs, clock):
    got, params = [], {"to": ["ann"]}
    jobs.add("a", once(1), lambda to: got.append(to), params=params)
    params["to"].append("bob")
    clock.advance(1)
    assert got == [["ann"]]


def test_a_generator_function_is_no_task(jobs):
    def task():
        yield

    with pytest.raises(TypeError, match="it yields"):
        jobs.add("a", once(1), task)


def test_an_unreadable_job_refuses_changes_until_it_is_removed(make, sqlite_url):
    with closing(open_store(sqlite_url)) as opened:
        opened.records("jobs:default").swap([Swap("a", "", Record("a", "1", None, "task", "{"))])
    with make(sqlite_url) as jobs:
        jobs.add("new", every(60), "task")  # after this, `add` first tries without reading
        for change in lambda id: jobs.add(id, every(60), "task"), jobs.pause:
            with pytest.raises(DataLost, match="unreadable"):
                change("a")
        assert jobs.remove("a")
        assert jobs.add("a", every(60), "task").id == "a"


def test_flat_params_are_copied_and_limited_like_any_others(make):
    jobs, params = make(None), {"to": "ann", "count": 1}
    jobs.add("a", once(1), lambda **_: None, params=params)
    params["to"] = "bob"
    assert jobs.get("a").params == {"to": "ann", "count": 1}
    for large in {"to": "x" * 10**6}, {"x" * 10**6: 1}, {str(n): "x" * 999 for n in range(1001)}:
        with pytest.raises(ValueError, match="limited to"):
            jobs.add("a", once(1), lambda **_: None, params=large)
