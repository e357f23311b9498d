"""One run of the rule on what the store holds of a key, or of the feed."""

from contextlib import suppress
from typing import Any

from ..._engine.stored_rule import Case, NewPart, Stamped, Update
from ..._stores.codec import UNREADABLE, dumps
from ..._stores.protocols import FAR
from .._board import event_of
from .._events import Health
from .._rules import DECLARE, FEED, HEARTBEAT, WatchChange, new_feed, step_feed
from .._settings import USUAL, Options
from .._state import LONG_AGO, FeedWatch, Instant, Watch
from . import layout
from .layout import PART, Common, StoreTimes

# A call may arrive after a later one from another process. A watch has the times of its heartbeat
# and its failure. The other calls leave their stamps in the store, as removals with these names.
STAMPED: dict[Any, str] = {
    WatchChange.expect: "e",
    WatchChange.snooze: "s",
    WatchChange.forget: "f",
}
FORGOTTEN, EXPECTED = STAMPED[WatchChange.forget], STAMPED[WatchChange.expect]
SNOOZED = STAMPED[WatchChange.snooze]


def overtakers(call: Any) -> tuple[str, ...]:
    """Return the names of the stamps that void a call if they are later than its own."""
    if call is WatchChange.forget:
        return FORGOTTEN, EXPECTED
    return (FORGOTTEN, STAMPED[call]) if call in STAMPED else (FORGOTTEN,)


def _sift(case: Case, inputs: list[Stamped]) -> tuple[list[Stamped], dict[str, int]]:
    """Return the calls that no later one has overtaken, and the stamps that they leave."""
    calls, stamps = [], {}
    for each in inputs:
        call = each.input[0]
        if all(each.made_us >= case.removals.get(name, 0) for name in overtakers(call)):
            calls.append(each)
            if call in STAMPED:
                stamps[STAMPED[call]] = each.made_us
    return calls, stamps


def run_key(case: Case, common: Common, times: StoreTimes, lost: str) -> Update:
    """`lost` is the key's state from before a loss of data, if it has yet to be restored."""
    state = case.known.state
    watch = layout.decode(state) if state else None
    calls, removals = _sift(case, _load(case, watch, times))
    events: list[Any] = []
    if lost:
        with suppress(*UNREADABLE):
            watch, events = _restore_key(case, watch, layout.decode(lost), times)
    change = WatchChange(case.key, watch, common.options, common.feed, times, times.now)
    for made_us, input in calls:
        change.take(input, *times.when(made_us))
    change.finish()
    items = [layout.encode_event(event) for event in (*events, *change.events)]
    if not change.is_watched:
        gone = {n: NewPart(seen_before=row.seen, is_logged=False) for n, row in case.rows.items()}
        return Update("", FAR, gone, removals, dumps(items) if state or items else "", len(items))
    watch = change.watch
    state = layout.encode(watch, watch.shown, common.basis_of(watch))
    return _update(case, state, watch, change.span, items, removals)


def run_feed(case: Case, own: Options, lost: str) -> Update:
    """`own` are the options to store if there are none, and neither `lost` nor an input has any."""
    times, common = StoreTimes(case.time), layout.decode_common(case.known.state)
    inputs = _load(case, common.feed.watch, times) if common else case.inputs
    events, calls = [], []
    if old := layout.decode_common(lost):
        # Each option goes in again with the stamp that it had, so that a later change stands.
        stamped = zip(old.declared_us, old.options._asdict().items(), strict=True)
        again = [Stamped(min(us, case.time.clock_us), (DECLARE, [pair])) for us, pair in stamped]
        inputs = [*again, *inputs]
        if not common:
            common = Common.undeclared(old.options, FeedWatch(old.feed.watch))
            events = _resume(FEED, old.feed.watch, times)
        else:
            _restore_snooze(case, common.feed.watch, old.feed.watch, times)
    common = common or Common.undeclared(own, new_feed(times.now, times.wall_now))
    inputs, removals = _sift(case, inputs)
    for made_us, input in inputs:
        if input[0] == DECLARE:
            events += _declare(common, input[1], made_us, times)
        else:
            calls.append((input, *times.when(made_us)))
    events += step_feed(common.feed, common.options, times, times.now, calls)
    items = [layout.encode_event(event) for event in events]
    state = layout.encode_common(common)
    update = _update(case, state, common.feed.watch, common.options.feed_timeout, items, removals)
    return update._replace(pauses=common.options.pauses)


