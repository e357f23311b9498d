"""People in a store, as `Presence` talks to them."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypeVar, cast

from ..._engine import Input
from ..._engine.stored import Sharing, StoredRunner
from ..._runtime.runtime import Runtime
from ..._runtime.waiting import Waiter
from ..._stores.codec import encode_key
from ...shared._steps import milliseconds
from .._events import Contact
from .._roster import Roster
from .._rules import SIGNS_OF_LIFE, Timing, Transition
from . import StoredPresence, devices_of, encode_name, read_contacts
from .layout import Rewinder

T = TypeVar("T")


class InStore:
    def __init__(self, runtime: Runtime[Any], timing_ns: Timing, sharing: Sharing) -> None:
        rule, known_at = partial(StoredPresence, timing_ns), Rewinder().known_at
        self._runner = runner = StoredRunner(
            runtime,
            rule,
            Roster,
            sharing,
            "presence",
            "user",
            timing_ns.timeout,
            timing_ns.shortest,
            known_at=known_at,
        )
        self.join_group, self.sweep, self.stats = runner.join_group, runner.sweep, runner.stats

    @property
    def roster(self) -> Roster:
        return cast(Roster, self._runner.view)

    def heartbeat(self, user: Hashable, device: Hashable, away: bool) -> None:
        key, input = encode_key(user, "user"), (Transition.heartbeat, encode_name(device), away)
        self._runner.check_room(user)
        self._runner.write(key, input)

    def write(self, user: Hashable, input: Input) -> None:
        key, (call, *args) = encode_key(user, "user"), input
        if call is Transition.disconnect:
            args = [encode_name(args[0]), args[1] and milliseconds(args[1])]
        elif call is not Transition.set_info:
            args = list(map(encode_name, args))
        if is_sign := call in SIGNS_OF_LIFE:
            self._runner.check_room(user)
        self._runner.write(key, (call, *args), is_sign or call is Transition.set_info)

    def read(self, users: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], T]) -> T:
        return self._runner.read(answer)

    def is_calm(self) -> bool:
        return False  # there may be no copy yet, which only `read` finds out

    def devices(self, user: Hashable) -> set[Any]:
        return self._runner.read_known(user, devices_of)

    async def contacts(self, users: list[Any], waiter: Waiter) -> list[Contact]:
        question = partial(read_contacts, [encode_key(user, "user") for user in users])
        return await self._runner.ask(question, waiter, insist=False) if users else []
