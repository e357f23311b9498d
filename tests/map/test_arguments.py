"""Bad input is refused at the call, by name."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from fractions import Fraction
from functools import partial, wraps

import pytest

from timeoutmap import Event, Gap, Joined, Removed, TimeOut, TimeoutMap, TimeoutMapError

BAD_DURATIONS = [0, -1, 0.0, float("nan"), float("inf"), 4e9, 10**40, timedelta(0), True, "5"]


@pytest.mark.parametrize("bad", BAD_DURATIONS, ids=lambda bad: repr(bad)[:20])
def test_bad_durations(bad, manual_clock):
    m = TimeoutMap(10, clock=manual_clock)
    m.insert_or_update("a")
    for name, call in [
        ("timeout", TimeoutMap),
        ("frequency", lambda bad: TimeoutMap(10, frequency=bad)),
        ("timeout", lambda bad: m.insert_or_update("a", timeout=bad)),
        ("timeout", m.flush),
        ("timeout", m.close),
    ]:
        with pytest.raises(TypeError if isinstance(bad, bool | str) else ValueError) as caught:
            call(bad)
        assert isinstance(caught.value, TimeoutMapError)
        assert str(caught.value).startswith(name)
        assert str(caught.value).endswith(repr(bad))
    assert m.touch("a")


@pytest.mark.parametrize("timeout", [1.5, Fraction(3, 2), timedelta(milliseconds=1500)])
def test_good_durations(timeout, manual_clock):
    m = TimeoutMap(timeout, clock=manual_clock)
    m.insert_or_update("a")
    assert m.remaining("a") == 1.5


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("index", "heap"),
        ("driver", "trio"),
        ("pauses", None),
        ("max_keys", 0),
        ("max_keys", 1.5),
        ("clock", 3),
        ("executor", 4),
        ("on_error", "log"),
    ],
)
def test_bad_options(name, bad):
    with pytest.raises(TimeoutMapError, match=f"{name} .* not {bad!r}"):
        TimeoutMap(10, **{name: bad})


def test_choices_ignore_case_and_spaces():
    with TimeoutMap(10, index="Scan", driver=" MANUAL ") as m:
        assert m.insert_or_update("a")


def test_only_the_thread_driver_takes_an_executor():
    with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="executor"):
        TimeoutMap(10, driver="manual", executor=pool)


@pytest.mark.parametrize("bad", [datetime(2026, 1, 1), 1e9])  # noqa: DTZ001
def test_seen_at_must_be_an_aware_datetime(bad, manual_clock):
    with pytest.raises(TimeoutMapError, match="seen_at"):
        TimeoutMap(10, clock=manual_clock).insert_or_update("a", seen_at=bad)


@pytest.mark.parametrize("keys", ["alf", b"alf"])
def test_a_batch_refuses_a_bare_string(keys, manual_clock):
    with pytest.raises(TypeError, match="alf"):
        TimeoutMap(10, clock=manual_clock).insert_or_update_many(keys)


async def handle(*_):
    pass


class Handler:
    async def __call__(self, event):
        pass


@pytest.mark.parametrize("callback", [handle, partial(handle, 1), Handler()])
@pytest.mark.parametrize("driver", ["thread", "manual"])
def test_a_coroutine_function_is_refused(callback, driver):
    with pytest.raises(TypeError, match='driver="asyncio"'):
        TimeoutMap(10, driver=driver).subscribe(callback)


def test_a_hidden_coroutine_is_reported(manual_clock, caplog):
    m = TimeoutMap(10, clock=manual_clock, on_timeout=lambda event: handle())
    m.insert_or_update("a")
    manual_clock.advance(10)
    assert 'driver="asyncio"' in caplog.text


def test_events_are_immutable_values():
    event = TimeOut[str, list]("a", [1])
    assert event == TimeOut(key="a", value=[1]) == copy.copy(event)
    assert pickle.loads(pickle.dumps(event)) == event
    assert event not in (TimeOut("a"), Removed("a", [1]), ("a", [1]))
    assert len({event, TimeOut("a", [1]), Gap(), Gap()}) == 2
    assert (repr(event), repr(Joined("b"))) == ("TimeOut('a', [1])", "Joined('b')")
    with pytest.raises(AttributeError):
        event.key = "b"
    match event:
        case TimeOut(key, value):
            assert (key, value) == ("a", [1])
        case _:
            pytest.fail("no match")
    assert isinstance(event, Event)


def test_a_map_is_not_copied():
    with pytest.raises(TypeError, match="can't be copied"):
        copy.copy(TimeoutMap(10))


def test_the_types_can_be_subscripted():
    assert len(TimeoutMap[str](10)) == len(TimeoutMap[str, int](10)) == 0
    assert Event[str] == Event[str] != Event[int]


def test_a_callback_that_cannot_take_its_arguments_is_refused_at_once():
    def page(event, urgent):
        raise AssertionError

    with pytest.raises(TypeError, match=r"called with \(event\), but .*page takes \(event, urgent"):
        TimeoutMap(10, on_timeout=page)
    with pytest.raises(TypeError, match=r"on_error is called with \(error, event\), but"):
        TimeoutMap(10, on_error=lambda error: None)
    with TimeoutMap(10, driver="manual") as m:
        for fitting in partial(page, urgent=True), print, max, wraps(page)(lambda event: None):
            m.subscribe(fitting).cancel()
