"""A rule's states in a store: inputs are buffered, and reads come from a local copy."""

from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from .._core.durations import SECOND_NS, Duration, nanoseconds
from .._core.errors import StoreUnavailable
from .._core.events import Stats
from .._core.retry import Retry, check_retry
from .._map.sweeper import check_backlog, too_many_keys
from .._runtime import process
from .._runtime.bus import Listener
from .._runtime.runtime import Runtime
from .._runtime.waiting import Blocking, Waiter, run_to_end
from .._stores.codec import UNREADABLE, decode_key, encode_key
from .._stores.log import Line
from .._stores.protocols import Keys, Terms
from .._stores.races import LostRace, persist
from ..shared._admissions import Admissions
from ..shared._groups import Groups
from ..shared._source import StoreSource
from ..shared._steps import Steps
from ..shared._stored import StoredKeys
from .replica import Replica
from .rule import Input, View
from .stored_rule import Change, Known, StoredRule
from .writer import Writer

R = TypeVar("R")

KnownAt = Callable[[Line, Collection[Hashable], Replica, Keys], Known | None]
"""Returns the state against which a group with some topics decodes a line."""


def _as_in_the_copy(line: Line, topics: object, replica: Replica, keys: Keys) -> Known | None:
    return replica.keys.get(line.key)


class Sharing(NamedTuple):
    """The options that a caller gives with a store."""

    store: object
    name: str
    pauses: str
    lease: Duration
    retry: Retry
    frequency: Duration | None
    max_keys: int


class RuleFeed:
    """The `Feed` of a runner: the replica for this process's listeners, and the groups."""

    def __init__(
        self,
        runtime: Runtime[Any],
        stored: StoredKeys,
        rule: StoredRule,
        writer: Writer,
        lease_seconds: float,
        retry: Retry,
        known_at: KnownAt,
    ) -> None:
        self._runtime, self._stored, self._rule, self._writer = runtime, stored, rule, writer
        self._replica = replica = writer.replica

        def decode(line: Line, topics: Collection[Hashable]) -> list[Any]:
            try:
                note = Change.decode(line.value).note
                known = known_at(line, topics, replica, stored.keys)
                news = rule.news(decode_key(line.key), note, known, line.id)[0] if note else []
            except UNREADABLE as error:
                stored.report_unreadable(line.id or line.key, error)
                return []
            withheld = replica.withheld.get(line.id or 0, ())
            return [
                None if (event, heard) in withheld else event
                for event, heard in news
                if any(topic in topics for topic in heard)
            ]

        self._groups = Groups(runtime, stored, lease_seconds, decode, retry)
        self.admissions = Admissions(runtime, stored, self._groups)
        self.keep_leases, self.release = self._groups.keep_leases, self._groups.release
        self.end = self.admissions.end

    def open(self) -> None:
        if not self._replica.exists:
            self.follow(None)
        self._stored.adopt_terms()

    def listen(self, listener: Listener) -> None:
        self._runtime.lock.run(self._replica.admit, listener)

    def follow(self, end: int | None) -> bool:
        return self._replica.follow(end, self.meanwhile)

    def finish_sending(self) -> None:
        def send_again() -> None:
            self._writer.is_behind = False
            self._stored.send()
            if self._writer.is_behind and not self._stored.full:
                raise LostRace("another process keeps changing the same keys first")

        if self._writer.is_behind:
            persist(send_again)

    def tend(self, end: int, eager: bool) -> bool:
        # Only the replica finds out which events this process skips, so no group may pass it.
        return self._groups.tend(min(end, self._replica.cursor), eager)

    def has_work(self) -> bool:
        return bool(self._replica.to_visit)

    def meanwhile(self) -> None:
        self._stored.send(is_nested=True)
        self.keep_leases()

    def after_fork(self) -> None:
        self._replica.to_visit.clear()
        self._replica.is_moving = False
        self._groups.after_fork()
        self._rule.after_fork()


