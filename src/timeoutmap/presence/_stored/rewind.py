"""Which rooms a user was in at an earlier place in the log."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import suppress
from itertools import islice
from typing import Any

from ..._engine.replica import Replica
from ..._engine.stored_rule import Change, Known
from ..._stores.codec import UNREADABLE
from ..._stores.log import Line, ignore, lines
from ..._stores.protocols import REMEMBERED_MS, Keys
from .._topics import rooms_among
from .layout import Note, hold_name, holds_in


class Rewinder:
    """The news of a user in many rooms doesn't list them, since each copy knows them.

    But a group reads the log after the copy, perhaps days after. So for a room's group, this undoes
    the joins and leaves that the copy has seen since.
    """

    def __init__(self) -> None:
        self._after = self._until = 0  # the stretch of the log that has been searched
        self._moves: dict[str, list[tuple[int, str, Any]]] = defaultdict(list)  # id, "J"/"L", room

    def known_at(
        self, line: Line, topics: Collection[Hashable], replica: Replica, keys: Keys
    ) -> Known | None:
        known, id = replica.keys.get(line.key), line.id or 0
        if '{"with":' not in line.value or not rooms_among(islice(topics, 1)):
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
        for moved_at, kind, room in reversed(self._moves.get(line.key, ())):
            if moved_at > id:
                (rooms.add if kind == "L" else rooms.discard)(room)
        return Known(parts={hold_name(room, None): "0" for room in rooms})

    def _note(self, line: Line) -> None:
        with suppress(*UNREADABLE):  # the group reports the line when it comes to it
            note = Change.decode(line.value).note
            for kind, room, *_ in Note.decode(note).items if note else ():
                if kind in "JL":
                    self._moves[line.key].append((line.id or 0, kind, room))
