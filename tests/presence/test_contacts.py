"""Contact lists, info and reconnects. They are the same under every driver, and on every store."""

import asyncio
import copy
import json
import pickle
from dataclasses import asdict
from functools import partial

import pytest
from support import World, at, listening

from timeoutmap import (
    Contact,
    DeviceTimedOut,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    Presence,
    PresenceEvent,
    Status,
    StatusChanged,
    TimeoutMapError,
)

ONLINE, AWAY, OFFLINE = Status
ARRIVED, WENT = StatusChanged("ann", ONLINE, OFFLINE), StatusChanged("ann", OFFLINE, ONLINE)
UNKNOWN = Contact(OFFLINE, None, None)


@pytest.fixture(params=["thread", "manual", "asyncio", "uvloop", "sqlite", "redis", "postgres"])
def chat(request, stack):
    if request.param in ("sqlite", "redis", "postgres"):
        return stack.enter_context(Presence(store=request.getfixturevalue(f"{request.param}_url")))
    stack.callback((world := World(request.param)).close)
    return world.make(Presence)


@pytest.fixture
def listen(chat):
    return partial(listening, chat, chat.flush)


def test_a_contact_list_hears_only_its_users_status_and_info(chat, listen):
    news, nobody = listen(users=iter(["ann", "ann", "x"])), listen(users=[], initial=True)
    for user in "ann", "bob":
        chat.join("x", user)
        chat.typing("x", user)
        chat.set_info(user, "hello")
        chat.join("y", user)
        chat.disconnect(user, linger=0)
    assert (news(), nobody()) == ([ARRIVED, InfoChanged("ann", "hello"), WENT], [])


def test_a_contact_lists_snapshot_has_the_info_of_the_offline(chat):
    chat.join("x", "ann")
    chat.set_info("bob", 1)
    chat.set_info("cyd", 2)
    chat.flush()
    stream = chat.events(users=["ann", "bob", "dan"], initial=True)
    chat.close()
    assert list(stream) == [ARRIVED, InfoChanged("bob", 1)]


def test_a_room_hears_its_members_info(chat, listen):
    everything, room = listen(), listen(room="x")
    chat.set_info("ann", 1)
    chat.join("x", "ann")
    chat.set_info("ann", 2)
    joined, first, second = MemberJoined("x", "ann"), InfoChanged("ann", 1), InfoChanged("ann", 2)
    assert (room(), everything()) == ([joined, first, second], [first, ARRIVED, joined, second])
    assert listen(room="x", initial=True)() == [ARRIVED, joined, second]
    chat.leave("x", "ann")
    chat.set_info("ann", 3)
    assert room() == [MemberLeft("x", "ann")]


def test_each_of_many_rooms_hears_what_happened_while_the_user_was_there(chat, listen):
    for room in range(100):
        chat.join(room, "ann")
    chat.flush()
    left, came, stayed = listen(room=0), listen(room=100), listen(room=50)
    chat.leave(0, "ann")
    chat.set_info("ann", 1)
    chat.join(100, "ann")
    info = InfoChanged("ann", 1)
    assert (left(), came()) == ([MemberLeft(0, "ann")], [MemberJoined(100, "ann"), info])
    chat.leave(100, "ann")
    chat.disconnect("ann", linger=0)
    assert (came(), stayed()) == ([MemberLeft(100, "ann")], [info, MemberLeft(50, "ann"), WENT])


def test_equal_info_gives_no_event_and_setting_it_is_no_heartbeat(chat, listen):
    news = listen()
    for info in None, {"a": 1, "b": 2}, {"b": 2, "a": 1}, 1, True, "", None, None:
        chat.set_info("ann", info)
        chat.flush()
    assert repr([event.info for event in news()]) == repr([{"a": 1, "b": 2}, 1, True, "", None])
    assert chat.contacts(["ann"]) == {"ann": UNKNOWN}


def test_no_one_can_change_info_in_place(chat, listen):
    news, info = listen(), {"tags": ["a\x1e\t\n\x00😀"]}
    chat.set_info("ann", mine := copy.deepcopy(info))
    for each in mine, news()[0].info, chat.contacts(["ann"])["ann"].info:
        each["tags"].clear()
    assert chat.contacts(["ann"])["ann"].info == info
    assert listen(initial=True)() == [InfoChanged("ann", info)]


def test_info_is_limited_to_4096_characters_of_json(chat):
    for letter in "aé😀":
        chat.set_info("ann", letter * 4094)
        with pytest.raises(ValueError, match=r"info .* 4,097"):
            chat.set_info("ann", letter * 4095)
    (circle := []).append(circle)
    for info in object(), {1}, b"a", float("nan"), circle:
        with pytest.raises(TimeoutMapError, match="info"):
            chat.set_info("ann", info)
    assert chat.contacts(["ann"])["ann"].info == "😀" * 4094


