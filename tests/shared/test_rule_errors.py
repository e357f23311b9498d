"""Nothing that passes a check breaks a later step, and no error drops a key silently."""

from functools import reduce

import pytest
from support import wait_until

from timeoutmap import DataLost, InvalidValue, MemberLeft, Presence, Status, StatusChanged
from timeoutmap.presence._stored import StoredPresence
from timeoutmap.schedule import Scheduler, every
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.watchdog import Down, Health, Recovered, Watchdog
from timeoutmap.watchdog._stored import StoredWatchdog


def nested(depth, kind=list):
    return reduce(lambda inner, _: kind([inner]), range(depth), 0)


def fail_once(monkeypatch, owner, name, error):
    def fail(*args):
        monkeypatch.setattr(owner, name, method)
        raise error

    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize("depth", [101, 400, 993])
def test_deep_nesting_is_refused_in_the_caller(sqlite_url, stack, depth):
    chat = stack.enter_context(Presence(store=sqlite_url, name="chat"))
    m = stack.enter_context(SharedTimeoutMap(60, store=sqlite_url, name="m", pauses="count"))
    jobs = stack.enter_context(Scheduler(store=sqlite_url))
    for call in [
        lambda: chat.set_info("ann", nested(depth)),
        lambda: chat.join(nested(depth, tuple), "ann"),
        lambda: m.insert_or_update("a", nested(depth)),
        lambda: m.insert_or_update(nested(depth, tuple)),
        lambda: jobs.add("a", every(1), "task", params={"a": nested(depth)}),
    ]:
        with pytest.raises(InvalidValue, match="100 levels"):
            call()


def test_the_deepest_that_is_accepted_comes_back(sqlite_url):
    user, info = nested(100, tuple), nested(100)
    with Presence(store=sqlite_url) as chat:
        chat.heartbeat(user)
        chat.set_info(user, info)
    with Presence(store=sqlite_url) as chat:
        assert chat.contacts([user])[user].info == info
        assert next(iter(chat.events(initial=True))).user == user


@pytest.mark.parametrize("error", [KeyError, ZeroDivisionError])
def test_a_user_whom_the_rule_fails_on_goes_offline(sqlite_url, stack, monkeypatch, error):
    errors, heard, in_group = [], [], []
    chat = stack.enter_context(Presence(store=sqlite_url, on_error=lambda e, _: errors.append(e)))
    other = stack.enter_context(Presence(store=sqlite_url))
    chat.join("x", "ann")
    for each in chat, other:
        each.flush()
    other.subscribe(heard.append)
    other.subscribe(in_group.append, room="x", group="g")
    fail_once(monkeypatch, StoredPresence, "run", error)
    chat.set_info("ann", "busy")
    for each in chat, other:
        each.flush()
    assert heard == [MemberLeft("x", "ann"), StatusChanged("ann", Status.OFFLINE, Status.ONLINE)]
    wait_until(lambda: in_group == heard)
    assert [(type(each), type(each.__cause__)) for each in errors] == [(DataLost, error)]
    assert chat.users() == other.users() == {}
    chat.heartbeat("ann")
    chat.flush()
    assert chat.users() == {"ann": "online"}


def test_a_copy_that_fails_on_a_line_still_tells_what_changed(sqlite_url, monkeypatch):
    errors, heard = [], []
    with Presence(store=sqlite_url, on_error=lambda e, _: errors.append(type(e))) as chat:
        chat.heartbeat("ann")
        chat.flush()
        chat.subscribe(heard.append)
        fail_once(monkeypatch, StoredPresence, "news", KeyError)
        chat.disconnect("ann", linger=0)
        chat.flush()
        assert heard == [StatusChanged("ann", Status.OFFLINE, Status.ONLINE)]
        assert (errors, chat.users()) == ([DataLost], {})


def test_a_watched_key_that_the_rule_fails_on_goes_down(sqlite_url, monkeypatch):
    errors, heard = [], []
    with Watchdog(60, store=sqlite_url, on_error=lambda e, _: errors.append(type(e))) as dog:
        dog.expect("a", timeout=500)
        dog.subscribe(heard.append, group="pager")
        dog.flush()
        fail_once(monkeypatch, StoredWatchdog, "run", ValueError)
        dog.snooze("a", 5)
        dog.flush()
        assert (heard, errors) == ([Down("a")], [DataLost])
        assert (dog.get("a").health, dog.get("a").timeout) == (Health.DOWN, 500)
        dog.heartbeat("a")
        dog.flush()
        assert heard == [Down("a"), Recovered("a")]
