import os
import re
import subprocess
import sys
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from support import PATIENCE, ROOT, free_port, is_listening, running, wait_until

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def serve(stack):
    """Starts servers, which must print no error but what the pattern `logs` matches."""

    def serve(*args, logs="", **settings):
        port = free_port()
        command = [sys.executable, ROOT / "examples/chat/app.py", "--port", str(port), *args]
        env = os.environ | {f"CHAT_{name.upper()}": str(to) for name, to in settings.items()}
        server = stack.enter_context(running(command, env=env, stderr=subprocess.PIPE))
        stack.callback(check_quiet, server, logs)
        wait_until(lambda: is_listening(port) or server.poll())
        server.port, server.url = port, f"http://127.0.0.1:{port}"
        return server

    return serve


def check_quiet(server, logs):
    server.terminate()
    printed = server.communicate(timeout=PATIENCE)[1]
    assert re.sub(logs, "", printed) == "", printed


class Visitor:
    """Someone's page of the chat."""

    def __init__(self, page):
        self.page, self.heard, self.sockets = page, [], []
        self.messages, self.unsent = page.locator("#messages p"), page.locator("#unsent li")
        self.banner, self.store_banner = page.locator("#cut-off"), page.locator("#store-down")
        self.mood, self.mood_note = page.get_by_label("Your mood"), page.locator("#mood-note")
        page.on("websocket", self._record)

    def _record(self, socket):
        self.sockets.append(socket)
        socket.on("framereceived", lambda frame: self.heard.append(frame))

    def sees(self, name, within="#people"):
        named = self.page.get_by_text(name, exact=True)
        return self.page.locator(f"{within} li").filter(has=named)

    def say(self, text):
        self._fill("Message", text)

    def set_mood(self, text):
        self._fill("Your mood", text)

    def _fill(self, label, text):
        self.page.get_by_label(label).fill(text)
        self.page.get_by_label(label).press("Enter")

    def until(self, condition):
        """Wait, while letting Playwright hand over its events."""
        wait_until(lambda: self.page.evaluate("true") and condition())


@pytest.fixture
def visit(browser, stack):
    """Opens pages, which must throw no error."""
    errors = []
    usual = stack.enter_context(browser.new_context())

    def visit(server, query, **device):
        context = stack.enter_context(browser.new_context(**device)) if device else usual
        visitor = Visitor(context.new_page())
        visitor.page.on("pageerror", lambda error: errors.append(error))
        visitor.page.goto(f"{server.url}/?{urlencode(query)}")
        return visitor

    yield visit
    assert errors == []


@pytest.fixture
def enter(visit):
    def enter(server, name, room="lobby", **device):
        visitor = visit(server, {"name": name, "room": room}, **device)
        expect(visitor.sees(name, "#here")).to_be_visible()
        return visitor

    return enter
