"""A store in format 1, written by the code that had that format, opens whole."""

import contextlib
import json
import os
import sqlite3
import subprocess
import textwrap
from datetime import UTC, datetime
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from support import PATIENCE, ROOT, python, run_python, running, wait_until

from timeoutmap import Joined, Presence, Removed, TimeOut
from timeoutmap.schedule import Scheduler, cron, every
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView

FORMAT_1 = "8329268"
VALUES = {"plain": None, "own": {"a": [1, "\t\n é"]}, 7: 0, b"\xff": "bytes", ("t", 1): "tuple"}

OPEN = """
    import json, logging, sys
    from timeoutmap import Presence, TimeoutMapError
    from timeoutmap.schedule import Scheduler, cron, every
    from timeoutmap.shared import SharedTimeoutMap
    logging.disable(logging.ERROR)
    url = sys.argv[1]
    jobs = Scheduler(store=url, tz="UTC")
    if has_maps := sys.argv[2] == "maps":
        m = SharedTimeoutMap(1000, store=url, name="m", pauses="count", lease=0.5)
        chat = Presence(1000, store=url, name="chat", linger=0)
"""
FILL = f"""
    facts = {{}}
    jobs.add("report", cron("0 3 1 1 *"), "send", params={{"to": "ann"}})
    jobs.add("paused", every(hours=5), "send")
    jobs.pause("paused")
    facts["jobs"] = [[job.id, str(job.schedule), str(job.next_run)] for job in jobs.jobs()]
    if has_maps:
        heard, values = [], {VALUES!r}
        m.subscribe(heard.append, group=None)
        m.subscribe(id, group="g")
        for key, value in values.items():
            m.insert_or_update(key, value, 5000 if key == "own" else None)
        m.flush()
        m.close()
        m = SharedTimeoutMap(1000, store=url, name="m", pauses="count", lease=0.5)
        m.subscribe(heard.append, group=None)
        m.insert_or_update("unhandled", 1)
        m.remove("unhandled")
        m.flush()
        facts["ids"] = sorted(event.id for event in heard)
        facts["seen"] = [str(m.last_seen(key)) for key in values]
        chat.join("x", "ann", device="phone")
        chat.join(("y", 1), "ann", device="laptop")
        chat.heartbeat("bob", away=True)
        chat.heartbeat("left")
        chat.disconnect("left")
        chat.flush()
        facts["users"] = {{user: str(chat.last_seen(user)) for user in ("ann", "bob", "left")}}
    print(json.dumps(facts))
"""


