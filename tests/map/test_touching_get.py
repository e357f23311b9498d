"""`get(key, touch=True)`: a read and a heartbeat in one step. The timeout is 10."""

import pytest
from support import at

from timeoutmap import Closed, Joined, TimeOut, TimeoutMap


@pytest.mark.parametrize("value", ["ann", None])
def test_get_refreshes_a_present_key_only_when_told_to(world, value):
    m, heard = world.make(TimeoutMap, 10), []
    m.update({"touched": value, "read": value})
    m.subscribe(heard.append)
    world.advance(9)
    assert m.get("touched", "default", touch=True) == value
    assert m.get("read", "default", touch=False) == value
    world.advance(1)
    assert heard == [TimeOut("read", value)]
    assert (m["touched"], m.remaining("touched"), m.last_seen("touched")) == (value, 9, at(9))


def test_a_touching_get_keeps_a_keys_own_timeout(manual_clock):
    m = TimeoutMap(10, clock=manual_clock)
    m.insert_or_update("a", timeout=3)
    manual_clock.advance(2)
    m.get("a", touch=True)
    assert m.remaining("a") == 3


def test_a_touching_get_neither_adds_nor_revives_a_key(manual_clock):
    m, heard = TimeoutMap(10, clock=manual_clock), []
    m.subscribe(heard.append)
    m["late"] = 1
    manual_clock.jump(10)
    assert (m.get("late", touch=True), m.get("unknown", default=0, touch=True)) == (None, 0)
    m.sweep()
    assert (list(m), heard) == ([], [Joined("late", 1), TimeOut("late", 1)])


def test_a_touching_get_is_a_write_that_a_closed_map_refuses(manual_clock):
    with TimeoutMap(10, clock=manual_clock) as m:
        m["a"] = 1
    with pytest.raises(Closed):
        m.get("a", touch=True)
    assert m.get("a", touch=False) == 1
