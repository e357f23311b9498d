"""`Presence` under every driver, with its default timers."""

from functools import partial

import pytest
from support import at, listening

from timeoutmap import (
    Closed,
    Gap,
    MapFull,
    MemberJoined,
    MemberLeft,
    Presence,
    Status,
    StatusChanged,
    TimeoutMapError,
    TypingStarted,
    TypingStopped,
)

ONLINE, AWAY, OFFLINE = Status.ONLINE, Status.AWAY, Status.OFFLINE
ARRIVED = StatusChanged("ann", ONLINE, OFFLINE)
WENT = StatusChanged("ann", OFFLINE, ONLINE)


@pytest.fixture
def chat(world):
    return world.make(Presence)


@pytest.fixture
def listen(world, chat):
    return partial(listening, chat, world.settle)


def test_silence_takes_a_user_offline(world, chat, listen):
    news = listen()
    chat.heartbeat("ann")
    world.advance(29.9)
    assert (news(), chat.users(), chat.devices("ann")) == ([ARRIVED], {"ann": "online"}, {None})
    world.clock.jump(0.1)
    assert (chat.status("ann"), chat.devices("ann"), news()) == (OFFLINE, set(), [WENT])


def test_the_old_connection_closes_after_the_new_one_opened(world, chat, listen):
    chat.join("lobby", "ann", device="old")
    news = listen()
    chat.join("lobby", "ann", device="new")
    chat.disconnect("ann", device="old")
    world.advance(20)
    assert (news(), chat.devices("ann"), chat.members("lobby")) == ([], {"new"}, {"ann": ONLINE})


def test_an_idle_phone_and_an_active_laptop(world, chat, listen):
    news = listen()
    for _ in range(20):
        chat.heartbeat("ann", device="phone")
        chat.activity("ann", device="laptop")
        world.advance(20)
    chat.heartbeat("ann", device="phone")
    world.advance(29)
    assert (news(), chat.devices("ann")) == ([ARRIVED], {"phone"})
    world.advance(1)
    assert news() == [WENT]


def test_heartbeats_do_not_keep_a_user_from_being_away(world, chat):
    for _ in range(15):
        chat.heartbeat("ann")
        assert chat.status("ann") is ONLINE
        world.advance(20)
    chat.heartbeat("ann", device="another")
    assert chat.status("ann") is AWAY
    chat.activity("ann")
    assert chat.status("ann") is ONLINE


def test_away_after_can_be_never(world):
    chat = world.make(Presence, 1000, away_after=None)
    chat.heartbeat("ann")
    world.advance(999)
    assert chat.status("ann") is ONLINE


def test_a_user_is_away_while_every_device_says_so(world, chat, listen):
    news = listen()
    chat.heartbeat("ann", device="phone", away=True)
    chat.heartbeat("ann", device="laptop")
    chat.disconnect("ann", device="laptop")
    world.advance(5)
    assert [event.status for event in news()] == [AWAY, ONLINE, AWAY]
    chat.join("lobby", "ann")
    assert [event.status for event in news()] == [AWAY]


def test_a_quick_reconnect_gives_no_event(world, chat, listen):
    chat.join("lobby", "ann")
    news = listen()
    chat.disconnect("ann")
    world.advance(4.9)
    chat.heartbeat("ann")
    world.advance(28)
    chat.disconnect("ann")
    world.advance(4.9)
    assert news() == []
    world.advance(0.1)
    assert news() == [MemberLeft("lobby", "ann"), WENT]
    assert (chat.stats().joins, chat.stats().removals, chat.stats().timeouts) == (1, 1, 0)


def test_without_linger_a_disconnect_is_at_once(world):
    chat = world.make(Presence, linger=0)
    chat.heartbeat("ann")
    chat.disconnect("ann")
    assert chat.users() == {}


def test_leaving_one_room_stops_typing_only_there(chat, listen):
    for room in "xy":
        chat.join(room, "ann")
        chat.typing(room, "ann")
    news = listen()
    chat.leave("x", "ann")
    assert news() == [TypingStopped("x", "ann"), MemberLeft("x", "ann")]
    assert (chat.typists("x"), chat.typists("y")) == (set(), {"ann"})


