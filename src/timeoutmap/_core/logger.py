"""The library's one logger."""

import logging

from .masking import masked_urls

log = logging.getLogger("timeoutmap")


def _mask_traceback(record: logging.LogRecord) -> bool:
    """A task's or a callback's error may quote a URL. Formatters use `exc_text` if it is set."""
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        if (shown := masked_urls(text)) != text:
            record.exc_text = shown
    return True


log.addFilter(_mask_traceback)
