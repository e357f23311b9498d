"""Know which devices of a fleet are down, from their MQTT messages. This needs paho-mqtt.

    python mqtt_fleet.py pump boiler --broker localhost --store sqlite:///fleet.db

A report on `devices/NAME/state` is a heartbeat. The devices that you name raise an alarm even if
they never report, and others are watched from their first report. If the broker dies, there is one
alarm for that, and not one for each device.
"""

import argparse
from contextlib import suppress

import paho.mqtt.client as mqtt

from timeoutmap import MapFull
from timeoutmap.watchdog import Down, FeedLost, FeedRestored, Recovered, Watchdog

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("devices", nargs="*", help="those that ought to be there")
parser.add_argument("--broker", default="localhost")
parser.add_argument("--port", type=int, default=1883)
parser.add_argument("--topic", default="devices/+/state", help="where only devices publish")
parser.add_argument("--will", default="offline", help="their last will, if it goes there too")
parser.add_argument("--store", default="sqlite:///fleet.db")
parser.add_argument("--timeout", type=float, default=3600, help="seconds that a device may be mute")
parser.add_argument("--feed-timeout", type=float, default=60, help="seconds that all may be mute")
options = parser.parse_args()
if "+" not in (levels := options.topic.split("/")):
    parser.error("--topic needs a + where the device's name is")


def report(event):
    match event:
        case Down(key):
            seen = f"{event.last_seen:%H:%M:%S} UTC" if event.last_seen else "never"
            print(f"{key!r} is down; last heard: {seen}", flush=True)
        case Recovered(key):
            print(f"{key!r} is back", flush=True)
        case FeedLost():
            print("no device is heard; check the broker", flush=True)
        case FeedRestored():
            print("devices are heard again", flush=True)


def subscribe(client, fleet, flags, reason, properties):
    # Not all of `devices/#`: a command that is sent to a dead device would bring it back.
    client.subscribe(options.topic)  # on each connection, since a restarted broker has forgotten us


def hear(client, fleet, message):
    # The broker replays a retained message to each new subscriber, however long ago it was sent.
    # It also publishes a dead device's last will, and an empty message only clears a retained one.
    text = message.payload.decode(errors="replace").strip().lower()
    if not message.retain and text not in ("", options.will.lower()):
        try:
            fleet.heartbeat(message.topic.split("/")[levels.index("+")])
        except (MapFull, ValueError) as error:  # one stray topic must not end the loop
            print("ignored a message:", error, flush=True)


with Watchdog[str](
    options.timeout, feed_timeout=options.feed_timeout, store=options.store, name="fleet"
) as fleet:
    fleet.subscribe(report, group="reporter")
    for device in options.devices:
        fleet.expect(device)

    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, userdata=fleet)
    client.on_connect, client.on_message = subscribe, hear
    client.reconnect_delay_set(max_delay=5)
    client.connect_async(options.broker, options.port)
    with suppress(KeyboardInterrupt):
        client.loop_forever(retry_first_connection=True)
