"""A `Presence` and a `Watchdog` on `$STORE`, made at import. It keeps a journal like `site_app`."""

import fcntl
import os

from timeoutmap import Presence
from timeoutmap.watchdog import Watchdog


def note(what, detail):
    with open("journal", "a") as journal:
        journal.write(f"{os.getpid()} {what} {detail}\n")


chat = Presence(0.5, store=os.environ["STORE"], name="chat")
chat.on_timeout(lambda event: note("silent", event.user), group="sockets")

fleet = Watchdog(0.5, store=os.environ["STORE"], name="fleet")
fleet.on_alarm(lambda event: note("alarm", event.key), group="pager")
fleet.expect("mute")


def wsgi(environ, start_response):
    body = str(os.getpid())
    chat.join("lobby", body, device="tab")
    fleet.heartbeat(body)
    note("request", environ["PATH_INFO"])
    with open("gate") as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body.encode()]
