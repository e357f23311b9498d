"""Lost alerts, slow callbacks and hung jobs, in the view, the page, its JSON and the metrics."""

import html
import json
import re
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from support import PATIENCE, wait_until

from timeoutmap import Retry
from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import Record, Swap
from timeoutmap.schedule import Scheduler, every, once
from timeoutmap.schedule._stored.records import SPACE
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView, _view
from timeoutmap.viewer._jobs import find_jobs
from timeoutmap.watchdog import Watchdog

OPTIONS = {"name": "m", "pauses": "count", "on_error": lambda *_: None}


def fail(event):
    raise ConnectionError("the pager is down")


def clock_at(**ago):
    return ManualClock(datetime.now(UTC) - timedelta(**ago))


def trouble(store):
    with StoreView(store) as view:
        return {each.kind: each for each in view.overview().trouble}


def fetch(url):
    with urlopen(url, timeout=PATIENCE) as response:
        return response.read().decode()


def lose(store, keys, hours_ago):
    clock = clock_at(hours=hours_ago)
    with SharedTimeoutMap(10**6, store=store, clock=clock, retry=Retry(2, 1), **OPTIONS) as m:
        m.subscribe(fail, group="pager")
        m.insert_or_update_many(list(keys))
        clock.advance(5)


def test_an_event_that_is_given_up_shows_for_a_day(store, serve):
    lose(store, "a", hours_ago=60)
    assert "lost" not in trouble(store)
    lose(store, "bc", hours_ago=30)
    lose(store, "d", hours_ago=23)
    found = trouble(store)
    assert (found["lost"].count, found["lost"].group, "retrying" in found) == (3, "pager", False)
    assert timedelta(hours=22) < datetime.now(UTC) - found["lost"].since < timedelta(hours=24)
    url = serve(store).rstrip("/")
    assert "3 events are lost" in (page := fetch(url))
    assert "timeoutmap groups remove" in page  # the group has no handler now
    assert json.loads(fetch(f"{url}/api/overview"))["trouble"][0]["kind"] == "lost"
    assert 'timeoutmap_trouble{kind="lost",name="m"} 1.0' in (text := fetch(f"{url}/metrics"))
    assert 'timeoutmap_group_lost{group="pager",name="m"} 3.0' in text


def test_a_retry_that_succeeds_leaves_no_trouble(sqlite_url):
    clock, calls = clock_at(hours=0), [print, print, fail]
    with SharedTimeoutMap(100, store=sqlite_url, clock=clock, retry=Retry(2, 9), **OPTIONS) as m:
        m.subscribe(lambda event: calls.pop()(event), group="pager")
        m["a"] = 1
        clock.advance(1)
        del m["a"]
        clock.advance(1)
        assert trouble(sqlite_url)["retrying"].count == 2
        clock.advance(10)
        assert (calls, trouble(sqlite_url)) == ([], {})


def test_a_slow_callback_has_not_failed(sqlite_url, monkeypatch):
    go_on = threading.Event()
    with SharedTimeoutMap(1000, store=sqlite_url, **OPTIONS) as m:
        m.subscribe(lambda event: go_on.wait(PATIENCE), group="pager")
        m["a"] = 1
        with closing(open_store(sqlite_url)) as opened:
            groups = opened.records("groups:m")
            wait_until(lambda: any(_view.read_progress(r).parked for r in groups.scan("")[0]))
        assert trouble(sqlite_url) == {}
        monkeypatch.setattr(_view, "LONG_CALL_SECONDS", -1)
        assert [(kind, each.count) for kind, each in trouble(sqlite_url).items()] == [("slow", 1)]
        go_on.set()
        wait_until(lambda: not trouble(sqlite_url))


def test_a_digest_that_fails_waits_for_a_retry(sqlite_url):
    clock = clock_at(hours=0)
    with Watchdog(1000, store=sqlite_url, clock=clock, **OPTIONS) as dog:
        dog.on_digest(fail, group="chat", wait=1)
        dog.fail("pump", "stuck")
        clock.advance(3)
        assert trouble(sqlite_url)["retrying"].count == 1


@pytest.mark.parametrize(("body", "retrying"), [("0 0", 0), ("0 0 0 4 9 9", 4)])
def test_a_group_of_an_older_format(sqlite_url, body, retrying):
    SharedTimeoutMap(1000, store=sqlite_url, **OPTIONS).close()
    with closing(open_store(sqlite_url)) as opened:
        opened.records("groups:m").swap([Swap("g", "", Record("g", "1", None, "", body))])
    with StoreView(sqlite_url) as view:
        [group] = view.map("m").groups
    assert (group.lag, group.retrying, group.lost) == (retrying, retrying, 0)


