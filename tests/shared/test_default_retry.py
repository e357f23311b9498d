"""Unless told otherwise, a group tries a failed callback again for about an hour."""

import inspect

import pytest

import timeoutmap
from timeoutmap.schedule import Retry
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.watchdog import Watchdog


@pytest.mark.parametrize("kind", [SharedTimeoutMap, timeoutmap.Presence, Watchdog])
def test_the_default_is_twenty_attempts_up_to_five_minutes_apart(kind):
    default = inspect.signature(kind.__init__).parameters["retry"].default
    assert default == Retry(attempts=20, delay=1, max_delay=300)
    assert timeoutmap.Retry is Retry
