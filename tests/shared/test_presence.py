"""`Presence` on a store."""

import random
from functools import partial

import pytest
from support import Mirror, in_threads, wait_until

from timeoutmap import (
    MapFull,
    MemberLeft,
    Presence,
    Status,
    StatusChanged,
    TimeoutMapError,
    TypingStopped,
)

ROOMS = ["x", ("y", 1)]


@pytest.fixture
def worker(store, stack):
    return lambda **options: stack.enter_context(Presence(store=store, name="chat", **options))


def test_it_gives_the_same_events_as_in_memory(worker, manual_clock):
    dice, chats = random.Random(2), [Presence(linger=0, clock=manual_clock)]
    chats.append(worker(timeout=1000, typing_for=1000, linger=0, clock=manual_clock))
    heard = [[], []]
    for chat, events in zip(chats, heard, strict=True):
        chat.subscribe(events.append)
    for _ in range(400):
        user, device = dice.choice(["ann", 7]), dice.choice([None, "tab", b"phone"])
        call = dice.choice(["heartbeat", "activity", "disconnect", "disconnect"])
        args = (user, device, dice.random() < 0.5)[: 2 + (call == "heartbeat")]
        if dice.random() < 0.5:
            call = dice.choice(["join", "leave", "typing", "stop_typing"])
            args = dice.choice(ROOMS), user, device
        for chat in chats:
            getattr(chat, call)(*args)
            chat.flush()
        assert heard[0] == heard[1]
        assert chats[0].devices(user) == chats[1].devices(user)


def test_devices_on_different_workers_are_one_person(worker):
    one, two, heard = worker(linger=0), worker(linger=0), []
    one.join("x", "ann", device="phone")
    two.join("x", "ann", device="laptop")
    wait_until(lambda: one.devices("ann") == {"phone", "laptop"})
    one.disconnect("ann", device="phone")
    one.flush()
    late = worker()
    assert (late.members("x"), late.devices("ann")) == ({"ann": "online"}, {"laptop"})
    late.subscribe(heard.append, room="x")
    two.disconnect("ann", device="laptop")
    wait_until(lambda: len(heard) == 2)
    assert heard == [MemberLeft("x", "ann"), StatusChanged("ann", Status.OFFLINE, Status.ONLINE)]


def test_another_worker_fires_a_dead_workers_timers(worker, manual_clock):
    watcher, heard, began = worker(clock=manual_clock), [], manual_clock.now()
    watcher.subscribe(lambda event: heard.append((event, manual_clock.read() / 1e9)))
    with worker(timeout=50, typing_for=10, remember=200, clock=manual_clock) as doomed:
        doomed.typing("x", "ann")
    manual_clock.advance(249.999)
    assert heard[2:] == [
        (TypingStopped("x", "ann"), 10),
        (StatusChanged("ann", "offline", "online"), 50),
    ]
    assert watcher.last_seen("ann") == began
    manual_clock.advance(0.001)
    assert watcher.last_seen("ann") is None


def test_a_second_disconnect_may_shorten_a_linger_but_not_lengthen_it(worker, manual_clock):
    one, two = (worker(linger=0, clock=manual_clock) for _ in range(2))
    lingers = {"shortened": (1000, 1), "not lengthened": (4, 1000), "left": (1000, None)}
    for device, (first, _) in lingers.items():
        one.heartbeat("ann", device)
        one.disconnect("ann", device, linger=first)
    one.flush()
    for device, (_, second) in lingers.items():
        two.disconnect("ann", device, linger=second)
    two.flush()
    manual_clock.advance(1)
    assert two.devices("ann") == {"not lengthened", "left"}
    manual_clock.advance(3)
    assert two.devices("ann") == {"left"}


def test_max_keys_limits_the_users_of_all_workers(worker):
    one, two = worker(max_keys=3), worker(max_keys=3)
    for user in range(3):
        one.heartbeat(user)
    one.flush()
    two.flush()
    for call in two.heartbeat, two.activity, partial(two.join, "x"), partial(two.typing, "x"):
        with pytest.raises(MapFull, match="max_keys is 3"):
            call("new")
        call(0)
        two.flush()
    two.set_info("new", 1)
    two.disconnect(1, linger=0)
    two.flush()
    two.heartbeat("new")
    two.flush()
    assert two.users().keys() == {0, 2, "new"}


def test_every_copy_agrees_after_workers_race(worker):
    timers = {"timeout": 1000, "typing_for": 1000, "linger": 0}
    chats, mirrors = [worker(**timers) for _ in range(3)], []

    def churn(chat, seed):
        dice = random.Random(seed)
        for step in range(300):
            user, device = dice.randrange(20), dice.choice([None, 1, 2])
            dice.choice([chat.join, chat.leave, chat.typing])(dice.choice(ROOMS), user, device)
            dice.choice([chat.heartbeat, chat.disconnect])(dice.randrange(20), device)
            if step % 10 == 0:
                chat.flush()
            if step == 150:
                mirrors.append((late := worker(**timers), mirror := Mirror()))
                late.subscribe(mirror.events.append, initial=True)
        chat.flush()

    in_threads(*(lambda chat=chat, n=n: churn(chat, n) for n, chat in enumerate(chats)))
    for chat in chats + [late for late, _ in mirrors]:
        chat.flush()
    for late, mirror in mirrors:
        for chat in late, *chats:
            mirror.check(chat, ROOMS)


def test_bad_input_is_refused_in_the_caller(worker):
    with pytest.raises(TimeoutMapError, match="room or device"):
        worker().heartbeat("ann", device=object())
    with pytest.raises(TimeoutMapError, match="leave out pauses"):
        worker(pauses="count")
