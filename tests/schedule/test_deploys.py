"""Old and new code side by side, and programs that start again."""

import random
import types
from zoneinfo import ZoneInfo

import pytest
from servers import RedisServer
from support import START, at

from timeoutmap import DataLost
from timeoutmap._stores.sqlite import SQLiteRecords
from timeoutmap.schedule import Retry, Scheduler, UnknownJob, current_run, every, once
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView

DAY = 86_400
LEASE = 4


@pytest.fixture
def fleet(job_store, stack, errors):
    """Each process has its own clock, so one whose clock stands still is as good as killed."""
    live, now = {}, ManualClock(START)

    def spawn(schedule=None, task=int, start_first=False, lease=LEASE, **options):
        clock = ManualClock(now.now())
        jobs = Scheduler(
            store=job_store,
            tz="UTC",
            lease=lease,
            clock=clock,
            on_error=lambda *a: errors.append(a),
        )
        stack.callback(jobs.close)
        live[jobs] = clock
        if start_first:
            jobs.start()
        if schedule:
            jobs.add("a", schedule, task, **options)
        return jobs.start() if schedule else jobs

    def advance(seconds):
        for _ in range(2 * seconds):
            for clock in now, *live.values():
                clock.jump(0.5)
            for clock in live.values():
                clock.advance(0)

    def set_back(seconds):
        for clock in now, *live.values():
            clock._origin -= seconds * 10**9

    return types.SimpleNamespace(
        spawn=spawn, advance=advance, set_back=set_back, live=live, now=now
    )


@pytest.mark.parametrize("seed", range(3))
def test_rolling_deploys(fleet, errors, seed):
    dice, runs, versions = random.Random(seed), [], {}

    def old(to):
        runs.append((current_run().slot - START).total_seconds())

    def new(to, language):
        old(to)

    def spawn(version):
        schedule, params = [(every(2), {"to": "a"}), (every(1), {"to": "b", "language": "de"})][
            version
        ]
        options = {"params": params, "catch_up": "all", "start_first": dice.random() < 0.5}
        versions[fleet.spawn(schedule, [old, new][version], **options)] = version

    def end(jobs):
        del fleet.live[jobs]
        if dice.random() < 0.5:
            jobs.close()

    spawn(0)
    for _ in range(30):
        if dice.random() < len(fleet.live) / 4:
            end(dice.choice(list(fleet.live)))
        else:
            spawn(dice.randrange(2))
        fleet.advance(dice.choice([0, 0, 1, 2]))
    for version in 1, 0:  # the last to start is an old one
        spawn(version)
    for jobs in [each for each in fleet.live if versions[each] == 0]:
        end(jobs)
    fleet.advance(LEASE)
    job, seconds = next(iter(fleet.live)).get("a"), (fleet.now.now() - START).seconds
    assert (job.schedule, job.params["to"], errors) == (every(1), "b", [])
    assert len(runs) == len(set(runs))
    assert [slot for slot in runs if slot % 2 == 0] == list(range(2, seconds + 1, 2))


@pytest.mark.parametrize("how", ["closed", "killed", "unscheduled"])
def test_the_newest_held_declaration_stands(fleet, how):
    new, old = fleet.spawn(every(20)), fleet.spawn(every(10))
    fleet.advance(LEASE + 1)
    assert new.get("a").schedule == every(10)
    {"closed": old.close, "killed": lambda: fleet.live.pop(old)}.get(
        how, lambda: old.unschedule("a")
    )()
    fleet.advance(LEASE)
    assert new.get("a").schedule == every(20)
    new.close()
    assert new.get("a").schedule == every(20)


def test_processes_that_all_add_before_any_starts(fleet):
    old, new = fleet.spawn(), fleet.spawn()
    new.add("a", every(20), int)
    old.add("a", every(10), int)
    old.start()
    assert new.start().get("a").schedule == every(20)
    new.close()
    fleet.advance(1)
    assert old.get("a").schedule == every(10)


def test_a_frozen_holder_comes_back(fleet):
    old, new = fleet.spawn(every(10)), fleet.spawn(every(20))
    frozen = fleet.live.pop(new)
    fleet.advance(LEASE)
    assert old.get("a").schedule == every(10)
    frozen.jump(LEASE)
    fleet.live[new] = frozen
    fleet.advance(1)
    assert old.get("a").schedule == every(20)


