"""A `Presence` and a `Watchdog` on each store, in workers that are forked after the import."""

from pathlib import Path

import pytest

GUNICORN = "gunicorn rules_app:wsgi --bind 127.0.0.1:$PORT -w 2 --no-control-socket --preload"
COMMANDS = {
    "gunicorn-sync": GUNICORN,
    "gunicorn-gevent": f"{GUNICORN} -k gevent",
    "uwsgi": "uwsgi --module rules_app:wsgi --http-socket 127.0.0.1:$PORT --master --processes 2"
    " --die-on-term --disable-logging",
}


@pytest.mark.parametrize("server", COMMANDS)
def test_what_each_worker_heard_is_reported_once(start_server, store, server):
    def keys(what):
        return sorted(key for _, key in site.notes(what))

    site = start_server(
        COMMANDS[server].split(), STORE=store, PYTHONPATH=str(Path(__file__).parent)
    )
    workers = sorted(map(str, site.ask_workers("/", 2)))
    site.wait_until(lambda: len(keys("silent")) >= 2 and len(keys("alarm")) >= 3)
    site.stop()
    assert (keys("silent"), keys("alarm")) == (workers, [*workers, "mute"])
