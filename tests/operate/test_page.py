"""What the status page shows of maps, presences and watchdogs, in a real browser."""

import re
from datetime import UTC, datetime, timedelta

from pages import NASTY, expect, follow, get_json, hurry, search, shared, texts_on_all_pages
from support import wait_until

from timeoutmap import Presence, Retry
from timeoutmap.schedule import Scheduler, cron
from timeoutmap.watchdog import Watchdog


def ago(seconds):
    return datetime.now(UTC) - timedelta(seconds=seconds)


def test_the_overview_leads_from_trouble_to_the_key(store, serve, page):
    with Watchdog(3600, late_after=600, store=store, name="fleet", pauses="count") as dog:
        dog.heartbeat("pump")
        dog.expect("spare")
        dog.flush()
        page.goto(serve(store))
        expect(page.locator("h1")).to_have_text("All is well")

        dog.heartbeat("gate", seen_at=ago(1200))
        dog.fail("boiler", NASTY)
        dog.flush()
        hurry(page)
        expect(page.locator("h1")).to_have_text("2 things need attention")
        expect(page.locator(".trouble li")).to_contain_text(["1 key is down", "1 key is late"])
        expect(page.locator(".examples a")).to_have_text(["boiler", "gate"])

        follow(page, "1 key is down")
        expect(page.locator(".keys .name")).to_have_text(["boiler" + NASTY])
        follow(page, "All")
        expect(page.locator(".keys .badge")).to_have_text(["down", "late", "new", "up"])
        rows = page.locator(".keys tr[data-id]")
        expect(rows.nth(1)).to_contain_text(re.compile(r"late for .*20 min ago\s*60 min", re.S))
        expect(rows.nth(2)).to_contain_text("never")
        expect(page.locator(".events")).to_contain_text(NASTY)
        assert page.locator("img").count() == 0


def test_a_lost_feed_and_groups_in_trouble_are_on_the_overview(sqlite_url, serve, page):
    def fail(event):
        raise OSError

    with shared(sqlite_url, name="left") as m:
        m.on_timeout(print, group="pager")
    with (
        Watchdog(3600, feed_timeout=0.05, store=sqlite_url, pauses="count") as dog,
        shared(sqlite_url, 0.05, retry=Retry(delay=600), on_error=lambda *_: None) as m,
    ):
        m.on_timeout(fail, group="mailer")
        m["freezer"] = None
        dog.heartbeat("pump")
        page.goto(serve(sqlite_url))
        trouble = ["feed is lost", "group pager: No process", "group mailer: 1 event is waiting"]
        expect(page.locator(".trouble li")).to_contain_text(trouble)
        expect(page.locator(".examples a")).to_have_text(["freezer"])
        follow(page, "No process")
        expect(page.locator(".groups")).to_contain_text("no handler")


def test_all_that_timed_out_are_listed_with_their_last_heartbeat(sqlite_url, serve, page):
    silent = [f"silent-{n:02}" for n in range(60)]
    with shared(sqlite_url, 600) as m:
        m["first"] = None  # this connects, which may be slow
        for key in silent:
            m.insert_or_update(key, "v" * 500, seen_at=ago(598.5))
        wait_until(lambda: m.stats().timeouts == 60)
        m.insert_or_update_many(range(20))
    page.goto(serve(sqlite_url) + "/?map=m")
    expect(page.locator("aside .timeouts .name")).to_have_count(10)
    expect(page.locator(".timeouts td").nth(2)).to_contain_text("10 min ago")
    follow(page, "Show more")
    assert sorted(texts_on_all_pages(page, ".timeouts .name")) == silent
    search(page, "T-07")
    expect(page.locator(".name")).to_have_text(["silent-07"])


def test_what_nobody_polls_says_so(sqlite_url, serve, page):
    with shared(sqlite_url, 0.5, driver="manual") as m:
        m["boiler"] = None
    with Presence(store=sqlite_url, name="chat") as chat:
        chat.heartbeat("ann")
    url = serve(sqlite_url)
    wait_until(lambda: len(get_json(url, "/api/overview")["trouble"]) == 2)
    page.goto(url + "/?map=m")
    expect(page.locator(".trouble")).to_contain_text("1 key is overdue")
    expect(page.locator(".overdue-keys .name")).to_have_text(["boiler"])
    page.goto(url + "/?map=chat")
    expect(page.locator(".trouble")).to_contain_text(re.compile(r"time has stopped\s+since \d+:"))


