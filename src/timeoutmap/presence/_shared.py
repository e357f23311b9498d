"""`Presence` across processes: calls go to the store, and a local copy follows its log."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import astuple
from typing import Any, TypeVar

from .._core.durations import MILLISECOND
from .._core.errors import StoreUnavailable
from .._core.stats import Stats
from .._runtime.listeners import Listener
from .._stores.codec import UNREADABLE, decode_key, encode_key
from .._stores.log import lines
from .._stores.protocols import Entry, Swept, Terms
from ..shared._service import SharedService, milliseconds
from ._events import PresenceEvent
from ._herald import Herald
from ._roster import Roster
from ._rules import News, Timing, Turn
from ._stored import Calls, Stored

R = TypeVar("R")

_NO_COPY = 0  # as a cursor, it is before any log, so the first read finds a gap and makes a copy


class SharedPresence(Herald, SharedService[PresenceEvent]):
    _known_as = "Presence"
    _outbox: Calls

    def __init__(self, timing: Timing, **options: Any) -> None:
        self._timing = Timing(*(span and milliseconds(span) for span in astuple(timing)))
        self._devices: dict[Hashable, set[Any]] = {}
        self._start_roster()
        super().__init__(timing.shortest, terms=Terms("presence", "forgive"), **options)
        self._courier.start()  # a process that only reads needs a current copy too

    def _new_outbox(self) -> Calls:
        return Calls(self._max_keys, self._keys, self._timing, self._leash)

    # Writes.

    def heartbeat(self, user: Hashable, device: Hashable, away: bool) -> None:
        self._buffer(user, Turn.heartbeat, (_encode(device), away))

    def write(self, user: Hashable, call: Callable[..., None], *args: Hashable) -> None:
        self._buffer(user, call, tuple(map(_encode, args)))

    def _buffer(self, user: Hashable, call: Callable[..., None], args: tuple[Any, ...]) -> None:
        key = encode_key(user, "user")
        if self._may_write_now():
            self._outbox.add(key, [(call, args)])

    def _sweep_store(self) -> Swept:
        swept = super()._sweep_store()
        if swept.due:
            self._outbox.revise({key: [] for key in swept.due})
            return super()._sweep_store()._replace(due=swept.due)
        return swept

    def sweep(self) -> int:
        before = self._timeouts
        super().sweep()
        return self._timeouts - before

    # The copy.

    def _open_map(self) -> None:
        self._cursor = _NO_COPY
        with self._turn():
            self._on_gap()

    def _on_gap(self) -> bool:
        snapshot, roster, devices = self._snapshot(), Roster(), {}
        for key, (_, text) in snapshot.rows.items():
            try:
                user, stored = decode_key(key), Stored.decode(text)
                if history := stored.history(user):
                    devices[user] = stored.devices()
            except UNREADABLE as error:
                self._report(f"can't read the user {key[:80]!r}", error)
                continue
            for event in history:
                roster.apply(event)

        def replace() -> None:
            self.roster, self._devices, self._cursor = roster, devices, snapshot.cursor
            for subscription in self._announce_gap():
                self._send_snapshot(subscription)

        self._step(replace)
        return True

    def _take_in(self, entry: Entry) -> None:
        for id, line in lines(entry):
            try:
                _, key, _, text = line.split("\t", 3)
                user, stored = decode_key(key), Stored.decode(text)
                change = user, stored.devices(), stored.latest(user), stored.timed_out
                self._step(self._apply, change)
            except UNREADABLE as error:
                self._report(f"can't read event {id}", error)

    def _apply(self, user: Hashable, devices: set[Any], news: News, timed_out: bool) -> None:
        self._devices[user] = devices
        if not devices:
            del self._devices[user]
        self._tell(news, timed_out)

    def _listen(self, listener: Listener) -> None:
        super()._listen(listener)
        self._start_if_possible()

    # Reads.

    def read(self, users: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        if not (self._closed or self._courier.is_running):  # in a forked child
            self._courier.start()
            if self._driver_name != "asyncio":  # a loop can't wait, and has the copy in a moment
                with suppress(StoreUnavailable), self._turn():
                    self._catch_up_with_store()
        if self._cursor == _NO_COPY:
            raise StoreUnavailable(f"{self._store.label} has not answered yet")
        return self._look(answer)

    def devices(self, user: Hashable) -> set[Any]:
        return self.read(None, lambda: {*self._devices.get(user, ())})

    def last_seen(self, user: Hashable) -> int | None:
        with self._trip():
            _, _, rows = self._keys.get([encode_key(user, "user")])
        return Stored.decode(rows[0].value).seen * MILLISECOND if rows else None

    def stats(self) -> Stats:
        users, delivery = self.read(None, lambda: len(self.roster.statuses)), self._delivery
        counts = self._arrivals, self._timeouts, self._removals
        return Stats(users, *counts, delivery.backlog, delivery.errors, stalls=0)


def _encode(name: Hashable) -> str | None:
    return None if name is None else encode_key(name, "room or device")
