"""Finding our own due records among those of others, on each store."""

import itertools
import random

import pytest
from support import START

from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import Record, Swap
from timeoutmap.schedule import Scheduler, once
from timeoutmap.schedule._stored.records import find_due
from timeoutmap.testing import ManualClock

NOW = 1000


@pytest.fixture
def records(job_store, stack):
    store = open_store(job_store)
    stack.callback(store.close)
    return store.records("jobs:default")


def fill(records, rows):
    swaps = [Swap(id, "", Record(id, "v", wake, task, "")) for id, wake, task in rows]
    for start in range(0, len(swaps), 1000):
        assert all(records.swap(swaps[start : start + 1000]))


def count_rows(kind, rows, monkeypatch):
    def counting(real):
        def read(*args):
            found = real(*args)
            rows.extend(found[1] if isinstance(found, tuple) else found)
            return found

        return read

    for name in "earliest", "by_wake", "by_task":
        monkeypatch.setattr(kind, name, counting(getattr(kind, name)))


def test_random_records_agree_with_a_model(records):
    dice, model = random.Random(0), {}
    tasks = ["a", "a b", "ab", "A", 'q"\\', "t\tn\n", "é", "😀" * 200, *map(str, range(12))]
    for turn in range(150):
        swaps = []
        for id in dice.sample([f"{n}\t,é" for n in range(120)], 10):
            wake = dice.choice([None, NOW, NOW + 1, *dice.sample(range(-2000, 2000), 9)])
            task = dice.choice(["a", dice.choice(tasks)])
            new = Record(id, str(turn), wake, task, "body") if dice.random() < 0.9 else None
            swaps.append(Swap(id, model[id].version if model.get(id) else "", new))
            model[id] = new
        assert all(records.swap(swaps))
        skip = {"a", *dice.sample(tasks, dice.choice([0, 1, 5, 19]))} if turn % 10 else set()
        limit = dice.choice([1, 3, 20, 200])
        waking = [each for each in model.values() if each and each.wake is not None]
        ours = [each for each in waking if each.wake <= NOW and each.task not in skip]
        now, found, next_wake = find_due(records, set(tasks) - skip, limit, NOW)
        assert [each.wake for each in found] == sorted(each.wake for each in ours)[:limit]
        assert len(set(found) & set(ours)) == len(found)
        later = min((each.wake for each in waking if each.wake > NOW), default=None)
        assert (now, next_wake) == (NOW, later)


@pytest.mark.parametrize("each", [1, 20, 5000])
def test_the_due_records_of_others_are_not_read(records, job_store, stack, monkeypatch, each):
    fill(records, ((str(n), n + 1, f"task {n // each}") for n in range(5000)))
    count_rows(type(records), rows := [], monkeypatch)
    jobs = Scheduler(store=job_store, clock=ManualClock(START))
    stack.callback(jobs.close)
    jobs.add("ours", once(0), lambda: None)
    assert jobs.run_pending() == 1
    assert len(rows) < 500


def test_records_that_another_process_takes_meanwhile_make_us_look_again(records, monkeypatch):
    fill(records, [("1", 2, "ours"), ("2", 3, "ours"), ("3", 1, "theirs")])
    get = records.get

    def take_and_get(ids):
        monkeypatch.undo()
        records.swap([Swap("1", "v", None)])
        return get(ids)

    monkeypatch.setattr(records, "get", take_and_get)
    assert find_due(records, ["ours"], 1, NOW) == (NOW, [], NOW)


@pytest.mark.parametrize("job_store", ["redis"], indirect=True)
@pytest.mark.parametrize("index", ["wakes", "tasks"])
def test_an_evicted_index_is_rebuilt(records, redis_server, index):
    fill(records, [("ours", NOW, "ours"), *((str(n), 1, "theirs") for n in range(1000))])
    assert redis_server.command("DEL", f"timeoutmap:records:{{jobs:default}}:{index}")
    assert [each.id for each in find_due(records, ["ours"], 100, NOW)[1]] == ["ours"]


@pytest.fixture
def crowd(make, job_store, clock, monkeypatch):
    """An old worker, 2,000 due jobs whose params don't fit it, and the rows that it reads."""
    jobs, operator, rows = make(job_store), make(job_store), []
    jobs.task("t")(lambda: None)
    operator.add("first", once(0), "t", params={"new": 1})
    records = operator._stored.records._records
    [first] = records.get(["first"])[1]
    for ids in range(1000), range(1000, 2000):
        records.swap([Swap(f"{n}", "", first._replace(id=f"{n}", version=f"{n}")) for n in ids])
    clock.jump(1)
    count_rows(type(records), rows, monkeypatch)
    return jobs, operator, rows


def test_jobs_that_do_not_fit_are_passed_over_in_linear_time(crowd):
    jobs, operator, rows = crowd
    for number in range(600):
        operator.add(f"fits {number}", once(0), "t")
    rows.clear()
    assert jobs.run_pending() == 600
    assert len(rows) < 5 * 2600


def test_polls_do_not_read_the_jobs_that_do_not_fit_each_time(crowd, monkeypatch):
    jobs, operator, rows = crowd
    readings = itertools.count(step=10**6)  # a search must take time, to be followed by a rest
    monkeypatch.setattr(jobs._runs, "clock_ns", lambda: next(readings))

    def poll():
        claims, _ = jobs._stored.leases.claim(None, True)
        return [claim.job_id for claim in claims]

    assert jobs.run_pending() == 0
    jobs.add("another task", once(0), int)
    operator.add("the same task", once(0), "t")
    rows.clear()
    assert (poll(), poll(), poll()) == (["another task"], [], [])
    assert len(rows) < 500
    readings = itertools.count(10**9, 10**6)
    assert poll() == ["the same task"]
