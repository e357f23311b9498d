"""Matching stored keys against what someone has typed."""

import ast
import re
from contextlib import suppress

from .._core.errors import InvalidValue, brief
from .._display import key_text
from .._stores.codec import LONGEST_KEY, UNREADABLE, decode_key, encode_key


class Search:
    """Finds the keys that contain a text, whatever its case, as they are or as they are shown."""

    def __init__(self, text: str) -> None:
        self.wanted = text.strip().casefold()
        self.exact = _stored_forms(text) if self.wanted else []
        """The stored keys that the whole text may stand for, which can be looked up at once."""

    def matches(self, stored: str) -> bool:
        if not self.wanted:
            return True
        # Most keys are plain strings. Not decoding those makes a search several times as quick.
        if stored[:1] == '"' and "\\" not in stored and " " not in stored:
            return self.wanted in stored[1:-1].lower()
        with suppress(*UNREADABLE):
            key = decode_key(stored)
            return self.wanted in str(key).casefold() or self.wanted in key_text(key).casefold()
        return False


def _stored_forms(text: str) -> list[str]:
    readings: list[object] = [text, text := text.strip()]
    # An integer, bytes or a tuple is shown as Python writes it.
    if len(text) <= LONGEST_KEY and re.match(r"""[(]|b['"]|-?[0-9]+$""", text):
        with suppress(*UNREADABLE, SyntaxError, MemoryError):
            if repr(key := ast.literal_eval(text)) == text and not isinstance(key, str):
                readings.append(key)
    forms: dict[str, None] = {}
    for reading in readings:
        with suppress(*UNREADABLE):  # no key can be a float, say
            forms[encode_key(reading)] = None
    return list(forms)


def read_numbers(position: str) -> tuple[int, int]:
    """Read a position that is two numbers with a dot between."""
    parts = position.split(".")
    if len(parts) != 2 or not all(p.isascii() and p.isdecimal() and len(p) < 19 for p in parts):
        raise bad_position(position)
    return int(parts[0]), int(parts[1])


def bad_position(position: str) -> InvalidValue:
    return InvalidValue(f"{brief(position)} is not a position; pass the `next` of a page")
