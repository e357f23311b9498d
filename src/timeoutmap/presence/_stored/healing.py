"""What this process knows of the users whom it hears, so that it can put back what the store drops.

A device that the store times out while we go on hearing it was cut off from the store, not from us.
Its user is then *marked*, as is everyone after a gap in the log. A marked user's next visit begins
with a replay: the devices are connected again, and the joins, leaves and info are repeated with the
stamps that they had. So the usual order of stamps lets any later `leave` or `set_info` win.

Only signs of life are noted when they are made. A join or info is noted once a visit has taken it,
and forgotten when the log says that it has ended. Until that visit it waits in the outbox, where it
needs no healing. So we never have to ask whether a line of the log is older than one of our calls.
"""

import threading
from dataclasses import dataclass, field
from typing import Any

from ..._core.durations import MICROSECOND_NS
from ..._engine import Input
from ..._engine.stored_rule import Case, Known
from ..._stores.protocols import REMEMBERED_MS
from .._events import Status
from .._rules import Transition
from . import layout
from .layout import INFO, Head, Note, device_names, hold_name, split_value
from .update import RECONNECT, REPLAY, Ledger, latest_signs


@dataclass(slots=True)
class HeardDevice:
    last_ns: int
    away: bool = False
    was_silent: bool = False  # for its whole timeout, so that the store may be right to drop it
    is_closing: bool = False


@dataclass(slots=True)
class HeardUser:
    devices: dict[Any, HeardDevice] = field(default_factory=dict)
    joins: dict[Any, dict[Any, int]] = field(default_factory=dict)  # stamps, by room and holder
    leaves: dict[tuple[Any, Any], int] | None = None  # the recent ones, in case of a rollback
    info: tuple[int, str] | None = None  # with its stamp, if this process set it
    is_marked: bool = False
    was_away: bool = False  # when they were marked

    def mark(self, was_away: bool) -> None:
        self.is_marked, self.was_away = True, self.was_away or was_away

    def list_joins(self) -> list[tuple[Any, Any]]:
        return [(room, holder) for room, holders in self.joins.items() for holder in holders]

    def note_join(self, room: Any, holder: Any, made_us: int) -> None:
        holders = self.joins.setdefault(room, {})
        holders[holder] = max(made_us, holders.get(holder, 0))

    def forget_join(self, room: Any, holder: Any) -> None:
        if holders := self.joins.get(room):
            holders.pop(holder, None)
            if not holders:
                del self.joins[room]

    def note_leaves(self, removals: dict[str, int]) -> None:
        for name, made_us in removals.items():
            room, holder = layout.hold_of(name)
            holders = self.joins.get(room, {})
            for each in list(holders) if holder is None else [holder]:
                if holders.get(each, made_us) < made_us:
                    self.forget_join(room, each)
            leaves = self.leaves = self.leaves or {}
            leaves[room, holder] = max(made_us, leaves.pop((room, holder), 0))
            while leaves[oldest := next(iter(leaves))] < made_us - REMEMBERED_MS * 1000:
                del leaves[oldest]


