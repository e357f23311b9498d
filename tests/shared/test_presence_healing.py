"""A `Presence` puts back what its store has dropped, and nothing else."""

import contextlib
import sqlite3

import pytest
from chats import beating, remembered, settle
from relay import Relay
from servers import RedisServer
from support import outlast, wait_until

from timeoutmap import DeviceTimedOut, Presence


@pytest.fixture(params=["redis", "postgres"])
def relay(request, stack):
    url = request.getfixturevalue(f"{request.param}_url")
    relay = stack.enter_context(Relay(url))
    relay.direct_url = url
    return relay


@pytest.fixture
def server(tmp_path, stack):
    """A Redis that restarts from its last `SAVE`, or empty."""
    return stack.enter_context(RedisServer(tmp_path))


def infos(chat, *users):
    return [contact.info for contact in chat.contacts(users).values()]


def test_a_cut_link_heals(open_chat, relay):
    cut, other = open_chat(relay.url, timeout=0.6), open_chat(relay.direct_url, timeout=0.6)
    users, here, there = ["ann", "bob", "cyd", "quiet"], [], []
    cut.on_timeout(here.append)
    other.on_timeout(there.append)
    for user in users:
        cut.join("x", user, device="tab")
        cut.join("y", user)
        cut.set_info(user, "old")
    with beating(lambda: [cut.heartbeat(user, "tab", user == "cyd") for user in users]):
        wait_until(lambda: other.status("cyd") == "away")
        with relay.down():
            users.pop()
            wait_until(lambda: not other.users())
            other.leave("x", "bob")
            other.set_info("bob", "new")
            other.flush()
            outlast(0.2)  # so that the quiet one has been silent here too
            users.append("quiet")
            outlast(0.1)
        wait_until(lambda: len(other.users()) == 4)
        settle(cut, other)
        assert other.members("x") == {"ann": "online", "cyd": "away"}
        assert other.members("y").keys() == {"ann", "bob", "cyd"}
        assert infos(other, "ann", "bob") == ["old", "new"]
        assert (here, len(there)) == ([DeviceTimedOut("quiet", "tab")], 4)


def test_a_leave_early_in_a_long_cut_still_wins(redis_url, manual_clock, stack):
    relay = stack.enter_context(Relay(redis_url))
    cut, other = (
        stack.enter_context(Presence(300, remember=100, store=url, clock=manual_clock))
        for url in (relay.url, redis_url)
    )
    for room in "early", "late", "kept":
        cut.join(room, "ann", device="tab")
    cut.set_info("ann", "busy")
    cut.flush()
    with relay.down():
        for step in range(8):  # the store forgets the first leave, and all else about her
            cut.heartbeat("ann", "tab")
            manual_clock.advance(200)
            if room := {2: "early", 7: "late"}.get(step):
                other.leave(room, "ann")
        assert (other.users(), infos(other, "ann")) == ({}, [None])
    settle(cut, other)
    assert [room for room in ("early", "late", "kept") if other.members(room)] == ["kept"]
    assert infos(other, "ann") == ["busy"]


def test_a_join_without_a_device_outlasts_a_cut_if_its_user_does(redis_url, manual_clock, stack):
    relay = stack.enter_context(Relay(redis_url))
    cut, other = (
        stack.enter_context(Presence(30, store=url, clock=manual_clock))
        for url in (relay.url, redis_url)
    )
    with relay.down():
        for user in "ann", "gone":
            cut.heartbeat(user, "tab")
            cut.join("x", user)
        for _ in range(3):
            manual_clock.advance(20)
            cut.heartbeat("ann", "tab")
    settle(cut, other)
    assert (other.members("x"), other.devices("ann")) == ({"ann": "online"}, {"tab"})


@pytest.mark.parametrize("is_copy_behind", [False, True])
def test_a_group_skips_the_devices_that_its_process_heals(open_chat, relay, is_copy_behind):
    cut, other = open_chat(relay.url, timeout=0.6), open_chat(relay.direct_url, timeout=0.6)
    silent, polls, replica = [], [], cut._runner._replica
    cut.on_timeout(silent.append, group="g")
    for device in "tab", "quiet":
        cut.heartbeat("ann", device)
    cut.flush()
    with beating(lambda: cut.heartbeat("ann", "tab")):
        with relay.down():
            wait_until(lambda: other.stats().timeouts)
            if is_copy_behind:  # as when it has much to read, or too many events await callbacks
                replica.follow = lambda end, **_: bool(end and polls.append(end))
        if is_copy_behind:
            wait_until(lambda: len(polls) > 1)
            del replica.follow
        wait_until(lambda: other.devices("ann"))
        settle(cut)
        assert silent == [DeviceTimedOut("ann", "quiet")]


def test_a_device_heals_whose_own_late_heartbeat_finds_it_overdue(open_chat, redis_url, stack):
    relay = stack.enter_context(Relay(redis_url))
    chat, silent = open_chat(relay.url, timeout=0.5), []
    chat.on_timeout(silent.append)
    chat.join("x", "ann", device="tab")
    chat.flush()
    # This one keeps the store's time going, but leaves the overdue for the other to find.
    other = open_chat(redis_url, timeout=0.5)
    other._runner._writer._settle = lambda *args, **options: None
    with beating(lambda: chat.heartbeat("ann", "tab")):
        with relay.down():
            outlast(0.8)
        settle(chat)
        assert (chat.stats().timeouts, chat.members("x"), silent) == (1, {"ann": "online"}, [])


