"""Helpers for the tests of `Presence` on a store."""

import contextlib
import threading

from relay import eventually

ROOMS = ["x", ("y", 1)]


def ask_store(chat, call):
    """Return `call` of the chat's keys in the store, made on the thread that may talk to it."""
    stored = chat._runner._stored
    return stored.ask(call, stored.keys)


def remembered(chat):
    """Return the users whom a process would try to heal."""
    return list(chat._runner._rule._healer._users)


def settle(*chats):
    """Let each process send what it has, also for healing, and then hear all the others."""
    for chat in chats * 3:
        eventually(chat.flush)


def state_of(chat, users):
    contacts = chat.contacts(users)
    return (
        {user: (each.status, each.info, chat.devices(user)) for user, each in contacts.items()},
        {room: (chat.members(room), chat.typists(room)) for room in ROOMS},
    )


def random_call(dice, users, devices):
    """Return the name of a write, and its arguments."""
    user, device, room = dice.choice(users), dice.choice(devices), dice.choice(ROOMS)
    return dice.choice(
        [
            ("heartbeat", user, device, dice.random() < 0.4),
            ("heartbeat", user, device),
            ("activity", user, device),
            ("set_info", user, dice.choice([None, 1, {"mood": "é"}])),
            *[("disconnect", user, device, dice.choice([0, 0, 0, 1000]))] * 3,
            *[(call, room, user, device) for call in ("join", "typing") * 2],
            *[(call, room, user, device) for call in ("leave", "stop_typing")],
        ]
    )


@contextlib.contextmanager
def beating(beat, seconds=0.05):
    """Call a function again and again, as a client's heartbeats would."""
    stop = threading.Event()

    def run():
        while not stop.wait(seconds):
            beat()

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
