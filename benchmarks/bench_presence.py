"""The asyncio driver beside `call_later`, and `Presence` in memory and on each store."""

import asyncio
import contextlib
import gc
import json
import random
import statistics
import time
from collections import defaultdict

import by_hand
import cachetools
import pytest
import uvloop
import workers
from bench_map import TTL, ignore, locked_cachetools, loop_of, names, shuffled
from measuring import bytes_held, label, percentile
from report import US

from timeoutmap import Presence, TimeoutMap

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
USERS = 100_000
BEATING = LISTS = 10_000
FRIENDS = 200


def on_the_map(keep):
    m = keep(TimeoutMap(TTL, driver="asyncio", on_timeout=ignore))

    async def beat(keys):
        for key in keys:
            m.insert_or_update(key)

    return beat


def on_timers(_):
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
def bench_heartbeat(timed, keep, loop, who):
    keys, beat = shuffled(names(10_000), 1), CONTENDERS[who](keep)
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        runner.run(beat(keys))
        measure = f"Heartbeat on {loop}, 10k keys"
        timed(measure, who, lambda: runner.run(beat(keys)), len(keys), rounds=31)


def record_in_turns(record, measure, runs, count, rounds=9):
    """Time the contenders in turns, so that a busy moment of the machine costs them all alike."""
    costs = defaultdict(list)
    for _ in range(rounds):
        for who, run in runs.items():
            began = time.perf_counter()
            run()
            costs[who].append((time.perf_counter() - began) / count * 1e9)
    for who in runs:
        record(measure, who, statistics.median(costs[who]), "ns")


CALLS = {
    "`Presence.heartbeat`": "m.heartbeat(key, device='phone')",
    "`status`": "m.status(key)",
}


@pytest.mark.parametrize("call", CALLS)
def bench_call(record, call):
    users, peer = names(1000), locked_cachetools()
    order = shuffled(users, 50_000)
    with Presence(TTL) as chat:
        populate(chat, users).flush()
        peer(users)
        ours = loop_of(CALLS[call], chat)
        runs = {US: lambda: ours(order), "a cachetools write": lambda: peer(order)}
        record_in_turns(record, f"{call}, 1k users", runs, len(order))


def populate(chat, users):
    """Put ten users and one subscriber in each room."""
    for room in range(len(users) // 10):
        chat.subscribe(ignore, room=room)
    for number, user in enumerate(users):
        chat.join(number // 10, user, device="phone")
    return chat


def bench_memory_per_user(record, keep):
    users, measure = names(USERS), "Memory per user, with a device and a room"

    def ours():
        chat = keep(Presence(TTL, driver="manual"))
        for number, user in enumerate(users):
            chat.join(number // 10, user, device="phone")
        return chat

    def theirs():
        people, rooms = cachetools.TTLCache(USERS, TTL), defaultdict(set)
        for number, user in enumerate(users):
            people[user] = {"phone": time.time()}, {number // 10}
            rooms[number // 10].add(user)
        return people, rooms

    record(measure, US, bytes_held(ours) / USERS, "B")
    record(measure, "cachetools and sets", bytes_held(theirs) / USERS, "B")


# On a store.


def bench_heartbeats_on_redis(record, redis_url):
    users = names(BEATING)
    with contextlib.ExitStack() as stack:

        def start(work, database):
            url = f"{redis_url.removesuffix('/0')}/{database}"
            return stack.enter_context(workers.in_processes(work, [(url, users)]))

        runs = {US: start(workers.heartbeats, 0), "ZADD, pipelined": start(workers.zadds, 1)}
        measure = f"Heartbeat on Redis, {label(BEATING)} users in five rooms each"
        record_in_turns(record, measure, runs, BEATING, rounds=15)


@pytest.mark.parametrize("engine", ["Redis"])
def bench_joining(record, engine, url, keep):
    """One process brings the users in. Then a new one starts, and has to learn of them all."""
    users, peer = names(USERS), keep(by_hand.Redis(url))
    with Presence(TTL, store=url) as chat:
        began = time.perf_counter()
        for number, user in enumerate(users):
            chat.join(number // 10, user, device="phone")
        chat.flush()
        cost = (time.perf_counter() - began) / USERS * 1e9
    record(f"A new user's `join` on {engine}, {label(USERS)} of them", US, cost, "ns")

    measure = f"A process starts among {label(USERS)} users on {engine}"
    del chat  # or each collection of garbage would walk its copy too
    gc.collect()
    began = time.perf_counter()
    with Presence(TTL, store=url) as chat:
        record(measure, US, time.perf_counter() - began, "s")
        assert chat.stats().keys == USERS
    del chat
    gc.collect()

    state = {"status": "online", "seen": time.time(), "devices": ["phone"]}
    peer.save((user, json.dumps({**state, "rooms": [n // 10]})) for n, user in enumerate(users))
    began, rooms = time.perf_counter(), defaultdict(dict)
    for user, text in peer.rows():
        person = json.loads(text)
        for room in person["rooms"]:
            rooms[room][user] = person
    record(measure, f"{peer.reading} of JSON", time.perf_counter() - began, "s")


@contextlib.asynccontextmanager
async def our_lists(url, lists, note):
    async def read(stream):
        async for event in stream:
            note(event.info)

    async with asyncio.TaskGroup() as tasks, Presence(TTL, store=url, driver="asyncio") as chat:
        for friends in lists:
            tasks.create_task(read(chat.events(users=friends)))
        await chat.aflush()
        yield


@contextlib.asynccontextmanager
async def lists_by_hand(url, lists, note):
    async def read(queue):
        while True:
            note(await queue.get())

    def hear(user, info):
        for queue in watchers[user]:
            queue.put_nowait(info)

    watchers, ready = defaultdict(list), asyncio.Event()
    with contextlib.closing(by_hand.Redis(url)) as store:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(store.listen(hear, ready))]
            for friends in lists:
                tasks.append(group.create_task(read(queue := asyncio.Queue())))
                for friend in friends:
                    watchers[friend].append(queue)
            await ready.wait()
            yield
            for task in tasks:
                task.cancel()


@pytest.mark.parametrize("engine", ["Redis"])
def bench_contact_lists(record, engine, url, keep):
    users, dice = names(LISTS), random.Random(1)
    lists, changed = [dice.sample(users, FRIENDS) for _ in users], set(users[: workers.CHANGES])
    expected = sum(len(changed.intersection(friends)) for friends in lists)

    async def delays_of(open_lists, work):
        delays = []
        with workers.in_processes(work, [(url, users)]) as change:
            async with open_lists(url, lists, lambda made: delays.append(time.time() - made)):
                await asyncio.sleep(1)  # so that every reader is waiting
                await asyncio.to_thread(change)
                await asyncio.sleep(1)
        assert len(delays) == expected
        return delays

    peer = keep(by_hand.Redis(url)).spreading
    contenders = {US: (our_lists, workers.changes), peer: (lists_by_hand, workers.changes_by_hand)}
    measure = f"A change reaches another process's lists on {engine}"
    for who, parts in contenders.items():
        delays = asyncio.run(delays_of(*parts))
        for rank in 50, 99:
            record(f"{measure}, p{rank}", who, percentile(delays, rank) * 1e3, "ms")
