"""Crashes, freezes, lost replies and lost data, with real processes and servers."""

import asyncio
import itertools
import random
import signal
import subprocess
import time
from threading import Event

import pytest
from servers import LossyProxy, RedisServer, redis_cluster
from support import PATIENCE, Mirror, outlast, python, replay, run_python, running, wait_until

from timeoutmap import DataLost, Gap, Joined, Presence, Removed, StoreUnavailable, TimeOut
from timeoutmap._stores import protocols
from timeoutmap.shared._groups.lease import Lease, Place
from timeoutmap.shared._steps import Steps

PRELUDE = """
        import os, random, sys, time
        from timeoutmap.shared import SharedTimeoutMap
        def connect(timeout, pauses="count", **options):
            return SharedTimeoutMap(timeout, store=sys.argv[1], name="m", pauses=pauses, **options)
"""


def test_four_processes_beat_and_sweep_the_same_keys(connect, store, stack):
    m, heard = connect(store, 0.05), []
    m.subscribe(heard.append, group=None)
    program = f"""{PRELUDE}
        dice = random.Random(sys.argv[2])
        with connect(0.05) as m:
            for _ in range(400):
                m.insert_or_update_many(dice.sample(range(200), 3))
                dice.choice([m.touch, m.remove, lambda _: m.sweep()])(dice.randrange(200))
    """
    workers = [stack.enter_context(running(python(program, store, seed))) for seed in range(4)]
    assert [worker.wait() for worker in workers] == [0] * 4
    wait_until(lambda: not m)
    m.flush()
    assert replay(heard) == set()
    assert len({event.id for event in heard}) == len(heard) == 2 * m.stats().joins
    assert m.stats().timeouts > 100


def test_a_groups_handler_is_killed_in_a_callback(connect, store):
    program = f"""{PRELUDE}
        def handle(event):
            os.write(1, f"{{event.key}} {{event.id}}\\n".encode())
            time.sleep(1000 * (event.key == 7))
        m = connect(1000, lease=1)
        m.subscribe(handle, group="g")
        m.insert_or_update_many(range(50))
        time.sleep(1000)
    """
    with running(python(program, store), stdout=subprocess.PIPE) as handler:
        first = dict(map(int, handler.stdout.readline().split()) for _ in range(50))
        m, heard = connect(store, lease=1), []
        m.subscribe(heard.append, group="g")
        m.insert_or_update("later")
        outlast(1.1, m.flush)  # the handler renews its lease, and saves what it has finished
        assert heard == []
    wait_until(lambda: Joined("later") in heard)
    m.flush()
    repeats = {event.key: event.id for event in heard if event.key != "later"}
    assert 7 in repeats
    assert repeats.items() <= first.items()


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_an_outage_longer_than_the_timeout(connect, own_redis, outage):
    m, gone, slowest = connect(own_redis.url, 2, pauses="forgive"), [], [0]
    m.on_timeout(lambda event: gone.append(event.key), group="g")

    def beat():
        began = time.monotonic()
        m.insert_or_update_many(range(1, 100))
        slowest.append(time.monotonic() - began)

    m.insert_or_update_many(range(100))
    m.flush()
    with getattr(own_redis, outage)():
        outlast(2.5, beat)
        with pytest.raises(StoreUnavailable):
            m.get(1)
    wait_until(lambda: (beat(), gone)[1])
    assert (gone, len(m), m.stats().timeouts) == ([0], 99, 1)
    assert max(slowest) < protocols.PATIENCE_SECONDS


@pytest.mark.parametrize(("pauses", "left"), [("forgive", 10), ("count", 0)])
def test_all_workers_are_down_for_longer_than_the_timeout(
    connect, store, manual_clock, pauses, left
):
    gone = []
    with connect(store, 30, pauses=pauses, clock=manual_clock) as m:
        m.on_timeout(gone.append, group="g")
        m.insert_or_update_many(range(10))
    manual_clock.advance(31)
    m = connect(store, 30, pauses=pauses, clock=manual_clock)
    m.on_timeout(gone.append, group="g")
    m.flush()
    assert (len(m), len(gone)) == (left, 10 - left)
    manual_clock.advance(30)
    assert sorted(event.key for event in gone) == list(range(10))


