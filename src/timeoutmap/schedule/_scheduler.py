"""`Scheduler` as its users see it."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from datetime import tzinfo
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

from .._core.clock import Clock
from .._core.durations import Duration
from .._core.errors import Closed, InvalidCall, InvalidValue, whole_number
from .._core.retry import Retry
from .._runtime import process, stdlib
from .._runtime.drivers import MOST_WORKERS, DriverName
from .._runtime.runtime import ErrorHandler, Runtime, Service
from .._runtime.waiting import Awaiting, Blocking, Waiter, run_to_end
from .._stores import StoreAddress
from .._stores.codec import check_name
from ._calendar import Schedule
from ._calendar.walltime import find_zone, span_us
from ._dispatcher import Dispatcher
from ._jobs import Changed, JobSource
from ._jobs.in_memory import MemoryJobs
from ._jobs.runs import Runs, SchedulerStats
from ._jobs.spec import Spec, check_options, check_params, default_zone
from ._jobs.state import State
from ._jobs.views import Job, PastRun, UnknownJob
from ._stored import StoredJobs

F = TypeVar("F", bound=Callable[..., object])


class JobOptions(TypedDict, total=False):
    """The options of `Scheduler.add` that `Scheduler.update` can change."""

    params: Mapping[str, Any] | None
    headers: Mapping[str, Any] | None
    catch_up: Literal["latest", "all"]
    grace: Duration | None
    overlap: bool
    retry: Retry | None
    max_duration: Duration | None


class Scheduler(Service):
    """Runs jobs on their schedules. Nothing runs until `start`, `with` or `run_pending`.

        with Scheduler(store="sqlite:///jobs.db", tz="Europe/Berlin") as jobs:
            jobs.add("report", every("mon-fri").at("7:40"), send_report, params={"to": "ops"})
            jobs.wait()

    A call that needs the store raises `StoreUnavailable` in an outage. For an unknown id, `update`,
    `pause`, `resume`, `run_now` and `history` raise `UnknownJob`.

    Args:
        tz: The zone of schedules that name none. By default it is the local one.
        store: A SQLite, Redis or PostgreSQL URL. Jobs then outlive restarts, and one process
            claims each slot.
        name: Which of the store's sets of jobs this is.
        lease: How long the others wait for a process that has died in a run.
        max_running: How many runs this process may have at once. It leaves the rest unclaimed.
            By default it is the size of a `ThreadPoolExecutor` given as `executor`, or else 1,000.
        driver, executor, clock: As for `TimeoutMap`.
        on_error: Gets `(exception, run)` when an attempt fails, and `(exception, None)` when the
            store does. By default that is logged.
    """

    def __init__(
        self,
        *,
        tz: str | tzinfo | None = None,
        store: StoreAddress | None = None,
        name: str = "default",
        lease: Duration = 30,
        max_running: int | None = None,
        driver: DriverName = "thread",
        executor: Executor | None = None,
        clock: Clock | None = None,
        on_error: ErrorHandler | None = None,
    ) -> None:
        self._tz = None if tz is None else find_zone(tz)
        name, lease_us = check_name("name", name), span_us("lease", lease)
        if max_running is not None:
            max_running = whole_number("max_running", max_running)
        elif isinstance(executor, ThreadPoolExecutor):
            max_running = stdlib.size_of(executor)
        else:
            max_running = MOST_WORKERS
        self._runtime = runtime = Runtime[Any](
            self,
            lambda run: run,  # a job's own rules keep its runs apart
            driver=driver,
            executor=executor,
            on_error=on_error,
            clock=clock,
            workers=max(max_running, MOST_WORKERS),  # so that no run waits for a thread
        )
        self._runs = runs = Runs(runtime, max_running)
        self._tasks = runs.tasks
        self._memory = MemoryJobs(runtime, runs)
        self._stored = None
        if store is not None:
            self._stored = StoredJobs(runtime, runs, store, name, lease_us, self._memory)
        self._dispatcher = Dispatcher(runtime, runs, self._memory, self._stored)

    # Declaring.

    def task(self, name: str) -> Callable[[F], F]:
        """Return a decorator that makes a function the task of that name in this process."""
        check_name("a task's name", name)

        def register(function: F) -> F:
            self._runtime.accept("task", function, arguments=())
            self._tasks.by_name[name] = function
            if self._stored:
                self._stored.declarations.note_task(name)
            return function

        return register

    def add(
        self,
        id: str,
        schedule: Schedule,
        task: str | Callable[..., object],
        *,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, Any] | None = None,
        catch_up: Literal["latest", "all"] = "latest",
        grace: Duration | None = None,
        overlap: bool = False,
        singleton: bool = True,
        retry: Retry | None = None,
        max_duration: Duration | None = None,
    ) -> Job:
        """Declare a job, or replace the one with this id.

        A pause survives, and only a changed schedule resets the next run. Declaring the same
        again changes nothing, except that `once(delay)` always arms anew. Among the started
        schedulers that share a store and have the task, the newest declaration stands.

        Args:
            task: A function, or the name of a task. It is called with `**params`, which are JSON.
            headers: JSON for `current_run().headers`.
            catch_up: Of the slots that were missed, run only the `"latest"`, or `"all"` in turn.
            grace: Drop a slot that is older than this.
            overlap: Begin a run even while the last one goes on. Not for stored jobs.
            retry: When and how often to try a failed slot again.
            singleton: With `False`, the job isn't stored, and runs on every node.
            max_duration: Fail a run that takes longer. A coroutine is cancelled, and a function
                on a worker thread is abandoned.
        """
        stored, named = self._stored, isinstance(task, str)
        check_name("id", id)
        name = check_name("task", task) if named else id
        options = check_options(
            schedule=schedule,
            params=params,
            headers=headers,
            catch_up=catch_up,
            grace=grace,
            overlap=overlap,
            retry=retry,
            max_duration=max_duration,
        )
        timetable = options.pop("timetable")
        spec = Spec(timetable, self._tz or default_zone(timetable), name, not named, **options)
        if isinstance(task, str):
            # The name may be the id of another job, which was given a function. It can't mean this
            # job's own function, since this `add` takes that away.
            tasks = self._tasks
            function = tasks.by_name.get(name) or (None if name == id else tasks.by_job.get(name))
        else:
            self._runtime.accept("task", function := task, arguments=())
        is_stored = bool(stored and singleton)
        self._check(spec, function, is_stored)
        self._check_open()
        if stored and is_stored:
            result: Changed | None = stored.add(id, spec, function, with_zone=self._tz is not None)
            if id in self._memory:
                self._memory.remove(id)
        else:
            result = self._memory.add(id, spec, function)
            if stored:
                stored.declarations.release(id)
        self._dispatcher.note_added(is_stored)
        return self._as_job(id, result)

    def update(
        self, id: str, schedule: Schedule | None = None, **options: Unpack[JobOptions]
    ) -> Job:
        """Change a job's schedule, or any option of `add` but `singleton`.

        The change outlives restarts for as long as the program's own `add` stays the same.
        """
        changes = {**options} if schedule is None else {**options, "schedule": schedule}
        is_stored = self._source_of(id) is not self._memory

        def edit(state: State, now_us: int) -> None:
            spec = state.spec.changed(changes)
            rules = state.spec.timetable.rules
            had_zone = any(rule.zone or rule.needs_zone for rule in rules)
            # A new schedule that names no zone keeps the job's, whatever this process's is. The job
            # has that either from its old schedule, or from the scheduler that added it.
            if schedule and rules[0].zone and not any(rule.zone for rule in spec.timetable.rules):
                spec = spec.changed({"schedule": schedule.in_zone(rules[0].zone)})
            elif schedule:
                kept = state.spec.timetable.shown_in(spec.zone)
                spec = spec._replace(zone=kept if had_zone else self._tz or kept)
            function = self._tasks.find(id, spec.task)
            self._check(spec, function, is_stored, zone_known=had_zone)
            anew = bool(schedule and spec.timetable.is_timer)
            state.edit(spec, now_us, anew, needs_slot=True)

        return self._edit(id, edit)

    def pause(self, id: str) -> Job:
        """Begin no more runs of a job, anywhere, until `resume`."""
        job = self._edit(id, lambda state, _: setattr(state, "paused", True))
        if self._stored:
            self._stored.leases.withdraw(id)
        return job

    def resume(self, id: str) -> Job:
        """End a pause. The slots that fell within it are skipped, unless the job is a `once`."""
        return self._edit(id, State.resume)

    def run_now(self, id: str) -> Job:
        """Ask for one extra run, by whichever process has the task. This doesn't wait for it.

        It moves no slot, works while the job is paused, and follows a run that is in progress.
        Requests that are still waiting merge into one.
        """
        return self._edit(id, State.request)

    def remove(self, id: str) -> bool:
        """Delete a job everywhere, and return whether there was one."""
        self._runtime.may_write()
        source = self._source_of(id)
        self._tasks.by_job.pop(id, None)
        # A finished `once` leaves a marker in memory, and a stored job may have the same id.
        had_marker = source is not self._memory and self._memory.remove(id)
        return source.remove(id) or had_marker

    def unschedule(self, id: str) -> bool:
        """Stop running a job in this process, and return whether there was one.

        A stored job stays for the others. `add` brings it back here.
        """
        if found := self.get(id) is not None:
            self._source_of(id).unschedule(id)
        self._tasks.by_job.pop(id, None)
        return found

    # Looking.

    def get(self, id: str) -> Job | None:
        """Return a job as it stands, or `None`."""
        state, now_us = self._source_of(id).get(id)
        return Job(id, state, now_us, self.unschedule) if state and not state.is_spent else None

    def jobs(self) -> list[Job]:
        """Return all jobs, stored or not, in the order of their ids."""
        sources: list[JobSource] = [self._stored, self._memory] if self._stored else [self._memory]
        found = {id: (state, now_us) for each in sources for id, state, now_us in each.all()}
        return [Job(id, *found[id], self.unschedule) for id in sorted(found)]

    def history(self, id: str, limit: int = 20) -> list[PastRun]:
        """Return a job's last attempts, newest first. A job keeps 20."""
        limit = whole_number("limit", limit)
        state, now_us = self._source_of(id).get(id)
        if state is None:
            raise UnknownJob(id)
        return Job(id, state, now_us, self.unschedule).history[:limit]

    def stats(self) -> SchedulerStats:
        """Return this process's counts."""
        return self._runs.stats()

    # Running.

    def start(self) -> Self:
        """Run jobs in the background from now on. Under the manual driver, use `run_pending`."""
        self._dispatcher.start()
        return self

    def wait(self) -> None:
        """Start if need be, and block until the scheduler is closed or the process interrupted."""
        self._runtime.refuse_on_loop("wait()", "await asyncio.Event().wait()")
        self._runtime.refuse_in_callback("wait")
        if not self._runtime.driver.polls:
            raise InvalidCall("nothing would run during wait() here; call run_pending() in a loop")
        with suppress(Closed):
            self.start()
        self._dispatcher.wait_until_closed()

    def run_pending(self) -> int:
        """Run what is due, in the caller, and return how many runs that was."""
        if self._runtime.driver_name == "asyncio":
            raise InvalidCall('with driver="asyncio", use `await arun_pending()`')
        return run_to_end(self._run_pending(Blocking()))

    async def arun_pending(self) -> int:
        """Do what `run_pending` does, and await the tasks that are coroutines."""
        return await self._run_pending(Awaiting())

    async def _run_pending(self, waiter: Waiter) -> int:
        process.notice_fork()
        return await self._dispatcher.run_pending(waiter) if self._runtime.may_write() else 0

    def _check(
        self,
        spec: Spec,
        function: Callable[..., object] | None,
        is_stored: bool,
        zone_known: bool = False,
    ) -> None:
        if function:
            check_params(function, spec.params)
        elif not is_stored:
            raise InvalidValue(f"there is no task {spec.task!r}; register it with @scheduler.task")
        if is_stored and spec.overlap:
            raise InvalidValue("overlap=True is for jobs that aren't stored; add singleton=False")
        if is_stored and not (self._tz or zone_known) and spec.timetable.needs_zone:
            raise InvalidValue(
                f"a stored job that runs {spec.timetable} needs a zone, since hosts may differ: "
                "give it one with in_zone(), Scheduler(tz=...) or --tz"
            )

    def _source_of(self, id: str) -> JobSource:
        process.notice_fork()
        is_local = check_name("id", id) in self._memory
        return self._memory if is_local or not self._stored else self._stored

    def _edit(self, id: str, edit: Callable[[State, int], None]) -> Job:
        def if_known(id: str, state: State | None, now_us: int) -> State:
            if state is None or state.is_spent:
                raise UnknownJob(id)
            edit(state, now_us)
            return state

        source = self._source_of(id)
        self._check_open()
        return self._as_job(id, source.change(id, if_known))

    def _check_open(self) -> None:
        process.notice_fork()
        if not self._runtime.may_write():
            raise Closed("this Scheduler is closed")

    def _as_job(self, id: str, result: Changed | None) -> Job:
        if result is None:
            raise InvalidCall("a finalizer or a signal handler can't wait for a job to change")
        return Job(id, *result, self.unschedule)
