"""Writes that lose their compare-and-set to other processes, as they do over a slow link."""

import collections
import itertools
import types

import pytest

from timeoutmap import StoreUnavailable
from timeoutmap._stores import races as _races
from timeoutmap._stores.sqlite import SQLiteRecords
from timeoutmap.schedule import every, once

REGISTRY = " "


@pytest.fixture
def rival(monkeypatch):
    """Beats the next `wins[id]` writes of a record. Each write takes a second, of no real time."""
    rival = types.SimpleNamespace(
        wins=collections.Counter(), written=[], pauses=[], seconds=0, only_locks=False
    )
    swap, versions = SQLiteRecords.swap, map(str, itertools.count())

    def try_swap(records, each):
        if rival.wins[each.id] <= 0:
            rival.written.append(each.id)
            return swap(records, [each])[0]
        rival.wins[each.id] -= 1
        for old in [] if rival.only_locks else records.get([each.id])[1]:
            new = old._replace(version=next(versions))
            swap(records, [each._replace(expected=old.version, new=new)])
        return False

    def slow_swap(records, swaps):
        rival.seconds += 1
        return [try_swap(records, each) for each in swaps]

    monkeypatch.setattr(SQLiteRecords, "swap", slow_swap)
    monkeypatch.setattr(_races, "monotonic", lambda: rival.seconds)
    monkeypatch.setattr(_races, "sleep", rival.pauses.append)
    return rival


@pytest.fixture
def jobs(make, sqlite_url, errors):
    return make(sqlite_url, on_error=lambda error, _: errors.append(error))


@pytest.mark.parametrize("call", ["add", "pause", "remove"])
def test_a_write_is_tried_for_as_long_as_others_get_through(jobs, rival, call):
    jobs.add("a", every(1), int)
    rival.wins["a"], rival.written = 30, []
    assert getattr(jobs, call)("a", *([every(2), int] if call == "add" else []))
    assert rival.written.count("a") == 1
    assert max(rival.pauses) > 0.1


@pytest.mark.parametrize(("only_locks", "tries"), [(True, 3), (False, 60)])
def test_a_write_that_never_gets_through_is_given_up(jobs, rival, only_locks, tries):
    jobs.add("a", every(1), int)
    rival.wins["a"], rival.only_locks = 100, only_locks
    with pytest.raises(StoreUnavailable, match="'a' is locked"):
        jobs.pause("a")
    assert 100 - rival.wins["a"] == tries


def test_the_link_is_free_between_the_tries(jobs, rival, monkeypatch):
    jobs.add("a", every(1), int)
    rival.wins["a"], free = 3, []
    monkeypatch.setattr(_races, "sleep", lambda _: free.append(jobs._stored.link.is_idle))
    jobs.pause("a")
    assert free == [True] * 3


def test_jobs_are_added_and_run_though_the_registry_is_always_lost(jobs, rival, clock, log, errors):
    rival.wins[REGISTRY] = 1000
    jobs.start().add("a", every(1), log)
    clock.advance(3)
    assert (log, errors) == ([1, 2, 3], [])
    clock.advance(30)
    assert (len(log), [type(error) for error in errors]) == (33, [StoreUnavailable])


def test_after_losing_the_registry_a_busy_process_gives_its_jobs_a_turn(jobs, rival, monkeypatch):
    def poll():
        rival.wins[REGISTRY] = 1000
        claims, _ = jobs._stored._keep_and_claim(True, None, is_poll=True)
        jobs._runs.give_back(claims)
        return len(claims), 1000 - rival.wins[REGISTRY]

    monkeypatch.setattr(jobs._runs, "clock_ns", lambda: rival.seconds * 10**9)
    jobs.add("a", once(0), int)
    jobs._stored.take_jobs()
    assert [poll() for _ in range(3)] == [(1, 1), (1, 0), (1, 1)]


def test_a_claim_over_a_slow_link_is_not_renewed_at_once(jobs, rival, clock, monkeypatch):
    def slow_earliest(*args):
        clock.jump(0.8)
        return earliest(*args)

    jobs.add("a", once(0), int)
    earliest, leases, rival.written = SQLiteRecords.earliest, jobs._stored.leases, []
    monkeypatch.setattr(SQLiteRecords, "earliest", slow_earliest)
    leases.claim(None, True)
    clock.jump(0.1)
    leases.keep()
    assert rival.written == ["a"]


def test_a_hold_that_is_lost_holds_up_no_run_and_no_other_hold(
    jobs, make, sqlite_url, rival, clock, log, errors
):
    older = make(sqlite_url).start()
    for id in "busy", "calm":
        older.add(id, every(1000), int)
        jobs.add(id, every(2000), int)
    jobs.add("due", once(1), log)
    rival.wins["busy"], rival.written = 1000, []
    jobs.start()
    clock.advance(1)
    assert (log, rival.written.count("calm"), errors) == ([1], 1, [])
    rival.wins.clear()
    clock.advance(1)
    assert rival.written.count("busy") == 1


def test_a_lost_race_to_leave_the_registry_is_no_error(jobs, rival, errors, caplog):
    jobs.start()
    rival.wins[REGISTRY] = 1000
    jobs.close()
    assert (errors, jobs.stats().store_errors, caplog.records) == ([], 0, [])
