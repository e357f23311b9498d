"""Keeping secrets out of the errors, reasons and params that are shown."""

import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from .logger import MASK, PASSWORDS, SECRET_NAMES, masked_urls

_SHORT_SECRET = 4


def masked_json(value: object, name: str = "") -> object:
    """Return JSON without what `masked` would hide if each entry were written as name=value."""
    if re.search(f"(?i)({SECRET_NAMES})$", name):
        return MASK
    if isinstance(value, dict):
        return {key: masked_json(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(masked_json, value))
    return masked(value) if isinstance(value, str) else value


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
    spans = [(max(found.end(1), found.end(2)), found.end()) for found in PASSWORDS.finditer(text)]
    spans += [found.span() for found in re.finditer("|".join(patterns), text)] if patterns else []
    shown, done = list[str](), 0
    for start, end in sorted(spans):
        if start > done or not shown:
            shown += text[done:start], MASK
        done = max(done, end)
    return "".join(shown) + text[done:]


def _spellings(value: object) -> Iterator[str]:
    """Yield each string and number in some JSON, in the ways that an error might quote it."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _spellings(each)
    elif value is not None and not isinstance(value, bool) and (text := str(value).strip()):
        raw = text.encode(errors="replace")
        yield masked_urls(text)  # a job's error is noted without the passwords of URLs
        yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(raw, ""), quote_plus(raw))
