"""One run of the rule on what the store holds of a key, or of the feed."""

from typing import Any

from ..._runner.stored.protocols import Case, NewPart, Update
from ..._stores.codec import dumps
from ..._stores.protocols import FAR
from .._board import standing_of
from .._events import Health
from .._feed import FEED, new_feed, step_feed
from .._rules import Transition
from .._settings import Options
from .._state import Watch
from . import layout
from .layout import Common, StoreTimes

FORGOTTEN = "forgotten"
"""The name under which a `forget` is remembered, so that no older write undoes it."""

# The inputs that only the feed takes. Each has one argument.
DECLARE, DECLARE_IF_ABSENT, GREET = "declare", "declare if absent", "greet"

_NEAR_MS = 2000


def visit_key(case: Case, common: Common) -> Update:
    times = StoreTimes(case.time)
    watch, extras = layout.decode(case.known.state) if case.known.head else (None, {})
    stored = _add_part(case, watch, times) if watch else None
    greetings = _greetings(case.key, watch, common.groups[extras.get("told", 0) :])
    change = Transition(case.key, watch, common.options, common.feed, times, times.now)
    removals: dict[str, int] = {}
    for made_us, input in case.inputs:
        if made_us >= case.removals.get(FORGOTTEN, 0):
            change.take(input, *times.when(made_us))
            removals |= {FORGOTTEN: made_us} if input[0] is Transition.forget else {}
    change.finish()
    items = [*greetings, *map(layout.encode_event, change.events)]
    if not change.is_watched:
        gone = dict.fromkeys(case.rows, NewPart(is_logged=False))
        return Update("", FAR, gone, removals, dumps(items) if case.known.head or items else "")
    timeout, late_after = change.spans()
    extras = {"told": len(common.groups)} if change.watch.health is Health.DOWN else {}
    update = _update(case, change.watch, stored, late_after or timeout, extras, items)
    return update._replace(removals=removals)


def visit_feed(case: Case, own: Options) -> Update:
    """`own` are the options to store if there are none, and no input brings any."""
    times, common = StoreTimes(case.time), layout.decode_common(case.known.state)
    stored = _add_part(case, common.feed.watch, times) if common else None
    common = common or Common(own, 0, new_feed(times.now, times.wall_now))
    events, greetings, heard = [], [], []
    for made_us, (call, argument) in case.inputs:
        if call is Transition.heartbeat:
            heard.append(times.when(made_us))
        elif call == GREET and argument not in common.groups:
            common.groups.append(argument)
            greetings += _greetings(FEED, common.feed.watch, [argument])
        elif call == DECLARE and made_us >= common.declared_us:
            events += _declare(common, argument, made_us, times)
    events += step_feed(common.feed, common.options, times, times.now, heard)
    items = [*greetings, *map(layout.encode_event, events)]
    watch, span = common.feed.watch, common.options.feed_timeout
    return _update(case, watch, stored, span, layout.extras_of(common), items)


def _add_part(case: Case, watch: Watch, times: StoreTimes) -> str | None:
    """Complete a watch, and return what the store knows of its heartbeats, if anything."""
    row = case.rows.get(layout.part_name(case.known.head))
    return layout.heartbeats_of(watch) if layout.add_part(watch, row, times.now) else None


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


def _greetings(key: Any, watch: Watch | None, groups: list[str]) -> list[dict[str, Any]]:
    if watch is None or watch.health is not Health.DOWN:
        return []
    return [layout.encode_event(standing_of(key, watch).event, group) for group in groups]


def _update(
    case: Case,
    watch: Watch,
    stored: str | None,
    span: int,
    extras: dict[str, Any],
    items: list[dict[str, Any]],
) -> Update:
    state, name, part = layout.encode(watch, span, extras)
    parts = {other: NewPart(is_logged=False) for other in case.rows if other != name}
    old = case.rows.get(name)
    # Another process may have refreshed the part since we looked, and writing it would undo that
    # heartbeat. So it is left alone if all that is wrong with it is that its timer comes early.
    # When that is due, refreshes miss it, and it can be put off safely.
    if not (old and part.value == stored and case.time.now <= old.deadline <= part.deadline):
        parts[name] = part
    # A part is written without a change of the head, and so without a check for other writers.
    # That mustn't lose a heartbeat to a process that is deciding on an alarm, nor lose the one
    # heartbeat of a night. A note does change the head.
    is_delicate = old and (old.deadline < case.time.now + _NEAR_MS or watch.settings.slots)
    has_note = items or state != case.known.state or (parts and case.inputs and is_delicate)
    return Update(state, FAR, parts, {}, dumps(items) if has_note else "")
