"""Waiting for a store under gevent holds up no other greenlet, however late the patching comes."""

import signal
import subprocess
import textwrap
from subprocess import PIPE, Popen

import pytest
from relay import LATE, Relay
from servers import RedisServer
from support import free_port, program, python, run_python, wait_until

IMPORT = """
import psycopg, redis, timeoutmap.shared
"""
MAKE = """
from timeoutmap.shared import SharedTimeoutMap
online = SharedTimeoutMap(1000, store=sys.argv[1], name="m", pauses="count")
"""
# Making a map connects, and its first write starts the link's thread.
WRITE = """
online["early"] = 0
"""
FORK = """
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
PATCH = """
import warnings
from gevent import monkey
warnings.simplefilter("ignore", monkey.MonkeyPatchWarning)  # redis-py has imported ssl
monkey.patch_all()
import gevent
"""
# gevent can deadlock on its own imports if two threads make their first hubs at once after the
# patch, so make one before it.
PATCH_AMID_THREADS = f"""
import gevent
gevent.get_hub()
{PATCH}
"""
ORDERS = {
    "patch-first": PATCH + MAKE,
    "import-first": IMPORT + PATCH + MAKE,
    "connect-first": MAKE + PATCH,
    "write-first": MAKE + WRITE + PATCH_AMID_THREADS,
    "fork-between": MAKE + WRITE + FORK + PATCH,
}
COUNT_TURNS = """
def count_turns():
    with open("turns", "wb", buffering=0) as turns:
        while True:
            turns.write(b".")
            gevent.sleep(0.001)

