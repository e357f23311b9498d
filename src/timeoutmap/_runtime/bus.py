"""Subscriptions and streams, and the ordered delivery of events to them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any, Generic

from .._core.events import Gap
from .delivery import Delivery
from .listeners import Audience, Batch, Callback, E, Listener
from .lock import StateLock


class EventBus(Generic[E]):
    """Knows who listens to each topic. Events are issued under the lock, and handled outside it.

    Every method is a step, or part of one.
    """

    def __init__(self, lock: StateLock, delivery: Delivery[E]) -> None:
        self.audiences: dict[Hashable, Audience] = {}  # only of the topics that have listeners
        self.delivery = delivery
        self._lock = lock

    def add(self, listener: Listener, snapshot: Batch[E] | None = None) -> None:
        """Let a listener hear a snapshot and all that follows. It may have been here before."""
        events, count = snapshot or (iter(()), 0)
        if isinstance(listener, Callback):
            self.delivery.publish(events, count, (listener,))
        else:
            listener.snapshot, listener.overrun = events, False
            listener.wake()
        for topic in listener.topics if listener.active else ():
            if topic not in self.audiences:
                self.audiences[topic] = Audience()
            self.audiences[topic].add(listener)

    def discard(self, listener: Listener) -> None:
        for topic in listener.topics:
            if (audience := self.audiences.get(topic)) is not None:
                audience.discard(listener)
                if not audience:
                    del self.audiences[topic]

    def publish(self, audience: Audience, events: Iterator[E], count: int) -> None:
        """Issue a batch of one topic."""
        if audience.inboxes:
            self._put(audience, made := list(events))
            events = map(list.pop, repeat(made[::-1]))  # each is released once it is handled
        if callbacks := audience.callbacks:
            self.delivery.publish(events, count, callbacks)

    def publish_across(self, topics: Iterable[Hashable], event: E) -> None:
        """Issue an event of some topics, no two of which have a listener in common."""
        heard: tuple[Callback, ...] = ()
        for topic in topics:
            if (audience := self.audiences.get(topic)) is not None:
                if audience.inboxes:
                    self._put(audience, [event])
                heard += audience.callbacks
        if heard:
            self.delivery.publish(iter([event]), 1, heard)

    def announce_gap(self) -> list[Callback]:
        """Tell everyone that events were missed. Return the callbacks that now need a snapshot.

        A stream asks for its own, when its reader comes to the gap.
        """
        gap: Any = Gap()
        callbacks = self._everyone(lambda audience: audience.callbacks)
        self.delivery.publish_fence(gap, tuple(callbacks))
        for inbox in self._everyone(lambda audience: audience.inboxes):
            self._lock.release_later(inbox.overflow() if inbox.initial else inbox.put([gap]))
        return [callback for callback in callbacks if callback.initial]

    def end_streams(self) -> None:
        for inbox in self._everyone(lambda audience: audience.inboxes):
            inbox.end()

    def _put(self, audience: Audience, events: list[E]) -> None:
        self._lock.release_later(events, [inbox.put(events) for inbox in audience.inboxes])

    def _everyone(self, kind: Callable[[Audience], Iterable[Any]]) -> list[Any]:
        return list(dict.fromkeys(chain.from_iterable(map(kind, self.audiences.values()))))

    def __del__(self) -> None:
        self.end_streams()
