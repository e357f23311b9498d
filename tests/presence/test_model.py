"""`Presence` against a plain model that steps a second at a time, and against its own events."""

import random
import threading
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support import PATIENCE, Mirror, check_invariants, in_threads, wait_until

from timeoutmap import Presence
from timeoutmap.testing import ManualClock

USERS, ROOMS = ["ann", "bob"], ["x", "y"]
users, rooms, devices = map(st.sampled_from, (USERS, ROOMS, [None, "phone", "tab"]))
TIMEOUT, AWAY_AFTER, TYPING_FOR, REMEMBER = 6, 8, 3, 7


class Machine(RuleBasedStateMachine):
    def __init__(self, linger, index):
        super().__init__()
        self.clock, self.now, self.linger = ManualClock(), 0, linger
        timers = {"away_after": AWAY_AFTER, "typing_for": TYPING_FOR, "linger": linger}
        self.chat = Presence(TIMEOUT, **timers, remember=REMEMBER, index=index, clock=self.clock)
        self.mirrors = []
        self.devices = {}  # (user, device): (deadline, "away", "closing" or "here")
        self.active = {}
        self.holds = set()  # (room, user, device)
        self.typing = {}  # (room, user): deadline
        self.infos, self.info_until = {}, dict.fromkeys(USERS, 0)
        self.timeouts, self.silent = [], []  # what `on_timeout` has heard, and what it should
        self.chat.on_timeout(lambda event: self.timeouts.append((event.user, event.device)))
        self.subscribe(None)

    def devices_of(self, user):
        return {device for who, device in self.devices if who == user}

    def status(self, user):
        if not (mine := self.devices_of(user)):
            return "offline"
        all_away = all("away" in self.devices[user, device][1] for device in mine)
        return "away" if all_away or self.now >= self.active[user] + AWAY_AFTER else "online"

    def members(self):
        return {(room, user) for room, user, _ in self.holds}

    def drop_holds(self, doomed):
        before = self.members()
        self.holds -= doomed
        for ended in before - self.members():
            self.typing.pop(ended, None)

    def expire(self):
        for key in [key for key, entry in self.devices.items() if entry[0] <= self.now]:
            if "closing" not in self.devices.pop(key)[1]:
                self.silent.append(key)
            self.info_until[key[0]] = self.now + REMEMBER
        self.infos = {
            user: info
            for user, info in self.infos.items()
            if self.devices_of(user) or self.info_until[user] > self.now
        }
        self.drop_holds(
            {
                (room, user, device)
                for room, user, device in self.holds
                if not self.devices_of(user) or (device and (user, device) not in self.devices)
            }
        )
        self.typing = {
            key: end
            for key, end in self.typing.items()
            if end > self.now and self.devices_of(key[1])
        }

    def act(self, user, device, always_connects=False):
        self.active[user] = self.now
        mine = self.devices_of(user)
        if always_connects or device or not mine or None in mine:
            self.devices[user, device] = self.now + TIMEOUT, ""

    @rule(user=users, device=devices, away=st.booleans())
    def heartbeat(self, user, device, away):
        self.chat.heartbeat(user, device=device, away=away)
        if not self.devices_of(user):
            self.active[user] = self.now
        self.devices[user, device] = self.now + TIMEOUT, "away" * away

    @rule(user=users, device=devices)
    def activity(self, user, device):
        self.chat.activity(user, device=device)
        self.act(user, device, always_connects=True)

    @rule(user=users, info=st.sampled_from([None, 0, False, {"mood": "busy"}]))
    def set_info(self, user, info):
        self.chat.set_info(user, info)
        self.infos[user], self.info_until[user] = info, self.now + REMEMBER

    @rule(user=users, device=devices, linger=st.sampled_from([None, None, 0, 9]))
    def disconnect(self, user, device, linger):
        self.chat.disconnect(user, device=device, linger=linger)
        if (entry := self.devices.get((user, device))) and "closing" not in entry[1]:
            linger = self.linger if linger is None else linger
            self.devices[user, device] = self.now + linger, entry[1] + " closing"
        elif entry and linger is not None:
            self.devices[user, device] = min(entry[0], self.now + linger), entry[1]
        self.expire()

    @rule(room=rooms, user=users, device=devices)
    def join(self, room, user, device):
        self.chat.join(room, user, device=device)
        mine, was = self.devices_of(user), self.devices.get((user, device))
        if (room, user) not in self.members():
            self.act(user, device)
        elif device or None in mine:  # a reconnect wakes no one
            away = "away" in was[1] if was else self.status(user) == "away"
            self.devices[user, device] = self.now + TIMEOUT, "away" * away
        self.holds.add((room, user, device))

    @rule(room=rooms, user=users, device=devices)
    def leave(self, room, user, device):
        self.chat.leave(room, user, device=device)
        self.drop_holds({h for h in self.holds if h[:2] == (room, user) and device in (None, h[2])})
        if (room, user) not in self.members():
            self.typing.pop((room, user), None)

    @rule(room=rooms, user=users, device=devices)
    def start_typing(self, room, user, device):
        self.chat.typing(room, user, device=device)
        self.act(user, device)
        self.typing[room, user] = self.now + TYPING_FOR

    @rule(room=rooms, user=users)
    def stop_typing(self, room, user):
        self.chat.stop_typing(room, user)
        self.typing.pop((room, user), None)

    @rule(seconds=st.integers(1, 5), how=st.sampled_from(["jump", "advance"]))
    def pass_time(self, seconds, how):
        getattr(self.clock, how)(seconds)
        for _ in range(seconds):
            self.now += 1
            self.expire()

    @rule(room=st.none() | rooms)
    def subscribe(self, room):
        self.mirrors.append(mirror := Mirror(room))
        self.chat.subscribe(mirror.events.append, room=room, initial=True)

    @rule(friends=st.lists(users))
    def watch(self, friends):
        self.mirrors.append(mirror := Mirror(users=friends))
        self.chat.subscribe(mirror.events.append, users=friends, initial=True)

    @rule(room=rooms, user=users)
    def read(self, room, user):
        members = {who: self.status(who) for where, who in self.members() if where == room}
        assert self.chat.members(room) == members
        assert self.chat.typists(room) == {who for where, who in self.typing if where == room}
        assert self.chat.devices(user) == self.devices_of(user)
        assert self.chat.status(user) == self.status(user)
        assert repr(self.chat.contacts([user])[user].info) == repr(self.infos.get(user))

    @rule()
    def read_all(self):
        assert self.chat.users() == {user: self.status(user) for user, _ in self.devices}
        self.chat.flush()
        assert Counter(self.timeouts) == Counter(self.silent)
        for mirror in self.mirrors:
            mirror.check(self.chat, ROOMS)

    @invariant()
    def is_sound(self):
        check_invariants(self.chat)

    def teardown(self):
        self.read_all()


