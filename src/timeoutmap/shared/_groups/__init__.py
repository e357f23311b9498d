"""Named groups: one process at a time runs a group's callback, for each event at least once."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..._core.durations import NEVER
from ..._core.errors import InvalidCall
from ..._core.retry import Retry
from ..._runtime.listeners import Callback
from ..._runtime.runtime import Runtime
from ..._runtime.windows import Gathering
from .._stored import StoredKeys
from .bursts import BurstTenure
from .lease import Lease, LeaseLost, Place, group_space, read_progress
from .parked import retrying_keys
from .removal import remove_group
from .tasks import Decode, Handler, ReadStanding
from .tenure import Tenure

__all__ = ["Groups", "group_space", "read_progress", "remove_group", "retrying_keys"]


class Groups:
    """This process's groups on one map. The link's holder calls the methods."""

    def __init__(
        self,
        runtime: Runtime[Any],
        stored: StoredKeys,
        lease_seconds: float,
        decode: Decode,
        retry: Retry,
    ) -> None:
        self._runtime, self._stored, self._decode, self._retry = runtime, stored, decode, retry
        self._lease_seconds = lease_seconds
        self._groups: dict[str, Group] = {}
        # All joins share it, so one that is repeated recognises a claim whose reply was lost.
        self._holder = secrets.token_hex(8)

    def join(
        self,
        name: str,
        callback: Callback,
        standing: ReadStanding | None,
        gathering: Gathering | None = None,
    ) -> None:
        """Add this process to a group. After `StoreUnavailable`, this may be called again."""
        runtime, stored = self._runtime, self._stored
        if other := self._groups.get(name):
            if other.callback.active:
                raise InvalidCall(f"the group {name!r} already has a callback in this process")
            other.release()
        lease = Lease(stored, name, self._holder, self._lease_seconds, Place(*stored.log_end()))
        topics = frozenset(callback.topics)
        handler = Handler(callback, self._decode, self._retry, topics, standing, gathering)
        group = Group(runtime, stored, lease, handler)
        # This stores a new group's place, so that it misses nothing from now on.
        group.claim(eager=True)
        if not runtime.can_start():
            group.release()
        self._groups[name] = group
        runtime.lock.run(partial(runtime.keep_alive, listened=True))

    def tend(self, end: int, eager: bool) -> bool:
        """Keep the leases, and issue the next events. Return whether there are more."""
        more = False
        for name, group in list(self._groups.items()):
            self._stored.keep_up()
            more |= group.tend(end, eager, closing=self._runtime.closed)
            if group.is_over:
                del self._groups[name]
                listened = bool(self._groups)
                self._runtime.lock.run(partial(self._runtime.keep_alive, listened=listened))
        return more

    @property
    def next_retry_ns(self) -> int:
        return min((group.next_retry_ns for group in self._groups.values()), default=NEVER)

    def hold_through(self, span_ns: int) -> None:
        """Keep the leases through a move of a manual clock."""
        for group in self._groups.values():
            group.hold_through(span_ns)

    def keep_leases(self) -> None:
        for group in self._groups.values():
            group.keep_lease()

    def release(self) -> None:
        for group in self._groups.values():
            group.release()

    def after_fork(self) -> None:
        self._holder = secrets.token_hex(8)
        for group in self._groups.values():
            group.after_fork(self._holder)


class Group:
    """It has a tenure while it holds the lease. Each one starts afresh from what is stored."""

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, lease: Lease, handler: Handler
    ) -> None:
        self.callback = handler.callback
        self._runtime, self._stored, self._lease, self._handler = runtime, stored, lease, handler
        self._tenure: Tenure | BurstTenure | None = None

    @property
    def is_over(self) -> bool:
        return not (self.callback.active or self._tenure)

    @property
    def next_retry_ns(self) -> int:
        return self._tenure.next_retry_ns if self._tenure else NEVER

    def hold_through(self, span_ns: int) -> None:
        if self._tenure:
            with self._minding_the_lease():
                self._lease.renew_if_due(span_ns)

    def claim(self, eager: bool) -> None:
        """Take the lease if it is free. Unless `eager`, look only now and then."""
        if not self._tenure and (eager or self._lease.is_due()) and self._lease.claim():
            kind = BurstTenure if self._handler.gathering else Tenure
            self._tenure = kind(self._runtime, self._stored, self._lease, self._handler)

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
