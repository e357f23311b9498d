"""A watchdog's keys in a store."""

from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, cast

from ..._core.durations import to_datetime
from ..._engine import Input
from ..._engine.stored import Sharing, StoredRunner
from ..._engine.stored_rule import Known
from ..._runtime.bus import Callback, Subscription
from ..._runtime.runtime import Runtime
from ..._runtime.waiting import Waiter, weakly
from ..._stores.codec import UNREADABLE, encode_key
from ..._stores.protocols import BATCH, Keys
from .._board import GREETING, Board
from .._events import Health, Watched
from .._feed import HEARTBEAT
from .._rules import Transition
from .._settings import Options
from . import layout
from .layout import FEED_KEY, OF_PART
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
            runtime,
            lambda _: rule,
            Board,
            sharing,
            KIND,
            "key",
            options.shortest,  # a lost feed or a late key is an alarm too
            options.shortest,
            first,
        )
        self._declared = options if declares else None
        self._has_own_feed = bool(options.feed_timeout)
        self.sweep, self.stats = runner.sweep, runner.stats

    @property
    def options(self) -> Options:
        return self._declared or self._rule.options

    def heartbeat(self, key: Hashable, seen_at: int | None, _: None) -> None:
        text, write = encode_key(key), self._runner.write
        self._runner.check_room(key)
        write(text, HEARTBEAT if seen_at is None else (Transition.heartbeat, seen_at))
        # The feed comes second, so that its return can't reach the store in an earlier batch.
        if self._has_own_feed or self._rule.may_have_feed:
            write(FEED_KEY, HEARTBEAT)

    def write(self, key: Hashable, input: Input) -> None:
        text = encode_key(key)
        if input[0] in (Transition.expect, Transition.fail):
            self._runner.check_room(key)
        self._runner.write(text, input, begins_something=input[0] is Transition.fail)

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
        greet = partial(weakly(self._greet), name) if (GREETING, name) in callback.topics else None
        return self._runner.join_group(name, callback, greet)

    def _greet(self, group: str, cursor: int) -> None:
        self._runner.write_unstarted(FEED_KEY, (GREET, (group, cursor)))

    async def _describe(self, keys: list[Hashable], waiter: Waiter) -> dict[Any, Watched[Any]]:
        texts = {encode_key(key): key for key in keys}
        return await self._runner.ask(lambda keys, _: read_watched(self._rule, texts, keys), waiter)


def read_watched(
    rule: StoredWatchdog, wanted: dict[str, Any], store: Keys
) -> dict[Any, Watched[Any]]:
    """Return how some keys, given by their stored text, stand at this moment. Change nothing."""
    names = [name for text in (FEED_KEY, *wanted) for name in (text, text + OF_PART)]
    time, rows, _ = store.look(names, [])
    (common, times), described = rule.shared_in(rows, time), {}
    for text, key in wanted.items():
        with suppress(*UNREADABLE):  # the key is absent, or its bad row mustn't hide the others
            watch = layout.decode(Known(rows[text].value).state)
            seen_ms = layout.add_part(watch, rows.get(text + OF_PART), times.now)
            change = Transition(key, watch, common.options, common.feed, times, times.now)
            if seen_ms:
                change.take(HEARTBEAT, *times.when(times.stamp(seen_ms)))
            change.finish()
            described[key] = change.describe()
    return described


def read_feed_lost(rule: StoredWatchdog, store: Keys) -> datetime | None:
    """Return when the feed was lost, if it is, whether or not that is announced. Change nothing."""
    time, rows, _ = store.look([FEED_KEY, FEED_KEY + OF_PART], [])
    common, times = rule.shared_in(rows, time)
    lost = common.feed.lost_at(common.options.feed_timeout)
    return to_datetime(times.wall(lost)) if lost <= times.now else None
