"""Under the thread driver, `async with` ties time to the event loop. Nothing else does."""

import asyncio
import contextlib

import pytest
from support import PATIENCE, new_loop, outlast, wait_until

from timeoutmap import Presence, TimeOut, TimeoutMap


@pytest.mark.parametrize("kind", ["asyncio", "uvloop"])
def test_async_with_forgives_a_blocked_loop_and_a_dead_key_still_leaves(kind):
    async def main():
        async with TimeoutMap(0.3, on_timeout=gone.append) as m, asyncio.timeout(PATIENCE):
            m.insert_or_update_many([*range(100), "dead"])
            outlast(0.4)
            assert len(m) == 101
            while not gone:
                m.insert_or_update_many(range(100))
                await asyncio.sleep(0.005)
            assert m.stats().stalls > 0

    gone = []
    with asyncio.Runner(loop_factory=lambda: new_loop(kind)) as runner:
        runner.run(main())
    assert gone == [TimeOut("dead")]


def test_async_with_forgives_a_blocked_loop_for_a_presence_that_had_started():
    async def main():
        chat = Presence(0.3)
        chat.heartbeat("ann")
        async with chat, asyncio.timeout(PATIENCE):
            chat.heartbeat("ann")
            outlast(0.4)
            assert list(chat.users()) == ["ann"]
            while chat.users():
                await asyncio.sleep(0.005)

    asyncio.run(main())


def test_without_async_with_a_blocked_loop_is_not_forgiven():
    async def main():
        with contextlib.closing(TimeoutMap(0.05, on_timeout=gone.append)) as m:
            m.insert_or_update("a")
            await asyncio.sleep(0)
            wait_until(lambda: gone)  # which blocks the loop

    gone = []
    asyncio.run(main())


def test_a_map_that_counts_pauses_counts_a_blocked_loop():
    async def main():
        async with TimeoutMap(0.05, pauses="count", on_timeout=gone.append) as m:
            m.insert_or_update("a")
            wait_until(lambda: gone)

    gone = []
    asyncio.run(main())


@pytest.mark.parametrize("end", ["stopped", "closed"])
def test_time_goes_on_once_the_loop_has_ended(end):
    gone = []
    m = TimeoutMap(0.05, on_timeout=gone.append)
    with contextlib.closing(asyncio.new_event_loop()) as loop, contextlib.closing(m):
        loop.run_until_complete(m.__aenter__())
        if end == "closed":
            loop.close()
        m.insert_or_update("a")
        assert wait_until(lambda: gone) == [TimeOut("a")]
