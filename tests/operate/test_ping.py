"""The ping server, as a command and mounted in another app, and the job that reports to it."""

import http.client
import signal
import socket
import subprocess
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from urllib.parse import quote

import pytest
import uvicorn
from healthchecks_decorator import healthcheck
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route
from support import PATIENCE, ROOT, free_port, program, python, running, wait_until

from timeoutmap import InvalidValue
from timeoutmap._cli.web import open_listener
from timeoutmap.watchdog import Health, Watchdog
from timeoutmap.web import _ping, create_ping_app

TOKEN = "hunter2"


def ask(url, path, body=None, method=None, authorization=f"Bearer {TOKEN}", **headers):
    """Return the status of one request."""
    address, slash, prefix = url.removeprefix("http://").partition("/")
    headers |= {"Authorization": authorization} if authorization else {}
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(
            method or ("POST" if body else "GET"), slash + prefix + path, body, headers
        )
        with connection.getresponse() as response:
            return response.status


def own(key, name="default", token=TOKEN):
    return _ping.own_path(name, key, token)


def expecting(store, *keys):
    dog = Watchdog(1000, store=store, name="default")
    for key in keys:
        dog.expect(key)
    dog.flush()
    return dog


def listen(cli, store):
    cli.use(store)
    cli.env["TIMEOUTMAP_TOKEN"] = TOKEN
    server = cli.start("watchdog", "listen", "--port", "0")
    return server, server.stdout.readline().split()[-1]


@pytest.fixture
def mount(stack):
    """Serve a store's pings at /hooks of an app that has a page of its own."""

    def mount(store):
        pings = create_ping_app(store, "default", token=f"{TOKEN}\r\n")
        app = Starlette(routes=[Route("/", lambda _: Response()), Mount("/hooks", pings)])
        port = free_port()
        server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        wait_until(lambda: server.started)
        return f"http://127.0.0.1:{port}/hooks"

    return mount


def test_the_store_has_each_ping_that_got_200(cli, store):
    keys = ["a", "site/7/pump", "/x/", "two words", "100%", "a%2Fb", "zoë?#+", "\x01" * 500]
    with expecting(store, *keys) as dog:
        server, url = listen(cli, store)
        assert url.startswith("http://127.0.0.1:")
        for key in keys:
            assert (ask(url, f"/ping/{quote(key)}"), dog.get(key).health) == (200, Health.UP)
            path = f"/fail/{quote(key, safe='')}"
            assert (ask(url, path, method="POST"), dog.get(key).health) == (200, Health.DOWN)
    assert ask(url, f"/ping/a?token={TOKEN}", authorization=f"Bearer {TOKEN}x") == 401
    assert ask(url, own("a").replace("/a", "/b")) == 404
    server.send_signal(signal.SIGINT)
    assert [text.strip() for text in server.communicate()] == ["", ""]


def test_a_ping_counts_straight_after_the_store_has_lost_its_data(redis_url, lose_data, mount):
    expecting(redis_url, "a").close()
    url = mount(redis_url)
    assert ask(url, own("a")) == 200
    for _ in range(3):  # a poll may happen to come first
        lose_data(redis_url)
        assert ask(url, own("a") + "/fail") == 200
    with Watchdog(store=redis_url) as dog:
        assert dog.get("a").health is Health.DOWN


def test_listen_opens_one_watchdog_for_the_pings_and_the_alarms(cli, sqlite_url, stack):
    counting = """
    import sys
    from timeoutmap._cli import run
    from timeoutmap.watchdog import Watchdog
    plain = Watchdog.__init__
    Watchdog.__init__ = lambda *args, **options: print("opened") or plain(*args, **options)
    sys.exit(run())
    """
    expecting(sqlite_url, "a").close()
    command = python(counting, "watchdog", "listen", "--port", "0", "--store", sqlite_url)
    env = cli.env | {"TIMEOUTMAP_TOKEN": TOKEN}
    server = stack.enter_context(running(command, env=env, stdout=subprocess.PIPE))
    assert server.stdout.readline() == "opened\n"
    assert ask(server.stdout.readline().split()[-1], "/ping/a") == 200
    server.terminate()
    assert (server.stdout.read(), server.wait(PATIENCE)) == ("", 143)


def test_the_body_of_a_failure_is_its_reason(mount, sqlite_url):
    reasons = {
        b"": "reported a failure",
        "\ufeffdisk <b>\r\nfüll\r\n".encode(): "disk <b>\r\nfüll",
        b"\xa9 cut": "\ufffd cut",
        b"\xff" * 10_000: "\ufffd" * 4096,
        b"copied\n" * 5000 + "🔥".encode() * 4096 + b"\n": "🔥" * 4096,
    }
    with expecting(sqlite_url, "a") as dog:
        url, events = mount(sqlite_url), dog.events()
        for body, reason in reasons.items():
            assert (ask(url, "/fail/a", body), next(events).reason) == (200, reason)
            assert (ask(url, "/ping/a", b"ignored"), next(events).previous) == (200, Health.DOWN)


