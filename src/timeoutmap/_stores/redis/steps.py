"""The steps of a map and of a set of records on Redis: their scripts' arguments and replies."""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..._core.clock import Clock
from ..._core.errors import InvalidValue
from ..codec import decode_value, dumps
from ..protocols import (
    BEAT,
    Applied,
    Entry,
    Found,
    Operation,
    Pace,
    Record,
    Refresh,
    Revision,
    Row,
    StoreFull,
    StoreTime,
    Summary,
    Swap,
    Swept,
    Terms,
    wall_us_of,
)
from .server import GROWS, READS, SHRINKS, Server, key_names, split_lines

_READS = "map", "map_reads"
_WRITES = {
    **dict.fromkeys(["probe", "apply", "sweep"], ("map", "map_saving", "map_writes")),
    **dict.fromkeys(["refresh", "revise"], ("map", "map_saving", "state_writes")),
}
_BURST_KEYS, _BURST_US = 16, 250


def _row(line: str) -> Row:
    key, deadline, seen, value = line.split("\t", 3)
    return Row(key, int(deadline), int(seen), value)


def _entries(reply: list[Any]) -> list[Entry]:
    return [Entry(int(before), int(last), int(total), text) for before, last, total, text in reply]


def _as_lines(operations: Sequence[Operation]) -> str:
    lines = [
        "\t".join(map(str, (kind + key, made_us, *detail))) if detail else f"{kind}{key}\t{made_us}"
        for kind, key, made_us, detail in operations
    ]
    return "\n".join(lines)


def _in_parts(operations: Sequence[Operation]) -> Iterator[str]:
    """Send each burst of plain heartbeats under one stamp, which halves the script's work."""
    sent = start = 0
    while start + _BURST_KEYS <= len(operations):
        end, first_us = start, operations[start][2]
        least_us, most_us = first_us - _BURST_US, first_us + _BURST_US
        for kind, _, made_us, detail in map(operations.__getitem__, range(start, len(operations))):
            if kind != BEAT or detail or not least_us <= made_us <= most_us:
                break
            end += 1
        if end - start >= _BURST_KEYS:
            if sent < start:
                yield _as_lines(operations[sent:start])
            _, keys, stamps, _ = zip(*operations[start:end], strict=True)
            yield "\n".join((f"={max(stamps)}", *keys))
            sent = end
        start = max(end, start + 1)
    if sent < len(operations):
        yield _as_lines(operations[sent:])


