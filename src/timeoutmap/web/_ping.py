"""Heartbeats and failures over HTTP, for hosts that have only curl."""

import asyncio
import hashlib
import hmac
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from .._core.errors import InvalidValue, TimeoutMapError
from .._core.logger import log
from .._stores import StoreAddress, open_store
from .._stores.codec import check_name
from ..watchdog import Watchdog

_LONGEST_KEY_BYTES = 500  # even if each is escaped, that fits in a stored key
_LONGEST_BODY_BYTES = 10_000
_MOST_WAITING = 1000
_DEFAULT_REASON = "reported a failure"
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def create_ping_app(store: StoreAddress, name: str, *, token: str) -> Starlette:
    """Return an ASGI app that takes `/ping/KEY` and `/fail/KEY` for a stored watchdog.

    Each request must carry `Authorization: Bearer <token>`. The app first connects when a request
    needs the store, so it can be made during an outage, before a fork, or to be mounted.
    """
    # A token that was read from a file often has a line end, which no header can carry.
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token.strip())):
        raise InvalidValue("the token must be ASCII text without spaces, and can't be empty")
    wanted = _digest(token)
    open_store(store).close()  # this refuses a bad URL, but doesn't connect or create anything
    recorder = _Recorder(store, check_name("name", name))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await recorder.close()

    async def take(request: Request, is_failure: bool) -> Response:
        # A request that is refused must cost the store nothing.
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not hmac.compare_digest(_digest(given), wanted) or scheme.lower() != "bearer":
            advice = "send the token as `Authorization: Bearer TOKEN`"
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        if request.method == "HEAD":  # Starlette lets it in wherever GET may come
            raise HTTPException(405, headers={"Allow": "GET, POST"})
        key, body = _key_in(request), await _body_of(request)
        await recorder.record(key, (body.strip() or _DEFAULT_REASON) if is_failure else None)
        return PlainTextResponse("OK\n", 200, _HEADERS)

    app = Starlette(
        routes=[
            Route("/ping/{key:path}", partial(take, is_failure=False), methods=["GET", "POST"]),
            Route("/fail/{key:path}", partial(take, is_failure=True), methods=["GET", "POST"]),
        ],
        exception_handlers={HTTPException: _refuse},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False  # curl would take a redirect for a success
    return app


class _Recorder:
    """Gets pings into the store, through a watchdog that it opens when the first one comes.

    A mounted app gets no lifespan, so `close` may never be called. That does no harm, since a
    watchdog without listeners stops when it is dropped, and at exit.
    """

    def __init__(self, store: StoreAddress, name: str) -> None:
        self._store, self._name = store, name
        self._watchdog: Watchdog[Any] | None = None
        self._opening: asyncio.Task[Watchdog[Any]] | None = None
        self._has_warned = False
        self._waiting = 0

    async def record(self, key: str, reason: str | None) -> None:
        """Return once the store has a heartbeat, or a failure if there is a `reason`."""
        if self._waiting >= _MOST_WAITING:
            raise HTTPException(503, f"{_MOST_WAITING:,} pings are waiting for the store already")
        self._waiting += 1
        try:
            watchdog = self._watchdog or await self._join_opening()
            # In an outage this read raises, so the pings that get 503 don't pile up in the buffer.
            if await watchdog.aget(key) is None:
                raise HTTPException(404, "this key isn't watched; see `timeoutmap watchdog expect`")
            if reason is None:
                watchdog.heartbeat(key)
            else:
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
            dog = await asyncio.to_thread(Watchdog[Any], store=self._store, name=self._name)
        except TimeoutMapError as error:
            if not self._has_warned:
                log.warning("%s; pings get 503 until that is mended", error)
            self._has_warned = True
            raise
        self._watchdog = dog
        return dog


def _digest(token: str) -> bytes:
    """Digests are equally long, so comparing them doesn't give away the token's length either."""
    return hashlib.sha256(token.strip().encode()).digest()


def _key_in(request: Request) -> str:
    key: str = request.path_params["key"]
    if len(key.encode(errors="replace")) > _LONGEST_KEY_BYTES:
        raise HTTPException(414, f"a key is limited to {_LONGEST_KEY_BYTES} bytes")
    if not request.scope["path"].endswith(key):  # a route's pattern drops a final line feed
        raise HTTPException(404)
    return key


async def _body_of(request: Request) -> str:
    too_long = HTTPException(413, f"a body is limited to {_LONGEST_BODY_BYTES:,} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > _LONGEST_BODY_BYTES:  # `int` limits its digits
        raise too_long
    body = b""
    try:
        async for chunk in request.stream():
            if len(body := body + chunk) > _LONGEST_BODY_BYTES:
                raise too_long
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    # The end of a log may begin in the middle of a character, and the failure must still count.
    return body.decode("utf-8-sig", "replace")


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    headers = {**_HEADERS, **(error.headers or {})}
    return PlainTextResponse(f"{error.detail}\n", error.status_code, headers)
