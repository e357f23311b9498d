"""The command line. What needs a further extra, or a terminal, is imported where it is used."""

import io
import logging
import os
import sys

import click

from .._core.errors import TimeoutMapError
from .common import complain, store_option
from .groups import groups
from .keys import keys
from .schedule import schedule
from .watch import watch
from .watchdog import watchdog
from .web import web


class _Root(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has seen enough, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        return status


@click.group(
    cls=_Root,
    commands=[watch, keys, groups, watchdog, schedule, web],
    context_settings={"max_content_width": 100},
)
@click.version_option(package_name="timeoutmap")
@store_option
def root() -> None:
    """Notice silence, and operate shared maps, watchdogs and schedules.

    \b
    Example:
      tail -f app.log | stdbuf -oL cut -d' ' -f1 | timeoutmap watch --timeout 30s
    """


def run() -> int:
    """Run the command, and turn each mistake into one line."""
    logging.getLogger("timeoutmap").addHandler(logging.NullHandler())
    sys.stdout = sys.stdout or io.StringIO()  # it is `None` if the shell has closed it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = root.main(prog_name="timeoutmap", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        complain(error.format_message())
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 130
    except (TimeoutMapError, OSError) as error:
        complain(str(error))
        return 1
    return status or 0
