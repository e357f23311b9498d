"""`Presence` in several workers: their timers, their groups, their links and their costs."""

import asyncio
from functools import partial

import pytest
from chats import ask_store, beating, settle
from relay import Relay
from support import listening, outlast, wait_until

from timeoutmap import DeviceTimedOut, InfoChanged, Presence, Retry, StatusChanged, StoreUnavailable


@pytest.fixture
def worker(open_chat, store, manual_clock):
    return partial(open_chat, store, clock=manual_clock)


@pytest.fixture
def relay(redis_url, stack):
    return stack.enter_context(Relay(redis_url))


def test_a_silent_tab_is_named_to_every_worker_and_once_to_a_group(worker, manual_clock):
    chats, each, group = [worker(timeout=0.3), worker(timeout=1000)], [], []
    for chat in chats:
        chat.on_timeout(each.append)
        chat.on_timeout(group="g")(group.append)
    chats[1].heartbeat("ann", device="phone")
    chats[0].heartbeat("ann", device=("tab", 1))
    chats[0].heartbeat("ann", device="closed")
    chats[0].disconnect("ann", device="closed", linger=0.1)
    manual_clock.advance(0.3)
    assert (each, group) == (group * 2, [DeviceTimedOut("ann", ("tab", 1))])
    assert chats[0].devices("ann") == {"phone"}


def test_info_is_forgotten_after_the_user(worker, manual_clock):
    chat, heard = worker(timeout=0.3, remember=0.1), []
    chat.subscribe(heard.append, users=["ann"])
    chat.heartbeat("ann")
    chat.set_info("ann", 1)
    manual_clock.advance(0.4)
    assert heard[2:] == [StatusChanged("ann", "offline", "online"), InfoChanged("ann", None)]


def test_a_group_retries_in_order_and_passes_to_another_worker(worker, manual_clock):
    options = {"lease": 1, "retry": Retry(attempts=5, delay=0.01)}
    errors, saved, failures = [], [], [OSError(), OSError()]
    first = worker(**options, on_error=lambda error, event: errors.append(event))

    def save(event):
        if failures:
            raise failures.pop()
        saved.append(event)

    first.subscribe(save, users=["ann"], group="db")
    first.join("x", "ann")
    first.heartbeat("bob")
    first.set_info("ann", 1)
    manual_clock.advance(0.03)
    assert saved == [StatusChanged("ann", "online", "offline"), InfoChanged("ann", 1)]
    assert (errors, saved[0].last_seen is None) == (saved[:1] * 2, False)
    first.close()
    (second := worker(**options)).set_info("ann", 2)
    second.flush()
    second.subscribe(save, users=["ann"], group="db")
    manual_clock.advance(0)
    assert saved[2:] == [InfoChanged("ann", 2)]


def test_a_rooms_group_hears_of_a_user_in_many_rooms_only_while_they_were_a_member(worker):
    writer, heard = worker(), []
    for room in range(40):
        writer.join(room, "ann")
    writer.flush()
    with worker() as first:
        first.subscribe(heard.append, room="x", group="g")
    enter, leave = partial(writer.join, "x", "ann"), partial(writer.leave, "x", "ann")
    for call in "before", enter, enter, "member", leave, "between", enter, "again", leave, "after":
        call() if callable(call) else writer.set_info("ann", call)
        writer.flush()
    writer.subscribe(heard.append, room="x", group="g")
    writer.flush()
    infos = [event.info for event in heard if isinstance(event, InfoChanged)]
    assert infos == ["before", "member", "between", "again"]  # each join tells the info too
    assert len(heard) == 8


def test_a_leave_elsewhere_wins_over_a_join_that_arrives_later(open_chat, redis_url, relay):
    slow, quick = open_chat(relay.url), open_chat(redis_url)
    with relay.held():
        for user in range(20):
            slow.join("x", user, device=user % 2 or None)
        outlast(0.05)  # more than the error in either's idea of the store's clock
        for user in range(20):
            quick.leave("x", user)
        quick.flush()
    settle(slow, quick)
    assert (len(quick.users()), quick.members("x")) == (20, {})


