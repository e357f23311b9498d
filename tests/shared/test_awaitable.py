"""A shared map on an event loop, which must never have to wait for the store."""

import asyncio
import contextlib
import time

import pytest
from relay import Relay, eventually, way_to
from support import our_threads, wait_until

from timeoutmap import (
    Closed,
    IncompatibleStore,
    InvalidType,
    Joined,
    MemberJoined,
    Presence,
    Removed,
    StoreUnavailable,
)
from timeoutmap.shared import SharedTimeoutMap

every_driver = pytest.mark.parametrize("driver", ["thread", "manual", "asyncio"])


@pytest.fixture
def way(store, stack):
    return stack.enter_context(way_to(store))


def shared(url, driver="asyncio", pauses="count"):
    return SharedTimeoutMap(1000, store=url, name="m", pauses=pauses, driver=driver)


def run(main):
    """Run a coroutine function, which must neither hang nor leave errors to the loop."""

    async def guarded():
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        async with asyncio.timeout(20):
            await main()

    errors = []
    asyncio.run(guarded())
    assert errors == []


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def frozen(way):
    """Only the loop can end this, so whatever blocks it has to sit out the store's timeout."""
    with way.held():
        began = time.monotonic()
        yield
        await asyncio.sleep(0.1)
        assert time.monotonic() - began < 1.2, "the loop was held"


@every_driver
def test_the_awaitable_calls_do_what_their_blocking_forms_do(connect, store, driver):
    async def main():
        async with shared(store, driver) as m:
            assert (await m.aget("a"), await m.aget("a", 0, touch=True)) == (None, 0)
            assert (await m.atouch("a", 1), await m.aremove("a"), len(other)) == (False, False, 0)
            await m.aset("a", [1])
            assert (other["a"], await m.aget("a", 0)) == ([1], [1])
            assert (await m.atouch("a"), other["a"]) == (True, [1])
            assert (await m.atouch("a", None), await m.aget("a", 0)) == (True, None)
            other.setdefault("b", 2)
            assert (await m.aget("b"), other.remaining("b") <= 100) == (2, True)
            assert (await m.aget("b", touch=True), other.remaining("b") > 100) == (2, True)
            m.insert_or_update("buffered", 3)
            assert await m.aget("buffered") == 3
            assert (await m.aremove("a"), "a" in other) == (True, False)
            with pytest.raises(InvalidType):
                await m.aget(1.5)
        with pytest.raises(Closed):
            await m.aset("a", 1)

    other = connect(store, 100)
    run(main)


@every_driver
def test_the_loop_turns_while_calls_await_a_frozen_store(way, driver):
    async def main():
        async with shared(way.url, driver) as m:
            async with frozen(way):
                calls = m.aset("a", 1), m.atouch("a", 2), m.aget("a"), m.aremove("a"), m.aget("a")
                tasks = [asyncio.create_task(call) for call in calls]
            assert await asyncio.gather(*tasks) == [None, True, 2, True, None]

    run(main)


def test_a_map_is_made_and_subscribed_to_while_the_store_is_frozen(connect, store, way):
    async def main():
        heard, grouped, gone = [], [], []
        async with frozen(way):
            m = shared(way.url)
            m.subscribe(heard.append, group=None)
            m.subscribe(grouped.append, group="all")
            m.on_timeout(gone.append, group="gone")
            stream = m.events()
            m.insert_or_update("a")
        async with m:
            m.insert_or_update("brief", timeout=0.01)
            await until(lambda: gone)
            await m.aflush()
            assert heard[0] == grouped[0] == await anext(stream) == Joined("a")

    connect(store).close()
    run(main)


def test_a_presence_is_made_and_subscribed_to_while_the_store_is_frozen(store, way):
    async def main():
        heard = []
        async with frozen(way):
            chat = Presence(store=way.url, driver="asyncio")
            chat.subscribe(heard.append, room="x")
            stream = chat.events(room="x")
            chat.join("x", "ann")
        async with chat:
            await chat.aflush()
            assert MemberJoined("x", "ann") in heard
            assert await anext(stream) == heard[0]

    Presence(store=store).close()
    run(main)


