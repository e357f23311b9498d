"""Jobs in a store: each is a record, changed by running the rules and then compare-and-set."""

import json
import secrets
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields
from operator import attrgetter
from typing import TypeAlias

from .._core.errors import DataLost
from .._stores.codec import UNREADABLE, dumps
from .._stores.protocols import BATCH, Record, Records, Swap
from ._spec import Spec
from ._state import Attempt, State

Rule: TypeAlias = Callable[[str, State | None, int], State | None]
"""Takes a job's id, its state and the time. Returns the state to store, or `None` for no job."""

SPACE = "jobs:"
_MARKER = " "  # not a valid id
_progress_of = attrgetter(*[field.name for field in fields(State)][1:])


def encode(state: State, spec_text: str | None = None) -> str:
    return f"{spec_text or state.spec.encode()}\t{dumps(_progress_of(state))}"


def decode(record: Record) -> State:
    try:
        spec, _, progress = record.body.partition("\t")
        state = State(Spec.decode(spec), *json.loads(progress))
        state.attempts = tuple(Attempt(*each) for each in state.attempts)
    except UNREADABLE as error:
        raise DataLost(f"the stored job {record.id!r} is unreadable; remove it") from error
    return state


class StoredJobs:
    """Times are microseconds, from the store's clock unless a manual one is given."""

    def __init__(self, records: Records, clock: Callable[[], int] | None) -> None:
        self._records, self._clock = records, clock
        self._marker: str | None = None

    def _time(self, stored: int) -> int:
        return self._clock() if self._clock else stored * 1000

    def get(self, id: str) -> tuple[int, State | None]:
        now, found = self._records.get([id])
        return self._time(now), decode(found[0]) if found else None

    def scan(self) -> Iterator[tuple[int, Record]]:
        position, now = None, self._time(self._records.get([])[0])
        while position != "":
            records, position = self._records.scan(position or "")
            yield from ((now, record) for record in records if record.id != _MARKER)

    def due(self, skip: Collection[str], limit: int) -> tuple[int, list[Record], int | None]:
        now, records, wake = self._records.due(skip, limit, self._clock and self._clock() // 1000)
        return self._time(now), records, wake and wake * 1000

    def remove(self, id: str) -> bool:
        while found := self._records.get([id])[1]:
            if self._records.swap([Swap(id, found[0].version, None)])[0]:
                return True
        return False

    def revise(self, ids: list[str], rule: Rule) -> None:
        """Apply `rule` to each job, again if someone else got in between."""
        while ids:
            now, records = self._records.get(ids[:BATCH])
            found = {record.id: record for record in records}
            jobs = {id: found.get(id) for id in ids[:BATCH]}
            ids = [*self.try_revise(jobs, rule, self._time(now)), *ids[BATCH:]]

    def try_revise(self, jobs: dict[str, Record | None], rule: Rule, now: int) -> set[str]:
        """Apply `rule` to the jobs as they were read. Return those that had changed since."""
        swaps = []
        for id, old in jobs.items():
            state = old and decode(old)
            spec = state and state.spec
            new, state = None, rule(id, state, now)
            if state and not state.is_spent:
                body = encode(
                    state, old.body.partition("\t")[0] if old and state.spec is spec else None
                )
                if old and body == old.body:
                    continue
                wake = None if (time := state.wake) is None else -(-time // 1000)
                new = Record(id, secrets.token_hex(8), wake, state.spec.task, body)
            if new or old:
                swaps.append(Swap(id, old.version if old else "", new))
        done = self._records.swap(swaps) if swaps else []
        return {swap.id for swap, stored in zip(swaps, done, strict=True) if not stored}

    def has_lost_data(self) -> bool:
        """Return whether the marker that we saw last is gone. Put one there if there is none."""
        while not (found := self._records.get([_MARKER])[1]):
            marker = Record(_MARKER, secrets.token_hex(8), None, "", "")
            self._records.swap([Swap(_MARKER, "", marker)])
        known, self._marker = self._marker, found[0].version
        return known not in (None, self._marker)

    @property
    def is_marked(self) -> bool:
        return self._marker is not None
