"""A key ends up the same in whichever order the writes reach the store."""

from itertools import permutations, product

import pytest

from timeoutmap._stores.codec import encode_key
from timeoutmap._stores.protocols import BATCH, BEAT, REMOVE, TOUCH, Detail

USUAL, OWN = 1000, 5000  # seconds


def in_order(calls):
    """Return the value and the timeout that calls leave, or None if the key is absent."""
    state = None
    for number, call in enumerate(calls):
        if call == "remove":
            state = None
        elif state or call != "touch":
            value, timeout = state or (None, USUAL)
            state = (
                number if call in ("value", "touch") else value,
                OWN if call == "timeout" else timeout,
            )
    return state


def as_operation(key, number, call, start_us):
    made_us = start_us + 1000 * number
    detail = Detail("", 0, OWN * 1000, made_us) if call == "timeout" else None
    if call in ("value", "touch"):
        detail = Detail(str(number), made_us)
    return {"remove": REMOVE, "touch": TOUCH}.get(call, BEAT), encode_key(key), made_us, detail


def play(m, cases):
    """Give each case a key. A case is calls in the order of their making, and of their arrival."""
    stored = m._stored
    m.flush()
    start_us = stored.steps.clock.stamper()(stored.steps.clock.read()) - 50_000
    for turn in range(len(cases[0][0])):
        operations = [
            as_operation(key, arrival[turn], calls[arrival[turn]], start_us)
            for key, (calls, arrival) in enumerate(cases)
        ]
        for first in range(0, len(operations), BATCH):
            batch = operations[first : first + BATCH]
            apply = stored.steps.apply
            stored.ask(stored.steps.until_in_time, lambda b=batch, f=apply: f(b, USUAL * 1000))
    now, _, rows = stored.ask(stored.keys.get, list(map(encode_key, range(len(cases)))))
    ends = {
        int(row.key): (int(row.value) if row.value else None, round((row.deadline - now) / 1e3, -3))
        for row in rows
    }
    return {case: ends.get(key) for key, case in enumerate(cases)}


def test_every_order_of_four_writes_ends_as_the_order_of_their_making(connect, store):
    calls = product(["beat", "value", "timeout", "remove"], repeat=4)
    ends = play(connect(store, USUAL), list(product(calls, permutations(range(4)))))
    assert {case: end for case, end in ends.items() if end != in_order(case[0])} == {}


@pytest.mark.parametrize(
    ("calls", "arrival"),
    [
        ("beat remove touch beat", (0, 2, 3, 1)),
        ("beat remove touch beat", (0, 3, 2, 1)),
        ("beat remove beat touch", (0, 2, 3, 1)),
        ("beat remove beat touch", (0, 3, 2, 1)),
    ],
)
def test_a_value_from_touch_outlives_a_late_removal_only_if_the_key_was_back(
    connect, store, calls, arrival
):
    case = tuple(calls.split()), arrival
    assert play(connect(store, USUAL), [case]) == {case: in_order(case[0])}