@pytest.mark.parametrize(("linger", "index"), [(2, "sorted"), (0, "sorted"), (2, "scan")])
def test_presence_follows_the_model(linger, index):
    run_state_machine_as_test(
        lambda: Machine(linger, index), settings=settings(max_examples=100, stateful_step_count=70)
    )


def test_a_subscriber_who_comes_during_churn_sees_no_ghost():
    chat, mirrors = Presence(0.02, away_after=0.03, typing_for=0.01, linger=0.01), []
    stop = threading.Event()

    def churn(seed):
        dice = random.Random(seed)
        while not stop.is_set():
            user, device = dice.randrange(200), dice.choice([None, 1, 2])
            dice.choice([chat.join, chat.leave, chat.typing])(dice.choice(ROOMS), user, device)
            dice.choice([chat.heartbeat, chat.disconnect])(dice.randrange(200), device)

    def subscribe():
        for room in [None, "x"] * 3:
            mirrors.append(mirror := Mirror(room))
            chat.subscribe(mirror.events.append, room=room, initial=True)
            wait_until(lambda mirror=mirror: len(mirror.events) > 300)
        stop.set()

    in_threads(lambda: churn(1), lambda: churn(2), subscribe)
    chat.close(PATIENCE)
    for mirror in mirrors:
        mirror.check(chat, ROOMS)
