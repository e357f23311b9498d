"""Web sessions on several workers: log in, check, log out, and a callback for the idle.

    uvicorn --app-dir examples web_sessions:app --workers 2

    curl -c jar --json '{"user": "ann"}' http://localhost:8000/login
    curl -b jar http://localhost:8000/me
    curl -b jar -X POST http://localhost:8000/logout

SESSIONS_STORE names the store, and SESSIONS_IDLE the seconds after which a session ends.

It trusts the name that a client gives. A real site checks a password in `authenticate`.
"""

import contextlib
import hashlib
import json
import os
import secrets

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from timeoutmap import StoreUnavailable, TimeOut
from timeoutmap.shared import SharedTimeoutMap

STORE = os.environ.get("SESSIONS_STORE", "sqlite:///sessions.db")
IDLE_SECONDS = float(os.environ.get("SESSIONS_IDLE", 1800))
LONGEST_NAME, LONGEST_BODY = 100, 4096
# A secure cookie travels only over HTTPS, though curl and most browsers allow localhost too.
COOKIE = {"key": "session", "httponly": True, "samesite": "lax", "secure": True}
PRIVATE = {"Cache-Control": "no-store"}


@contextlib.asynccontextmanager
async def lifespan(app):
    # With pauses="count", a session runs out even while every worker is down.
    async with SharedTimeoutMap[str, str](
        IDLE_SECONDS, store=STORE, name="sessions", pauses="count", driver="asyncio"
    ) as sessions:
        sessions.on_timeout(on_idle, group="idle")
        yield {"sessions": sessions}


async def on_idle(event: TimeOut[str, str]):
    """One worker runs this. After a crash it may run again, with the same `event.id`."""
    print(f"{event.value!r} was logged out for being idle", flush=True)


def key_for(token: str) -> str:
    """Keys show in logs, backups and the status page, so the map gets only a token's hash."""
    return hashlib.sha256(token.encode()).hexdigest()


def session_key(request: Request) -> str | None:
    token = request.cookies.get(COOKIE["key"])
    return key_for(token) if token else None


async def authenticate(request: Request) -> str:
    # Another site's form can't send this type, so it can't log a visitor in under its own name.
    if request.headers.get("content-type", "").partition(";")[0] != "application/json":
        raise HTTPException(415, "send application/json")
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > LONGEST_BODY:
            raise HTTPException(413, "the request is too long")
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(body):
            case {"user": str(user)} if 0 < len(user) <= LONGEST_NAME and user.isprintable():
                return user
    raise HTTPException(400, 'send {"user": "your name"}')


async def log_in(request: Request):
    user, sessions = await authenticate(request), request.state.sessions
    if old_key := session_key(request):
        await sessions.aremove(old_key)
    token = secrets.token_urlsafe(32)  # always a new one, and never one that the client chose
    await sessions.aset(key_for(token), user)  # once this returns, every worker knows it
    response = JSONResponse({"user": user}, headers=PRIVATE)
    response.set_cookie(value=token, **COOKIE)
    return response


async def me(request: Request):
    # This refreshes a session only if it is still there, so a late request can't revive one.
    key = session_key(request)
    user = await request.state.sessions.aget(key, touch=True) if key else None
    if user is None:
        raise HTTPException(401, "please log in")
    return JSONResponse({"user": user}, headers=PRIVATE)


async def log_out(request: Request):
    response = Response(status_code=204)
    if key := session_key(request):
        await request.state.sessions.aremove(key)
        response.delete_cookie(**COOKIE)
    return response


async def unavailable(request: Request, error: Exception):
    """An outage is no reason to log anyone out, nor to say that a logout has worked."""
    return Response("please try again", 503, {"Retry-After": "1"}, "text/plain")


app = Starlette(
    lifespan=lifespan,
    routes=[
        Route("/login", log_in, methods=["POST"]),
        Route("/me", me),
        Route("/logout", log_out, methods=["POST"]),
    ],
    exception_handlers={StoreUnavailable: unavailable},
)
