"""The types, as a user's checker sees them."""

import textwrap

import pytest
from mypy import api
from support import run_python


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """One cache for the checker, so that it reads the standard library only once."""
    return tmp_path_factory.mktemp("mypy")


def test_types_are_inferred(cache):
    program = """
        from typing import Any, assert_type
        from timeoutmap import Event, Gap, Joined, TimeOut, TimeoutMap

        assert_type(TimeoutMap[str](5), TimeoutMap[str, Any])
        with TimeoutMap[str, int](5) as m:
            assert_type(m.get("a"), int | None)
            assert_type(m.pop("a", "none"), int | str)
            assert_type(list(m.items()), list[tuple[str, int]])
            m.insert_or_update(1)  # type: ignore[arg-type]
            m.insert_or_update("a", "b")  # type: ignore[arg-type]

            @m.on_timeout
            def gone(event: TimeOut[str, int]) -> None: ...

            def hear(event: Event[str]) -> None: ...

            m.subscribe(hear)
            for event in m.events():
                match event:
                    case Joined(key, value):
                        assert_type((key, value), tuple[str, int])
                    case Gap():
                        pass

        from datetime import datetime
        from timeoutmap import Contact, DeviceTimedOut, MemberJoined, Presence, PresenceEvent
        from timeoutmap import Status, StatusChanged

        assert_type(Presence(), Presence[Any, Any])
        assert_type(Presence[int](), Presence[int, Any])
        with Presence[int, str]() as chat:
            assert_type(chat.members("x"), dict[int, Status])
            assert_type(chat.typists("x"), set[int])
            assert_type(chat.contacts([1]), dict[int, Contact])
            chat.join(1, "x")  # type: ignore[arg-type]
            chat.events(users=["ann"])  # type: ignore[list-item]

            @chat.on_timeout(group="g")
            def close(event: DeviceTimedOut[int]) -> str:
                return ""

            def of_others(event: PresenceEvent[str, str]) -> None: ...

            assert_type(close(DeviceTimedOut(1, None)), str)
            chat.subscribe(of_others)  # type: ignore[arg-type]
            for news in chat.events():
                match news:
                    case MemberJoined(room, user):
                        assert_type((room, user), tuple[str, int])
                    case StatusChanged():
                        assert_type(news.last_seen, datetime | None)

        from timeoutmap.watchdog import Down, FeedLost, Health, Late, Watchdog, WatchdogEvent
        from timeoutmap.watchdog import Watched

        with Watchdog[str](60) as fleet:
            assert_type(fleet.get("a"), Watched[str] | None)
            assert_type(fleet.watched(Health.DOWN), dict[str, Watched[str]])
            fleet.heartbeat(1)  # type: ignore[arg-type]

            @fleet.on_alarm(group="g")
            def page(alarm: Down[str] | FeedLost) -> int:
                assert_type((alarm.key, alarm.reason), tuple[str | None, str | None])
                return 0

            def of_keys_alone(alarm: Down[str]) -> None: ...

            def note(event: WatchdogEvent[str]) -> None: ...

            assert_type(page(FeedLost()), int)
            fleet.on_alarm(of_keys_alone)  # type: ignore[arg-type]
            fleet.subscribe(note)
            for change in fleet.events():
                match change:
                    case Late(name):
                        assert_type(name, str)
    """
    options = ["--strict", "--config-file=", f"--cache-dir={cache}"]
    report, _, status = api.run([*options, "-c", textwrap.dedent(program)])
    assert status == 0, report


@pytest.mark.parametrize("has_redis", [True, False])
def test_a_wrong_store_or_option_is_refused(tmp_path, cache, has_redis):
    # A strict checker fails on a needless `ignore`, so each of these lines must be an error.
    program = """
        from timeoutmap import Presence
        from timeoutmap.schedule import Scheduler, every
        from timeoutmap.shared import SharedTimeoutMap
        from timeoutmap.viewer import StoreView
        from timeoutmap.watchdog import Watchdog
        from timeoutmap.web import create_app

        SharedTimeoutMap(5, store=12345, name="m", pauses="count")  # type: ignore[arg-type]
        Presence(store=12345)  # type: ignore[arg-type]
        Scheduler(store=12345)  # type: ignore[arg-type]
        Watchdog(5, store=12345)  # type: ignore[arg-type]
        StoreView(12345)  # type: ignore[arg-type]
        create_app(12345)  # type: ignore[arg-type]

        jobs = Scheduler(store="sqlite:///a.db")
        jobs.update("r", every(5), grace=5, params={"a": 1}, retry=None)
        jobs.update("r", grase=5)  # type: ignore[call-arg]
        jobs.update("r", catch_up="some")  # type: ignore[arg-type]
    """
    with_clients = """
        import redis

        SharedTimeoutMap[str](5, store=redis.Redis(), name="m", pauses="count")
        Presence(store=redis.RedisCluster())
    """
    # To the checker, a package that it skips is the same as one that is missing.
    config = tmp_path / "mypy.ini"
    config.write_text("[mypy]\n" + "[mypy-redis.*]\nfollow_imports = skip\n" * (not has_redis))
    options = ["--strict", f"--config-file={config}", f"--cache-dir={cache}"]
    report, _, status = api.run(
        [*options, "-c", textwrap.dedent(program + with_clients * has_redis)]
    )
    assert status == 0, report


def test_the_types_import_no_driver():
    program = """
        import sys, timeoutmap, timeoutmap.schedule, timeoutmap.shared, timeoutmap.viewer
        import timeoutmap.watchdog
        print({"redis", "psycopg"} & set(sys.modules))
    """
    assert run_python(program) == ["set()"]
