"""What the tests of the status page share."""

import contextlib
import http.client
import json
import socket
import threading

import uvicorn
from playwright.sync_api import expect
from support import PATIENCE, wait_until

from timeoutmap.shared import SharedTimeoutMap

expect.set_options(timeout=PATIENCE * 1000)

NASTY = "<img src=x onerror=alert(1)>"


def shared(store, timeout=1000, **options):
    return SharedTimeoutMap(timeout, store=store, **{"name": "m", "pauses": "count", **options})


@contextlib.contextmanager
def serving(app):
    """Serve an ASGI app on a thread, which starts far sooner than a process, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    with contextlib.closing(connection):
        connection.request(method, path, headers=headers)
        with connection.getresponse() as response:
            return response.status, response.read().decode()


def get_json(url, path):
    status, body = get(url, path)
    assert status == 200, body
    return json.loads(body)


def hurry(page):
    """Have the page refresh now, as it does when its tab comes back into sight."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def search(page, text):
    page.get_by_label("Search").fill(text)
    with page.expect_navigation():
        page.get_by_label("Search").press("Enter")


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).first.click()


def texts_on_all_pages(page, selector):
    texts = page.locator(selector).all_inner_texts()
    while page.get_by_text("Next page").count():
        follow(page, "Next page")
        texts += page.locator(selector).all_inner_texts()
    return texts
