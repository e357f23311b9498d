"""Letting in the listeners that need a round trip first, without ever holding an event loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._core.errors import InvalidCall
from .._runtime.bus import Callback, Inbox, Listener, Subscription
from .._runtime.runtime import Runtime
from .._runtime.waiting import weakly
from .._stores.codec import check_name
from ._groups import Groups, OnJoined
from ._stored import StoredKeys


class Admissions:
    def __init__(self, runtime: Runtime[Any], stored: StoredKeys, groups: Groups) -> None:
        self._runtime, self._stored, self._groups = runtime, stored, groups
        self._held: list[Listener] = []  # those who came on an event loop, and aren't in yet
        self._members: dict[str, Callback] = {}

    def let_in(self, listener: Listener, admit: Callable[[], object]) -> None:
        """Have the link's user run `admit`, which must not hold the public object."""
        runtime, stored = self._runtime, self._stored
        if not runtime.driver.on_loop():
            stored.ask(admit)
            return
        # The loop can't wait for the store. Our later writes do, so that the listener hears them.
        self._held.append(listener)
        runtime.lock.run(runtime.keep_alive, None, True)
        stored.outbox.hold_for(partial(weakly(self._admit_held), listener, admit))
        stored.link.wake()

    def join_group(
        self, name: str, callback: Callback, on_joined: OnJoined | None = None
    ) -> Subscription:
        runtime = self._runtime
        check_name("group", name)
        if (other := self._members.get(name)) and other.active:
            raise InvalidCall(f"the group {name!r} already has a callback in this process")
        if runtime.may_write():
            self.let_in(callback, partial(weakly(self._groups.join), name, callback, on_joined))
            self._members[name] = callback
            runtime.start_if_possible()
        return Subscription(runtime.canceller(callback))

    def end(self) -> None:
        """End the streams that will now never be let in."""
        for listener in self._held[:]:
            if isinstance(listener, Inbox):
                listener.end()

    def _admit_held(self, listener: Listener, admit: Callable[[], object]) -> None:
        admit()
        self._held.remove(listener)
        listened = bool(self._held or any(each.active for each in list(self._members.values())))
        self._runtime.lock.run(self._runtime.keep_alive, None, listened)
