"""A WebSocket chat with presence. Start it with `make chat`, and open two browser windows.

With `--store URL --workers 4` it runs on several processes.

It trusts the name that a client gives, limits no one's rate, and makes everyone a contact. A real
chat takes the user from its login, and the contacts from its database.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import re
import time
import unicodedata
import uuid
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.status import WS_1012_SERVICE_RESTART
from starlette.websockets import WebSocketDisconnect

from timeoutmap import (
    Gap,
    InfoChanged,
    Joined,
    MemberJoined,
    MemberLeft,
    Presence,
    StatusChanged,
    StoreUnavailable,
    TimeOut,
    TimeoutMap,
    TypingStarted,
    TypingStopped,
)
from timeoutmap.shared import SharedTimeoutMap

ROOMS = ["lobby", "python", "random"]
TIMEOUT = float(os.environ.get("CHAT_TIMEOUT", 15))
AWAY_AFTER = float(os.environ.get("CHAT_AWAY_AFTER", 60))
LINGER = float(os.environ.get("CHAT_LINGER", 3))  # enough for a reload
RESTART_LINGER = 30  # enough for a page to find another worker
REMEMBER, HISTORY = timedelta(days=1), timedelta(minutes=10)
LONGEST_NAME, LONGEST_MOOD, LONGEST_MESSAGE = 30, 60, 1000
BAD_NAME, BAD_ROOM = 4000, 4001  # close codes, after which the page doesn't try again

silences = {}  # for each device on this worker, an event that is set when it times out
store_is_up = asyncio.Event()


@contextlib.asynccontextmanager
async def lifespan(app):
    store = os.environ.get("CHAT_STORE")
    logging.getLogger("timeoutmap").addFilter(NoRepeats())

    def new_map(name, timeout):
        if not store:
            return TimeoutMap(timeout, driver="asyncio")
        return SharedTimeoutMap(timeout, store=store, name=name, pauses="count", driver="asyncio")

    timers = {"away_after": AWAY_AFTER, "linger": LINGER, "remember": REMEMBER}
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        chat = await enter(Presence(TIMEOUT, **timers, store=store, name="chat", driver="asyncio"))

        @chat.on_timeout
        def close_silent_socket(event):
            if silence := silences.get(event.device):  # otherwise it is another worker's
                silence.set()

        stack.callback(asyncio.create_task(watch_store(chat)).cancel)
        yield {
            "chat": chat,
            "visitors": await enter(new_map("visitors", REMEMBER)),
            # A message is a key, so every worker hears it, and one that is sent twice shows once.
            "messages": {room: await enter(new_map(f"said-{room}", HISTORY)) for room in ROOMS},
        }


async def watch_store(chat):
    """Writes are buffered and reads use a copy, so an outage shows only to a call that waits."""
    while True:
        try:
            await chat.acontacts(["anyone"])
            store_is_up.set()
        except StoreUnavailable:
            store_is_up.clear()
        await asyncio.sleep(1)


async def patiently(call, *args):
    """Repeat a call until the store is there for it."""
    while True:
        with contextlib.suppress(StoreUnavailable):
            return await call(*args)
        await asyncio.sleep(1)


class NoRepeats(logging.Filter):
    """Each of our five objects reports the same outage of their store, and once is enough."""

    text, until = "", 0

    def filter(self, record):
        if record.getMessage() == self.text and record.created < self.until:
            return False
        self.text, self.until = record.getMessage(), record.created + 30
        return True


class Connection:
    """One page's socket. Each is a device of its own, so one tab can't evict another."""

    def __init__(self, socket, user, room):
        self.socket, self.user, self.room, self.device = socket, user, room, uuid.uuid4().hex
        self.chat, self.visitors = socket.state.chat, socket.state.visitors
        self.messages, self.to_post = socket.state.messages[room], asyncio.Queue()

    async def serve(self):
        linger = LINGER
        silence = silences[self.device] = asyncio.Event()
        try:
            self.visitors.insert_or_update(self.user)
            self.chat.join(self.room, self.user, device=self.device)
            if replaced := self.socket.query_params.get("replaces"):
                # The page is back, so its last connection need hold its place no longer.
                self.chat.disconnect(self.user, device=replaced[:32], linger=0)
            timers = {"timeout": TIMEOUT, "awayAfter": AWAY_AFTER}
            await self.send("Hello", user=self.user, device=self.device, rooms=ROOMS, **timers)
            async with asyncio.TaskGroup() as tasks:
                for job in self.listen, self.ping, self.post, self.relay_room, self.relay_messages:
                    tasks.create_task(job())
                tasks.create_task(self.watch_visitors(tasks))
                await silence.wait()
                raise TimeoutError  # its room went with the device, so the page must connect anew
        except* WebSocketDisconnect as closed:
            if closed.exceptions[0].code == WS_1012_SERVICE_RESTART:
                linger = RESTART_LINGER
        except* (TimeoutError, json.JSONDecodeError):
            pass
        finally:
            del silences[self.device]
            self.chat.disconnect(self.user, device=self.device, linger=linger)

    async def send(self, kind, **fields):
        text = json.dumps({"type": kind, **fields}, default=datetime.isoformat)
        # A closed socket raises either of these. `listen` ends it, since it alone learns why.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self.socket.send_text(text)

    async def listen(self):
        chat, room, user, device = self.chat, self.room, self.user, self.device
        while (frame := await self.socket.receive())["type"] == "websocket.receive":
            match json.loads(frame.get("text") or ""):
                case {"type": "heartbeat", "away": bool(away)}:
                    chat.heartbeat(user, device=device, away=away)
                    self.visitors.insert_or_update(user)
                case {"type": "activity"}:
                    chat.activity(user, device=device)
                case {"type": "typing"}:
                    chat.typing(room, user, device=device)
                case {"type": "stop_typing"}:
                    chat.stop_typing(room, user)
                case {"type": "mood", "mood": str(mood), "at": int(at)} if 0 < at < 2**53:
                    chat.set_info(user, {"mood": clip(mood, LONGEST_MOOD), "at": at})
                case {"type": "say", "id": str(id), "text": str(text)}:
                    chat.stop_typing(room, user)
                    said = {"text": clip(text, LONGEST_MESSAGE), "at": time.time() * 1000}
                    self.to_post.put_nowait(((user, clip(id, 32)), said))
        raise WebSocketDisconnect(frame["code"])

    async def ping(self):
        """Ask for each heartbeat: a hidden tab's timers may run just once a minute."""
        while True:
            await self.send("Ping", storeIsUp=store_is_up.is_set())
            await asyncio.sleep(TIMEOUT / 3)

    async def post(self):
        """Store messages in order. One that is sent again keeps its first time, and so its place.

        This waits for the store, so it is a task of its own, which holds up no heartbeat.
        """
        while True:
            key, said = await self.to_post.get()
            if isinstance(self.messages, SharedTimeoutMap):
                await patiently(self.messages.asetdefault, key, said)
            else:
                self.messages.setdefault(key, said)

    async def relay_messages(self):
        # The snapshot is what the page missed while it was cut off, or fell behind.
        async with self.messages.events(initial=True) as events:
            async for event in events:
                match event:
                    case Joined((user, id), said):
                        await self.send("Message", user=user, id=id, **said)

    async def relay_room(self):
        """Send the whole, then each change. The stream opens first, so nothing falls between."""

        async def send_all():
            members, typists = self.chat.members(self.room), self.chat.typists(self.room)
            await self.send("Room", members=[*members], typists=[*typists])

        async with self.chat.events(room=self.room) as events:
            await patiently(send_all)  # a worker that starts in an outage has no copy to read
            async for event in events:
                match event:
                    case MemberJoined() | MemberLeft() | TypingStarted() | TypingStopped():
                        await self.send(type(event).__name__, user=event.user)
                    case Gap():
                        await send_all()

    async def relay_contacts(self, users):
        """The same for a contact list, whichever rooms its people are in."""

        async def send_all():
            contacts = [
                {"user": user, "status": each.status, "seen": each.last_seen, "info": each.info}
                for user, each in (await patiently(self.chat.acontacts, users)).items()
            ]
            await self.send("Contacts", contacts=contacts)

        async with self.chat.events(users=users) as events:
            await send_all()
            async for event in events:
                match event:
                    case StatusChanged(user, status):
                        await self.send("Contact", user=user, status=status, seen=event.last_seen)
                    case InfoChanged(user, info):
                        await self.send("Contact", user=user, info=info)
                    case Gap():
                        await send_all()

    async def watch_visitors(self, tasks):
        """Relay the contacts anew whenever the list changes, as after a friend request."""
        users, relay = set(), None
        async with self.visitors.events(initial=True) as events:
            async for event in events:
                match event:
                    case Joined(user):
                        users.add(user)
                    case TimeOut(user):
                        users.discard(user)
                if relay:
                    relay.cancel()
                relay = tasks.create_task(self.relay_contacts(users))


