"""Keeping secrets out of the errors, reasons and params that are shown."""

import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from .logger import MASK, PASSWORDS, SECRET_NAMES, masked_urls

_SHORT_SECRET = 4
_LONG_STRING = 8
_SECRET_PARAM = re.compile(rf"(?i)({SECRET_NAMES}|(\b|_)key)\Z")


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
    """Return an error or a reason without the passwords of URLs, or the secrets in `params`."""
    patterns = []
    for secret in sorted(set(_spellings(params)), key=len, reverse=True):
        if secret[:_LONG_STRING] not in text:
            continue
        # Masking every "1" or "a" inside other words would leave nothing to read.
        is_short = len(secret) < _SHORT_SECRET
        patterns.append(rf"(?<!\w){re.escape(secret)}(?!\w)" if is_short else re.escape(secret))
        # A long error is cut short when it is stored, which may be in the middle of a value.
        start = -1 if is_short else text.find(secret[:_LONG_STRING], -len(secret))
        while start >= 0 and not secret.startswith(text[start:]):
            start = text.find(secret[:_LONG_STRING], start + 1)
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


def _spellings(value: object, is_secret: bool = False) -> Iterator[str]:
    """Yield the secrets in some JSON, in the ways that an error might quote them.

    Those are all that is under a secret's name, and any long string. Masking every short value
    too would turn "HTTP 500 from ops.example.org" into nonsense.
    """
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _spellings(each, is_secret or bool(_SECRET_PARAM.search(str(name))))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _spellings(each, is_secret)
    elif value is not None and not isinstance(value, bool) and (text := str(value).strip()):
        if not (is_secret or (isinstance(value, str) and len(value) >= _LONG_STRING)):
            return
        raw = text.encode(errors="replace")
        yield masked_urls(text)  # a job's error is noted without the passwords of URLs
        yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(raw, ""), quote_plus(raw))
