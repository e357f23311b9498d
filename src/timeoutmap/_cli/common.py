"""Options, input and output that several commands share."""

import codecs
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from .._core.duration_text import parse_duration
from .._core.errors import InvalidValue
from .._core.extras import needs_extra
from .._core.logger import masked_urls
from .._display import as_json, printable
from .._stores.urls import redact
from ..schedule import Schedule, cron
from ..viewer import StoreView

if TYPE_CHECKING:
    from rich.table import Table


class DurationType(click.ParamType):  # type: ignore[type-arg]  # generic only in newer versions
    name = "duration"

    def convert(self, value: Any, param: Any, ctx: Any) -> timedelta:
        return parse_duration(param.opts[0], value)


def _note_store(context: click.Context, _: object, url: str | None) -> None:
    """`--store` may come before or after a command's name, and all their contexts share `meta`."""
    if url:
        context.meta["store"] = url


store_option = click.option(
    "--store",
    metavar="URL",
    callback=_note_store,
    expose_value=False,
    help="Such as sqlite:///app.db or redis://host/0.  [default: $TIMEOUTMAP_STORE]",
)
name_option = click.option(
    "--name",
    default="default",
    show_default=True,
    help="Which of the store's maps, watchdogs or sets of jobs.",
)
json_option = click.option("--json", "in_json", is_flag=True, help="Print JSON.")


def pauses_option(help: str, default: str | None = None) -> Callable[[Any], Any]:
    choices = click.Choice(["count", "forgive"], case_sensitive=False)
    return click.option("--pauses", type=choices, default=default, show_default=True, help=help)


def store_url() -> str:
    url = click.get_current_context().meta.get("store") or os.environ.get("TIMEOUTMAP_STORE")
    if not url:
        raise click.UsageError("no store: pass --store URL, or set TIMEOUTMAP_STORE")
    return str(url)


def ping_token() -> str:
    if not (token := os.environ.get("TIMEOUTMAP_TOKEN", "").strip()):
        raise click.UsageError("set TIMEOUTMAP_TOKEN to the secret that guards the pings")
    return token


_CRONTAB_LINE = r"""(?x) \s*
    ( @(?!every)[a-z]+ | (?:[\d*]\S*\s+){3} \S+\s+\S+ ) \s+  # a shorthand, or five fields
    (?! (?:mon|tue|wed|thu|fri|sat|sun)\b )  # this would be the last of six fields
    (?: [a-z/.~$(\['"] | \w+=\S*\s )  # how commands begin, and zones don't
"""


def cron_schedule(expression: str) -> Schedule:
    """Read a cron expression, for which people often paste a whole line of their crontab."""
    try:
        return cron(expression)
    except InvalidValue:
        if not (line := re.match(_CRONTAB_LINE, expression)):
            raise
        # The command isn't quoted back, since it may hold a password.
        raise InvalidValue(
            f"this seems to be a whole crontab line; leave the command out, and give {line[1]!r}"
        ) from None


def open_view() -> StoreView:
    return StoreView(store_url())


def refuse_blank(keys: Iterable[str]) -> None:
    if not all(key.strip() for key in keys):
        raise click.UsageError("a key can't be blank")


def readings(key: str) -> list[object]:
    """Return the keys that an argument may mean. A listing shows 7 as it does "7"."""
    return [key, int(key)] if re.fullmatch(r"-?[0-9]{1,100}", key) else [key]


def no_such_keys(name: str, keys: Iterable[object]) -> click.ClickException:
    return click.ClickException(f"{name!r} has no key {', '.join(map(repr, keys))}")


def complain(message: str) -> None:
    for given in sys.argv[1:]:  # a URL in the wrong place gets quoted back
        if re.search(r":.*@|password=", given, re.DOTALL):
            safe = redact(given)
            message = message.replace(given, safe).replace(repr(given), repr(safe))
    line = f"timeoutmap: {printable(masked_urls(message))}\n"
    print(line, end="", file=sys.stderr, flush=True)  # in one write, since threads complain too


def show_warnings() -> None:
    """For commands that go on through an outage."""

    def emit(record: logging.LogRecord) -> None:
        message, cause = record.getMessage(), str(record.exc_info[1]) if record.exc_info else ""
        complain(message if cause in message else f"{message}: {cause}")

    handler = logging.Handler()
    handler.emit = emit  # type: ignore[method-assign]
    logging.getLogger("timeoutmap").addHandler(handler)


def pick(record: object, fields: Iterable[str]) -> dict[str, object]:
    return {field: getattr(record, field) for field in fields}


def print_json(data: object) -> None:
    print(json.dumps(data, default=as_json))


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> "Table":
    with needs_extra("cli"):
        from rich.table import Table
        from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(Text(printable(cell)) for cell in row))  # a str would be read as markup
    return made


def print_rows(
    headings: Iterable[str], rows: Iterator[Iterable[object]], *, header: bool = False
) -> None:
    """Print a table on a terminal, and lines of tab-separated fields in a pipe.

    With `header`, the headings lead those lines. No rows still give no output, for `test -z`.
    """
    if sys.stdout.isatty():
        made = table(headings, rows)
        from rich.console import Console

        Console().print(made)
    else:
        for number, row in enumerate(rows):
            if header and number == 0:
                print("\t".join(headings))
            print("\t".join(map(printable, row)))


# Keys from standard input, one a line.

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
