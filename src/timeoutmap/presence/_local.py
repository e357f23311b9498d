"""`Presence` in one process: the rules, run over the key table."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from .._runtime.engine import Engine
from ._events import PresenceEvent
from ._herald import Herald
from ._rules import Person, Timing, Turn

R = TypeVar("R")


class LocalPresence(Engine[Hashable, Person, PresenceEvent], Herald):
    """The table's keys are users. A key's stamp is never after its person's next timer."""

    _known_as = "Presence"

    def __init__(self, timing: Timing, **options: Any) -> None:
        self._timing = timing
        self._start_roster()
        super().__init__(0, **options)

    def _shortest_timeout(self) -> int:
        return self._timing.shortest  # so no new timer comes before the next poll

    def _population(self) -> int:
        return len(self.roster.statuses)

    def _joins(self) -> int:
        return self._arrivals

    def _beat(self, user: Hashable, device: Hashable, away: bool) -> None:
        table, now = self._table, self._time.now()
        quiet = now < table.stamps.get(user, 0) and not table.inherited
        if not (quiet and table.values[user].refresh(device, away, now, self._timing)):
            self._apply(user, Turn.heartbeat, (device, away))

    def _apply(self, user: Hashable, call: Callable[..., None], args: tuple[Any, ...]) -> None:
        table, now = self._table, self._time.now()
        self._bring_up_to_date([user], now)
        if call in (Turn.heartbeat, Turn.activity, Turn.join, Turn.typing):
            if user not in self.roster.statuses:
                self._make_room(now)
            table.inherited.discard(user)
        turn = Turn(user, table.values.get(user) or Person(), self._timing, now)
        call(turn, *args)
        self._commit(turn, now, filed=user in table.stamps)

    def _bring_up_to_date(self, users: Iterable[Hashable], now: int) -> None:
        stamps = self._table.stamps
        for user in [user for user in users if stamps.get(user, now + 1) <= now]:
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
            (table.move if filed else table.add)(user, deadline, now)
        elif user in table.stamps:
            table.pop([user])
            table.tidy(1, filed)
        if silent and not turn.person.devices:
            table.inherited.discard(user)
        self._tell(turn.news, turn.timed_out, silent)

    def last_seen(self, user: Hashable) -> int | None:
        person = self.read(lambda: [user], lambda: self._table.values.get(user))
        return self._time.wall(person.seen) if person else None

    def devices(self, user: Hashable) -> set[Any]:
        people = self._table
        return self.read(lambda: [user], lambda: {*getattr(people.values.get(user), "devices", ())})

    def heartbeat(self, user: Hashable, device: Hashable, away: bool) -> None:
        if self._time.is_waiting:
            self._let_poller_in()
        self._step(self._beat, (user, device, away), True)

    def write(self, user: Hashable, call: Callable[..., None], *args: Hashable) -> None:
        hash((user, args))  # fail now, not halfway through a rule
        self._step(self._apply, (user, call, args), True)

    def read(self, users: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        """Return the answer to a question about some users, once their due timers have fired."""
        if users is None:
            self._catch_up()

        def step() -> tuple[R]:
            self._bring_up_to_date(users() if users else (), self._time.now())
            return (answer(),)

        found = self._step(step)
        return found[0] if found else answer()
