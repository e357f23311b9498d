"""The scheduler's engine: it finds the runs that are due, and has the runtime carry them out."""

import itertools
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._core.clock import Clock, Follower, check_clock
from .._core.durations import MICROSECOND, NEVER, SECOND
from .._runtime.engine import Engine
from .._runtime.listeners import calling
from .._runtime.service import DriverName, ErrorHandler
from ._run import LEASE_LOST, OVERRAN, Run, running
from ._state import STEP_BACK, State

_LONGEST_ERROR = 1000


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """This process's counts. `running` is as of now; the others are since its start."""

    running: int
    runs: int
    """Attempts that have ended."""
    failures: int
    missed: int
    store_errors: int


class WallClock:
    """Reads wall time, since that is what slots are in. It may therefore go back."""

    def __init__(self, clock: Clock | None) -> None:
        self._clock, self.manual = clock, bool(clock and clock.manual)
        self.read = (lambda: clock.origin() + clock.read()) if clock else time.time_ns

    def origin(self) -> int:
        return 0

    def lead(self, follower: Follower) -> None:
        if self._clock:
            self._clock.lead(follower)


class Runner(Engine[Hashable, None, Any]):
    """The table holds each job of this process at its `wake`, and each run at its deadline."""

    _known_as = "Scheduler"
    _max_workers = 1000  # so that many jobs can hang before one has to wait

    def __init__(
        self,
        driver: DriverName,
        executor: Executor | None,
        clock: Clock | None,
        on_error: ErrorHandler | None,
    ) -> None:
        self.jobs: dict[str, State] = {}
        self.tasks: dict[str, Callable[..., object]] = {}
        self.functions: dict[str, Callable[..., object]] = {}  # by the id of their job
        self.active = False  # whether runs begin by themselves
        self._given_clock = clock
        self._claiming = False  # whether runs may be on their way from a store
        self._runs: set[Run] = set()
        self._tokens = map(str, itertools.count())
        self._ended = self._failures = self._missed = self._store_errors = self._latest = 0
        check_clock(clock)
        super().__init__(
            0,
            frequency=None,
            index="sorted",
            driver=driver,
            executor=executor,
            pauses="count",
            max_keys=1,
            on_error=on_error,
            clock=WallClock(clock),
        )

    @staticmethod
    def _lane_of(event: Hashable) -> Hashable:
        return event  # a job's own rules keep its runs apart

    def now(self) -> int:
        return self._time.read() // MICROSECOND

    def function_for(self, id: str, task: str) -> Callable[..., object] | None:
        return (
            (task == id and self.functions.get(id))
            or self.tasks.get(task)
            or self.functions.get(task)
        )

    def report(self, error: Exception) -> None:
        self._store_errors += 1
        self._report_error(error, None)

    def count_missed(self, count: int) -> None:
        self._missed += count

    def counts(self) -> SchedulerStats:
        ended = self._ended, self._failures, self._missed, self._store_errors
        return SchedulerStats(len(self._runs), *ended)

    # Jobs in memory. These are steps under the lock.

    def put(self, id: str, state: State | None, due: bool = False) -> None:
        """Store or delete a job. `due` says that the index has just handed it back."""
        if state is None or state.is_spent:
            self.jobs.pop(id, None)
        else:
            self.jobs[id] = state
        wake = state.wake if state else None
        self._file(id, None if wake is None else wake * MICROSECOND, due)

    def _file(self, key: Hashable, deadline: int | None, due: bool = False) -> None:
        table, now = self._table, self._time.read()
        filed = not due and key in table.stamps
        if deadline is not None:
            (table.move if filed else table.add)(key, deadline, now)
            if deadline < self._next_poll:
                self._hasten(deadline, now)
        elif key in table.stamps:
            table.pop([key])
            table.tidy(1, filed)

    def _claim(self, keys: list[Hashable], now: int) -> list[Run]:
        runs = []
        for key in keys:
            if isinstance(key, Run):
                key._cancel(OVERRAN)
            if not isinstance(key, str) or self._closed:
                self._file(key, None, due=True)
                continue
            state = self.jobs[key]
            missed, function = state.missed, self.function_for(key, state.spec.task)
            attempt = state.claim(now // MICROSECOND, next(self._tokens), None)
            if attempt and function:
                runs.append(Run(key, state.spec, attempt, function, self._time.read))
            elif attempt:
                problem = f"there is no task {state.spec.task!r} any more"
                state.finish(attempt.token, problem, now // MICROSECOND)
            self._missed += state.missed - missed
            self.put(key, state, due=True)
        return runs

    def claim_one(self, now: int) -> list[Run] | None:
        """Return `None` once nothing more is due by `now`."""
        if self._closed or self._table.index.earliest > now:
            return None
        return self._claim(self._table.due(now, 1), now)

    def _lapse(self, keys: list[Hashable], now: int) -> int:
        self.dispatch(runs := self._claim(keys, now))
        return len(runs)

    def dispatch(self, runs: list[Run]) -> None:
        self._runs.update(runs)
        self._delivery.publish(iter(runs), len(runs), (calling(self.execute, awaited=True),))

    # Running.

    async def execute(self, run: Run) -> None:
        """Carry out a run. Only under asyncio does this ever suspend."""
        outer, error = running.set(run), None
        self._runs.add(run)
        try:
            if run._spec.max_duration:
                run._deadline = run._clock() + run._spec.max_duration * MICROSECOND
                self._step(self._watch, (run,))
            if not run.cancelled and self._is_wanted(run):
                run._begun = True
                task = partial(run._function, **run._spec.params)
                await self._driver.call(task, partial(setattr, run, "_interrupt"))
            if run._reason == OVERRAN or run._clock() > run._deadline:
                raise TimeoutError(f"{run.key}: {OVERRAN}")
        except BaseException as failure:
            error = f"{type(failure).__name__}: {failure}"[:_LONGEST_ERROR]
            if self._driver.is_interruption(failure):
                run._reason = LEASE_LOST  # as if this process had died, so that another reruns it
                raise
            if run._reason != LEASE_LOST:
                raise
        finally:
            running.reset(outer)
            self._step(self._end, (run, error))

    def _is_wanted(self, run: Run) -> bool:
        """It may have been removed or paused while it waited for a worker."""
        if run._lease_ends < NEVER:  # then it has been cancelled for that
            return True
        state = self.jobs.get(run.job_id)
        return bool(state and not state.paused and state.held_by(run._attempt.token))

    def _watch(self, run: Run) -> None:
        self._file(run, self._time.read() + (run._spec.max_duration or 0) * MICROSECOND)
        if not self.active:
            self._driver.wake()

    def _end(self, run: Run, error: str | None) -> None:
        self._runs.discard(run)
        tried = run._begun or error is not None
        self._ended += tried
        self._failures += error is not None
        if run._spec.max_duration:
            self._file(run, None)
        if run._lease_ends < NEVER:
            self._end_stored(run, error)
        elif state := self.jobs.get(run.job_id):
            token, now = run._attempt.token, self.now()
            if state.finish(token, error, now) if tried else state.renew(token, now):
                self.put(run.job_id, state)

    def _end_stored(self, run: Run, error: str | None) -> None:
        raise NotImplementedError

    # The engine's hooks.

    def _shortest_timeout(self) -> int:
        return 10 * SECOND  # for a poll each second, which notices a step of the clock

    def _settle(self) -> Iterator[int]:
        if self.active and not self._closed:
            self._step(self.check_clock)
            yield from super()._settle()

    def _next_due(self) -> int:
        due = super()._next_due() if self.active else NEVER
        return due - self._given_clock.origin() if self._given_clock else due

    def _poll_once(self) -> float | None:
        if self._closed:  # `max_duration` still holds for the runs that `close` waits for
            claiming = self._claiming  # first, since it hands over to `_runs`
            return 0.02 if self._check_deadlines() or claiming else None
        self.check_clock()
        if self.active:
            return super()._poll_once()
        return 0.02 if self._check_deadlines() else 1

    def _check_deadlines(self) -> list[bool]:
        return [run.cancelled for run in list(self._runs)]

    def check_clock(self) -> None:
        now, latest = self.now(), self._latest
        self._latest = now
        if latest - now > STEP_BACK:
            for id, state in list(self.jobs.items()):
                state.check_clock(now)
                self.put(id, state)

    def _on_close(self) -> None:
        pass

    def _after_fork(self) -> None:
        super()._after_fork()
        self.active, self._runs = False, set()
        for id, state in list(self.jobs.items()):  # the parent finishes these
            state.attempts = ()
            self.put(id, state)
