"""The stored jobs that this process has added: it holds them, and restores them after a loss."""

import zlib
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ..._core.durations import SECOND_NS
from ..._core.errors import DataLost, StoreUnavailable
from ..._stores.protocols import PATIENCE_SECONDS
from ..._stores.races import LostRace
from .._jobs import Changed
from .._jobs.runs import Runs
from .._jobs.spec import Spec, fingerprint_of
from .._jobs.state import Hold, State, declare, without
from .records import JobRecords
from .registry import Registry

_NOTED_ADDS = 20
"""How many adds a second the registry is told of at once. The next refresh tells it of the rest."""

_FEW_ENDINGS = 1000
"""With no more jobs than this that may have ended, it isn't worth a review to forget them."""

_MOST_REMINDERS = 10_000
_REMINDERS_READ_AT_ONCE = 100


class _Declaration(NamedTuple):
    spec: Spec
    fingerprint: str
    since_us: int | None = None  # of our hold, if we have one that counts


def _is_holdable(spec: Spec) -> bool:
    # Each add arms a timer anew, and a reminder by task name is moved by whoever is asked to.
    # Neither is a part of the program that an older process should ever put back.
    return not (spec.is_reminder or spec.timetable.is_timer)


class Declarations:
    """Keeps the newest declaration of each job in force, among the processes that are alive.

    A started process that has declared a job, and can run it, writes a *hold* into the job: its
    name and the time. The newest hold of a live process has the say. But a hold doesn't tell what
    was declared; only its holder knows that. So when the registry shows that a holder has gone,
    each of the others *reviews* its own jobs, and the one whose hold is now the newest puts its
    declaration in force. Between reviews, holding costs nothing per job.

    Before a process is started, its `add` is only an edit if the job has a live holder. If it has
    none, the `add` writes a hold all the same. That hold doesn't count as live, but it makes the
    declaration the standing one, as a program that only calls `run_pending` needs.

    The methods run on the link, except `start`, `note_task`, `release` and `after_fork`.
    """

    def __init__(self, records: JobRecords, registry: Registry, runs: Runs, by_clock: bool) -> None:
        self.is_started = False
        self.needs_review = False  # set when we may be able to hold more, or to forget many
        self._records, self._registry, self._runs = records, registry, runs
        self._by_clock = by_clock
        self._all: dict[str, _Declaration] = {}
        self.reminders = Reminders(records)
        self._released: set[str] = set()  # the jobs on which `keep` is to end our holds
        self._digest = 0  # a checksum of the declarations that we hold, for the registry
        self._endings = 0  # how many jobs that may end have been added since the last review
        self._reviewed = 0, 0  # the registry's `departures` and `joined` at the last review
        self._adds, self._counts_until_ns = 0, 0  # the adds in this second, and when that ends

    def add(
        self, id: str, spec: Spec, function: Callable[..., object] | None, with_zone: bool
    ) -> Changed:
        """Declare a job, and hold it if we can. `function` is its task, if that is known here.

        This raises `LostRace` only while the job is unwritten, so it is then safe to call again.
        """
        registry, old = self._registry, self._all.get(id)
        fingerprint = fingerprint_of(spec.encode(), with_zone)
        ours = _Declaration(spec, fingerprint)
        can_hold = function is not None and _is_holdable(spec)
        if registry.refreshed_ns is None or (self.is_started and not registry.joined):
            # The edit needs to know which holders are alive, and reading the registry tells that.
            # If we fail to join, `keep` does so later, and then writes our holds afresh.
            with suppress(LostRace):
                self._refresh_registry(0)

        def edit(id: str, state: State | None, now_us: int) -> State:
            nonlocal ours
            state = declare(state, spec, fingerprint, now_us, can_hold, is_again=old is not None)
            if can_hold and (self.is_started or not any(map(registry.is_live, state.holds))):
                # Declaring the same again keeps our hold's age, so it overtakes no newer one.
                is_same = old and old.fingerprint == fingerprint and self._is_held(state)
                ours = self._hold(state, old if old and is_same else ours, now_us)
            else:
                state.holds = without(state.holds, registry.me)
            self._runs.tasks.note_job(id, function if spec.is_function else None)
            return state

        state, now_us = self._records.change(id, edit)
        self._released.discard(id)
        if old and old.since_us is not None and ours.since_us is None:
            registry.has_ended_holds = True
        self._put(id, None if spec.is_reminder else ours)
        self.reminders.note(id, state)
        self._count_ending(spec)
        self._tell_registry_of_add()
        return state, now_us

    def start(self) -> None:
        self.is_started = self.needs_review = True

    def note_task(self, name: str) -> None:
        """A job that was added before its task was registered can be held from now on."""
        if self.is_started and any(each.spec.task == name for each in self._all.copy().values()):
            self.needs_review = True

    def forget(self, id: str) -> None:
        self._put(id, None)
        self.reminders.note(id, None)

    def release(self, id: str) -> None:
        """Have the next `keep` forget a job, and end our hold on it."""
        if id in self._all:
            self._released.add(id)

    def keep(self, seconds: float) -> None:
        """Stay in the registry, and act on what it shows.

        If a write loses races for `seconds`, this raises `LostRace`, and the next call goes on.
        """
        registry = self._registry
        self._end_released_holds(seconds)
        if self._by_clock or self.needs_review or registry.needs_refresh:
            # Read the reminders before the registry. If that then shows no loss, a reminder that
            # was missing has really been run or cancelled.
            news = self.reminders.read_some()
            self._refresh_registry(seconds)
            if not registry.has_lost_data:
                for each in news:
                    self.reminders.note(*each)
        # After a departure, our hold may be the newest. After we join, ours must be made to count.
        seen = registry.departures, registry.joined
        if registry.has_lost_data:
            losses = registry.losses  # one that is found meanwhile needs a mend of its own
            self._review(seconds, restore=True)
            self.reminders.restore(registry.intact_us)
            registry.losses_mended = losses
            self._runs.report(DataLost("the store lost jobs; this process declares its own again"))
        elif self.is_started and (self.needs_review or seen != self._reviewed):
            self._review(seconds, restore=False)
        self._reviewed = seen
        if registry.is_ahead:
            # The jobs go first, so that if we die in between, the registry still shows the step.
            self._records.check_clock()
            registry.set_back(seconds)

    def after_fork(self) -> None:
        self.is_started = self.needs_review = False
        # The holds are the parent's. If this process is started, it writes its own.
        self._all = {id: each._replace(since_us=None) for id, each in self._all.items()}
        self._digest = 0
        self._registry.forget()
        self.reminders = Reminders(self._records)  # the parent looks after its own

    def _refresh_registry(self, seconds: float) -> None:
        self._registry.refresh(self._digest | 1 if self.is_started else 0, seconds)

    def _count_ending(self, spec: Spec) -> None:
        # A job that was added by task name leaves the store when it ends, and no one tells us. So
        # review now and then, or a program that keeps adding such jobs would grow without bound.
        self._endings += _is_holdable(spec) and not spec.is_function and spec.timetable.may_end
        if self._endings > max(_FEW_ENDINGS, len(self._all) // 2):
            self.needs_review = True

    def _tell_registry_of_add(self) -> None:
        if (now_ns := self._runs.clock_ns()) >= self._counts_until_ns:
            self._counts_until_ns, self._adds = now_ns + SECOND_NS, 0
        self._registry.has_added, self._adds = True, self._adds + 1
        if self._adds <= _NOTED_ADDS:
            with suppress(StoreUnavailable):  # the job is stored, and `keep` tries this again
                self._refresh_registry(PATIENCE_SECONDS)

    def _review(self, seconds: float, restore: bool) -> None:
        """Hold each of our jobs that we can, which puts ours in force where no live hold is newer.

        A job that is missing is forgotten, or with `restore`, declared again.
        """
        results: dict[str, _Declaration | None] = {}

        def note(ids: Set[str]) -> None:
            # Jobs are also missing if the store has just lost them, and then we must keep ours.
            may_forget = all(map(results.get, ids)) or self._registry.is_whole()
            for id in ids:
                if results[id] or may_forget:
                    self._put(id, results[id])

        def reviser(id: str, state: State | None, now_us: int) -> State | None:
            ours = results[id] = self._all[id]
            if restore:
                state = state or declare(None, ours.spec, ours.fingerprint, now_us)
            elif state is None or (ours.since_us is not None and not self._is_held(state)):
                results[id] = None  # it was removed, which ends all holds
                return state
            can_run = self._runs.tasks.find(id, ours.spec.task)
            if self.is_started and can_run and _is_holdable(ours.spec):
                results[id] = self._hold(state, ours, now_us)
            return state

        self.needs_review, self._endings = False, 0
        try:
            self._records.revise(list(self._all), reviser, seconds)
            note(results.keys())
        except BaseException as error:
            self.needs_review = True
            if isinstance(error, LostRace):
                # Note the holds that were written. Otherwise each try would write them all anew,
                # and processes that start together would keep getting in each other's way.
                note(results.keys() - error.versions.keys())
            raise
        if results:
            with suppress(LostRace):  # the next refresh finds that the digest differs
                self._refresh_registry(seconds)  # for the new digest

    def _hold(self, state: State, ours: _Declaration, now_us: int) -> _Declaration:
        """Write our hold into a job's state, and return our declaration with the hold's time."""
        registry, since_us = self._registry, ours.since_us
        if since_us is None:  # the clock may not have moved since the last hold
            since_us = max(now_us, state.holds[-1].since_us + 1 if state.holds else 0)
        hold = Hold(since_us, registry.me, registry.joined)
        state.hold(hold, ours.spec, ours.fingerprint, registry.is_live, now_us)
        # A hold ranks by when it begins to count, so one from before we joined is written afresh.
        return ours._replace(since_us=since_us if registry.joined else None)

    def _is_held(self, state: State) -> bool:
        return any(hold.holder == self._registry.me for hold in state.holds)

    def _end_released_holds(self, seconds: float) -> None:
        def reviser(id: str, state: State | None, now_us: int) -> State | None:
            if state:
                state.holds = without(state.holds, self._registry.me)
            return state

        if ids := list(self._released):
            self._records.revise(ids, reviser, seconds)
            self._registry.has_ended_holds = True
            for id in ids:
                self.forget(id)
            self._released.difference_update(ids)

    def _put(self, id: str, new: _Declaration | None) -> None:
        """Replace a declaration. XOR takes the old one out of the digest, and puts the new in."""
        for each in self._all.pop(id, None), new:
            if each and each.since_us is not None:
                self._digest ^= zlib.crc32(f"{id} {each.fingerprint}".encode())
        if new:
            self._all[id] = new


class Reminders:
    """Copies of the `once` jobs that this process has added by task name, in case they are lost.

    Such a job is data, not a part of the program: any process may move, cancel or run it. So it
    can't simply be declared again. We keep its state instead, and bring some of the copies up to
    date at each refresh of the registry. This runs only on the link.
    """

    def __init__(self, records: JobRecords) -> None:
        self._records = records
        self._copies: dict[str, tuple[State, int]] = {}  # each with when we read it, oldest first

    def note(self, id: str, state: State | None, read_us: int = 0) -> None:
        """Keep a job's state if it is a reminder whose slot has yet to begin, or else forget it."""
        self._copies.pop(id, None)
        is_waiting = state and state.spec.is_reminder and state.next_us is not None
        if state and is_waiting and len(self._copies) < _MOST_REMINDERS:
            self._copies[id] = state, read_us

    def read_some(self) -> list[tuple[str, State | None, int]]:
        """Return news for `note`. It holds only if the registry then shows no loss."""
        ids = list(islice(self._copies, _REMINDERS_READ_AT_ONCE))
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
