"""Drivers decide where polls and callbacks run: on threads, on an event loop, or in the caller."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from .calls import Calls
from .delivery import Delivery
from .waiting import Waiter, run_to_end

DriverName: TypeAlias = Literal["thread", "asyncio", "manual"]

MOST_WORKERS = 1000


class Work(NamedTuple):
    """What a driver is given to do. The functions hold their object weakly, so that it can go."""

    poll: Callable[[bool], float | None]
    """Do a bounded piece of work. Return the seconds until the next, or `None` at the end.

    If the argument is true, it only finishes a `close`."""
    abandon: Callable[[], object]
    """Close at once, because no callback can run any more."""
    by_clock: bool
    """Whether a manual clock stands in for the poller."""
    executor: Executor | None
    workers: int


class Driver(Protocol):
    polls: bool
    """Whether it polls by itself."""

    polls_on_thread: bool
    works_in_caller: bool
    """Whether callbacks wait for a caller to lend them its thread."""

    @property
    def calls(self) -> Calls: ...

    def find_loop(self) -> Any:
        """Return the event loop on which callbacks run, if there is one."""

    def start(self, delivery: Delivery[Any]) -> None:
        """Begin to poll. This may be called again, and by several threads at once."""

    # `wake` and `hire` are called under the lock, perhaps by a finalizer, so neither may block.

    def wake(self) -> None:
        """Poll soon."""

    def hire(self, delivery: Delivery[Any]) -> None:
        """Have a worker run `delivery.shift()` soon."""

    def in_callback(self) -> bool:
        """Return whether the caller is one of those whom a `flush` or a `close` would wait for."""

    def on_loop(self) -> bool:
        """Return whether callbacks can't run for as long as the caller blocks."""

    def join(self, seconds: float | None) -> bool:
        """Stop, now that all is closed and delivered. Return whether that was in time."""

    def after_fork(self) -> None:
        """Be as new. No thread or loop came along, nor a caller's executor."""


def work_shift(calls: Calls, delivery: Delivery[Any]) -> None:
    with calls.working():
        run_to_end(delivery.shift())


def work_off(calls: Calls, delivery: Delivery[Any], waiter: Waiter) -> bool:
    """Run the callbacks of the events issued so far on this thread. Return whether any ran."""
    mark, ran = delivery.issued, False
    while delivery.can_take(mark) and not (ran and waiter.seconds_left() == 0):
        work_shift(calls, delivery)
        ran = True
    return ran