def test_a_slow_link_beside_a_busy_user_takes_no_one_offline(open_chat, redis_url, relay):
    busy, slow = open_chat(redis_url, timeout=1.5), open_chat(relay.url, timeout=1.5)
    relay.latency = 0.05

    def chatter():
        busy.typing("x", 0, device="laptop")
        busy.flush()
        busy.stop_typing("x", 0)

    with beating(lambda: [slow.heartbeat(user, "phone") for user in range(100)], 0.2):
        wait_until(lambda: len(busy.users()) == 100)
        with beating(chatter, 0.02):
            slow.join("y", 0, device="phone")  # this can't be a refresh, so it has to race
            outlast(2.5)
            assert (busy.stats().timeouts, busy.devices(0)) == (0, {"phone", "laptop"})
        wait_until(lambda: busy.members("y"))


def test_no_write_costs_more_for_a_user_with_many_rooms_and_devices(open_chat, relay):
    chat, sent = open_chat(relay.url, timeout=1000), []
    relay.fate = lambda request: sent.append(len(request) if b"user-" in request else 0)
    for user, count in ("user-s", 40), ("user-l", 1000):
        for each in range(count):
            chat.join(each, user, device=each)
    chat.flush()

    def cost(call, user):
        """Return the bytes that a write sends, and those that it adds to the log."""
        sent.clear()
        before = ask_store(chat, lambda keys: keys.summary().last)
        call(user)
        chat.flush()
        entries = ask_store(chat, lambda keys: keys.log(before)[1])
        return sum(sent), sum(len(entry.text) for entry in entries)

    assert cost(partial(chat.heartbeat, device=1), "user-l")[1] == 0
    for call in (
        partial(chat.heartbeat, device=1),
        partial(chat.heartbeat, device=1, away=True),
        partial(chat.typing, 2, device=2),
        partial(chat.join, "new", device=3),
        partial(chat.leave, 4),
        partial(chat.set_info, info=1),
        partial(chat.disconnect, device=5, linger=0),
    ):
        assert 0 < sum(cost(call, "user-l")) < 1.2 * sum(cost(call, "user-s")), call


def test_contacts_takes_one_round_trip(open_chat, relay):
    chat, asked = open_chat(relay.url), []
    for user in range(200):
        chat.join("x", f"user-{user}")
    chat.flush()
    relay.fate = lambda request: asked.append(relay.trips) if b"user-" in request else None
    assert len(chat.contacts(f"user-{user}" for user in range(300))) == 300
    assert len(set(asked)) == 1
    with relay.down(), pytest.raises(StoreUnavailable):
        chat.contacts(["ann"])


def test_a_reader_with_other_timers_changes_no_one(worker, manual_clock):
    writer = worker(timeout=1000, away_after=None, typing_for=1000)
    writer.typing("x", "ann")
    writer.set_info("bob", 1)
    writer.flush()
    reader = worker(timeout=0.05, away_after=0.05, typing_for=0.05, remember=0.05)
    news = listening(reader, reader.flush)
    reader.heartbeat("ann", device="tab")
    manual_clock.advance(0.05)
    assert reader.devices("ann") == {None}
    manual_clock.advance(10)
    assert (news(), reader.typists("x"), reader.status("ann")) == ([], {"ann"}, "online")


def test_a_rolling_deploy_shows_no_flicker(worker, manual_clock):
    watcher, old = worker(), worker(away_after=0.05, linger=0)
    for user in range(10):
        old.join("x", user, device="old")
    manual_clock.advance(0.05)
    assert [*watcher.users().values()] == ["away"] * 10
    watcher.activity(0, device="old")
    watcher.flush()
    news, new = listening(watcher, watcher.flush), worker()
    for user in range(10):
        old.disconnect(user, device="old", linger=0.7)
    old.close()
    for user in range(10):
        new.join("x", user, device="new")
    manual_clock.advance(0.7)
    assert all(watcher.devices(user) == {"new"} for user in range(10))
    assert (news(), watcher.status(0), len(watcher.members("x"))) == ([], "online", 10)


def test_the_loop_goes_on_while_the_users_load(open_chat, redis_url, relay):
    writer = open_chat(redis_url, timeout=1000)
    for user in range(3000):
        writer.heartbeat(user)
    writer.flush()

    async def join():
        loop, answered = asyncio.get_running_loop(), []

        def ask_the_loop(request):
            # No request gets through unless the loop is running at that moment.
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(5)
            answered.append(request)

        with relay.fated(ask_the_loop):
            chat = Presence(store=relay.url, name="chat", driver="asyncio")
            async with chat:
                return len(chat.users()), len(answered) > 3

    assert asyncio.run(join()) == (3000, True)
