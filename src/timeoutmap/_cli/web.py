"""`timeoutmap web`: serve the status page."""

import re
import socket
from typing import Any

import click

from .._core.extras import needs_extra
from . import common

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to bind to."
)


def _check_root_path(context: click.Context, option: click.Parameter, text: str) -> str:
    parts = [part for part in text.split("/") if part]
    if not all(re.fullmatch(r"[\w.~@+-]+", part, re.ASCII) and part.strip(".") for part in parts):
        raise click.BadParameter(f"give only a plain path, such as /status, not {text!r}")
    return "".join(f"/{part}" for part in parts)


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), default=8080, show_default=True)
@host_option
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="Another Host header to accept; * is any."
)
@click.option(
    "--root-path",
    default="",
    metavar="PATH",
    callback=_check_root_path,
    help="The path under which a proxy serves the page, and which it strips from each request.",
)
@common.store_option
def web(port: int, host: str, allow_host: tuple[str, ...], root_path: str) -> None:
    """Serve a read-only status page, its JSON, and /metrics. It has no login.

    \b
    Example:
      timeoutmap web --port 8080 --store redis://localhost/0
    """
    from ..web import LOOPBACK, create_app

    app = create_app(common.store_url(), allowed_hosts=[*LOOPBACK, _in_url(host), *allow_host])
    serve(app, host, port, "The status page is at", root_path)


def serve(app: Any, host: str, port: int, greeting: str, root_path: str = "") -> None:
    """Print the greeting and the address once it takes connections, and serve until a signal."""
    with needs_extra("web"):
        import uvicorn

    listener = open_listener(host, port)
    print(f"{greeting} http://{_in_url(host)}:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", root_path=root_path)).run([listener])


def open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        address = f"{_in_url(host)}:{port}"
        raise click.ClickException(f"can't listen on {address}: {error.strerror}") from None
    # A reply's head and body are sent apart. Without this, which each connection inherits, the
    # body would wait some 40 ms for the client to acknowledge the head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