def test_a_heartbeat_that_arrives_after_the_healing_costs_no_room(open_chat, relay):
    cut, other = open_chat(relay.url, timeout=0.6), open_chat(relay.direct_url)
    silent = []
    other.on_timeout(silent.append)
    cut.join("x", "ann", device="tab")
    with beating(lambda: cut.heartbeat("ann", "tab")):
        wait_until(lambda: other.members("x"))
        # On a busy machine, one delay is not always enough for the device to time out.
        relay.fate = lambda request: outlast(1) if b"ann" in request and not silent else None
        wait_until(lambda: silent)
        wait_until(lambda: other.members("x"))


def test_lost_data_heals(open_chat, store, lose_data):
    one, two = open_chat(store, away_after=0.1), open_chat(store)
    one.join("x", "idle")
    for user in "ann", "bob", "closed":
        two.join("x", user, device="tab")
        two.set_info(user, "old")
    two.join("y", "closed")
    two.flush()
    one.leave("x", "bob")
    one.set_info("bob", "new")
    one.disconnect("closed", device="tab", linger=0)
    wait_until(lambda: one.status("idle") == "away")
    settle(one, two)
    lose_data(store)
    late = open_chat(store)
    wait_until(lambda: len(late.users()) >= 3)
    settle(one, two)
    assert two.users() == {"idle": "away", "ann": "online", "bob": "online"}
    assert (two.members("x").keys(), two.members("y")) == ({"idle", "ann"}, {})
    assert infos(two, "ann", "bob", "closed") == ["old", "new", "old"]


def test_info_outlives_the_data_and_the_worker_that_set_it(store, lose_data, manual_clock, stack):
    def open_worker():
        return stack.enter_context(Presence(1000, remember=100, store=store, clock=manual_clock))

    bystander, hearer, setter = open_worker(), open_worker(), open_worker()
    hearer.heartbeat("online")
    setter.set_info("online", "older than remember")
    manual_clock.advance(200)
    for user in "offline", "cleared":
        setter.set_info(user, "old")
    setter.set_info("cleared", None)
    setter.close()
    manual_clock.advance(1)
    lose_data(store)
    manual_clock.advance(1)
    assert infos(bystander, "online", "offline", "cleared") == ["older than remember", "old", None]
    assert (remembered(bystander), remembered(hearer)) == ([], ['"online"'])
    manual_clock.advance(101)
    assert infos(bystander, "online", "offline") == ["older than remember", None]


def test_the_last_worker_puts_back_all_info_as_it_closes(sqlite_url, lose_data, manual_clock):
    users = range(3500)
    with Presence(store=sqlite_url, clock=manual_clock) as worker:
        for user in users:
            worker.set_info(user, "busy")
        manual_clock.advance(1)
        lose_data(sqlite_url)
        manual_clock.jump(1)
    with Presence(store=sqlite_url, clock=manual_clock) as worker:
        assert set(infos(worker, *users)) == {"busy"}


def test_an_old_copy_does_not_bring_cleared_info_back(store, lose_data, manual_clock, stack):
    frozen, other = (stack.enter_context(Presence(store=store, clock=manual_clock)) for _ in "ab")
    for user in "cleared", "kept":
        other.set_info(user, "old")
    manual_clock.advance(1)
    lose_data(store)
    other.set_info("cleared", None)
    for _ in range(3):  # longer than a removal is remembered
        other.flush()
        manual_clock.jump(1000)
    manual_clock.advance(1)
    assert infos(frozen, "cleared", "kept") == [None, "old"]


def test_a_device_that_fell_silent_during_an_empty_restart_has_no_rooms(open_chat, server):
    chat, users = open_chat(server.url, timeout=0.5), ["ann"]
    for user in "ann", "back", "gone":
        chat.join("x", user, device="tab")
        chat.join("y", user)
    chat.flush()
    with beating(lambda: [chat.heartbeat(user, "tab") for user in users]):
        with server.killed():
            outlast(0.6)
            users.append("back")
            outlast(0.1)
        settle(chat)
        assert chat.users().keys() == {"ann", "back"}
        assert chat.members("x") == chat.members("y") == {"ann": "online"}
        assert len(remembered(chat)) == 2


@pytest.mark.parametrize("kind", ["redis", "sqlite"])
def test_a_rollback_heals(request, open_chat, kind, stack):
    if kind == "redis":
        url = (server := request.getfixturevalue("server")).url
        save, restore = (lambda: server.command("SAVE")), (lambda: (server.kill(), server.start()))
    else:
        url = request.getfixturevalue("sqlite_url")
        live, copy = (
            stack.enter_context(contextlib.closing(sqlite3.connect(path)))
            for path in (url.removeprefix("sqlite:///"), ":memory:")
        )
        save, restore = (lambda: live.backup(copy)), (lambda: copy.backup(live))
    one, two = open_chat(url, remember=0.2), open_chat(url)
    # This info is older than its setter would remember, but lasts from the user's going offline.
    two.heartbeat("eve")
    two.flush()
    one.set_info("eve", "kept")
    outlast(0.2, one.flush)
    two.disconnect("eve", linger=0)
    for user in "ann", "bob", "cyd":
        one.join("x", user, device="tab")
        one.set_info(user, "old")
    settle(one, two)
    save()
    one.join("x", "dan", device="tab")
    one.leave("x", "bob")
    two.leave("x", "cyd")
    two.set_info("ann", "new")
    settle(one, two)
    restore()
    settle(one, two)
    for chat in one, two, open_chat(url):
        assert chat.members("x").keys() == {"ann", "dan"}
        assert infos(chat, "ann", "bob", "eve") == ["new", "old", "kept"]
