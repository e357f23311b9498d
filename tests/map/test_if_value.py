"""`if_value` in memory, where a value may be any object. The contract suite has the rest."""

import pytest
from support import check_invariants, in_threads

from timeoutmap import Closed, TimeoutMap

both_calls = pytest.mark.parametrize("call", [TimeoutMap.touch, TimeoutMap.remove])


class Token:
    """It equals everything, and does something when it is compared."""

    def __init__(self, meanwhile):
        self.meanwhile = meanwhile

    def __eq__(self, other):
        self.meanwhile()
        return True


@pytest.fixture
def m(manual_clock):
    with TimeoutMap(10, clock=manual_clock) as m:
        yield m


@both_calls
def test_values_are_compared_as_in_a_list(m, call):
    nan = float("nan")
    m.update(equal=[1], same=nan, other=nan)
    assert call(m, "equal", if_value=[1.0]) is call(m, "same", if_value=nan) is True
    assert call(m, "other", if_value=float("nan")) is False


@both_calls
def test_a_comparison_that_raises_changes_nothing(m, manual_clock, call):
    m["a"] = Token(lambda: 1 / 0)
    manual_clock.advance(4)
    with pytest.raises(ZeroDivisionError):
        call(m, "a", if_value=1)
    assert m.remaining("a") == 6
    check_invariants(m)


@both_calls
@pytest.mark.parametrize("successor", ["mine", "another's"])
def test_a_slow_comparison_holds_no_one_up_and_yields_to_a_new_value(m, call, successor):
    m["a"] = Token(lambda: in_threads(lambda: m.update(a=successor)))
    assert call(m, "a", if_value="mine") == (successor == "mine")
    assert successor == "mine" or m["a"] == successor


@both_calls
def test_a_key_that_times_out_during_the_comparison_stays_out(m, manual_clock, call):
    m["a"] = Token(lambda: manual_clock.jump(10))
    assert (call(m, "a", if_value=1), list(m), m.stats().timeouts) == (False, [], 1)


@both_calls
@pytest.mark.parametrize("value", ["mine", "another's"])
def test_a_closed_map_refuses_whatever_the_value(m, call, value):
    m["a"] = value
    m.close()
    with pytest.raises(Closed):
        call(m, "a", if_value="mine")


def test_a_finalizer_that_cuts_into_a_step_gives_up_only_its_own_lock(m):
    def finalizer():
        return [
            call(key, if_value="mine") for key in ("a", "b", "a") for call in (m.touch, m.remove)
        ]

    m.update(a="mine", b="another's")
    assert m._lock.run(finalizer) == [True, True, False, False, False, False]
    assert dict(m) == {"b": "another's"}