@pytest.mark.parametrize("kind", ["map", "presence"])
def test_closing_does_not_hold_the_loop_and_still_sends_the_buffer(connect, store, way, kind):
    def make():
        return shared(way.url) if kind == "map" else Presence(store=way.url, driver="asyncio")

    async def main():
        closed, awaited = await make().__aenter__(), await make().__aenter__()
        async with frozen(way):
            for each, key in (closed, "a"), (awaited, "b"):
                (each.insert_or_update if kind == "map" else each.heartbeat)(key)
            closed.close()
            closing = asyncio.create_task(awaited.aclose())
        await closing
        await closed.aclose()

    before = our_threads()
    run(main)
    wait_until(lambda: our_threads() <= before, 10)
    with connect(store) if kind == "map" else Presence(store=store) as after:
        assert set(after if kind == "map" else after.users()) == {"a", "b"}


def test_async_with_awaits_the_first_snapshot(store, way):
    async def main():
        way.latency = 0.005
        async with Presence(store=way.url, driver="asyncio") as chat:
            assert chat.members("x") == {"ann": "online"}

    with Presence(store=store) as first:
        first.join("x", "ann")
    run(main)


def test_async_with_is_where_other_settings_are_refused(connect, store):
    async def main():
        for made, cause in [
            (shared(store, pauses="forgive"), "pauses='count'"),
            (Presence(store=store, name="m", driver="asyncio"), "not a presence"),
        ]:
            with pytest.raises(IncompatibleStore, match=cause):
                await made.__aenter__()
            await made.aclose()

    connect(store).close()
    run(main)


def test_a_subscription_hears_every_later_write_of_its_own_process(store):
    async def main():
        async with shared(store) as m:
            for key in range(12):
                heard = []
                subscription = m.subscribe(heard.append, group=f"g{key}" if key % 2 else None)
                if key % 3 == 0:
                    m.insert_or_update(key, 1)
                elif key % 3 == 1:
                    m[key] = 1
                else:
                    await m.aset(key, 1)
                await m.aremove(key)
                await m.aflush()
                assert heard == [Joined(key, 1), Removed(key, 1)]
                subscription.cancel()

    run(main)


def test_a_cancelled_call_harms_no_other_and_undoes_no_later_one(way):
    async def main():
        async with shared(way.url) as m:
            async with frozen(way):
                under_way = asyncio.create_task(m.aset("a", "cancelled"))
                await asyncio.sleep(0.02)
                waiting = [asyncio.create_task(m.aset(key, "kept")) for key in "bcd"]
                await asyncio.sleep(0.02)
                for task in under_way, waiting[1]:
                    task.cancel()
                    with pytest.raises(asyncio.CancelledError):
                        await task
            await asyncio.gather(m.aset("a", "later"), m.aremove("c"), waiting[0], waiting[2])
            await m.aflush()
            assert dict(m.items()) == {"a": "later", "b": "kept", "d": "kept"}

    run(main)


@pytest.mark.parametrize("server", ["redis", "postgres"])
def test_fifty_waiting_calls_share_a_few_round_trips(request, stack, server):
    async def main():
        async with shared(relay.url) as m:
            relay.latency, keys = 0.005, range(50)
            for call, results in [
                (lambda key: m.aset(key, -key), [None] * 50),
                (lambda key: m.aget(key, touch=True), [-key for key in keys]),
                (m.aget, [-key for key in keys]),
                (lambda key: m.aremove(key // 2), [True, False] * 25),
            ]:
                before = relay.trips
                assert await asyncio.gather(*map(call, keys)) == results
                assert 0 < relay.trips - before <= 15

    relay = stack.enter_context(Relay(request.getfixturevalue(f"{server}_url")))
    run(main)


def test_in_a_known_outage_calls_raise_at_once_and_work_again_soon_after(connect, way):
    def seconds_to_fail(call):
        began = time.monotonic()
        with pytest.raises(StoreUnavailable):
            call()
        return time.monotonic() - began

    m = connect(way.url)
    m.setdefault("a", 1)
    with way.held():
        wait_until(lambda: seconds_to_fail(lambda: m.touch("a")) < 0.1, 8)
        calls = [lambda: m.touch("a"), lambda: m.remove("b"), lambda: asyncio.run(m.aset("b", 1))]
        assert sum(map(seconds_to_fail, calls * 5)) < 1
    ended = time.monotonic()
    assert eventually(m.touch, "a")
    assert time.monotonic() - ended < 1.5
