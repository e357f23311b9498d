"""The rules of presence, as a runner on a store wants them."""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import astuple, replace
from itertools import islice
from typing import Any

from ..._core.durations import MILLISECOND_NS, to_datetime
from ..._engine import Input, News
from ..._engine.stored_rule import SEPARATOR, Case, Change, Known, Stamped, Update
from ..._stores.codec import decode_key, dumps, encode_key
from ..._stores.protocols import FAR, Keys
from ...shared._steps import milliseconds
from .._events import Contact, DeviceTimedOut, RoomEvent, Status, of_user, rooms_among
from .._rules import SIGNS_OF_LIFE, Person, Timing, Transition
from . import layout
from .healing import Healer
from .layout import IDLE, INFO, Head, Note, device_name, removal_of, stored_device_name, typing_name
from .update import REPLAY, Edits, Intake, device_in, is_sign

_BIG = 64  # a person with more parts than this is kept from one run to the next
_MOST_KEPT = 1000
_DEVICES_ASKED = 8  # for the last heartbeat of a user who becomes idle


def encode_name(name: Hashable) -> str | None:
    return None if name is None else encode_key(name, "room or device")


class StoredPresence:
    """An input is a method of `Transition` and its arguments, with rooms and devices encoded."""

    key_name, shared_key = "user", ""
    signs_of_life = SIGNS_OF_LIFE
    beginnings = (SIGNS_OF_LIFE | {Transition.set_info}) - {Transition.heartbeat}
    commuting = frozenset({Transition.heartbeat, Transition.activity, Transition.typing})

    def __init__(self, timing_ns: Timing, read_clock: Callable[[], int]) -> None:
        self._timing = Timing(*(span and milliseconds(span) for span in astuple(timing_ns)))
        self._read_clock, self.longest_ns = read_clock, timing_ns.timeout
        self._healer = Healer(timing_ns.timeout)
        self.accept, self.after_fork = self._healer.note_call, self._healer.after_fork
        self.recover, self.history = self._healer.note_gap, layout.history
        # Building a person afresh for each call would be quadratic in their rooms and devices. So
        # the big ones are kept, each with the head that it stands for once that has been stored.
        self._kept: dict[str, tuple[str | None, Person]] = {}

    def encode(self, input: Input) -> Input:
        call = input[0]
        if call is Transition.heartbeat:
            return call, encode_name(input[1]), input[2]
        if call is Transition.disconnect:
            return call, encode_name(input[1]), input[2] and milliseconds(input[2])
        return input if call is Transition.set_info else (call, *map(encode_name, input[1:]))

    def timers(self, key: str, known: Known | None, input: Input) -> list[tuple[str, int]] | None:
        call, timing = input[0], self._timing
        if call is Transition.heartbeat:
            return [(device_name(input[1], input[2]), timing.timeout)]
        if not is_sign(input):
            return [] if call is Transition.set_info else None
        device = device_in(input)
        if call is Transition.join:  # it may be a reconnect, which wakes no one
            names = [device_name(device), device_name(device, away=True)] if known else []
            return [(name, timing.timeout) for name in names]
        timers = [(IDLE, timing.away_after or FAR // 2)]
        if call is Transition.typing:
            timers.append((typing_name(input[1]), timing.typing_for))
            if device is None and known and not stored_device_name(known, None):
                return timers  # the user has named devices, and this adds no unnamed one
        return [*timers, (device_name(device), timing.timeout)]

    def note_refreshed(self, key: str, input: Input) -> None:
        self._healer.note_refreshed(key, device_in(input))

    def further_inputs(self, key: str, known: Known) -> list[tuple[int, Input]]:
        return self._healer.replay(key, self._read_clock())

    def wants(self, known: Known, inputs: list[Input], due: list[str]) -> tuple[set[str], set[str]]:
        parts, removals = {IDLE}, set[str]()
        if IDLE in due:  # for the `last_seen` of the event
            parts.update(islice(layout.devices_in(known), _DEVICES_ASKED))
        for input in (each[2] if each[0] is REPLAY else each for each in inputs):
            call = input[0]
            if is_sign(input) or call is Transition.disconnect:
                device = device_in(input)
                parts.add(stored_device_name(known, device) or IDLE)
                removals.add(device_name(device))
            if call in (Transition.join, Transition.hold, Transition.leave):
                removals |= {layout.hold_name(input[1], input[2]), removal_of(input[1], None)}
            elif call in (Transition.typing, Transition.stop_typing):
                parts.add(typing_name(input[1]))
                removals |= {typing_name(input[1]), removal_of(input[1], None)}
        return parts & known.parts.keys(), removals

    def run(self, case: Case) -> Update:
        head, person = self._kept.pop(case.key, (None, None))
        if person is None or head != case.known.head:
            person = layout.as_person(case.known)
        inputs = [
            Stamped(*each.input[1:]) if each.input[0] is REPLAY else each for each in case.inputs
        ]
        case = case._replace(inputs=inputs)
        intake = Intake(case, person, self._timing)
        intake.run()
        update = Edits(case, intake.change, intake.ledger, self._timing).as_update()
        self._healer.note_run(case, intake.change, intake.ledger, self._read_clock())
        if len(case.known.parts) > _BIG:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            self._kept[case.key] = None, person
        return update

    def give_up(self, case: Case, farewell: News) -> Update:
        """The user goes offline, and is forgotten until their next sign of life."""
        news = [
            (replace(event, room=encode_name(event.room)), topics)
            if isinstance(event, RoomEvent)
            else (event, of_user(None, map(encode_name, rooms_among(topics))))
            for event, topics in farewell
        ]
        gone = [layout.device_of(name) for name in layout.devices_in(case.known)]
        note = Note(layout.encode_news(news, Person()), False, gone, {})
        return Update("", FAR, {}, {}, dumps(note))

    def note_stored(self, key: str, head: str) -> None:
        self._healer.note_healed(key)
        if head and key in self._kept:
            self._kept[key] = head, self._kept[key][1]

    def tag(self, state: str) -> str:
        head = Head.decode(state)
        return "" if head.seen is None else head.status

    def counted(self, old_tag: str, new_tag: str, note: str) -> list[str]:
        was_present, is_present = (tag not in ("", Status.OFFLINE) for tag in (old_tag, new_tag))
        if was_present and not is_present:
            return ["timeouts" if note and Note.decode(note).timed_out else "removals"]
        return ["joins"] if is_present and not was_present else []

    def news(
        self, key: Hashable, note: str, known: Known | None, id: int | None
    ) -> tuple[News, bool]:
        decoded = Note.decode(note)
        return layout.decode_news(key, decoded.items, known), decoded.timed_out

    def observe(
        self, key: str, change: Change, ended: dict[str, str], news: News
    ) -> tuple[News, bool]:
        if not self._healer.knows(key):
            return news, False
        note, now_ns = Note.decode(change.note), self._read_clock()
        if not (wronged := self._healer.note_line(key, change.parts, ended, note, now_ns)):
            return news, False
        return [
            (event, topics)
            for event, topics in news
            if not (isinstance(event, DeviceTimedOut) and encode_name(event.device) in wronged)
        ], True

    def held(self, keys: dict[str, Known]) -> Iterable[str]:
        return ()

    def affected(self, keys: dict[str, Known]) -> Iterable[str]:
        return ()

    def snapshot_detail(self, key: Hashable, known: Known) -> int:
        """Return the wall time of the last sign of life that the head knows of."""
        return (Head.decode(known.state).seen or 0) * MILLISECOND_NS

    def upgrade(self, text: str) -> Update:
        return layout.from_format_1(text, self._timing.away_after, self._timing.remember)

    def describe(self, keys: dict[str, Any], store: Keys, copy: dict[str, Known]) -> dict[Any, Any]:
        parts = [
            user + SEPARATOR + name
            for user in keys
            for name in (INFO, IDLE, *layout.devices_in(copy.get(user)))
        ]
        rows = store.look([*keys, *parts], []).rows
        seen: dict[str, int] = {}  # a heartbeat changes only a part, so the head's time may be old
        for row_key, row in rows.items():
            user, _, name = row_key.partition(SEPARATOR)
            if name[:1] in (layout.DEVICE, IDLE):
                seen[user] = max(seen.get(user, 0), row.seen)
        contacts = {}
        for user, key in keys.items():
            own, info_row = rows.get(user), rows.get(user + SEPARATOR + INFO)
            head = layout.head_in(own.value if own else "")
            seen_ms = max(seen.get(user, 0), head.seen or 0)
            last_seen = to_datetime(seen_ms * MILLISECOND_NS) if seen_ms else None
            text = layout.split_value(info_row.value)[1] if info_row else ""
            info = json.loads(text) if text else None
            contacts[key] = Contact(Status(head.status), last_seen, info)
        return contacts


def devices_of(known: Known | None) -> set[Any]:
    return {each and decode_key(each) for each in map(layout.device_of, layout.devices_in(known))}
