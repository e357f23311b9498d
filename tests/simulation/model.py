"""What is promised of keys and groups. Each allowance here comes from a sentence in the guides."""

from dataclasses import dataclass, field
from math import inf

POLL = 0.11  # a process polls at least every 100 ms, so a longer wait may be a pause
GATHER = 0.03  # a buffered write waits for 20 ms at most
SLACK = 0.25  # an alarm may need a poll to find it, and another to decide it
CLAIM = 0.21  # due keys are left for this long to the poll that found them, whose reply may be lost
TRANSIT = 0.25  # a write that is older than this when it arrives has waited for the store
FREE_PAUSES = 3


class MapTime:
    """The least and the most that a map's own time can have run, between two moments."""

    def __init__(self, world, timeout, forgives):
        self._world, self._timeout, self.forgives = world, timeout, forgives
        self.most = 0.0  # since the start
        self.stepped = 0.0  # the sum of the clock's steps forward
        self.is_new = False  # then it knows of no pause, until its first write
        self._pauses = []  # each one's end and length
        self._steps_back = []  # since the last poll, each with the time of the write before it
        self._polled_at = self._written_at = self._used_at = 0.0
        self._pauses_in_a_row, self._paused_at = 0, -inf

    def on_transaction(self, wrote):
        now, timeout = self._world.now + self.stepped, self._timeout
        gap, self._used_at = now - self._used_at, now
        if gap > POLL:
            has_caught_up = now - gap - self._paused_at > timeout + 1
            self._pauses_in_a_row = 1 if has_caught_up else self._pauses_in_a_row + 1
            self._paused_at = now
        # Time runs on into a pause. When pauses keep coming, each also counts in part.
        counted = timeout * 2 / 5 + (timeout / 4 if self._pauses_in_a_row > FREE_PAUSES else 0)
        self.most += min(gap, counted) if self.forgives and not self.is_new else gap
        if wrote:
            self._written_at, self.is_new = self._world.now, False

    def on_clean_poll(self):
        now = self._world.now
        if self.forgives and now - self._polled_at > POLL:
            self._pauses.append((now, now - self._polled_at))
        # A store whose clock was set back can't tell how long it is since its last write.
        self._pauses += [(now, min(back, now - since)) for back, since in self._steps_back]
        self._polled_at, self._steps_back = now, []

    def on_clock_step(self, seconds):
        if seconds > 0:  # the store can't tell that from a pause
            self.stepped += seconds
            self._polled_at -= seconds
        else:
            self._steps_back.append((-seconds, self._written_at))

    def least_since(self, moment):
        """Forgiveness delays an alarm by twice the timeout, plus eight times the longest pause."""
        pauses = [length for end, length in self._pauses if end >= moment]
        limit = 2 * self._timeout + 8 * max(pauses, default=0)
        return self._world.now - moment - min(sum(pauses), limit)


@dataclass
class Write:
    member: object
    is_removal: bool
    at: float
    most: float  # this and the next are the `MapTime`'s, when it was made
    stepped: float
    has_raised: bool = False
    snooze: float = 0.0  # the length of one that came with it

    @property
    def latest_stamp(self):
        """A write's stamp may be late by a round trip."""
        return self.at + self.member.longest_trip


@dataclass
class Key:
    name: str
    last: Write | None = None
    stored: Write | None = None  # the last that the store is sure to have
    unsure: list[Write] = field(default_factory=list)  # the later ones
    heartbeats: dict = field(default_factory=dict)  # each member's last
    silent_since: float = 0.0
    is_owed_an_alarm: bool = False  # if it stays silent
    owed_since: float = 0.0  # a page from before this doesn't answer for its present silence
    wait_for_slot: float = 0.0  # the most by which a schedule puts the start of its silence off
    alarmed_at: float = -inf
    known_to: list = field(default_factory=list)  # the members that have it in their copy
    awaits_healing: bool = False