def test_a_presence_is_counted_and_filtered_by_status(sqlite_url, serve, page):
    with Presence(store=sqlite_url, name="chat", linger=0) as chat:
        for n in range(55):
            chat.heartbeat(f"gone-{n}")
            chat.disconnect(f"gone-{n}")
        chat.heartbeat("zoe")
        chat.heartbeat("yan", away=True)
        wait_until(lambda: chat.users() == {"zoe": "online", "yan": "away"})
    page.goto(serve(sqlite_url) + "/?map=chat")
    expect(page.locator(".tabs a")).to_contain_text(["Online 1", "Away 1", "Offline 55"])
    assert page.locator(".keys .name").all_inner_texts()[:2] == ["zoe", "yan"]
    follow(page, "Away 1")
    expect(page.locator(".keys .name")).to_have_text(["yan"])
    follow(page, "Offline 55")
    assert len(set(texts_on_all_pages(page, ".keys .name"))) == 55


def test_paging_and_searching_find_each_key_once(store, serve, page):
    keys = [f"key-{n}" for n in range(120)]
    with shared(store, name=NASTY) as m:
        m.insert_or_update_many([*keys, b"\xffraw", ("eu", 7), NASTY])
    page.goto(serve(store))
    follow(page, NASTY)
    search(page, "KEY-")
    assert sorted(texts_on_all_pages(page, ".keys .name")) == sorted(keys)
    search(page, "key-1")
    assert sorted(texts_on_all_pages(page, ".keys .name")) == sorted(
        key for key in keys if "key-1" in key
    )
    for shown in r"b'\xffraw'", "('eu', 7)", NASTY:
        search(page, shown)
        expect(page.locator(".keys .name")).to_have_text([shown])
    assert page.locator("img").count() == 0


def test_one_search_covers_every_map_and_the_jobs(sqlite_url, serve, page):
    for n in range(16):
        with shared(sqlite_url, name=f"map-{n}") as m:
            m.insert_or_update_many(["needle", *range(50_000 if n == 15 else 1)])
    with Scheduler(store=sqlite_url, tz="UTC") as jobs:
        jobs.add("needlework", cron("0 2 * * *"), "sew")
    page.goto(serve(sqlite_url))
    search(page, "needle")
    expect(page.locator(".keys .name")).to_have_text(["needle"] * 16)
    expect(page.locator(".jobs .name a")).to_have_text(["needlework"])
    search(page, "haystack")
    expect(page.locator("h1")).to_have_text("No match for haystack")


def test_keys_that_differ_look_different(sqlite_url, serve, page):
    joined = ["می\u200cخواهم", "👩\u200d💻"]  # noqa: RUF001
    with shared(sqlite_url) as m:
        m.insert_or_update_many(["a b", "a  b", " a b", "a b ", "a\tb", "a\u202eb", *joined])
    page.goto(serve(sqlite_url) + "/?map=m")
    shown = page.locator(".keys .name").all_inner_texts()
    assert len({" ".join(each.split()) for each in shown}) == 8
    assert {*joined, r"a\u202eb"} < set(shown)


def test_a_phone_never_scrolls_sideways(sqlite_url, serve, page):
    long = "W" * 120
    with shared(sqlite_url, 0.01, name=long) as m:
        m.on_timeout(lambda event: None, group=long)
        m[long] = None
        wait_until(lambda: m.stats().timeouts)
    with shared(sqlite_url, name=long) as m:
        m.insert_or_update_many(f"{long}{n}" for n in range(500))
    with Watchdog(60, store=sqlite_url, name="dog") as dog:
        dog.fail(long, long)
    with Presence(store=sqlite_url, name="chat") as chat:
        chat.heartbeat(long)
    with Scheduler(store=sqlite_url, tz="America/Argentina/Buenos_Aires") as jobs:
        jobs.add(long, cron("0 2 * * *"), int)
        jobs.run_now(long)
        wait_until(lambda: jobs.history(long))

    url = serve(sqlite_url)
    page.set_viewport_size({"width": 320, "height": 640})
    views = "", "?q=W", "?map=dog", "?map=chat", "schedules", f"schedules?job={long}"
    for view in *views, f"?map={long}&event=all", f"?map={long}":
        assert page.goto(f"{url}/{view}").ok
        assert page.evaluate("document.documentElement.scrollWidth") == 320, view
    assert page.locator(".timeouts").bounding_box()["y"] < 2 * 640
