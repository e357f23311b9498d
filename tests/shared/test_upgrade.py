"""A store in format 1 or 2, written by the code that had that format, opens whole."""

import json
import re
import subprocess
import textwrap
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import islice
from zoneinfo import ZoneInfo

import psycopg
import pytest
from older import COMMITS, code_of, dump
from relay import LOST, Relay
from support import PATIENCE, START, python, run_python, running, wait_until

from timeoutmap import Joined, Presence, Removed, StoreUnavailable, TimeOut
from timeoutmap.schedule import Scheduler, cron, every
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import Watchdog

VALUES = {"plain": None, "own": {"a": [1, "\t\n é"]}, 7: 0, b"\xff": "bytes", ("t", 1): "tuple"}
LONG = "é\\" * 400  # PostgreSQL indexes only the start of such a key
VALUES |= {LONG + "a": "long", LONG + "b": "as long"}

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
        chat.join("long", {LONG!r})
        chat.heartbeat("left")
        chat.disconnect("left")
        chat.flush()
        facts["users"] = {{user: str(chat.last_seen(user)) for user in ("ann", "bob", "left")}}
    print(json.dumps(facts))
"""


@pytest.fixture(params=COMMITS, ids="format{}".format)
def format(request):
    return request.param


def contents(url, format):
    """Format 1 had no maps on PostgreSQL."""
    return "jobs" if url.startswith("postgres") and format == 1 else "maps"


def fill(url, format):
    """Fill a store, and return what the older code saw there."""
    return json.loads(run_python(OPEN + FILL, url, contents(url, format), **code_of(format))[0])


with_maps = pytest.mark.parametrize(
    ("store", "format"),
    [("sqlite", 1), ("redis", 1), ("sqlite", 2), ("redis", 2), ("postgres", 2)],
    indirect=True,
)


@pytest.fixture
def facts(store, format):
    return fill(store, format)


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


def test_schedules_mean_the_same(store, format):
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
    expected = iter(run_python(OPEN + program, store, "jobs", **code_of(format)))
    with Scheduler(store=store, tz="UTC") as jobs:
        for line in lines:
            for zone in "UTC", "Europe/Berlin":
                plan = jobs.get(f"{zone} {line}").schedule
                assert plan == cron(line).in_zone(ZoneInfo(zone))
                times = islice(plan.upcoming(datetime(2026, 10, 24, 12, tzinfo=UTC)), 20)
                assert " ".join(map(str, times)) == next(expected)


def test_a_job_is_found_behind_those_of_others(store, format, stack):
    program = """
    from timeoutmap.schedule import once
    for number in range(600):
        jobs.add(str(number), once(0), "theirs")
    jobs.add("last", once(1), "ours")
    """
    run_python(OPEN + program, store, "jobs", **code_of(format))
    jobs = Scheduler(store=store, clock=ManualClock(datetime(2100, 1, 1, tzinfo=UTC)))
    stack.callback(jobs.close)
    jobs.task("ours")(lambda: None)
    assert jobs.run_pending() == 1


@with_maps
def test_a_map_opens_whole_and_its_group_resumes(connect, store, facts):
    m, heard = connect(store), []
    check_map(m, facts)
    assert (len(m), m.stats().joins, m.stats().removals) == (7, 8, 1)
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


@with_maps
def test_a_presence_opens_whole(store, facts):
    with Presence(1000, store=store, name="chat", linger=0) as chat:
        assert chat.users() == {"ann": "online", "bob": "away", LONG: "online"}
        assert {user: str(chat.last_seen(user)) for user in facts["users"]} == facts["users"]
        assert chat.devices("ann") == {"phone", "laptop"}
        assert chat.members("x") == chat.members(("y", 1)) == {"ann": "online"}
        assert chat.members("long") == {LONG: "online"}
        chat.disconnect("ann", "phone")
        chat.flush()
        assert (chat.members("x"), chat.members(("y", 1))) == ({}, {"ann": "online"})


def test_looking_reads_it_and_upgrades_nothing(store, format, facts):
    before = dump(store)
    with StoreView(store) as view:
        assert view.job_sets() == ["default"]
        check_jobs(view.jobs(), facts)
        if contents(store, format) == "jobs":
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
    connect, store, format, stack
):
    linger = f"""
        calls = [lambda: jobs.add("intruder", every(hours=1), "send")]
        calls += [lambda: jobs.remove("report")]
        if has_maps:
            m.subscribe(id, group="g")
            m.flush()
            calls += [lambda: m.setdefault("intruder"), lambda: m.remove("plain")]
            calls += [lambda: (m.insert_or_update("intruder"), m.flush())]
            calls += [lambda: (chat.join("x", "intruder"), chat.flush())]
        if {format} == 2:
            from timeoutmap.watchdog import Watchdog
            fleet = Watchdog(1000, store=url, name="fleet")
            fleet.heartbeat("pump")
            fleet.flush()
            calls += [lambda: (fleet.fail("pump", "intruder"), fleet.flush())]
            calls += [lambda: (fleet.heartbeat("pump"), fleet.flush())]

        def outcome(call):
            try:
                return f"returned {{call()}}"
            except TimeoutMapError:
                return "failed"

        print("ready")
        for _ in sys.stdin:
            print(*{{outcome(call) for call in calls * 2}})
    """
    program = textwrap.dedent(OPEN + FILL) + textwrap.dedent(linger)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    old = stack.enter_context(
        running(python(program, store, contents(store, format)), **pipes, **code_of(format))
    )
    facts = json.loads(old.stdout.readline())
    assert old.stdout.readline() == "ready\n"

    def check_that_it_fails():
        upgraded = dump(store)
        print(file=old.stdin, flush=True)
        assert old.stdout.readline() == "failed\n"
        assert dump(store) == upgraded

    with Scheduler(store=store, tz="UTC") as jobs:
        jobs.add("new", every(hours=1), "send")
        jobs.remove("new")
    if not store.startswith("redis"):  # which upgrades each map only when that is written
        check_that_it_fails()
    if format == 2:
        with Watchdog(1000, store=store, name="fleet") as fleet:
            fleet.heartbeat("new")
    if contents(store, format) == "maps":
        with connect(store) as m, Presence(1000, store=store, name="chat") as chat:
            check_map(m, facts)
            m.subscribe((heard := []).append, group="g")
            m["new"] = 1
            chat.heartbeat("new")
            wait_until(lambda: Joined("new", 1) in heard, 10)  # the older one's lease has run out
    check_that_it_fails()


def test_several_new_processes_start_at_once(connect, store, format, facts, stack):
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
        if contents(store, format) == "maps":
            check_map(m, facts)
            assert chat.members("x") == {"ann": "online"}


def test_a_store_that_was_upgraded_to_format_2_before(connect, store):
    facts = fill(store, 1)
    program = """
    jobs.pause("paused")
    m["since"] = 2
    chat.join("x", "since")
    chat.flush()
    """
    run_python(OPEN + program, store, "maps", **code_of(2))
    m = connect(store)
    with Scheduler(store=store) as jobs, Presence(1000, store=store, name="chat") as chat:
        check_jobs(jobs.jobs(), facts)
        assert (m.pop("since"), chat.members("x")["since"]) == (2, "online")
        if contents(store, 1) == "maps":
            check_map(m, facts)


@pytest.mark.parametrize("formats", [[1], [2], [1, 2]], ids=str)
def test_a_published_database_gets_the_tables_of_a_new_one(postgres_server, postgres_url, formats):
    def describe():
        with Scheduler(store=postgres_url) as jobs:
            jobs.jobs()
        sql = """SELECT relname, relreplident, reloptions,
                ARRAY(SELECT (attname, atttypid, attcollation)::text FROM pg_attribute
                    WHERE attrelid = pg_class.oid ORDER BY 1),
                ARRAY(SELECT split_part(pg_get_indexdef(indexrelid), ' ON ', 2) || indisprimary
                    FROM pg_index WHERE indrelid = pg_class.oid ORDER BY 1)
            FROM pg_class WHERE relkind = 'r' AND relname ~ '^timeoutmap_(?!records)' ORDER BY 1"""
        with psycopg.connect(postgres_url) as db:
            return db.execute(sql).fetchall()

    new = describe()
    postgres_server.wipe()
    for format in formats:
        fill(postgres_url, format)
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute("CREATE PUBLICATION everything FOR ALL TABLES")
        try:
            assert describe() == new
        finally:
            db.execute("DROP PUBLICATION everything")


@with_maps
def test_keys_time_out_though_no_one_writes_to_them(connect, store, facts):
    clock, heard = ManualClock(datetime.now(UTC)), []
    m = connect(store, clock=clock)
    m.on_timeout(heard.append, group=None)
    clock.advance(1100)
    m.flush()
    assert {event.key: event.value for event in heard} | {"own": m["own"]} == VALUES
    assert list(m) == ["own"]


@with_maps
def test_a_view_that_is_open_follows_the_upgrade(connect, store, facts):
    with StoreView(store) as view:
        assert {each.key for each in view.keys("m").keys} == set(VALUES)
        connect(store)["new"] = 1
        assert {each.key for each in view.keys("m").keys} == {*VALUES, "new"}
        check_jobs(view.jobs(), facts)


# The rest is data that format 1 didn't have.


@pytest.mark.parametrize("store", ["redis", "postgres"], indirect=True)
def test_a_removal_still_outranks_an_older_write(connect, store, stack):
    program = f"""
    for key in "short", {LONG!r}:
        m[key] = 1
        del m[key]
    """
    relay = stack.enter_context(Relay(store))
    with relay.fated(lambda request: LOST):
        m = connect(relay.url)
        for key in "short", LONG, "never removed":
            m.insert_or_update(key)
        run_python(OPEN + program, store, "maps", **code_of(2))

    def has_arrived():
        with suppress(StoreUnavailable):
            return "never removed" in m

    wait_until(has_arrived)
    assert list(m) == ["never removed"]


def test_parked_events_are_tried_again_in_order(connect, store):
    program = """
    import time
    from timeoutmap import Retry
    from timeoutmap.viewer import StoreView
    m.close()
    retry = Retry(attempts=5, delay=60)
    m = SharedTimeoutMap(1000, store=url, name="m", pauses="count", retry=retry)
    m.subscribe(lambda event: 1 / event.value, group="g")
    m.update(bad=0, good=1)
    del m["bad"]
    with StoreView(url) as view:
        while view.map("m").groups[0].retrying < 2:
            time.sleep(0.01)
    m.close()
    """
    run_python(OPEN + program, store, "maps", **code_of(2))
    clock, heard = ManualClock(datetime.now(UTC)), []
    m = connect(store, clock=clock)
    m.subscribe(heard.append, group="g")
    m.flush()
    assert heard == []
    clock.advance(100)
    m.flush()
    assert heard == [Joined("bad", 0), Removed("bad", 0)]


def test_a_job_keeps_its_history_and_its_retry(store):
    program = f"""
    from datetime import datetime
    from timeoutmap import Retry
    from timeoutmap.testing import ManualClock
    clock = ManualClock(datetime.fromisoformat("{START}"))
    jobs = Scheduler(store=url, tz="UTC", clock=clock)
    divisors = iter([1, 0])
    jobs.task("divide")(lambda: 1 / next(divisors))
    jobs.add("j", every(hours=1), "divide", retry=Retry(delay=60))
    for _ in range(2):
        clock.advance(3600)
        jobs.run_pending()
    print(jobs.history("j"))
    print(jobs.get("j").retry_at)
    jobs.close()
    """
    history, retry_at = run_python(OPEN + program, store, "jobs", **code_of(2))
    assert (history.count("PastRun"), "ZeroDivisionError" in history) == (2, True)
    clock = ManualClock(datetime.fromisoformat(retry_at))
    with closing(Scheduler(store=store, tz="UTC", clock=clock)) as jobs:
        jobs.task("divide")(lambda: None)
        assert (str(jobs.history("j")), str(jobs.get("j").retry_at)) == (history, retry_at)
        clock.advance(1)
        assert (jobs.run_pending(), len(jobs.history("j"))) == (1, 3)


@pytest.mark.parametrize("state", ["up", "failed"])
def test_a_snooze_of_format_2_ends_at_its_wall_time(store, state):
    program = f"""
    import sys
    from timeoutmap.watchdog import Watchdog
    with Watchdog(10_000, store=sys.argv[1]) as fleet:
        fleet.heartbeat("pump")
        fleet.snooze("pump", 2000)
        if {state == "failed"}:
            fleet.fail("pump", "no pressure")
        print(fleet.get("pump").snoozed_until.isoformat())
    """
    until = datetime.fromisoformat(*run_python(program, store, **code_of(2)))
    clock, alarms = ManualClock(datetime.now(UTC)), []
    for _ in range(3):  # the upgrade is the first of these pauses
        clock.advance(500)
        with Watchdog(store=store, clock=clock) as fleet:
            clock.advance(1)
            assert abs((fleet.get("pump").snoozed_until - until).total_seconds()) < 0.01
    with Watchdog(store=store, clock=clock) as fleet:
        fleet.on_alarm(alarms.append, group=None)
        clock.advance(500)
        assert len(alarms) == (state == "failed")


def test_a_watchdog_opens_whole_and_its_group_resumes(store):
    options = {"timeout": 3600, "learn": True, "pauses": "count", "name": "fleet"}
    program = f"""
    import sys, time
    from datetime import UTC, datetime, timedelta
    from timeoutmap.schedule import cron
    from timeoutmap.watchdog import Watchdog
    with Watchdog(store=sys.argv[1], **{options}) as fleet:
        for minutes in range(20, -1, -1):
            fleet.heartbeat("learnt", seen_at=datetime.now(UTC) - timedelta(minutes=minutes))
            fleet.flush()
        paged = []
        fleet.fail("paged", "before the group began")
        fleet.flush()
        fleet.on_alarm(paged.append, group="pager")
        while not paged:
            time.sleep(0.01)
    with Watchdog(store=sys.argv[1], **{options}) as fleet:
        fleet.expect("expected", timeout=500)
        fleet.expect("scheduled", schedule=cron("0 3 1 1 *").in_zone("UTC"))
        fleet.expect("snoozed", timeout=500)
        fleet.snooze("snoozed", 2000)
        fleet.fail({LONG!r}, "unpaged")
        fleet.flush()
        assert 2200 < fleet.get("learnt").timeout < 3300
        print(ascii(sorted(fleet.watched().items())))
    """
    [watched] = run_python(program, store, **code_of(2))

    def look():
        with StoreView(store) as view:
            return {each.key: each.status for each in view.keys("fleet").keys}

    before, healths = dump(store), look()
    assert dump(store) == before
    clock, paged = ManualClock(datetime.now(UTC)), []
    with Watchdog(store=store, clock=clock, **options) as fleet:
        now = ascii(sorted(fleet.watched().items()))
        assert re.sub(r", started=None, schedule=(None|<.*?>)", "", now) == watched
        with StoreView(store) as view:
            assert {each.key for each in view.keys("fleet", status="down").keys} == {"paged", LONG}
        assert healths == look() == {key: each.health for key, each in fleet.watched().items()}
        fleet.on_alarm(lambda event: paged.append(event.key), group="pager")
        for seconds, key in (1, LONG), (1000, "expected"), (1100, "snoozed"), (1200, "learnt"):
            clock.advance(seconds)
            fleet.flush()
            assert paged == [key]
            paged.clear()
        fleet.heartbeat(LONG)
        fleet.flush()
        assert look()[LONG] == "up"
        with StoreView(store) as view:  # this goes by the tags
            down = {each.key for each in view.keys("fleet", status="down").keys}
            assert down == {"paged", "expected", "snoozed", "learnt"}
