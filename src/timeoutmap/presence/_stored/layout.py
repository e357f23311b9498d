"""A person in a store: the head, the parts, and the news in the log.

Rooms and devices stay encoded throughout. The unnamed device is `None`, and in a name, nothing.

| Part's name | Value | Deadline |
| `d`, a flag, the device | the stamp of its last change | when it goes |
| `a` | `1` | when the user becomes idle. It is gone while they are. |
| `t`, the room | a stamp | when typing stops |
| `m`, the room, the separator, the holder | the stamp of the `join` | none |
| `i` | a stamp, a space, the info | none |

A device's flag is in its name, so that a refresh finds only a device that says what it said before.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ..._core.durations import MILLISECOND_NS
from ..._engine import News
from ..._engine.replica import Replica
from ..._engine.stored_rule import SEPARATOR, Change, Known, NewPart, Update
from ..._stores.codec import UNREADABLE, decode_key, dumps
from ..._stores.log import Line, ignore, lines
from ..._stores.protocols import FAR, REMEMBERED_MS, Keys
from .._events import (
    ALL,
    ROOM,
    TIMEOUTS,
    DeviceTimedOut,
    InfoChanged,
    MemberJoined,
    MemberLeft,
    Status,
    StatusChanged,
    TypingStarted,
    TypingStopped,
    in_room,
    of_user,
    rooms_among,
    status_changed,
)
from .._rules import Person, plus

DEVICE, IDLE, TYPING, HOLD, INFO = "d", "a", "t", "m", "i"
_LEAVE = "l"  # no part, but the removal of all the holds of a room
FLAGS = "+acb"  # plain; away; closing; both

_ROOMS_LOGGED = 32
_ROOM_EVENTS = {"L": MemberLeft, "T": TypingStarted, "E": TypingStopped}
_LETTERS: dict[type, str] = {kind: letter for letter, kind in _ROOM_EVENTS.items()}


class Head(NamedTuple):
    status: str = "offline"
    seen: int | None = None  # in wall time; a device's row may have a later one
    until: int = 0  # when `seen` is forgotten, if the user is offline
    remember: int = 0
    info_until: int = 0
    keep_until: int = 0  # a writer that has missed a removal must find the head changed
    # The parts of a few named devices. Whoever has no copy of the user can read their times.
    devices: Sequence[str] = ()

    @classmethod
    def decode(cls, state: str) -> "Head":
        return cls(*json.loads(state)) if state else cls()


class Note(NamedTuple):
    """What a line of the log says beside the head and the parts."""

    items: list[list[Any]]  # the news
    timed_out: bool
    gone: list[Any]  # the devices that went, even if they came back in the same change
    leaves: dict[str, int]  # the removals of memberships, with their stamps

    @classmethod
    def decode(cls, text: str) -> "Note":
        return cls(*json.loads(text))

    def silent_devices(self) -> set[Any]:
        return {item[1] for item in self.items if item[0] == "D"}

    def moves(self) -> list[tuple[Any, bool]]:
        """Return each room that the user entered or left, and whether they entered it."""
        return [(item[1], item[0] == "J") for item in self.items if item[0] in "JL"]

    def statuses(self) -> list[tuple[str, int]]:
        """Return each new status, with the wall time of the last sign of life before it."""
        return [(item[1], item[3]) for item in self.items if item[0] == "S"]

    def omits_rooms(self) -> bool:
        """Return whether only a copy of the user can tell which rooms hear some of the news."""
        return any(item[0] in "SI" and isinstance(item[-1], dict) for item in self.items)

    def went_offline_from(self) -> str | None:
        """Return the status that the user had before this change took them offline, if it did."""
        return next((item[2] for item in self.items if item[:2] == ["S", Status.OFFLINE]), None)


def head_in(text: str) -> Head:
    """Return the head in a user's own row, of either format."""
    if text.startswith("{"):
        old = json.loads(text)
        return Head(old["status"], old["seen"])
    return Head.decode(Known(text).state)


def device_name(device: Any, away: bool = False, closing: bool = False) -> str:
    return f"{DEVICE}{FLAGS[away + 2 * closing]}{device or ''}"


def device_names(device: Any) -> list[str]:
    return [f"{DEVICE}{flag}{device or ''}" for flag in FLAGS]


