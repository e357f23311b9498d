"""Where the people are kept: in memory, or in a store. `Presence` talks to either in one way."""

import json
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

from .._core.durations import to_datetime
from .._core.errors import InvalidValue
from .._core.stats import Stats
from .._runner import Input
from .._runner.local import LocalRunner
from .._runtime.bus import Callback, Subscription
from .._runtime.runtime import Runtime
from .._runtime.waiting import Waiter
from ._events import Contact, Status
from ._in_memory import PresenceRule
from ._roster import Roster
from ._rules import Person, Timing

T = TypeVar("T")

OFFLINE = Status.OFFLINE


class Place(Protocol):
    @property
    def roster(self) -> Roster: ...

    @property
    def heartbeat(self) -> Callable[[Hashable, Hashable, bool], None]: ...

    def write(self, user: Hashable, input: Input) -> None:
        """Take a method of `Transition` with its arguments. A `linger` is in nanoseconds."""

    def read(self, users: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], T]) -> T:
        """Return the answer to a question about some users, or about all."""

    def status(self, user: Hashable) -> Status: ...

    def members(self, room: Hashable) -> dict[Any, Status]: ...

    def devices(self, user: Hashable) -> set[Any]: ...

    async def contacts(self, users: list[Any], waiter: Waiter) -> list[Contact]: ...

    def join_group(self, name: str, callback: Callback) -> Subscription: ...

    def sweep(self) -> int: ...

    def stats(self) -> Stats: ...


class InMemory:
    __slots__ = ("_runner", "heartbeat", "roster")

    def __init__(self, runtime: Runtime[Any], timing_ns: Timing, **options: Any) -> None:
        self.roster = Roster()
        self._runner = LocalRunner(
            runtime, partial(PresenceRule, timing_ns), self.roster, **options
        )
        self.heartbeat = self._runner.heartbeat

    def write(self, user: Hashable, input: Input) -> None:
        self._runner.write(user, input)

    def read(self, users: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], T]) -> T:
        return self._runner.read(users, answer)

    def status(self, user: Hashable) -> Status:
        statuses = self.roster.statuses
        if self._runner.is_calm():  # then no timer is due, and one look into a dict needs no lock
            return statuses.get(user, OFFLINE)
        return self.read(lambda: [user], lambda: statuses.get(user, OFFLINE))

    def members(self, room: Hashable) -> dict[Any, Status]:
        roster = self.roster
        return self.read(lambda: roster.members.get(room, ()), lambda: roster.statuses_in(room))

    def devices(self, user: Hashable) -> set[Any]:
        return self._runner.read_states([user], _devices_of)[0]

    async def contacts(self, users: list[Any], waiter: Waiter) -> list[Contact]:
        return self._runner.read_states(users, self._as_contact)

    def join_group(self, name: str, callback: Callback) -> Subscription:
        raise InvalidValue("a group is for several processes, and so needs a store; pass store=")

    def sweep(self) -> int:
        return self._runner.sweep()

    def stats(self) -> Stats:
        return self._runner.stats()

    def _as_contact(self, person: Person | None) -> Contact:
        if person is None:
            return Contact(OFFLINE, None, None)
        seen = None if person.seen is None else to_datetime(self._runner.wall_ns(person.seen))
        return Contact(person.status, seen, json.loads(person.info) if person.info else None)


def _devices_of(person: Person | None) -> set[Any]:
    return set(person.devices.names() if person else ())
