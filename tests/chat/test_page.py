"""What people see in the example chat, in a real browser."""

import json
import re
import tomllib
from urllib.parse import quote

import pytest
from playwright.sync_api import expect
from support import PATIENCE, ROOT
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

PHONE = {"viewport": {"width": 320, "height": 600}, "has_touch": True}


def socket_to(server, name, **options):
    url = f"ws://127.0.0.1:{server.port}/socket?room=lobby&name={quote(name)}"
    return connect(url, proxy=None, max_queue=None, **options)


def test_two_people_talk_and_all_text_stays_text(serve, enter):
    server, odd = serve(), "<img src=x> bob"
    ann, bob = enter(server, "ann"), enter(server, odd)
    expect(ann.sees(odd, "#here")).to_have_class("online")
    expect(bob.sees("ann", "#here")).to_have_class("online")

    bob.page.get_by_label("Message").fill("h")
    expect(ann.page.locator("#typing")).to_have_text(f"{odd} is typing…")
    bob.say("<b>hi</b>")
    bob.set_mood("<b>busy</b>")
    expect(ann.page.locator("#typing")).to_be_empty()
    expect(ann.messages).to_have_text("<b>hi</b>")
    expect(ann.sees(odd).locator(".mood")).to_have_text("<b>busy</b>")
    assert ann.page.locator("img, b").count() == 0

    bob.page.reload()
    expect(bob.page.get_by_label("Your mood")).to_have_value("<b>busy</b>")
    bob.set_mood("")
    expect(ann.sees(odd).locator(".mood")).to_have_count(0)


def test_a_second_tab_and_a_reload_show_no_flicker(serve, enter):
    server = serve(linger=2)
    ann, bob, cyd = (enter(server, name) for name in ("ann", "bob", "cyd"))
    expect(ann.sees("cyd", "#here")).to_have_class("online")
    ann.heard.clear()
    bob.page.reload()
    enter(server, "bob").page.close()
    # Cyd's linger begins after Bob's, so by its end anything about Bob would have shown.
    cyd.page.close()
    expect(ann.sees("cyd")).to_have_class("offline")
    assert ann.heard
    assert [frame for frame in ann.heard if "bob" in frame] == []


def test_last_seen_is_true_and_the_same_for_everyone(serve, enter):
    server = serve(linger=0)
    ann, bob = enter(server, "ann"), enter(server, "bob")
    bob.set_mood("on a train")
    expect(ann.sees("bob")).to_contain_text("on a train")
    bob.page.close()
    expect(ann.sees("bob")).to_contain_text(re.compile(r"on a trainlast seen \w+ \d+, \d+:\d\d"))
    entry = ann.sees("bob").text_content()

    ann.page.reload()
    for each in ann, enter(server, "cyd", "random"):
        expect(each.sees("bob", "#elsewhere")).to_have_text(entry)
    enter(server, "bob", "python")
    expect(ann.sees("bob", "#elsewhere")).to_have_text("bobon a trainonline")


def test_a_tap_a_click_and_the_wheel_are_activity(serve, enter):
    server = serve(away_after=0.5)
    # Nothing here moves the pointer, which is activity by itself.
    for name, act in {
        "tap": lambda page: page.touchscreen.tap(100, 200),
        "click": lambda page: page.mouse.down(),
        "wheel": lambda page: page.mouse.wheel(0, 50),
    }.items():
        ann = enter(server, name, **PHONE)
        expect(ann.sees(name)).to_have_class("away")
        ann.heard.clear()
        act(ann.page)
        ann.until(lambda ann=ann: any('"status": "online"' in frame for frame in ann.heard))


def test_a_refusal_gives_its_reason_and_a_link_leads_to_its_room(serve, visit):
    server = serve()
    for name, room, reason, then in [
        ("ann", "Python", "no such room", "lobby"),
        ("W" * 31, "python", "at most 30", "python"),
        ("\u200b", "python", "hidden characters", "python"),
        ("", "random", "", "random"),
    ]:
        ann = visit(server, {"name": name, "room": room})
        expect(ann.page.locator("#reason")).to_contain_text(reason)
        ann.page.get_by_label("Your name").fill("ann")
        ann.page.get_by_role("button", name="Enter").click()
        expect(ann.page.locator("[aria-current]")).to_have_text(f"# {then}")
        ann.page.close()


