"""The subjects that have keys. Devices beat and fall silent, and a group pages for each alarm."""

import json
from functools import partial

from timeoutmap import DataLost, Gap, Presence, Retry
from timeoutmap._engine.stored_rule import Change
from timeoutmap._stores.codec import decode_key
from timeoutmap._stores.log import TIMED_OUT, lines
from timeoutmap._stores.protocols import Entry
from timeoutmap.presence._stored.layout import Note
from timeoutmap.schedule import every
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.shared._groups import group_space
from timeoutmap.watchdog import Down, Health, Watchdog
from timeoutmap.watchdog._stored.layout import decode_event

from .model import GroupModel, KeysModel
from .world import LEASE

KEYS = ["k0", "k1", "k2", "k3", "k4"]
RETRY = Retry(attempts=1000, delay=0.2, factor=1)


class KeysSubject:
    """The alarms are read from the store's log, so that they count even if no process hears them.

    A subclass says how to `open` its object, how to `beat` and `remove` a key, and which
    `alarms_in` a line of the log there are.
    """

    name = ""
    may_count_pauses, heals = True, False

    def __init__(self, world, timeout, has_short_log):
        self.world, self.timeout = world, timeout
        self.pauses = "count" if self.may_count_pauses and world.chance(0.25) else "forgive"
        self.options = {"pauses": self.pauses, "lease": LEASE, "retry": RETRY}
        forgives = self.pauses == "forgive"
        self.model = KeysModel(world, self.name, KEYS, timeout, forgives, self.heals)
        self.group = GroupModel(world, self.name, may_have_gaps=has_short_log)
        self._cursor, self._meta = 0, []
        self._has_swept = False
        for key in KEYS:
            world.spawn(self._device(key))

    # What the program does.

    def set_up(self, member):
        if not member.process.suffers("without a pager"):
            self.add_pager(member.object, partial(self._page, member))

    def add_pager(self, watcher, page):
        watcher.on_timeout(page, group="pager")

    def poll(self, member):
        source = member.object._runtime.source
        planned, seconds = source._next_poll, source._round()
        self._has_swept = source._next_poll != planned  # some rounds only send
        return seconds

    def key_of(self, event):
        return event.key

    def _device(self, key):
        world, member = self.world, None
        while not world.is_calm:
            for _ in range(world.random.choice([1, 3, 10, 30])):
                if world.is_calm:
                    return
                if not (member and member.is_running) or world.chance(0.05):
                    member = self._any_member()
                if member:
                    self._write(member, key, self.beat)
                yield self.timeout / 4
            if member and member.is_ready and world.chance(0.3):
                self._write(member, key, self.remove, is_removal=True)
            if world.chance(0.2):  # it never comes back
                return
            yield self.timeout * world.random.uniform(0.5, 5) + 1

    def _any_member(self):
        members = [process.members[self] for process in self.world.living]
        return self.world.random.choice([each for each in members if each.is_running] or [None])

    def _write(self, member, key, call, is_removal=False):
        self.world.note(f"{member} {'removes' if is_removal else 'hears'} {key}")
        self._note_any_harm(member)
        self.model.on_write(member, key, is_removal)
        call(member, key)
        member.wake()

    def _page(self, member, event):
        world, key = self.world, self.key_of(event)
        if not world.is_calm and world.chance(0.15):
            raise ConnectionError("the pager is busy")
        if not world.is_calm and world.chance(0.02):
            member.process.crash()
        if member.process.is_alive:
            world.note(f"{member} pages for {key}")
            self.group.on_handled(self.id_of(event), key)

    def id_of(self, event):
        return event.id

    def on_error(self, error, event):
        if isinstance(error, DataLost) and event == Gap() and not error.__cause__:
            self.world.note(f"{self.name}'s group has a gap")
            self.group.on_gap()
        elif isinstance(error, DataLost) and isinstance(error.__cause__, KeyError):
            self.world.note(f"{self.name}'s group has lost an event that waited for a retry")
            self.world.require(self.group.has_lost_data, "a parked event is gone, with no cause")
        else:
            problem = f"on_error got {type(error).__name__}, from {error.__cause__ or error!r}"
            self.world.require(isinstance(error, ConnectionError), problem)

    # What the checks are told.

    def on_transaction(self, member, wrote):
        # A write of a group's records leaves the map as it is.
        before, self._meta = self._meta, self._read_meta() if wrote else self._meta
        self.model.on_transaction(member, wrote=self._meta != before)
        if _field("claimed_until", self._meta) != _field("claimed_until", before):
            self.model.on_claim()
        if _field("idle", before) and not _field("idle", self._meta):
            self.model.on_end_of_idleness(member)
        self._note_any_harm(member)
        if wrote:
            for line in self._read_log():
                for id, key in self.alarms_in(line):
                    self.world.note(f"{member} logs an alarm for {key}")
                    self.model.on_alarm(key)
                    if self.is_for_group(key):
                        self.group.unhandled[id] = key

    def _note_any_harm(self, member):
        if any(map(member.process.suffers, ("cut off", "losing replies", "frozen"))):
            self.model.on_harm()

    def is_for_group(self, key):
        """A group hears what comes after it has joined, and a loss of data may undo that."""
        sql = "SELECT 1 FROM timeoutmap_record_v3 WHERE space = ?"
        return bool(self.world.db.execute(sql, [group_space(self.name)]).fetchall())

    def on_clean_poll(self, member):
        if self._has_swept:
            self.model.on_clean_poll(member)

    def on_fault(self, fault):
        if fault.__name__ != "slow_down":
            self.model.on_harm()

    def on_clock_step(self, seconds):
        self.model.time.on_clock_step(seconds)

    def on_data_lost(self):
        self._cursor, self._meta = 0, self._read_meta()
        self._read_log()
        sql = "SELECT key FROM timeoutmap_tag WHERE map = ? AND tag = 'down'"
        down = [decode_key(key) for (key,) in self.world.db.execute(sql, [self.name])]
        self.model.on_data_lost(down)
        self.group.on_data_lost()

    def check_at_end(self):
        self.group.check_at_end()
        owed = [key.name for key in self.model.keys.values() if key.is_owed_an_alarm]
        self.world.require(not owed, f"{self.name} never reported {owed}")

    def _read_meta(self):
        sql = "SELECT meta FROM timeoutmap_map WHERE map = ?"
        return self.world.db.execute(sql, [self.name]).fetchall()

    def _read_log(self):
        sql = "SELECT previous, last, total, text FROM timeoutmap_log WHERE map = ? AND last > ?"
        found = []
        for row in self.world.db.execute(f"{sql} ORDER BY last", (self.name, self._cursor)):
            found += lines(entry := Entry(*row), self._on_unreadable)
            self._cursor = entry.last
        return found

    def _on_unreadable(self, id, error):
        self.world.require(False, f"line {id} of {self.name}'s log is unreadable: {error}")