class Memory:
    """Any thread may `note_call`. The link's user calls the rest.

    A user is kept while we hear one of their devices, or while info that we set stands.
    """

    def __init__(self, timeout_ns: int) -> None:
        self._timeout_ns = timeout_ns
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._users: dict[str, HeardUser] = {}

    def knows(self, key: str) -> bool:
        return key in self._users

    # What this process is told.

    def note_call(self, key: str, input: Input, made_ns: int) -> None:
        with self._lock:
            call = input[0]
            if call is Transition.heartbeat:
                self._hear(key, input[1], made_ns).away = input[2]
            elif call is Transition.activity:
                self._hear(key, input[1], made_ns).away = False
            elif call is Transition.join or call is Transition.typing:
                # Without a device, these connect none if the user has named ones. A visit tells.
                if input[2] is not None or self._find(key, None):
                    self._hear(key, input[2], made_ns)
            elif call is Transition.disconnect and (heard := self._find(key, input[1])):
                heard.is_closing = True

    def note_refreshed(self, key: str, device: Any) -> None:
        if heard := self._find(key, device):
            heard.was_silent = False  # the store has forgiven it

    def note_visit(self, case: Case, change: Transition, ledger: Ledger, now_ns: int) -> None:
        """Note what our own calls came to. If that isn't stored, another visit will follow."""
        if not (case.inputs or self.knows(case.key)):
            return
        with self._lock:
            user, person = self._user(case.key), change.person
            self._note_signs(user, case, change, now_ns)
            for _, input in case.inputs:
                if input[0] is Transition.join and person.holds(*input[1:]):
                    user.note_join(input[1], input[2], ledger.set_at(hold_name(*input[1:])))
                elif input[0] is Transition.join:
                    user.forget_join(*input[1:])
            user.note_leaves(layout.leaves_in(ledger.removals))
            if INFO in ledger.stamps:
                user.info = ledger.stamps[INFO], person.info
            if user.is_marked:
                # No line of the log will tell of the end of what the replay hasn't brought back.
                for pair in user.list_joins():
                    if not person.holds(*pair):
                        user.forget_join(*pair)
                for device, heard in list(user.devices.items()):
                    if device not in person.devices and not self._is_alive(heard, now_ns):
                        del user.devices[device]
            self._prune(case.key)

    def _note_signs(self, user: HeardUser, case: Case, change: Transition, now_ns: int) -> None:
        person, gone = change.person, set(change.gone)
        # A device that went in this visit is dealt with when the log says so, as for any visit.
        for device, made_us in latest_signs(case.inputs).items():
            if device in person.devices:
                last_ns = now_ns - (case.time.clock_us - made_us) * MICROSECOND_NS
                heard = user.devices.setdefault(device, HeardDevice(last_ns))
                heard.away, heard.is_closing = device in person.away, device in person.closing
                heard.was_silent &= device in gone
            elif device not in gone:  # its calls came too late, or connected nothing
                user.devices.pop(device, None)

    # What the store says.

    def note_line(self, key: str, parts: dict[str, str], note: Note, now_ns: int) -> set[Any]:
        """Follow a change in the log. Return the devices that it was wrong to time out."""
        with self._lock:
            user, wronged = self._user(key), set()
            silent = note.silent_devices()
            for device in user.devices.keys() & note.gone:
                if device in silent and self._is_steady(user.devices[device], now_ns):
                    wronged.add(device)
                elif any(map(parts.get, device_names(device))):  # it came back in the same change
                    user.devices[device].was_silent = False
                else:
                    del user.devices[device]
            if wronged or user.is_marked:
                user.mark(note.went_offline_from() == Status.AWAY)
            kept = self._steady_holders(user, now_ns) if user.is_marked else set()
            for name, value in parts.items():
                self._note_part(user, name, value, kept)
            user.note_leaves(note.leaves)
            self._prune(key)
            return wronged

    def _note_part(self, user: HeardUser, name: str, value: str, kept: set[Any]) -> None:
        """`kept` has the holders whose joins are to be replayed, and so outlast their parts."""
        if name[0] == "m":
            room, holder = layout.hold_of(name)
            if value:
                user.note_join(room, holder, int(value))
            elif holder not in kept:
                user.forget_join(room, holder)
        elif name[0] == "d" and value:
            # Another process may hear the device too, and have later word of it.
            if heard := user.devices.get(layout.device_of(name)):
                heard.away, heard.is_closing = layout.flags_of(name)
        elif name == INFO and user.info:
            if not value:
                user.info = user.info if user.is_marked else None
            elif (stored := split_value(value))[0] > user.info[0]:
                user.info = stored if stored[1] == user.info[1] else None

    def note_gap(self, before: dict[str, Known]) -> list[str]:
        """Mark everyone, and return them. `before` is our copy of the store as it was."""
        with self._lock:
            for key, user in list(self._users.items()):
                known = before.get(key) or Known()
                user.mark(Head.decode(known.state).status == Status.AWAY)
                # Another process may have made these joins. It can't put them back unless it
                # hears the user too, since it doesn't know when they are connected again.
                for pair in layout.holds_in(known.parts):
                    user.note_join(*pair, int(known.parts[hold_name(*pair)]))
            return list(self._users)

    # Healing.

    def replay(self, key: str, now_ns: int) -> list[tuple[int, Input]]:
        """Return the inputs that heal a user, if they are marked, each after its `made_ns`."""
        with self._lock:
            if not (user := self._users.get(key)) or not user.is_marked:
                return []
            reconnects: list[tuple[int, Input]] = [
                (heard.last_ns, (RECONNECT, device, heard.away, user.was_away and not heard.away))
                for device, heard in user.devices.items()
                if self._is_alive(heard, now_ns)
            ]
            steady = self._steady_holders(user, now_ns)
            calls: list[tuple[int, Input]] = []
            if user.info:
                calls.append((user.info[0], (Transition.set_info, user.info[1])))
            for pair, made_us in (user.leaves or {}).items():
                calls.append((made_us, (Transition.leave, *pair)))
            for room, holder in user.list_joins():
                if holder in steady:
                    calls.append((user.joins[room][holder], (Transition.hold, room, holder)))
            return reconnects + [(now_ns, (REPLAY, *call)) for call in calls]

    def note_healed(self, key: str) -> None:
        if user := self._users.get(key):
            user.is_marked = user.was_away = False

    def _is_alive(self, heard: HeardDevice, now_ns: int) -> bool:
        return not heard.is_closing and now_ns - heard.last_ns < self._timeout_ns

    def _is_steady(self, heard: HeardDevice, now_ns: int) -> bool:
        """Return whether we have heard a device all along, so that it has a right to its rooms."""
        return self._is_alive(heard, now_ns) and not heard.was_silent

    def _steady_holders(self, user: HeardUser, now_ns: int) -> set[Any]:
        """The holder `None` is the user as a whole, who is steady if any device is."""
        steady = {each for each, heard in user.devices.items() if self._is_steady(heard, now_ns)}
        return steady and steady | {None}

    def _user(self, key: str) -> HeardUser:
        return self._users.get(key) or self._users.setdefault(key, HeardUser())

    def _find(self, key: str, device: Any) -> HeardDevice | None:
        return user.devices.get(device) if (user := self._users.get(key)) else None

    def _hear(self, key: str, device: Any, made_ns: int) -> HeardDevice:
        devices = self._user(key).devices
        if (heard := devices.get(device)) is None:
            heard = devices[device] = HeardDevice(made_ns)
        elif made_ns - heard.last_ns >= self._timeout_ns:
            heard.was_silent = True
        heard.last_ns, heard.is_closing = made_ns, False
        return heard

    def _prune(self, key: str) -> None:
        if not ((user := self._users[key]).devices or user.info):
            del self._users[key]
