"""Getting buffered inputs, and the timers that are due, into the store."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeAlias

from .._core.errors import StoreUnavailable
from .._stores.codec import UNREADABLE
from .._stores.protocols import BATCH, Found, Refresh, Revision, StoreFull, Swept
from .._stores.races import LostRace, persist
from ..shared._steps import Allowance, Steps
from ..shared._stored import StoredKeys
from . import Input
from .replica import Replica
from .stored_rule import (
    SEPARATOR,
    Case,
    Known,
    NewPart,
    Stamped,
    StoredRule,
    revision_for,
    tokens_of,
)

_TRIES = 3
_PARTS_A_STEP = 5000
_BYTES_AN_INPUT = 500  # an overestimate, which keeps a step short


class Backlog:
    """One key's inputs, in order. An epoch is a run of inputs that commute, or of equal ones.

    Within an epoch, repeats merge into the last of them. If other inputs have come in between, the
    first is kept too, since what those do may depend on whether it has made the key live.

    If the reply to a write is lost, we can't tell whether its inputs were stored. But each write
    leaves its token in the key's head, so the next try looks there, and leaves out what it covers.
    """

    __slots__ = ("_epoch", "_epoch_of", "_unconfirmed", "inputs")

    def __init__(self) -> None:
        self.inputs: dict[tuple[int, Input, bool], int] = {}  # `made_ns` by epoch, input, is_repeat
        self._epoch = 0
        self._epoch_of: object = None  # the input that it repeats, or `True` if its inputs commute
        self._unconfirmed: dict[str, int] = {}  # the last epoch of each such write, by token

    def add(self, made_ns: int, input: Input, commutes: bool) -> None:
        epoch_of: object = True if commutes else input
        if epoch_of != self._epoch_of:
            self._epoch, self._epoch_of = self._epoch + 1, epoch_of
        first = self._epoch, input, False
        is_repeat = first in self.inputs and first != next(reversed(self.inputs))
        self.inputs.pop(slot := (self._epoch, input, is_repeat), None)  # so that it goes last
        self.inputs[slot] = made_ns

    def note_lost_reply(self, token: str) -> None:
        """All the inputs so far may be stored. Later ones begin a new epoch, to be told apart."""
        self._unconfirmed[token], self._epoch_of = self._epoch, None

    def unstored(self, head: str = "") -> list[tuple[int, Input]]:
        """Return the inputs, each after its `made_ns`, but for those that a head shows stored."""
        done = max((self._unconfirmed.get(token, 0) for token in tokens_of(head)), default=0)
        return [(ns, input) for (epoch, input, _), ns in self.inputs.items() if epoch > done]


Unsent: TypeAlias = tuple[int, Input] | Backlog
"""What the outbox has for a key. Most often that is a single input, after its `made_ns`."""


class Plan(NamedTuple):
    """What a run of the rule for one key needs."""

    key: str
    known: Known
    inputs: list[tuple[int, Input]]
    parts: set[str]  # this and the next are names, to be read from the store
    removals: set[str]


class Writer:
    """The outbox's `Writes` for a rule. It runs on the link.

    Most inputs only put deadlines off, so each is first tried as a refresh. A key that needs more,
    or whose timer is due, is *settled*:

    1. The copy catches up with the log.
    2. One look at the store fetches what the copy lacks: the time, and the parts' deadlines.
    3. The rule runs, and its result is stored if the key's head is still the one that it ran on.

    A key that keeps losing that race stays in the outbox, and holds up no other.
    """

    def __init__(self, steps: Steps, rule: StoredRule) -> None:
        self._is_behind = False  # whether a key has been left for a later try
        self._steps, self._rule = steps, rule
        self._stalls = 0

    def attach(self, stored: StoredKeys, replica: Replica) -> None:
        """These two can be made only after the outbox, which needs the writer."""
        self._stored, self._replica = stored, replica

    def finish(self) -> None:
        """Send the writes that have been left in the outbox for losing a race."""

        def send_again() -> None:
            self._is_behind = False
            self._stored.send()
            if self._is_behind and not self._stored.full:
                raise LostRace("another process keeps changing the same keys first")

        if self._is_behind:
            persist(send_again)

    # The `Writes` protocol.

    def merge(self, older: Unsent, newer: Unsent) -> Unsent:
        if isinstance(older, tuple) and isinstance(newer, tuple) and older[1] == newer[1]:
            return newer
        backlog = self._as_backlog(older)
        for made_ns, input in [newer] if isinstance(newer, tuple) else newer.unstored():
            backlog.add(made_ns, input, input[0] in self._rule.commuting)
        return backlog

    def count(self, write: Unsent) -> int:
        return 1 if isinstance(write, tuple) else max(len(write.inputs), 1)

    def weigh(self, write: Unsent) -> int:
        return _BYTES_AN_INPUT * self.count(write)

    def deliver(self, batch: list[tuple[str, Unsent]]) -> None:
        can_settle = self._replica.exists and not self._replica.is_moving
        rest = self._steps.until_in_time(lambda: self._refresh(batch, can_settle))
        pending = {key: self._as_backlog(write) for key, write in rest.items()}
        try:
            self._settle(pending, due={}, meanwhile=lambda: None)
        finally:
            batch[:] = pending.items()
            self._is_behind |= bool(pending)

    def hurry(self, batch: list[tuple[str, Unsent]]) -> None:
        batch[:] = self._steps.until_in_time(
            lambda: self._refresh(batch, will_settle=False)
        ).items()
        self._is_behind |= bool(batch)

    def sweep(self, claims: bool = False) -> Swept:
        self._steps.note_timeout(self._rule.longest_ns)
        swept = self._steps.sweep(claims)
        if swept.stalls != self._stalls and self._replica.exists:
            self._stalls = swept.stalls
            self._replica.affected |= dict.fromkeys(self._rule.held(self._replica.keys))
        due: dict[str, list[str]] = {}  # the names of each key's parts that are due
        for row_key in swept.due:
            key, is_part, name = row_key.partition(SEPARATOR)
            names = due.setdefault(key, [])
            if is_part:
                names.append(name)
        pending = {key: Backlog() for key in (*due, *islice(self._replica.to_run, BATCH))}
        count = len(pending)
        self._settle(pending, due, meanwhile=self._stored.keep_up)
        affected = self._some_affected()
        count += len(affected)
        # One of these that loses the race has most likely been seen to, as the log will tell.
        self._settle(affected, {}, meanwhile=self._stored.keep_up, tries=1)
        if not count:
            return swept
        if len(pending) + len(affected) == count:  # then the caller mustn't come back at once
            return swept._replace(due=[], wait=1 if swept.due else swept.wait)
        self._stored.keep_up()
        return self._steps.sweep()._replace(due=swept.due)  # the log and the next deadline moved

    def _some_affected(self) -> dict[str, Backlog]:
        """Every process finds the same keys affected, so each picks at random from what is left."""
        replica = self._replica
        while replica.affected and replica.follow(None, is_sending=True):
            pass
        start = BATCH * secrets.randbelow(len(replica.affected) // BATCH or 1)
        return {key: Backlog() for key in islice(replica.affected, start, start + BATCH)}

    def _as_backlog(self, write: Unsent) -> Backlog:
        if isinstance(write, Backlog):
            return write
        backlog, (made_ns, input) = Backlog(), write
        backlog.add(made_ns, input, input[0] in self._rule.commuting)
        return backlog

    # Refreshing.

    def _refresh(
        self, batch: list[tuple[str, Unsent]], will_settle: bool
    ) -> dict[str, Unsent] | None:
        """Put off what deadlines we can. Return the keys that need more, or `None` if too late."""
        rule, keys, stamp = self._rule, self._replica.keys, self._steps.clock.stamper()
        groups: dict[tuple[int, tuple[int, ...]], Refresh] = {}
        to_settle: set[str] = set()
        for key, write in batch:
            for made_ns, input in (write,) if isinstance(write, tuple) else write.unstored():
                timers = rule.timers(key, keys.get(key), input)
                if timers is None or input[0] not in rule.commuting:
                    to_settle.add(key)
                if timers is None:
                    break
                made_us = stamp(made_ns)
                for timer in timers:
                    name, span_and_seen = timer[0], timer[1:]
                    # The store keeps milliseconds, so the inputs of one may share a stamp.
                    if (group := groups.get(alike := (made_us // 1000, span_and_seen))) is None:
                        group = groups[alike] = Refresh(made_us, timer[1], [], *timer[2:])
                    group.keys.append(key + SEPARATOR + name)
        if to_settle and not will_settle:
            self._steps.lag.note_left_behind()
        missed = self._steps.refresh(list(groups.values())) if groups else set[str]()
        if missed is None:
            return None
        to_settle.update(row_key.partition(SEPARATOR)[0] for row_key in missed)
        for key, write in batch:
            if key not in to_settle and isinstance(write, tuple):
                rule.note_refreshed(key, write[1])
        return {key: write for key, write in batch if key in to_settle}

    # Settling.

    def _settle(
        self,
        pending: dict[str, Backlog],
        due: dict[str, list[str]],
        meanwhile: Callable[[], None],
        tries: int = _TRIES,
    ) -> None:
        """Run the rule for some keys, and delete from `pending` those whose result is stored."""
        replica, shared = self._replica, self._rule.shared_key
        if shared in pending and len(pending) > 1:  # the others are to be decided on its new state
            alone = {shared: pending[shared]}
            self._settle(alone, due, meanwhile)
            if not alone:
                del pending[shared]
        for _ in range(tries):
            if not pending or replica.is_moving or not replica.exists:
                return
            meanwhile()
            # Our own last changes reach the replica only through the log, like anyone's.
            while replica.follow(None, is_sending=True):
                pass
            self._try(pending, due)
            if self._steps.lag.is_pressing:  # the keys that lost a race can wait for the next round
                return

    def _try(self, pending: dict[str, Backlog], due: dict[str, list[str]]) -> None:
        plans = [self._plan(key, backlog, due.get(key, [])) for key, backlog in pending.items()]
        shared_key = self._rule.shared_key
        # Every run rests on the shared key too, so that is read in the same look.
        shared = [self._plan(shared_key, Backlog(), [])] if shared_key else []
        rows = [plan.key for plan in (*plans, *shared)]
        rows += (plan.key + SEPARATOR + name for plan in (*plans, *shared) for name in plan.parts)
        removals = [plan.key + SEPARATOR + name for plan in plans for name in plan.removals]
        found = self._steps.look(list(dict.fromkeys(rows)), removals)
        if not all(_is_current(plan, found) for plan in shared):
            return
        stamp, token = self._steps.clock.stamper(), secrets.token_hex(4)
        cases = (_as_case(plan, found, stamp) for plan in plans if _is_current(plan, found))
        revisions = [self._run(case, token) for case in cases]
        for step in _in_steps(revisions, self._steps.allowance):
            self._store(step, pending, token)

    def _plan(self, key: str, backlog: Backlog, due: list[str]) -> Plan:
        rule, known = self._rule, self._replica.keys.get(key) or Known()
        inputs = [*rule.further_inputs(key, known), *backlog.unstored(known.head)]
        parts, removals = rule.wants(known, [input for _, input in inputs], due)
        return Plan(key, known, inputs, parts.union(due), removals)

    def _run(self, case: Case, token: str) -> Revision:
        rule, known = self._rule, case.known
        try:
            return revision_for(rule, case.key, known.head, known.state, rule.run(case), token)
        except Exception as error:
            return self._give_up(case, error, token)

    def _give_up(self, case: Case, error: Exception, token: str) -> Revision:
        """Replace a state that the rule fails on, loudly. It would only fail again."""
        rule, known = self._rule, case.known
        update = rule.give_up(case, self._replica.report_loss(case.key, error))
        gone = dict.fromkeys([*known.parts, *case.rows], NewPart())
        update = update._replace(parts=gone | update.parts)
        with suppress(*UNREADABLE):  # the old state's tag keeps the store's counts right
            return revision_for(rule, case.key, known.head, known.state, update, token)
        return revision_for(rule, case.key, known.head, "", update, token)

    def _store(self, revisions: list[Revision], pending: dict[str, Backlog], token: str) -> None:
        changes = [each for each in revisions if each.line or each.parts or each.removals]
        began_ns = self._steps.clock.read()
        self._steps.note_timeout(self._rule.longest_ns)
        try:
            answers = self._steps.revise(changes) if changes else []
        except StoreFull:  # new keys wait for room, and the others mustn't look silent
            existing = [each for each in revisions if each.old]
            if len(existing) < len(revisions):
                self._store(existing, pending, token)
            raise
        except StoreUnavailable:
            self._steps.allowance.note_failure(began_ns)
            for each in changes:
                pending[each.key].note_lost_reply(token)
            raise
        lost = {each.key for each, done in zip(changes, answers, strict=True) if not done}
        for each in revisions:
            if each.key not in lost:
                del pending[each.key]
                self._replica.note_stored(each.key, each.line)
                self._rule.note_stored(each.key, each.new)


def _is_current(plan: Plan, found: Found) -> bool:
    """Return whether the store has the head that the copy has."""
    row = found.rows.get(plan.key)
    return plan.known.head == (row.value if row else "")


def _as_case(plan: Plan, found: Found, stamp: Callable[[int], int]) -> Case:
    prefix, latest_us = plan.key + SEPARATOR, found.time.clock_us  # no input is later than the look
    return Case(
        plan.key,
        plan.known,
        [Stamped(min(stamp(made_ns), latest_us), input) for made_ns, input in plan.inputs],
        {name: row for name in plan.parts if (row := found.rows.get(prefix + name))},
        {name: made for name in plan.removals if (made := found.removals.get(prefix + name))},
        found.time,
        found.rows,
    )


def _in_steps(revisions: list[Revision], allowance: Allowance) -> Iterator[list[Revision]]:
    step, parts = list[Revision](), 0
    most_revisions, most_parts = map(allowance.of, (BATCH, _PARTS_A_STEP))
    for revision in revisions:
        step.append(revision)
        parts += len(revision.parts)
        if len(step) == most_revisions or parts >= most_parts:
            yield step
            step, parts = [], 0
    if step:
        yield step
