"""The asyncio driver beside `call_later`, and `Presence` by size and under load."""

import asyncio
import time

import pytest
import uvloop
from bench_map import TTL, ignore, locked_cachetools, names, shuffled
from measuring import bytes_held, label, percentile
from report import US

from timeoutmap import Presence, TimeoutMap

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
USERS = 100_000


def on_the_map():
    m = TimeoutMap(TTL, driver="asyncio", on_timeout=ignore)

    async def beat(keys):
        for key in keys:
            m.insert_or_update(key)

    return beat


def on_timers():
    timers = {}

    async def beat(keys):
        call_later = asyncio.get_running_loop().call_later
        for key in keys:
            if timer := timers.get(key):
                timer.cancel()
            timers[key] = call_later(TTL, ignore, key)

    return beat


CONTENDERS = {US: on_the_map, "call_later": on_timers}


@pytest.mark.parametrize("who", CONTENDERS)
@pytest.mark.parametrize("loop", LOOPS)
def bench_heartbeat(timed, loop, who):
    keys, beat = shuffled(names(10_000), 1), CONTENDERS[who]()
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        runner.run(beat(keys))
        measure = f"Heartbeat on {loop}, 10k keys"
        timed(measure, who, lambda: runner.run(beat(keys)), len(keys), rounds=31)


@pytest.mark.parametrize("who", CONTENDERS)
@pytest.mark.parametrize("loop", LOOPS)
def bench_memory(record, loop, who):
    keys, beat = names(USERS), CONTENDERS[who]()
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        held = bytes_held(lambda: runner.run(beat(keys)))
    record(f"Memory per key on {loop}", who, held / USERS, "B")


@pytest.mark.parametrize("who", [US, "a cachetools write"])
def bench_presence_heartbeat(timed, who):
    chat = Presence(TTL)

    def heartbeats(users):
        for user in users:
            chat.heartbeat(user, device="phone")

    beat, order = heartbeats if who == US else locked_cachetools(), shuffled(names(1000))
    beat(order)
    timed("`Presence.heartbeat`, 1k users", who, lambda: beat(order), len(order))


def populate(chat, users):
    """Put ten users and one subscriber in each room."""
    for room in range(len(users) // 10):
        chat.subscribe(ignore, room=room)
    for number, user in enumerate(users):
        chat.join(number // 10, user, device="phone")
    return chat


@pytest.mark.parametrize("size", [USERS, 1000])
@pytest.mark.parametrize("what", ["`members`", "Typing starts and stops, delivered"])
def bench_a_room(timed, what, size):
    chat = populate(Presence(TTL, driver="manual"), names(size))
    chat.flush()

    def run():
        for _ in range(2000):
            if what == "`members`":
                chat.members(0)
            else:
                chat.typing(0, "user-0")
                chat.stop_typing(0, "user-0")
        chat.flush()

    who = US if size == USERS else f"among {label(size)} users"
    timed(f"{what}, a room of 10 among 100k users", who, run, 2000)


def bench_memory_per_user(record):
    users = names(USERS)

    def build():
        chat = populate(Presence(TTL, driver="manual"), users)
        chat.flush()
        return chat

    record("Memory per user, with a device and a room", US, bytes_held(build) / USERS, "B")


def bench_load(record):
    async def main():
        users, holds = names(USERS), []
        async with Presence(driver="asyncio") as chat:
            populate(chat, users)
            await chat.aflush()
            began, cpu = time.monotonic(), time.process_time()
            for tick in range(4000):
                due = max(began + tick / 100, time.monotonic())
                await asyncio.sleep(due - time.monotonic())
                for user in users[tick % 1000 * 100 : tick % 1000 * 100 + 100]:
                    chat.heartbeat(user, device="phone")
                holds.append(time.monotonic() - due)
            assert chat.stats().keys == USERS
            return (time.process_time() - cpu) / (time.monotonic() - began), holds

    share, holds = asyncio.run(main())
    record("Under load: share of one core", US, share * 100, "%")
    record("Under load: the loop is held, p99", US, percentile(holds, 99) * 1e3, "ms")
