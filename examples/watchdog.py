"""A device watchdog whose reports come through a queue, late and out of order.

`seen_at` dates each heartbeat, so a device's timeout runs from when it spoke, not from when we
heard. An old report neither revives a dead device nor replaces a newer reading.
"""

from datetime import UTC, datetime, timedelta

from timeoutmap import TimeOut, TimeoutMap

now = datetime.now(UTC)
queued = [  # (device, reading, seconds ago)
    ("pump", "4.1 bar", 58),
    ("boiler", "61 °C", 2),
    ("boiler", "58 °C", 22),
    ("fan", "900 rpm", 300),
]

with TimeoutMap[str, str](timeout=60) as devices:
    events = devices.events()
    for device, reading, age in queued:
        devices.insert_or_update(device, reading, seen_at=now - timedelta(seconds=age))

    alarm = next(event for event in events if isinstance(event, TimeOut))
    print(f"{alarm.key} has been silent since {alarm.last_seen:%H:%M:%S} UTC, at {alarm.value}")
    print("still reporting:", dict(devices.items()))
