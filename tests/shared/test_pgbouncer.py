"""What only PostgreSQL brings: a pooler in between, and writers that commit side by side."""

import contextlib
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest
from support import free_port, in_threads, is_listening, program, running, wait_until

from timeoutmap import Gap, Joined, Presence, Removed, TimeOut
from timeoutmap.schedule import Scheduler, once

BACKENDS = 2
SETTINGS = """
[databases]
postgres = host=127.0.0.1 port={server} user=tests
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {backends}
server_round_robin = 1
"""
SESSION_STATE = """
    SELECT name, setting FROM pg_settings
    UNION SELECT 'prepared', name FROM pg_prepared_statements
    UNION SELECT 'listening', pg_listening_channels()
    UNION SELECT 'temporary', relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
    UNION SELECT 'lock', objid::text FROM pg_locks WHERE locktype = 'advisory'
"""


@pytest.fixture
def pooled(postgres_server, postgres_url, stack):
    """The URL of an empty store behind PgBouncer, whose transactions take turns at the backends."""
    pgbouncer, port = program("pgbouncer", "/usr/sbin"), free_port()
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    settings = folder / "pgbouncer.ini"
    settings.write_text(SETTINGS.format(server=postgres_server.port, port=port, backends=BACKENDS))
    folder.chmod(0o755)
    settings.chmod(0o644)
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
    stack.enter_context(running([pgbouncer, settings], stderr=subprocess.DEVNULL, **user))
    wait_until(lambda: is_listening(port), 10)
    url = f"postgresql://tests@127.0.0.1:{port}/postgres"
    session_states(url)  # which opens every backend
    return url


def session_states(url):
    """Return what another client finds on each of the pool's backends."""
    import psycopg

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(BACKENDS)]
        return {
            (backend, *row)
            for db in clients  # each stays in its transaction, and so keeps its backend
            for (backend,) in db.execute("SELECT pg_backend_pid()")
            for row in db.execute(SESSION_STATE)
        }


def test_maps_groups_and_presence_work_through_pgbouncer_and_leak_nothing(connect, pooled):
    before, handled = session_states(pooled), []
    with connect(pooled) as one, connect(pooled) as two, Presence(store=pooled) as chat:
        for m in one, two:
            m.on_timeout(handled.append, group="g")
        for key in range(20):  # more than it takes for psycopg to prepare a statement
            one[key] = "value"
            assert two.get(key, touch=True) == "value"
            assert two.remove(key)
            one.insert_or_update(f"brief {key}", timeout=0.05)
            chat.join("x", key)
        wait_until(lambda: len(handled) >= 20, 10)
        chat.flush()
        assert set(chat.members("x")) == set(range(20))
    assert sorted(handled, key=str) == sorted((TimeOut(f"brief {n}") for n in range(20)), key=str)
    assert session_states(pooled) ^ before == set()


def test_jobs_run_once_through_pgbouncer_and_leak_nothing(pooled):
    before, ran = session_states(pooled), []
    with Scheduler(store=pooled) as one, Scheduler(store=pooled) as two:
        for jobs in one, two:
            jobs.task("note")(lambda number: ran.append(number))
        for number in range(20):
            one.add(f"job {number}", once(0.01), "note", params={"number": number})
        wait_until(lambda: len(ran) >= 20, 10)
    assert sorted(ran) == list(range(20))
    assert session_states(pooled) ^ before == set()


def test_a_follower_misses_nothing_while_writers_commit_side_by_side(connect, postgres_url):
    follower, grouped = connect(postgres_url, frequency=0.001), []
    stream = follower.events()
    follower.subscribe(grouped.append, group="g")

    def write(number, m):
        for turn in range(40):
            m[number, turn] = "v" * 50_000 * (turn % 8 == number)  # so that some commit slowly
            assert m.remove((number, turn))

    in_threads(*(partial(write, number, connect(postgres_url)) for number in range(4)))
    follower.flush()
    follower.close()
    events = list(stream)
    assert Gap() not in events + grouped
    ids = [event.id for event in events]
    assert ids == sorted(set(ids)) == sorted(event.id for event in grouped)
    for number in range(4):
        own = [(type(event), event.key[1]) for event in events if event.key[0] == number]
        assert own == [(kind, turn) for turn in range(40) for kind in (Joined, Removed)]
