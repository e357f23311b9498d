"""Big rooms, many devices and a full backlog. Costs are counted, never timed."""

import asyncio
import gc
import itertools
import sys
import tracemalloc
from dataclasses import dataclass

import pytest
from support import Mirror

from timeoutmap import MapFull, Presence
from timeoutmap.testing import ManualClock


@dataclass(frozen=True)
class Device:
    """It hashes and compares in Python, so a search among devices counts as work."""

    number: int


def steps(work):
    """Return how many calls and lines of Python `work` runs."""
    count, usual = itertools.count(), sys.gettrace()

    def trace(*_):
        next(count)
        return trace

    try:
        sys.settrace(trace)
        work()
    finally:
        sys.settrace(usual)
    return next(count)


def least_bytes(call):
    """Return the memory that the cheapest of five calls needs. It shows a copy that C makes."""
    peaks = []
    for number in range(5):
        tracemalloc.start()
        try:
            call(number)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)


def assert_linear(cost):
    assert cost(600) < 6 * cost(150)  # linear is 4 times, and quadratic 16


def test_opening_a_stream_copies_none_of_a_rooms_others(manual_clock):
    def cost(size):
        chat = Presence(clock=manual_clock)
        streams = [chat.events(room="lobby") for _ in range(size)]
        return least_bytes(lambda _: streams.append(chat.events(room="lobby")))

    assert cost(1000) < cost(10) + 2000


def test_an_entry_in_a_contact_list_is_no_object_for_the_collector_to_visit(manual_clock):
    chat, friends = Presence(clock=manual_clock), range(1000)
    with chat.events(users=friends):
        before = len(gc.get_objects())
        with chat.events(users=friends):
            assert len(gc.get_objects()) < before + 500


def test_an_event_wakes_a_loop_only_twice_for_all_its_readers(manual_clock):
    async def main():
        loop, wakes = asyncio.get_running_loop(), []
        reads = [asyncio.ensure_future(anext(chat.events(users=["ann"]))) for _ in range(50)]
        await asyncio.sleep(0)
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *args: wakes.append(wake(*args))
        chat.heartbeat("ann")
        reads.pop(0).cancel()
        return len(await asyncio.gather(*reads)), len(wakes)

    chat = Presence(clock=manual_clock)
    assert asyncio.run(main()) == (49, 2)


def test_a_user_and_a_room_of_one_name_have_their_own_listeners(manual_clock):
    chat, rooms, lists = Presence(clock=manual_clock), [], []
    chat.subscribe(rooms.append, room="x", initial=True)
    chat.subscribe(lists.append, users=["x", None, ()], initial=True)
    chat.heartbeat("x")
    chat.join("x", "ann")
    chat.flush()
    assert [[event.user for event in heard] for heard in (rooms, lists)] == [["ann"], ["x"]]


def test_a_rooms_streams_close_in_linear_work(manual_clock):
    def cost(size):
        chat = Presence(clock=manual_clock)
        streams = [chat.events(room="lobby") for _ in range(size)]
        return steps(lambda: [stream.close() for stream in streams])

    assert_linear(cost)


@pytest.mark.parametrize("phase", ["join", "leave", "disconnect", "expire"])
def test_one_users_devices_come_and_go_in_linear_work(phase):
    def cost(size):
        def each(call):
            for number in range(size):
                call(Device(number))
                clock.jump(0.001)  # so that no two share a deadline

        clock = ManualClock()
        chat = Presence(30, clock=clock)
        phases = {
            "join": lambda: each(lambda device: chat.join("lobby", "ann", device)),
            "leave": lambda: each(lambda device: chat.leave("lobby", "ann", device)),
            "disconnect": lambda: each(lambda device: chat.disconnect("ann", device)),
            "expire": lambda: clock.advance(30),
        }
        if phase != "join":
            phases["join"]()
        count = steps(phases[phase])
        assert bool(chat.members("lobby")) == (phase in ("join", "disconnect"))
        return count

    assert_linear(cost)


@pytest.mark.parametrize("has_a_device_each", [False, True])
def test_one_users_rooms_and_typing_come_and_go_in_linear_work(has_a_device_each):
    def cost(size):
        def come_and_go():
            for number in range(size):
                room, device = Device(number), Device(number * has_a_device_each)
                chat.join(room, "ann", device)
                chat.typing(room, "ann", device)
                clock.jump(0.001)
            assert chat.members(Device(0))
            clock.advance(30)

        clock = ManualClock()
        chat = Presence(30, clock=clock)
        count = steps(come_and_go)
        assert not chat.users()
        return count

    assert_linear(cost)


def test_a_device_that_goes_away_copies_none_of_its_users_others(manual_clock):
    def cost(size):
        chat = Presence(clock=manual_clock)
        for device in range(size):
            chat.heartbeat("ann", device, away=device >= 5)
        return least_bytes(lambda device: chat.heartbeat("ann", device, away=True))

    assert cost(1000) < cost(10) + 2000


@pytest.mark.parametrize(("start", "stop"), [("typing", "stop_typing"), ("join", "leave")])
def test_a_backlog_of_max_keys_refuses_more_news_and_drops_none(manual_clock, start, stop):
    chat, mirror = Presence(30, max_keys=100, clock=manual_clock), Mirror()
    chat.subscribe(mirror.events.append)  # it is as slow as can be: it runs only in `flush`

    def chatter():
        for _, call, user in itertools.product(range(50), [start, stop], range(10)):
            getattr(chat, call)("lobby", user)

    with pytest.raises(MapFull, match="max_keys is 100"):
        chatter()
    assert 100 <= chat.stats().backlog <= 110  # what is under way may still be let to end
    manual_clock.jump(1)
    chat.heartbeat(0)
    assert chat.last_seen(0) == manual_clock.now()
    chat.flush()
    getattr(chat, start)("hall", 0)
    chat.flush()
    mirror.check(chat, ["lobby", "hall"])