def test_a_client_for_healthchecks_works_as_it_is(cli, store, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with expecting(store, "backup") as dog:
        url = listen(cli, store)[1] + cli("watchdog", "url", "backup").strip()

        @healthcheck(url=f"{url}?create=1", send_start=True)
        def job(divisor):
            assert dog.get("backup").started
            return 1 / divisor

        job(1)
        assert (dog.get("backup").health, dog.get("backup").started) == (Health.UP, None)
        with pytest.raises(ZeroDivisionError):
            job(0)
        assert dog.get("backup").health is Health.DOWN


def test_what_follows_the_key_in_its_own_url_says_what_happened(mount, sqlite_url):
    steps = [
        ("GET", "/log", Health.NEW, None, False),
        ("HEAD", "", Health.UP, None, False),
        ("POST", "/start?rid=1", Health.UP, None, True),
        ("POST", "/log", Health.UP, None, True),
        ("GET", "/255", Health.DOWN, "ended with status 255", False),
        ("GET", "/0", Health.UP, None, False),
        ("HEAD", "/fail", Health.DOWN, "reported a failure", False),
        ("GET", "/", Health.UP, None, False),
    ]
    with expecting(sqlite_url, "a") as dog:
        url = mount(sqlite_url)
        for method, ending, *wanted in steps:
            assert ask(url, own("a") + ending, method=method, authorization=None) == 200
            now = dog.get("a")
            assert [now.health, now.reason, bool(now.started)] == wanted, ending
        assert (ask(url, "/start/a"), bool(dog.get("a").started)) == (200, True)


def test_the_secret_decides_where_the_key_ends(mount, sqlite_url):
    keys = ["a", "a/fail", "a/1", "a/", "ping", "../x", "two words", "a%2Fb", "zoë?#+"]
    with expecting(sqlite_url, *keys) as dog:
        url = mount(sqlite_url)
        for count, key in enumerate(keys, 1):
            assert ask(url, own(key), authorization=None) == 200
            assert set(dog.watched(Health.UP)) == set(keys[:count])
        assert ask(url, own("a/fail") + "/1", b"no disk") == 200
        assert {k: v.reason for k, v in dog.watched(Health.DOWN).items()} == {"a/fail": "no disk"}


def test_a_url_stays_the_same_in_each_version_and_survives_tidying():
    assert own("site/7", "jobs") == "/32a09fa62e4e2acbcae27258a74cd403/site/7"
    assert own("../x").endswith("/..%2Fx")


@pytest.mark.parametrize("key", ["x" * 501, "a\nb", "caf\udce9", ".", ".."])
def test_a_key_that_no_url_can_hold_gets_none(key):
    with pytest.raises(InvalidValue, match="a key in a URL"):
        own(key)


def test_the_biggest_log_counts_and_takes_little_memory(mount, sqlite_url):
    log = b"the disk is full".rjust(10_000_000, b".")
    with expecting(sqlite_url, "a") as dog:
        url = mount(sqlite_url)
        assert ask(url, own("a"), log) == 200
        tracemalloc.start()
        try:
            assert ask(url, own("a") + "/1", log) == 200
            assert tracemalloc.get_traced_memory()[1] < 3_000_000
        finally:
            tracemalloc.stop()
        assert dog.get("a").reason.endswith("...the disk is full")


def test_a_kept_alive_connection_holds_no_reply_back():
    with (
        open_listener("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_what_is_refused_changes_nothing(mount, sqlite_url):
    with expecting(sqlite_url, "a") as dog:
        url = mount(sqlite_url)
        for wrong in None, "Bearer", "Bearer hunter", "Bearer é", TOKEN, f"Basic {TOKEN}":
            assert {ask(url, path, authorization=wrong) for path in ("/ping/a", "/start/a")} == {
                401
            }
        for path in "/ping/b", "/fail/b", "/ping/a%0A", "/ping/%FF", "/ping/", "/ping", "/metrics":
            assert ask(url, path) == 404, path
        secret = own("a").removesuffix("/a")
        wrong = [own("a", name="other"), own("a", token="x"), own("b").replace("/b", "/a")]
        wrong += [secret, f"{secret[:-1]}/a", "/%C3%A9/a", own("b"), own("b") + "/log"]
        wrong += [own("a") + end for end in ("/256", "/-1", "/ping", "/fail/0", "%0A", "/%C2%B2")]
        for path in wrong:
            assert ask(url, path) == 404, path
        assert ask(url, "/ping/a", method="PUT") == 405
        assert ask(url, "/ping/" + "%C3%A9" * 251) == 414
        # Neither body ever ends, so an answer shows that the server didn't wait for all of it.
        assert ask(url, "/fail/a", b"x", **{"Content-Length": "10000001"}) == 413
        chunk = b"989681\r\n" + b"x" * 10_000_001 + b"\r\n"
        assert ask(url, "/fail/a", chunk, **{"Transfer-Encoding": "chunked"}) == 413
        assert {key: each.health for key, each in dog.watched().items()} == {"a": Health.NEW}
        assert ask(url, "/ping/a", authorization=f"bearer  {TOKEN}") == 200


def test_it_starts_in_an_outage_and_keeps_no_ping_that_got_503(cli, own_redis):
    expecting(own_redis.url, "a", "b").close()
    with own_redis.killed():
        _, url = listen(cli, own_redis.url)
        assert ask(url, "/ping/b") == 503
    wait_until(lambda: ask(url, "/ping/a") == 200)
    with own_redis.killed():
        assert {ask(url, "/ping/b") for _ in range(20)} == {503}
    wait_until(lambda: ask(url, "/ping/a") == 200)
    with expecting(own_redis.url) as dog:
        assert dog.get("b").health is Health.NEW


@pytest.mark.parametrize("is_open", [False, True])
def test_a_hung_store_holds_few_pings_and_never_the_loop(mount, own_redis, monkeypatch, is_open):
    monkeypatch.setattr(_ping, "_MOST_WAITING", 2)
    expecting(own_redis.url, "a").close()
    url = mount(own_redis.url)
    if is_open:
        assert ask(url, "/ping/a") == 200
    with ThreadPoolExecutor() as pool:
        with own_redis.frozen():
            pings = [pool.submit(ask, url, "/ping/a") for _ in range(3)]
            assert next(as_completed(pings)).result() == 503
            assert ask(url.removesuffix("/hooks"), "/") == 200
        assert sorted(each.result() for each in pings) == [200, 200, 503]


def test_a_mounted_app_waits_for_its_watchdog_and_creates_nothing(mount, sqlite_url, tmp_path):
    url = mount(sqlite_url)
    assert (ask(url, "/ping/a"), list(tmp_path.iterdir())) == (503, [])
    expecting(sqlite_url, "a").close()
    assert ask(url, "/ping/a") == 200


@pytest.mark.parametrize("token", ["", "\n", None, "hunter2 é"])
def test_a_token_that_no_header_can_carry_is_refused_and_not_shown(sqlite_url, token):
    with pytest.raises(InvalidValue, match="token") as caught:
        create_ping_app(sqlite_url, "default", token=token)
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(("token", "named"), [("", "TIMEOUTMAP_TOKEN"), (TOKEN, "'typo'")])
def test_listen_needs_a_token_and_a_watchdog(cli, sqlite_url, token, named):
    expecting(sqlite_url).close()
    cli.use(sqlite_url)
    cli.env["TIMEOUTMAP_TOKEN"] = token
    status, output, errors = cli.run("watchdog", "listen", "--port", "0", "--name", "typo")
    assert (status > 0, output, errors.count("\n"), named in errors) == (True, "", 1, True)


@pytest.mark.parametrize("has_token", [True, False])
def test_the_nightly_job_example(cli, sqlite_url, has_token):
    def run_job(key, *command):
        script = ROOT / "examples" / "nightly_job.sh"
        env = {**cli.env, "no_proxy": "*"}
        return subprocess.run([script, url, key, *command], env=env, timeout=PATIENCE).returncode

    program("curl")
    cli.use(sqlite_url)
    cli("watchdog", "expect", "backup", "--cron", "0 2 * * *", "--tz", "UTC", "--timeout", "1h")
    _, url = listen(cli, sqlite_url)
    watcher = cli.start("watch", "--name", "default")
    if not has_token:
        url += cli("watchdog", "url", "backup").removesuffix("/backup\n")
        del cli.env["TIMEOUTMAP_TOKEN"]
    assert run_job("backup", "sh", "-c", "exit 3") == 3
    assert watcher.stdout.readline() == "down backup: sh ended with status 3\n"
    assert run_job("backup", "true") == 0
    assert watcher.stdout.readline() == "recovered backup\n"
    run_job("backup", "sh", "-c", "kill $PPID")  # so that only the start is reported
    with expecting(sqlite_url) as dog:
        assert dog.get("backup").started
    assert run_job("typo", "true") != 0
