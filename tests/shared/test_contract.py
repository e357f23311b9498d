"""One contract for the map in memory, on SQLite, Redis, a Redis Cluster and PostgreSQL."""

import asyncio
import random
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from servers import redis_cluster
from support import in_threads, replay, wait_until

from timeoutmap import Closed, Gap, InvalidType, InvalidValue, Joined, Removed, TimeOut, TimeoutMap

KEYS = ["a", "1", 1, b"1", ("a", 1), ("a", (b"", -(10**30))), (), "", 'é\t"\n\\', "\ud800"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture(
    params=["memory", "sqlite", "redis", "postgres", "cluster", "cluster client", "client"]
)
def make(request, connect, stack):
    """Returns a map, whose `subscribe` and `on_timeout` need no group."""
    if request.param == "memory":
        return lambda timeout=1000, clock=None: stack.enter_context(
            TimeoutMap(timeout, pauses="count", clock=clock)
        )
    import redis

    if request.param.startswith("cluster"):
        nodes = request.getfixturevalue("cluster")
        for node in nodes:
            node.command("FLUSHALL")
        store = nodes[0].url
        if request.param == "cluster client":
            store = stack.enter_context(redis.RedisCluster.from_url(store))
    elif request.param == "client":
        url = request.getfixturevalue("redis_url")
        store = stack.enter_context(redis.Redis.from_url(url, decode_responses=True, protocol=2))
    else:
        store = request.getfixturevalue(f"{request.param}_url")

    def make(timeout=1000, clock=None):
        m = connect(store, timeout, name="a {name}", clock=clock)
        m.subscribe = partial(m.subscribe, group=None)
        m.on_timeout = partial(m.on_timeout, group=None)
        return m

    return make


def ago(seconds):
    return datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=seconds)


def test_a_silent_key_times_out_once_and_never_early(make):
    m, heard = make(0.2), []
    m.on_timeout(lambda event: heard.append((event, time.monotonic())))
    began = time.monotonic()
    m["a"] = {"x": [1, None]}
    m.insert_or_update("stays", timeout=1000)
    [(event, when)] = wait_until(lambda: heard)
    assert (event, when - began >= 0.2) == (TimeOut("a", {"x": [1, None]}), True)
    assert abs(event.last_seen - datetime.now(UTC)) < timedelta(seconds=30)
    assert (list(m), len(m), "a" in m, m.touch("a")) == (["stays"], 1, False, False)


def test_keys_keep_their_types(make):
    m = make()
    stream = m.events()
    m.insert_or_update_many(KEYS)
    assert (set(m), len(m)) == (set(KEYS), len(KEYS))
    m.close()
    assert list(stream) == [Joined(key) for key in KEYS]


def test_it_is_a_mutable_mapping(make):
    m = make()
    m.update(a=1, b=None, c=3)
    assert (m.setdefault("a", 9), m.setdefault("b", 9), m.setdefault("d", 4)) == (1, None, 4)
    assert m == {"a": 1, "b": None, "c": 3, "d": 4}
    del m["b"]
    assert (m.pop("a"), m.pop("a", 0), m.get("a", 0), m.remove("c")) == (1, 0, 0, True)
    assert m.popitem() == ("d", 4)
    for call in m.__getitem__, m.pop, m.remaining, m.last_seen, lambda _: m.popitem():
        with pytest.raises(KeyError):
            call("a")
    m.insert_or_update_many(range(2500))
    m.clear()
    assert (m.stats().keys, m.stats().joins, m.stats().removals) == (0, 2504, 2504)


@pytest.mark.parametrize("sent", [False, True])
def test_a_value_a_timeout_and_a_date_stick(make, sent):
    m, dated = make(100), ago(30)
    pause = m.flush if sent else int
    m.insert_or_update("a", 1, timeout=500)
    pause()
    m.insert_or_update("a")
    pause()
    m.insert_or_update("a", "stale", seen_at=dated)
    m.insert_or_update("b", 2, seen_at=dated)
    pause()
    m.insert_or_update("b", "stale", seen_at=ago(40))
    m.insert_or_update("dead", seen_at=ago(101))
    m.insert_or_update("future", seen_at=ago(-5000))
    assert dict(m.items()) == {"a": 1, "b": 2, "future": None}
    assert m.last_seen("b") == dated
    assert [m.remaining(key) for key in ("a", "b", "future")] == pytest.approx(
        [500, 70, 100], abs=9
    )


def test_a_key_is_a_lock(make, manual_clock):
    locks, heard = make(10, manual_clock), []
    locks.subscribe(heard.append)
    assert (locks.setdefault("doc", "ann"), locks.setdefault("doc", "bob")) == ("ann", "ann")
    manual_clock.advance(6)
    assert locks.touch("doc", "stolen", if_value="bob") is False
    assert locks.remove("doc", if_value="bob") is False
    assert (locks["doc"], locks.remaining("doc")) == ("ann", 4)
    assert (locks.touch("doc", if_value="ann"), locks.remaining("doc")) == (True, 10)
    manual_clock.advance(10)
    assert (locks.touch("doc", if_value="ann"), locks.setdefault("doc", "bob")) == (False, "bob")
    assert locks.touch("doc", if_value="ann") is locks.remove("doc", if_value="ann") is False
    assert locks.touch("doc", "cyd", if_value="bob") is locks.remove("doc", if_value="cyd") is True
    locks.flush()
    assert heard == [
        Joined("doc", "ann"),
        TimeOut("doc", "ann"),
        Joined("doc", "bob"),
        Removed("doc", "cyd"),
    ]


