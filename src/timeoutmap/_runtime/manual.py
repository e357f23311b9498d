"""The manual driver: polls and callbacks run in the caller's `sweep`, `flush` and `close`."""

from typing import Any

from .calls import PlainCalls
from .delivery import Delivery


class ManualDriver:
    polls = polls_on_thread = False
    works_in_caller = True

    def __init__(self) -> None:
        self.calls = PlainCalls()

    def find_loop(self) -> None:
        return None

    def start(self, delivery: Delivery[Any]) -> None:
        pass

    def wake(self) -> None:
        pass

    def hire(self, delivery: Delivery[Any]) -> None:
        pass

    def in_callback(self) -> bool:
        return self.calls.is_working()

    def on_loop(self) -> bool:
        return False

    def join(self, seconds: float | None) -> bool:
        return True

    def after_fork(self) -> None:
        self.calls.after_fork()
