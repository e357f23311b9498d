"""Renders the templates, with the filters and the links that they share."""

from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2

from .._display import key_text, printable, relative, roughly
from ..viewer._records import JOB_STATES
from ._query import Query


class Page(NamedTuple):
    template: str
    data: dict[str, Any]


def render(page: Page, query: Query, root: str, store_label: str) -> str:
    context = {"query": query, "root": root, "store": store_label, "now": datetime.now(UTC)}
    return _templates.get_template(page.template).render(context, **page.data)


@jinja2.pass_context
def _url(context: jinja2.runtime.Context, path: str, **params: str) -> str:
    """Return a link that holds under the path at which the page is mounted or proxied."""
    query = urlencode({name: text for name, text in params.items() if text})
    return f"{context['root']}{path}{'?' if query else ''}{query}"


def _age(moment: datetime) -> str:
    return roughly(max((datetime.now(UTC) - moment).total_seconds(), 0))


def _duration(seconds: float) -> str:
    """Many runs take less than the tenth of a second that `roughly` can show."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else roughly(seconds)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("timeoutmap.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(url=_url, job_states=JOB_STATES)
_templates.filters.update(
    age=_age,
    counted=_counted,
    duration=_duration,
    key_text=key_text,
    number="{:,}".format,
    printable=printable,
    relative=relative,
    repr=repr,
    roughly=roughly,
)