def test_any_value_can_be_the_condition(make):
    m, values = make(), [None, "", "null", 0, [], 'é\t"\n', {"a": [1, None]}]
    for value in values:
        m["a"] = value
        assert [each for each in values if m.touch("a", if_value=each)] == [value]
        assert [each for each in values if m.remove("a", if_value=each)] == [value]
    m.insert_or_update("never given one")
    assert m.remove("never given one", if_value=None) is True
    assert m.touch("absent", if_value=None) is m.remove("absent", if_value=None) is False


@pytest.mark.parametrize(
    ("value", "if_value", "same_json"),
    [(1, 1.0, False), ({"a": 1, "b": 2}, {"b": 2, "a": 1}, False), ([1], (1,), True)],
)
def test_a_store_compares_json_text_and_memory_compares_objects(make, value, if_value, same_json):
    m = make()
    m["a"] = value
    expected = value == if_value if isinstance(m, TimeoutMap) else same_json
    assert m.touch("a", if_value=if_value) == m.remove("a", if_value=if_value) == expected


def test_an_if_value_that_no_store_holds_is_named_and_changes_nothing(connect, store):
    m = connect(store)
    m["a"] = 1
    for wrong in object(), b"token", float("nan"), {1: 2}, "x" * 1_000_001:
        for call in partial(m.touch, "a", 2), partial(m.remove, "a"):
            with pytest.raises((InvalidType, InvalidValue), match=r"^if_value "):
                call(if_value=wrong)
    assert m["a"] == 1


def test_a_lock_can_be_awaited(connect, store):
    async def contend(m):
        taken = [await m.asetdefault("doc", me) for me in ("ann", "bob")]
        calls = [(call, me) for call in (m.atouch, m.aremove) for me in ("bob", "ann")]
        return taken + [await call("doc", if_value=me) for call, me in calls]

    assert asyncio.run(contend(connect(store))) == ["ann", "ann", False, True, False, True]


def test_a_snapshot_plus_events_equals_the_map(make):
    m, heard = make(), []
    m.insert_or_update_many(range(2500))
    m.subscribe(heard.append, initial=True)
    m.remove(0)
    m.flush()
    assert replay(heard) == set(m) == set(range(1, 2500))


def test_a_stream_that_falls_behind_gets_a_gap_and_a_snapshot(make):
    m = make()
    stream = m.events(initial=True, max_backlog=2)
    m.insert_or_update_many([1, 2, 3])
    m.flush()
    assert next(stream) == Gap()
    assert {next(stream) for _ in range(3)} == {Joined(1), Joined(2), Joined(3)}
    m.remove(1)
    assert next(stream) == Removed(1)


def test_close_delivers_and_leaves_the_keys_readable(make):
    m, heard = make(), []
    m.subscribe(heard.append)
    m["a"] = 1
    m.close()
    assert (heard, dict(m.items()), len(m)) == ([Joined("a", 1)], {"a": 1}, 1)
    for write in m.insert_or_update, m.touch, m.remove:
        with pytest.raises(Closed):
            write("a")


def test_random_operations_give_the_same_events_as_a_dict(make, manual_clock):
    m, heard, expected, model, dice = make(clock=manual_clock), [], [], {}, random.Random(4)
    m.subscribe(heard.append)
    for _ in range(300):
        key, value, roll = dice.choice(KEYS[:5]), dice.choice([None, 1, "x"]), dice.random()
        if roll < 0.45:
            m[key] = value
            expected += [Joined(key, value)] * (key not in model)
            model[key] = value
            assert m[key] == value
        elif roll < 0.6:
            assert m.touch(key, value) == (key in model)
            model |= {key: value} if key in model else {}
        elif roll < 0.8:
            assert m.remove(key) == (key in model)
            expected += [Removed(key, model.pop(key))] if key in model else []
        elif roll < 0.9 and key in model:
            m.insert_or_update(key, timeout=0.001)
            manual_clock.advance(0.001)
            assert key not in m
            expected.append(TimeOut(key, model.pop(key)))
        else:
            assert dict(m.items()) == model
    m.close()
    for events in heard, expected:
        events.sort(key=lambda event: repr(event.key))
    assert heard == expected


def test_a_stale_heartbeat_lends_nothing_to_the_next(make):
    m = make()
    m["a"] = "fresh"
    m.flush()
    m.insert_or_update("a", "stale", timeout=5, seen_at=ago(3600))
    m.insert_or_update("a")
    assert (m["a"], m.remaining("a") > 900) == ("fresh", True)


def test_threads_can_read_a_closed_map(make):
    m = make()
    m["a"] = 1
    m.close()
    values = []
    in_threads(*[lambda: values.extend(m.get("a") for _ in range(20))] * 4)
    assert values == [1] * 80
