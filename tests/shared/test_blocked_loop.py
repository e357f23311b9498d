"""Under the thread driver, `async with` makes a blocked loop a process that doesn't poll."""

import asyncio

from support import PATIENCE, outlast, wait_until


def test_async_with_forgives_a_blocked_loop_and_a_dead_key_still_leaves(connect, store):
    async def main():
        async with connect(store, 0.5, pauses="forgive") as m, asyncio.timeout(PATIENCE):
            m.insert_or_update("a")
            await m.aflush()
            outlast(0.65)
            assert "a" in m
            while "a" in m:
                await asyncio.sleep(0.01)

    asyncio.run(main())


def test_without_async_with_a_blocked_loop_is_not_forgiven(connect, sqlite_url):
    async def main():
        m = connect(sqlite_url, 0.2, pauses="forgive")
        m.on_timeout(gone.append, group=None)
        m.insert_or_update("a")
        await m.aflush()
        wait_until(lambda: gone)  # which blocks the loop

    gone = []
    asyncio.run(main())


def test_time_goes_on_once_the_loop_has_closed(connect, sqlite_url):
    m, gone = connect(sqlite_url, 0.2, pauses="forgive"), []
    m.on_timeout(gone.append, group=None)
    asyncio.run(m.__aenter__())
    m.insert_or_update("a")
    wait_until(lambda: gone)