class StoredRunner:
    def __init__(
        self,
        runtime: Runtime[Any],
        make_rule: Callable[[Steps], StoredRule],
        view: Callable[[], View],
        sharing: Sharing,
        kind: str,
        key_name: str,
        timeout_ns: int,
        shortest_ns: int,
        first_write: tuple[str, Input] | None = None,
        known_at: KnownAt = _as_in_the_copy,
    ) -> None:
        def make_writer(steps: Steps) -> Writer:
            self._rule = make_rule(steps)
            self._writer = Writer(steps, self._rule)
            return self._writer

        lease_seconds, retry = nanoseconds("lease", sharing.lease) / SECOND_NS, sharing.retry
        terms = Terms(kind, sharing.pauses)
        check_retry(retry)
        self._runtime, self._key_name = runtime, key_name
        self._stored = stored = StoredKeys(
            runtime,
            sharing.store,
            sharing.name,
            terms,
            timeout_ns,
            shortest_ns,
            sharing.max_keys,
            make_writer,
        )
        self._read_clock = stored.steps.clock.read
        self._replica = self._writer.replica = Replica(runtime, stored, self._rule, view)
        self._writer.keep_up = stored.keep_up
        self._feed = feed = RuleFeed(
            runtime, stored, self._rule, self._writer, lease_seconds, retry, known_at
        )
        self.join_group = feed.admissions.join_group
        self._source = StoreSource(runtime, stored, feed, sharing.frequency, lease_seconds / 8)
        if first_write:
            self.write_unstarted(*first_write)
        stored.link.start()  # a process that only reads needs a current copy too

    @property
    def view(self) -> View:
        return self._replica.announcer.view

    def check_room(self, key: Hashable) -> None:
        """Raise `MapFull` unless a key is live, or may become so, as far as the copy tells."""
        view, max_keys = self._replica.announcer.view, self._stored.max_keys
        if len(view) >= max_keys and not view.is_live(key) and not self._runtime.closed:
            raise too_many_keys(max_keys)

    def write_unstarted(self, text: str, input: Input) -> None:
        """Buffer an input of the rule's own. This starts nothing, so it needs no event loop."""
        if not self._runtime.closed:
            self._stored.outbox.add(text, (made_ns := self._read_clock(), input))
            self._rule.accept(text, input, made_ns)

    def write(self, text: str, input: Input, begins_something: bool = False) -> None:
        made_ns = self._read_clock()
        if self._runtime.prepare_write():
            if begins_something:
                check_backlog(self._runtime, self._stored.max_keys)
            self._stored.outbox.add(text, (made_ns, input))
            self._rule.accept(text, input, made_ns)

    def read(self, answer: Callable[[], R]) -> R:
        """Return the answer to a question about the copy."""
        runtime, link = self._runtime, self._stored.link
        process.notice_fork()
        if not (runtime.closed or link.is_started):  # in a forked child
            link.start()
            if runtime.driver_name != "asyncio":  # a loop can't wait, and has the copy in a moment
                with suppress(StoreUnavailable):
                    run_to_end(self._source.catch_up(Blocking()))
        if not self._replica.exists:
            advice = "; enter `async with` before reading" * (runtime.driver_name == "asyncio")
            raise StoreUnavailable(f"{link.store.label} has not answered yet{advice}")
        return runtime.lock.read(answer)

    def read_known(self, key: Hashable, answer: Callable[[Known | None], R]) -> R:
        text = encode_key(key, self._key_name)
        return self.read(lambda: answer(self._replica.keys.get(text)))

    async def ask(
        self, question: Callable[[Keys, dict[str, Known]], R], waiter: Waiter, insist: bool = True
    ) -> R:
        """Put a question to the store itself, after our buffered writes. It also gets the copy.

        Unless we `insist`, it doesn't wait for writes that keep losing a race.
        """

        def call() -> R:
            if insist:
                self._feed.finish_sending()
            return question(self._stored.keys, self._replica.keys)

        return await self._stored.ask_as(waiter, call)

    async def catch_up(self, waiter: Waiter) -> None:
        """Fire the timers that are due, and bring the copy up to date."""
        process.notice_fork()
        await self._source.catch_up(waiter)

    def sweep(self) -> int:
        before = self._replica.announcer.timeouts
        self._runtime.sweep()
        return self._replica.announcer.timeouts - before

    def stats(self) -> Stats:
        return self.read(lambda: self._replica.announcer.stats(stalls=0))
