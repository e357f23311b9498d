"""Getting buffered inputs, and the timers that are due, into the store."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import TypeAlias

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
    """

    __slots__ = ("doubts", "epoch", "inputs", "last")

    def __init__(self) -> None:
        self.inputs: dict[tuple[int, Input, bool], int] = {}  # `made_ns` by epoch, input, is_repeat
        self.epoch = 0
        self.last: object = None  # what the latest epoch is a run of
        self.doubts: dict[str, int] = {}  # the writes whose reply was lost, each with its epoch

    def add(self, made_ns: int, input: Input, commutes: bool) -> None:
        run: object = True if commutes else input
        if run != self.last:
            self.epoch, self.last = self.epoch + 1, run
        first = self.epoch, input, False
        is_repeat = first in self.inputs and first != next(reversed(self.inputs))
        self.inputs.pop(slot := (self.epoch, input, is_repeat), None)
        self.inputs[slot] = made_ns

    def doubt(self, token: str) -> None:
        self.doubts[token], self.last = self.epoch, None

    def after(self, tokens: list[str]) -> list[tuple[int, Input]]:
        """Return the inputs that are in none of these writes."""
        done = max((self.doubts.get(token, 0) for token in tokens), default=0)
        return [(ns, input) for (epoch, input, _), ns in self.inputs.items() if epoch > done]


Buffered: TypeAlias = tuple[int, Input] | Backlog
"""The usual write, which is a single input, is only that and its `made_ns`."""


