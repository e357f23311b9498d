"""The rules of presence, as a runner in memory wants them."""

import json
from collections.abc import Hashable
from typing import Any

from .._core.durations import NEVER
from .._core.timeline import Timeline
from .._runner import Input, Outcome
from ._events import InfoChanged, MemberJoined, Status, StatusChanged, TypingStarted
from ._rules import Person, Timing, Transition
from ._small import FewTimers

SIGNS_OF_LIFE = Transition.heartbeat, Transition.activity, Transition.join, Transition.typing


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
        devices = state.devices
        if (state.closing and device in state.closing) or (device in state.away) is not away:
            return False
        if type(devices) is FewTimers and devices and devices[0] == device:  # as for most users
            devices[1] = now + self._timeout_ns
        elif devices.get(device) is None:
            return False
        else:
            devices.start(device, now + self._timeout_ns)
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
        events += (MemberJoined(room, user, status=person.status) for room in person.holds.rooms())
        events += (TypingStarted(room, user) for room in person.typing.names())
    return events
