"""Jobs in a store: each is a record, changed by running the rules and then compare-and-set."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from heapq import nsmallest
from itertools import starmap
from typing import NamedTuple, TypeAlias

from ..._core.errors import DataLost
from ..._stores.codec import UNREADABLE, dumps
from ..._stores.protocols import BATCH, PATIENCE_SECONDS, Record, Records, Swap
from ..._stores.races import LostRace, persist
from .._jobs import Changed, Edit
from .._jobs.spec import Spec
from .._jobs.state import Attempt, Hold, State, fields_of

Reviser: TypeAlias = Callable[[str, State | None, int], State | None]
"""Takes a job's id, its state and the time in microseconds. Returns what to store, if anything."""

SPACE = "jobs:"


class JobCopy(NamedTuple):
    """A job's state, with the record that it was read from. Both are `None` if there was none."""

    id: str
    record: Record | None
    state: State | None


def decode(record: Record) -> State:
    try:
        spec, _, progress = record.body.partition("\t")
        state = State(Spec.decode(spec), *json.loads(progress))
        state.attempts = tuple(starmap(Attempt, state.attempts))
        state.holds = tuple(starmap(Hold, state.holds))
        state.standing = state.standing or state.declared  # format 1 had only the one
    except UNREADABLE as error:
        raise DataLost(f"the stored job {record.id!r} is unreadable; remove it") from error
    return state


