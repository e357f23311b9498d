"""Random calls on a stored `Presence`, beside the same calls in memory."""

import random

import pytest
from chats import ROOMS, ask_store, random_call, remembered, settle, state_of
from relay import LOST, UNANSWERED, Relay
from support import Mirror, wait_until

from timeoutmap import Presence
from timeoutmap.presence._stored import update

LONG = {"timeout": 1000, "typing_for": 1000, "away_after": 1000}
USERS, DEVICES = ["ann", 7, ("c", 1)], [None, None, "tab", b"phone"]


def mirrored(chat):
    mirrors = [Mirror(), Mirror(room=ROOMS[0]), Mirror(users=USERS[:2])]
    for each in mirrors:
        chat.subscribe(each.events.append, room=each.room, users=each.users, initial=True)
    return mirrors


@pytest.mark.parametrize("seed", range(2))
def test_calls_that_are_sent_together_end_as_in_memory(
    open_chat, store, manual_clock, monkeypatch, seed
):
    if seed % 2:  # treat everyone like a user who has very many rooms
        monkeypatch.setattr("timeoutmap.presence._stored._BIG", 0)
        monkeypatch.setattr("timeoutmap.presence._stored.layout._ROOMS_LOGGED", 0)
    dice, local = random.Random(seed), Presence(clock=manual_clock)
    chats = [open_chat(store, **LONG) for _ in range(2)]
    mirrors = mirrored(chats[0])
    for _ in range(60):
        chat, users = dice.choice(chats), dice.sample(USERS, dice.randint(1, 2))
        calls = [random_call(dice, users, DEVICES) for _ in range(dice.randint(1, 6))]
        calls = dice.choices(calls, k=dice.randint(1, 15))  # repeats are what gets merged
        for name, *args in calls:
            getattr(local, name)(*args)
            getattr(chat, name)(*args)
        chat.flush()
        chats[chat is chats[0]].flush()
        assert state_of(chat, USERS) == state_of(local, USERS), calls
        for mirror in mirrors:
            mirror.check(local, ROOMS)


def test_timers_fire_as_in_memory(store, manual_clock, stack):
    timers = {"timeout": 30.3, "away_after": 20.7, "typing_for": 6.1, "remember": 50.4}
    local, *chats = (
        stack.enter_context(Presence(store=url, clock=manual_clock, **timers))
        for url in (None, store, store)
    )
    dice, expected, heard = random.Random(0), [], []
    for chat, events in (local, expected), (chats[0], heard):
        chat.subscribe(events.append)
        chat.on_timeout(events.append)
    for _ in range(80):
        name, *args = random_call(dice, USERS[:1], DEVICES)
        for chat in local, dice.choice(chats):
            getattr(chat, name)(*args)
        manual_clock.advance(dice.choice([0.011, 0.011, 1, 4, 13, 40]))
        assert state_of(chats[1], USERS) == state_of(local, USERS)
        assert chats[1].contacts(USERS) == local.contacts(USERS)
        assert sorted(heard, key=repr) == sorted(expected, key=repr)


def test_merged_heartbeats_leave_no_unnamed_device(open_chat, sqlite_url):
    chat = open_chat(sqlite_url)
    for user in range(50):
        chat.heartbeat(user, "tab")
        chat.typing("x", user)
        chat.heartbeat(user, "tab")
    chat.flush()
    assert {device for user in range(50) for device in chat.devices(user)} == {"tab"}


@pytest.mark.parametrize("seed", [0, 1, 9])
def test_healing_brings_back_no_more_and_no_less(open_chat, redis_url, lose_data, seed):
    dice, chats = random.Random(seed), [open_chat(redis_url, **LONG) for _ in range(2)]
    for _ in range(25):
        for _ in range(4):
            chat = dice.choice(chats)
            for _ in range(dice.randint(1, 8)):
                name, *args = random_call(dice, USERS, DEVICES)
                if name != "typing" and 1000 not in args:  # neither typing nor a linger is healed
                    getattr(chat, name)(*args)
            settle(*chats)
        people, rooms = state_of(chats[0], USERS)
        lose_data(redis_url)
        settle(*chats)
        assert state_of(chats[0], USERS) == (people, rooms)


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_after_faults_all_agree_and_in_the_end_nothing_is_left(
    request, kind, open_chat, stack, lose_data, monkeypatch
):
    monkeypatch.setattr(update, "REMEMBERED_MS", 300)
    url, dice, luck = request.getfixturevalue(f"{kind}_url"), random.Random(1), random.Random(2)
    relays, users = [stack.enter_context(Relay(url)) for _ in range(3)], [*USERS, *range(20)]
    timers = {"timeout": 0.4, "away_after": 0.2, "typing_for": 0.1, "remember": 0.3}
    chats = [open_chat(relay.url, **timers) for relay in relays]
    mirrors = list(map(mirrored, chats))
    for relay in relays[1:]:
        relay.fate = lambda request: luck.choice([LOST, UNANSWERED, *[None] * 60])
    for step in range(30):
        for _ in range(60):
            name, *args = random_call(dice, users, DEVICES)
            getattr(dice.choice(chats), name)(*(0.1 if each == 1000 else each for each in args))
        if step == 15 and kind == "redis":
            lose_data(url)
        settle(chats[0])
    for relay in relays:
        relay.fate = lambda request: None
    settle(*chats)
    wait_until(lambda: not ask_store(chats[0], lambda keys: keys.scan("", 1000)[1]), 10)
    settle(*chats)
    assert not any(ask_store(chats[0], lambda keys: keys.summary()).tags.values())
    for chat, its_mirrors in zip(chats, mirrors, strict=True):
        assert (chat.users(), chat._runner._replica.keys, remembered(chat)) == ({}, {}, [])
        for mirror in its_mirrors:
            mirror.check(chat, ROOMS)
