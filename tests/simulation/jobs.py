"""The scheduler as a subject: every process declares the same jobs, and no slot may be lost."""

from functools import partial

from timeoutmap import DataLost, StoreUnavailable
from timeoutmap._stores.protocols import Record
from timeoutmap.schedule import Retry, Scheduler, current_run, every
from timeoutmap.schedule._stored.records import SPACE, decode

from .world import LEASE

PERIODS = {"often": 2, "seldom": 7}
MOST_DEATHS = 4  # a slot whose process dies is run again, up to three more times


class Slots:
    """One job's slots, in seconds on the store's clock."""

    def __init__(self):
        self.first = None  # that was due in the store, since it last lost data
        self.claims = {}  # the tokens of each slot's claims
        self.failures = {}
        self.done = set()

    def is_settled(self, slot):
        deaths = len(self.claims.get(slot, ())) - self.failures.get(slot, 0)
        return slot in self.done or deaths >= MOST_DEATHS


class JobsSubject:
    name = "jobs"

    def __init__(self, world, timeout, has_short_log):
        self.world = world
        self._slots = {id: Slots() for id in PERIODS}
        self._has_had_fault = False

    # What the program does.

    def open(self, **where):
        return Scheduler(tz="UTC", lease=LEASE, on_error=self._on_error, **where)

    def set_up(self, member):
        retry, task = Retry(attempts=1000, delay=0.2, factor=1), partial(self._task, member)
        for id, period in PERIODS.items():
            member.object.add(id, every(seconds=period), task, catch_up="all", retry=retry)
        member.object.start()

    def poll(self, member):
        has_more = member.object._stored.keep_up()
        member.object._dispatcher.poll()
        return 0.01 if has_more else 0.1 if member.object._runs else 0.25

    def _task(self, member):
        world, run = self.world, current_run()
        slots, slot = self._slots[run.job_id], round(run.slot.timestamp())
        if not world.is_calm and world.chance(0.03):
            self._has_had_fault = True
            member.process.crash()
        if not member.process.is_alive:
            return
        if not world.is_calm and world.chance(0.1):
            slots.failures[slot] = slots.failures.get(slot, 0) + 1
            raise ConnectionError("the mail server is busy")
        world.note(f"{member} runs {run.job_id} for {slot}")
        is_repeat = slot in slots.done
        world.require(self._has_had_fault or not is_repeat, f"{run.job_id} ran {slot} twice")
        slots.done.add(slot)

    def _on_error(self, error, run):
        is_expected = isinstance(error, ConnectionError | StoreUnavailable | DataLost)
        self.world.require(is_expected, f"on_error got {error!r}")

    # What the checks are told.

    def on_transaction(self, member, wrote):
        if wrote:
            self._read_jobs()

    def on_clean_poll(self, member):
        pass

    def on_fault(self, fault):
        self._has_had_fault = True

    def on_clock_step(self, seconds):
        pass

    def on_data_lost(self):
        """The slots from before are lost with the data, but the jobs must be declared again."""
        for slots in self._slots.values():
            slots.first, slots.claims, slots.failures = None, {}, {}
        self._read_jobs()

    def check_at_end(self):
        world = self.world
        for id, slots in self._slots.items():
            world.require(slots.first is not None, f"the job {id} is gone")
            due = range(slots.first or int(world.wall), int(world.wall) - 1, PERIODS[id])
            begun = [slot for slot in slots.claims if not world.wall - 2 < slot <= world.wall]
            lost = sorted({slot for slot in (*due, *begun) if not slots.is_settled(slot)})
            world.require(not lost, f"the job {id} never ran for {lost}")

    def _read_jobs(self):
        sql = "SELECT id, version, wake, task, body FROM timeoutmap_record_v3 WHERE space = ?"
        for row in self.world.db.execute(f"{sql} AND task != ''", [SPACE + self.name]):
            slots, state = self._slots[row[0]], decode(Record(*row))
            slots.first = slots.first or state.next_us // 10**6
            for attempt in state.attempts:
                if attempt.token:
                    slots.claims.setdefault(attempt.slot_us // 10**6, set()).add(attempt.token)
