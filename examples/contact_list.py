"""A chat client's live contact list, fed by UDP heartbeats from peers on this machine.

Bea's connection drops, so she times out, and later she returns. Cyd signs off properly.
"""

import socket
import sys
import threading
import time

from timeoutmap import Joined, Removed, TimeOut, TimeoutMap

PERIOD = 0.5
TIMEOUT = 3 * PERIOD  # so that one lost packet is no disconnect
SHOW = 8.0

# What each peer does, as (from, until) in seconds; and who says goodbye at the end.
SCRIPT = {"alf": [(0, SHOW)], "bea": [(0.3, 1.5), (5, SHOW)], "cyd": [(0.6, 6.5)]}
POLITE = {"cyd"}


def peer(name, address, began):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as wire:
        for start, stop in SCRIPT[name]:
            time.sleep(max(0, began + start - time.monotonic()))
            while time.monotonic() < began + stop:
                wire.sendto(f"beat {name}".encode(), address)
                time.sleep(PERIOD)
        if name in POLITE:
            wire.sendto(f"bye {name}".encode(), address)


def paint(text, colour):
    return f"\033[{colour}m{text}\033[0m" if sys.stdout.isatty() else text


def show(events, began):
    """Keep a copy of the list from the events alone, and print a line for each change."""
    online = set()
    for event in events:
        match event:
            case Joined(name):
                online.add(name)
                news = "is online"
            case TimeOut(name):
                online.remove(name)
                news = f"timed out, silent for {TIMEOUT} s"
            case Removed(name):
                online.remove(name)
                news = "signed off"
        contacts = [paint(f"[+] {n}", 32) if n in online else paint(f"[ ] {n}", 2) for n in SCRIPT]
        print(f"{time.monotonic() - began:4.1f} s ", *contacts, f" {name} {news}", sep="  ")


def main():
    sys.stdout.reconfigure(line_buffering=True)
    print(f"Peers beat every {PERIOD} s over UDP, and time out after {TIMEOUT} s.\n")
    began = time.monotonic()
    with (
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as wire,
        TimeoutMap[str](TIMEOUT) as contacts,
    ):
        wire.bind(("127.0.0.1", 0))
        wire.settimeout(PERIOD)
        display = threading.Thread(target=show, args=(contacts.events(), began))
        display.start()
        for name in SCRIPT:
            args = name, wire.getsockname(), began
            threading.Thread(target=peer, args=args, daemon=True).start()

        while time.monotonic() < began + SHOW:
            try:
                verb, _, name = wire.recv(64).decode(errors="replace").partition(" ")
            except TimeoutError:
                continue
            if verb == "beat" and name in SCRIPT:
                contacts.insert_or_update(name)
            elif verb == "bye":
                contacts.remove(name)
    display.join()
    print(f"\nStill online: {', '.join(sorted(contacts))}")


if __name__ == "__main__":
    main()
