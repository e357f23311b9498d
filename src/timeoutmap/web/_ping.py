"""Heartbeats, starts and failures over HTTP, for hosts that have only curl.

A request is let in by one of two things. `/ping/KEY`, `/start/KEY` and `/fail/KEY` need the token
in a header. A key's own URL, `/SECRET/KEY`, has the form that clients for Healthchecks use. Its
secret is derived from the token, so nothing is stored for it, and it is good for no other key.
"""

import asyncio
import hashlib
import hmac
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from .._core.errors import InvalidValue, TimeoutMapError
from .._core.logger import log
from .._stores import StoreAddress, open_store
from .._stores.codec import check_name, dumps
from ..watchdog import Watchdog

_LONGEST_KEY_BYTES = 500  # even if each is escaped, that fits in a stored key
_LONGEST_BODY_BYTES = 10_000_000
_KEPT_BODY_BYTES = 20_000  # more than the longest reason takes in UTF-8
_MOST_WAITING = 1000
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}

# What may follow the key in its own URL, and what that reports.
_ENDINGS = {"": "ping", "start": "start", "fail": "fail", "log": "log", "0": "ping"}
_ENDINGS |= {str(status): "fail" for status in range(1, 256)}


def create_ping_app(store: StoreAddress, name: str, *, token: str) -> Starlette:
    """Return an ASGI app that takes pings for a stored watchdog.

    It serves each key's own URL, which `timeoutmap watchdog url` prints. With the header
    `Authorization: Bearer <token>`, it also serves `/ping/KEY`, `/start/KEY` and `/fail/KEY`.
    The app first connects when a request needs the store, so it can be made during an outage,
    before a fork, or to be mounted.
    """
    open_store(store).close()  # this refuses a bad URL, but doesn't connect or create anything
    return ping_app(partial(Watchdog, store=store, name=name), check_name("name", name), token)


def ping_app(open_watchdog: Callable[[], Watchdog[Any]], name: str, token: str) -> Starlette:
    """Return the app for a watchdog that it gets when it first needs one, and closes at its end."""
    token, recorder = _check_token(token), _Recorder(open_watchdog)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await recorder.close()

    async def take(request: Request) -> Response:
        # A request that is refused must cost the store nothing.
        first, rest = request.path_params["first"], request.path_params["rest"]
        if not request.scope["path"].endswith(rest):  # a route's pattern drops a final line feed
            raise HTTPException(404)
        if first in ("ping", "start", "fail"):
            _check_header(request, token)
            key, ending, report = rest, "", first
        else:
            key, ending = _split_own_path(first, rest, name, token)
            report = _ENDINGS[ending]
        if _is_too_long(key):
            raise HTTPException(414, f"a key is limited to {_LONGEST_KEY_BYTES} bytes")
        usual_reason = f"ended with status {ending}" if ending.isdigit() else "reported a failure"
        await recorder.record(key, report, await _end_of_body(request) or usual_reason)
        return PlainTextResponse("OK\n", 200, _HEADERS)

    app = Starlette(
        routes=[Route("/{first}/{rest:path}", take, methods=["GET", "HEAD", "POST"])],
        exception_handlers={HTTPException: _refuse},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False  # curl would take a redirect for a success
    return app


def own_path(name: str, key: str, token: str) -> str:
    """Return the path of a key's own URL."""
    if _is_too_long(key) or re.search("[\n\ud800-\udfff]", key):
        raise InvalidValue(
            f"a key in a URL is limited to {_LONGEST_KEY_BYTES} bytes of UTF-8, with no line feed"
        )
    if key in (".", ".."):
        raise InvalidValue(f"a key in a URL can't be {key!r}, which clients drop from a path")
    # Clients and proxies tidy `//`, `/./` and `/../` away, unless the slashes are escaped.
    is_tidy = all(segment.strip(".") for segment in key.split("/"))
    secret = _secret(check_name("name", name), key, _check_token(token))
    return f"/{secret}/{quote(key, safe='/' if is_tidy else '')}"


class _Recorder:
    """Gets pings into the store, through a watchdog that it opens when the first one comes.

    A mounted app gets no lifespan, so `close` may never be called. That does no harm, since a
    watchdog without listeners stops when it is dropped, and at exit.
    """

    def __init__(self, open_watchdog: Callable[[], Watchdog[Any]]) -> None:
        self._open_watchdog = open_watchdog
        self._watchdog: Watchdog[Any] | None = None
        self._opening: asyncio.Task[Watchdog[Any]] | None = None
        self._has_warned = False
        self._waiting = 0

    async def record(self, key: str, report: str, reason: str) -> None:
        """Return once the store has the report. A "log" has nothing in it to store."""
        if self._waiting >= _MOST_WAITING:
            raise HTTPException(503, f"{_MOST_WAITING:,} pings are waiting for the store already")
        self._waiting += 1
        try:
            watchdog = self._watchdog or await self._join_opening()
            # In an outage this read raises, so the pings that get 503 don't pile up in the buffer.
            if (watched := await watchdog.aget(key)) is None:
                await watchdog.aflush()  # if the store has just lost its data, this puts it back
                watched = await watchdog.aget(key)
            if watched is None:
                raise HTTPException(404, "this key isn't watched; see `timeoutmap watchdog expect`")
            if report == "ping":
                watchdog.heartbeat(key)
            elif report == "start":
                watchdog.start(key)
            elif report == "fail":
                watchdog.fail(key, reason)
            await watchdog.aflush()
        except TimeoutMapError as error:
            raise HTTPException(503, str(error)) from None
        finally:
            self._waiting -= 1

    async def close(self) -> None:
        if self._opening:
            with suppress(TimeoutMapError):
                await (await self._opening).aclose()
        self._watchdog = self._opening = None

    async def _join_opening(self) -> Watchdog[Any]:
        # Opening blocks, for seconds in an outage. So all requests share one try, on one thread,
        # and a request that is cancelled leaves it running for the others.
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)

    async def _open(self) -> Watchdog[Any]:
        try:
            dog = await asyncio.to_thread(self._open_watchdog)
        except TimeoutMapError as error:
            if not self._has_warned:
                log.warning("%s; pings get 503 until that is mended", error)
            self._has_warned = True
            raise
        self._watchdog = dog
        return dog