def test_typing_needs_no_membership_and_runs_out(world, chat, listen):
    news = listen(room="lobby")
    chat.typing("lobby", "ann")
    world.advance(5)
    chat.typing("lobby", "ann")
    world.advance(5.9)
    assert (news(), chat.members("lobby")) == ([TypingStarted("lobby", "ann")], {})
    world.clock.jump(0.1)
    assert (chat.typists("lobby"), news()) == (set(), [TypingStopped("lobby", "ann")])


def test_going_offline_stops_typing_then_leaves_and_the_rooms_hear_it(world, chat, listen):
    chat.heartbeat("ann", device="tab")
    chat.join("x", "ann")
    chat.join("y", "ann", device="tab")
    chat.typing("y", "ann")
    everything, in_x, elsewhere = listen(), listen(room="x"), listen(room="z")
    chat.disconnect("ann", device="tab")
    world.advance(5)
    left = [MemberLeft("x", "ann"), MemberLeft("y", "ann")]
    assert everything() == [TypingStopped("y", "ann"), *left, WENT]
    assert (in_x(), elsewhere()) == ([left[0], WENT], [])


def test_a_membership_goes_with_its_device(world, chat):
    chat.join("x", "ann", device="one")
    chat.join("y", "ann", device="two")
    chat.disconnect("ann", device="one")
    world.advance(5)
    assert (chat.members("x"), chat.members("y")) == ({}, {"ann": ONLINE})


def test_a_rooms_snapshot(chat, listen):
    chat.join("lobby", "ann")
    chat.typing("lobby", "ann")
    chat.join("elsewhere", "bob")
    assert listen(room="lobby", initial=True)() == [
        ARRIVED,
        MemberJoined("lobby", "ann"),
        TypingStarted("lobby", "ann"),
    ]


def test_a_stream_that_falls_behind_gets_its_room_afresh(chat):
    stream = chat.events(room="lobby", initial=True, max_backlog=2)
    for user in "bob", "cyd", "ann":
        chat.join("lobby", user)
    chat.leave("lobby", "bob")
    chat.leave("lobby", "cyd")
    chat.close()
    assert list(stream) == [Gap(), ARRIVED, MemberJoined("lobby", "ann")]


def test_last_seen_is_remembered_for_a_day(world, chat):
    assert chat.last_seen("ann") is None
    world.advance(7)
    chat.heartbeat("ann")
    world.advance(30 + 86_399)
    assert chat.last_seen("ann") == at(7)
    world.advance(1)
    assert chat.last_seen("ann") is None


def test_a_full_presence_refuses_only_arrivals(world):
    chat = world.make(Presence, max_keys=1)
    chat.heartbeat("ann")
    with pytest.raises(MapFull):
        chat.join("lobby", "bob")
    chat.join("lobby", "ann", device="another")
    chat.leave("lobby", "bob")
    world.clock.jump(30)
    chat.heartbeat("bob")
    assert (chat.users(), chat.members("lobby")) == ({"bob": ONLINE}, {})


def test_close_stops_time(world, chat):
    chat.join("lobby", "ann")
    chat.close()
    world.advance(100)
    assert chat.members("lobby") == {"ann": ONLINE}
    with pytest.raises(Closed):
        chat.heartbeat("ann")


def test_bad_input_changes_nothing(chat):
    for name in "timeout", "away_after", "typing_for", "linger", "remember":
        with pytest.raises(TimeoutMapError, match=f"{name} .* -1"):
            Presence(**{name: -1})
    with pytest.raises(TypeError, match="away .* 'false'"):  # noqa: RUF043
        chat.heartbeat("ann", away="false")
    with pytest.raises(ValueError, match="room"):
        chat.join(None, "ann")
    for call in lambda: chat.join([], "ann"), lambda: chat.heartbeat("ann", device=[]):
        with pytest.raises(TypeError, match="unhashable"):
            call()
    assert chat.users() == {}
