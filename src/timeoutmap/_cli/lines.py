"""Keys from standard input, one a line."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator

from .common import complain

_LONGEST = 1000


def feed_lines(
    take: Callable[[str], object], take_many: Callable[[list[str]], object] | None = None
) -> tuple[str | None, int]:
    """Pass on each key. Return the last that `take` got, and how many lines were refused.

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
    return last, refused


def _arrivals() -> Iterator[list[str]]:
    """Yield the lines as they come, however few that is. One that is too long may be cut."""
    utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    decode, rest = io.IncrementalNewlineDecoder(utf8, translate=True).decode, ""
    # Not `sys.stdin`: the exit would wait for its lock while a thread is reading.
    while data := os.read(0, 1 << 16):
        *lines, rest = (rest[: _LONGEST + 1] + decode(data)).split("\n")
        if lines:
            yield lines
    yield (rest + decode(b"", final=True)).split("\n")


def _key_in(line: str) -> str:
    if len(line) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST:,} characters")
    if (not line.isascii() or "\0" in line) and re.search("[\0\udc80-\udcff]", line):
        raise ValueError("it is not UTF-8 text")
    return line.strip().lstrip("\ufeff").strip()  # files that were joined keep their marks
