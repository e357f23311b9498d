"""People in memory: the rules as a local runner wants them, and what `Presence` talks to."""

import json
from collections.abc import Hashable
from functools import partial
from typing import Any

from .._core.clock import Timeline
from .._core.durations import NEVER, to_datetime
from .._core.errors import InvalidValue
from .._engine import Input, Outcome
from .._engine.local import LocalRunner
from .._runtime.bus import Callback, Subscription
from .._runtime.runtime import Runtime
from .._runtime.waiting import Waiter
from ._events import Contact, InfoChanged, MemberJoined, Status, StatusChanged, TypingStarted
from ._roster import Roster
from ._rules import SIGNS_OF_LIFE, Person, Timing, Transition


class PresenceRule:
    """An input is a method of `Transition`, and its arguments."""

    __slots__ = ("_timeout_ns", "_timing", "_wall_ns", "longest_ns", "shortest_ns")

    def __init__(self, timing_ns: Timing, timeline: Timeline) -> None:
        self._timing, self._timeout_ns, self._wall_ns = timing_ns, timing_ns.timeout, timeline.wall
        self.shortest_ns, self.longest_ns = timing_ns.shortest, timing_ns.timeout

    def step(
        self, key: Hashable, state: Person | None, input: Input | None, now: int
    ) -> Outcome[Person]:
        change = Transition(key, person := state or Person(), self._timing, self._wall_ns)
        change.catch_up(now)
        if input:
            input[0](change, *input[1:])
            change.catch_up(now)
        due = person.next_timer()
        return Outcome(None if due == NEVER else person, due, change.news, change.timed_out)

    def refresh(self, state: Person, device: Hashable, away: Any, now: int) -> bool:
        if device not in state.devices or device in state.closing:
            return False
        if (device in state.away) is not away:
            return False
        state.devices[device] = now + self._timeout_ns
        state.seen = now
        return True

    def heartbeat(self, device: Hashable, away: Any) -> Input:
        return Transition.heartbeat, device, away

    def seen_ns(self, state: Person) -> int:
        return self._wall_ns(state.seen or 0)

    def is_sign_of_life(self, input: Input) -> bool:
        return input[0] in SIGNS_OF_LIFE

    def begins_something(self, input: Input) -> bool:
        return input[0] in SIGNS_OF_LIFE or input[0] is Transition.set_info

    def mend(self, key: Hashable, state: Person, now: int) -> list[Any]:
        change = Transition(key, state, self._timing, self._wall_ns)
        change.now = now
        change.mend()
        return history(key, state)


def history(user: Hashable, person: Person) -> list[Any]:
    """Return the events that lead from nothing to a person's state."""
    events: list[Any] = [InfoChanged(user, json.loads(person.info))] if person.info else []
    if person.devices:
        events.append(StatusChanged(user, person.status, Status.OFFLINE))
        events += (MemberJoined(room, user, status=person.status) for room in person.rooms)
        events += (TypingStarted(room, user) for room in person.typing)
    return events


class InMemory:
    def __init__(self, runtime: Runtime[Any], timing_ns: Timing, **options: Any) -> None:
        self.roster = Roster()
        rule = partial(PresenceRule, timing_ns)
        self._runner = runner = LocalRunner(runtime, rule, self.roster, **options)
        self.heartbeat, self.write, self.read = runner.heartbeat, runner.write, runner.read
        self.is_calm, self.sweep, self.stats = runner.is_calm, runner.sweep, runner.stats

    def devices(self, user: Hashable) -> set[Any]:
        return self._runner.read_states([user], lambda p: set(p.devices if p else ()))[0]

    async def contacts(self, users: list[Any], waiter: Waiter) -> list[Contact]:
        return self._runner.read_states(users, self._as_contact)

    def join_group(self, name: str, callback: Callback) -> Subscription:
        raise InvalidValue("a group is for several processes, and so needs a store; pass store=")

    def _as_contact(self, person: Person | None) -> Contact:
        if person is None:
            return Contact(Status.OFFLINE, None, None)
        seen = None if person.seen is None else to_datetime(self._runner.wall_ns(person.seen))
        return Contact(person.status, seen, json.loads(person.info) if person.info else None)
