"""What the status page shows of jobs, in a real browser."""

import contextlib
import re
import sqlite3
import threading

from pages import NASTY, expect, follow, get, get_json, search, texts_on_all_pages
from support import PATIENCE, wait_until

from timeoutmap import Retry
from timeoutmap.schedule import Scheduler, cron, every, once

NIGHTLY = cron("0 2 * * *")


def scheduler(store, tz="UTC"):
    return Scheduler(store=store, tz=tz, on_error=lambda *_: None)


def test_jobs_show_their_state(sqlite_url, serve, page):
    release = threading.Event()

    def fail():
        raise OSError(NASTY)

    url = serve(sqlite_url)
    with scheduler(sqlite_url) as jobs:
        jobs.add("a-" + NASTY, once(0), fail)
        jobs.add("b-resting", NIGHTLY, int)
        jobs.pause("b-resting")
        jobs.add("c-busy", once(0), lambda: release.wait(PATIENCE))
        jobs.add("d-orphan", every(0.1), "renamed")
        wait_until(lambda: len(get_json(url, "/api/overview")["trouble"]) == 2)
        page.goto(url + "/schedules")
        badges = ["failing", "paused", "running", "overdue, unclaimed"]
        expect(page.locator(".badge")).to_have_text(badges)
        release.set()
    expect(page.locator(".error")).to_have_text(f"OSError: {NASTY}")
    search(page, "REST")
    expect(page.locator(".words")).to_have_text("at 02:00 every day")
    listed = get_json(url, "/api/schedules")
    assert [job["runs"] for job in listed] == [1, 0, 1, 0]
    assert 'timeoutmap_jobs{name="default",state="failing"} 1.0' in get(url, "/metrics")[1]


def test_a_job_shows_its_zone_its_retry_and_its_history_but_no_secret(job_store, serve, page):
    attempts = []

    def report(token):
        attempts.append(token)
        if len(attempts) == 3:
            raise OSError(f"postgresql://app:hunter2@db/app refused {token}")

    with scheduler(job_store, "Asia/Tokyo") as jobs:
        jobs.add("report", NIGHTLY, report, params={"token": "s3same-42"}, retry=Retry(delay=600))
        for count in 1, 2, 3:
            jobs.run_now("report")
            wait_until(lambda count=count: len(jobs.history("report")) == count)
    page.goto(url := serve(job_store))
    follow(page, "report")
    expect(page.locator(".next")).to_contain_text(re.compile(r"retry .*\d in 10 min"))
    expect(page.locator(".next")).to_contain_text(re.compile(r"-\d\d-\d\d 02:00:00 Asia/Tokyo"))
    outcomes = page.locator(".history .badge:not(.manual)")
    expect(outcomes).to_have_text(["failed", "succeeded", "succeeded"])
    expect(page.locator(".picture g")).to_have_class(["succeeded", "succeeded", "failed"])
    expect(page.get_by_role("img")).to_have_accessible_name("3 attempts, of which 1 failed")
    expect(page.locator(".history .error")).to_contain_text("refused")
    for path in "/", "/schedules", "/schedules?job=report", "/api/schedules", "/api/overview":
        assert not re.search("hunter2|s3same", get(url, path)[1])


def test_no_job_is_left_out(sqlite_url, serve, page):
    with scheduler(sqlite_url) as jobs:
        for n in range(510):
            jobs.add(f"job-{n:03}", NIGHTLY, "elsewhere")
        jobs.add("zz-last", once(0), lambda: 1 / 0)
        wait_until(lambda: jobs.history("zz-last"))
    with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db, db:
        db.execute("UPDATE timeoutmap_record_v3 SET body = 'junk' WHERE id = 'job-007'")
    page.goto(serve(sqlite_url))
    expect(page.locator(".examples a")).to_have_text(["zz-last", "job-007"])
    follow(page, "job-007")
    expect(page.locator(".states")).to_have_text("unreadable")
    follow(page, "Schedules")
    follow(page, "Failing")
    expect(page.locator(".jobs .name")).to_have_text(["zz-last"])
    follow(page, "All")
    search(page, "job-1")
    assert texts_on_all_pages(page, ".jobs .name a") == [f"job-{n}" for n in range(100, 200)]
