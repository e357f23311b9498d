import pytest

from timeoutmap.shared import SharedTimeoutMap


@pytest.fixture
def connect(stack):
    """Makes shared maps, and closes them afterwards."""

    def connect(store, timeout=1000, **options):
        m = SharedTimeoutMap(timeout, store=store, **{"name": "m", "pauses": "count", **options})
        stack.callback(m.close)
        return m

    return connect
