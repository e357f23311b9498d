"""What a runner on a store needs of a rule, and how a key's state is stored.

A key's state is a *head*, which is one row, and any number of named *parts*, which are a row each.
So a change writes and logs only the parts that it touches. A part may have a deadline, and putting
that off is a plain refresh inside the store, which can't conflict with anything. Every other change
replaces the head by compare-and-set, and is logged, so that each process can keep a copy.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._stores.protocols import FAR, Keys, Part, Revision, Row, StoreTime
from . import Input, News

# No encoded key, and no JSON, holds any of these characters.
SEPARATOR = "\x1f"  # between a key and its part's name, and within a name
_BETWEEN_FIELDS, _BEFORE_VALUE = "\x1e", "\x1d"


@dataclass(slots=True)
class Known:
    """A key as the log has told of it. That leaves out the parts' deadlines."""

    head: str = ""  # the tokens of its last few changes, a space, and the rule's own text
    parts: dict[str, str] = field(default_factory=dict)

    @property
    def state(self) -> str:
        return self.head.partition(" ")[2]

    @property
    def is_of_format_1(self) -> bool:
        return self.head.startswith("{")


class Change(NamedTuple):
    """A line of the log. An empty head or value stands for one that is gone."""

    head: str
    note: str  # the rule's news, and whatever else it wants the other processes to know
    parts: dict[str, str]

    def encode(self) -> str:
        parts = (f"{name}{_BEFORE_VALUE}{value}" for name, value in self.parts.items())
        return _BETWEEN_FIELDS.join((self.head, self.note, *parts))

    @classmethod
    def decode(cls, text: str) -> "Change":
        head, note, *parts = text.split(_BETWEEN_FIELDS)
        return cls(head, note, dict(part.split(_BEFORE_VALUE) for part in parts))


class Stamped(NamedTuple):
    made_us: int
    input: Input


class Case(NamedTuple):
    """All that a rule is given to decide about one key. Times are the store's milliseconds."""

    key: str
    known: Known
    inputs: list[Stamped]
    rows: dict[str, Row]  # the parts that it asked for, and any that are due, by name
    removals: dict[str, int]  # the stamps of the removals that it asked for
    time: StoreTime
    shared: dict[str, Row]  # all that was read, with the head and the parts of the `shared_key`


class NewPart(NamedTuple):
    value: str = ""
    deadline: int = FAR
    seen: int = 0
    span: int = 0  # this and the next are as on `Part`
    seen_before: int | None = None
    is_logged: bool = True  # if not, no copy knows of it, and a change to it is no news


class Update(NamedTuple):
    state: str  # "" forgets the key
    deadline: int
    parts: dict[str, NewPart]
    removals: dict[str, int]
    note: str
    ids: int = 1  # how many of the log's ids it takes, for a rule that gives each event its own
    pauses: str = ""  # as on `Revision`


Timer: TypeAlias = tuple[str, int] | tuple[str, int, int]
"""A part's name, and the `span` and any `seen_at` of its `Refresh`."""


