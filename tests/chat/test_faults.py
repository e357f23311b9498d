"""The example chat while links, workers and stores come and go."""

import json

from playwright.sync_api import expect
from relay import Relay
from servers import RedisServer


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
        dee = visit(one, {"name": "dee"})
        expect(dee.page.get_by_text("Signed in")).to_be_visible()

    # Dee can know only what the new Redis holds.
    for each in dee, ann, bob, cyd:
        expect(each.page.locator("#here li")).to_have_text(
            ["annonline", "bobbusyonline", "cydonline", "deeonline"]
        )
        expect(each.messages).to_have_text(["during the outage"])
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
