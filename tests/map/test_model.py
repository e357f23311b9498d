"""Both indexes against a plain model, and against recorded traffic."""

import csv
import os
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support import START, at, check_invariants

from timeoutmap import Joined, Removed, TimeOut, TimeoutMap
from timeoutmap._core.deadlines import Deadlines
from timeoutmap.testing import ManualClock

keys = st.sampled_from(["a", "b", "c", 1, ("d", 2)])
values = st.sampled_from([..., None, 1, 2])
spans = st.sampled_from([0.25, 1, 4, 9.75, 10, 30])


class Machine(RuleBasedStateMachine):
    def __init__(self, index, listen):
        super().__init__()
        self.clock = ManualClock(START)
        self.map = TimeoutMap(10, clock=self.clock, index=index)
        self.heard, self.expected = [], []
        self.kinds = (Joined, TimeOut, Removed) if listen == "subscribe" else (TimeOut,)
        getattr(self.map, listen)(self.heard.append)
        self.now = 0
        self.model = {}  # key: (last seen, timeout, value)

    def pass_time(self, span):
        self.now += span
        for key, (seen, timeout, value) in list(self.model.items()):
            if seen + timeout <= self.now:
                del self.model[key]
                self.expected.append((TimeOut(key, value), at(seen)))

    def model_beat(self, key, value=..., timeout=None, age=0):
        seen = self.now - max(age, 0)
        joins = key not in self.model
        last, usual, kept = self.model.get(key, (seen, 10, None))
        if seen < last or seen + (timeout or usual) <= self.now:
            return False
        self.model[key] = seen, timeout or usual, kept if value is ... else value
        if joins:
            self.expected.append((Joined(key, self.model[key][2]), at(seen)))
        return joins

    @rule(key=keys, value=values, timeout=st.none() | spans, age=st.none() | spans | st.just(-3))
    def beat(self, key, value, timeout, age):
        options = {} if value is ... else {"value": value}
        seen_at = None if age is None else at(self.now - age)
        joined = self.map.insert_or_update(key, timeout=timeout, seen_at=seen_at, **options)
        assert joined == self.model_beat(key, value, timeout, age or 0)

    @rule(key=keys)
    def plain_beat(self, key):
        assert self.map.insert_or_update(key) == self.model_beat(key)

    @rule(batch=st.lists(keys, max_size=4))
    def beat_many(self, batch):
        assert self.map.insert_or_update_many(batch) == sum(map(self.model_beat, batch))

    @rule(key=keys)
    def touch(self, key):
        assert self.map.touch(key) == (key in self.model)
        if key in self.model:
            self.model_beat(key)

    @rule(key=keys)
    def remove(self, key):
        assert self.map.remove(key) == (key in self.model)
        if entry := self.model.pop(key, None):
            self.expected.append((Removed(key, entry[2]), at(entry[0])))

    @rule(span=spans)
    def jump(self, span):
        self.clock.jump(span)
        self.pass_time(span)

    @rule(span=spans)
    def advance(self, span):
        self.clock.advance(span)
        self.pass_time(span)
        heard = [(event, event.last_seen) for event in self.heard]
        expected = [pair for pair in self.expected if isinstance(pair[0], self.kinds)]
        for events in heard, expected:
            events.sort(key=lambda pair: repr(pair[0].key))
        assert heard == expected

    @rule(key=keys)
    def read(self, key):
        assert (key in self.map) == (key in self.model)
        if key in self.model:
            seen, timeout, value = self.model[key]
            assert (self.map[key], self.map.last_seen(key)) == (value, at(seen))
            assert self.map.remaining(key) == seen + timeout - self.now

    @rule()
    def read_all(self):
        assert len(self.map) == len(self.model)
        assert dict(self.map.items()) == {key: entry[2] for key, entry in self.model.items()}

    @invariant()
    def is_sound(self):
        check_invariants(self.map)

    def teardown(self):
        self.advance(100)


@pytest.mark.parametrize("listen", ["subscribe", "on_timeout"])
@pytest.mark.parametrize("index", ["sorted", "scan"])
def test_the_map_follows_the_model(index, listen, monkeypatch):
    monkeypatch.setattr(Deadlines, "spare_entries", 1)  # so that five keys make it tidy up
    run_state_machine_as_test(
        lambda: Machine(index, listen),
        settings=settings(max_examples=100, stateful_step_count=60),
    )


@pytest.mark.parametrize("own", [1, 10, 100])
@pytest.mark.parametrize("call", ["insert_or_update", "insert_or_update_many"])
def test_a_heartbeat_that_precedes_the_poll_is_held_to_the_keys_timeout(own, call):
    clock, key = ManualClock(), "a"
    m = TimeoutMap(10, clock=clock)
    m.insert_or_update("overdue", timeout=0.5)
    m.insert_or_update(key, timeout=own)
    argument = [key] if call.endswith("many") else key
    clock.jump(own - 0.001)
    assert not getattr(m, call)(argument)
    assert m.remaining(key) == own
    clock.jump(own)
    assert getattr(m, call)(argument)


@pytest.mark.parametrize("index", ["sorted", "scan"])
@pytest.mark.parametrize(
    ("name", "timeout", "joins", "peak"),
    [
        ("irc_seconds", 300, 2716, 26),
        ("irc_ubuntu_minutes", 300, 17179, 690),
        ("ais_ny_harbor", 200, 609, 261),
        ("ais_ny_harbor", 180, 1845, 259),
    ],
)
def test_recorded_traffic(name, timeout, joins, peak, index, manual_clock):
    folder = os.environ.get("TIMEOUTMAP_TRACES")
    if not folder:
        pytest.skip("TIMEOUTMAP_TRACES doesn't name a folder of heartbeat traces")
    gone, sizes, joined, now = [], set(), 0, 0
    m = TimeoutMap(timeout, clock=manual_clock, index=index, on_timeout=gone.append)
    with Path(folder, f"{name}.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            manual_clock.advance(int(row["seconds"]) - now)
            now = int(row["seconds"])
            joined += m.insert_or_update(row["key"])
            sizes.add(len(m))
    manual_clock.advance(timeout)
    assert (joined, len(gone), max(sizes), len(m)) == (joins, joins, peak, 0)
