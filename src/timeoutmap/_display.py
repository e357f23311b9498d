"""How keys and times are shown, on the command line and on the page alike."""

import re
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from ._core.logger import masked_urls

_UNITS = ("d", 86_400), ("h", 3600), ("min", 60)

# Persian, the Indic scripts and emoji are spelt with joiners, and some flags with tags. Beside
# ASCII, or doubled, a joiner could only make two keys look alike.
_LETTER = r"[^\x00-\x7f\u200c\u200d]"
_SPELLING = re.compile(
    rf"((?<={_LETTER})[\u200c\u200d](?={_LETTER})|\U0001f3f4[\U000e0061-\U000e007a]{{5}}\U000e007f)"
)


def printable(key: object) -> str:
    """Return a key or a name as text that can't move a terminal's cursor or hide anything."""
    text = key if isinstance(key, str) else repr(key)
    if text.isprintable():
        return text
    pieces = _SPELLING.split(text)
    pieces[::2] = (
        "".join(each if each.isprintable() else ascii(each)[1:-1] for each in piece)
        for piece in pieces[::2]
    )
    return "".join(pieces)


def key_text(key: object) -> str:
    """Return what `printable` does, with a mark for each space that a reader would miss."""
    return re.sub(r"^ +| +$| {2,}", lambda spaces: "␣" * len(spaces[0]), printable(key)) or "''"


def masked_key(key: object) -> object:
    """Return a key without the secrets of any URLs in it."""
    if isinstance(key, tuple):
        return tuple(map(masked_key, key))
    if isinstance(key, bytes):
        return masked_urls(key.decode("latin-1")).encode("latin-1")
    return masked_urls(key) if isinstance(key, str) and "://" in key else key


def last_line(reason: str | None) -> str:
    """A reason may be the end of a job's log, which would swamp a table."""
    return re.split("[\r\n]", (reason or "").strip())[-1]


def roughly(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for name, length in _UNITS:
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {name}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def exactly(seconds: float) -> str:
    """Return a length such as "2 h 30 min", where `roughly` would round a setting or an outage."""
    if seconds < 120:
        return f"{round(seconds, 3 if seconds < 10 else 1):g} s"
    left, parts = round(seconds), []
    for name, length in *_UNITS, ("s", 1):
        if seconds >= 2 * length and left >= length:
            parts.append(f"{left // length} {name}")
            left %= length
    return " ".join(parts)


def relative(moment: datetime | None) -> str:
    if moment is None:
        return "-"
    ahead = (moment - datetime.now(UTC)).total_seconds()
    return f"in {roughly(ahead)}" if ahead > 0 else f"{roughly(-ahead)} ago"


def as_json(value: Any) -> Any:
    """The `default` for `json.dumps`."""
    if isinstance(value, datetime):
        return value.isoformat()
    return repr(value) if isinstance(value, bytes) else asdict(value)