def clip(text, length):
    """JSON can carry half an emoji, which UTF-8 can't."""
    return text[:length].encode(errors="replace").decode()


def is_readable(name):
    # Persian and emoji need the two joiners. Hangul's fillers count as letters, but are blank.
    shown = re.sub("[\u200c\u200d\u115f\u1160\u3164\uffa0]", "", name)
    return shown.isprintable() and any(map(str.isalnum, shown))


async def connect(socket):
    # A browser lets any site open a socket to this one, with the user's cookies.
    origin = socket.headers.get("origin")
    if origin and urlsplit(origin).netloc != socket.headers.get("host"):
        await socket.close()
        return
    await socket.accept()  # even to refuse, or the page couldn't read the reason
    room, name = socket.query_params.get("room"), socket.query_params.get("name", "")
    user = unicodedata.normalize("NFC", " ".join(name.split()))
    if room not in ROOMS:
        await socket.close(BAD_ROOM, f"There is no such room. The rooms are {', '.join(ROOMS)}.")
    elif len(user) > LONGEST_NAME:
        await socket.close(BAD_NAME, f"A name has at most {LONGEST_NAME} characters.")
    elif not is_readable(user):
        await socket.close(BAD_NAME, "A name needs a letter or a digit, and no hidden characters.")
    else:
        await Connection(socket, user, room).serve()


app = Starlette(
    lifespan=lifespan,
    routes=[
        WebSocketRoute("/socket", connect),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ],
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--store", help="such as sqlite:///chat.db or redis://localhost/0")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    if options.store:
        os.environ["CHAT_STORE"] = options.store
    elif options.workers > 1:
        parser.error("several workers need a --store to share")
    print(f"The chat is at http://127.0.0.1:{options.port}", flush=True)
    uvicorn.run(
        "app:app",
        app_dir=str(Path(__file__).parent),
        port=options.port,
        workers=options.workers,
        log_level="warning",
        ws_max_size=65_536,
    )