def test_a_run_is_stuck_after_two_later_slots_and_a_minute(sqlite_url, serve, monkeypatch):
    def stuck_after(seconds):
        later = [job._replace(now_us=job.now_us + seconds * 1_000_000) for job in found]
        return [job.record.id for job in later if "stuck" in job.states()]

    go_on = threading.Event()
    schedules = {"often": every(0.1), "hourly": every(3600).starting(0), "once": once(0)}
    with Scheduler(store=sqlite_url, lease=9000) as jobs, StoreView(sqlite_url) as view:
        for id, schedule in schedules.items():
            jobs.add(id, schedule, lambda: go_on.wait(PATIENCE))
        wait_until(lambda: view.job_page(state="running").total == 3)
        with closing(open_store(sqlite_url)) as opened:
            found = find_jobs(opened.records(SPACE + "default"))
        assert stuck_after(30) == []
        assert stuck_after(61) == stuck_after(7000) == ["often"]
        assert stuck_after(7201) == ["hourly", "often"]
        assert stuck_after(10_000) == []  # their process would have died
        monkeypatch.setattr("timeoutmap.viewer._jobs.LONG_CALL_SECONDS", 0)
        assert wait_until(lambda: trouble(sqlite_url).get("jobs_stuck")).examples == ("often",)
        url = serve(sqlite_url).rstrip("/")
        assert "1 job is stuck" in fetch(url)
        assert 'timeoutmap_trouble{kind="jobs_stuck",name="default"} 1.0' in fetch(f"{url}/metrics")
        go_on.set()


def test_keys_that_are_urls_show_no_password_and_still_lead_on(store, serve):
    def read(path):
        text = fetch(url + path)
        assert "hunter2" not in text
        return text

    def link(text, id):
        found = re.search(f'<a data-id="{re.escape(id)}" href="(.*?)"', html.unescape(text))
        return found and found[1]

    keys = [f"rtsp://admin:hunter2@cam-{n:03}" for n in range(120)]
    with Watchdog(1000, store=store, **OPTIONS) as dog:
        for key in *keys, ("db://me:hunter2@h", b"db://me:hunter2@h"):
            dog.fail(key, "dark")
        for key in "https://h/?token=hunter2a", "https://h/?token=hunter2b":
            dog.heartbeat(key)
    url = serve(store).rstrip("/")
    for path in "/", "/?q=cam", "/api/overview", "/api/maps", "/api/events?map=m":
        assert ":***@cam-" in read(path)
    path, cameras = "/?map=m&status=down", []
    while path:
        page = read(path)
        cameras += re.findall(r"<bdi>rtsp://admin:\*+@cam-(\d+)", page.partition("<table")[2])
        path = link(page, "next")
    assert sorted(cameras) == [f"{n:03}" for n in range(120)]
    for search, shown in (
        ("cam-007", "rtsp://admin:***@cam-007"),
        ("db:", ("db://me:***@h", b"db://me:***@h")),
    ):
        assert "dark" in read(link(read(f"/?map=m&q={search}"), repr(shown)))
    assert json.loads(read("/api/maps?map=m&q=admin:hu"))[0]["page"]["keys"] == []
    with pytest.raises(HTTPError) as refused:
        read("/api/events?" + urlencode({"map": "m", "key": "https://h/?token=***"}))
    with refused.value:
        assert b"several keys" in refused.value.read()


def test_names_and_ids_that_are_urls_show_no_password_and_still_lead_on(sqlite_url, serve, cli):
    name, jobs_name, id = (f"db://me:hunter2@{host}" for host in ("map", "set", "job"))
    with Watchdog(1000, store=sqlite_url, name=name) as dog:
        dog.on_alarm(print, group="db://me:hunter2@group")
        dog.expect("pump")
    with Scheduler(store=sqlite_url, name=jobs_name, on_error=lambda *_: None) as jobs:
        jobs.add(id, once(0), lambda: 1 / 0)
        wait_until(lambda: jobs.history(id))
    url = serve(sqlite_url)
    paths = ["/", "/?q=me", "/metrics", "/api/overview", "/api/maps", "/api/schedules"]
    pages = ""
    for path in paths:  # which grows, until each link has been followed
        pages += (page := html.unescape(fetch(url + path)))
        paths += set(re.findall('<a [^>]*href="(.*?)"', page)) - set(paths)
    assert "hunter2" not in pages
    assert "<title>db://me:***@job · job" in pages
    assert "<title>pump · db://me:***@map" in pages
    assert fetch(f"{url}/api/schedules?q=me:hu") == "[]"
    for command in ("keys", "list"), ("watchdog", "list"), ("schedule", "list"):
        errors = cli.run(*command, "--name", "typo", "--store", sqlite_url)[2]
        assert ("db://me:***@" in errors, "hunter2" in errors) == (True, False)