def test_a_lost_reply_makes_the_client_repeat_the_call(connect, redis_url, redis_server, stack):
    import redis

    proxy, dice, heard, handled = LossyProxy(redis_server.port), random.Random(1), [], []
    stack.callback(proxy.close)
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 20)
    options = {"retry": retry, "retry_on_error": [redis.ConnectionError]}  # as redis-py 5 needs
    client = stack.enter_context(redis.Redis("127.0.0.1", proxy.port, **options))
    m = connect(client, 0.2)
    m.subscribe(heard.append, group=None)
    m.on_timeout(handled.append, group="g")
    proxy.lose = lambda request: b"EVAL" in request and dice.random() < 0.3
    for key in range(40):
        m.insert_or_update(key, "value", timeout=1000 if key % 2 else None)
        assert key % 2 == 0 or m.pop(key) == "value"
    wait_until(lambda: len(handled) == 20)
    m.close()
    assert proxy.lost > 10
    assert (replay(heard), len(heard), len(handled)) == (set(), 80, 20)


def test_a_failover_behind_one_address_is_followed(connect, stack, tmp_path):
    old, new = (stack.enter_context(RedisServer(tmp_path)) for _ in range(2))
    stack.callback((proxy := LossyProxy(old.port)).close)
    m = connect(f"redis://127.0.0.1:{proxy.port}")
    assert m.setdefault("a", 1) == 1
    proxy.target = new.port
    old.command("REPLICAOF", "127.0.0.1", new.port)
    assert m.setdefault("b", 2) == 2
    assert new.command("DBSIZE")


def test_a_cluster_is_recognised_through_any_node(connect, tmp_path):
    with redis_cluster(tmp_path) as nodes:
        for node in nodes:
            with connect(node.url) as m:
                assert type(m._stored.link.store._server._client).__name__ == "RedisCluster"


def test_the_store_loses_its_data(connect, store, lose_data):
    errors, plain, mirror, grouped = [], [], [], []
    m = connect(store, on_error=lambda error, event: errors.append((type(error), event)))
    m.subscribe(plain.append, group=None)
    m.subscribe(mirror.append, initial=True, group=None)
    m.subscribe(grouped.append, group="g")
    m.on_timeout(print, group=None)
    stream = m.events()
    m.insert_or_update("lost")
    m.flush()
    lose_data(store)
    m.insert_or_update("new")
    m.close()
    expected = [Joined("lost"), Gap(), Joined("new")]
    assert plain == mirror == grouped == list(stream) == expected
    assert errors == [(DataLost, Gap())]


def test_a_group_keeps_its_lease_if_data_is_lost_between_a_look_and_a_write(
    connect, store, lose_data, monkeypatch
):
    def lose_and_write(*args):
        monkeypatch.setattr(Lease, "_write", write)
        lose_data(store)
        return write(*args)

    def save():
        lease = Lease(m._stored, "g", "me", 1000, Place(0, 0))
        assert lease.claim()
        monkeypatch.setattr(Lease, "_write", lose_and_write)
        lease.save(lease.progress)
        return Lease(m._stored, "g", "other", 1000, Place(0, 0)).claim()

    m, write = connect(store), Lease._write
    assert m._stored.ask(save) is False


def test_a_gap_overtakes_no_event(connect, store, lose_data):
    m, heard = connect(store), []

    def handle(event):
        if event == Joined("slow"):
            wait_until(lambda: m._runtime.delivery.issued == 3)
            outlast(0.05)
        heard.append(event)

    m.subscribe(handle, group=None)
    m.insert_or_update("slow")
    wait_until(lambda: m.stats().backlog)
    lose_data(store)
    m.insert_or_update("new")
    m.flush()
    assert heard == [Joined("slow"), Gap(), Joined("new")]


@pytest.mark.parametrize("part", ["meta", "due", "seen", "values"])
def test_an_eviction_is_noticed(connect, redis_url, redis_server, part):
    m, heard = connect(redis_url), []
    m["a"] = 1
    m.subscribe(heard.append, group=None)
    redis_server.command("DEL", f"timeoutmap:keys:{{m}}:{part}")
    assert (wait_until(lambda: heard), len(m)) == ([Gap()], 0)


def test_a_group_that_the_log_has_outrun(connect, store, monkeypatch):
    monkeypatch.setattr(protocols, "LOG_EVENTS", 10)
    heard = []
    with connect(store) as m:
        m.subscribe(heard.append, group="g")
    m = connect(store)
    for _ in range(15):
        m.insert_or_update_many(range(100))
        m.clear()
    m.subscribe(heard.append, group="g")
    m.flush()
    assert heard[0] == Gap()
    assert 400 < len(heard) < 3000


