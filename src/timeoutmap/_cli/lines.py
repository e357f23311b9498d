"""Keys from standard input, one a line."""

import codecs
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .common import complain

_LONGEST = 1000


class Fed(NamedTuple):
    last_key: str | None  # the last that `take` got
    refused: int  # how many lines were skipped


def feed_lines(
    take: Callable[[str], object], take_many: Callable[[list[str]], object] | None = None
) -> Fed:
    """Pass on each key until the input ends. A bad line is reported by its number, and skipped.

    `take_many`, which must refuse none, gets the stretches of input that need no closer look.
    """
    last, refused, number = None, 0, 0
    for lines in _arrivals():
        text = "".join(lines)
        if take_many and text.isascii() and "\0" not in text and max(map(len, lines)) <= _LONGEST:
            take_many(list(filter(None, map(str.strip, lines))))
            number += len(lines)
            continue
        for line in lines:
            number += 1
            try:
                if key := _key_in(line):
                    take(key)
                    last = key
            except ValueError as error:
                complain(f"skipped line {number}: {error}")
                refused += 1
    return Fed(last, refused)


def _arrivals() -> Iterator[list[str]]:
    """Yield the lines as they come, however few that is. One that is too long may be cut."""
    decode = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
    rest = text = ""
    # Not `sys.stdin`: the exit would wait for its lock while a thread is reading. It would also
    # hold a line that ends in CR back until more input came.
    while data := os.read(0, 1 << 16):
        # A CR LF may be split between two reads, and is still only one line end.
        text = decode(data).removeprefix("\n" if text.endswith("\r") else "")
        ended = text.replace("\r\n", "\n").replace("\r", "\n")
        *lines, rest = (rest[: _LONGEST + 1] + ended).split("\n")
        if lines:
            yield lines
    yield [rest + decode(b"", final=True)]


def _key_in(line: str) -> str:
    if len(line) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST:,} characters")
    # The decoder has turned each byte that isn't UTF-8 into a lone surrogate.
    if (not line.isascii() or "\0" in line) and re.search("[\0\udc80-\udcff]", line):
        raise ValueError("it is not UTF-8 text")
    return line.strip().lstrip("\ufeff").strip()  # files that were joined keep their marks
