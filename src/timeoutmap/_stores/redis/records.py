"""A set of records on Redis."""

import json
from collections.abc import Sequence
from typing import Any

from ..codec import decode_value, dumps
from ..protocols import Record, Swap
from .server import GROWS, READS, SHRINKS, Server, key_names, split_lines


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
