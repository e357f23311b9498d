"""The example chat, in a real browser."""

import contextlib
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support import PATIENCE, ROOT, free_port, is_listening, running, wait_until

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def serve():
    """Starts servers, which must print no error."""
    with contextlib.ExitStack() as stack:

        def serve(*args, **settings):
            port = free_port()
            command = [sys.executable, ROOT / "examples/chat/app.py", "--port", str(port), *args]
            env = os.environ | {f"CHAT_{name.upper()}": str(to) for name, to in settings.items()}
            server = stack.enter_context(running(command, env=env, stderr=subprocess.PIPE))
            stack.callback(check_quiet, server)
            wait_until(lambda: is_listening(port))
            server.url = f"http://127.0.0.1:{port}"
            return server

        yield serve


def check_quiet(server):
    server.terminate()
    assert server.communicate(timeout=PATIENCE)[1] == ""


@pytest.fixture
def enter(browser):
    context = browser.new_context()

    def enter(server, name):
        page = context.new_page()
        page.frames_heard = []
        page.on(
            "websocket",
            lambda socket: socket.on(
                "framereceived", lambda frame: page.frames_heard.append(frame)
            ),
        )
        page.goto(server.url)
        page.get_by_label("Your name").fill(name)
        page.get_by_role("button", name="Enter").click()
        expect(person(page, name)).to_have_class("online")
        return page

    yield enter
    context.close()


def person(page, name):
    return page.locator("#people li").filter(has=page.get_by_text(name, exact=True))


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_two_people_talk_and_all_text_stays_text(serve, enter):
    server, odd = serve(), "<img src=x> bob"
    ann, bob = enter(server, "ann"), enter(server, odd)
    expect(person(ann, odd)).to_have_class("online")
    expect(person(bob, "ann")).to_have_class("online")

    bob.get_by_label("Message").fill("h")
    expect(ann.locator("#typing")).to_have_text(f"{odd} is typing…")
    say(bob, "<b>hi</b>")
    expect(ann.locator("#typing")).to_be_empty()
    expect(ann.locator("#messages p")).to_have_text("<b>hi</b>")
    assert ann.locator("img, #messages p b").count() == 0

    bob.get_by_role("link", name="# python").click()
    expect(person(ann, odd)).to_have_count(0)


@pytest.mark.parametrize("how", ["second tab", "reload"])
def test_no_flicker(serve, enter, how):
    server = serve(linger=3)
    ann, bob, cyd = (enter(server, name) for name in ("ann", "bob", "cyd"))
    expect(person(ann, "cyd")).to_have_class("online")
    ann.frames_heard.clear()
    if how == "reload":
        bob.reload()
    else:
        enter(server, "bob").close()
    # Cyd's linger begins after Bob's, so by its end anything about Bob would have shown.
    expect(person(bob, "bob")).to_have_class("online")
    cyd.close()
    expect(person(ann, "cyd")).to_have_class("offline")
    assert ann.frames_heard
    assert [frame for frame in ann.frames_heard if "bob" in frame] == []


def test_a_client_that_goes_silent_turns_offline(serve, enter):
    server = serve(timeout=3, linger=600)
    ann, bob = enter(server, "ann"), enter(server, "bob")
    expect(person(ann, "bob")).to_have_class("online")
    bob.evaluate("() => { WebSocket.prototype.send = () => {}; window.WebSocket = class {}; }")
    expect(person(ann, "bob")).to_have_class("offline")
    expect(person(ann, "bob")).to_contain_text("last seen")
    expect(person(ann, "ann")).to_have_class("online")


def test_a_killed_server_takes_its_user_offline(serve, enter, store):
    one, two = (serve(store=store, timeout=3) for _ in range(2))
    ann, bob = enter(one, "ann"), enter(two, "bob")
    expect(person(ann, "bob")).to_have_class("online")
    say(bob, "hello from the other process")
    expect(ann.locator("#messages p")).to_have_text("hello from the other process")
    two.kill()
    expect(person(ann, "bob")).to_contain_text("last seen")
    expect(person(ann, "ann")).to_have_class("online")


def test_several_workers_share_one_port(serve, enter, sqlite_url):
    server = serve("--workers", "3", "--store", sqlite_url)
    pages = [enter(server, name) for name in ("ann", "bob", "cyd")]
    for page in pages:
        expect(page.locator("#people .online")).to_have_count(3)
