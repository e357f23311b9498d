"""A watchdog's keys in a store."""

from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, cast

from ..._core.durations import to_datetime
from ..._runner import Input
from ..._runner.stored import Sharing, StoredRunner
from ..._runner.stored.protocols import SEPARATOR, Known
from ..._runtime.bus import Callback, Subscription
from ..._runtime.runtime import Runtime
from ..._runtime.waiting import Waiter
from ..._stores.codec import UNREADABLE, encode_key
from ..._stores.protocols import BATCH, Keys
from .._board import GREETING, Board
from .._events import Health, Watched
from .._feed import HEARTBEAT
from .._rules import Transition
from .._settings import Options
from . import layout
from .layout import FEED_KEY, StoreTimes
from .rule import StoredWatchdog
from .visit import DECLARE, DECLARE_IF_ABSENT, GREET

KIND = "watchdog"


class InStore:
    """Unless it `declares` them, its options count only if the store has none."""

    def __init__(
        self, runtime: Runtime[Any], options: Options, sharing: Sharing, declares: bool
    ) -> None:
        self._rule = rule = StoredWatchdog(options)
        first = FEED_KEY, ((DECLARE, options) if declares else (DECLARE_IF_ABSENT, None))
        self._runner = runner = StoredRunner(
            runtime, lambda _: rule, Board, sharing, KIND, "key", options.shortest, first
        )
        self._declared = options if declares else None
        self._has_own_feed = bool(options.feed_timeout)
        self.sweep, self.stats = runner.sweep, runner.stats

    @property
    def options(self) -> Options:
        return self._declared or self._rule.options

    def heartbeat(self, key: Hashable, seen_at: int | None, _: None) -> None:
        write = self._runner.write_encoded
        write(encode_key(key), HEARTBEAT if seen_at is None else (Transition.heartbeat, seen_at))
        # The feed comes second, so that its return can't release an alarm for this very key.
        if self._has_own_feed or self._rule.may_have_feed:
            write(FEED_KEY, HEARTBEAT)

    def write(self, key: Hashable, input: Input) -> None:
        self._runner.write(key, input, begins_something=input[0] is Transition.fail)

    async def get(self, key: Hashable, waiter: Waiter) -> Watched[Any] | None:
        return (await self._describe([key], waiter)).get(key)

    async def watched(self, health: Health | None, waiter: Waiter) -> dict[Any, Watched[Any]]:
        runner, found = self._runner, dict[Any, Watched[Any]]()
        await runner.catch_up(waiter)
        keys = runner.read(lambda: cast(Board, runner.view).keys(health))
        for start in range(0, len(keys), BATCH):
            found |= await self._describe(keys[start : start + BATCH], waiter)
        return {key: each for key, each in found.items() if health in (None, each.health)}

    def counts(self) -> dict[Health, int]:
        return self._runner.read(lambda: cast(Board, self._runner.view).counts())

    def join_group(self, name: str, callback: Callback) -> Subscription:
        subscription = self._runner.join_group(name, callback)
        if (GREETING, name) in callback.topics:
            self._runner.write_unstarted(FEED_KEY, (GREET, name))
        return subscription

    async def _describe(self, keys: list[Hashable], waiter: Waiter) -> dict[Any, Watched[Any]]:
        texts = {encode_key(key): key for key in keys}
        return await self._runner.ask(partial(read_watched, self._rule, texts), waiter)


def read_watched(
    rule: StoredWatchdog, wanted: dict[str, Any], store: Keys, guesses: dict[str, Known]
) -> dict[Any, Watched[Any]]:
    """Return how some keys, given by their stored text, stand at this moment. Change nothing."""
    heads = {text: each.head for text in (FEED_KEY, *wanted) if (each := guesses.get(text))}
    described: dict[Any, Watched[Any]] = {}
    while wanted:  # a part's name is in its head, so a wrong guess of the head costs another look
        parts = {t: t + SEPARATOR + layout.part_name(heads.get(t, "")) for t in (FEED_KEY, *wanted)}
        time, rows, _ = store.look([*parts, *parts.values()], [])
        heads, times = {text: rows[text].value for text in parts if text in rows}, StoreTimes(time)
        missed = {t for t in heads if parts[t] != t + SEPARATOR + layout.part_name(heads[t])}
        if FEED_KEY in missed:
            continue
        common = rule.common_in(rows, times)
        for text, key in wanted.items():
            if text in heads and text not in missed:
                with suppress(*UNREADABLE):  # one bad row mustn't hide the other keys
                    watch, _ = layout.decode(Known(heads[text]).state)
                    layout.add_part(watch, rows.get(parts[text]), times.now)
                    change = Transition(key, watch, common.options, common.feed, times, times.now)
                    change.finish()
                    described[key] = change.describe()
        wanted = {text: key for text, key in wanted.items() if text in missed}
    return described


def read_feed_lost(rule: StoredWatchdog, store: Keys) -> datetime | None:
    """Return when the feed was lost, if it is, whether or not that is announced. Change nothing."""
    head = ""
    while True:  # as above, the part's name is known only from the head
        part = FEED_KEY + SEPARATOR + layout.part_name(head)
        time, rows, _ = store.look([FEED_KEY, part], [])
        guess, head = head, rows[FEED_KEY].value if FEED_KEY in rows else ""
        if layout.part_name(guess) == layout.part_name(head):
            break
    common = rule.common_in(rows, times := StoreTimes(time))
    lost = common.feed.lost_at(common.options.feed_timeout)
    return to_datetime(times.wall(lost)) if lost <= times.now else None