class StoredRule(Protocol):
    """A pure rule, and its state as text. It runs on the link, except where this says not."""

    key_name: str
    """What an error calls one of its keys."""

    signs_of_life: frozenset[Any]
    beginnings: frozenset[Any]
    """Both are as on `Rule`."""

    commuting: frozenset[Any]
    """The calls whose order doesn't matter, so that in a run of them a repeat replaces its like."""

    longest_ns: int
    """The longest timeout that it has met, for the limit on forgiveness."""

    shared_key: str
    """A key on whose state every other key's depends, or "" if there is none."""

    # In the caller.

    def encode(self, input: Input) -> Input:
        """Return a caller's input as the other methods take it, or raise if it can't be stored."""

    def accept(self, key: str, input: Input, made_ns: int) -> Input | None:
        """Take note of an input on its way to the store. Return any for the shared key with it."""

    # Refreshing.

    def timers(self, key: str, known: Known | None, input: Input) -> Sequence[Timer] | None:
        """Return the parts whose deadlines an input puts off.

        If it commutes and they are all there, it needs nothing more. `None` says that no later
        input may be taken ahead of this one.
        """

    def note_refreshed(self, key: str, input: Input) -> None:
        """Hear that a refresh was all that a key's only input needed."""

    # Running the rule for a key.

    def further_inputs(self, key: str, known: Known) -> list[tuple[int, Input]]:
        """Return any inputs of the rule's own that must come first, each after its `made_ns`."""

    def wants(self, known: Known, inputs: list[Input], due: list[str]) -> tuple[set[str], set[str]]:
        """Return the names of the parts and of the removals that `run` needs to see."""

    def run(self, case: Case) -> Update:
        """Take the inputs and the timers that are due. The result may lose a race, and be void."""

    def give_up(self, case: Case, farewell: News) -> Update:
        """Return what replaces a state for which `run` has raised. This mustn't rely on that state.

        `farewell` is the news that would take the key out of the view.
        """

    def note_stored(self, key: str, head: str) -> None:
        """Hear that the last `run` for a key stands."""

    def tag(self, state: str) -> str:
        """Return the word by which the store counts and lists a key, such as its status."""

    def counted(self, old_tag: str, new_tag: str, note: str) -> list[str]:
        """Return which of the store's "joins", "timeouts" and "removals" a new tag adds to."""

    # Following the log.

    def news(
        self, key: Hashable, note: str, known: Known | None, id: int | None
    ) -> tuple[News, bool]:
        """Return a change's events, and whether its key has timed out. `id` is its line's."""

    def observe(
        self, key: str, change: Change, ended: dict[str, str], news: News
    ) -> tuple[News, bool]:
        """See a change. Return the news for this process, and whether it has `further_inputs`.

        `ended` has the parts that the change has deleted, as they were.
        """

    def affected(self, keys: dict[str, Known]) -> Iterable[str]:
        """The shared key may have changed. Return the keys that need a run for that."""

    def held(self, keys: dict[str, Known]) -> Iterable[str]:
        """Return the keys that may be waiting for a wall time, and so need a run after a pause."""

    # Making a copy, at the start or after a gap.

    def recover(self, before: dict[str, Known], is_lost: bool) -> Iterable[str]:
        """The log had a gap. Return the keys for which there are `further_inputs`.

        `before` is the old copy. Unless the store's data `is_lost`, we had only fallen behind.
        """

    def history(self, key: Hashable, known: Known) -> list[Any]:
        """Return the events that lead from nothing to a state."""

    def snapshot_detail(self, key: Hashable, known: Known) -> Any:
        """This is as on `Rule`."""

    def upgrade(self, text: str) -> Update:
        """Return what stands for a state of format 1."""

    # The rest.

    def describe(self, keys: dict[str, Any], store: Keys, copy: dict[str, Known]) -> dict[Any, Any]:
        """Answer `RuleRunner.look_up` from the store itself. `keys` are by their stored text."""

    def after_fork(self) -> None: ...


_TOKENS_KEPT = 4


def tokens_of(head: str) -> list[str]:
    """Return the tokens of a key's last changes, by which a writer recognises its own."""
    return head.partition(" ")[0].split(",") if head else []


def revision_for(
    rule: StoredRule, key: str, head: str, state: str, update: Update, token: str
) -> Revision:
    """`head` is what must still be stored, and `state` is the rule's text in it."""
    logged = {name: part.value for name, part in update.parts.items() if part.is_logged}
    is_changed = update.state != state
    new_head, line = head, ""  # a change to unlogged parts alone leaves the head as it is
    if is_changed or update.note or logged:
        tokens = [*(tokens_of(head) if state else ()), token][-_TOKENS_KEPT:]
        new_head = f"{','.join(tokens)} {update.state}" if update.state else ""
        line = Change(new_head, update.note, logged).encode()
    old_tag = rule.tag(state) if is_changed and state else ""
    new_tag = rule.tag(update.state) if is_changed and update.state else ""
    parts = [
        Part(key + SEPARATOR + name, new.value, new.deadline, new.seen, new.span, new.seen_before)
        for name, new in update.parts.items()
    ]
    # An empty line for each further event, which then has an id of its own.
    further_lines = [Change(new_head, "", {}).encode() for _ in range(update.ids - 1)]
    return Revision(
        key,
        head,
        new_head,
        update.deadline,
        line,
        parts,
        [(key + SEPARATOR + name, made_us) for name, made_us in update.removals.items()],
        old_tag,
        new_tag,
        rule.counted(old_tag, new_tag, update.note) if old_tag != new_tag else (),
        further_lines,
        update.pauses,
    )
