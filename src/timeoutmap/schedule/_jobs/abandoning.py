"""Giving up on a function that hangs, since no thread can be stopped from outside."""

from collections.abc import Callable
from contextvars import copy_context

from ..._core.durations import SECOND_NS
from ..._core.logger import log
from ..._runtime import process
from ..._runtime.calls import Calls
from ..._runtime.waiting import Signal, run_to_end
from .run import OVERRAN, Claim

_MOST_ABANDONED = 10


class TimedCalls:
    """Runs a function on a daemon thread of its own, for which the worker waits until the deadline.

    The worker is then free to report the failure, so `flush`, `close`, the exit and a caller's
    executor never know of the thread that was left behind.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._abandoned: dict[Signal, str] = {}  # each is set when its function returns

    def is_full(self, id: str) -> bool:
        """Return whether so many of a job's runs still hang that it should get no more threads."""
        return bool(self._abandoned) and list(self._abandoned.values()).count(id) >= _MOST_ABANDONED

    def call(self, claim: Claim, task: Callable[[], object]) -> None:
        done, failures = Signal(), list[BaseException]()

        def run() -> None:
            try:
                with self._calls.working():
                    run_to_end(self._calls.settle(task()))
            except BaseException as failure:
                failures.append(failure)
            done.set()
            self._abandoned.pop(done, None)

        try:
            process.new_thread("job", copy_context().run, run).start()
        except RuntimeError:  # the program is ending, or no thread is to be had
            run()
        while not done.is_set and (left_ns := claim.deadline_ns - claim.clock_ns()) > 0:
            done.wait(left_ns / SECOND_NS)
        # Each side writes before it reads, so a function that returns just now isn't left counted.
        self._abandoned[done] = claim.job_id
        if not done.is_set:
            raise self._give_up(claim)
        self._abandoned.pop(done, None)
        if failures:
            raise failures.pop()

    def _give_up(self, claim: Claim) -> TimeoutError:
        claim.cancel(OVERRAN)
        problem = f"{claim.key}: {OVERRAN}, and was abandoned"
        if self.is_full(claim.job_id):
            problem += (
                f"; {_MOST_ABANDONED} abandoned runs of this job still hang, "
                "so this process begins no more until one returns"
            )
            log.error("%s", problem)
        return TimeoutError(problem)
