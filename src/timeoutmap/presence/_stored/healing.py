"""What this process knows of the users whom it hears, so that it can put back what the store drops.

If the store times out a device that we went on hearing, it was we who were cut off from the store.
That device's user then needs a *replay*, as does everyone after a gap in the log. The next run of
the rules on such a user begins with it: the devices are connected again, and the joins, leaves and
info are repeated with the stamps that they had. So any later `leave` or `set_info` still wins.
If the store has lost its data, everyone with info in our old copy needs a replay, heard or not.

Only signs of life are noted when they are made. Joins and info are in this process's copy of the
store, and we keep them only when the copy loses them while a replay is needed. A call that has yet
to be stored waits in the outbox, where it needs no healing.

A device is *alive* if we have heard it within its timeout and it isn't closing. It is *steady* if
it also never fell silent. A replay connects those that are alive, and gives rooms to the steady.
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
from .layout import DEVICE, HOLD, INFO, Head, Note, device_names, device_of, hold_of, split_value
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
    leaves: dict[str, int] = field(default_factory=dict)  # the recent ones' stamps, in order
    dropped: dict[str, str] = field(default_factory=dict)  # the parts that the replay puts back
    needs_replay: bool = False
    was_away: bool = False  # when the store dropped them, so that the replay doesn't wake them

    def ask_for_replay(self, was_away: bool, parts: dict[str, str]) -> None:
        self.needs_replay = True
        self.was_away |= was_away
        for name, value in parts.items():
            if name[0] in (HOLD, INFO):
                earlier = self.dropped.get(name, value)
                self.dropped[name] = max(value, earlier, key=lambda each: split_value(each)[0])

    def note_leaves(self, removals: dict[str, int]) -> None:
        """A rollback would undo a leave, and a replay mustn't undo one, so it repeats them."""
        leaves = self.leaves
        for name, left_us in removals.items():
            leaves[name] = max(left_us, leaves.pop(name, 0))
            # However long we have been cut off, a leave has to outlast the join that it ends.
            since_us = 0 if self.needs_replay else left_us - REMEMBERED_MS * 1000
            while leaves[oldest := next(iter(leaves))] < since_us:
                del leaves[oldest]


class Healer:
    """Any thread may `note_call`. The rest are called by the thread that talks to the store.

    A user is kept while we hear one of their devices, or until their replay is stored.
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
                # Without a device, these connect none if the user has named ones. A run tells.
                if input[2] is not None or self._find(key, None):
                    self._hear(key, input[2], made_ns)
            elif call is Transition.disconnect and (heard := self._find(key, input[1])):
                heard.is_closing = True

    def note_refreshed(self, key: str, device: Any) -> None:
        if heard := self._find(key, device):
            heard.was_silent = False  # the store has forgiven it

    def note_run(self, case: Case, change: Transition, ledger: Ledger, now_ns: int) -> None:
        """Note what our own calls came to. If that isn't stored, another run will follow."""
        if not (case.inputs or self.knows(case.key)):
            return
        with self._lock:
            user, person = self._user(case.key), change.person
            self._note_signs(user, case, change, now_ns)
            user.note_leaves(layout.leaves_in(ledger.removals))
            if user.needs_replay:
                # No line of the log will tell of the end of what the replay hasn't brought back.
                for device, heard in list(user.devices.items()):
                    if device not in person.devices and not self._is_alive(heard, now_ns):
                        del user.devices[device]
            self._prune(case.key)

    def _note_signs(self, user: HeardUser, case: Case, change: Transition, now_ns: int) -> None:
        person, gone = change.person, set(change.gone)
        # A device that went in this run is dealt with when the log says so, as for anyone's run.
        for device, made_us in latest_signs(case.inputs).items():
            if device in person.devices:
                last_ns = now_ns - (case.time.clock_us - made_us) * MICROSECOND_NS
                heard = user.devices.setdefault(device, HeardDevice(last_ns))
                heard.away, heard.is_closing = device in person.away, device in person.closing
                if device not in gone:
                    heard.was_silent = False  # the store has forgiven it
            elif device not in gone:  # its calls came too late, or connected nothing
                user.devices.pop(device, None)

    # What the store says.

    def note_line(
        self, key: str, parts: dict[str, str], ended: dict[str, str], note: Note, now_ns: int
    ) -> set[Any]:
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
            if wronged or user.needs_replay:
                dropped = _held_by(self._steady_holders(user, now_ns), ended)
                user.ask_for_replay(note.went_offline_from() == Status.AWAY, dropped)
            for name, value in parts.items():
                # Another process may hear a device too, and have later word of it.
                if name[0] == DEVICE and value and (heard := user.devices.get(device_of(name))):
                    heard.away, heard.is_closing = layout.flags_of(name)
            user.note_leaves(note.leaves)
            self._prune(key)
            return wronged

    def note_gap(self, before: dict[str, Known], is_lost: bool) -> list[str]:
        """Return who needs a replay. Even with no loss, we may have missed a wrongful timeout."""
        with_info = [key for key, known in before.items() if is_lost and INFO in known.parts]
        with self._lock:
            for key in [*self._users, *with_info]:
                known = before.get(key) or Known()
                was_away = Head.decode(known.state).status == Status.AWAY
                self._user(key).ask_for_replay(was_away, known.parts)
            return list(self._users)

    # Healing.

    def replay(self, key: str, now_ns: int) -> list[tuple[int, Input]]:
        """Return the inputs that heal a user, if they need it, each after its `made_ns`."""
        with self._lock:
            if not (user := self._users.get(key)) or not user.needs_replay:
                return []
            inputs: list[tuple[int, Input]] = []
            for device, heard in user.devices.items():
                if self._is_alive(heard, now_ns):
                    is_idle = user.was_away and not heard.away
                    inputs.append((heard.last_ns, (RECONNECT, device, heard.away, is_idle)))
            calls: list[tuple[int, Input]] = [
                (made_us, (Transition.leave, *hold_of(name)))
                for name, made_us in user.leaves.items()
            ]
            for name, value in _held_by(self._steady_holders(user, now_ns), user.dropped).items():
                made_us, info = split_value(value)
                if name == INFO:
                    calls.append((made_us, (Transition.set_info, info)))
                else:
                    calls.append((made_us, (Transition.hold, *hold_of(name))))
            return inputs + [(now_ns, (REPLAY, *call)) for call in calls]

    def note_healed(self, key: str) -> None:
        with self._lock:
            if user := self._users.get(key):
                user.needs_replay, user.was_away, user.dropped = False, False, {}
                self._prune(key)

    def _is_alive(self, heard: HeardDevice, now_ns: int) -> bool:
        return not heard.is_closing and now_ns - heard.last_ns < self._timeout_ns

    def _is_steady(self, heard: HeardDevice, now_ns: int) -> bool:
        return self._is_alive(heard, now_ns) and not heard.was_silent

    def _steady_holders(self, user: HeardUser, now_ns: int) -> set[Any]:
        """The holder `None` is the user as a whole, who is steady if any device is."""
        steady = {each for each, heard in user.devices.items() if self._is_steady(heard, now_ns)}
        return steady | {None} if steady else set()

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
        if not ((user := self._users[key]).devices or user.needs_replay):
            del self._users[key]


def _held_by(holders: set[Any], parts: dict[str, str]) -> dict[str, str]:
    """Return the info among some parts, and after it the memberships that have these holders."""
    holds = (name for name in parts if name[0] == HOLD and hold_of(name)[1] in holders)
    return {name: parts[name] for name in (INFO, *holds) if name in parts}
