"""The status page in a real browser, its JSON and metrics, and the view beneath them."""

import http.client
import json
import threading

import pytest
import uvicorn
from playwright.sync_api import expect
from prometheus_client import CollectorRegistry
from starlette.applications import Starlette
from starlette.routing import Mount
from support import PATIENCE, free_port, outlast, wait_until

from timeoutmap import Presence, TimeoutMap
from timeoutmap.metrics import StatsCollector
from timeoutmap.schedule import Scheduler, cron, every, once
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.viewer import StoreView
from timeoutmap.web import create_app

expect.set_options(timeout=PATIENCE * 1000)
NASTY = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(browser):
    page = browser.new_page()
    yield page
    page.close()


def serve(cli, store):
    return cli.start("web", "--port", "0", "--store", store).stdout.readline().split()[-1]


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        result = response.status, response.read().decode()
    connection.close()
    return result


def shared(store, timeout=1000, **options):
    return SharedTimeoutMap(timeout, store=store, **{"name": "m", "pauses": "count", **options})


def test_maps_can_be_searched_and_paged_and_refresh_by_themselves(cli, store, page):
    with shared(store, name=NASTY) as m:
        m.on_timeout(print, group="pager")
    with shared(store, name=NASTY) as m:
        m.insert_or_update_many(f"key-{n}" for n in range(600))
        m.flush()
        page.goto(serve(cli, store))
        expect(page.locator("dl")).to_contain_text("lag of pager")
        expect(page.locator("dd").last).to_have_text("600")
        first = page.locator(".keys .name").all_inner_texts()
        page.get_by_text("Next page").click()
        expect(page.locator(".keys .name").first).not_to_have_text(first[0])
        assert set(first).isdisjoint(page.locator(".keys .name").all_inner_texts())

        page.get_by_label("Search").fill("IMG")
        page.get_by_label("Search").press("Enter")
        expect(page.locator(".keys")).to_contain_text("None.")
        m.insert_or_update(NASTY)
        expect(page.locator(".keys .name")).to_have_text([NASTY])
        expect(page.locator(".events .name").first).to_have_text(NASTY)
        assert page.locator("img").count() == 0


def test_schedules_show_their_state(cli, job_store, page):
    release = threading.Event()

    def fail():
        raise OSError(NASTY)

    with Scheduler(store=job_store, tz="UTC", on_error=lambda *_: None) as jobs:
        jobs.add("a-" + NASTY, once(0), fail)
        jobs.add("b-resting", cron("0 2 * * *"), int)
        jobs.pause("b-resting")
        jobs.add("c-busy", once(0), lambda: release.wait(PATIENCE))
        jobs.add("d-orphan", every(0.1), "renamed")
        url = serve(cli, job_store)
        page.goto(url + "/schedules")
        badges = ["failing", "paused", "running", "overdue, unclaimed"]
        expect(page.locator(".badge")).to_have_text(badges)
        release.set()
    expect(page.locator(".error")).to_have_text(f"OSError: {NASTY}")
    page.goto(url + "/schedules?q=REST")
    expect(page.locator(".words")).to_have_text("at 02:00 every day")
    listed = json.loads(get(url, "/api/schedules")[1])
    assert [job["runs"] for job in listed] == [1, 0, 1, 0]
    assert "params" not in listed[0]
    assert 'timeoutmap_jobs{name="default",state="failing"} 1.0' in get(url, "/metrics")[1]


def test_it_says_when_the_store_is_down(cli, own_redis, page):
    own_redis.command("CONFIG", "SET", "requirepass", "hunter2")
    page.goto(url := serve(cli, own_redis.url.replace("://", "://:hunter2@")))
    expect(page.locator("main")).to_contain_text("no maps")
    with own_redis.killed():
        expect(page.locator("main")).to_contain_text("The store is down")
        status, body = get(url, "/api/maps")
        assert (status, "hunter2" in body + page.content()) == (503, False)
        assert "timeoutmap_store_up 0.0" in get(url, "/metrics")[1]


def test_it_is_read_only_and_checks_the_host(cli, sqlite_url):
    with shared(sqlite_url) as m, Presence(store=sqlite_url, name="chat") as chat:
        m["a"] = "a secret"
        chat.heartbeat("ann")
    url = serve(cli, sqlite_url)
    assert [get(url, "/", Host="other.example")[0], get(url, "/", "POST")[0]] == [400, 405]
    assert get(url, "/?map=nope")[0] == 404
    body = get(url, "/api/maps")[1]
    pages = {each["name"]: each["page"]["keys"][0] for each in json.loads(body)}
    assert (pages["m"]["key"], pages["chat"]["status"], "secret" in body) == ("a", "online", False)
    assert 'timeoutmap_keys{name="m"} 1.0' in get(url, "/metrics")[1]


def test_it_can_be_mounted(sqlite_url, page):
    Scheduler(store=sqlite_url).close()
    app, port = Starlette(routes=[Mount("/ops", create_app(sqlite_url))]), free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error", ws="none"))
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    wait_until(lambda: server.started)
    page.goto(f"http://127.0.0.1:{port}/ops/")
    page.get_by_role("link", name="Schedules").click()
    expect(page.locator("main")).to_contain_text("no jobs")
    expect(page.locator("header")).to_have_css("display", "flex")
    server.should_exit = True
    thread.join()


def test_looking_moves_no_time_and_finds_an_exact_key_at_once(store):
    with shared(store, 100, pauses="forgive") as m:
        m.insert_or_update_many(range(30_000))
        m.insert_or_update("zzz")
    outlast(0.5)
    with StoreView(store) as view:
        [first] = view.keys("m", "zzz").keys
        outlast(0.05, view.maps)
        assert view.keys("m", "zzz").keys == [first]
        assert view.keys("m", "29999").keys[0].key == 29999


def test_the_collector(manual_clock):
    m, jobs = TimeoutMap(10, clock=manual_clock), Scheduler(clock=manual_clock).start()
    down = shared(f"redis://127.0.0.1:{free_port()}")
    registry = CollectorRegistry()
    registry.register(StatsCollector({"m": m, "chat": Presence(), "jobs": jobs, "down": down}))
    m.insert_or_update_many(["a", "b"])
    jobs.add("a", once(1), int)
    manual_clock.advance(10)
    value = registry.get_sample_value
    assert value("timeoutmap_timeouts_total", {"name": "m"}) == 2
    assert (
        value("timeoutmap_keys", {"name": "chat"}) == value("timeoutmap_up", {"name": "down"}) == 0
    )
    assert value("timeoutmap_scheduler_runs_total", {"name": "jobs"}) == 1
    down.close()
