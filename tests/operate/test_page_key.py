"""One key's story on the status page, and lists that say what is so, in a real browser."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from pages import expect, follow, get, get_json, hurry, search, shared, texts_on_all_pages

from timeoutmap.schedule import cron
from timeoutmap.testing import ManualClock
from timeoutmap.viewer import StoreView, _log
from timeoutmap.watchdog import Watchdog

PHONE = {"width": 320, "height": 640}


@pytest.fixture
def clock():
    return ManualClock(datetime.now(UTC).replace(microsecond=0) - timedelta(hours=3))


@pytest.fixture
def open_dog(sqlite_url, clock):
    return lambda **options: Watchdog(
        9000, store=sqlite_url, pauses="count", clock=clock, **options
    )


def test_outages_have_clock_times_and_lengths_on_a_phone(
    open_dog, clock, sqlite_url, serve, browser
):
    began = clock.now().astimezone(ZoneInfo("Asia/Kathmandu"))
    with open_dog() as dog:
        dog.expect("pump", max_duration=300)
        for minutes in 38, 1:
            dog.fail("pump", "dry")
            clock.advance(60 * minutes)
            dog.heartbeat("pump")
            clock.advance(600)
    url = serve(sqlite_url)
    with browser.new_context(timezone_id="Asia/Kathmandu", viewport=PHONE) as context:
        (page := context.new_page()).goto(url + "/?map=default")
        follow(page, "pump")
        expect(page.locator(".outages b")).to_have_text(["60 s", "38 min"])
        first = page.locator(".outages [data-label=from]").last
        expect(first).to_contain_text(re.compile(rf"{began:%H:%M:%S} 3 h ago"))
        with page.expect_request_finished():
            hurry(page)
        expect(first).to_contain_text(f"{began:%H:%M:%S}")
        expect(page.get_by_role("img")).to_have_accessible_name("2 outages")
        expect(page.locator(".facts dd")).to_contain_text(["up", "2 h 30 min", "5 min"])
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    outages = get_json(url, "/api/events?map=default&key=pump")["outages"]
    assert datetime.fromisoformat(outages[1]["began"]) == began


def test_each_key_leads_to_its_own_events(store, serve, page):
    keys = {"dev-1": "dev-1", 7: "7", "7": "7", "": "''", "a\n": r"a\n", (b"x", 1): "(b'x', 1)"}
    with shared(store) as m:
        m.insert_or_update_many([*keys, "dev-100"])
        del m[7]
    url = serve(store)
    for key, shown in keys.items():
        page.goto(url + "/?map=m&event=all")
        page.locator(".events a").evaluate_all(
            "(links, id) => links.find((link) => link.dataset.id === id).click()", repr(key)
        )
        expect(page.locator("h1 > bdi")).to_have_text(shown)
        events = ["removed", "joined"] if key == 7 else ["joined"]
        expect(page.locator(".events .badge")).to_have_text(events)


def test_a_story_is_paged_and_reads_only_what_is_new(store, monkeypatch):
    with shared(store) as m, StoreView(store) as view:
        for _ in range(3):
            m["a"] = None
            del m["a"]
            m.flush()
        first = view.story("m", "a", limit=4)
        assert [len(first.events), len(view.story("m", "a", first.next).events)] == [4, 2]
        m["a"] = None
        m.flush()
        read, lines_about = [], _log.lines_about
        monkeypatch.setattr(_log, "lines_about", lambda *a: read.append(a) or lines_about(*a))
        assert view.story("m", "a").events == view.log("m").events
        assert len(read) == 1


def test_reminders_are_folded_into_their_alarm(open_dog, clock, sqlite_url, serve, page):
    with open_dog(remind_every=60) as dog:
        dog.fail("pump", "dry")
        clock.advance(13 * 60 + 1)
    url = serve(sqlite_url)
    for view in "", "&event=all", "&key=pump":
        page.goto(f"{url}/?map=default{view}")
        expect(page.locator(".events .badge")).to_have_text(["down"])
        expect(page.locator(".events")).to_contain_text("13 reminders")
    events = get_json(url, "/api/events?map=default")["events"]
    assert [each["reminder"] for each in events] == list(range(13, -1, -1))


def test_the_keys_that_are_still_gone_come_first(sqlite_url, clock, serve, page):
    with shared(sqlite_url, 10, clock=clock) as m:
        m.insert_or_update_many(["x", "y", "z"])
        for _ in range(4):
            clock.advance(11)
            m.insert_or_update_many(range(20))
    for view in "", "&event=timeout":
        page.goto(f"{serve(sqlite_url)}/?map=m{view}")
        assert sorted(page.locator(".timeouts .name").all_inner_texts()[:3]) == ["x", "y", "z"]
        assert page.locator(".timeouts .badge").all_inner_texts()[:4] == [*["gone"] * 3, "back"]


def test_a_phone_does_not_break_a_short_key(sqlite_url, clock, serve, page):
    with shared(sqlite_url, 10, clock=clock) as m:
        m.insert_or_update("thermostat_12")
        clock.advance(11)
        m.insert_or_update("thermostat_12", timeout=86_400)
    page.set_viewport_size(PHONE)
    for view in "status=present", "event=timeout", "event=all":
        page.goto(f"{serve(sqlite_url)}/?map=m&{view}")
        assert page.locator(".name a").first.evaluate("a => a.getClientRects().length") == 1, view


def test_no_number_of_timeouts_buries_a_key_that_is_gone(sqlite_url, clock, serve):
    def listed(query=""):
        table = get(url, f"/?map=m{query}")[1].partition('class="timeouts"')[2]
        return re.findall(r'(?s)<bdi>(.*?)</bdi>.*?class="badge (\w+)', table)

    url, flapping = serve(sqlite_url), [f"flap-{n}" for n in range(1200)]
    with shared(sqlite_url, 10, clock=clock) as m:
        for key in "xyz":
            m[key] = None
            clock.advance(11)
        for _ in range(5):
            m.insert_or_update_many(flapping)
            clock.advance(11)
        assert {key[:4] for key, _ in listed()} == {"flap"}
        m.insert_or_update_many(flapping)
        m.flush()
        assert [key for key, now in listed() if now == "gone"] == ["z", "y", "x"]
        m["y"] = None
        m.flush()
        assert [key for key, now in listed() if now == "gone"] == ["z", "x"]
        assert listed("&q=X") == [("x", "gone")]
        m.clear()
        for _ in range(12):  # this one is gone just now, and so fills the latest timeouts
            m["loose"] = None
            clock.advance(11)
        assert [key for key, _ in listed()[:3]] == ["loose", "z", "x"]


def test_a_schedule_a_snooze_and_a_lost_feed_are_told(sqlite_url, serve, page):
    with Watchdog(32, feed_timeout=0.05, store=sqlite_url, pauses="count") as dog:
        dog.expect("backup", schedule=cron("0 2 * * *").in_zone("UTC"), timeout=9000)
        dog.heartbeat("pump")
        dog.snooze("pump", 3600)
    page.goto(serve(sqlite_url) + "/?map=default")
    expect(page.locator(".keys")).to_contain_text(re.compile(r"2 h 30 min\s.*at 02:00 every day"))
    expect(page.locator(".keys .badge")).to_have_text(["new", "unheard"])
    expect(page.locator(".up")).to_have_count(0)
    follow(page, "Snoozed")
    expect(page.locator(".keys .name")).to_have_text(["pump"])
    expect(page.locator(".keys")).not_to_contain_text("deadline")
    follow(page, "pump")
    expect(page.locator(".picture .up")).to_have_attribute("width", "3.0")  # its one heartbeat


def test_a_long_reason_is_whole_only_on_the_page_of_its_key(open_dog, sqlite_url, serve, page):
    with open_dog() as dog:
        dog.fail("backup", "copying a file\n" * 60 + "disk full\n")
    page.goto(serve(sqlite_url) + "/?map=default")
    expect(page.locator(".error")).to_have_text(["disk full"] * 2)
    follow(page, "backup")
    assert page.locator("main").inner_text().count("copying a file\n") == 60
    hidden_below = """box => {
        const text = new Range();
        text.selectNodeContents(box);
        return text.getBoundingClientRect().bottom - box.getBoundingClientRect().bottom;
    }"""
    assert page.locator("pre").evaluate(hidden_below) <= 0  # so its last line is in sight


def test_a_list_tells_a_run_and_a_silence_that_a_snooze_hides(
    open_dog, clock, sqlite_url, serve, page
):
    with open_dog() as dog:
        for key, timeout in ("dead", 60), ("fine", 86_400):
            dog.expect(key, timeout=timeout)
            dog.heartbeat(key)
        dog.start("fine")
        dog.snooze_all(86_400)
    page.goto(serve(sqlite_url) + "/?map=default")
    expect(page.locator(".keys .badge")).to_have_text(["unheard", "up"])
    expect(page.locator(".keys tr[data-id]")).to_contain_text(["snoozed", "running since"])


def test_the_edges_of_a_list_get_true_words(store, serve, page, monkeypatch):
    page.add_init_script("delete Map.groupBy")
    with shared(store) as m:
        m.insert_or_update_many(range(50))
        page.goto((url := serve(store)) + "/?map=m&status=present")
        expect(page.locator(".keys .name")).to_have_count(50)
        expect(page.get_by_text("Next page")).to_have_count(0)
        m[50] = None
        expect(page.locator(".tabs")).to_contain_text("Present 51")
        assert len(texts_on_all_pages(page, ".keys .name")) == 51
        m.insert_or_update("brief", None, timeout=0.01)
        expect(page.locator(".tabs")).to_contain_text("Timed out 1")
    monkeypatch.setattr(_log, "_MOST_ENTRIES", 1)
    page.goto(url)
    search(page, "haystack")
    expect(page.locator("h1")).to_have_text("No match so far for haystack")
    page.goto(url + "/?map=m&status=odd")
    expect(page.locator("main p")).to_contain_text("status must be one of")
    expect(page.locator("#outage")).to_be_empty()
