"""People in memory: the rules as a local runner wants them."""

import json
from collections.abc import Hashable
from typing import Any

from .._core.clock import Timeline
from .._core.durations import NEVER, to_datetime
from .._engine import Input
from .._engine.local import Outcome
from ._events import Contact, InfoChanged, MemberJoined, Status, StatusChanged, TypingStarted
from ._rules import SIGNS_OF_LIFE, Person, Timing, Transition


class PresenceRule:
    """An input is a method of `Transition`, and its arguments."""

    __slots__ = ("_timeout_ns", "_timing", "_wall_ns", "longest_ns", "shortest_ns")

    signs_of_life = SIGNS_OF_LIFE
    beginnings = SIGNS_OF_LIFE | {Transition.set_info}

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

    def refresh(self, state: Person, heartbeat: Input, now: int) -> bool:
        _, device, away = heartbeat
        if device not in state.devices or device in state.closing:
            return False
        if (device in state.away) is not away:
            return False
        state.devices[device] = now + self._timeout_ns
        state.seen = now
        return True

    def describe(self, key: Hashable, state: Person) -> Contact:
        seen = None if state.seen is None else to_datetime(self._wall_ns(state.seen))
        return Contact(state.status, seen, json.loads(state.info) if state.info else None)

    def snapshot_detail(self, key: Hashable, state: Person) -> int:
        """Return the wall time of the user's last sign of life."""
        return self._wall_ns(state.seen or 0)

    def held(self) -> tuple[()]:
        return ()

    def mend(self, key: Hashable, state: Person, now: int) -> list[Any]:
        change = Transition(key, state, self._timing, self._wall_ns)
        change.now = now
        change.mend()
        events: list[Any] = [InfoChanged(key, json.loads(state.info))] if state.info else []
        if state.devices:
            events.append(StatusChanged(key, state.status, Status.OFFLINE))
            events += (MemberJoined(room, key, status=state.status) for room in state.rooms)
            events += (TypingStarted(room, key) for room in state.typing)
        return events


def connected_devices(person: Person | None) -> set[Any]:
    return set(person.devices if person else ())
