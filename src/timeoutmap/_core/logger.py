"""The library's one logger, and the passwords that it never shows."""

import logging
import re
from contextlib import suppress

log = logging.getLogger("timeoutmap")

MASK = "***"
SECRET_NAMES = (
    "password|passwd|pwd|secret|token|authorization|(?:api|access|secret|private)[_-]?key"
)
# A password, after one of two groups that hold what leads up to it.
PASSWORDS = re.compile(
    rf"""(://[^\s:/]*:)(?:
        (?:(?!://)\S)*(?=@)  # up to the last @, since a password may have one that isn't escaped
        | (?!\d+\b)[^\s/@\]]+\Z  # or what is left of it in a text that was cut short
    ) | ((?:{SECRET_NAMES}) \\*["']? [^\S\r\n]* [=:]>? [^\S\r\n]*)(?:  # in a URL, a dict or YAML
        b?'(?:\\.|[^'])*'? | b?"(?:\\.|[^"])*"?  # a cut may have taken the closing quote
        | \\+"[^"]*"?  # JSON within JSON
        | \*\*\*(?=[,;)\]}}]+(?![^\s'"]))  # masking again must keep the bracket that follows
        | (?:Bearer\ |Basic\ )?[^\s&'"]+
    )""",
    re.VERBOSE | re.IGNORECASE,
)


def masked_urls(text: str) -> str:
    """Return a text without the secrets in its URLs, and with all else as it was."""
    return re.sub(r"://\S+", lambda url: PASSWORDS.sub(rf"\1\2{MASK}", url[0]), text)


def _mask(record: logging.LogRecord) -> bool:
    """Any key, name, id or error may hold a URL. Formatters use `exc_text` if it is set."""
    with suppress(Exception):  # a key's `repr` may raise, which the handler then reports
        if (shown := masked_urls(text := record.getMessage())) != text:
            record.msg, record.args = shown, ()
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        if (shown := masked_urls(text)) != text:
            record.exc_text = shown
    return True


log.addFilter(_mask)