def stored_device_name(known: Known, device: Any) -> str | None:
    return next(filter(known.parts.__contains__, device_names(device)), None)


def device_of(name: str) -> Any:
    return name[2:] or None


def flags_of(name: str) -> tuple[bool, bool]:
    """Return whether a device's name says that it is away, and whether it is closing."""
    closing, away = divmod(FLAGS.index(name[1]), 2)
    return bool(away), bool(closing)


def typing_name(room: Any) -> str:
    return f"{TYPING}{room}"


def hold_name(room: Any, holder: Any) -> str:
    return f"{HOLD}{room}{SEPARATOR}{holder or ''}"


def removal_of(room: Any, holder: Any) -> str:
    """Return the name under which a `leave` is remembered. Without a holder, it ends all holds."""
    return f"{_LEAVE}{room}" if holder is None else hold_name(room, holder)


def hold_of(name: str) -> tuple[Any, Any]:
    """Return the room and the holder in the name of a hold, or of its removal."""
    room, _, holder = name[1:].partition(SEPARATOR)
    return room, holder or None


def holds_in(names: Iterable[str]) -> Iterator[tuple[Any, Any]]:
    return (hold_of(name) for name in names if name[0] == HOLD)


def leaves_in(removals: dict[str, int]) -> dict[str, int]:
    return {name: made_us for name, made_us in removals.items() if name[0] in (_LEAVE, HOLD)}


def split_value(value: str) -> tuple[int, str]:
    """Return a part's stamp, and any info that follows it."""
    stamp, _, info = value.partition(" ")
    return int(stamp), info


def devices_in(known: Known | None) -> Iterator[str]:
    return (name for name in (known.parts if known else ()) if name[0] == DEVICE)


def as_person(known: Known) -> Person:
    """Return a person none of whose parts' timers will fire, since only the store knows when."""
    head = Head.decode(known.state)
    person = Person(Status(head.status), head.seen, head.until, head.remember)
    person.info_until = head.info_until
    for name, value in known.parts.items():
        if name[0] == HOLD:
            person.add_hold(*hold_of(name))
        elif name[0] == DEVICE:
            device, (away, closing) = device_of(name), flags_of(name)
            person.devices.start(device, FAR)
            person.away = plus(person.away, device) if away else person.away
            person.closing = plus(person.closing, device) if closing else person.closing
        elif name[0] == TYPING:
            person.typing.start(name[1:], FAR)
        elif name == INFO:
            person.info = split_value(value)[1]
    if person.devices:
        person.until = FAR if IDLE in known.parts else 0
    return person


def history(user: Hashable, known: Known) -> list[Any]:
    status, events = Status(Head.decode(known.state).status), list[Any]()
    if status is not Status.OFFLINE:
        events.append(StatusChanged(user, status, Status.OFFLINE))
    for name, value in known.parts.items():
        if name[0] == HOLD:
            events.append(MemberJoined(decode_key(hold_of(name)[0]), user))
        elif name[0] == TYPING:
            events.append(TypingStarted(decode_key(name[1:]), user))
        elif name == INFO and (text := split_value(value)[1]):
            events.append(InfoChanged(user, json.loads(text)))
    return events


def encode_news(news: News, person: Person) -> list[list[Any]]:
    """`person` is as the news has left them."""

    def heard_in(topics: tuple[Hashable, ...]) -> Any:
        # The rooms that hear of a user are part of the news, unless they would outweigh it. Then
        # the log has only how they differ from the rooms of the person, which each copy knows.
        rooms = dict.fromkeys(rooms_among(topics))
        if len(topics) <= _ROOMS_LOGGED:
            return list(rooms)
        return {
            "with": [room for room in rooms if room not in person.rooms],
            "without": [room for room in person.rooms if room not in rooms],
        }

    items: list[list[Any]] = []
    for event, topics in news:
        if isinstance(event, StatusChanged):
            seen_ms = round(seen.timestamp() * 1000) if (seen := event.last_seen) else 0
            items.append(["S", event.status, event.previous, seen_ms, heard_in(topics)])
        elif isinstance(event, InfoChanged) and topics[0] is ALL:
            items.append(["I", event.info, heard_in(topics)])
        elif isinstance(event, InfoChanged):  # only for a room that the user has just joined
            items.append(["i", event.info, *rooms_among(topics)])
        elif isinstance(event, DeviceTimedOut):
            items.append(["D", event.device])
        elif isinstance(event, MemberJoined):
            items.append(["J", event.room, event.status])
        else:
            items.append([_LETTERS[type(event)], event.room])
    return items


