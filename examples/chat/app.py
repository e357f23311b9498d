"""A WebSocket chat with presence. Start it with `make chat`, and open two browser windows.

With `--store URL --workers 4` it runs on several processes.

It trusts the name that a client gives. A real chat takes the user from its login.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import os
import uuid
from collections import defaultdict
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.websockets import WebSocket, WebSocketDisconnect

from timeoutmap import Joined, Presence, Status, StatusChanged, TimeoutMap
from timeoutmap.shared import SharedTimeoutMap

ROOMS = ["lobby", "python", "random"]
TIMEOUT = float(os.environ.get("CHAT_TIMEOUT", 15))
LINGER = float(os.environ.get("CHAT_LINGER", 3))
LONGEST_NAME, LONGEST_MESSAGE = 30, 1000


outboxes = defaultdict(set)  # each room's connections to this worker


@contextlib.asynccontextmanager
async def lifespan(app):
    options = {"driver": "asyncio"}
    if store := os.environ.get("CHAT_STORE"):
        options |= {"store": store, "name": "chat"}
        # A message is a key that lives for a moment, so the store's log takes it to every worker.
        messages = SharedTimeoutMap(1, **options | {"name": "messages"}, pauses="count")
    else:
        messages = TimeoutMap(1, **options)
    async with Presence(TIMEOUT, away_after=60, linger=LINGER, **options) as chat, messages:
        relay = asyncio.create_task(fan_out(messages.events()))
        yield {"chat": chat, "messages": messages}
    await relay


async def relay_presence(socket, chat, room):
    """Send the room as it stands, and then each change. The page needs nothing else."""
    async with chat.events(room=room, initial=True) as events:
        async for event in events:
            news = {"type": type(event).__name__, **dataclasses.asdict(event)}
            if isinstance(event, StatusChanged) and event.status is Status.OFFLINE:
                seen = await asyncio.to_thread(chat.last_seen, event.user)
                news["last_seen"] = seen and seen.isoformat()
            await socket.send_json(news)


async def relay_messages(socket, room):
    outboxes[room].add(outbox := asyncio.Queue(100))
    try:
        while True:
            await socket.send_json(await outbox.get())
    finally:
        outboxes[room].remove(outbox)


async def fan_out(events):
    async for event in events:
        match event:
            case Joined((room, _), said):
                for outbox in outboxes[room]:
                    with contextlib.suppress(asyncio.QueueFull):  # a stalled client misses some
                        outbox.put_nowait(said)


async def listen(socket, chat, room, user):
    device = uuid.uuid4().hex  # each connection is a device, so one tab can't evict another
    try:
        chat.join(room, user, device=device)
        while True:
            # A client that has been silent for this long is offline. It must connect anew.
            async with asyncio.timeout(TIMEOUT):
                message = await socket.receive_json()
            match message:
                case {"type": "heartbeat", "away": bool(away)}:
                    chat.heartbeat(user, device=device, away=away)
                case {"type": "activity"}:
                    chat.activity(user, device=device)
                case {"type": "typing"}:
                    chat.typing(room, user, device=device)
                case {"type": "stop_typing"}:
                    chat.stop_typing(room, user)
                case {"type": "say", "text": str(text)}:
                    chat.activity(user, device=device)
                    chat.stop_typing(room, user)
                    said = {"type": "Message", "user": user, "text": text[:LONGEST_MESSAGE]}
                    socket.state.messages.insert_or_update((room, uuid.uuid4().hex), said)
    except WebSocketDisconnect:
        chat.disconnect(user, device=device)
        raise


async def connect(socket: WebSocket):
    room, user = socket.query_params.get("room"), socket.query_params.get("name", "").strip()
    if room not in ROOMS or not 0 < len(user) <= LONGEST_NAME:
        await socket.close(reason="unknown room, or a bad name")
        return
    await socket.accept()
    try:
        await socket.send_json({"type": "Hello", "rooms": ROOMS, "period": TIMEOUT / 3})
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(listen(socket, socket.state.chat, room, user))
            tasks.create_task(relay_presence(socket, socket.state.chat, room))
            tasks.create_task(relay_messages(socket, room))
    except* (WebSocketDisconnect, TimeoutError, json.JSONDecodeError):
        pass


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