def _check_token(token: str) -> str:
    # A token that was read from a file often has a line end, which no header can carry.
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token.strip())):
        raise InvalidValue("the token must be ASCII text without spaces, and can't be empty")
    return token.strip()


def _check_header(request: Request, token: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not _is_same(given.strip(), token) or scheme.lower() != "bearer":
        advice = "send the token as `Authorization: Bearer TOKEN`"
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _secret(name: str, key: str, token: str) -> str:
    """Users' crontabs hold what this returns, so the recipe must never change."""
    return hmac.new(token.encode(), dumps([name, key]).encode(), "sha256").hexdigest()[:32]


def _split_own_path(secret: str, rest: str, name: str, token: str) -> tuple[str, str]:
    """Return the key and the ending. A key may itself end in `/fail`, so the secret decides."""
    shorter, _, last = rest.rpartition("/")
    for key, ending in (rest, ""), (shorter, last):
        if _is_same(secret, _secret(name, key, token)) and ending in _ENDINGS:
            return key, ending
    raise HTTPException(404)


def _is_same(given: str, wanted: str) -> bool:
    """Compare in constant time. Digests are equally long, so even the length isn't given away."""
    ours, theirs = (hashlib.sha256(each.encode()).digest() for each in (wanted, given))
    return hmac.compare_digest(ours, theirs)


def _is_too_long(key: str) -> bool:
    return len(key.encode(errors="replace")) > _LONGEST_KEY_BYTES


async def _end_of_body(request: Request) -> str:
    """A job may post its whole log. The error is at the end, so only that is held in memory."""
    too_long = HTTPException(413, f"a body is limited to {_LONGEST_BODY_BYTES:,} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > _LONGEST_BODY_BYTES:  # `int` limits its digits
        raise too_long
    end, size = b"", 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > _LONGEST_BODY_BYTES:
                raise too_long
            end = (end + chunk)[-_KEPT_BODY_BYTES:]
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    # The end of a log may begin in the middle of a character, and the failure must still count.
    return end.decode("utf-8-sig", "replace").strip()


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    headers = {**_HEADERS, **(error.headers or {})}
    return PlainTextResponse(f"{error.detail}\n", error.status_code, headers)
