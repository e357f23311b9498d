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
    times, row = StoreTimes(case.time), case.rows.get(layout.part_name(case.known.head))
    watch, extras = layout.decode(case.known.state, row) if row else (None, {})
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
    update = _update(case, change.watch, late_after or timeout, extras, items)
    return update._replace(removals=removals)


def visit_feed(case: Case, own: Options) -> Update:
    """`own` are the options to store if there are none, and no input brings any."""
    times, row = StoreTimes(case.time), case.rows.get(layout.part_name(case.known.head))
    fresh = Common(own, 0, new_feed(times.now, times.wall_now))
    common = layout.decode_common(case.known.state, row) if row else fresh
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
    update = _update(case, watch, span, layout.extras_of(common), items)
    # The note has every process look for keys that a group's greeting has yet to reach.
    is_greeting = any(each.input[0] == GREET for each in case.inputs)
    return update._replace(note=dumps(items)) if is_greeting else update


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
    case: Case, watch: Watch, span: int, extras: dict[str, Any], items: list[dict[str, Any]]
) -> Update:
    state, name, part = layout.encode(watch, span, extras)
    parts = {other: NewPart(is_logged=False) for other in case.rows if other != name}
    old = case.rows.get(name)
    if not old or (old.value, old.deadline) != (part.value, part.deadline):
        parts[name] = part
    # A part is written without a change of the head, and so without a check for other writers.
    # That mustn't lose a heartbeat to a process that is deciding on an alarm, nor lose the one
    # heartbeat of a night. A note does change the head.
    is_delicate = old and (old.deadline < case.time.now + _NEAR_MS or watch.settings.slots)
    has_note = items or state != case.known.state or (parts and case.inputs and is_delicate)
    return Update(state, FAR, parts, {}, dumps(items) if has_note else "")
