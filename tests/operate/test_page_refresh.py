"""The status page refreshes without disturbing its reader, and stale data always looks stale."""

import contextlib
import re

import pytest
from pages import expect, get, hurry, serving, shared

from timeoutmap.watchdog import Watchdog
from timeoutmap.web import create_app


def expect_stale(page, words):
    expect(page.locator("#freshness")).to_contain_text(words)
    expect(page.locator("#freshness")).to_be_in_viewport(ratio=1)
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    expect(page).to_have_title(re.compile("^Stale"))


def expect_live(page):
    expect(page.locator("#age")).to_contain_text("Updated")
    expect(page.locator("#outage")).to_be_empty()
    expect(page.locator("main")).to_have_css("filter", "none")


def selected(page):
    return page.evaluate("getSelection().toString()")


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def stoppable(request, tmp_path):
    """A store's URL, and a context manager within which that store is away."""
    if request.param == "redis":
        server = request.getfixturevalue("own_redis")
        return server.url, server.killed
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_url")
        return url, request.getfixturevalue("postgres_server").killed

    @contextlib.contextmanager
    def unmounted():
        folder.rename(tmp_path / "away")
        yield
        (tmp_path / "away").rename(folder)

    (folder := tmp_path / "volume").mkdir()
    return f"sqlite:///{folder}/store.db", unmounted


def test_an_outage_shows_under_a_selection_far_down_the_page(stoppable, serve, page):
    store, stopped = stoppable
    with shared(store) as m:
        m.update(dict.fromkeys(f"key-{n}" for n in range(40)))
    page.goto((url := serve(store)) + "/?map=m")
    last = page.locator(".keys bdi").last
    last.scroll_into_view_if_needed()
    last.select_text()
    key = last.inner_text()
    expect(page.locator("header")).not_to_be_in_viewport()
    with stopped():
        hurry(page)
        expect_stale(page, "The store is down")
        expect(page.locator(".keys .name")).to_have_count(40)
        assert get(url, "/api/maps")[0] == 503
        assert "timeoutmap_store_up 0.0" in get(url, "/metrics")[1]
    with shared(store) as m:
        m["another"] = None
    expect(page.locator(".keys .name")).to_have_count(41)  # unhurried: the timer is still going
    expect_live(page)
    assert selected(page) == key


def test_rows_move_around_a_selection_and_one_that_is_kept_looks_old(sqlite_url, serve, page):
    names = page.locator(".keys .name > a > bdi")
    with Watchdog(1000, store=sqlite_url, pauses="count") as dog:
        for key in "abc":
            dog.heartbeat(key)
        dog.flush()
        page.goto(serve(sqlite_url) + "/?map=default")
        names.last.select_text()
        page.get_by_label("Lists").get_by_text("Events").evaluate("link => link.focus()")

        dog.fail("c", "smoke")
        dog.flush()
        hurry(page)
        expect(names).to_have_text(["c", "a", "b"])
        assert selected(page) == "c"

        dog.forget("c")
        dog.heartbeat("d")
        dog.flush()
        hurry(page)
        expect(names).to_have_text(["c", "a", "b", "d"])
        expect(page.locator(".keys tr[data-id]").first).to_have_css("filter", "grayscale(1)")
        expect(page.locator("#age")).to_contain_text("except what you have selected")
        expect(page.get_by_label("Lists").get_by_text("Events")).to_be_focused()
        assert selected(page) == "c"

        page.evaluate("getSelection().empty()")
        hurry(page)
        expect(names).to_have_text(["a", "b", "d"])


def test_a_refresh_swallows_no_click_and_no_typing(sqlite_url, serve, page):
    with shared(sqlite_url) as m:
        page.clock.set_fixed_time(0)  # so that the press stays a click, however slow this machine
        page.goto(serve(sqlite_url))
        page.get_by_label("Search").fill("half a wor")
        m["a"] = None
        hurry(page)
        expect(page.locator(".contents")).to_contain_text("1 present")
        expect(page.get_by_label("Search")).to_be_focused()
        expect(page.get_by_label("Search")).to_have_value("half a wor")

        page.get_by_role("link", name="m", exact=True).hover()
        page.mouse.down()
        with shared(sqlite_url, name="above") as above:
            above["a"] = None
        for _ in range(2):  # the second request shows that the first reply has been dealt with
            with page.expect_request_finished():
                hurry(page)
        page.mouse.up()
        expect(page.locator("h1 bdi")).to_have_text("m")


def test_it_turns_stale_when_its_server_hangs_or_fails_or_ends(sqlite_url, page):
    shared(sqlite_url).close()
    with serving(create_app(sqlite_url)) as url:
        page.clock.install()
        page.goto(url)
        hung = []
        page.route(url, lambda route: hung.append(route))
        with page.expect_request(url + "/"):
            hurry(page)
        page.clock.fast_forward(12_000)
        expect_stale(page, re.compile(r"Stale: last updated \d\d s ago"))

        hung[0].fulfill(status=502, body="Bad Gateway")
        expect_stale(page, "HTTP 502")
        page.unroute(url)
        hurry(page)
        expect_live(page)
    hurry(page)
    expect_stale(page, "server is not answering")


def test_it_waits_for_a_sqlite_file(sqlite_url, serve, page, tmp_path):
    page.goto(serve(sqlite_url))
    expect_stale(page, "does not exist")
    assert list(tmp_path.iterdir()) == []
    shared(sqlite_url).close()
    hurry(page)
    expect(page.locator("h1")).to_have_text("All is well")
    expect_live(page)
