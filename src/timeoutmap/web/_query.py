"""What a request asks for. The page and the JSON take the same parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from .._core.errors import InvalidValue, brief
from ..viewer import JobInfo, JobPage, MapInfo, StoreView
from ..viewer._view import check_job_set, no_such_map


@dataclass(frozen=True, slots=True)
class Query:
    """The parameters of a URL. One that wasn't given is empty."""

    q: str = ""
    position: str = ""
    map: str = ""
    status: str = ""
    event: str = ""
    set: str = ""
    state: str = ""
    job: str = ""

    @classmethod
    def parse(cls, params: Mapping[str, str]) -> Self:
        return cls(*(params.get(each.name, "") for each in fields(cls)))

    @property
    def event_filter(self) -> str:
        """In a URL, "all" asks for the whole log, since no `event` asks for the keys."""
        return "" if self.event == "all" else self.event

    def find_map(self, view: StoreView) -> MapInfo:
        if info := view.map(self.map):
            return info
        raise no_such_map(view, self.map)

    def find_job(self, view: StoreView) -> tuple[str, JobInfo]:
        """Return the name of the set, and the job."""
        name = self.set or "default"
        if job := view.job(name, self.job):
            return name, job
        raise InvalidValue(f"there is no job {brief(self.job)} in the set {brief(name)}")

    def find_jobs(self, view: StoreView, limit: int) -> dict[str, JobPage]:
        """Return a page of the set that is named, or else the first page of each set."""
        if self.set:
            check_job_set(view, self.set)
        names, position = ([self.set], self.position) if self.set else (view.job_sets(), "")
        return {
            name: view.job_page(name, self.q, position, limit, state=self.state) for name in names
        }
