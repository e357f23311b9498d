"""A `Presence` with a listener needs no reference until its last user has gone offline."""

import gc
import weakref

import pytest
from support import our_threads, wait_until

from timeoutmap import Presence, Status, StatusChanged


def offline(user):
    return StatusChanged(user, Status.OFFLINE, Status.ONLINE)


@pytest.mark.parametrize("room", [None, "lobby"])
def test_it_lives_until_its_last_user_is_offline_though_it_remembers_them(world, room):
    def hear(event):
        heard.append(event)

    before, heard = our_threads(), []
    chat = world.make(Presence, 30, linger=5)
    chat.join("lobby", "ann")
    chat.join("lobby", "bob")
    chat.disconnect("ann")
    chat.subscribe(hear, room=room)
    held, alive = weakref.ref(hear), weakref.ref(world.made.pop())
    del chat, hear
    for user, seconds in ("ann", 5), ("bob", 25):
        gc.collect()
        assert held() is not None
        world.clock.advance(seconds)
        wait_until(lambda user=user: offline(user) in heard)
    wait_until(lambda: gc.collect() >= 0 and held() is alive() is None and our_threads() <= before)


def test_an_open_stream_keeps_it_alive(manual_clock):
    chat = Presence(30, clock=manual_clock)
    chat.heartbeat("ann")
    stream = chat.events()
    del chat
    gc.collect()
    manual_clock.advance(30)
    stream.close()
    assert list(stream) == [offline("ann")]


def test_without_a_listener_it_is_collected_though_users_are_online(world):
    before = our_threads()
    chat = world.make(Presence)
    chat.join("lobby", "ann")
    chat.subscribe(id, room="lobby").cancel()
    alive = weakref.ref(world.made.pop())
    del chat
    wait_until(lambda: gc.collect() >= 0 and alive() is None and our_threads() <= before)
