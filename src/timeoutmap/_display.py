"""How keys, times and jobs are shown, on the command line and on the page alike."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .schedule import Job

_UNITS = ("d", 86_400), ("h", 3600), ("min", 60)
_OVERDUE_SECONDS = 2


def printable(key: object) -> str:
    """Return a key or a name as text that can't move a terminal's cursor or hide anything."""
    text = key if isinstance(key, str) else repr(key)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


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


def states(job: "Job") -> list[str]:
    holds = {
        "paused": job.paused,
        "running": job.running,
        "failing": job.last_error is not None,
        "overdue, unclaimed": job.overdue > _OVERDUE_SECONDS,
    }
    return [name for name in holds if holds[name]] or ["scheduled" if job.next_run else "ended"]


def job_data(job: "Job") -> dict[str, Any]:
    """Without its params, which may hold secrets."""
    names = "id task next_run last_run last_error paused running overdue runs missed"
    return {"schedule": str(job.schedule), **{name: getattr(job, name) for name in names.split()}}


def as_json(value: Any) -> Any:
    """The `default` for `json.dumps`."""
    if isinstance(value, datetime):
        return value.isoformat()
    return repr(value) if isinstance(value, bytes) else asdict(value)