def test_contacts_has_everyone_who_was_asked_for(chat, listen):
    news = listen(users=["bob"])
    chat.heartbeat("ann", away=True)
    chat.set_info("bob", [1])
    chat.heartbeat("bob")
    chat.disconnect("bob", linger=0)
    found = chat.contacts(user for user in ["cyd", "bob", "ann", "bob"])
    assert list(found) == ["cyd", "bob", "ann"]
    assert (found["cyd"], found["bob"]) == (UNKNOWN, Contact(OFFLINE, news()[-1].last_seen, [1]))
    assert (found["ann"].status, found["ann"].last_seen is None) == (AWAY, False)
    assert (asyncio.run(chat.acontacts(found)), chat.contacts([])) == (found, {})


def test_events_are_plain_data(chat, listen):
    news = listen()
    chat.set_info("ann", {"a": [1]})
    chat.join("x", "ann")
    _, arrived, _ = events = news()
    assert all(isinstance(event, PresenceEvent) for event in {*events})
    assert json.loads(json.dumps(list(map(asdict, events))))[:2] == [
        {"user": "ann", "info": {"a": [1]}},
        {"user": "ann", "status": "online", "previous": "offline"},
    ]
    assert arrived.last_seen is not None
    for twin in copy.copy(arrived), pickle.loads(pickle.dumps(arrived)):
        assert (twin, twin.last_seen) == (arrived, arrived.last_seen)


def test_a_reconnect_wakes_no_one_but_a_new_room_does(chat, listen):
    chat.join("x", "ann", device="old")
    chat.heartbeat("ann", device="old", away=True)
    chat.flush()
    news = listen()
    chat.disconnect("ann", device="old", linger=1000)
    chat.join("x", "ann", device="new")
    chat.join("x", "ann", device="new")
    chat.join("x", "ann")
    assert (news(), chat.devices("ann")) == ([], {"old", "new"})
    chat.join("y", "ann", device="new")
    assert news() == [StatusChanged("ann", ONLINE, AWAY), MemberJoined("y", "ann")]


def test_a_second_disconnect_shortens_a_linger_only_if_it_names_one(chat):
    for device in "hidden", "moving":
        chat.heartbeat("ann", device)
        chat.disconnect("ann", device, linger=1000)
    chat.flush()
    chat.disconnect("ann", "hidden", linger=0)
    chat.disconnect("ann", "moving")
    chat.flush()
    assert chat.devices("ann") == {"moving"}


def test_refusals_name_the_argument(chat):
    for call in chat.contacts, partial(chat.subscribe, print), chat.events:
        for users in "ann", b"ann", 7:
            with pytest.raises(TypeError, match="users"):
                call(users=users)
    with pytest.raises(ValueError, match="room= or users="):
        chat.events(room="x", users=["ann"])
    with pytest.raises(ValueError, match="initial"):
        chat.subscribe(print, initial=True, group="g")
    with pytest.raises(ValueError, match="linger"):
        chat.disconnect("ann", linger=-1)


# What needs a manual clock. The stores' timers are tested beside the other tests of stores.


def test_a_group_needs_a_store(world):
    with pytest.raises(ValueError, match="store="):
        world.make(Presence).on_timeout(print, group="g")


@pytest.mark.parametrize("option", [{"name": ""}, {"lease": -1}, {"retry": 3}])
def test_a_stores_options_are_checked_without_one(option):
    Presence(store=None, name="chat", lease=5).close()  # as in a program whose store is optional
    with pytest.raises(TimeoutMapError, match=next(iter(option))):
        Presence(**option)


def test_only_on_timeout_hears_of_a_silent_device(world):
    chat, silent = world.make(Presence), []
    news, append = listening(chat, world.settle), silent.append
    assert chat.on_timeout(append) is append
    for device in None, "tab", "closed":
        chat.heartbeat("ann", device=device)
    chat.disconnect("ann", device="closed", linger=45)
    world.advance(10)
    chat.heartbeat("ann")
    world.advance(20)
    assert silent == [DeviceTimedOut("ann", "tab")]
    world.advance(14.9)
    assert (silent[1:], news()) == ([DeviceTimedOut("ann", None)], [ARRIVED])
    world.advance(0.1)
    assert (len(silent), (went := news()), went[0].last_seen) == (2, [WENT], at(10))


@pytest.mark.parametrize(("set_at", "forgotten_at"), [(0, 130), (50, 150)])
def test_info_lasts_from_the_later_of_the_call_and_going_offline(world, set_at, forgotten_at):
    chat = world.make(Presence, remember=100)
    chat.heartbeat("ann")
    world.advance(set_at)
    chat.set_info("ann", 1)
    world.advance(forgotten_at - set_at - 1)
    news = listening(chat, world.settle, users=["ann"], initial=True)
    assert news() == [InfoChanged("ann", 1)]
    world.advance(1)
    assert (news(), chat.contacts(["ann"])) == ([InfoChanged("ann", None)], {"ann": UNKNOWN})
