"""A client that sends its heartbeat on a schedule, and a server that notices when it stops."""

import socket

from timeoutmap import TimeoutMap
from timeoutmap.schedule import Scheduler, every

PERIOD = 0.3

with (
    socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server,
    socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client,
    TimeoutMap[str](timeout=3 * PERIOD) as online,
    Scheduler() as jobs,
):
    server.bind(("127.0.0.1", 0))
    client.connect(server.getsockname())
    events = online.events()

    jobs.add("heartbeat", every(PERIOD).starting(0).limit(5), lambda: client.send(b"alf"))

    for _ in range(5):
        online.insert_or_update(server.recv(64).decode())
    print(next(events))
    print(next(events), "after", jobs.get("heartbeat").runs, "heartbeats")
