"""A key as a lock: there are never two holders, unless a timeout has passed."""

from functools import partial

from timeoutmap.shared import SharedTimeoutMap

KEY = "doc"
ROUNDING = 0.002  # the store counts in milliseconds


class LockSubject:
    """A holder is safe for a timeout from when it last asked, if the answer was yes."""

    name = "locks"

    def __init__(self, world, timeout, has_short_log):
        self.world, self.timeout = world, timeout
        self.pauses = world.random.choice(["count", "forgive"])
        self._safe_until = {}  # by the holder's token
        self._excuses = 0  # the times that the store has lost data, or its clock has leapt ahead
        for name in "abc":
            world.spawn(self._contend(name))

    # What the program does.

    def open(self, **where):
        return SharedTimeoutMap(self.timeout, pauses=self.pauses, **where)

    def set_up(self, member):
        pass

    def poll(self, member):
        return member.object._runtime.source._round()

    def _contend(self, name):
        world, dice = self.world, self.world.random
        while not world.is_calm:
            yield self.timeout * dice.uniform(0.01, 0.3)
            members = [process.members[self] for process in world.living]
            member, me = dice.choice(members or [None]), f"{name}@{world.now:.3f}"
            if member and member.is_ready and self._hold(member, me, _take):
                for _ in range(dice.randrange(4)):
                    yield self.timeout * dice.choice([0.1, 0.3, 0.3, 0.9, 1.2])
                    if member.is_ready:
                        self._hold(member, me, _renew)
                if member.is_ready:  # even if it has lost the lock, which must do no harm
                    self._safe_until.pop(me, None)
                    world.note(f"{me} lets go")
                    member.call(partial(member.object.remove, if_value=me), KEY)

    def _hold(self, member, me, ask):
        """Take or renew the lock, check the answer, and return whether it was yes."""
        world, answers = self.world, []
        until, excuses = world.now + self.timeout - ROUNDING, self._excuses
        if not member.call(lambda: answers.append(ask(member.object, me))):
            return False
        world.note(f"{me} {'holds' if answers[0] else 'is refused'} the lock, on {member}")
        holders = {token for token, end in self._safe_until.items() if end > world.now}
        if not answers[0]:
            world.require(me not in holders, f"{me} lost the lock before its timeout")
        elif until > world.now and excuses == self._excuses:
            world.require(holders <= {me}, f"{me} holds the lock along with {sorted(holders)}")
            self._safe_until[me] = until
        return answers[0]

    # What the checks are told.

    def on_transaction(self, member, wrote):
        pass

    def on_clean_poll(self, member):
        pass

    def on_fault(self, fault):
        pass

    def on_clock_step(self, seconds):
        if seconds > 0:
            self.on_data_lost()

    def on_data_lost(self):
        self._excuses += 1
        self._safe_until.clear()

    def check_at_end(self):
        pass


def _take(locks, me):
    return locks.setdefault(KEY, me) == me


def _renew(locks, me):
    return locks.touch(KEY, if_value=me)