def test_a_full_server_keeps_its_keys_alive_and_still_sweeps(connect, own_redis):
    m, heard = connect(own_redis.url, 1, pauses="forgive"), []
    m.subscribe(heard.append, group=None)
    m.insert_or_update_many(["healthy", "dead"])
    m.flush()
    own_redis.command("CONFIG", "SET", "maxmemory", 1)
    m.insert_or_update("new", timeout=1000)
    wait_until(lambda: (m.insert_or_update("healthy"), len(heard) > 2)[1])
    own_redis.command("CONFIG", "SET", "maxmemory", 0)
    wait_until(lambda: len(heard) > 3)
    assert heard[2:4] == [TimeOut("dead"), Joined("new")]


@pytest.mark.parametrize("error", [-3600, 3600])
def test_a_clients_clock_is_wrong(connect, store, error):
    skew = f"""
        import time
        real = time.time_ns
        time.time_ns = lambda: real() + {error} * 10**9
        time.time = lambda: time.time_ns() / 1e9
    """
    m = connect(store)
    m.insert_or_update("ours", timeout=100)
    m.flush()
    run_python(f"{skew}{PRELUDE}        m = connect(100); m['theirs'] = 1; m.sweep()", store)
    assert 50 < m.remaining("ours") <= m.remaining("theirs") <= 100


def test_heartbeats_arrive_from_forked_children_and_a_quick_exit(connect, store):
    m, heard = connect(store), []
    m.subscribe(heard.append, group=None)
    program = f"""{PRELUDE}
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        m = connect(1000)
        m.setdefault("sent")
        m.insert_or_update("buffered")
        if not os.fork():
            m.insert_or_update("child")
            m.remove("sent")
            m.insert_or_update("child's last")
            sys.exit()
        os.wait()
        worker = multiprocessing.get_context("fork").Process(target=m.insert_or_update, args=[7])
        worker.start(); worker.join()
        m.insert_or_update("last")
    """
    run_python(program, store)
    m.flush()
    assert replay(heard) == {"buffered", "child", "child's last", 7, "last"}
    assert Removed("sent") in heard


@pytest.mark.parametrize("ending", ["m.close()", "del m; time.sleep(4)", "pass"])
@pytest.mark.parametrize("outage", [signal.SIGSTOP, signal.SIGKILL])
def test_the_end_does_not_wait_long_for_a_store_and_says_what_is_lost(own_redis, outage, ending):
    program = f"""{PRELUDE}
        m = connect(1000)
        os.kill({own_redis.process.pid}, {outage:d})
        m.insert_or_update_many(range(3))
        {ending}
    """
    ended = subprocess.run(
        python(program, own_redis.url), timeout=20, capture_output=True, text=True, check=True
    )
    assert ended.stderr.count("up to 3 buffered write(s) to 'm' are lost") == 1


def test_close_outlasts_each_brief_outage(connect, store, monkeypatch):
    m, apply, tries = connect(store), Steps.apply, itertools.count(1)

    def refuse_for_a_while(steps, *args):  # for 0.7 seconds before each of three batches
        if not m._runtime.closed or next(tries) % 15:
            raise StoreUnavailable("the connection was refused")
        return apply(steps, *args)

    monkeypatch.setattr(Steps, "apply", refuse_for_a_while)
    m.insert_or_update_many(range(3 * protocols.BATCH))
    m.close()
    assert len(connect(store)) == 3 * protocols.BATCH


def test_an_exit_does_not_wait_for_a_lost_store_once_for_each_map(own_redis):
    program = f"""{PRELUDE}
        maps = [connect(1000) for _ in range(20)]
        os.kill({own_redis.process.pid}, {signal.SIGKILL:d})
        for m in maps:
            m.insert_or_update("a")
    """
    ended = subprocess.run(
        python(program, own_redis.url), timeout=20, capture_output=True, text=True, check=True
    )
    assert ended.stderr.count("up to 1 buffered write(s) to 'm' are lost") == 20


@pytest.mark.parametrize("work", ["m._stored.ask(interrupt)", "with m._outbox._lock: interrupt()"])
def test_close_in_a_signal_handler_does_not_wait_for_the_work_that_it_has_cut_into(
    connect, sqlite_url, work
):
    program = f"""{PRELUDE}
        import signal, threading

        def on_signal(*_):
            m.insert_or_update("a")
            m.close()
            sys.exit()

        def interrupt():
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, on_signal)
        m = connect(1000)
        while True:
            {work}
    """
    subprocess.run(python(program, sqlite_url), timeout=20, check=True)
    assert "a" in connect(sqlite_url)


