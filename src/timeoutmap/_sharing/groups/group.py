"""One process's membership of a group: gaining the lease, keeping it and losing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._runtime.runtime import Runtime
from ..stored import StoredKeys
from .lease import Lease, LeaseLost
from .tasks import Handler
from .tenure import Tenure


class Group:
    """It has a tenure while it holds the lease. Each one starts afresh from what is stored."""

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, lease: Lease, handler: Handler
    ) -> None:
        self.callback = handler.callback
        self._runtime, self._stored, self._lease, self._handler = runtime, stored, lease, handler
        self._tenure: Tenure | None = None

    @property
    def is_over(self) -> bool:
        return not (self.callback.active or self._tenure)

    def claim(self, eager: bool) -> None:
        """Take the lease if it is free. Unless `eager`, look only now and then."""
        if not self._tenure and (eager or self._lease.is_due) and self._lease.claim():
            self._tenure = Tenure(self._runtime, self._stored, self._lease, self._handler)

    def tend(self, end: int, eager: bool, closing: bool) -> bool:
        """Keep or claim the lease, and issue the next events. Return whether there are more."""
        self.keep_lease()
        if not self.callback.active:
            return False
        if not closing:
            # A task was skipped, so begin again from it. The lanes keep each key in order.
            if restarts := bool(self._tenure and self._tenure.runner.stopped):
                self._end_tenure()
            self.claim(eager or restarts)
        if self._tenure and not self._tenure.runner.stopped:
            with self._minding_the_lease():
                return self._tenure.advance(end, eager, closing)
        return False

    def keep_lease(self) -> None:
        """Save progress and renew the lease. Once cancelled and idle, give the lease up."""
        if self._tenure:
            with self._minding_the_lease():
                self._tenure.save()
        if self._tenure and not (self.callback.active or self._tenure.runner.outstanding):
            self.release()

    def release(self) -> None:
        if self._tenure:
            self._tenure.runner.stopped = True
            with self._minding_the_lease():
                self._tenure.save(hold=False)
            self._end_tenure()

    def after_fork(self, holder: str) -> None:
        """The lease stays with the parent."""
        self._end_tenure()
        self._lease.reset(holder)

    @contextmanager
    def _minding_the_lease(self) -> Iterator[None]:
        try:
            yield
        except LeaseLost:
            self._end_tenure()

    def _end_tenure(self) -> None:
        if self._tenure:
            self._tenure.runner.stopped = True
            self._tenure = None