class RedisKeys:
    def __init__(self, server: Server, name: str, terms: Terms | None, clock: Clock | None) -> None:
        self._server, self._name, self._clock = server, name, clock
        kind, pauses, insists = terms or Terms("", "forgive", insists=False)
        self._terms = kind, pauses if insists else f"{pauses}?"  # as map.lua reads them
        self._keys = key_names("keys", name, "meta", "due", "seen", "own", "values", "log")
        self._keys += key_names("keys", name, "marks", "removals", "tags")
        self._writer_pid = self._serial = 0
        self._written_keys: tuple[str, ...] = ()

    def _read(self, step: str, *args: object) -> Any:
        return self._server.run(_READS, READS, self._name, self._keys, args, self._first(step))

    def _first(self, step: str) -> tuple[str, ...]:
        return step, *self._terms, str(wall_us_of(self._clock)) if self._clock else ""

    def _write(self, step: str, flags: str, pace: Pace, *args: object) -> Any:
        if self._writer_pid != os.getpid():  # a forked child numbers its batches by itself
            own = key_names("keys", self._name, f"writer:{secrets.token_hex(8)}")
            self._writer_pid, self._written_keys = os.getpid(), self._keys + own
        first, args = self._first(step), (" ".join(map(str, pace)), *args)
        return self._server.run(_WRITES[step], flags, self._name, self._written_keys, args, first)

    def probe(self) -> None:
        self._write("probe", SHRINKS, Pace())

    def summary(self) -> Summary | None:
        if not (reply := self._read("summary")):
            return None
        kind, pauses, *fields = reply
        found = Summary(Terms(kind, pauses), *fields)  # Lua has sent pairs, and a number for a bool
        return found._replace(tags=dict(found.tags), is_pausing=bool(found.is_pausing))

    def get(self, keys: Sequence[str]) -> tuple[int, int, list[Row]]:
        now, wall, text = self._read("get", "\n".join(keys)).split(" ", 2)
        return int(now), int(wall), list(map(_row, split_lines(text)))

    def scan(self, position: str, limit: int, values: bool = True) -> tuple[int, list[Row], str]:
        if not re.fullmatch(r"[0-9]{0,19}", position):
            raise InvalidValue(f"{position!r} is not a position in {self._name!r}")
        now, text, position = self._read("scan", position or 0, limit, int(values))
        return now, list(map(_row, split_lines(text))), "" if position == "0" else position

    def values(self, position: str) -> tuple[Iterable[tuple[str, str]], str]:
        text, position = self._read("values", position or 0)
        fields = split_lines(text)
        return zip(fields[::2], fields[1::2], strict=True), "" if position == "0" else position

    def by_deadline(self, start: int, end: int, skip: int, limit: int) -> list[Row]:
        return list(map(_row, split_lines(self._read("by_deadline", start, end, skip, limit))))

    def log(self, after: int) -> tuple[int, list[Entry]]:
        last, entries = self._read("log", after)
        return last, _entries(entries)

    def tail(self, count: int, last: int) -> list[Entry]:
        return _entries(self._read("tail", count, last))

    def apply(
        self, operations: Sequence[Operation], sent_us: int, timeout: int, pace: Pace
    ) -> Applied:
        self._serial += 1
        args = pace, sent_us, timeout, self._serial
        try:
            reply = self._write("apply", GROWS, *args, "room", *_in_parts(operations))
        except StoreFull:  # a full server must not make the keys that it has look silent
            reply = self._write("apply", SHRINKS, *args, "full", _as_lines(operations))
        head, *rest = reply.split("\n")
        clock_us, now = map(int, head.split())
        if not rest:
            return Applied(clock_us, now, None)
        answers = [_row(line) if line else None for line in rest[1:]]
        return Applied(clock_us, now, answers, set(map(int, rest[0].split())))

    def sweep(self, pace: Pace, claims: bool = False) -> Swept:
        reply = self._write("sweep", SHRINKS, pace, int(claims))
        due, last, wait, clock_us, pausing, stalls = reply
        wait_ms = int(wait) if wait else None
        return Swept(split_lines(due), last, wait_ms, clock_us, bool(pausing), stalls)

    def look(self, keys: Sequence[str], removals: Sequence[str]) -> Found:
        *time, text, stamps = self._read("look", "\n".join(keys), "\n".join(removals))
        rows = {(row := _row(line)).key: row for line in split_lines(text)}
        pairs = zip(removals, stamps.split(" "), strict=False)
        return Found(StoreTime(*time), rows, {key: int(float(each)) for key, each in pairs if each})

    def refresh(
        self, refreshes: Sequence[Refresh], sent_us: int, pace: Pace
    ) -> tuple[int, set[str] | None]:
        text = "\n".join(
            "\t".join((f"{made_us} {span} {seen_at}", *keys))
            for made_us, span, keys, seen_at in refreshes
        )
        clock_us, *missed = self._write("refresh", SHRINKS, pace, sent_us, text)
        return clock_us, set(split_lines(missed[0])) if missed else None

    def revise(self, revisions: Sequence[Revision], pace: Pace) -> list[bool]:
        flags = GROWS if any(each.new and not each.old for each in revisions) else SHRINKS
        reply = self._write("revise", flags, pace, dumps(revisions))
        return [answer == "1" for answer in reply]

    def tagged(self, tag: str, after: str, limit: int) -> list[str]:
        return [each.partition(" ")[2] for each in self._read("tagged", tag, after, limit)]


def _records(text: str) -> list[Record]:
    """Read lines that hold an id and the rest of its record in turn."""
    lines, records = split_lines(text), []
    for id, line in zip(lines[::2], lines[1::2], strict=True):
        version, wake, task, body = line.split("\t", 3)
        wake_ms = int(wake) if wake else None
        records.append(Record(decode_value(id), version, wake_ms, decode_value(task), body))
    return records


def _rows(text: str, width: int) -> list[Any]:
    """Read lines that each hold `width` JSON texts, with tabs between."""
    # One call to the decoder for all of them is several times quicker than one for each.
    values = json.loads("[" + text.replace("\t", ",").replace("\n", ",") + "]")
    return list(zip(*[iter(values)] * width, strict=True))


class RedisRecords:
    def __init__(self, server: Server, space: str) -> None:
        self._server, self._space = server, space
        self._keys = key_names("records", space, "meta", "all", "wakes", "tasks")

    def _run(self, flags: str, *args: object) -> Any:
        return self._server.run(("records",), flags, self._space, self._keys, args)

    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]:
        now, text = self._run(READS, "get", "\n".join(map(dumps, ids)))
        return now, _records(text)

    def scan(self, position: str) -> tuple[list[Record], str]:
        text, position = self._run(READS, "scan", position or 0)
        return _records(text), "" if position == "0" else position

    def earliest(self, limit: int, now: int | None) -> tuple[int, list[Record], int | None]:
        time, text, wake = self._run(SHRINKS, "earliest", limit, now or "")
        return time, _records(text), int(wake) if wake else None

    def by_wake(self, limit: int, now: int) -> list[tuple[str, str]]:
        return _rows(self._run(READS, "by_wake", limit, now), 2)

    def by_task(self, tasks: Sequence[str], limit: int, now: int) -> list[tuple[int, str, str]]:
        return _rows(self._run(READS, "by_task", "\n".join(map(dumps, tasks)), limit, now), 3)

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        lines = []
        for id, expected, new in swaps:
            wake = "" if new is None or new.wake is None else new.wake
            text = f"{new.version}\t{wake}\t{dumps(new.task)}\t{new.body}" if new else ""
            lines.append(f"{dumps(id)}\t{expected}\t{text}\n")
        flags = SHRINKS if any(swap.expected for swap in swaps) else GROWS
        return [answer == "1" for answer in self._run(flags, "swap", "".join(lines))]
