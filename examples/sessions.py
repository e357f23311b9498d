"""Sessions that end when they have been idle.

`get(touch=True)` refreshes a session only if it is still there, so a late request can't revive one.
`pauses="count"` lets a session run out even while this machine is suspended.
For sessions that several workers share, see web_sessions.py.
"""

import secrets
import time

from timeoutmap import TimeoutMap

sessions = TimeoutMap[str, str](timeout=1, pauses="count")


@sessions.on_timeout
def log_out(event):
    print(event.value, "was logged out for being idle")


def log_in(user):
    token = secrets.token_urlsafe()
    sessions[token] = user
    return token


def request(token):
    user = sessions.get(token, touch=True)
    return f"200 hello, {user}" if user else "401 please log in"


with sessions:
    busy, idle = log_in("ann"), log_in("bob")
    while idle in sessions:
        request(busy)
        time.sleep(0.1)
    sessions.flush()
    print("ann:", request(busy))
    print("bob:", request(idle))
