"""An upgrade that is cut short is finished by the next writer."""

import contextlib
import itertools
import signal

import psycopg
import pytest
from older import COMMITS, code_of, dump
from relay import LOST, Relay
from support import PATIENCE, python, run_python, running, wait_until

from timeoutmap import Presence, StoreUnavailable
from timeoutmap.schedule import Scheduler

USERS = 250  # which take several steps to rewrite

FILL = f"""
    import sys
    from timeoutmap import Presence
    with Presence(1000, store=sys.argv[1]) as chat:
        for user in range({USERS}):
            chat.join("x", user, device="tab")
        chat.flush()
"""
ADD_JOB = """
    import sys
    from timeoutmap.schedule import Scheduler, every
    with Scheduler(store=sys.argv[1]) as jobs:
        jobs.add("j", every(hours=1), "send")
"""


def check_users(url):
    with Presence(1000, store=url) as chat:
        assert chat.members("x") == dict.fromkeys(range(USERS), "online")
        assert all(chat.devices(user) == {"tab"} for user in range(USERS))


def test_the_link_is_cut_at_one_request_after_another(redis_url, stack):
    run_python(FILL, redis_url, **code_of(1))
    relay, rewrites = stack.enter_context(Relay(redis_url)), set()

    def opens_within(allowed):
        requests = itertools.count()

        def fate(request):
            if next(requests) >= allowed:
                return LOST
            if b"upgraded" in request:
                rewrites.add(allowed)
            return None

        with (
            relay.fated(fate),
            contextlib.suppress(StoreUnavailable),
            contextlib.closing(Presence(1000, store=relay.url)) as chat,
        ):
            return chat.users()

    assert any(map(opens_within, range(100)))
    assert len(rewrites) > 1, "no writer was cut off between two steps"
    check_users(redis_url)


@pytest.mark.parametrize("format", COMMITS)
def test_a_kill_on_sqlite_leaves_the_older_format_whole(sqlite_url, format):
    die_before_the_last_statement = """
    import os, signal, sqlite3
    def trace(sql):
        if "user_version =" in sql:
            os.kill(os.getpid(), signal.SIGKILL)
    def connect(*args, plain=sqlite3.connect, **options):
        db = plain(*args, **options)
        db.execute("PRAGMA cache_size = 1")  # so that the half-done work reaches the disk
        db.set_trace_callback(trace)
        return db
    sqlite3.connect = connect
    """
    run_python(FILL, sqlite_url, **code_of(format))
    before = dump(sqlite_url)
    with running(python(die_before_the_last_statement + ADD_JOB, sqlite_url)) as upgrader:
        assert upgrader.wait(PATIENCE) == -signal.SIGKILL
    assert dump(sqlite_url) == before
    check_users(sqlite_url)


@pytest.mark.parametrize(("format", "late_table"), [(1, "format"), (2, "key")])
def test_a_kill_on_postgres_leaves_the_older_format_whole(postgres_url, format, late_table):
    run_python(ADD_JOB + (FILL if format == 2 else ""), postgres_url, **code_of(format))
    before = dump(postgres_url)
    with psycopg.connect(postgres_url) as db:
        # The upgrade can read this table, but must wait when it comes to change it.
        db.execute(f"LOCK timeoutmap_{late_table} IN ACCESS SHARE MODE")
        with running(python(ADD_JOB, postgres_url)):
            wait_until(lambda: db.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
    assert dump(postgres_url) == before
    with Scheduler(store=postgres_url) as jobs:
        assert [job.id for job in jobs.jobs()] == ["j"]
    if format == 2:
        check_users(postgres_url)
