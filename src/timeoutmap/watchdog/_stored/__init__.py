"""The watchdog's rule, as a runner on a store wants it."""

import json
from collections.abc import Hashable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from ..._core.durations import MILLISECOND_NS, to_datetime
from ..._core.logger import log
from ..._engine import Input, News
from ..._engine.stored_rule import Case, Change, Known, Stamped, Timer, Update
from ..._stores.codec import UNREADABLE
from ..._stores.protocols import OWN_SPAN, Keys, Row, StoreTime
from .._board import GREETING, Standing, as_news, event_of, history_of
from .._events import Down, FeedLost, Health, Late, Watched
from .._rules import HEARTBEAT, SIGNS_OF_LIFE, WatchChange, new_feed
from .._settings import Options, say_changes
from .._state import PLAIN
from . import layout
from .layout import FEED_KEY, OF_PART, PART, Common, HeadText, StoreTimes
from .run import EXPECTED, FORGOTTEN, SNOOZED, overtakers, run_feed, run_key

KIND = "watchdog"
_PLAIN = str(PLAIN)  # as a state begins
_TOLD_BY = {Late: Health.LATE, Down: Health.DOWN, FeedLost: Health.DOWN}


class StoredWatchdog:
    """An input is a call of `WatchChange` and its arguments, or one of the feed's own.

    If the store loses its data, each key of our old copy has a run that puts back what is missing.
    """

    key_name, shared_key = "key", FEED_KEY
    signs_of_life, beginnings = SIGNS_OF_LIFE, frozenset({WatchChange.fail})
    commuting = frozenset({WatchChange.heartbeat})

    def __init__(self, options: Options, name: str = "") -> None:
        self.options = options  # the store's, once we have seen them
        self._name = name
        self._bases: set[str] = set()  # those that are current, or none until we have seen the feed
        self._last_look: tuple[object, Any] = None, None  # its rows, and `shared_in` of them
        self._lost: dict[str, Known] = {}  # the keys that have yet to be restored
        self.longest_ns = 0  # our own options may only be standing in for the store's

    def encode(self, input: Input) -> Input:
        return input

    def accept(self, key: str, input: Input, made_ns: int) -> Input | None:
        may_have_feed = self.options.feed_timeout or not self._bases
        return HEARTBEAT if may_have_feed and input[0] is WatchChange.heartbeat else None

    def timers(self, key: str, known: Known | None, input: Input) -> list[Timer] | None:
        if known and input[0] is WatchChange.heartbeat and known.state.startswith(_PLAIN):
            seen_ms = 0 if input[1] is None else max(input[1] // MILLISECOND_NS, 1)
            return [(PART, OWN_SPAN, seen_ms)]
        return None

    def note_refreshed(self, key: str, input: Input) -> None:
        pass

    def further_inputs(self, key: str, known: Known) -> list[tuple[int, Input]]:
        return []

    def wants(self, known: Known, inputs: list[Input], due: list[str]) -> tuple[set[str], set[str]]:
        removals = {name for input in inputs for name in overtakers(input[0])}
        if self._lost:
            removals |= {FORGOTTEN, EXPECTED, SNOOZED}
        return {PART}, removals if known.head else {FORGOTTEN, *removals}

    def run(self, case: Case) -> Update:
        lost = self._lost[case.key].state if case.key in self._lost else ""
        if case.key == FEED_KEY:
            return run_feed(case, self.options, lost)
        for _, (call, *details) in case.inputs:
            if call is WatchChange.expect:
                self.longest_ns = max(self.longest_ns, details[0].timeout)
        if case.shared is not self._last_look[0]:  # a batch's keys share one look
            self._last_look = case.shared, self.shared_in(case.shared, case.time)
        common, times = self._last_look[1]
        return run_key(case, common, times, lost)

    def give_up(self, case: Case, farewell: News) -> Update:
        """The key is watched anew, and is down until it is heard. The feed only begins anew."""
        inputs: list[Input] = []
        if case.key != FEED_KEY:
            inputs.append((WatchChange.fail, "its stored state could not be read"))
            with suppress(*UNREADABLE):
                inputs.append((WatchChange.expect, layout.decode(case.known.state).settings))
        stamped = [Stamped(case.time.clock_us, input) for input in inputs]
        return self.run(case._replace(known=Known(), inputs=stamped))

    def describe(
        self, keys: dict[str, Any], store: Keys, copy: dict[str, Known]
    ) -> dict[Any, Watched[Any]]:
        names = [name for text in (FEED_KEY, *keys) for name in (text, text + OF_PART)]
        time, rows, _ = store.look(names, [])
        (common, times), described = self.shared_in(rows, time), {}
        for text, key in keys.items():
            with suppress(*UNREADABLE):  # the key is absent, or its bad row mustn't hide the others
                watch = layout.decode(Known(rows[text].value).state)
                seen_ms = layout.add_part(watch, rows.get(text + OF_PART), times)
                change = WatchChange(key, watch, common.options, common.feed, times, times.now)
                if seen_ms:
                    change.take(HEARTBEAT, *times.when(times.stamp(seen_ms)))
                change.finish()
                described[key] = change.describe()
        return described

    def feed_lost_since(self, store: Keys) -> datetime | None:
        """Return when the feed was lost, if it is, whether or not that is announced."""
        time, rows, _ = store.look([FEED_KEY, FEED_KEY + OF_PART], [])
        common, times = self.shared_in(rows, time)
        lost = common.feed.lost_at(common.options.feed_timeout)
        return to_datetime(times.wall(lost)) if lost <= times.now else None

    def shared_in(self, rows: dict[str, Row], time: StoreTime) -> tuple[Common, StoreTimes]:
        """Return what the keys share, from one look at the store."""
        head, times = rows.get(FEED_KEY), StoreTimes(time)
        if common := head and layout.decode_common(Known(head.value).state):
            layout.add_part(common.feed.watch, rows.get(FEED_KEY + OF_PART), times)
        return common or Common.undeclared(self.options, new_feed(times.now, times.wall_now)), times

    def note_stored(self, key: str, head: str) -> None:
        self._lost.pop(key, None)
        if key == FEED_KEY and (common := layout.decode_common(Known(head).state)):
            # The run was decided on the copy's head, which is where our options are from.
            before, self.options = self.options, common.options
            if changes := say_changes(before, self.options):
                log.warning("The watchdog %r has changed: %s", self._name, changes)

    def tag(self, state: str) -> str:
        return HeadText.split(state).tag

    def counted(self, old_tag: str, new_tag: str, note: str) -> list[str]:
        holds = {"joins": not old_tag, "timeouts": new_tag == Health.DOWN, "removals": not new_tag}
        return [count for count in holds if holds[count]]

    def news(
        self, key: Hashable, note: str, known: Known | None, id: int | None
    ) -> tuple[News, bool]:
        greetings: News = []
        events = []
        for index, item in enumerate(json.loads(note)):
            event, group = layout.decode_event(key, item, id and id + index)
            if group is None:
                events.append(event)
            else:
                greetings.append((event, ((GREETING, group),)))
        news, went_down = as_news(events)
        standing = Standing(key)
        if known:  # every process does this for every change, so it mustn't decode the state
            tag = self.tag(known.state)
            told = _TOLD_BY.get(type(events[-1]), Health.UP) if events else None
            standing = Standing(key, Health(tag) if tag else None, told)
        return [*greetings, *news, (standing, ())], went_down

    def observe(
        self, key: str, change: Change, ended: dict[str, str], news: News
    ) -> tuple[News, bool]:
        return news, self._is_behind(key, change.head)

    def affected(self, keys: dict[str, Known]) -> Iterable[str]:
        if (common := layout.decode_common(keys.get(FEED_KEY, Known()).state)) is None:
            return ()
        self.options = common.options
        self.longest_ns = max(self.longest_ns, common.options.timeout)
        # Each process that starts changes the feed's head, and so does each reminder. Only a
        # change of the bases is worth a search of all keys.
        if self._bases == common.current_bases:
            return ()
        self._bases = common.current_bases
        return [key for key, each in keys.items() if self._is_behind(key, each.head)]

    def held(self, keys: dict[str, Known]) -> Iterable[str]:
        held = [
            key
            for key, each in keys.items()
            if layout.HELD in _basis_in(each.head) or layout.has_snooze_of_format_2(each.head)
        ]
        common = layout.decode_common(keys.get(FEED_KEY, Known()).state)
        is_snoozed = common and common.options.feed_timeout and common.feed.watch.snoozed_until
        return [FEED_KEY, *held] if is_snoozed else held

    def recover(self, before: dict[str, Known], is_lost: bool) -> Iterable[str]:
        self._bases = set()  # so that `affected` searches the new copy
        if is_lost:
            # The feed goes first, since the others are to be decided on its options.
            self._lost = {FEED_KEY: Known()} | self._lost | before
        return list(self._lost)

    def history(self, key: Hashable, known: Known) -> list[Any]:
        watch = layout.decode(known.state)
        self.longest_ns = max(self.longest_ns, watch.settings.timeout)
        return history_of(key, watch)

    def snapshot_detail(self, key: Hashable, known: Known) -> Any:
        return event_of(key, layout.decode(known.state))

    def upgrade(self, text: str) -> Update:
        raise ValueError("format 1 had no watchdogs")

    def after_fork(self) -> None:
        self._lost.clear()

    def _is_behind(self, key: str, head: str) -> bool:
        """Return whether a key was decided on before the options, groups or feed were as now."""
        basis = _basis_in(head) if self._bases and key != FEED_KEY else ""
        return bool(basis) and basis not in self._bases


def _basis_in(head: str) -> str:
    """The tokens come before the `HeadText`, so the basis is the fourth word."""
    return "".join(head.split(" ", 4)[3:4])
