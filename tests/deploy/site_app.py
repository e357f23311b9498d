"""One application for every server, which makes its objects at import, as people do.

It uses the store in `$STORE`, and writes all that happens to the file `journal` in the current
folder, a line each: the process id, what happened, and a detail.
"""

import fcntl
import os
import signal
import sys
import threading
from wsgiref.simple_server import make_server

from timeoutmap import TimeoutMap
from timeoutmap.schedule import Scheduler, current_run, every
from timeoutmap.shared import SharedTimeoutMap

TIMEOUT_SECONDS = 1.5
STORE = os.environ["STORE"]
TICK = every(0.25)


def note(what, detail=""):
    with open("journal", "a") as journal:
        journal.write(f"{os.getpid()} {what} {detail}\n")


def note_key(what):
    return lambda event: note(what, event.key)


def note_slot():
    note(current_run().job_id, current_run().slot.timestamp())


note("import")

local = TimeoutMap[str](TIMEOUT_SECONDS, on_timeout=note_key("local-timeout"))
local.insert_or_update(f"import-{os.getpid()}")

shared = SharedTimeoutMap[str](TIMEOUT_SECONDS, store=STORE, name="site", pauses="forgive")
shared.on_timeout(note_key("shared-timeout"), group=None)
shared.on_timeout(note_key("group-timeout"), group="pager")
shared.insert_or_update(f"import-{os.getpid()}")

jobs = Scheduler(store=STORE)
jobs.add("stored-job", TICK, note_slot, catch_up="all")
jobs.add("memory-job", TICK, note_slot, singleton=False)
jobs.start()


def handle(path):
    match path.strip("/").split("/"):
        case ["local", key]:
            local.insert_or_update(f"{key}-{os.getpid()}")
        case ["shared", key]:
            shared.insert_or_update(f"{key}-{os.getpid()}")
        case ["jobs", "add"]:
            jobs.add("added-job", TICK, note_slot, singleton=False)
        case ["jobs", "start"]:
            jobs.start()
    note("request", path)
    # While a test holds this lock, it blocks the whole worker, even under gevent or asyncio. The
    # test's next request must then go to another worker.
    with open("gate") as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)
    return str(os.getpid()).encode()


def wsgi(environ, start_response):
    body = handle(environ["PATH_INFO"])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        body = handle(scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})


def serve(port):
    """Serve in this one process, and exit normally on SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = make_server("127.0.0.1", int(port), wsgi)
    # The server would swallow a `SystemExit` that came during a request, so it gets its own thread.
    threading.Thread(target=server.serve_forever, daemon=True).start()
    jobs.wait()
