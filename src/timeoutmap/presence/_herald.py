"""Where the rules' news goes, whether it was made here or came from a store's log."""

from collections.abc import Hashable
from typing import Any

from .._runtime.listeners import Audience, Batch
from .._runtime.service import Service
from ._events import Change, PresenceEvent, Status, StatusChanged
from ._roster import Roster
from ._rules import News


class Herald(Service[PresenceEvent]):
    """Keeps the roster and tells the listeners. A topic is a room, or `None` for everything."""

    def _start_roster(self) -> None:
        self.roster = Roster()
        self._arrivals = self._timeouts = self._removals = 0

    @staticmethod
    def _lane_of(event: Any) -> Hashable:
        return getattr(event, "user", None)

    def _describe(self, room: Hashable) -> Batch[Change]:
        return self.roster.describe(room)

    def _tell(self, news: News, timed_out: bool, silent: bool = False) -> None:
        for event, rooms in news:
            self.roster.apply(event)
            if silent:
                continue
            if isinstance(event, StatusChanged):
                self._arrivals += event.previous is Status.OFFLINE
                self._timeouts += event.status is Status.OFFLINE and timed_out
                self._removals += event.status is Status.OFFLINE and not timed_out
            heard = [each for topic in (None, *rooms) if (each := self._audiences.get(topic))]
            if heard:
                self._publish_one(Audience.union(heard), event)
