"""Several processes write through bad links, and what is left must fit the order of their calls."""

import json
import subprocess
import time
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import pytest
from relay import Relay, make_trouble, way_to
from support import PATIENCE, python, replay, running

from timeoutmap import Gap, Joined

SEED, SECONDS, LATENCIES = 1, 3, (0, 0.001, 0.003)
ABSENT, RAISED = "absent", "raised"

# The keys change with the time, so that each has a short history whose end tells much.
WRITER = """
    import json, logging, random, statistics, sys, time, timeit
    from timeoutmap import StoreUnavailable
    from timeoutmap.shared import SharedTimeoutMap

    logging.disable(logging.WARNING)
    url, seed, seconds = sys.argv[1:]
    m = SharedTimeoutMap(1000, store=url, name="m", pauses="count")
    dice, calls = random.Random(seed), []
    methods = dict(set=m.__setitem__, beat=m.insert_or_update, touch=m.touch, remove=m.remove)
    m.flush()
    print(statistics.median(timeit.repeat(lambda: "key" in m, number=1, repeat=9)))
    start = float(input())
    while (elapsed := time.time() - start) < float(seconds):
        name = dice.choice(["set", "beat", "beat", "beat", "touch", "remove", "remove"])
        key = f"{int(elapsed * 6)}-{dice.randrange(8)}"
        has_value = name == "set" or (name != "remove" and dice.random() < 0.5)
        value = f"{seed}.{len(calls)}" if has_value else None
        began = time.time()
        try:
            result = methods[name](key, *[value] * has_value)
        except StoreUnavailable:
            result = "raised"
        calls.append([key, name, value, began, time.time(), result])
        time.sleep(dice.random() * 0.01)
    input()
    while True:
        try:
            m.flush()
            break
        except StoreUnavailable:
            time.sleep(0.01)
    print(json.dumps(calls))
"""


class Call(NamedTuple):
    name: str
    value: str | None
    began: float
    ended: float
    result: object = None

    def outcomes(self, state):
        if self.name == "remove":
            after = ABSENT
        elif self.name == "touch" and (state == ABSENT or self.result is False):
            after = state
        else:
            after = self.value or (None if state == ABSENT else state)
        return {after, state} if self.result == RAISED else {after}


def possible_ends(writers, slack):
    """Return the states that one key may be left in, given each writer's calls on it."""

    @cache
    def ends(places, state):
        heads = {n: writers[n][at] for n, at in enumerate(places) if at < len(writers[n])}
        if not heads:
            return {state}
        first_end = min(call.ended for call in heads.values())
        return {
            end
            for n, call in heads.items()
            if call.began <= first_end + slack
            for after in call.outcomes(state)
            for end in ends((*places[:n], places[n] + 1, *places[n + 1 :]), after)
        }

    return ends((0,) * len(writers), ABSENT)


def calls(text):
    """Read "set:a@1 remove@2!" as two instant calls, of which the second raised."""
    for word in text.split():
        what, when = word.rstrip("!").split("@")
        name, _, value = what.partition(":")
        result = RAISED if word.endswith("!") else None
        yield Call(name, value or None, float(when), float(when), result)


@pytest.mark.parametrize(
    ("one", "other", "ends"),
    [
        ("beat:a@1 remove@1", "", {ABSENT}),
        ("beat:a@1", "remove@2", {ABSENT}),
        ("beat:a@1", "remove@1.05", {ABSENT, "a"}),
        ("beat:a@1 beat@3", "remove@2", {None}),
        ("beat:a@1", "beat@2", {"a"}),
        ("set:a@1 remove@2", "touch:b@2", {ABSENT}),
        ("set:a@1 set:b@2!", "", {"a", "b"}),
        ("set:a@1! remove@2!", "set:b@3", {"b"}),
    ],
)
def test_the_checker_allows_only_what_is_promised(one, other, ends):
    assert possible_ends([list(calls(one)), list(calls(other))], 0.1) == ends


def test_what_several_writers_leave_fits_the_order_of_their_calls(connect, store, stack):
    m, ways, writers = connect(store), [], []
    stream = m.events()
    for number, latency in enumerate(LATENCIES):
        ways.append(way := stack.enter_context(way_to(store)))
        way.latency = latency
        command = python(WRITER, way.url, f"{SEED}.{number}", SECONDS)
        writers.append(
            stack.enter_context(running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        )
    slack = max(float(writer.stdout.readline()) for writer in writers) + 0.002
    start = time.time()
    for writer in writers:
        print(start, file=writer.stdin, flush=True)
    make_trouble(ways, writers, start + SECONDS)
    relays = [way for way in ways if isinstance(way, Relay)]
    for relay in relays:
        relay.deliver_late()
    history = defaultdict(lambda: [[] for _ in writers])
    for number, writer in enumerate(writers):
        for key, *call in json.loads(writer.communicate("\n", PATIENCE / 2)[0]):
            history[key][number].append(Call(*call))
    left = dict(m.items())
    m.close()
    events = list(stream)

    assert Gap() not in events
    assert replay(events) == set(left) <= set(history)
    joins, telling = Counter(event.key for event in events if isinstance(event, Joined)), 0
    for key, by_writer in history.items():
        made = sorted((c.began - start, n, c) for n, own in enumerate(by_writer) for c in own)
        story = "\n".join(
            f"{at:.4f} to {c.ended - start:.4f}: writer {n} {c.name}({c.value or ''}) -> {c.result}"
            for at, n, c in made
        )
        ends = possible_ends(by_writer, slack)
        assert left.get(key, ABSENT) in ends, f"{key}, with {slack:.4f} s of slack:\n{story}"
        assert joins[key] <= sum(c.name in ("set", "beat") for _, _, c in made), story
        telling += len(ends) == 1 and sum(map(bool, by_writer)) > 1
    assert telling >= 10, "too few calls got through for the history to show anything"
