"""A rule's states in a store: inputs are buffered, and reads come from a local copy."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from .._core.errors import StoreUnavailable
from .._core.events import Stats
from .._map.sweeper import check_backlog, too_many_keys
from .._runtime import process
from .._runtime.listeners import Callback, Subscription
from .._runtime.runtime import Runtime
from .._runtime.waiting import Blocking, Waiter, run_to_end
from .._runtime.windows import Gathering
from .._stores.codec import encode_key
from .._stores.protocols import Terms
from ..shared._source import StoreSource
from ..shared._steps import Steps
from ..shared._stored import StoredKeys
from . import Input, Setup, V
from .replica import KnownAt, Replica
from .stored_rule import Known, StoredRule
from .writer import Writer

R = TypeVar("R")


class StoredRunner(Generic[V]):
    """The `RuleRunner` on a store. The `Writer` sends inputs, and the `Replica` answers reads.

    Args:
        kind: The word by which the store tells this rule's maps from others.
        timeout_ns: A heartbeat that waits this long in the outbox would cost a false alarm.
        shortest_ns: The rule's shortest timer, which sets the pace of the polls.
        first: An input for the rule's shared key, which the constructor sends if it can.
        known_at: For a rule whose lines a group can't decode against the copy, which is ahead.
        restate: Returns a note with what stands for a key, if anything, for groups that catch up.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        rule: StoredRule,
        make_view: Callable[[], V],
        setup: Setup,
        *,
        kind: str,
        timeout_ns: int,
        shortest_ns: int,
        first: Input | None = None,
        known_at: KnownAt | None = None,
        restate: Callable[[str, Known], str] = lambda key, known: "",
    ) -> None:
        def make_writer(steps: Steps) -> Writer:
            self._writer = Writer(steps, rule)
            return self._writer

        self._runtime, self._rule, self._restate = runtime, rule, restate
        self._stored = stored = StoredKeys(
            runtime,
            setup.store,
            setup.name,
            Terms(kind, setup.pauses, insists=False),  # only a run of the rule changes `pauses`
            timeout_ns,
            shortest_ns,
            setup.max_keys,
            make_writer,
        )
        self._read_clock = stored.steps.clock.read
        self._replica = replica = Replica(runtime, stored, rule, make_view, setup, known_at)
        self._writer.attach(stored, replica)
        if first:  # unlike a caller's write, this starts nothing, so it needs no event loop
            stored.outbox.add(rule.shared_key, (self._read_clock(), first))
        self._source = StoreSource(runtime, stored, replica, setup.frequency, self._writer.finish)
        stored.link.start()  # a process that only reads needs a current copy too

    @property
    def view(self) -> V:
        return cast(V, self._replica.announcer.view)

    def write(self, key: Hashable, input: Input) -> None:
        runtime, rule, outbox = self._runtime, self._rule, self._stored.outbox
        is_shared = key is None and rule.shared_key  # no caller's key can be `None` then
        text = rule.shared_key if is_shared else encode_key(key, rule.key_name)
        input = rule.encode(input)
        made_ns = self._read_clock()
        view, max_keys = self._replica.announcer.view, self._stored.max_keys
        if not runtime.prepare_write():
            return
        # Only the copy can tell at once whether there is room, so the limit is a rough one.
        if len(view) >= max_keys and input[0] in rule.signs_of_life and not view.is_live(key):
            raise too_many_keys(max_keys)
        if input[0] in rule.beginnings:
            check_backlog(runtime, max_keys)
        outbox.add(text, (made_ns, input))
        # The shared key's comes second, so that it can't reach the store in an earlier batch.
        if for_shared_key := rule.accept(text, input, made_ns):
            outbox.add(rule.shared_key, (made_ns, for_shared_key))

    heartbeat = write

    def is_calm(self) -> bool:
        return False  # there may be no copy yet, which only `read` finds out

    def read(self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        """The copy answers as it is, whichever keys are meant."""
        runtime, link = self._runtime, self._stored.link
        process.notice_fork()
        if not (runtime.closed or link.is_started):  # in a forked child
            link.start()
            if runtime.driver_name != "asyncio":  # a loop can't wait, and has the copy in a moment
                with suppress(StoreUnavailable):
                    run_to_end(self._source.catch_up(Blocking()))
        if not self._replica.exists:
            # `async with` waits for the first copy, which is no help if the store is down.
            is_too_early = runtime.driver_name == "asyncio" and not link.outage.is_logged
            advice = "; enter `async with` before reading" if is_too_early else ""
            raise StoreUnavailable(f"{link.store.label} has not answered yet{advice}")
        return runtime.lock.read(answer)

    def read_state(self, key: Hashable, answer: Callable[[Known | None], R]) -> R:
        text = encode_key(key, self._rule.key_name)
        return self.read(None, lambda: answer(self._replica.keys.get(text)))

    async def look_up(self, keys: list[Any], waiter: Waiter, *, insist: bool) -> dict[Any, Any]:
        by_text = {encode_key(key, self._rule.key_name): key for key in keys}

        def describe() -> dict[Any, Any]:
            if insist:
                self._writer.finish()
            return self._rule.describe(by_text, self._stored.keys, self._replica.keys)

        return await self._stored.ask_as(waiter, describe) if keys else {}

    async def catch_up(self, waiter: Waiter) -> None:
        process.notice_fork()
        await self._source.catch_up(waiter)

    def join_group(
        self,
        name: str,
        callback: Callback,
        *,
        catches_up: bool = False,
        gathering: Gathering | None = None,
    ) -> Subscription:
        standing = partial(self._replica.standing, self._restate) if catches_up else None
        return self._replica.feed.join_group(name, callback, standing, gathering)

    def sweep(self) -> int:
        before = self._replica.announcer.timeouts
        self._runtime.sweep()
        return self._replica.announcer.timeouts - before

    def stats(self) -> Stats:
        return self.read(None, lambda: self._replica.announcer.stats(stalls=0))
