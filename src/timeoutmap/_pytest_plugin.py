"""The fixtures that pytest finds once this package is installed."""

import pytest

from .testing import ManualClock


@pytest.fixture
def manual_clock() -> ManualClock:
    """A fresh `timeoutmap.testing.ManualClock`, to pass as `clock=`."""
    return ManualClock()
