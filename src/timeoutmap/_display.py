"""How keys, times and jobs are shown, on the command line and on the page alike."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, quote_plus

if TYPE_CHECKING:
    from .schedule import Job

_UNITS = ("d", 86_400), ("h", 3600), ("min", 60)

OVERDUE_SECONDS = 2
"""What is due for longer than this isn't merely waiting for the next poll."""

JOB_STATES = (
    "scheduled",
    "running",
    "paused",
    "failing",
    "retrying",
    "overdue",
    "ended",
    "unreadable",
)

_MASK = "***"
_SHORT_SECRET = 4
_PASSWORDS = re.compile(
    r"""(://[^\s:/]*:)(?:
        (?:(?!://)\S)*(?=@)  # up to the last @, since a password may have one that isn't escaped
        | (?!\d+\b)[^\s/@\]]+\Z  # or what is left of it in a text that was cut short
    ) | ((?:password|passwd|pwd|secret|token|api_?key)=)(?:'[^']*'|"[^"]*"|[^\s&'"]+)""",
    re.VERBOSE | re.IGNORECASE,
)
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
    return re.sub(r"^ +| +$| {2,}", lambda spaces: "␣" * len(spaces[0]), printable(key))


def masked(text: str, params: object = None) -> str:
    """Return an error or a reason without the passwords of URLs, or the values in `params`."""
    patterns = []
    for secret in sorted(set(_spellings(params)), key=len, reverse=True):
        if secret[: 2 * _SHORT_SECRET] not in text:
            continue
        # Masking every "1" or "a" inside other words would leave nothing to read.
        is_short = len(secret) < _SHORT_SECRET
        patterns.append(rf"(?<!\w){re.escape(secret)}(?!\w)" if is_short else re.escape(secret))
        # A long error is cut short when it is stored, which may be in the middle of a value.
        start = -1 if is_short else text.find(secret[: 2 * _SHORT_SECRET])
        while start >= 0 and not secret.startswith(text[start:]):
            start = text.find(secret[: 2 * _SHORT_SECRET], start + 1)
        if start >= 0:
            patterns.insert(0, re.escape(text[start:]) + r"\Z")
    # Both are found in the text as it was, since masking either could hide the other's shape.
    spans = [(max(found.end(1), found.end(2)), found.end()) for found in _PASSWORDS.finditer(text)]
    spans += [found.span() for found in re.finditer("|".join(patterns), text)] if patterns else []
    shown, done = list[str](), 0
    for start, end in sorted(spans):
        if start > done or not shown:
            shown += text[done:start], _MASK
        done = max(done, end)
    return "".join(shown) + text[done:]


def _spellings(value: object) -> Iterator[str]:
    """Yield each string and number in some JSON, in the ways that an error might quote it."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _spellings(each)
    elif value is not None and not isinstance(value, bool) and (text := str(value).strip()):
        raw = text.encode(errors="replace")
        yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(raw, ""), quote_plus(raw))


def roughly(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for name, length in _UNITS:
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {name}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def relative(moment: datetime | None) -> str:
    if moment is None:
        return "-"
    ahead = (moment - datetime.now(UTC)).total_seconds()
    return f"in {roughly(ahead)}" if ahead > 0 else f"{roughly(-ahead)} ago"


def job_states(job: "Job") -> tuple[str, ...]:
    holds = {
        "paused": job.paused,
        "running": job.running,
        "failing": job.last_error is not None,
        "retrying": job.retry_at is not None,
        "overdue": job.overdue > OVERDUE_SECONDS,
    }
    return tuple(filter(holds.get, holds)) or ("scheduled" if job.next_run else "ended",)


def states(job: "Job") -> list[str]:
    """Return a job's states as a listing words them."""
    return ["overdue, unclaimed" if state == "overdue" else state for state in job_states(job)]


def job_data(job: "Job") -> dict[str, Any]:
    """Without its params, which may hold secrets."""
    names = "id task next_run last_run last_error paused running overdue runs missed"
    return {"schedule": str(job.schedule), **{name: getattr(job, name) for name in names.split()}}


def as_json(value: Any) -> Any:
    """The `default` for `json.dumps`."""
    if isinstance(value, datetime):
        return value.isoformat()
    return repr(value) if isinstance(value, bytes) else asdict(value)
