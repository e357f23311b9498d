"""The watchdog's rule, as a runner on a store wants it."""

import json
from collections.abc import Hashable, Iterable
from typing import Any

from ..._core.clock import SystemClock
from ..._runner import Input, News
from ..._runner.stored.protocols import SEPARATOR, Case, Change, Known, Update
from ..._stores.codec import UNREADABLE
from ..._stores.protocols import Row
from .._board import GREETING, as_news, standing_of, went_down
from .._events import Health
from .._feed import new_feed
from .._rules import Transition
from .._settings import Options, Settings
from . import layout
from .layout import FEED_KEY, Common, StoreTimes
from .visit import FORGOTTEN, GREET, visit_feed, visit_key


class StoredWatchdog:
    """An input is a call of `Transition` and its arguments, or one of the feed's own.

    This also remembers what the process has declared, so that it can do so again if the store
    loses its data. Otherwise a key that never reports would be forgotten without a word.
    """

    shared_key = FEED_KEY

    def __init__(self, options: Options) -> None:
        self.options = options  # the store's, once we have seen them
        self.may_have_feed = True  # until the store says otherwise
        self._common: Common | None = None  # as of the last change that we have seen
        self._searched: dict[str, Known] | None = None  # the copy that `affected` last saw
        self._last_look: tuple[object, Any] = None, None  # its rows, and the `Common` in them
        self._expected: dict[str, Settings] = {}
        self._greetings: list[Input] = []
        self._to_heal: set[str] = set()
        self._read_clock = SystemClock().read

    def accept(self, key: str, input: Input, made_ns: int) -> None:
        if input[0] == GREET and input not in self._greetings:
            self._greetings.append(input)

    def commutes(self, input: Input) -> bool:
        return input[0] is Transition.heartbeat

    def timers(self, key: str, known: Known | None, input: Input) -> list[tuple[str, int]] | None:
        if known and input[0] is Transition.heartbeat and input[1] is None:
            name = layout.part_name(known.head)
            if span_ms := layout.span_ms(name):
                return [(name, span_ms)]
        return None

    def note_refreshed(self, key: str, input: Input) -> None:
        pass

    def further_inputs(self, key: str, known: Known) -> list[tuple[int, Input]]:
        if key not in self._to_heal:
            return []
        if key == FEED_KEY:
            return [(self._read_clock(), input) for input in self._greetings]
        # Another process's heartbeat may have brought the key back first, without its settings.
        if key in self._expected and not any(_settings_in(known) or ()):
            return [(self._read_clock(), (Transition.expect, self._expected[key]))]
        return []

    def wants(self, known: Known, inputs: list[Input], due: list[str]) -> tuple[set[str], set[str]]:
        return {layout.part_name(known.head)}, {FORGOTTEN} if inputs else set()

    def run(self, case: Case) -> Update:
        if case.key == FEED_KEY:
            return visit_feed(case, self.options)
        for _, input in case.inputs:
            if input[0] is Transition.expect:
                self._expected[case.key] = input[1]
            elif input[0] is Transition.forget:
                self._expected.pop(case.key, None)
        if case.shared is not self._last_look[0]:  # a batch's keys share one look
            self._last_look = case.shared, self.common_in(case.shared, StoreTimes(case.time))
        return visit_key(case, self._last_look[1])

    def common_in(self, rows: dict[str, Row], times: StoreTimes) -> Common:
        """Return what the keys share, from some rows of the store."""
        if (head := rows.get(FEED_KEY)) and (
            common := layout.decode_common(Known(head.value).state)
        ):
            part = rows.get(FEED_KEY + SEPARATOR + layout.part_name(head.value))
            layout.add_part(common.feed.watch, part, times.now)
            return common
        return Common(self.options, 0, new_feed(times.now, times.wall_now))

    def note_stored(self, key: str, head: str) -> None:
        self._to_heal.discard(key)

    def tag(self, state: str) -> str:
        watch, extras = layout.decode(state)
        return "" if "options" in extras else watch.health.value

    def counted(self, old_tag: str, new_tag: str, note: str) -> list[str]:
        holds = {"joins": not old_tag, "timeouts": new_tag == Health.DOWN, "removals": not new_tag}
        return [count for count in holds if holds[count]]

    def news(
        self, key: Hashable, note: str, known: Known | None, id: int | None
    ) -> tuple[News, bool]:
        news: News = []
        events = []
        for item in json.loads(note):
            event, group = layout.decode_event(key, item)
            if group is None:
                events.append(event)
            news += as_news([event]) if group is None else [(event, ((GREETING, group),))]
        standing = standing_of(key, layout.decode(known.state)[0] if known else None)
        return [*news, (standing, ())], went_down(events)

    def observe(self, key: str, change: Change, news: News) -> tuple[News, bool]:
        if not change.head:
            self._expected.pop(key, None)
        elif key in self._expected and key not in self._to_heal:  # anyone may change its settings
            self._expected[key] = layout.decode(Known(change.head).state)[0].settings
        return news, self._is_behind(change.head)

    def affected(self, keys: dict[str, Known]) -> Iterable[str]:
        if (common := layout.decode_common(keys.get(FEED_KEY, Known()).state)) is None:
            return ()
        before, self._common = self._common, common
        is_new_copy, self._searched = keys is not self._searched, keys
        self.options, self.may_have_feed = common.options, bool(common.options.feed_timeout)
        if before and before.options != common.options:
            return keys
        # Each process that starts changes the feed's head, and so does each reminder. Only a new
        # group or the feed's return is worth a search of all keys.
        was = before and (before.groups, before.feed.restored_at)
        if not is_new_copy and was == (common.groups, common.feed.restored_at):
            return ()
        return [key for key, each in keys.items() if self._is_behind(each.head)]

    def recover(self, before: dict[str, Known]) -> Iterable[str]:
        self._to_heal = {FEED_KEY, *self._expected}
        return list(self._to_heal)

    def history(self, key: Hashable, known: Known) -> list[Any]:
        return [standing_of(key, layout.decode(known.state)[0])]

    def seen_ns(self, known: Known) -> int:
        return layout.decode(known.state)[0].seen or 0

    def upgrade(self, text: str) -> Update:
        raise ValueError("format 1 had no watchdogs")

    def after_fork(self) -> None:
        self._to_heal.clear()

    def _is_behind(self, head: str) -> bool:
        """Return whether a key was decided on before a group joined, or the feed came back."""
        if (common := self._common) is None:
            return False
        if (told := layout.groups_told(head)) is not None:
            return told != len(common.groups)
        return layout.is_held(head) and common.feed.watch.health is not Health.DOWN


def _settings_in(known: Known) -> Settings | None:
    try:
        return layout.decode(known.state)[0].settings
    except UNREADABLE:  # as is the state of a key that isn't there
        return None