@pytest.mark.parametrize("back", [1800, DAY])
@pytest.mark.parametrize("lease", [LEASE, 3 * LEASE])
@pytest.mark.parametrize("is_started", [True, False])
def test_a_run_is_taken_over_after_its_own_lease_though_the_clock_is_set_back(
    fleet, log, back, lease, is_started
):
    def die():
        del fleet.live[first]
        fleet.set_back(back)
        second = fleet.spawn()
        second.task("a")(log)
        second.start()
        fleet.advance(lease - 1)
        seen.append(len(log))
        fleet.advance(1)
        seen.append(len(log))

    first, seen = fleet.spawn(lease=lease), []
    first.add("a", once(3600), die)
    if is_started:
        first.start()
    for clock in fleet.now, fleet.live[first]:
        clock.jump(3600)
    first.run_pending()
    assert (seen, log) == ([0, 1], [3600])


def test_a_live_run_keeps_its_lease_when_the_clock_is_set_back(fleet, log, errors):
    def work():
        fleet.set_back(1800)
        fleet.advance(3 * LEASE)
        cancelled.append(current_run().cancelled)

    first, second, cancelled = fleet.spawn().start(), fleet.spawn().start(), []
    second.task("a")(log)
    first.add("a", once(0), work)
    first.run_pending()
    fleet.advance(2 * LEASE)
    assert (cancelled, log, errors) == ([False], [], [])


def test_a_dead_holder_loses_its_say_though_the_clock_is_set_back(fleet, errors):
    old, new = fleet.spawn(every(10)), fleet.spawn(every(20), lease=3 * LEASE)
    fleet.set_back(1800)
    fleet.advance(4 * LEASE)
    assert old.get("a").schedule == every(20)
    frozen = fleet.live.pop(new)
    fleet.set_back(1800)
    fleet.advance(LEASE)
    assert old.get("a").schedule == every(20)  # its own lease is longer than ours
    fleet.advance(2 * LEASE)
    assert old.get("a").schedule == every(10)
    frozen._origin -= 1800 * 10**9
    frozen.jump(3 * LEASE)
    fleet.live[new] = frozen
    fleet.advance(1)
    assert (old.get("a").schedule, errors) == (every(20), [])


def test_a_retry_and_a_request_outlive_a_restart_with_the_clock_set_back(fleet, log):
    first = fleet.spawn(once(0), lambda: 1 / 0, retry=Retry(2, delay=10))
    first.add("b", every(DAY), "b")
    first.run_now("b")
    fleet.advance(1)
    first.close()
    fleet.set_back(1800)
    second, asked = fleet.spawn(), []
    second.task("a")(log)
    second.task("b")(lambda: asked.append(1))
    second.start()
    fleet.advance(9)
    assert (asked, log) == ([1], [])
    fleet.advance(1)
    assert log == [0]


@pytest.mark.parametrize("task", ["a", int])
def test_an_add_from_elsewhere_is_an_edit(fleet, task):
    first = fleet.spawn(every(10))
    fleet.spawn().add("a", every(7), task)
    second = fleet.spawn(every(10))
    first.close()
    fleet.advance(LEASE)
    assert second.get("a").schedule == every(7)
    assert fleet.spawn(every(20)).get("a").schedule == every(20)


def test_remove_ends_all_holds(fleet):
    old, new, operator = fleet.spawn(every(10)), fleet.spawn(every(20)), fleet.spawn()
    operator.remove("a")
    operator.add("a", every(7), "a")
    new.close()
    fleet.advance(LEASE)
    assert old.get("a").schedule == every(7)


@pytest.mark.parametrize("how", ["unschedule", "add"])
def test_ending_one_hold_reads_none_of_our_other_jobs(make, sqlite_url, clock, monkeypatch, how):
    jobs, read, get = make(sqlite_url).start(), set(), SQLiteRecords.get
    for id in "abc":
        jobs.add(id, every(1000), int)
    clock.advance(1)
    monkeypatch.setattr(SQLiteRecords, "get", lambda self, ids: read.update(ids) or get(self, ids))
    jobs.unschedule("a") if how == "unschedule" else jobs.add("a", once(1000), int)
    clock.advance(1)
    assert read & set("abc") == {"a"}


def test_a_time_when_no_one_reached_the_store_undoes_no_edit(make, sqlite_url, clock):
    old, new = make(sqlite_url).start(), make(sqlite_url).start()
    old.add("a", every(10), int)
    new.add("a", every(20), int)
    new.update("a", every(7))
    clock.jump(600)
    clock.advance(60)
    assert old.get("a").schedule == every(7)


def test_slots_whose_params_do_not_fit_hold_up_no_others(make, job_store, clock, log, caplog):
    jobs, operator = make(job_store).start(), make(job_store)
    jobs.task("t")(lambda: log())
    for number in range(120):
        operator.add(str(number), once(1), "t", params={"new": 1})
    operator.add("fits", once(2), "t")
    clock.advance(3)
    assert (log, jobs.get("0").overdue, caplog.text.count("don't fit")) == ([2], 2, 1)
    jobs.task("t")(log)
    clock.advance(0)
    assert len(log) == 121


