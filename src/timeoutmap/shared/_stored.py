"""One named map in a store, as a process writes to it and sweeps it."""

import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, TypeVar

from .._core.durations import MILLISECOND_NS
from .._core.errors import DataLost, InvalidCall, StoreUnavailable, whole_number
from .._core.events import Gap
from .._core.logger import log
from .._runtime import process
from .._runtime.runtime import Runtime
from .._runtime.waiting import Blocking, Waiter, run_to_end, weakly
from .._stores import open_store
from .._stores.codec import check_name
from .._stores.link import StoreLink
from .._stores.protocols import PATIENCE_SECONDS, StoreFull, Swept, Terms
from ._outbox import Outbox, Request, Writes
from ._steps import Steps

R = TypeVar("R")


class StoredKeys:
    """The link, the map's steps and the outbox. Only the link's holder may call the store.

    Nothing here holds the public object, so that the link can send what is left when that is gone.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        store: object,
        name: str,
        terms: Terms,
        timeout_ns: int,
        shortest_ns: int,
        max_keys: int,
        make_writes: Callable[[Steps], Writes[Any]],
    ) -> None:
        self.name, self.terms, self.shortest_ns = check_name("name", name), terms, shortest_ns
        self.max_keys = whole_number("max_keys", max_keys)
        self.given_clock, opened = runtime.clock, open_store(store)
        self.steps = Steps(runtime, opened, name, terms, timeout_ns, shortest_ns)
        self.keys, self.writes = self.steps.keys, make_writes(self.steps)
        self.read_clock = self.steps.clock.read
        self.link = StoreLink(opened, runtime.lock, self.keys.probe, not runtime.by_clock)
        self.outbox = Outbox(self.writes, max_keys, self.steps, self.link.wake)
        self.full: StoreFull | None = None  # why some new keys are waiting
        self.has_given_up = False
        self._report = weakly(runtime.report)
        runtime.is_in_store_work = weakly(self.is_nested)

    def is_nested(self) -> bool:
        """Return whether the caller, a finalizer or a signal handler, has interrupted our work."""
        return self.link.is_nested() or self.outbox.is_in_use()

    def ask(self, call: Callable[..., R], *args: Any) -> R:
        return run_to_end(self.ask_as(Blocking(), partial(call, *args)))

    async def ask_as(self, waiter: Waiter, call: Callable[[], R]) -> R:
        """Make a round trip for a caller. It comes after their buffered writes."""

        def after_sending() -> R:
            self.send()
            return call()

        self._check_caller()
        return await self.link.ask(after_sending, waiter)

    async def request(self, requests: list[Request], waiter: Waiter) -> None:
        """Have the store answer requests, in their place among the writes."""
        self._check_caller()
        if len(requests) == 1 and waiter.blocks and self.link.is_idle and not self.outbox:
            # There is nothing to come after, and no one to share the trip with.
            await self.link.ask(partial(self.writes.deliver, [(requests[0], None)]), waiter)
        else:
            self.link.outage.refuse_if_known()
            for request in requests:
                self.outbox.ask(request)
            try:
                await self.link.ask_together(self.send, waiter)
            except StoreUnavailable as error:
                # If another's round trip has answered ours, the failure is that of later writes.
                for request in requests:
                    request.error = request.error or error
            finally:  # a caller who has gone may have made later writes, which must stay later
                for request in requests:
                    request.wants_answer = False
        for request in requests:
            if not request.is_answered:
                raise copy(request.error or StoreUnavailable(f"{self.steps.label} was given up"))

    def send(self, is_nested: bool = False) -> None:
        # New keys wait for room. All else goes on, since sweeps and removals are what makes it.
        try:
            self.outbox.send(is_nested)
            self.full = None
        except StoreFull as error:
            self.full = StoreFull(*error.args)

    def send_last(self) -> None:
        """Send at the end. No round will follow, so this has to outlast brief outages itself."""
        fewest, progress_at = self.outbox.count_unsent(), time.monotonic()
        while True:
            try:
                return self.outbox.send()
            except StoreUnavailable as error:
                if (unsent := self.outbox.count_unsent()) < fewest:
                    fewest, progress_at = unsent, time.monotonic()
                is_lasting = time.monotonic() >= progress_at + PATIENCE_SECONDS
                if is_lasting or not unsent or self.given_clock or isinstance(error, StoreFull):
                    raise
            time.sleep(0.05)

    def give_up(self, error: Exception | None) -> None:
        """End without the store, and say what that loses. With no `error`, the caller knows."""
        if error and not self.has_given_up:
            if count := self.outbox.count_unsent():
                lost = f"up to {count:,} buffered write(s) to {self.name!r} are lost"
                log.error("%s; closing without it, and %s", error, lost)
            else:
                log.warning("%s; closing without it", error)
        self.has_given_up = True
        self.outbox.discard()

    def keep_up(self) -> None:
        """Between the steps of other work, send the heartbeats if they have waited too long."""
        if self.steps.lag.is_pressing:
            with suppress(StoreFull):  # the next full send finds that too
                self.outbox.send(is_nested=True, is_hurried=True)

    def _check_caller(self) -> None:
        process.notice_fork()
        if self.is_nested():
            raise InvalidCall("a finalizer or a signal handler can't wait for the store")

    def adopt_terms(self) -> None:
        """If we don't insist on our terms, take those that the store has.

        After a loss of data we then create the same map again. Another would refuse the processes
        that did insist.
        """
        if not self.terms.insists and (summary := self.steps.summary()):
            self.terms = self.terms._replace(pauses=summary.terms.pauses)
            self.keys = self.link.store.keys(self.name, self.terms, self.given_clock)
            self.steps.keys = self.keys

    def log_end(self) -> tuple[int, int]:
        """Return the log's last id, and how many events it has had. This creates the map."""
        if not (summary := self.steps.summary()):  # which refuses a stored map that doesn't fit
            self.writes.sweep()
            summary = self.steps.summary()
        return (summary.last, summary.total) if summary else (0, 0)

    def sweep_all(self, meanwhile: Callable[[], object]) -> tuple[int, Swept]:
        """Return how many keys were due, and the last sweep."""
        swept, began_ns = self.writes.sweep(), self.read_clock()
        count = len(swept.due)
        # Go on only for the keys that were due when we began, since more may never stop coming.
        while swept.wait is not None:
            if swept.wait * MILLISECOND_NS > began_ns - self.read_clock():
                break
            swept = self.writes.sweep()
            count += len(swept.due)
            meanwhile()
        return count, swept

    def report_unreadable(self, what: int | str, cause: Exception) -> None:
        """Tell `on_error` of a log id or a key whose text we didn't write."""
        thing = f"event {what}" if isinstance(what, int) else f"the key {what[:80]!r}"
        error = DataLost(f"can't read {thing} of {self.name!r} in {self.link.store.label}")
        error.__cause__ = cause
        self._report(error, Gap())
