"""A read-only status page for a store, and a watchdog's ping server. This needs the extra `web`."""

from .._core.extras import needs_extra

with needs_extra("web"):
    from ._app import LOOPBACK, create_app
    from ._ping import create_ping_app

__all__ = ["LOOPBACK", "create_app", "create_ping_app"]
