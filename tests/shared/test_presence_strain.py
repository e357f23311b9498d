"""A stored `Presence` behind a slow callback, and behind a cut link that hides half of a user."""

import threading

import pytest
from chats import beating, settle
from relay import Relay
from support import wait_until

from timeoutmap import MapFull


def test_a_stuck_callback_makes_typing_raise_at_max_keys(open_chat, store, stack):
    chat, release = open_chat(store, max_keys=40), threading.Event()
    stack.callback(release.set)
    chat.subscribe(lambda event: release.wait())

    def is_refused():
        try:
            chat.typing("x", "ann")
        except MapFull:
            return True
        chat.stop_typing("x", "ann")
        chat.sweep()
        return False

    wait_until(is_refused)
    assert 40 <= chat.stats().backlog < 50
    release.set()
    settle(chat)
    assert not is_refused()


@pytest.mark.parametrize("server", ["redis", "postgres"])
def test_a_device_heals_though_another_worker_kept_its_user_online(
    request, open_chat, stack, server
):
    url = request.getfixturevalue(f"{server}_url")
    relay, silent = stack.enter_context(Relay(url)), []
    cut, other = open_chat(relay.url, timeout=1), open_chat(url, timeout=1000)
    cut.on_timeout(silent.append)
    other.join("y", "ann", device="phone")
    cut.join("x", "ann", device="tab")
    with beating(lambda: cut.heartbeat("ann", "tab")):
        wait_until(lambda: other.members("x") and other.members("y"))
        with relay.down():
            wait_until(lambda: not other.members("x"))
            assert other.status("ann") == "online"
        wait_until(lambda: other.members("x"))
        settle(cut, other)
        assert (other.devices("ann"), silent) == ({"phone", "tab"}, [])