def _field(name, meta):
    return next((json.loads(text)[name] for (text,) in meta or ()), None)


class MapSubject(KeysSubject):
    name = "map"

    def open(self, **where):
        return SharedTimeoutMap(self.timeout, on_error=self.on_error, **self.options, **where)

    def beat(self, member, key):
        if member.is_ready and self.world.chance(0.2):
            self._confirm(member, member.object.__setitem__, key, self.world.now)
        else:
            member.object.insert_or_update(key)

    def remove(self, member, key):
        self._confirm(member, member.object.remove, key)

    def _confirm(self, member, call, key, *args):
        if not member.call(call, key, *args):
            self.model.on_failed_call(key)

    def alarms_in(self, line):
        return [(line.id, decode_key(line.key))] if line.kind == TIMED_OUT else []


class PresenceSubject(KeysSubject):
    """Each key is a device, and there are fewer users than those."""

    name, may_count_pauses = "presence", False

    def open(self, **where):
        return Presence(self.timeout, on_error=self.on_error, **self.options, **where)

    def beat(self, member, key):
        chat, user = member.object, self._user_of(key)
        calls = [chat.heartbeat] * 5 + [chat.activity, partial(chat.join, "lobby")]
        self.world.random.choice(calls)(user, device=key)

    def remove(self, member, key):
        member.object.disconnect(self._user_of(key), device=key, linger=0)

    def key_of(self, event):
        return event.device

    def id_of(self, event):
        return event.device  # these events have no id

    def alarms_in(self, line):
        note = Change.decode(line.value).note
        devices = sorted(map(decode_key, Note.decode(note).silent_devices())) if note else []
        return [(device, device) for device in devices]

    def is_for_group(self, key):
        """A worker that was cut off, and has gone on hearing a device, skips its timeout."""
        is_skipped = self.world.now - self.model.keys[key].last.at < self.timeout
        return not is_skipped and super().is_for_group(key)

    def _user_of(self, key):
        return f"u{KEYS.index(key) % 3}"


