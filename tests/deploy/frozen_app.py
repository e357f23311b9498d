"""The program that the tests freeze. It is run with the name of one of these functions."""

import sys
from datetime import UTC, datetime

import uvicorn

from timeoutmap.schedule import every
from timeoutmap.web import create_app


def site(port):
    import site_app

    site_app.serve(port)


def status_page(port, store):
    uvicorn.run(create_app(store), port=int(port))


def midnight_in(zone):
    print(next(every(days=1).in_zone(zone).upcoming(datetime(2026, 1, 1, tzinfo=UTC))))


globals()[sys.argv[1]](*sys.argv[2:])
