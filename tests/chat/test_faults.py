"""The example chat while links, workers and stores come and go."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from relay import Relay
from servers import RedisServer

from timeoutmap import Presence, StoreUnavailable

OTHER_DEVICE = {"has_touch": True}  # any option gives a page its own local storage


def test_a_silent_link_shows_and_loses_no_message(serve, enter, stack):
    server = serve(timeout=1.5)
    link = stack.enter_context(Relay(server.url))
    ann, bob = enter(server, "ann"), enter(link, "bob")
    with link.held("replies"):
        bob.say("arrives, but Bob can't know")
        expect(ann.messages).to_have_count(1)
        with link.down():
            expect(bob.banner).to_be_visible()
            bob.say("written while cut off")
            bob.set_mood("in a tunnel")
            expect(bob.unsent).to_contain_text(["not sent yet"] * 2)
            expect(ann.sees("bob")).to_contain_text("last seen")
            ann.say("said meanwhile")
            expect(ann.messages).to_have_count(2)
    for each in ann, bob:
        expect(each.messages.last).to_have_text("written while cut off")
        expect(each.messages).to_have_count(3)
        expect(each.sees("bob", "#here")).to_have_text("bobin a tunnelonline")
    expect(bob.unsent).to_have_count(0)
    expect(bob.banner).to_be_hidden()


def test_a_device_that_times_out_on_a_live_socket_comes_back(serve, enter):
    server = serve(timeout=1.5, linger=600)
    ann, bob = enter(server, "ann"), enter(server, "bob")
    # Only this socket is mute. It still hears the pings, so the page has no cause to drop it.
    bob.page.evaluate("""() => {
        const send = WebSocket.prototype.send;
        WebSocket.prototype.send = function () {
            this.send = () => {};
            WebSocket.prototype.send = send;
        };
    }""")
    ann.until(lambda: any('"bob", "status": "offline"' in frame for frame in ann.heard))
    expect(ann.sees("bob", "#here")).to_have_class("online")


def test_a_killed_server_takes_its_user_offline(serve, enter, store):
    one, two = (serve(store=store, timeout=1.5) for _ in range(2))
    ann, bob = enter(one, "ann"), enter(two, "bob")
    bob.say("hello from the other process")
    bob.set_mood("busy")
    expect(ann.messages).to_have_text("hello from the other process")
    expect(ann.sees("bob", "#here")).to_have_text("bobbusyonline")
    two.kill()
    expect(ann.sees("bob")).to_contain_text("busylast seen")
    expect(ann.sees("ann")).to_have_class("online")


def test_several_workers_share_one_port(serve, enter, sqlite_url):
    server = serve("--workers", "2", "--store", sqlite_url)
    for each in [enter(server, name) for name in ("ann", "bob", "cyd")]:
        expect(each.page.locator("#here .online")).to_have_count(3)


def test_redis_restarts_empty_under_two_workers(serve, visit, enter, stack, tmp_path):
    redis = stack.enter_context(RedisServer(tmp_path))
    outage_or_loss = rf".*:{redis.port}.*\n|.*timeouts may have been missed.*\n"
    one, two = (serve(store=redis.url, timeout=3, logs=outage_or_loss) for _ in range(2))
    ann, bob, cyd = enter(one, "ann"), enter(two, "bob"), enter(two, "cyd")
    bob.set_mood("busy")
    expect(ann.sees("bob")).to_contain_text("busy")
    with redis.killed():
        cyd.say("during the outage")
        expect(cyd.unsent).to_contain_text("not sent yet")
        expect(cyd.store_banner).to_be_visible()
        dee = visit(one, {"name": "dee"})
        expect(dee.page.get_by_text("Signed in")).to_be_visible()

    # Dee can know only what the new Redis holds.
    for each in dee, ann, bob, cyd:
        expect(each.page.locator("#here li")).to_have_text(
            ["annonline", "bobbusyonline", "cydonline", "deeonline"]
        )
        expect(each.messages).to_have_text(["during the outage"])
        expect(each.store_banner).to_be_hidden()
    assert len(bob.sockets) == 1, "the library, and no reconnect, must have brought Bob back"


def test_a_rolling_deploy_shows_nobody_a_flicker(serve, enter, stack, redis_url):
    def worker():
        return serve(store=redis_url, linger=0.3, away_after=1)

    old = [worker(), worker()]
    balancers = [stack.enter_context(Relay(each.url)) for each in old]
    ann, bob = enter(balancers[0], "ann"), enter(balancers[1], "bob")
    ann.set_mood("busy")
    for each in ann, bob:
        expect(each.page.locator("#here li")).to_have_text(["annbusyaway", "bobaway"])
        each.heard.clear()
        each.page.evaluate("""() => {
            const here = document.getElementById("here");
            window.lists = new Set();
            new MutationObserver(() => lists.add(here.textContent))
                .observe(here, { childList: true });
        }""")

    for server, balancer, visitor in zip(old, balancers, [ann, bob], strict=True):
        new = worker()
        server.terminate()
        expect(visitor.banner).to_be_visible()  # so the usual linger is long past
        balancer._target = "127.0.0.1", new.port
        expect(visitor.banner).to_be_hidden()
        visitor.until(lambda visitor=visitor: any("Contacts" in each for each in visitor.heard))

    for each in ann, bob:
        assert each.page.evaluate("[...lists]") == ["annbusyawaybobaway"]
        kinds = {json.loads(frame)["type"] for frame in each.heard}
        assert kinds == {"Hello", "Ping", "Room", "Contacts"}

    # The old worker's device is not left to hold Bob's place for the rest of its long linger.
    bob.page.close()
    expect(ann.sees("bob", "#elsewhere")).to_be_visible(timeout=10_000)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_message_that_is_sent_again_keeps_its_place(serve, enter, stack, sqlite_url, is_shared):
    server = serve(store=sqlite_url) if is_shared else serve()
    link = stack.enter_context(Relay(server.url))
    ann, bob = enter(server, "ann"), enter(link, "bob")
    with link.held("replies"):
        bob.say("question")
        expect(ann.messages).to_have_count(1)
        ann.say("answer")
        expect(ann.messages).to_have_count(2)
        link.cut()
    expect(bob.messages).to_have_count(2)  # by now the first ping has had the question sent again
    bob.say("thanks")
    expect(ann.messages).to_have_count(3)
    ann.page.reload()
    expect(ann.messages).to_have_text(["question", "answer", "thanks"])


def test_a_tab_that_closes_after_a_reconnect_goes_within_the_linger(serve, enter):
    server = serve(timeout=600, linger=0.3)
    ann, bob = enter(server, "ann"), enter(server, "bob")
    # The page gives up its socket, but as on a dead link, the server never hears of that.
    bob.page.evaluate("""() => {
        const send = WebSocket.prototype.send;
        WebSocket.prototype.send = function () {
            WebSocket.prototype.send = send;
            this.close = () => {};
            window.deadSocket = this;
            this.onclose({ code: 1006 });
        };
    }""")
    bob.page.get_by_label("Message").fill("h")
    bob.until(lambda: sum("Hello" in frame for frame in bob.heard) == 2)
    bob.page.evaluate("dispatchEvent(new Event('pagehide'))")
    expect(ann.sees("bob")).to_have_class("offline", timeout=10_000)


def test_an_idle_person_is_away_after_a_long_cut(serve, enter, stack):
    server = serve(away_after=600, linger=0)
    link = stack.enter_context(Relay(server.url))
    ann, bob = enter(server, "ann"), enter(link, "bob")
    with link.down():
        link.cut()
        expect(ann.sees("bob")).to_have_class("offline")
        bob.page.evaluate("{ const now = Date.now; Date.now = () => now() + 601_000 }")
    expect(ann.sees("bob", "#here")).to_have_class("away", timeout=15_000)
    bob.say("back")
    expect(ann.sees("bob", "#here")).to_have_class("online")


def test_a_mood_outlasts_its_worker_and_then_the_data(serve, enter, stack, tmp_path):
    redis = stack.enter_context(RedisServer(tmp_path))
    outage_or_loss = rf".*:{redis.port}.*\n|.*timeouts may have been missed.*\n"
    old, new = (serve(store=redis.url, timeout=3, logs=outage_or_loss) for _ in range(2))
    balancer = stack.enter_context(Relay(old.url))
    ann, bob = enter(new, "ann"), enter(balancer, "bob")
    bob.set_mood("busy")
    expect(ann.sees("bob")).to_contain_text("busy")
    bob.heard.clear()
    balancer._target = "127.0.0.1", new.port
    old.terminate()
    old.wait()
    bob.until(lambda: any("Contacts" in frame for frame in bob.heard))
    with redis.killed():
        pass
    expect(enter(new, "cyd").sees("bob", "#here")).to_have_text("bobbusyonline")
    expect(bob.mood).to_have_value("busy")


def test_a_mood_set_while_cut_off_is_marked_and_outlasts_a_reload(serve, enter, stack):
    server = serve()
    link = stack.enter_context(Relay(server.url))
    ann, bob = enter(server, "ann"), enter(link, "bob")
    with link.down():
        link.cut()
        bob.set_mood("in a tunnel")
        expect(bob.mood_note).to_be_visible()
        bob.page.goto("about:blank")
    bob.page.goto(f"{link.url}/?name=bob")
    expect(ann.sees("bob")).to_contain_text("in a tunnel")
    expect(bob.mood).to_have_value("in a tunnel")
    expect(bob.mood).not_to_have_class("unsent")


def test_the_latest_mood_wins_on_every_device(serve, enter, stack):
    server = serve()
    link = stack.enter_context(Relay(server.url))
    laptop, phone = enter(server, "bob"), enter(link, "bob", **OTHER_DEVICE)
    laptop.set_mood("first")  # which leaves the focus in the box
    expect(phone.mood).to_have_value("first")
    phone.set_mood("second")
    expect(laptop.mood).to_have_value("second")
    with link.down():
        link.cut()
        phone.set_mood("never sent")
        laptop.set_mood("")
        expect(laptop.sees("bob")).to_have_text("bobonline")
    expect(phone.mood).to_have_value("")
    expect(phone.sees("bob")).to_have_text("bobonline")


def test_a_start_without_the_store_shows_and_logs_one_line(serve, visit, stack, tmp_path):
    redis = stack.enter_context(RedisServer(tmp_path))
    with redis.killed():
        server = serve(store=redis.url, timeout=3, logs=rf"\A.*:{redis.port}.*trying again\n")
        ann = visit(server, {"name": "ann"})
        expect(ann.store_banner).to_be_visible()
        ann.say("one")
        ann.say("two")
    expect(ann.sees("ann", "#here")).to_be_visible()
    expect(ann.messages).to_have_text(["one", "two"])
    expect(ann.store_banner).to_be_hidden()
    assert len(ann.sockets) == 1


def test_async_with_is_not_advised_to_one_who_has_entered_it(stack, tmp_path):
    async def read():
        async with Presence(store=redis.url, driver="asyncio") as chat:
            with pytest.raises(StoreUnavailable, match=r"has not answered yet$"):
                chat.members("lobby")

    redis = stack.enter_context(RedisServer(tmp_path))
    with redis.killed(), ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop
        pool.submit(asyncio.run, read()).result()
