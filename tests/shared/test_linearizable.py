"""Each confirmed call takes effect at one instant between its call and its return."""

import json
import subprocess
import time
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import pytest
from relay import make_trouble, way_to
from support import PATIENCE, python, running

SECONDS, LATENCIES = 3, (0, 0, 0.001, 0.003)
NAMES = ["set", "get", "setdefault", "touch", "pop", "remove", "touch if", "remove if"]
RAISED = "raised"

# All callers fight over one key, which changes with the time so that each history is short.
CALLER = """
    import json, logging, random, sys, time
    from timeoutmap import StoreUnavailable
    from timeoutmap.shared import SharedTimeoutMap

    logging.disable(logging.WARNING)
    url, seed, seconds, *names = sys.argv[1:]
    m = SharedTimeoutMap(1000, store=url, name="m", pauses="count")
    dice, calls, known = random.Random(seed), [], "nothing"
    methods = {
        "set": lambda: m.__setitem__(key, value),
        "get": lambda: m.get(key),
        "setdefault": lambda: m.setdefault(key, value),
        "touch": lambda: m.touch(key, value),
        "pop": lambda: m.pop(key, None),
        "remove": lambda: m.remove(key),
        "touch if": lambda: m.touch(key, value, if_value=known),
        "remove if": lambda: m.remove(key, if_value=known),
    }
    m.flush()
    print("ready")
    start = float(input())
    while (elapsed := time.monotonic() - start) < float(seconds):
        name, key, value = dice.choice(names), int(elapsed * 10), f"{seed}.{len(calls)}"
        began = time.monotonic()
        try:
            result = methods[name]()
        except StoreUnavailable:
            result = "raised"
        calls.append([key, name, value, known, result, began, time.monotonic()])
        if name == "set" or (name.startswith("touch") and result is True):
            known = value
        elif isinstance(result, str):
            known = result
        time.sleep(0.03 if result == "raised" else dice.random() * 0.002)
    print(json.dumps(calls))
"""


class Call(NamedTuple):
    name: str
    value: str
    if_value: str
    result: object
    began: float
    ended: float

    def apply(self, held):
        """Return the result, and the key's value afterwards. An absent key holds `None`."""
        fits = held == self.if_value if self.name.endswith(" if") else held is not None
        match self.name.removesuffix(" if"):
            case "set":
                return None, self.value
            case "get":
                return held, held
            case "setdefault":
                return held or self.value, held or self.value
            case "touch":
                return fits, self.value if fits else held
            case "pop":
                return held, None
            case "remove":
                return fits, None if fits else held


def is_linearizable(calls):
    """A call that raised may take effect at any time after it began, or never."""

    @cache
    def can_finish(left, held):
        ends = [call.ended for call in left if call.result != RAISED]
        if not ends:
            return True
        first_end = min(ends)
        for call in left:
            if call.began <= first_end:
                result, after = call.apply(held)
                fits = after != held if call.result == RAISED else result == call.result
                if fits and can_finish(left - {call}, after):
                    return True
        return False

    return can_finish(frozenset(calls), None)


def call(name, value, result, began, ended=None, if_value=""):
    return Call(name, value, if_value, result, began, ended or began)


SET_A = call("set", "a", None, 1)


@pytest.mark.parametrize(
    ("calls", "verdict"),
    [
        ([call("setdefault", "a", "a", 1, 3), call("setdefault", "b", "b", 2, 4)], False),
        ([call("setdefault", "a", "b", 1, 3), call("setdefault", "b", "b", 2, 4)], True),
        ([SET_A, call("get", "", None, 2)], False),
        ([SET_A, call("get", "", None, 0, 2)], True),
        ([SET_A, call("pop", "", "a", 2, 4), call("pop", "", "a", 3, 5)], False),
        ([SET_A, call("remove if", "", True, 2, if_value="b")], False),
        ([SET_A, call("touch if", "b", False, 2, if_value="a")], False),
        ([call("set", "a", RAISED, 1), call("get", "", None, 2), call("get", "", "a", 3)], True),
        ([call("set", "a", RAISED, 1), call("pop", "", "a", 2), call("get", "", "a", 3)], False),
        ([call("get", "", "a", 1), call("set", "a", RAISED, 2)], False),
    ],
)
def test_the_checker_allows_only_what_is_promised(calls, verdict):
    assert is_linearizable(calls) == verdict


def test_confirmed_calls_through_bad_links_have_a_linearization(store, stack):
    ways, callers = [], []
    for number, latency in enumerate(LATENCIES):
        ways.append(way := stack.enter_context(way_to(store)))
        way.latency = latency
        command = python(CALLER, way.url, number, SECONDS, *NAMES)
        callers.append(
            stack.enter_context(running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        )
    assert [caller.stdout.readline() for caller in callers] == ["ready\n"] * len(callers)
    start = time.monotonic()  # which is the same clock in every process
    for caller in callers:
        print(start, file=caller.stdin, flush=True)
    make_trouble(ways, callers, time.time() + SECONDS)
    history = defaultdict(list)
    for caller in callers:
        for key, *fields in json.loads(caller.communicate("", PATIENCE)[0]):
            history[key].append(Call(*fields))

    for calls in history.values():
        assert is_linearizable(calls), "\n".join(
            f"{c.began - start:.4f} to {c.ended - start:.4f}: {c.name} {c[1:3]} -> {c.result}"
            for c in sorted(calls, key=lambda each: each.began)
        )
    answered = Counter(c.name for calls in history.values() for c in calls if c.result != RAISED)
    assert min(answered[name] for name in NAMES) >= 3, "too few calls got through to show anything"