def _load(case: Case, watch: Watch | None, times: StoreTimes) -> list[Stamped]:
    """Complete a watch, and return its inputs, with any heartbeat that raced with the last write.

    A part that has no head is what such a heartbeat has kept from being forgotten.
    """
    row = case.rows.get(PART)
    seen_ms = layout.add_part(watch, row, times) if watch else row and row.seen
    return [Stamped(times.stamp(seen_ms), HEARTBEAT), *case.inputs] if seen_ms else case.inputs


def _declare(common: Common, changes: Any, made_us: int, times: StoreTimes) -> list[Any]:
    events, options = [], common.options
    for name, value in changes:
        if made_us >= common.declared_us[place := Options._fields.index(name)]:
            options, common.declared_us[place] = options._replace(**{name: value}), made_us
    if bool(options.feed_timeout) != bool(common.options.feed_timeout):
        # A feed that is no longer watched can't stay lost, and one that newly is counts from now.
        if common.feed.watch.health is Health.DOWN:
            now = HEARTBEAT, times.now, times.wall_now
            events = step_feed(common.feed, common.options, times, times.now, [now])
        old, new = common.feed.watch, Watch(times.wall_now, times.wall_now, times.now)
        new.snoozed, new.snoozed_until = old.snoozed, old.snoozed_until
        new.snoozed_from, common.feed.watch = old.snoozed_from, new
    if options.late_after >= options.timeout:  # a shorter timeout has left no room for it
        options = options._replace(late_after=0)
    common.options = options
    return events


def _restore_key(
    case: Case, watch: Watch | None, old: Watch, times: StoreTimes
) -> tuple[Watch | None, list[Any]]:
    """Put back what the store lacks of a key, unless a later call has said otherwise."""
    later = {name for name, made_us in case.removals.items() if times.when(made_us)[1] >= old.began}
    if FORGOTTEN in later:
        return watch, []
    if watch is None:
        return old, _resume(case.key, old, times)
    if watch.settings == USUAL and EXPECTED not in later:  # a heartbeat has brought it back first
        watch.settings, watch.rescheduled = old.settings, old.rescheduled
    _restore_snooze(case, watch, old, times)
    return watch, []


def _restore_snooze(case: Case, watch: Watch, old: Watch, times: StoreTimes) -> None:
    """Give a watch that came back by another way its old snooze, unless it has had one since."""
    if watch.snoozed == LONG_AGO and SNOOZED not in case.removals:
        _carry_snooze(watch, old, times)


def _carry_snooze(watch: Watch, old: Watch, times: StoreTimes) -> None:
    """The old moments are of a time that was lost with the data, so the wall time decides."""
    if old.snoozed_from > times.wall_now:  # the clock was set back, so no one knows what is left
        watch.snoozed, watch.snoozed_until = LONG_AGO, None
    elif old.snoozed_until is not None:
        watch.snoozed_from, watch.snoozed_until = old.snoozed_from, old.snoozed_until
        watch.snoozed = times.now + old.snoozed_until - times.wall_now
    else:
        watch.snoozed = old.snoozed


def _resume(key: Any, watch: Watch, times: StoreTimes) -> list[Any]:
    """Let a restored watch count from now. Return any event that stands, to be logged again.

    Listeners have had a gap, and may have been told of the store as it was without this watch.
    """
    now = watch.heard = times.now
    watch.failed, watch.alarmed = min(watch.failed, now), min(watch.alarmed, now)
    watch.starts = tuple(Instant(now, start.wall) for start in watch.starts)
    _carry_snooze(watch, watch, times)
    return [event] if (event := event_of(key, watch)) else []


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
