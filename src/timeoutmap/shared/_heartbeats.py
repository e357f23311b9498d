"""The shared map's writes: how heartbeats are merged, and how a batch gets its stamps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from .._core.durations import MILLISECOND_NS, SECOND_NS
from .._core.errors import StoreUnavailable
from .._stores.protocols import (
    BEAT,
    FORGET,
    GET,
    OVERTAKEN,
    PATIENCE_SECONDS,
    REMEMBERED_MS,
    REMOVE,
    Detail,
    Operation,
    Swept,
)
from ._outbox import Request
from ._steps import Steps


class Beat(NamedTuple):
    """A heartbeat, or several merged. An empty field leaves the key's as it was."""

    made_ns: int  # this and the other two are readings of the monotonic clock
    value: str = ""
    valued_ns: int = 0
    timeout_ms: int = 0
    timed_ns: int = 0
    seen_at_ms: int = 0


Beats: TypeAlias = int | list[Beat]
"""One key's heartbeats, in order. The usual one, which says nothing else, is only its time."""

_Sending: TypeAlias = list[tuple[Any, Any]]
"""A batch, in order. Each item is a key with its `Beats`, or a `Request` with `None`."""


def _joined(old: Beat, new: Beat) -> Beat | None:
    """Return one heartbeat that does what these two do, if there is one."""
    if old.seen_at_ms or new.seen_at_ms:
        # Only the store can tell whether a dated one is stale, and so whether its value counts.
        is_later = 0 < old.seen_at_ms <= new.seen_at_ms and old.timeout_ms == new.timeout_ms
        return new if is_later and (new.value or not old.value) else None
    # A value keeps its own stamp, so that a later heartbeat can't carry it past a removal.
    value, timeout = new if new.value else old, new if new.timeout_ms else old
    return Beat(new.made_ns, value.value, value.valued_ns, timeout.timeout_ms, timeout.timed_ns)


def _as_beats(write: Beats) -> list[Beat]:
    return [Beat(write)] if isinstance(write, int) else write


def _stamp_from(stamp: Callable[[int], int], least_ns: int, made_ns: int) -> int:
    return stamp(max(made_ns, least_ns))


