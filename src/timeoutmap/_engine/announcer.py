"""Where a rule's news goes, whether it was made here or came from a store's log."""

from typing import Any

from .._core.events import Stats
from .._runtime.runtime import Runtime
from .rule import News, View


class Announcer:
    """Keeps the view, counts the keys that come and go, and tells the listeners, in one step."""

    __slots__ = ("_joins", "_removals", "_runtime", "timeouts", "view")

    def __init__(self, runtime: Runtime[Any], view: View) -> None:
        self._runtime, self.view = runtime, view
        self._joins = self.timeouts = self._removals = 0

    def announce(self, news: News, timed_out: bool, silently: bool = False) -> None:
        view, bus = self.view, self._runtime.bus
        self.timeouts += timed_out and not silently
        for event, topics in news:
            before = len(view)
            view.apply(event)
            if silently:
                continue
            if (grown := len(view) - before) > 0:
                self._joins += 1
            elif grown:
                self._removals += not timed_out
            if bus.audiences and topics:
                bus.publish_across(topics, event)

    def stats(self, stalls: int) -> Stats:
        counts, delivery = (self._joins, self.timeouts, self._removals), self._runtime.delivery
        return Stats(len(self.view), *counts, delivery.backlog, self._runtime.caller.errors, stalls)
