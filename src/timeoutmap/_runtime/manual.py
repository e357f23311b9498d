"""The manual driver: polls and callbacks run in the caller's `sweep`, `flush` and `close`."""

from typing import Any

from .calls import Calls, PlainCalls
from .delivery import Delivery
from .waiting import Waiter, run_to_end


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


class ManualDriver:
    polls = polls_on_thread = False

    def __init__(self) -> None:
        self._calls = PlainCalls()
        self.calls: Calls = self._calls

    def find_loop(self) -> None:
        return None

    def can_start(self) -> bool:
        return True

    def start(self, delivery: Delivery[Any]) -> None:
        pass

    def wake(self) -> None:
        pass

    def hire(self, delivery: Delivery[Any]) -> None:
        pass

    def in_callback(self) -> bool:
        return self._calls.is_working()

    def on_loop(self) -> bool:
        return False

    def lend_thread(self, delivery: Delivery[Any], waiter: Waiter) -> bool:
        return work_off(self.calls, delivery, waiter)

    def help_at_exit(self, delivery: Delivery[Any], waiter: Waiter) -> bool:
        return False

    def join(self, seconds: float | None) -> bool:
        return True

    def after_fork(self) -> None:
        self._calls.after_fork()
