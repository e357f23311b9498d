"""The work of a group whose callback gets a burst of events in one call."""

import sys
from dataclasses import replace
from typing import Any

from ..._core.durations import MICROSECOND_NS, MILLISECOND_NS, NEVER
from ..._core.events import Gap
from ..._core.retry import wait_us
from ..._runtime.runtime import Runtime
from ..._runtime.windows import Window
from ..._stores.log import Line, lines, read
from .._stored import StoredKeys
from .lease import Lease, Place
from .tasks import GAP_LINE, Handler, Runner, Task
from .tenure import standing_at_end, standing_before

_MOST_EVENTS = 10_000
_BURST_LINE = Line(None, "", "burst", 0, "")  # a burst has no one line, and isn't a gap


class BurstTenure:
    """Invariant: the stored place moves only while the window is empty.

    So nothing needs parking. Whoever comes after a crash finds the same events in the log, and
    begins with what stands if we did. The log isn't read during a call, and a call that fails
    leaves the window open, so the next attempt has the later events too.
    """

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, lease: Lease, handler: Handler
    ) -> None:
        assert handler.gathering
        assert handler.standing
        self._stored, self._lease, self._handler = stored, lease, handler
        self._window, self._standing = Window(handler.gathering), handler.standing
        endless = replace(handler.retry, attempts=sys.maxsize)
        self.runner = Runner(runtime, lease, handler._replace(retry=endless))
        self._read_to = self._done_to = lease.progress.place
        self._is_new = not lease.progress.adopted_epoch  # no tenure has saved any progress yet
        self._has_progress = self._is_calling = self._is_full = self._has_waited = False
        self._failures = 0

    @property
    def next_retry_ns(self) -> int:
        return NEVER if self._is_calling else self._window.ends_ns

    def save(self, hold: bool = True) -> None:
        """Store what the callback has done, and renew the lease or give it up."""
        for task in self.runner.collect():
            if task.line is _BURST_LINE:
                self._take_back(task)
        if not (self._is_new or self._window.events):
            self._done_to, self._has_progress = self._read_to, True
        progress = saved = self._lease.progress
        if self._has_progress:
            epoch = saved.adopted_epoch or saved.epoch
            progress = saved._replace(place=self._done_to, adopted_epoch=epoch)
        retrying = len(self._window.events) if self._failures else 0
        progress = progress.with_delays(retrying, self._is_calling, self._lease.now_ms())
        if progress != saved or self._lease.is_due() or not hold:
            self._lease.save(progress, hold)

    def advance(self, end: int, eager: bool, closing: bool) -> bool:
        """Read a stretch of the log, or else call back if it is time. Return whether to go on."""
        if self._is_calling:
            return False
        if self._is_new:
            self._add(standing_before(self._read_to, self._stored, self._handler, self._standing))
            self._is_new = False
        if not self._is_full and self._read_to.cursor != end and self._read_log(end):
            return True
        # A program that runs only for a moment, as from cron, would never see a window end.
        is_early = (closing or self._has_waited) and not self._failures
        window, self._has_waited = self._window, False
        if window.events and (is_early or window.ends_ns <= self._lease.read_clock()):
            self.runner.issue([Task(_BURST_LINE, 0, window.combined(), self._failures)])
            self._is_calling = True
        elif not window.events:
            self.save()  # so that lines with nothing for us don't count as lag
        return False

    def _take_back(self, task: Task) -> None:
        self._is_calling = False
        if task.finished:
            self._window.shut()
            # What didn't fit in this call has waited as long as what did.
            self._has_waited, self._is_full, self._failures = self._is_full, False, 0
        elif task.failed:
            self._failures = task.failures
            wait_ns = wait_us(self._handler.retry, task.failures) * MICROSECOND_NS
            self._window.ends_ns = self._lease.read_clock() + max(wait_ns, MILLISECOND_NS)
            self.runner.resume(task.line.key, ())

    def _read_log(self, end: int) -> bool:
        gap, entries, cursor, end = read(self._stored.keys, self._read_to.cursor, end)
        if gap:
            self._read_to, found = standing_at_end(self._stored, self._standing)
            self._add(found)
            self.runner.issue([Task(GAP_LINE, 0, Gap())])
            return True
        for entry in entries:
            if entry.last > end:
                return False
            for line in lines(entry, self._stored.report_unreadable):
                if (line.id or 0) >= self._read_to.next_id and not self._add_if_room(line):
                    self._read_to, self._is_full = Place.before(line.id or 0, entry), True
                    return False
            self._read_to = Place(entry.last, entry.total)
        return cursor < end

    def _add_if_room(self, line: Line) -> bool:
        events = self._events_of(line)
        if has_room := not events or len(self._window.events) + len(events) <= _MOST_EVENTS:
            self._window.add(events, self._lease.read_clock())
        return has_room

    def _add(self, standing: list[Line]) -> None:
        for line in standing:
            self._window.add(self._events_of(line), self._lease.read_clock())

    def _events_of(self, line: Line) -> list[Any]:
        events = self._handler.decode(line, self._handler.topics)
        return [event for event in events if event is not None]