def test_a_name_that_is_blank_or_turns_the_line_round_is_refused(serve):
    server = serve()
    for name in "\u3164", "\u200d", "ann\u202e", "a\u200bnn", "a\0":
        with socket_to(server, name) as socket, pytest.raises(ConnectionClosed, match="A name"):
            socket.recv(PATIENCE)


def test_a_burst_arrives_whole_and_leaves_a_reader_in_place(serve, enter, sqlite_url):
    server = serve(store=sqlite_url)
    ann, texts = enter(server, "ann"), [str(number) for number in range(350)]
    with socket_to(server, "bob") as bob:

        def say(texts):
            for text in texts:
                bob.send(json.dumps({"type": "say", "id": text, "text": text}))

        say(texts[:50])
        expect(ann.messages.nth(49)).to_be_in_viewport()
        ann.page.locator("#log").evaluate("log => log.scrollTop = 0")
        say(texts[50:])
        expect(ann.messages).to_have_text(texts)
    expect(ann.messages.first).to_be_in_viewport()
    ann.page.reload()
    expect(ann.messages).to_have_text(texts)


def test_half_an_emoji_drops_no_socket(serve, enter, sqlite_url):
    ann = enter(serve(store=sqlite_url), "ann")
    ann.page.evaluate(r"""() => {
        const [text, mood] = ["text", "mood"].map((id) => document.getElementById(id));
        text.value = mood.value = "half \ud83d";
        mood.dispatchEvent(new Event("change"));
        text.form.requestSubmit();
    }""")
    expect(ann.messages).to_have_text("half ?")
    expect(ann.sees("ann")).to_contain_text("half \ufffd")
    assert len(ann.sockets) == 1


def test_long_and_right_to_left_text_fits_a_phone(serve, enter):
    server, wide, persian = serve(), "W" * 30, "علی\u200cنقی"
    ann, bob = enter(server, wide, **PHONE), enter(server, persian)
    ann.set_mood("W" * 60)
    ann.say("W" * 200)
    expect(ann.messages).to_have_count(1)
    bob.say("سلام")
    expect(ann.messages).to_have_count(2)
    expect(ann.page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert ann.page.evaluate("document.documentElement.scrollWidth") == 320
    # Digits that follow right-to-left text are drawn to its left, unless it is isolated.
    name, time = (ann.page.locator(f"#messages {part}").last for part in (".name", "small"))
    assert name.bounding_box()["x"] < time.bounding_box()["x"]


def test_a_phone_that_is_turned_shows_the_latest_message(serve, enter):
    server = serve()
    ann, bob = enter(server, "ann", **PHONE), enter(server, "bob")
    for number in range(12):
        bob.say(f"{number} is a message that takes more lines on a narrow screen")
    for width, height in (568, 260), (320, 600), (667, 320), (320, 480):
        expect(ann.messages.nth(11)).to_be_attached()
        ann.page.set_viewport_size({"width": width, "height": height})
        expect(ann.messages.last).to_be_in_viewport(ratio=0.9)
        bob.say(text := f"at {width} by {height}")
        expect(ann.messages.filter(has_text=text)).to_be_in_viewport(ratio=0.9)
        for part in ann.page.get_by_role("button", name="Send"), ann.mood, ann.sees("ann"):
            expect(part).to_be_in_viewport(ratio=0.9)
        assert ann.page.evaluate("document.documentElement.scrollWidth") == width


def test_half_a_phone_has_room_to_read_and_write(serve, enter):
    ann = enter(serve(), "ann", viewport={"width": 320, "height": 300})
    ann.say("a split screen is wider than it is high")
    expect(ann.messages).to_have_count(1)
    log = ann.page.locator("#log").bounding_box()
    assert (log["width"], log["height"] > 60) == (320, True)


def test_another_site_and_a_broken_client_are_turned_away(serve):
    server = serve()
    with pytest.raises(InvalidStatus, match="403"), socket_to(server, "a", origin="http://a.test"):
        pass
    for frame in "{", b"bytes":
        with socket_to(server, "ann") as socket:
            socket.send(frame)
            with pytest.raises(ConnectionClosed):
                [socket.recv(PATIENCE) for _ in range(10)]


def test_make_chat_installs_every_store():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    needed = {each.partition(">")[0] for each in extras["redis"] + extras["postgres"]}
    assert needed <= set(project["dependency-groups"]["chat"])
