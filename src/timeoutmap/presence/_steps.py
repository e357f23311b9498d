"""The locked steps of `Presence`: they run the rules over the key table, and issue the news."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from .._runtime.engine import Engine
from .._runtime.listeners import Audience, Batch
from ._events import Change, PresenceEvent, Status, StatusChanged
from ._roster import Roster
from ._rules import News, Person, Timing, Turn

R = TypeVar("R")


class PresenceCore(Engine[Hashable, Person, PresenceEvent]):
    """The table's keys are users. A key's deadline is never after its person's next timer.

    The topic of a listener is its room, or `None` for everything.
    """

    __slots__ = ("_arrivals", "_roster", "_timing")

    _arrivals: int
    _roster: Roster
    _timing: Timing

    @staticmethod
    def _lane_of(event: Any) -> Hashable:
        return getattr(event, "user", None)

    def _population(self) -> int:
        return len(self._roster.statuses)

    def _joins(self) -> int:
        return self._arrivals

    def _beat(self, user: Hashable, device: Hashable, away: bool) -> None:
        table, now = self._table, self._time.now()
        quiet = now < table.deadlines.get(user, 0) and not table.inherited
        if not (quiet and table.values[user].refresh(device, away, now, self._timing)):
            self._apply(user, Turn.heartbeat, (device, away))

    def _apply(self, user: Hashable, call: Callable[..., None], args: tuple[Any, ...]) -> None:
        table, now = self._table, self._time.now()
        self._bring_up_to_date([user], now)
        if call in (Turn.heartbeat, Turn.activity, Turn.join, Turn.typing):
            if user not in self._roster.statuses:
                self._make_room(now)
            table.inherited.discard(user)
        turn = Turn(user, table.values.get(user) or Person(), self._timing, now)
        call(turn, *args)
        self._commit(turn, now, filed=user in table.deadlines)

    def _bring_up_to_date(self, users: Iterable[Hashable], now: int) -> None:
        deadlines = self._table.deadlines
        for user in [user for user in users if deadlines.get(user, now + 1) <= now]:
            self._commit(Turn(user, self._table.values[user], self._timing, now), now, filed=True)

    def _lapse(self, keys: list[Hashable], now: int) -> int:
        before = self._timeouts
        for user in keys:
            self._commit(Turn(user, self._table.values[user], self._timing, now), now, filed=False)
        return self._timeouts - before

    def _commit(self, turn: Turn, now: int, filed: bool) -> None:
        """Keep or forget a person, and tell the news. `filed`: whether the index has the user."""
        table, user = self._table, turn.user
        silent = user in table.inherited
        if (deadline := turn.person.next_timer(self._timing)) > now:
            table.values[user] = turn.person
            (table.set_deadline if filed else table.add)(user, deadline, now)
        elif user in table.deadlines:
            table.pop([user])
            table.tidy(1, filed)
        if silent and not turn.person.devices:
            table.inherited.discard(user)
        self._tell(turn.news, turn.timed_out, silent)

    def _tell(self, news: News, timed_out: bool, silent: bool = False) -> None:
        for event, rooms in news:
            self._roster.apply(event)
            if silent:
                continue
            if isinstance(event, StatusChanged):
                self._arrivals += event.previous is Status.OFFLINE
                self._timeouts += event.status is Status.OFFLINE and timed_out
                self._removals += event.status is Status.OFFLINE and not timed_out
            heard = [each for topic in (None, *rooms) if (each := self._audiences.get(topic))]
            if heard:
                self._publish(Audience.union(heard), iter([event]), 1)

    def _describe(self, room: Hashable) -> Batch[Change]:
        return self._roster.describe(room)

    def _read(self, users: Callable[[], Iterable[Hashable]], answer: Callable[[], R]) -> R:
        """Return the answer to a question about some users, once their due timers have fired."""

        def step() -> tuple[R]:
            self._bring_up_to_date(users(), self._time.now())
            return (answer(),)

        found = self._step(step)
        return found[0] if found else answer()
