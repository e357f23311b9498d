"""With a store, another process may cause an event at any time. So a listener lasts until close."""

import gc
import weakref

import pytest
from support import PATIENCE, our_threads, run_python, wait_until

from timeoutmap import Joined, MemberJoined, Presence, Removed
from timeoutmap.shared import SharedTimeoutMap


def wait_for_collection(alive, threads_before):
    wait_until(lambda: gc.collect() >= 0 and alive() is None and our_threads() <= threads_before)


@pytest.mark.parametrize("listener", ["callback", "group", "stream"])
def test_a_map_with_a_listener_lives_until_close_even_while_empty(connect, store, listener):
    before, heard = our_threads(), []
    m = SharedTimeoutMap(1000, store=store, name="m", pauses="count")
    if listener == "stream":
        stream = m.events()
    else:
        # The cycle is the test's way back to the map, to close it.
        group = "g" if listener == "group" else None
        m.subscribe(lambda event, _=m: heard.append(event), group=group)
    alive = weakref.ref(m)
    del m
    gc.collect()
    with connect(store) as writer:
        writer["a"] = 1
        writer.remove("a")
    if listener == "stream":
        wait_until(lambda: stream.backlog == 2, 10)
        heard += next(stream), next(stream)
    wait_until(lambda: heard == [Joined("a", 1), Removed("a", 1)], 10)
    gc.collect()
    (stream if listener == "stream" else alive()).close()
    wait_for_collection(alive, before)


def test_a_presence_with_a_listener_lives_until_close_even_while_empty(store):
    before, heard = our_threads(), []
    chat = Presence(store=store)
    chat.subscribe(lambda event, _=chat: heard.append(event), room="lobby")
    alive = weakref.ref(chat)
    del chat
    gc.collect()
    with Presence(store=store) as writer:
        writer.join("lobby", "ann")
    wait_until(lambda: MemberJoined("lobby", "ann") in heard, 10)
    gc.collect()
    alive().close(PATIENCE)
    wait_for_collection(alive, before)


def test_a_map_whose_listeners_were_cancelled_is_collected(store):
    before = our_threads()
    m = SharedTimeoutMap(1000, store=store, name="m", pauses="count")
    m["a"] = 1
    m.subscribe(id, group=None).cancel()
    m.subscribe(id, group="g").cancel()
    m.events().close()
    alive = weakref.ref(m)
    del m
    wait_for_collection(alive, before)


def test_a_listener_that_is_never_closed_does_not_delay_exit(sqlite_url):
    program = """
        import sys
        from timeoutmap import Presence
        from timeoutmap.shared import SharedTimeoutMap
        SharedTimeoutMap(9, store=sys.argv[1], name="m", pauses="count").on_timeout(id, group="g")
        Presence(store=sys.argv[1]).subscribe(id)
        print("bye")
    """
    assert run_python(program, sqlite_url) == ["bye"]
