"""Jobs in a store: each is a record, changed by running the rules and then compare-and-set."""

import json
import os
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import suppress
from itertools import starmap
from math import ceil, inf
from time import monotonic
from typing import TypeAlias

from ..._core.errors import DataLost
from ..._stores.codec import UNREADABLE, dumps
from ..._stores.due import find_due, still_due
from ..._stores.protocols import BATCH, PATIENCE_SECONDS, Record, Records, Swap
from .._jobs.attempt import Attempt
from .._jobs.holds import Hold
from .._jobs.source import Changed, Edit
from .._jobs.spec import Spec
from .._jobs.state import State, fields_of
from .races import LostRace, persist

Revision: TypeAlias = Callable[[str, State | None, int], State | None]
"""Takes a job's id, its state and the time in microseconds. Returns what to store, if anything."""

OnUnreadable: TypeAlias = Callable[[Record, DataLost], object]

SPACE = "jobs:"


def _pass_over(record: Record, error: DataLost) -> None:
    """Leave an unreadable job as it is. It is reported when it is due."""


def _refuse(record: Record, error: DataLost) -> None:
    raise error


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


def _raise_if_lost(versions: dict[str, str]) -> None:
    if versions:
        raise LostRace(f"the job {next(iter(versions))!r}", versions)


class StoredJobs:
    """Times are microseconds, from the store's clock unless a manual one is given."""

    def __init__(self, records: Records, clock_us: Callable[[], int] | None) -> None:
        self._records, self._clock_us = records, clock_us
        self._encoded: tuple[Spec | None, str] = None, ""
        self._claimed: dict[str, tuple[Record, State]] = {}  # as our claims left them
        self._last_look = -inf, 0  # the monotonic time, and the store's milliseconds
        self._was_missing = False  # whether the last revision was of a job that wasn't there

    def to_us(self, store_ms: int) -> int:
        """Return the time now, given the store's own."""
        return self._clock_us() if self._clock_us else store_ms * 1000

    def spec_text(self, spec: Spec) -> str:
        """Adding a job needs this twice, so the last one is kept."""
        known, text = self._encoded
        if spec is not known:
            self._encoded = spec, (text := spec.encode())
        return text

    def get(self, id: str) -> tuple[State | None, int]:
        now_ms, found = self._records.get([id])
        return decode(found[0]) if found else None, self.to_us(now_ms)

    def get_readable(self, ids: list[str]) -> tuple[int, dict[str, State]]:
        (now_ms, found), states = self._records.get(ids), {}
        for record in found:
            with suppress(DataLost):
                states[record.id] = decode(record)
        return self.to_us(now_ms), states

    def scan(self) -> Iterator[tuple[int, Record]]:
        """Yield the jobs. The roster and the markers of spent jobs have no task."""
        position, now_us = None, self.to_us(self._records.get([])[0])
        while position != "":
            records, position = self._records.scan(position or "")
            yield from ((now_us, record) for record in records if record.task)

    def due(self, tasks: Collection[str], limit: int) -> tuple[int, list[Record], int | None]:
        now_ms, records, wake_ms = find_due(self._records, tasks, limit, self._given_ms())
        self._last_look = monotonic(), now_ms
        return self.to_us(now_ms), records, wake_ms and wake_ms * 1000

    def still_due(self, ids: list[str]) -> tuple[int, list[Record]]:
        now_ms, records = still_due(self._records, ids, self._given_ms())
        self._last_look = monotonic(), now_ms
        return self.to_us(now_ms), records

    def _given_ms(self) -> int | None:
        return self._clock_us() // 1000 if self._clock_us else None

    def remove(self, id: str) -> bool:
        """Delete a job, or raise `LostRace`."""
        found = self._records.get([id])[1]  # without decoding it, as it may be unreadable
        if found and not self._records.swap([Swap(id, found[0].version, None)])[0]:
            _raise_if_lost({id: found[0].version})
        return bool(found)

    def revise(self, ids: list[str], revision: Revision, seconds: float = PATIENCE_SECONDS) -> None:
        """Apply `revision` to each job, and for `seconds` again if someone else got in between."""

        def attempt() -> None:
            nonlocal ids
            ids = list(lost := self.revise_once(ids, revision))
            _raise_if_lost(lost)

        persist(attempt, seconds)

    def revise_once(
        self, ids: list[str], revision: Revision, on_unreadable: OnUnreadable = _pass_over
    ) -> dict[str, str]:
        """Apply `revision` to each job, and return what `try_revise` does."""
        lost: dict[str, str] = {}
        for start in range(0, len(ids), BATCH):
            now_ms, records = self._records.get(batch := ids[start : start + BATCH])
            self._last_look, self._was_missing = (monotonic(), now_ms), len(records) < len(batch)
            jobs = dict.fromkeys(batch) | {record.id: record for record in records}
            lost |= self.try_revise(jobs, revision, self.to_us(now_ms), on_unreadable)
        return lost

    def change(self, id: str, edit: Edit, may_be_new: bool = False) -> Changed:
        """Revise one job, or raise `LostRace`. Raise `DataLost` if it is unreadable."""
        results: list[Changed] = []

        def revision(id: str, state: State | None, now_us: int) -> State:
            results.append((state := edit(id, state, now_us), now_us))
            return state

        # New jobs often come in a long run. So if the last one was new, write this one without
        # reading first, which halves the round trips. The write fails if the job does exist.
        is_done = may_be_new and self._was_missing and not self._revise_unread({id: None}, revision)
        if not is_done:
            _raise_if_lost(self.revise_once([id], revision, _refuse))
        return results[-1]

    def revise_claimed(self, ids: list[str], revision: Revision) -> dict[str, str]:
        """Do what `revise_once` does. A job is mostly still as our claim left it, so try that."""
        guesses = {id: self._claimed[id][0] for id in ids[:BATCH] if id in self._claimed}
        done = guesses.keys() - self._revise_unread(guesses, revision)
        return self.revise_once([id for id in ids if id not in done], revision)

    def _revise_unread(self, guesses: Mapping[str, Record | None], revision: Revision) -> set[str]:
        """Return the jobs that were guessed wrongly, or all if we don't know the store's time."""
        looked_seconds, now_ms = self._last_look
        if (since_seconds := monotonic() - looked_seconds) >= 1:
            return set(guesses)
        now_us = self.to_us(now_ms + ceil(since_seconds * 1000))
        return set(self.try_revise(guesses, revision, now_us))

    def try_revise(
        self,
        jobs: Mapping[str, Record | None],
        revision: Revision,
        now_us: int,
        on_unreadable: OnUnreadable = _pass_over,
        to_keep: Container[str] = (),
    ) -> dict[str, str]:
        """Apply `revision` to the jobs as they were read. Return the outdated versions, by id.

        What is written for the jobs in `to_keep` is remembered until they are next revised, which
        then needs neither to read nor to decode them.
        """
        swaps = []
        for id, old in jobs.items():
            remembered, state = self._claimed.pop(id, (None, None))
            if old is None:
                state = None
            elif old is not remembered:
                try:
                    state = decode(old)
                except DataLost as error:
                    on_unreadable(old, error)
                    continue
            old_spec = state and state.spec
            new, state = None, revision(id, state, now_us)
            if state and not state.is_gone(now_us):
                # Most revisions leave the spec alone, and its stored text then serves again.
                if old and state.spec is old_spec:
                    spec_text = old.body.partition("\t")[0]
                else:
                    spec_text = self.spec_text(state.spec)
                body = f"{spec_text}\t{dumps(fields_of(state)[1:])}"
                if old and body == old.body:
                    continue
                # Round up, so that the store never finds a job due before it is.
                wake_ms = None if (wake_us := state.wake_us) is None else -(-wake_us // 1000)
                task = "" if state.is_spent else state.spec.task
                new = Record(id, os.urandom(8).hex(), wake_ms, task, body)
            if new or old:
                swaps.append((Swap(id, old.version if old else "", new), state))
        lost = {}
        done = self._records.swap([swap for swap, _ in swaps]) if swaps else []
        for ((id, version, new), state), is_stored in zip(swaps, done, strict=True):
            if not is_stored:
                lost[id] = version
            elif new and state and id in to_keep:
                self._claimed[id] = new, state
        return lost
