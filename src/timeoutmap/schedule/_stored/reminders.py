"""Copies of the `once` jobs that this process has added by task name, in case the store is lost."""

from dataclasses import replace
from itertools import islice

from .._jobs.state import State
from .records import JobRecords

_MOST = 10_000
_CHECKED = 100


class Reminders:
    """Such a job is data, not a part of the program: any process may move, cancel or run it.

    So it can't simply be declared again. We keep its state instead, and bring some of the copies
    up to date at each look at the registry. Only the link's user calls this.
    """

    def __init__(self, records: JobRecords) -> None:
        self._records = records
        self._copies: dict[str, tuple[State, int]] = {}  # each with when we read it, oldest first

    def note(self, id: str, state: State | None, read_us: int = 0) -> None:
        """Keep a job's state if it is a reminder whose slot has yet to begin, or else forget it."""
        self._copies.pop(id, None)
        is_waiting = state and state.spec.is_reminder and state.next_us is not None
        if state and is_waiting and len(self._copies) < _MOST:
            self._copies[id] = state, read_us

    def read_some(self) -> list[tuple[str, State | None, int]]:
        """Return news for `note`. It holds only if the registry then shows no loss."""
        ids = list(islice(self._copies, _CHECKED))
        now_us, found = self._records.read(ids) if ids else (0, [])
        states = {job.id: job.state for job in found}
        return [(id, states.get(id), now_us) for id in ids]

    def restore(self, intact_us: int) -> None:
        """Put back what the store lacks. It was last seen to be whole at `intact_us`."""

        def reviser(id: str, stored: State | None, now_us: int) -> State | None:
            ours, read_us = self._copies[id]
            # If its slot came after we last read it, but while the store was still whole, then
            # some process has run it, and putting it back would send it twice.
            has_probably_run = not ours.paused and read_us < (ours.next_us or 0) <= intact_us
            if has_probably_run or (stored and stored.planned_us >= ours.planned_us):
                return stored
            return replace(ours, attempts=())  # those of an earlier slot went with the data

        self._records.revise(list(self._copies), reviser)