gevent.spawn(count_turns)
gevent.sleep(0)
"""
# No greenlet has a turn while Python shuts down, but a thread or the parent may still make calls.
END = """
open("ended", "w").close()
"""


@pytest.fixture
def run(tmp_path):
    """Runs a program whose store gets a request only once another greenlet has had a turn.

    So a call that blocks every greenlet gets no answer, and raises `StoreUnavailable`.
    """
    turns, ended = tmp_path / "turns", tmp_path / "ended"

    def run(url, start, code):
        def wait_for_a_turn(request):
            if turns.exists():
                before = turns.stat().st_size
                wait_until(lambda: ended.exists() or turns.stat().st_size > before)

        whole = "import os, sys" + start + COUNT_TURNS + textwrap.dedent(code) + END
        with Relay(url) as relay, relay.fated(wait_for_a_turn):
            try:
                return run_python(whole, relay.url, cwd=tmp_path)
            finally:
                ended.touch()

    return run


@pytest.fixture(params=["redis", "postgres"])
def server_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.mark.parametrize("order", ORDERS)
def test_other_greenlets_run_while_a_call_waits_for_the_store(run, server_url, order):
    code = """
        for number in range(5):
            online["alf"] = number
            print(online.get("alf"))
    """
    assert run(server_url, ORDERS[order], code) == list("01234")


def test_greenlets_and_a_thread_from_before_the_patch_share_a_map(run, server_url):
    subscribe = """
        seen = []
        online.subscribe(lambda event: seen.append(event.key), group=None)
    """
    code = """
        for key in "abcde":
            online[key] = 1
            while key not in seen:  # the older thread reads the log
                gevent.sleep(0.001)
        print(*seen)
    """
    start = MAKE + textwrap.dedent(subscribe) + WRITE + PATCH_AMID_THREADS
    assert run(server_url, start, code) == ["early a b c d e"]


def test_greenlets_take_turns_on_a_postgres_connection_from_before_the_patch(run, postgres_url):
    open_store = """
        from timeoutmap._stores import open_store
        store = open_store(sys.argv[1])
        store.names()
    """
    code = """
        calls = [gevent.spawn(store.names) for _ in range(3)]
        print(*(call.get() for call in calls))
    """
    start = textwrap.dedent(open_store) + PATCH
    assert run(postgres_url, start, code) == ["([], []) ([], []) ([], [])"]


@pytest.mark.parametrize("order", ["connect-first", "fork-between"])
def test_redis_is_reached_over_tls_before_and_after_the_patch(tmp_path, order):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command = [program("openssl"), *request.split(), "-keyout", "key", "-out", "cert"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    port = free_port()
    options = f"--tls-port {port} --tls-cert-file cert --tls-key-file key --tls-auth-clients no"
    code = "import os, sys" + ORDERS[order] + "online['alf'] = 1; print(online['alf'])"
    with RedisServer(tmp_path, *options.split()):
        assert run_python(code, f"rediss://127.0.0.1:{port}/0?ssl_cert_reqs=none") == ["1"]


def test_a_thread_from_before_the_patch_ends_without_complaint(sqlite_url):
    code = "import os, sys" + ORDERS["write-first"] + "online.close()"
    assert run_python(code, sqlite_url) == []


def test_ctrl_c_ends_a_wait_for_postgres_and_the_next_call_works(postgres_url):
    code = """
        import sys
        from timeoutmap._stores import open_store

        store = open_store(sys.argv[1])
        for _ in "connecting", "querying":
            print("ready")
            input()
            try:
                store.names()
            except KeyboardInterrupt:
                print("interrupted")
            input()
            print(store.names())
        store.close()
    """

    def interrupt(request):
        child.send_signal(signal.SIGINT)
        return LATE

    with Relay(postgres_url) as relay:
        command = python(code, relay.url)
        with Popen(command, stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as child:
            for _ in range(2):
                assert child.stdout.readline() == "ready\n"
                with relay.fated(interrupt):
                    child.stdin.write("\n")
                    assert child.stdout.readline() == "interrupted\n"
                child.stdin.write("\n")
                assert child.stdout.readline() == "([], [])\n"
        assert child.returncode == 0


@pytest.mark.parametrize(
    "condition",
    [
        """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        while os.open(os.devnull, os.O_RDONLY) < 1024:
            pass
        """,
        """
        import select
        del select.poll
        """,
    ],
    ids=["high-descriptor", "no-poll"],
)
def test_postgres_is_reached_with_any_descriptor_and_without_poll(run, postgres_url, condition):
    code = """
        online["alf"] = value = "x" * 500_000  # this takes several reads and writes
        print(online.get("alf") == value)
    """
    start = IMPORT + PATCH + textwrap.dedent(condition) + MAKE
    assert run(postgres_url, start, code) == ["True"]


def test_the_patch_may_come_while_the_links_thread_is_in_a_call(redis_url, tmp_path):
    def hold_until_patched(request):
        if b"held" in request:
            (tmp_path / "in-call").touch()
            wait_until((tmp_path / "patched").exists)

    code = f"""import os, sys
{MAKE}{WRITE}
online.insert_or_update("held")
while not os.path.exists("in-call"):
    os.sched_yield()
{PATCH_AMID_THREADS}
open("patched", "w").close()
online["late"] = 1
print(sorted(online))
"""
    with Relay(redis_url) as relay:
        relay.fate = hold_until_patched
        assert run_python(code, relay.url, cwd=tmp_path) == ["['early', 'held', 'late']"]


def test_a_wait_for_postgres_takes_a_socket_that_a_busy_hub_reports_twice():
    code = """
        import socket, time
        from selectors import EVENT_READ, EVENT_WRITE
        from timeoutmap._stores.postgres.connection import _wait

        gevent.setswitchinterval(0.0001)

        def stay_busy():
            ends = time.monotonic() + 0.0002
            while time.monotonic() < ends:
                pass

        # The hub polls after every 50 callbacks, and the waiter's turn comes after all of these.
        ours, theirs = socket.socketpair()
        waiter = gevent.spawn(_wait, ours.fileno(), EVENT_READ | EVENT_WRITE, time.monotonic() + 9)
        for callback in [*[stay_busy] * 60, lambda: theirs.send(b"x"), *[stay_busy] * 120]:
            gevent.get_hub().loop.run_callback(callback)
        print(bool(waiter.get() & EVENT_WRITE))
    """
    assert run_python(PATCH + textwrap.dedent(code)) == ["True"]
