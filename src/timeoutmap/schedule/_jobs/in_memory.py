"""The jobs that only this process has."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..._core.deadlines import Deadlines, SortedIndex
from ..._core.durations import MICROSECOND_NS, MILLISECOND_NS, NEVER
from ..._runtime.runtime import Runtime
from ..._runtime.waiting import Waiter
from . import Changed, Claim, Edit
from .runs import Runs
from .spec import Spec
from .state import STEP_BACK_US, RunResult, State, declare

_FULL_RECHECK_NS = 100 * MILLISECOND_NS


class MemoryJobs:
    """A `JobSource`. Each job that has something to do waits in `_wakes`, by the wall clock."""

    def __init__(self, runtime: Runtime[Any], runs: Runs) -> None:
        self._runtime, self._lock, self._runs = runtime, runtime.lock, runs
        self._clock = runtime.clock
        self._states: dict[str, State] = {}
        self._wakes = Deadlines[str, None](SortedIndex())
        self._inherited: set[str] = set()  # the jobs that a parent process goes on running
        self._tokens = map(str, itertools.count())
        self._latest_us = 0
        self._turn_ns = 0  # the jobs that were due by then go before all others

    def __contains__(self, id: Any) -> bool:
        state = self._states.get(id)
        return state is not None and not state.is_spent

    def now_ns(self) -> int:
        return self._clock.origin() + self._clock.read() if self._clock else time.time_ns()

    def now_us(self) -> int:
        return self.now_ns() // MICROSECOND_NS

    @property
    def earliest_ns(self) -> int:
        return self._wakes.index.earliest

    # The `JobSource` protocol.

    def get(self, id: str) -> tuple[State | None, int]:
        state = self._lock.read(lambda: self._states[id].copy() if id in self._states else None)
        return state, self.now_us()

    def all(self) -> Iterator[tuple[str, State, int]]:
        copies = self._lock.read(lambda: [(id, each.copy()) for id, each in self._states.items()])
        now_us = self.now_us()
        return ((id, state, now_us) for id, state in copies if not state.is_spent)

    def add(self, id: str, spec: Spec, function: Callable[..., object] | None) -> Changed | None:
        return self._lock.run(self._add, id, spec, function)

    def change(self, id: str, edit: Edit) -> Changed | None:
        return self._lock.run(self._change, id, edit)

    def remove(self, id: str) -> bool:
        found = id in self._states
        self.unschedule(id)
        return found

    def unschedule(self, id: str) -> None:
        self._lock.run(self._put, id, None, self.now_ns())

    async def claim_due(self, waiter: Waiter, by_us: int | None) -> tuple[list[Claim], int | None]:
        if by_us is None:
            self._lock.run(self.adopt)
            self._lock.run(self.check_clock)
            by_us = self.now_us()
        # One at a time, since the caller runs each before it asks again, and may pause the next.
        claims = self._lock.run(self.claim, by_us * MICROSECOND_NS, 1)
        return claims or [], None if claims is None else by_us

    def is_wanted(self, claim: Claim) -> bool:
        state = self._states.get(claim.job_id)
        if state is None or (state.paused and not claim.attempt.request):
            return False
        return state.held_by(claim.attempt.token) is not None

    def settle(self, claim: Claim, result: RunResult | None) -> None:
        state = self._states.get(claim.job_id)
        if result and result.is_cut_short:  # there is no other process to run it again
            result = result._replace(is_cut_short=False)
        now_ns = self.now_ns()
        if state and state.finish(claim.attempt.token, result, now_ns // MICROSECOND_NS):
            self._put(claim.job_id, state, now_ns)

    def next_due_ns(self) -> int:
        if not self._runs.room:
            return NEVER
        return self.earliest_ns - (self._clock.origin() if self._clock else 0)

    def after_fork(self) -> None:
        self._inherited, self._wakes = set(self._states), Deadlines(SortedIndex())
        for state in self._states.values():
            state.attempts = ()  # the parent finishes these

    # Steps.

    def claim(self, now_ns: int, limit: int) -> list[Claim] | None:
        """Look at `limit` jobs, and claim what is due. Return `None` once nothing more can be."""
        if self._runtime.closed or self.earliest_ns > now_ns or not self._runs.room:
            return None
        # The index hands back first what fell due last. With little room, a job that is always due
        # would then starve the others. So ask for no later time until the earlier one is done with.
        if not self.earliest_ns <= self._turn_ns <= now_ns:
            self._turn_ns = now_ns
        claims, runs, now_us = [], self._runs, now_ns // MICROSECOND_NS
        # `now_ns` may lie back, since `run_pending` runs only what was due when it was called.
        claimed_ns = runs.clock_ns() - max(self.now_ns() - now_ns, 0)
        for id in self._wakes.pop_due(self._turn_ns, min(limit, runs.room)):
            if runs.timed_calls.is_full(id):
                self._wakes.set(id, self.now_ns() + _FULL_RECHECK_NS, now_ns)
                continue
            state = self._states[id]
            missed, function = state.missed, runs.tasks.find(id, state.spec.task)
            attempt = state.claim(now_us, next(self._tokens), None)
            if attempt and function:
                claims.append(Claim(id, state.spec, attempt, function, runs.clock_ns, claimed_ns))
            elif attempt:
                problem = f"there is no task {state.spec.task!r} any more"
                state.finish(attempt.token, RunResult(problem), now_us)
            runs.counts.missed += state.missed - missed
            self._put(id, state, now_ns)
        return runs.track(self, claims)

    def adopt(self) -> None:
        """Run the jobs that came from a parent process here too."""
        while self._inherited:
            id = self._inherited.pop()
            self._put(id, self._states.get(id), self.now_ns())

    def check_clock(self) -> None:
        """Have every job allow for it, if the wall clock has been set back."""
        latest_us, self._latest_us = self._latest_us, self.now_us()
        if latest_us - self._latest_us > STEP_BACK_US:
            for id, state in list(self._states.items()):
                state.check_clock(self._latest_us)
                self._put(id, state, self.now_ns())

    def repair(self) -> None:
        self._wakes = Deadlines(SortedIndex())
        for id, state in list(self._states.items()):
            self._put(id, state, self.now_ns())

    def _add(self, id: str, spec: Spec, function: Callable[..., object] | None) -> Changed:
        state = declare(self._states.get(id), spec, spec, now_us := self.now_us(), is_again=True)
        self._runs.tasks.note_job(id, function if spec.is_function else None)
        self._inherited.discard(id)
        self._put(id, state, now_us * MICROSECOND_NS)
        return state.copy(), now_us

    def _change(self, id: str, edit: Edit) -> Changed:
        state = edit(id, self._states.get(id), now_us := self.now_us())
        self._put(id, state, now_us * MICROSECOND_NS)
        return state.copy(), now_us

    def _put(self, id: str, state: State | None, now_ns: int) -> None:
        """Keep or drop a job, and bring its place in `_wakes` up to date."""
        wake_us, now_us = state.wake_us if state else None, now_ns // MICROSECOND_NS
        # A job whose time is still to come isn't gone, and that is the cheaper thing to ask.
        if state and ((wake_us or 0) > now_us or not state.is_gone(now_us)):
            self._states[id] = state
        else:
            self._states.pop(id, None)
            wake_us = None
        if wake_us is not None and id not in self._inherited:
            planned_ns = self._wakes.index.earliest  # the poller sleeps until then at most
            self._wakes.set(id, wake_us * MICROSECOND_NS, now_ns)
            if self._wakes.index.earliest < planned_ns:
                self._runtime.driver.wake()
        elif id in self._wakes.stamps:
            self._wakes.discard(id)
