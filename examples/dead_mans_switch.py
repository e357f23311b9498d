"""An alarm for a nightly backup that didn't happen, whatever the reason.

    python dead_mans_switch.py STORE done     # the last line of the backup script
    python dead_mans_switch.py STORE watch    # on any host; it ends at the first alarm

Each backup sets its key's timeout to the next slot plus a grace. If that one doesn't report in,
the key times out.
"""

import argparse
import threading
from datetime import UTC, datetime, timedelta

from timeoutmap.schedule import cron
from timeoutmap.shared import SharedTimeoutMap

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store")
parser.add_argument("role", choices=["done", "watch"])
parser.add_argument("--cron", default="0 2 * * *", help="when the backup runs, in UTC")
parser.add_argument("--grace", type=float, default=3600, help="seconds that it may take")
options = parser.parse_args()

with SharedTimeoutMap[str](
    timedelta(1), store=options.store, name="backups", pauses="count"
) as due:
    if options.role == "done":
        now = datetime.now(UTC)
        deadline = next(cron(options.cron).upcoming(now)) + timedelta(seconds=options.grace)
        due.insert_or_update("database", timeout=deadline - now)
    else:
        alarm = threading.Event()

        @due.on_timeout(group="pager")
        def page(event):
            print(f"no {event.key} backup since {event.last_seen:%Y-%m-%d %H:%M} UTC")
            alarm.set()

        print("watching", flush=True)
        alarm.wait()
