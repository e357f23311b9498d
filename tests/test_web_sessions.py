"""The example of web sessions, under uvicorn with two workers."""

import contextlib
import json
import os
import re
import signal
import sys
from http.client import HTTPConnection
from http.cookies import SimpleCookie
from typing import NamedTuple

import pytest
from support import PATIENCE, ROOT, free_port, outlast, running, wait_until

from timeoutmap.viewer import StoreView


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def cookie(self):
        return SimpleCookie(self.headers["Set-Cookie"])["session"]


class Worker:
    """A connection that stays with the worker that accepted it."""

    def __init__(self, port, tokens):
        self.connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        self._tokens = tokens

    def ask(self, method, path, token=None, body=None, kind="application/json"):
        headers = {"Content-Type": kind} | ({"Cookie": f"session={token}"} if token else {})
        self.connection.request(method, path, body, headers)
        self.connection.auto_open = False  # a new connection might reach the other worker
        reply = self.connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())

    def post_login(self, user, token=None):
        return self.ask("POST", "/login", token, json.dumps({"user": user}).encode())

    def log_in(self, user, token=None):
        self._tokens.append(self.post_login(user, token).cookie.value)
        return self._tokens[-1]

    def who(self, token):
        """Return the user, or else the status."""
        reply = self.ask("GET", "/me", token)
        return json.loads(reply.body)["user"] if reply.status == 200 else reply.status


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def serve(log):
    """Starts the server, and returns its two workers. It must log no token and no traceback."""
    tokens = []
    with contextlib.ExitStack() as stack:

        def serve(store, idle=600):
            port = free_port()
            command = [sys.executable, "-m", "uvicorn", "web_sessions:app", "--workers", "2"]
            command += ["--app-dir", ROOT / "examples", "--port", str(port)]
            command += ["--timeout-keep-alive", "600"]
            env = os.environ | {"SESSIONS_STORE": store, "SESSIONS_IDLE": str(idle)}
            out = stack.enter_context(log.open("a"))
            server = stack.enter_context(running(command, env=env, stdout=out, stderr=out))
            stack.callback(server.wait, PATIENCE)
            stack.callback(server.terminate)
            wait_until(lambda: log.read_text().count("Application startup complete") == 2)
            workers = []
            for pid in map(int, re.findall(r"Started server process \[(\d+)", log.read_text())):
                workers.append(worker := Worker(port, tokens))
                stack.callback(worker.connection.close)
                os.kill(pid, signal.SIGSTOP)  # so that the other one accepts
                try:
                    wait_until(lambda: is_connected(worker))
                finally:
                    os.kill(pid, signal.SIGCONT)
            return workers

        yield serve
    assert [text for text in ["Traceback", *tokens] if text in log.read_text()] == []


def is_connected(worker):
    try:
        return worker.who(None) == 401
    except ConnectionRefusedError:  # a worker listens just after it says that it has started
        worker.connection.close()


def test_a_login_is_known_to_every_worker_and_a_logout_stays(serve, store):
    workers, tokens = serve(store), set()
    for number in range(30):
        workers.reverse()
        first, second = workers
        tokens.add(token := first.log_in(user := f"user {number}"))
        assert (second.who(token), first.who(token)) == (user, user)
        reply = second.ask("POST", "/logout", token)
        assert (reply.status, reply.cookie["max-age"]) == (204, "0")
        assert first.who(token) == 401
    outlast(0.3)  # longer than any write is buffered
    assert [worker.who(token) for token in tokens for worker in workers] == [401] * 60


def test_the_callback_runs_once_for_the_idle_and_for_no_one_else(serve, redis_url, log):
    def idle_users():
        assert second.who(busy) == "busy"
        return sorted(re.findall(r"'(.*)' was logged out for being idle", log.read_text()))

    first, second = serve(redis_url, idle=2)
    busy, idle = first.log_in("busy"), [first.log_in("ann"), second.log_in("bob")]
    second.ask("POST", "/logout", first.log_in("gone"))
    wait_until(lambda: len(idle_users()) >= 2)
    outlast(1, idle_users)
    assert idle_users() == ["ann", "bob"]
    assert [first.who(token) for token in idle] == [401, 401]


def test_tokens_are_new_secret_and_kept_from_scripts(serve, sqlite_url):
    first, second = serve(sqlite_url)
    cookie = first.post_login("ann", token="chosen").cookie
    assert (cookie["httponly"], cookie["secure"], cookie["samesite"]) == (True, True, "lax")
    assert len(cookie.value) >= 43
    token = second.log_in("bob", cookie.value)
    with StoreView(sqlite_url) as view:
        (stored,) = view.keys("sessions").keys
    assert token not in repr(stored)
    others = "chosen", cookie.value, stored.key, "x" * 5000, "\xff"
    assert [first.who(each) for each in (token, *others)] == ["bob", *[401] * len(others)]


def test_a_name_stays_text_and_bad_input_is_refused(serve, sqlite_url):
    first, second = serve(sqlite_url)
    reply = second.ask("GET", "/me", first.log_in(name := '<b>"Zoë"</b>'))
    assert reply.headers["Content-Type"] == "application/json"
    assert json.loads(reply.body) == {"user": name}
    for user in "", "x" * 101, "two\nlines", "\ud800", 5, None:
        assert first.post_login(user).status == 400
    for body in b"", b"\xff", b"[]", b"[" * 4000:
        assert first.ask("POST", "/login", body=body).status == 400
    assert first.post_login("x" * 5000).status == 413
    assert first.ask("POST", "/login", body=b'{"user": "ann"}', kind="text/plain").status == 415
    assert first.ask("GET", "/logout").status == 405


def test_an_outage_gives_503_and_logs_no_one_out(own_redis, serve):
    first, second = serve(own_redis.url)
    token = first.log_in("ann")
    with own_redis.killed():
        assert second.who(token) == 503
        for reply in first.post_login("bob"), first.ask("POST", "/logout", "another"):
            assert (reply.status, reply.headers["Set-Cookie"]) == (503, None)
    wait_until(lambda: first.who(token) == second.who(token) == "ann")
