"""Subscriptions and streams, and the issuing of events to them."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, Generic

from .._core.arguments import whole_number
from .._core.errors import InvalidCall
from .delivery import Delivery
from .drivers import Driver
from .listeners import Audience, Describe, E, Inbox, Listener, Subscription, calling
from .streams import Stream
from .turns import Turns


class Publisher(Turns, ABC, Generic[E]):
    """Events are issued under the lock, and delivered outside it."""

    __slots__ = ("_audiences", "_delivery", "_driver")

    _delivery: Delivery[E]
    _driver: Driver

    def __init__(self) -> None:
        super().__init__()
        self._audiences: dict[Hashable, Audience] = {}

    @abstractmethod
    def _start_if_possible(self) -> None:
        """Start the driver, without which no callback runs."""

    def _subscribe(
        self, callback: Callable[..., object], topics: Iterable[Hashable], describe: Describe | None
    ) -> Subscription:
        subscription = Subscription(topics, self._unlisten)
        subscription._callback = self._driver.accept("callback", callback)
        subscription._describe = describe
        self._listen(subscription)
        return subscription

    def _stream(
        self, topics: Iterable[Hashable], describe: Describe | None, max_backlog: int
    ) -> Stream[E]:
        inbox = Inbox[E](topics, self._unlisten, whole_number("max_backlog", max_backlog))
        inbox._describe = describe
        self._listen(inbox)
        resume = partial(_resume, weakref.ref(self), inbox)
        return Stream(inbox, resume, partial(refuse_on_loop, self._driver, "for", "async for"))

    def _listen(self, listener: Listener) -> None:
        self._step(self._admit, (listener,))
        if self._delivery.backlog:  # a forked child has keys before its first write
            self._start_if_possible()

    def _admit(self, listener: Listener) -> None:
        if not self._may_write():
            listener._active = False
            return
        self._send_snapshot(listener)
        self._include(listener)

    def _include(self, listener: Listener) -> None:
        for topic in listener._topics:
            self._audiences[topic] = self._audiences.get(topic, Audience()).including(listener)

    def _send_snapshot(self, listener: Listener) -> None:
        events, count = listener._describe(self) if listener._describe else (iter(()), 0)
        if isinstance(listener, Subscription):
            self._delivery.publish(events, count, (listener,))
        elif isinstance(listener, Inbox):
            listener.snapshot, listener.overrun = events, False
            listener.wake()

    def _resume(self, inbox: Inbox[E]) -> None:
        """Go on with a stream whose reader has just been told of a gap."""
        self._step(self._send_snapshot, (inbox,))

    def _unlisten(self, listener: Listener) -> None:
        self._step(self._dismiss, (listener,))

    def _dismiss(self, listener: Listener) -> None:
        for topic in listener._topics:
            audience = self._audiences.pop(topic, Audience()).without(listener)
            if any(audience):
                self._audiences[topic] = audience

    def _publish(self, audience: Audience, events: Iterator[E], count: int) -> None:
        subscriptions, inboxes = audience
        if inboxes:
            made = list(events)
            self._litter += made, [inbox.put(made) for inbox in inboxes]
            events = map(list.pop, repeat(made[::-1]))  # each is released once it is handled
        if subscriptions:
            self._delivery.publish(events, count, subscriptions)

    def _publish_one(self, audience: Audience, event: E) -> None:
        for inbox in audience.inboxes:
            self._litter += event, inbox.put([event])
        if audience.subscriptions:
            self._delivery.publish_one(event, audience.subscriptions)

    def _repair(self) -> None:
        self._delivery.hire()

    def _report_error(self, error: Exception, event: object) -> None:
        """Hand `on_error` a problem of our own, where callbacks run."""

        def fail(_: object) -> None:
            raise error

        self._start_if_possible()
        self._step(self._delivery.publish_one, (event, (calling(fail),)))

    def _end_streams(self) -> None:
        for audience in self._audiences.values():
            for inbox in audience.inboxes:
                inbox.end()


def refuse_on_loop(driver: Driver, blocking: str, instead: str) -> None:
    if driver.on_loop():
        raise InvalidCall(f"`{blocking}` would block the event loop; use `{instead}`")


def _resume(owner: "weakref.ref[Publisher[Any]]", inbox: Inbox[Any]) -> None:
    if (service := owner()) is not None:
        service._resume(inbox)
