"""Places for a watchdog to run, each with a time that the test moves."""

import pytest
from support import START, World, listening

from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Watchdog

STORES = ["sqlite", "redis", "postgres"]


class Memory:
    def __init__(self, world):
        self.world, self.advance, self.settle = world, world.advance, world.settle

    def make(self, *args, **options):
        return self.world.make(Watchdog, *args, **options)

    def listen(self, dog, **options):
        return listening(dog, self.settle, group=None, **options)


class StoppedStore:
    """A real store on a manual clock."""

    def __init__(self, url, stack):
        self.url, self.clock, self.made = url, ManualClock(START), []
        self.jump, self.advance = self.clock.jump, self.clock.advance
        stack.callback(self.close)

    def make(self, *args, **options):
        options = {"store": self.url, "clock": self.clock, "pauses": "count", **options}
        self.made.append(Watchdog(*args, **options))
        return self.made[-1]

    listen = Memory.listen

    def settle(self):
        self.clock.advance(0)

    def close(self):
        while self.made:
            self.made.pop().close()


def stopped_store(request, kind):
    return StoppedStore(request.getfixturevalue(f"{kind}_url"), request.getfixturevalue("stack"))


@pytest.fixture(params=STORES)
def stopped(request):
    return stopped_store(request, request.param)


@pytest.fixture(params=["manual", "thread", "asyncio", *STORES])
def place(request):
    if request.param in STORES:
        return stopped_store(request, request.param)
    world = World(request.param)
    request.addfinalizer(world.close)  # noqa: PT021
    return Memory(world)


@pytest.fixture
def clock():
    return ManualClock(START)
