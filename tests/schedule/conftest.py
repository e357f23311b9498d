import pytest
from support import START

from timeoutmap.schedule import Scheduler, current_run
from timeoutmap.testing import ManualClock


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def make(clock, stack):
    def make(store, **options):
        jobs = Scheduler(store=store, clock=clock, **{"tz": "UTC", **options})
        stack.callback(jobs.close)
        return jobs

    return make


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def place(request):
    return None if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def errors():
    return []


@pytest.fixture
def jobs(make, place, errors):
    return make(place, on_error=lambda error, run: errors.append((error, run))).start()


class Log(list):
    """A task that notes each slot, in seconds since the start."""

    def __call__(self, **params):
        self.append((current_run().slot - START).total_seconds())

    def __bool__(self):
        return True


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def other():
    return Log()