@pytest.mark.parametrize(
    ("before", "after", "options", "slots"),
    [
        (every("mon"), every("mon,thu"), {}, [DAY / 2]),
        (every("mon"), every("tue,thu"), {}, []),
        (every(hours=12), every(hours=1), {}, [2 * DAY]),
        (every(hours=12), every(hours=8), {"catch_up": "all"}, [DAY / 2, 1.5 * DAY]),
        (every(2), every(1), {}, [2 * DAY]),
    ],
)
def test_a_due_slot_that_both_schedules_have_is_run(
    make, place, clock, log, before, after, options, slots
):
    jobs = make(place)
    jobs.add("a", before, log, **options)
    clock.jump(2 * DAY + 1)
    jobs.add("a", after, log, **options)
    jobs.run_pending()
    assert (log, jobs.get("a").next_run) == (slots, next(after.upcoming(clock.now())))


def test_one_id_and_one_instant_run_once(jobs, clock, log):
    jobs.task("mail")(log)
    for number, when in enumerate([once(at(1)), once(at(1)).in_zone("Asia/Tokyo")] * 2):
        jobs.add("launch", when, "mail", params={"number": number})
        clock.advance(2)
    for second in 9, 1:
        jobs.add("launch", once(at(second)), "mail")
        clock.advance(2)
    assert (log, jobs.get("launch"), jobs.jobs()) == ([1, 9], None, [])
    assert len(jobs.history("launch")) == 2
    with pytest.raises(UnknownJob):
        jobs.run_now("launch")
    assert jobs.remove("launch")
    jobs.add("launch", once(at(1)), "mail")
    clock.advance(0)
    assert log == [1, 9, 1]


def test_a_marker_goes_after_thirty_days(jobs, clock, log):
    jobs.task("mail")(log)
    jobs.add("launch", once(at(1)), "mail")
    clock.advance(30 * DAY)
    assert jobs.history("launch")
    clock.advance(2)
    assert not jobs.remove("launch")
    job = jobs.add("launch", once(at(1)), "mail")
    clock.advance(1)
    assert (log, job.missed, job.next_run) == ([1], 1, None)


def test_a_marker_outlives_restarts_and_is_not_listed(make, job_store, clock, log):
    for _ in range(3):
        with make(job_store) as jobs:
            jobs.task("mail")(log)
            jobs.add("launch", once(at(1)), "mail")
            clock.advance(2)
    with StoreView(job_store) as view:
        assert (log, view.jobs()) == ([1], [])


def test_a_restart_that_changes_only_params_moves_no_slot(make, job_store, clock, log, other):
    for number in range(3):
        with make(job_store) as jobs:
            utc = ZoneInfo("UTC")
            jobs.add("done", every(1).limit(1).in_zone(utc), log, params={"n": number})
            jobs.add("due", every(10).in_zone(utc), other, params={"n": number})
            clock.advance(1)
        clock.jump(10)
    assert (log, other) == ([1], [10, 20])


def test_an_add_after_its_until_is_no_error(make, place, clock, log):
    for _ in range(3):
        with make(place) as jobs:
            jobs.task("t")(log)
            for _ in range(2):
                jobs.add("named", every(10).until(at(15)), "t")
                jobs.add("own", every(10).until(at(15)), log)
                clock.advance(20)
    assert log == [10, 10]


@pytest.mark.parametrize("when", [once(0), once(at(0))])
def test_a_finished_local_job_hides_no_stored_one(make, job_store, clock, log, when):
    jobs = make(job_store).start()
    jobs.task("t")(log)
    jobs.add("a", when, "t", singleton=False)
    clock.advance(1)
    make(job_store).add("a", once(1), "t")
    clock.advance(1)
    assert (log, jobs._stored.leases.ignored) == ([0, 2], set())


@pytest.mark.parametrize("another_writes_first", [False, True])
def test_redis_returns_from_an_older_snapshot(
    make, tmp_path, stack, clock, log, errors, another_writes_first
):
    server = stack.enter_context(RedisServer(tmp_path))
    jobs = make(server.url, on_error=lambda error, _: errors.append(type(error))).start()
    jobs.add("changed", every(1000), int)
    server.command("SAVE")
    jobs.add("changed", every(2000), int)
    jobs.add("added", every(10), log)
    with server.killed():
        pass
    for number in range(9 * another_writes_first):
        make(server.url).add(str(number), every(1000), "t")
    clock.advance(1)
    clock.advance(9)
    assert (log, jobs.get("changed").schedule, errors.count(DataLost)) == ([10], every(2000), 1)


def test_an_entry_that_has_run_out_is_no_loss(make, job_store, clock, errors):
    idle = make(job_store, on_error=lambda *args: errors.append(args))
    idle.add("a", every(1000), int)
    make(job_store).start()
    clock.advance(100)
    idle.run_pending()
    assert errors == []