class Heartbeats:
    """The outbox's `Writes` for a map.

    A confirmed call takes effect when it reaches the store, or not at all, which makes the calls on
    one key linearizable. If a later-stamped write has got there first, the store says so. A caller
    who still waits has made no later write, so the call may have a new stamp, and goes again.
    """

    def __init__(self, steps: Steps, timeout_ms: int) -> None:
        self._steps, self._timeout_ms = steps, timeout_ms
        steps.note_timeout(timeout_ms * MILLISECOND_NS)
        # For each key that has had such a call: the reading before which none of its writes is
        # stamped, so that those that waited behind the call still follow it.
        self._restamped: dict[str, int] = {}

    def merge(self, older: Beats, newer: Beats) -> Beats:
        if isinstance(older, int) and isinstance(newer, int):
            return newer
        beats = _as_beats(older)
        for new in _as_beats(newer):
            if both := _joined(beats[-1], new):
                beats[-1] = both
            else:
                beats.append(new)
        return beats

    def count(self, write: Beats) -> int:
        return 1 if isinstance(write, int) else len(write)

    def weigh(self, write: Beats) -> int:
        return 0 if isinstance(write, int) else sum(len(beat.value) for beat in write)

    def sweep(self, claims: bool = False) -> Swept:
        long_ago_ns = self._steps.clock.read() - REMEMBERED_MS * MILLISECOND_NS
        self._restamped = {key: ns for key, ns in self._restamped.items() if ns > long_ago_ns}
        return self._steps.sweep()

    def deliver(self, batch: _Sending) -> None:
        if all(write is None and slot.kind == GET for slot, write in batch):
            self._look_up([request for request, _ in batch])
            batch.clear()
            return
        began_ns, no_room = self._steps.clock.read(), _Sending()
        try:
            while batch:
                no_room += self._apply(batch, began_ns)
        finally:
            batch[:0] = no_room
        if no_room:
            raise self._steps.no_room()

    hurry = deliver

    def _apply(self, batch: _Sending, began_ns: int) -> _Sending:
        """Send a batch once, and leave in it what must go again. Return what found no room."""
        steps, slots = self._steps, list[Any]()
        applied = steps.until_in_time(
            lambda: steps.apply(self._stamp(batch, slots), self._timeout_ms)
        )
        requests = [slot for slot, write in batch if write is None]
        overtaken = set()
        for request, row in zip(requests, applied.answers or (), strict=True):
            if row == OVERTAKEN:
                overtaken.add(request)
            else:
                request.answer, request.is_answered = row and (row, applied.now), True
        no_room = self._left_over(batch, {slots[place] for place in applied.no_room})
        batch[:] = self._restamp(batch, overtaken, began_ns) if overtaken else ()
        return no_room

    def _restamp(self, batch: _Sending, overtaken: set[Request], began_ns: int) -> _Sending:
        """Return the overtaken calls whose callers wait, and the later writes of their keys."""
        now_ns, keys, again = self._steps.clock.read(), set[str](), []
        for slot, write in batch:
            if (slot.key if write is None else slot) in keys:
                again.append((slot, write))
            elif slot in overtaken:
                keys.add(slot.key)
                if not slot.wants_answer:
                    slot.is_answered = True
                elif now_ns - began_ns > PATIENCE_SECONDS * SECOND_NS:
                    slot.error = StoreUnavailable(f"others keep changing the key {slot.key:.80}")
                else:
                    # A busy neighbour of the store would overtake it again on its way. So it is
                    # stamped ahead by as long as it has taken, and the store lowers that to its
                    # own time.
                    self._restamped[slot.key] = now_ns + (now_ns - began_ns)
                    again.append((slot, write))
        return again

    def _look_up(self, requests: list[Request]) -> None:
        """Reads alone take a step that writes nothing, and so waits for no writer."""
        now, _, rows = self._steps.keys.get([request.key for request in requests])
        rounding = self._steps.rounding
        present = {row.key: (row, now) for row in rows if row.deadline + rounding > now}
        for request in requests:
            request.answer, request.is_answered = present.get(request.key), True

    def _stamp(self, batch: _Sending, slots: list[Any]) -> list[Operation]:
        """Return a batch's operations, and note in `slots` which each has come from."""
        as_made, operations = self._steps.clock.stamper(), list[Operation]()
        stamp, restamped = as_made, self._restamped
        slots.clear()
        for slot, write in batch:
            if restamped:
                least_ns = restamped.get(slot.key if write is None else slot, 0)
                stamp = partial(_stamp_from, as_made, least_ns) if least_ns else as_made
            if type(write) is int:
                operations.append((BEAT, slot, stamp(write), None))
            elif write is None:
                made_us, detail = stamp(slot.made_ns), None
                if slot.value or slot.if_value:
                    detail = Detail(slot.value, made_us, if_value=slot.if_value)
                operations.append((slot.kind, slot.key, made_us, detail))
            else:
                for made_ns, value, valued_ns, timeout_ms, timed_ns, seen_at_ms in write:
                    valued_us, timed_us = (ns and stamp(ns) for ns in (valued_ns, timed_ns))
                    if timeout_ms:
                        self._steps.note_timeout(timeout_ms * MILLISECOND_NS)
                    detail = Detail(value, valued_us, timeout_ms, timed_us, seen_at_ms)
                    operations.append((BEAT, slot, stamp(made_ns), detail))
                slots += [slot] * (len(write) - 1)
            slots.append(slot)
        return operations

    def _left_over(self, batch: _Sending, refused: set[Any]) -> _Sending:
        """Return the writes that must wait for room, and fail the requests among them."""
        left = []
        for slot, write in batch if refused else ():
            if slot in refused and write is None:
                slot.is_answered, slot.error = False, self._steps.no_room()
            elif slot in refused:
                left.append((slot, write))
            elif write is None and slot.kind in (REMOVE, FORGET):
                # Their stamps alone might not tell this removal from a heartbeat just before it.
                left = [(key, w) for key, w in left if slot.kind == REMOVE and key != slot.key]
        return left
