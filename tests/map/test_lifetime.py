"""A map needs no reference while it owes a listener an event, and is collected after that."""

import asyncio
import gc
import weakref

import pytest
from support import PATIENCE, in_threads, our_threads, run_python, wait_until

from timeoutmap import Joined, Removed, TimeOut, TimeoutMap


def forget(world):
    """Drop the only reference to what the world made last, and return a weak one."""
    alive = weakref.ref(world.made.pop())
    gc.collect()
    return alive


def wait_for_collection(alive, threads_before):
    wait_until(lambda: gc.collect() >= 0 and alive() is None and our_threads() <= threads_before)


@pytest.mark.parametrize("listen", ["on_timeout", "subscribe"])
def test_a_map_with_a_callback_lives_until_its_last_key_has_timed_out(world, listen):
    before, heard = our_threads(), []
    m = world.make(TimeoutMap, 10)
    m.insert_or_update("first")
    m.insert_or_update("last", timeout=20)
    getattr(m, listen)(heard.append)
    del m
    alive = forget(world)
    for key in "first", "last":
        gc.collect()
        world.clock.advance(10)
        wait_until(lambda key=key: TimeOut(key) in heard, 10)
    wait_for_collection(alive, before)


def test_a_map_with_a_stream_lives_until_its_last_key_has_left_and_then_ends_it(world):
    before, heard = our_threads(), []
    stream = world.make(TimeoutMap, 10).events()
    world.made[0].insert_or_update("a")
    alive = forget(world)
    world.clock.advance(10)
    wait_for_collection(alive, before)
    in_threads(lambda: heard.extend(stream))
    assert heard == [Joined("a"), TimeOut("a")]


def test_a_map_in_a_cycle_lives_until_its_last_key_is_removed(world):
    class Client:
        def __init__(self):
            self.map = world.make(TimeoutMap, 10, on_timeout=self.log_out)
            self.map.insert_or_update("ping")
            self.map.insert_or_update("session", timeout=1000)
            self.map.subscribe(heard.append)

        def log_out(self, _):
            self.map.remove("session")

    before, heard = our_threads(), []
    Client()
    alive = forget(world)
    world.clock.advance(10)
    wait_until(lambda: Removed("session") in heard, 10)
    wait_for_collection(alive, before)


def test_a_map_that_was_once_empty_lives_for_its_next_key(manual_clock):
    gone = []
    m = TimeoutMap(10, clock=manual_clock, on_timeout=gone.append)
    m.insert_or_update("a")
    manual_clock.advance(10)
    m.insert_or_update_many(["b"])
    del m
    gc.collect()
    manual_clock.advance(10)
    assert gone == [TimeOut("a"), TimeOut("b")]


OWING_NOTHING = {
    "no listener": lambda m: None,
    "cancelled": lambda m: m.subscribe(id).cancel(),
    "stream closed": lambda m: m.events().close(),
    "stream dropped": lambda m: m.events(),
    "cleared": lambda m: (m.subscribe(id), m.clear()),
    "closed": lambda m: (m.subscribe(id), m.close(PATIENCE)),
}


def test_a_map_that_owes_nothing_is_collected(world):
    before = our_threads()
    for name, prepare in OWING_NOTHING.items():
        world.make(TimeoutMap, 10).insert_or_update(name)
        prepare(world.made[-1])
    alive = weakref.WeakValueDictionary(zip(OWING_NOTHING, world.made, strict=True))
    world.made.clear()
    wait_until(lambda: gc.collect() >= 0 and not alive and our_threads() <= before)


def test_cancelling_the_last_listener_lets_a_dropped_map_go(world):
    before = our_threads()
    world.make(TimeoutMap, 10).insert_or_update("a")
    world.made[0].insert_or_update("stays", timeout=1000)
    first, last = world.made[0].subscribe(id), world.made[0].events()
    first.cancel()
    alive = forget(world)
    world.clock.advance(10)
    wait_until(lambda: last.backlog, 10)
    last.close()
    wait_for_collection(alive, before)


@pytest.mark.parametrize("driver", ["thread", "asyncio"])
def test_a_map_that_never_had_a_name_fires_in_real_time(driver):
    async def main():
        TimeoutMap(0.1, driver=driver, on_timeout=gone.append).insert_or_update("a")
        gc.collect()
        await asyncio.to_thread(wait_until, lambda: gone, 10)

    gone = []
    asyncio.run(main())
    assert gone == [TimeOut("a")]


def test_a_dropped_map_goes_with_its_event_loop():
    async def main():
        m = TimeoutMap(1000, driver="asyncio", on_timeout=id)
        m.insert_or_update("a")
        return weakref.ref(m)

    before = our_threads()
    wait_for_collection(asyncio.run(main()), before)


def test_what_is_still_owed_does_not_delay_exit():
    assert run_python("""
        from timeoutmap import Presence, TimeoutMap
        TimeoutMap(1000, on_timeout=print).insert_or_update("a")
        chat = Presence(1000)
        chat.heartbeat("ann")
        chat.subscribe(print)
        del chat
        print("bye")
    """) == ["bye"]