def _encode(id: str, state: State) -> Record:
    # Round up, so that the store never finds a job due before it is.
    wake_ms = None if (wake_us := state.wake_us) is None else -(-wake_us // 1000)
    task = "" if state.is_spent else state.spec.task
    body = f"{state.spec.encode()}\t{dumps(fields_of(state)[1:])}"
    return Record(id, os.urandom(8).hex(), wake_ms, task, body)


def _raise_if_lost(versions: dict[str, str]) -> None:
    if versions:
        id = next(iter(versions))
        problem = f"the job {id!r} is locked in the store, or others keep changing it"
        raise LostRace(problem, versions)


class JobRecords:
    """Times are microseconds, from the store's clock unless a manual one is given."""

    def __init__(self, records: Records, clock_us: Callable[[], int] | None) -> None:
        self._records, self._clock_us = records, clock_us

    def to_us(self, store_ms: int) -> int:
        """Return the time now, given the store's own."""
        return self._clock_us() if self._clock_us else store_ms * 1000

    def get(self, id: str) -> tuple[State | None, int]:
        now_ms, found = self._records.get([id])
        return decode(found[0]) if found else None, self.to_us(now_ms)

    def read(self, ids: list[str]) -> tuple[int, list[JobCopy]]:
        """Return the time and some jobs. An unreadable one is left out, and reported when due."""
        now_ms, found = self._records.get(ids)
        records, copies = {record.id: record for record in found}, []
        for id in dict.fromkeys(ids):  # a scan may have given one twice
            with suppress(DataLost):
                record = records.get(id)
                copies.append(JobCopy(id, record, decode(record) if record else None))
        return self.to_us(now_ms), copies

    def scan(self) -> Iterator[tuple[int, Record]]:
        """Yield the jobs. The registry and the markers of spent jobs have no task."""
        position, now_us = None, self.to_us(self._records.get([])[0])
        while position != "":
            records, position = self._records.scan(position or "")
            yield from ((now_us, record) for record in records if record.task)

    def due(self, tasks: Collection[str], limit: int) -> tuple[int, list[Record], int | None]:
        now_ms, records, wake_ms = find_due(self._records, tasks, limit, self._given_ms())
        return self.to_us(now_ms), records, wake_ms and wake_ms * 1000

    def still_due(self, ids: list[str]) -> tuple[int, list[Record]]:
        now_ms, records = still_due(self._records, ids, self._given_ms())
        return self.to_us(now_ms), records

    def _given_ms(self) -> int | None:
        return self._clock_us() // 1000 if self._clock_us else None

    def remove(self, id: str) -> bool:
        """Delete a job, or raise `LostRace`."""
        found = self._records.get([id])[1]  # without decoding it, as it may be unreadable
        if found and not self._records.swap([Swap(id, found[0].version, None)])[0]:
            _raise_if_lost({id: found[0].version})
        return bool(found)

    def revise(self, ids: list[str], reviser: Reviser, seconds: float = PATIENCE_SECONDS) -> None:
        """Apply `reviser` to each job, and for `seconds` again if someone else got in between."""

        def attempt() -> None:
            nonlocal ids
            ids = list(lost := self.revise_once(ids, reviser))
            _raise_if_lost(lost)

        persist(attempt, seconds)

    def revise_once(self, ids: list[str], reviser: Reviser) -> dict[str, str]:
        """Apply `reviser` to each job, and return what `write` does."""
        lost: dict[str, str] = {}
        for start in range(0, len(ids), BATCH):
            now_us, copies = self.read(ids[start : start + BATCH])
            revised = [JobCopy(id, old, reviser(id, state, now_us)) for id, old, state in copies]
            lost |= self.write(revised, now_us)
        return lost

    def check_clock(self) -> None:
        """Have every job allow for a clock that has been set back, or raise `LostRace`."""

        def reviser(id: str, state: State | None, now_us: int) -> State | None:
            if state:
                state.check_clock(now_us)
            return state

        self.revise([record.id for _, record in self.scan()], reviser)

    def change(self, id: str, edit: Edit) -> Changed:
        """Revise one job, or raise `LostRace`. Raise `DataLost` if it is unreadable."""
        now_ms, found = self._records.get([id])
        now_us, old = self.to_us(now_ms), found[0] if found else None
        state = edit(id, decode(old) if old else None, now_us)
        _raise_if_lost(self.write([JobCopy(id, old, state)], now_us))
        return state, now_us

    def write(self, copies: Iterable[JobCopy], now_us: int) -> dict[str, str]:
        """Store the states that have changed, unless another process has written their jobs.

        For each of those, return the version that we had read, by id.
        """
        swaps = []
        for id, old, state in copies:
            new = _encode(id, state) if state and not state.is_gone(now_us) else None
            if (new and new.body) != (old and old.body):
                swaps.append(Swap(id, old.version if old else "", new))
        done = self._records.swap(swaps) if swaps else []
        return {swap.id: swap.expected for swap, ok in zip(swaps, done, strict=True) if not ok}


def find_due(
    records: Records, tasks: Collection[str], limit: int, now: int | None
) -> tuple[int, list[Record], int | None]:
    """Do what `Records.earliest` does, for only the records of `tasks`.

    A store lists the records that have a wake time in two orders: by that time, and by task and
    then time. Usually the first few by time are the answer. But a process that is down leaves its
    due records at the front, and there may be 100,000 of them. In the order by task, one seek for
    each of our own tasks finds ours; that is slow instead if we have very many tasks.

    So we read on by time, but never more rows than we have tasks. The cost is thus in proportion to
    the lesser of the two, and has a bound that the records of others don't move.
    """
    now, earliest, next_wake = records.earliest(limit, now)
    ours = [record for record in earliest if record.task in tasks]
    if len(earliest) < limit or len(ours) == limit:
        return now, ours, next_wake
    ids = _search(records, tasks, limit, now)
    ours = still_due(records, ids, now)[1] if ids else []
    # If another process took some between our reads, more may be due behind them.
    return now, ours, next_wake if len(ours) == len(ids) else now


def still_due(records: Records, ids: list[str], now: int | None) -> tuple[int, list[Record]]:
    """Return the time, and those of some records that are due, in the order of `ids`."""
    store_now, found = records.get(ids)
    now = store_now if now is None else now
    due = {record.id: record for record in found if record.wake is not None and record.wake <= now}
    return now, [due[id] for id in ids if id in due]


def _search(records: Records, tasks: Collection[str], limit: int, now: int) -> list[str]:
    budget = limit
    while (budget := 4 * budget) < len(tasks):
        rows = records.by_wake(budget, now)
        ids = [id for task, id in rows if task in tasks]
        if len(ids) >= limit or len(rows) < budget:
            return ids[:limit]
    names, firsts = list(tasks), []
    for start in range(0, len(names), BATCH):
        firsts += records.by_task(names[start : start + BATCH], 1, now)
    return _merge(records, nsmallest(limit, firsts), limit, now)


def _merge(records: Records, firsts: list[tuple[int, str, str]], limit: int, now: int) -> list[str]:
    """Return the ids of the earliest records of some tasks, given the first of each in order."""
    # Reading `limit` records of every task would be quadratic. So begin with a few tasks: once they
    # have given enough, only what is earlier than the last of those can still matter.
    found: list[tuple[int, str, str]] = []
    count, latest = 4, now
    while names := [task for wake, task, _ in firsts[:count] if wake <= latest]:
        found = sorted(found + records.by_task(names, limit, latest))[:limit]
        if len(found) == limit:
            latest = found[-1][0] - 1
        firsts, count = firsts[count:], count * 2
    return [id for _, _, id in found]