def decode_news(user: Hashable, items: list[list[Any]], known: Known | None) -> News:
    def heard_in(rooms: Any) -> tuple[Hashable, ...]:
        if isinstance(rooms, dict):
            held = [room for room, _ in holds_in(known.parts if known else ())]
            without = set(rooms["without"])
            rooms = dict.fromkeys(room for room in held + rooms["with"] if room not in without)
        return of_user(user, map(decode_key, rooms))

    news: News = []
    for kind, first, *rest in items:
        if kind == "S":
            event = status_changed(user, Status(first), Status(rest[0]), rest[1] * MILLISECOND_NS)
            news.append((event, heard_in(rest[2])))
        elif kind in "Ii":
            topics = heard_in(rest[0]) if kind == "I" else ((ROOM, decode_key(rest[0])),)
            news.append((InfoChanged(user, first), topics))
        elif kind == "D":
            news.append((DeviceTimedOut(user, first and decode_key(first)), (TIMEOUTS,)))
        elif kind == "J":
            news.append(in_room(MemberJoined(decode_key(first), user, status=Status(rest[0]))))
        else:
            news.append(in_room(_ROOM_EVENTS[kind](decode_key(first), user)))
    return news


def from_format_1(text: str, away_after_ms: int | None, remember_ms: int) -> Update:
    """Format 1 kept neither of these two timers with a person, so the upgrader's apply."""
    old, parts = json.loads(text), {}
    seen, (_, active, left) = old["seen"], old["times"]
    for device, deadline in old["devices"]:
        name = device_name(device, device in old["away"], device in old["closing"])
        parts[name] = NewPart("0", deadline, seen)
    if parts and not (old["status"] == "away" and len(old["away"]) < len(parts)):
        parts[IDLE] = NewPart("1", active + away_after_ms if away_after_ms else FAR)
    parts |= {typing_name(room): NewPart("0", due) for room, due in old["typing"].items()}
    for room, holders in old["rooms"].items():
        parts |= {hold_name(room, holder): NewPart("0") for holder in holders}
    head = Head(old["status"], seen, 0 if parts else left + remember_ms, remember_ms)
    return Update(dumps(head), FAR if parts else head.until, parts, {}, "")


class Rewinder:
    """The news of a user in many rooms doesn't list them, since each copy knows them.

    But a group reads the log after the copy, perhaps days after. So for a room's group, this undoes
    the joins and leaves that the copy has seen since.
    """

    def __init__(self) -> None:
        self._after = self._until = 0  # the stretch of the log that has been searched
        # By user: the line's id, the room, and whether they entered it.
        self._moves: dict[str, list[tuple[int, Any, bool]]] = defaultdict(list)

    def known_at(
        self, line: Line, topics: Collection[Hashable], replica: Replica, keys: Keys
    ) -> Known | None:
        known, id = replica.keys.get(line.key), line.id or 0
        if not rooms_among(islice(topics, 1)):
            return known
        note = Change.decode(line.value).note
        if not note or not Note.decode(note).omits_rooms():
            return known
        # A group that is behind mustn't search the rest of the log anew for each event.
        if not self._after <= id <= min(self._until, self._after + REMEMBERED_MS * 1000):
            self._after = self._until = id
            self._moves.clear()
        while self._until < replica.cursor and (entries := keys.log(self._until)[1]):
            for later in (each for entry in entries for each in lines(entry, ignore)):
                self._note(later)
            self._until = entries[-1].last
        rooms = {room for room, _ in holds_in(known.parts if known else ())}
        for moved_at, room, entered in reversed(self._moves.get(line.key, ())):
            if moved_at > id and entered:
                rooms.discard(room)
            elif moved_at > id:
                rooms.add(room)
        return Known(parts={hold_name(room, None): "0" for room in rooms})

    def _note(self, line: Line) -> None:
        with suppress(*UNREADABLE):  # the group reports the line when it comes to it
            note = Change.decode(line.value).note
            for room, entered in Note.decode(note).moves() if note else ():
                self._moves[line.key].append((line.id or 0, room, entered))
