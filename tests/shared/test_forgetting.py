"""A removal is remembered for ten minutes, and forgetting it lets no older heartbeat in."""

from timeoutmap._stores.codec import encode_key
from timeoutmap._stores.protocols import BEAT, REMOVE

TIMEOUT = 3600


def arrive(m, kind, minutes_ago):
    """Hand the store one write for each key, which was made that many minutes ago."""
    steps = m._stored.steps

    def send():
        now_us = steps.clock.stamper()(steps.clock.read())
        operations = [
            (kind, encode_key(key), now_us - round(minutes * 60e6), None)
            for key, minutes in minutes_ago.items()
        ]
        return steps.apply(operations, TIMEOUT * 1000)

    m.flush()
    m._stored.ask(steps.until_in_time, send)
    m.flush()


def test_a_remembered_removal_bars_only_its_own_key(connect, store):
    m = connect(store, TIMEOUT)
    arrive(m, REMOVE, {"removed": 9.5})
    arrive(m, BEAT, {"removed": 9.8, "another": 9.8})
    assert list(m) == ["another"]


def test_no_heartbeat_older_than_a_forgotten_removal_adds_a_key(connect, store):
    m = connect(store, TIMEOUT)
    arrive(m, BEAT, {"present": 20})
    arrive(m, REMOVE, {"removed": 10.5})
    arrive(m, BEAT, {"removed": 11, "older": 11, "newer": 10.2, "present": 11})
    assert sorted(m) == ["newer", "present"]
    assert TIMEOUT - 12 * 60 < m.remaining("present") < TIMEOUT - 10 * 60