class KeysModel:
    """A dead key is reported in time, and no other is unless a fault explains it."""

    def __init__(self, world, name, keys, timeout, forgives, heals):
        self._world, self._name, self._timeout, self._heals = world, name, timeout, heals
        self.time, self.keys = MapTime(world, timeout, forgives), {key: Key(key) for key in keys}
        self._lost_at = self._claimed_at = -inf
        self._polls_since_loss, self._steps_known = {}, {}  # by member
        self._last_member, self._harmed_at = None, -inf

    def on_write(self, member, name, is_removal=False):
        key, now = self.keys[name], self._world.now
        # A process learns of a step of the store's clock from its next poll.
        stepped = self._steps_known.get(member, 0)
        most = self.time.most - (self.time.stepped - stepped)
        key.last = Write(member, is_removal, now, most, stepped)
        key.unsure.append(key.last)
        key.silent_since = now
        if is_removal:
            key.is_owed_an_alarm = key.awaits_healing = False
        else:
            key.heartbeats[member] = key.last

    def on_failed_call(self, name):
        """A confirmed write that raised may have taken effect, but isn't sent again."""
        self.keys[name].last.has_raised = True

    def on_transaction(self, member, wrote):
        self.time.on_transaction(wrote)
        if self._last_member not in (None, member):  # it may move the time on without the other
            self.on_harm()
        self._last_member = member

    def on_end_of_idleness(self, member):
        """An idle store can't tell whether anyone polled while this member's writes waited."""
        for key in self.keys.values():
            if any(write.member is member for write in key.unsure):
                key.silent_since = max(key.silent_since, self._world.now - TRANSIT)

    def on_snooze_of_all(self, member):
        for key in self.keys.values():
            key.silent_since = max(key.silent_since, self._world.now + member.longest_trip)

    def on_claim(self):
        self._claimed_at = self._world.now

    def on_harm(self):
        """Something worse than slowness has happened."""
        self._harmed_at = self._world.now

    def on_clean_poll(self, member):
        """A member has sent its writes, swept and read the log, with no delay and no failure."""
        self.time.on_clean_poll()
        self._steps_known[member] = self.time.stepped
        polls = self._polls_since_loss[member] = self._polls_since_loss.get(member, 0) + 1
        for key in self.keys.values():
            if key.is_owed_an_alarm and member not in key.known_to:
                key.known_to.append(member)
            # One poll finds the loss, and the next puts the keys back.
            if key.awaits_healing and member in key.known_to and polls >= 2:
                key.awaits_healing, key.is_owed_an_alarm = False, True
                key.silent_since = self._world.now
            self._note_sent(key, member)
            if self._world.now - self._claimed_at > CLAIM:
                self._check_not_overdue(key)

    def on_alarm(self, name):
        key = self.keys[name]
        self._check_not_early(key)
        key.alarmed_at, key.known_to = self._world.now, []
        key.is_owed_an_alarm = key.awaits_healing = False

    def on_data_lost(self, down):
        """A rollback may leave keys `down`, whose alarms then stand already."""
        self._lost_at, self._polls_since_loss = self._world.now, {}
        self.time.is_new = True
        for key in self.keys.values():
            key.awaits_healing |= self._heals and key.is_owed_an_alarm
            key.awaits_healing &= key.name not in down
            key.stored, key.is_owed_an_alarm = None, False
            if key.name in down and not self._world.living:
                key.owed_since = 0  # no one can notice the rollback, so the old page has to do

    def _note_sent(self, key, member):
        now = self._world.now
        for write in [each for each in key.unsure if each.member is member and not each.has_raised]:
            if write.at > now - GATHER:
                return
            key.unsure.remove(write)
            key.silent_since = max(key.silent_since, min(write.latest_stamp, now))
            if write.at <= self._lost_at or (key.stored and write.at < key.stored.at):
                continue
            # A heartbeat changes nothing if its timeout has passed by the time it arrives.
            age = now - write.at + self.time.stepped - write.stepped
            if write.is_removal or age < self._timeout - SLACK:
                key.stored = write
                if not (write.is_removal or key.last.is_removal) and key.alarmed_at < write.at:
                    key.is_owed_an_alarm, key.owed_since = True, write.at

    def _check_not_overdue(self, key):
        longest = key.wait_for_slot + self._timeout + SLACK
        if key.is_owed_an_alarm and self._world.now - key.silent_since > longest:
            since = max([key.silent_since, *(write.latest_stamp for write in key.unsure)])
            self._world.require(
                self.time.least_since(since) <= longest,
                f"{self._name} hasn't reported {key.name}, silent since {key.silent_since:.3f}",
            )

    def _check_not_early(self, key):
        world, stored, problem = self._world, key.stored, f"{self._name} reported {key.name}"
        if stored is None:
            return
        later = [write.at for write in key.unsure if write.at > stored.at]
        if stored.is_removal:
            # If two processes write within a round trip of each other, either may win.
            rivals = [
                each for member, each in key.heartbeats.items() if member is not stored.member
            ]
            may_be_back = key.last is not stored or any(w.latest_stamp >= stored.at for w in rivals)
            world.require(may_be_back, f"{problem}, removed at {stored.at:.3f}")
            return
        by_clock = world.now - stored.at + self.time.stepped - stored.stepped
        world.require(
            min(by_clock, self.time.most - stored.most) >= self._timeout - 0.002,
            f"{problem} too early, since it was heard at {stored.at:.3f}",
        )
        world.require(by_clock >= stored.snooze - 0.002, f"{problem} during its snooze")
        # Slowness alone is no excuse: keys that beat four times in a timeout stay.
        if self.time.forgives and self._harmed_at < stored.at - self._timeout:
            beats = [stored.at, *later, world.now]
            world.require(
                max(map(float.__sub__, beats[1:], beats)) > self._timeout / 4 + 0.001,
                f"{problem}, whose heartbeats only waited for a slow store",
            )


class GroupModel:
    """A group handles each alarm at least once, or is told that it has missed some."""

    def __init__(self, world, name, may_have_gaps):
        self._world, self._name, self._may_have_gaps = world, name, may_have_gaps
        self.unhandled = {}  # the keys of the alarms, by their ids
        self.handled_at = {}  # by key
        self.has_lost_data = False

    def on_handled(self, id, key):
        self.unhandled.pop(id, None)
        self.handled_at[key] = self._world.now
        if self._may_have_gaps:  # an alarm that is given because it stands has an id of its own
            self.unhandled = {id: other for id, other in self.unhandled.items() if other != key}

    def on_gap(self):
        self._world.require(self._may_have_gaps, f"{self._name}'s group had a gap, with no cause")
        self.unhandled.clear()

    def on_data_lost(self):
        self._may_have_gaps = self.has_lost_data = True
        self.unhandled.clear()

    def check_at_end(self):
        self._world.require(not self.unhandled, f"{self._name}'s group missed {self.unhandled}")