@pytest.fixture(scope="session")
def old_code(tmp_path_factory):
    """The options that make a process run the older code."""
    folder = tmp_path_factory.mktemp("format-1")
    archive = subprocess.run(["git", "archive", FORMAT_1, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the commit {FORMAT_1} is not here")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    options = {"env": {**os.environ, "PYTHONPATH": str(folder / "src")}}
    [origin] = run_python("import timeoutmap; print(timeoutmap.__file__)", **options)
    assert origin.startswith(str(folder))
    return options


def contents(url):
    """Format 1 had no maps on PostgreSQL."""
    return "jobs" if url.startswith("postgres") else "maps"


@pytest.fixture
def facts(store, old_code):
    """Fills the store in format 1, and gives what the older code saw there."""
    return json.loads(run_python(OPEN + FILL, store, contents(store), **old_code)[0])


def dump(url):
    """Return all the data in a store, whatever its format."""
    if url.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            return [*db.execute("PRAGMA user_version"), *db.iterdump()]
    if url.startswith("redis"):
        import redis

        with redis.Redis.from_url(url) as client:
            lasting = [key for key in client.scan_iter() if client.ttl(key) == -1]
            read = {b"hash": client.hgetall, b"set": client.smembers}
            return {key: read.get(client.type(key), client.dump)(key) for key in lasting}
    import psycopg

    with psycopg.connect(url) as db:
        tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return sorted(
            (table, row)
            for (table,) in tables.fetchall()
            for (row,) in db.execute(f"SELECT t::text FROM {table} t")
        )


def check_jobs(jobs, facts):
    assert [[job.id, str(job.schedule), str(job.next_run)] for job in jobs] == facts["jobs"]
    assert [(job.paused, job.params) for job in jobs] == [(True, {}), (False, {"to": "ann"})]


def check_map(m, facts):
    assert {key: m[key] for key in VALUES} == VALUES
    assert [str(m.last_seen(key)) for key in VALUES] == facts["seen"]
    assert 900 < m.remaining("plain") < 1000 < 4900 < m.remaining("own") < 5000


def test_jobs_open_whole(store, facts):
    with Scheduler(store=store, tz="UTC") as jobs:
        check_jobs(jobs.jobs(), facts)
        jobs.add("paused", every(hours=5), "send")
        check_jobs(jobs.jobs(), facts)
        assert not jobs.resume("paused").paused


def test_schedules_mean_the_same(store, old_code):
    lines = ["30 2 * * *", "*/20 1-3 * * *", "0 0 L * FRI-MON", "15 0 9 ? * MON#2"]
    program = f"""
    from datetime import UTC, datetime
    from itertools import islice
    from zoneinfo import ZoneInfo
    for line in {lines}:
        for zone in "UTC", "Europe/Berlin":
            plan = jobs.add(f"{{zone}} {{line}}", cron(line).in_zone(ZoneInfo(zone)), "t").schedule
            print(*islice(plan.upcoming(datetime(2026, 10, 24, 12, tzinfo=UTC)), 20))
    """
    expected = iter(run_python(OPEN + program, store, "jobs", **old_code))
    with Scheduler(store=store, tz="UTC") as jobs:
        for line in lines:
            for zone in "UTC", "Europe/Berlin":
                plan = jobs.get(f"{zone} {line}").schedule
                assert plan == cron(line).in_zone(ZoneInfo(zone))
                times = islice(plan.upcoming(datetime(2026, 10, 24, 12, tzinfo=UTC)), 20)
                assert " ".join(map(str, times)) == next(expected)


def test_a_job_is_found_behind_those_of_others(store, old_code, stack):
    program = """
    from timeoutmap.schedule import once
    for number in range(600):
        jobs.add(str(number), once(0), "theirs")
    jobs.add("last", once(1), "ours")
    """
    run_python(OPEN + program, store, "jobs", **old_code)
    jobs = Scheduler(store=store, clock=ManualClock(datetime(2100, 1, 1, tzinfo=UTC)))
    stack.callback(jobs.close)
    jobs.task("ours")(lambda: None)
    assert jobs.run_pending() == 1


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_a_map_opens_whole_and_its_group_resumes(connect, store, facts):
    m, heard = connect(store), []
    check_map(m, facts)
    assert (len(m), m.stats().joins, m.stats().removals) == (5, 6, 1)
    m.subscribe(heard.append, group="g")
    m.flush()
    assert heard == [Joined("unhandled", 1), Removed("unhandled", 1)]
    assert [event.id for event in heard] == facts["ids"][-2:]

    assert (m.touch("own"), m.remaining("own") > 4900) == (True, True)
    assert m.pop(7) == 0
    m.insert_or_update(b"\xff", timeout=0.01)
    wait_until(lambda: len(heard) == 4, 10)
    assert set(heard[2:]) == {Removed(7, 0), TimeOut(b"\xff", "bytes")}
    assert min(event.id for event in heard[2:]) > facts["ids"][-1]


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_a_presence_opens_whole(store, facts):
    with Presence(1000, store=store, name="chat", linger=0) as chat:
        assert chat.users() == {"ann": "online", "bob": "away"}
        assert {user: str(chat.last_seen(user)) for user in facts["users"]} == facts["users"]
        assert chat.devices("ann") == {"phone", "laptop"}
        assert chat.members("x") == chat.members(("y", 1)) == {"ann": "online"}
        chat.disconnect("ann", "phone")
        chat.flush()
        assert (chat.members("x"), chat.members(("y", 1))) == ({}, {"ann": "online"})


def test_looking_reads_format_1_and_upgrades_nothing(store, facts):
    before = dump(store)
    with StoreView(store) as view:
        assert view.job_sets() == ["default"]
        check_jobs(view.jobs(), facts)
        if contents(store) == "jobs":
            assert view.maps() == []
        else:
            assert sorted(view.map_names()) == ["chat", "m"]
            assert [(group.name, group.lag) for group in view.map("m").groups] == [("g", 2)]
            seen = {each.key: str(each.last_seen) for each in view.keys("m").keys}
            assert seen == dict(zip(VALUES, facts["seen"], strict=True))
            assert [each.event for each in view.events("m", 2)] == ["removed", "joined"]
            users = {each.key: each.status for each in view.keys("chat").keys}
            assert users.items() >= {("ann", "online"), ("bob", "away")}
    assert dump(store) == before


def test_an_older_process_that_is_still_alive_fails_and_writes_nothing(
    connect, store, old_code, stack
):
    linger = """
        calls = [lambda: jobs.add("intruder", every(hours=1), "send")]
        calls += [lambda: jobs.remove("report")]
        if has_maps:
            m.subscribe(id, group="g")
            m.flush()
            calls += [lambda: m.setdefault("intruder"), lambda: m.remove("plain")]
            calls += [lambda: (m.insert_or_update("intruder"), m.flush())]
            calls += [lambda: (chat.join("x", "intruder"), chat.flush())]
        print("ready")
        input()
        for call in calls * 2:
            try:
                print("returned", call())
            except TimeoutMapError:
                print("failed")
    """
    program = textwrap.dedent(OPEN + FILL) + textwrap.dedent(linger)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    old = stack.enter_context(running(python(program, store, contents(store)), **pipes, **old_code))
    facts = json.loads(old.stdout.readline())
    assert old.stdout.readline() == "ready\n"
    with Scheduler(store=store, tz="UTC") as jobs:
        jobs.add("new", every(hours=1), "send")
        jobs.remove("new")
    if contents(store) == "maps":
        with connect(store) as m, Presence(1000, store=store, name="chat") as chat:
            check_map(m, facts)
            m.subscribe((heard := []).append, group="g")
            m["new"] = 1
            chat.heartbeat("new")
            wait_until(lambda: Joined("new", 1) in heard, 10)  # the older one's lease has run out
    upgraded = dump(store)
    assert set(old.communicate("\n", PATIENCE / 2)[0].splitlines()) == {"failed"}
    assert dump(store) == upgraded


def test_several_new_processes_start_at_once(connect, store, facts, stack):
    ready = """
    import timeoutmap.schedule, timeoutmap.shared, psycopg, redis
    print("ready")
    me = input()
    """
    write = """
    jobs.add(f"z{me}", every(hours=1), "send")
    m[f"z{me}"] = 1
    chat.join("z", me)
    chat.flush()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = python(ready + OPEN + write, store, "maps")
    starters = [stack.enter_context(running(command, **pipes)) for _ in range(3)]
    assert [each.stdout.readline() for each in starters] == ["ready\n"] * 3
    for number, each in enumerate(starters):
        print(number, file=each.stdin, flush=True)
    assert [each.wait(PATIENCE / 2) for each in starters] == [0] * 3

    m = connect(store)
    with Scheduler(store=store) as jobs, Presence(1000, store=store, name="chat") as chat:
        check_jobs(jobs.jobs()[:2], facts)
        assert [job.id for job in jobs.jobs()[2:]] == ["z0", "z1", "z2"]
        assert (set(m) - set(VALUES), set(chat.members("z"))) == ({"z0", "z1", "z2"}, set("012"))
        if contents(store) == "maps":
            check_map(m, facts)
            assert chat.members("x") == {"ann": "online"}
