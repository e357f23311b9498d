"""Telling, from another thread, whether an event loop is blocked."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any


class LoopWatch:
    """A loop that is blocked can't hear heartbeats, so the time of a map that it feeds must wait.

    The watch sends the loop one ping at a time. For as long as that has no answer, it is blocked.
    """

    def __init__(self) -> None:
        self._loop: Any = None
        self._even_stopped = False
        self._pinged_at: float | None = None

    def tie(self, loop: Any, even_stopped: bool = False) -> None:
        """Watch a loop, or none. Unless `even_stopped`, it counts only while it is running."""
        self._loop, self._even_stopped, self._pinged_at = loop, even_stopped, None

    @property
    def is_tied(self) -> bool:
        loop = self._loop
        return loop is not None and (
            not loop.is_closed() if self._even_stopped else loop.is_running()
        )

    def ping(self, on_answer: Callable[[], object] = int) -> float:
        """Have the loop call a function. Return the seconds for which an answer has been owed."""
        if not self.is_tied:
            return 0
        if (pinged_at := self._pinged_at) is not None:
            return monotonic() - pinged_at
        self._pinged_at = monotonic()
        with suppress(RuntimeError):  # it has closed just now
            self._loop.call_soon_threadsafe(self._answer, on_answer)
        return 0

    def _answer(self, on_answer: Callable[[], object]) -> None:
        self._pinged_at = None
        on_answer()
