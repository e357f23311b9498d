"""`--notify` and `--on` from end to end, with a webhook on loopback."""

import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from relay import way_to
from support import PATIENCE, python, running, wait_until

from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import Watchdog

SENSORS = [f"sensor-{number}" for number in range(100)]
WATCH, LISTEN = ("watch", "--name", "default"), ("watchdog", "listen", "--port", "0")


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url = f"json://127.0.0.1:{self.server_port}/s3cret"
        self.messages, self.refusals, self.is_down = [], 0, False


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if is_down := self.server.is_down:
            self.server.refusals += 1
        else:
            self.server.messages.append(body["message"])
        self.send_response(503 if is_down else 200)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def webhook():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def is_all_handled(store):
    with StoreView(store) as view:
        return [group.lag for group in view.map("default").groups] == [0]


def test_one_message_for_an_outage_one_for_its_end_and_none_is_lost(cli, store, webhook, stack):
    cli.use(store)
    cli.env |= {"TIMEOUTMAP_TOKEN": "token", "TIMEOUTMAP_NOTIFY": webhook.url}
    dog = stack.enter_context(Watchdog(1000, store=store, pauses="count"))
    first = cli.start(*LISTEN, "--wait", "1s")
    first.stdout.readline()
    with StoreView(store) as view:
        assert view.map("default").pauses == "forgive"

    def report(timeout):
        for key in SENSORS:
            dog.expect(key, timeout=timeout)
            dog.heartbeat(key)

    report(0.3)
    wait_until(lambda: webhook.messages)
    report(1000)
    wait_until(lambda: webhook.messages[1:] and is_all_handled(store))
    down, back = webhook.messages
    assert "100 down" in down
    assert "100 recovered" in back

    webhook.is_down = True
    dog.fail("sensor-7", "no power at https://ann:hunter2@example.org")
    wait_until(lambda: webhook.refusals)
    complaint = next(line for line in first.stderr if "Digest" in line)
    assert ("did not take a message" in complaint, "s3cret" in complaint) == (True, False)
    first.kill()
    assert "s3cret" not in "".join(first.communicate())
    webhook.is_down = False
    cli.start(*WATCH, "--wait", "1ms")
    wait_until(lambda: webhook.messages[2:] and is_all_handled(store))
    [failure] = webhook.messages[2:]
    assert ("sensor-7" in failure, "no power" in failure, "hunter2" in failure) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("command", [WATCH, LISTEN], ids=["watch", "listen"])
def test_a_store_that_is_down_is_waited_for_and_reported(cli, store, webhook, stack, command):
    program = """
    import sys
    from timeoutmap._cli import notify, run
    notify.DOWN_SECONDS, notify._CHECK_SECONDS = 0.1, 0.05
    sys.exit(run())
    """
    with Watchdog(1000, store=store) as dog:
        dog.fail("pump", "dry")
    way = stack.enter_context(way_to(store))
    arguments = *command, "--store", way.url, "--notify", webhook.url, "--wait", "1ms"
    env, pipes = cli.env | {"TIMEOUTMAP_TOKEN": "token"}, {"stdout": subprocess.PIPE}
    with way.down():
        process = stack.enter_context(running(python(program, *arguments), env=env, **pipes))
        wait_until(lambda: webhook.messages)
    wait_until(lambda: len(webhook.messages) == 3)
    assert webhook.messages[0].startswith("The store is down")
    assert "The store is back." in webhook.messages
    assert any("pump" in message for message in webhook.messages)
    with way.down():
        wait_until(lambda: webhook.messages[3:])
    wait_until(lambda: webhook.messages[4:])
    assert [message[:17] for message in webhook.messages[3:]] == [
        "The store is down",
        "The store is back",
    ]
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 143


def test_listen_refuses_an_empty_url(cli, sqlite_url):
    cli.use(sqlite_url)
    cli.env["TIMEOUTMAP_TOKEN"] = "token"
    status, _, errors = cli.run(*LISTEN, "--notify", "")
    assert (status, "needs an Apprise URL" in errors) == (2, True)


def test_listen_ends_if_the_store_comes_up_without_its_watchdog(cli, redis_url, stack):
    way = stack.enter_context(way_to(redis_url))
    cli.env["TIMEOUTMAP_TOKEN"] = "token"
    with way.down():
        server = cli.start(*LISTEN, "--store", way.url)
        assert "waiting for it" in server.stderr.readline()
    assert "has no watchdog" in server.communicate(timeout=PATIENCE)[1]
    assert server.returncode == 1


@pytest.mark.parametrize("group", [(), ("--group", "g")], ids=["alone", "group"])
def test_exec_runs_on_the_events_that_are_chosen(cli, sqlite_url, stack, tmp_path, group):
    cli.use(sqlite_url)
    dog, log = stack.enter_context(Watchdog(1000, store=sqlite_url)), tmp_path / "log"
    dog.fail("pump", "dry")
    dog.flush()
    log.touch()
    command = f'echo "$TIMEOUTMAP_EVENT $TIMEOUTMAP_KEY" >> {log}'
    cli.start(*WATCH, "--exec", command, "--on", "down", "--on", " Recovered", *group)
    wait_until(log.read_text)
    dog.expect("slow", late_after=0.001)
    wait_until(lambda: dog.get("slow").health == "late")
    dog.heartbeat("pump")
    wait_until(lambda: "recovered" in log.read_text())
    assert log.read_text() == "down pump\nrecovered pump\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--name", "default", "--notify", "nonsense://s3cret"), "needs an Apprise URL"),
        (("--name", "map", "--notify", "json://127.0.0.1/s3cret"), "--notify needs a watchdog"),
        (("--name", "default", "--notify", ""), "can't be empty"),
        (("--name", "default", "--exec", ""), "can't be empty"),
        (("--name", "default", "--on", "down"), "--on needs --exec"),
        (("--name", "map", "--exec", "true", "--on", "down"), "'joined', 'timeout', 'removed'"),
    ],
)
def test_a_mistake_is_named(cli, sqlite_url, arguments, message):
    cli.use(sqlite_url)
    Watchdog(1000, store=sqlite_url).close()
    SharedTimeoutMap(1000, store=sqlite_url, name="map", pauses="count").close()
    status, _, errors = cli.run("watch", *arguments)
    assert (bool(status), message in errors, "s3cret" in errors) == (True, True, False)