class Writer:
    """The outbox's `Writes` for a rule.

    Most inputs only put deadlines off, so each is first tried as a refresh. For the rest, the
    rule runs on the replica's state. A result is stored if the head is still the replica's. A key
    that keeps losing that race stays in the outbox, and holds up no other.
    """

    def __init__(self, steps: Steps, rule: StoredRule) -> None:
        self._is_behind = False  # whether a key has been left for a later try
        self._steps, self._rule = steps, rule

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

    def merge(self, older: Buffered, newer: Buffered) -> Buffered:
        if isinstance(older, tuple) and isinstance(newer, tuple) and older[1] == newer[1]:
            return newer
        backlog = self._as_backlog(older)
        for made_ns, input in [newer] if isinstance(newer, tuple) else newer.after([]):
            backlog.add(made_ns, input, self._rule.commutes(input))
        return backlog

    def count(self, write: Buffered) -> int:
        return 1 if isinstance(write, tuple) else max(len(write.inputs), 1)

    def weigh(self, write: Buffered) -> int:
        return _BYTES_AN_INPUT * self.count(write)

    def deliver(self, batch: list[tuple[str, Buffered]]) -> None:
        rest = self._steps.until_in_time(lambda: self._refresh(batch))
        pending = {key: self._as_backlog(write) for key, write in rest.items()}
        try:
            self._settle(pending, {}, lambda: None)
        finally:
            batch[:] = pending.items()
            self._is_behind |= bool(pending)

    def hurry(self, batch: list[tuple[str, Buffered]]) -> None:
        batch[:] = self._steps.until_in_time(lambda: self._refresh(batch)).items()
        self._is_behind |= bool(batch)

    def sweep(self) -> Swept:
        swept, due = self._steps.sweep(), dict[str, list[str]]()
        for row_key in swept.due:
            key, is_part, name = row_key.partition(SEPARATOR)
            due.setdefault(key, []).extend([name] * bool(is_part))
        pending = {key: Backlog() for key in (*due, *islice(self._replica.to_visit, BATCH))}
        count = len(pending)
        self._settle(pending, due, self._stored.keep_up)
        if len(pending) == count:
            return swept._replace(due=[])
        self._stored.keep_up()
        return self._steps.sweep()._replace(due=swept.due)

    def _as_backlog(self, write: Buffered) -> Backlog:
        if isinstance(write, Backlog):
            return write
        backlog = Backlog()
        backlog.add(*write, self._rule.commutes(write[1]))
        return backlog

    def _refresh(self, batch: list[tuple[str, Buffered]]) -> dict[str, Buffered] | None:
        """Put off what deadlines we can. Return the keys that need more than that."""
        rule, keys, stamp = self._rule, self._replica.keys, self._steps.clock.stamper()
        groups: dict[tuple[int, tuple[int, ...]], Refresh] = {}
        needy: set[str] = set()
        for key, write in batch:
            for made_ns, input in (write,) if isinstance(write, tuple) else write.after([]):
                timers = rule.timers(key, keys.get(key), input)
                if timers is None or not rule.commutes(input):
                    needy.add(key)
                if timers is None:
                    break
                made_us = stamp(made_ns)
                for timer in timers:  # the store keeps milliseconds, so those share a stamp
                    if (group := groups.get(when := (made_us // 1000, timer[1:]))) is None:
                        group = groups[when] = Refresh(made_us, timer[1], [], *timer[2:])
                    group.keys.append(key + SEPARATOR + timer[0])
        missed = self._steps.refresh(list(groups.values())) if groups else set[str]()
        if missed is None:
            return None
        needy.update(row_key.partition(SEPARATOR)[0] for row_key in missed)
        for key, write in batch:
            if key not in needy and isinstance(write, tuple):
                rule.note_refreshed(key, write[1])
        return {key: write for key, write in batch if key in needy}

    def _settle(
        self, pending: dict[str, Backlog], due: dict[str, list[str]], meanwhile: Callable[[], None]
    ) -> None:
        """Run the rule for some keys, and delete from `pending` those whose result is stored."""
        replica, shared = self._replica, self._rule.shared_key
        if shared in pending and len(pending) > 1:  # the others are to be decided on its new state
            self._settle(first := {shared: pending[shared]}, due, meanwhile)
            if not first:
                del pending[shared]
        for _ in range(_TRIES):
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
        rule, token, plans = self._rule, secrets.token_hex(4), {}
        for key, backlog in pending.items():
            known = self._replica.keys.get(key) or Known()
            inputs = [*rule.further_inputs(key, known), *backlog.after(tokens_of(known.head))]
            parts, removals = rule.wants(known, [input for _, input in inputs], due.get(key, []))
            plans[key] = known, inputs, parts.union(due.get(key, ())), removals
        shared = self._replica.keys.get(rule.shared_key) or Known()
        rows = [*plans, *(key + SEPARATOR + name for key in plans for name in plans[key][2])]
        found = self._steps.look(
            list(dict.fromkeys([*rows, *self._shared_rows()])),
            [key + SEPARATOR + name for key in plans for name in plans[key][3]],
        )
        stamp, revisions = self._stamper(found), []
        for key, plan in plans.items() if _head_in(found, rule.shared_key) == shared.head else ():
            if _head_in(found, key) == plan[0].head:
                revisions.append(self._decide(key, *plan, found, stamp, token))
        for step in _in_steps(revisions, self._steps.allowance):
            self._store(step, pending, token)

    def _shared_rows(self) -> list[str]:
        if not (key := self._rule.shared_key):
            return []
        names = self._rule.wants(self._replica.keys.get(key) or Known(), [], [])[0]
        return [key, *(key + SEPARATOR + name for name in names)]

    def _stamper(self, found: Found) -> Callable[[int], int]:
        """Return a function from readings to stamps, none of which is later than the look."""
        stamp, latest_us = self._steps.clock.stamper(), found.time.clock_us
        return lambda made_ns: min(stamp(made_ns), latest_us)

    def _decide(
        self,
        key: str,
        known: Known,
        inputs: list[tuple[int, Input]],
        parts: set[str],
        removals: set[str],
        found: Found,
        stamp: Callable[[int], int],
        token: str,
    ) -> Revision:
        prefix = key + SEPARATOR
        case = Case(
            key,
            known,
            [Stamped(stamp(made_ns), input) for made_ns, input in inputs],
            {name: row for name in parts if (row := found.rows.get(prefix + name))},
            {name: made for name in removals if (made := found.removals.get(prefix + name))},
            found.time,
            found.rows,
        )
        try:
            update = self._rule.run(case)
            return revision_for(self._rule, key, known.head, known.state, update, token)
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
        began = monotonic()
        try:
            answers = self._steps.revise(changes) if changes else []
        except StoreFull:  # new keys wait for room, and the others mustn't look silent
            if len(old := [each for each in revisions if each.old]) < len(revisions):
                self._store(old, pending, token)
            raise
        except StoreUnavailable:
            self._steps.allowance.note_failure(began)
            for each in changes:
                pending[each.key].doubt(token)
            raise
        lost = {each.key for each, done in zip(changes, answers, strict=True) if not done}
        for each in revisions:
            if each.key not in lost:
                del pending[each.key]
                self._replica.to_visit.pop(each.key, None)
                self._rule.note_stored(each.key, each.new)


def _head_in(found: Found, key: str) -> str:
    return found.rows[key].value if key in found.rows else ""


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
