"""One run of the rule on what the store holds of a key, or of the feed."""

from typing import Any

from ..._core.durations import MILLISECOND_NS
from ..._engine.stored_rule import Case, NewPart, Stamped, Update
from ..._stores.codec import dumps
from ..._stores.protocols import FAR
from .._board import standing_of
from .._events import Health
from .._rules import DECLARE, FEED, GREET, HEARTBEAT, WatchChange, new_feed, step_feed
from .._settings import Options
from .._state import Watch
from . import layout
from .layout import PART, Common, HeadText, StoreTimes

# A call may arrive after a later one from another process. A watch has the times of its heartbeat
# and its failure. The other calls leave their stamps in the store, as removals with these names.
STAMPED: dict[Any, str] = {
    WatchChange.expect: "e",
    WatchChange.snooze: "s",
    WatchChange.forget: "f",
}
FORGOTTEN = STAMPED[WatchChange.forget]


def overtakers(call: Any) -> tuple[str, ...]:
    """Return the names of the stamps that void a call if they are later than its own."""
    if call is WatchChange.forget:
        return FORGOTTEN, STAMPED[WatchChange.expect]
    return (FORGOTTEN, STAMPED[call]) if call in STAMPED else (FORGOTTEN,)


def is_overtaken(case: Case, made_us: int, call: Any) -> bool:
    stamps = case.removals
    return bool(stamps) and any(made_us < stamps.get(name, 0) for name in overtakers(call))


def run_key(case: Case, common: Common, times: StoreTimes, alarm_id: int | None) -> Update:
    """`alarm_id` is that of the key's last alarm, if this process has read it in the log."""
    state, items, removals = case.known.state, [], {}
    watch = layout.decode(state) if state else None
    inputs = _load(case, watch, times)
    if watch and watch.health is Health.DOWN:
        groups = common.groups_untold(HeadText.split(state).basis)
        items += _greetings(case.key, watch, groups, alarm_id)
    change = WatchChange(case.key, watch, common.options, common.feed, times, times.now)
    for made_us, input in inputs:
        if not is_overtaken(case, made_us, input[0]):
            change.take(input, *times.when(made_us))
            if name := STAMPED.get(input[0]):
                removals[name] = made_us
    change.finish()
    items += map(layout.encode_event, change.events)
    if not change.is_watched:
        gone = {n: NewPart(seen_before=row.seen, is_logged=False) for n, row in case.rows.items()}
        return Update("", FAR, gone, removals, dumps(items) if state or items else "", len(items))
    watch = change.watch
    state = layout.encode(watch, watch.shown, common.basis_of(watch))
    return _update(case, state, watch, change.span, items, removals)


def run_feed(case: Case, own: Options, alarm_id: int | None) -> Update:
    """`own` are the options to store if there are none, and no input brings any."""
    times, common = StoreTimes(case.time), layout.decode_common(case.known.state)
    inputs = _load(case, common.feed.watch, times) if common else case.inputs
    common = common or Common(own, 0, new_feed(times.now, times.wall_now))
    events, items, heard = [], [], []
    for made_us, (call, argument) in inputs:
        if call is WatchChange.heartbeat:
            heard.append(times.when(made_us))
        elif call == GREET and argument[0] not in common.groups:
            common.groups.update([argument])
            if common.feed.watch.health is Health.DOWN:
                items += _greetings(FEED, common.feed.watch, [argument], alarm_id)
        elif call == DECLARE and made_us >= common.declared_us:
            events += _declare(common, argument, made_us, times)
    events += step_feed(common.feed, common.options, times, times.now, heard)
    items += map(layout.encode_event, events)
    state = layout.encode_common(common)
    return _update(case, state, common.feed.watch, common.options.feed_timeout, items, {})


def _load(case: Case, watch: Watch | None, times: StoreTimes) -> list[Stamped]:
    """Complete a watch, and return its inputs, with any heartbeat that raced with the last write.

    A part that has no head is what such a heartbeat has kept from being forgotten.
    """
    row = case.rows.get(PART)
    seen_ms = layout.add_part(watch, row, times.now) if watch else row and row.seen
    return [Stamped(times.stamp(seen_ms), HEARTBEAT), *case.inputs] if seen_ms else case.inputs


def _declare(common: Common, options: Options, made_us: int, times: StoreTimes) -> list[Any]:
    events = []
    if bool(options.feed_timeout) != bool(common.options.feed_timeout):
        # A feed that is no longer watched can't stay lost, and one that newly is counts from now.
        if common.feed.watch.health is Health.DOWN:
            now = times.now, times.wall_now
            events = step_feed(common.feed, common.options, times, times.now, [now])
        common.feed.watch = Watch(times.wall_now, times.wall_now, times.now)
    common.options, common.declared_us = options, made_us
    return events


def _greetings(
    key: Any, watch: Watch, groups: list[tuple[str, int]], alarm_id: int | None
) -> list[dict[str, Any]]:
    """Tell new groups of an alarm that stands, except those that find it ahead in the log."""
    # The log's ids are above the wall time in microseconds, which gives the least that it can be.
    alarm_id = alarm_id or watch.since // MILLISECOND_NS * 1000 + 1
    names = [name for name, cursor in groups if alarm_id <= cursor]
    return [layout.encode_event(standing_of(key, watch).event, name) for name in names]


def _update(
    case: Case,
    state: str,
    watch: Watch,
    span: int,
    items: list[dict[str, Any]],
    removals: dict[str, int],
) -> Update:
    part = layout.encode_part(watch, span, old := case.rows.get(PART))
    parts = {name: NewPart(is_logged=False) for name in case.rows if name != PART}
    if not old or (old.value, old.deadline) != (part.value, part.deadline):
        parts[PART] = part
    # If the timer is due, another process may be deciding on an alarm, which our call would have
    # prevented. A note changes the head, so that only one of the two decisions is stored.
    is_contested = case.inputs and old and case.time.due_at(old.deadline) <= case.time.now
    has_note = items or state != case.known.state or is_contested
    return Update(state, FAR, parts, removals, dumps(items) if has_note else "", len(items))
