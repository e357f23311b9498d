"""The example chat in a Chromium that throttles timers and keeps a back/forward cache.

Playwright turns both off, and makes every page visible, so this speaks the DevTools protocol.
"""

import json
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from playwright.sync_api import expect
from support import PATIENCE, free_port, is_listening, program, running, wait_until
from websockets.sync.client import connect

FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # Otherwise a hidden tab is left alone for up to five minutes.
    "--enable-features=IntensiveWakeUpThrottling:grace_period_seconds/1",
]


class Tab:
    def __init__(self, socket):
        self._socket = socket

    def call(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while "id" not in (reply := json.loads(self._socket.recv(PATIENCE))):
            pass
        return reply.get("result", {})  # there is none in the middle of a navigation

    def evaluate(self, code):
        return self.call("Runtime.evaluate", expression=code).get("result", {}).get("value")


@pytest.fixture
def open_tab(stack, tmp_path):
    port = free_port()
    flags = [*FLAGS, f"--remote-debugging-port={port}", f"--user-data-dir={tmp_path}"]
    command = [program("chromium"), *flags, "about:blank"]
    chromium = stack.enter_context(running(command, stderr=subprocess.DEVNULL))
    stack.callback(chromium.wait, PATIENCE)
    stack.callback(chromium.terminate)
    wait_until(lambda: is_listening(port))

    def open_tab(url):
        request = Request(f"http://127.0.0.1:{port}/json/new", method="PUT")
        with build_opener(ProxyHandler({})).open(request) as reply:
            address = json.load(reply)["webSocketDebuggerUrl"]
        tab = Tab(stack.enter_context(connect(address, proxy=None)))
        tab.call("Page.navigate", url=url)
        return tab

    return open_tab


def test_a_hidden_tab_stays_away(serve, enter, open_tab):
    timeout = 1.5
    server = serve(timeout=timeout)
    ann, bob = enter(server, "ann"), open_tab(f"{server.url}/?name=bob")
    expect(ann.sees("bob", "#here")).to_have_class("online")
    bob.evaluate("let tick = Date.now(); setInterval(() => (tick = Date.now()), 10)")
    open_tab("about:blank")
    expect(ann.sees("bob", "#here")).to_have_class("away")
    ann.heard.clear()

    # Heartbeats from a timer would by now have stopped for longer than the timeout.
    wait_until(lambda: bob.evaluate("Date.now() - tick") > (timeout + 1) * 1000)
    ann.say("still there?")
    wait_until(lambda: "still there?" in bob.evaluate("document.body.textContent"))
    assert [frame for frame in ann.heard if "bob" in frame] == []
    bob.call("Page.bringToFront")
    expect(ann.sees("bob", "#here")).to_have_class("online")


def test_a_page_in_the_cache_leaves_its_room_and_returns(serve, enter, open_tab):
    server = serve(timeout=600, linger=0.3)
    lobby, python = enter(server, "ann"), enter(server, "cyd", "python")
    bob = open_tab(f"{server.url}/?name=bob")
    wait_until(lambda: bob.evaluate("window.isFirstLoad = document.links.length > 0"))

    for step, now_in, was_in in [
        ("document.links[1].click()", python, lobby),
        ("history.back()", lobby, python),
    ]:
        expect(was_in.sees("bob", "#here")).to_be_visible()
        bob.evaluate(step)
        expect(now_in.sees("bob", "#here")).to_have_class("online")
        expect(was_in.sees("bob", "#elsewhere")).to_have_class("online", timeout=5000)
    assert bob.evaluate("window.isFirstLoad"), "the page didn't come from the cache"