def test_exit_waits_for_a_store_that_goes_on_answering(connect, sqlite_url):
    program = f"""{PRELUDE}
        from timeoutmap.shared._steps import Steps
        apply, m = Steps.apply, connect(1000)
        Steps.apply = lambda *args: (time.sleep(0.3), apply(*args))[1]
        m.insert_or_update_many(range(10_000))
    """
    subprocess.run(python(program, sqlite_url), timeout=20, check=True)
    assert len(connect(sqlite_url)) == 10_000


def test_presence_rebuilds_its_copy(store, lose_data, stack):
    chat, mirror = stack.enter_context(Presence(store=store)), Mirror()
    chat.subscribe(mirror.events.append, initial=True)
    with Presence(store=store) as other:
        other.join("x", "lost")
    chat.flush()
    lose_data(store)
    chat.join("x", "ann")
    chat.flush()
    assert (Gap() in mirror.events, chat.members("x")) == (True, {"ann": "online"})
    mirror.check(chat, ["x"])


def test_a_full_server_still_answers(connect, own_redis):
    m = connect(own_redis.url)
    m.setdefault("session")
    own_redis.command("CONFIG", "SET", "maxmemory", 1)
    m.insert_or_update("new")
    with pytest.raises(StoreUnavailable, match="full"):
        m.flush()
    assert (m.touch("session"), m.remove("session")) == (True, True)


def test_new_users_wait_while_the_server_is_full(own_redis, stack):
    chat = stack.enter_context(Presence(store=own_redis.url))
    chat.heartbeat("ann")
    chat.flush()
    own_redis.command("CONFIG", "SET", "maxmemory", 1)
    chat.heartbeat("bob")
    chat.heartbeat("ann", away=True)
    with pytest.raises(StoreUnavailable, match="full"):
        chat.flush()
    assert chat.users() == {"ann": "away"}
    own_redis.command("CONFIG", "SET", "maxmemory", 0)
    wait_until(lambda: chat.status("bob") == "online")


def test_a_blocked_loop_times_no_one_out(store):
    async def main():
        async with Presence(1.5, store=store, driver="asyncio") as chat:
            chat.join("x", "ann")
            await chat.aflush()
            outlast(2)
            await chat.aflush()
            return chat.members("x")

    assert asyncio.run(main()) == {"ann": "online"}


def test_presence_logs_nothing_twice_when_a_reply_is_lost(redis_url, redis_server, stack):
    proxy, heard = LossyProxy(redis_server.port), []
    stack.callback(proxy.close)
    chat = stack.enter_context(Presence(store=f"redis://127.0.0.1:{proxy.port}", linger=0))
    chat.subscribe(heard.append)
    proxy.lose = lambda request: b"$6\r\nrevise" in request and not proxy.lost
    with redis_server.frozen():  # so that both calls go in one write
        outlast(0.15)
        chat.join("x", "ann")
        chat.disconnect("ann")
    wait_until(lambda: heard)
    chat.flush()
    assert (proxy.lost, len(heard)) == (1, 4)


def test_a_group_goes_on_after_an_outage_though_a_callback_is_stuck(connect, own_redis):
    m, stuck, brief, heard = connect(own_redis.url, lease=0.4), Event(), Event(), []
    waits = {"a": stuck, "b": brief}
    begun = []
    m.subscribe(
        lambda e: (
            (begun.append(e), waits[e.key].wait(PATIENCE)) if e.key in waits else heard.append(e)
        ),
        group="g",
    )
    m.insert_or_update_many(["a", "b"])
    m.remove("b")
    wait_until(lambda: m.stats().backlog == 3)
    with own_redis.frozen():
        outlast(0.5)
        brief.set()
        wait_until(lambda: m._runtime.delivery.backlog == 1)
        assert Removed("b") not in begun  # since the lease has run out
    m.insert_or_update("c")
    try:
        assert wait_until(lambda: heard) == [Joined("c")]
    finally:
        stuck.set()


def test_flush_keeps_to_its_timeout(connect, own_redis):
    m = connect(own_redis.url)
    with own_redis.frozen(), pytest.raises(TimeoutError, match="yet to answer"):
        m.flush(0.05)


def test_big_values_do_not_pile_up_in_the_log(connect, store, monkeypatch):
    monkeypatch.setattr(protocols, "LOG_BYTES", 5000)
    monkeypatch.setattr(protocols, "LOG_GRACE_MS", 0)
    m = connect(store)
    for _ in range(50):
        m["a"] = "v" * 1000
        m.remove("a")
    assert len(m._stored.keys.log(0)[1]) < 30
