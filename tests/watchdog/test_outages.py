"""A stored watchdog whose store is frozen, full, rolled back, or out of one process's reach."""

import asyncio
import time

import pytest
from chats import beating
from relay import Relay, eventually, way_to
from servers import RedisServer
from support import wait_until

from timeoutmap import IncompatibleStore, Presence
from timeoutmap.watchdog import Down, FeedLost, FeedRestored, Health, Watchdog


@pytest.fixture
def server(tmp_path, stack):
    """A Redis that restarts from its last `SAVE`."""
    return stack.enter_context(RedisServer(tmp_path))


def test_making_subscribing_and_closing_do_not_hold_the_loop(store, stack):
    async def main():
        with way.held():  # only the loop can end this, so what blocks it sits out a timeout
            began = time.monotonic()
            dog, closed = (Watchdog(1000, store=way.url, driver="asyncio") for _ in range(2))
            dog.on_alarm(alarms.append, group="pager")
            stream = dog.events()
            dog.fail("a", "disk")
            closed.heartbeat("b")
            closed.close()
            assert time.monotonic() - began < 1.2
        await closed.aclose()
        async with dog:
            await dog.aflush()
            assert (await anext(stream), (await dog.aget("b")).health) == (Down("a"), Health.UP)
            while not alarms:
                await asyncio.sleep(0.002)

    Watchdog(1000, store=store).close()
    way, alarms = stack.enter_context(way_to(store)), []
    asyncio.run(asyncio.wait_for(main(), 20))
    assert alarms == [Down("a")]


def test_async_with_is_where_another_kind_is_refused(store):
    async def main():
        dog = Watchdog(1000, store=store, driver="asyncio")
        with pytest.raises(IncompatibleStore, match="stored as a presence"):
            await dog.__aenter__()

    Presence(1000, store=store).close()
    asyncio.run(main())


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_a_collector_that_is_cut_off_is_a_lost_feed_to_the_pager(request, stack, kind):
    url, heard = request.getfixturevalue(f"{kind}_url"), []
    relay = stack.enter_context(Relay(url))
    collector, pager = (
        stack.enter_context(Watchdog(1000, feed_timeout=1, store=each)) for each in (relay.url, url)
    )
    with beating(lambda: collector.heartbeat("a")):
        wait_until(lambda: pager.get("a"))
        pager.subscribe(heard.append, group="g")
        with relay.down():
            wait_until(lambda: heard)
        wait_until(lambda: len(heard) > 1)
        assert [type(event) for event in heard[:2]] == [FeedLost, FeedRestored]
        assert pager.get("a").health is Health.UP


def test_a_full_server_still_raises_alarms_and_new_keys_wait(server):
    with Watchdog(1000, store=server.url) as dog:
        dog.on_alarm((alarms := []).append, group="pager")
        dog.heartbeat("failing")
        dog.expect("mute")
        dog.flush()
        server.command("CONFIG", "SET", "maxmemory", 1)
        dog.heartbeat("new")
        dog.fail("failing", "disk")
        dog.expect("mute", timeout=0.05)
        wait_until(lambda: len(alarms) == 2)
        assert {*alarms} == {Down("failing"), Down("mute")}
        server.command("CONFIG", "SET", "maxmemory", 0)
        assert wait_until(lambda: eventually(dog.get, "new")).health is Health.UP


def test_a_key_that_was_expected_after_the_snapshot_is_expected_again(server):
    with Watchdog(1000, store=server.url, on_error=lambda error, event: None) as dog:
        dog.flush()
        server.command("SAVE")
        dog.expect("mute", timeout=500)
        dog.flush()
        with server.killed():
            pass
        watched = wait_until(lambda: eventually(dog.get, "mute"))
        assert (watched.health, watched.timeout) == (Health.NEW, 500)
