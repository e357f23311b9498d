import pytest

from timeoutmap import Presence
from timeoutmap.shared import SharedTimeoutMap


@pytest.fixture
def connect(stack):
    """Makes shared maps, and closes them afterwards."""

    def connect(store, timeout=1000, **options):
        m = SharedTimeoutMap(timeout, store=store, **{"name": "m", "pauses": "count", **options})
        stack.callback(m.close)
        return m

    return connect


@pytest.fixture
def open_chat(stack):
    """Makes a `Presence` on a store, and closes it afterwards."""
    return lambda store, **options: stack.enter_context(
        Presence(store=store, name="chat", **options)
    )