class WatchdogSubject(KeysSubject):
    """One of its keys is a job, whose silence counts from the next slot of a schedule."""

    name, heals = "watchdog", True
    JOB = KEYS[0]

    def __init__(self, *args):
        super().__init__(*args)
        # The slots are a second apart, and a clock that is set back by less than that is believed.
        self.model.keys[self.JOB].wait_for_slot = 2
        self._has_jobs = self.world.seed % 4 == 3
        for key in self.model.keys.values() if self._has_jobs else ():
            key.wait_for_slot += self.timeout / 2  # by which a snooze outlasts the timeout

    def open(self, **where):
        return Watchdog(self.timeout, on_error=self.on_error, **self.options, **where)

    def add_pager(self, watcher, page):
        def page_each(digest):
            self.world.note(f"a digest has {len(digest.events)} event(s)")
            for event in digest.events:
                if isinstance(event, Down):
                    page(event)

        if self.world.seed % 3 == 2:
            watcher.on_digest(page_each, wait=0.3, group="pager")
        else:
            watcher.on_alarm(page, group="pager")

    def beat(self, member, key):
        if self.world.chance(0.3):
            timeout = self.world.random.choice([None, self.timeout])
            schedule = every(seconds=1).in_zone("UTC") if key == self.JOB else None
            member.object.expect(key, timeout=timeout, schedule=schedule)
        member.object.heartbeat(key)
        if self._has_jobs and self.world.chance(0.3):
            self._start_or_snooze(member, key)

    def _start_or_snooze(self, member, key):
        [what] = self.world.random.choices(["starts", "snoozes", "snoozes all, after"], [10, 10, 1])
        self.world.note(f"{member} {what} {key}")
        if what == "starts":
            member.object.start(key)
        elif what == "snoozes":
            span = self.timeout + min(self.timeout / 2, 2)  # which ends before the run does
            member.object.snooze(key, span)
            self.model.keys[key].last.snooze = span
        else:
            member.object.snooze_all(self.timeout / 2)
            self.model.on_snooze_of_all(member)

    def remove(self, member, key):
        member.object.forget(key)

    def alarms_in(self, line):
        key, note = decode_key(line.key), Change.decode(line.value).note
        for index, item in enumerate(json.loads(note or "[]")):
            event, greeted_group = decode_event(key, item, line.id + index)
            if isinstance(event, Down) and greeted_group is None:
                yield event.id, key

    def check_at_end(self):
        """Whatever the group has missed, it has been told of each alarm that stands."""
        super().check_at_end()
        for name in self._any_member().object.watched(Health.DOWN):
            is_paged = self.group.handled_at.get(name, -1) >= self.model.keys[name].owed_since
            self.world.require(is_paged, f"{name} is down, and no one was paged")
