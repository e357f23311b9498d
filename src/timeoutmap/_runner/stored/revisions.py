"""Turning a rule's update into what the store is to do."""

from ..._stores.protocols import Part, Revision
from .protocols import SEPARATOR, Change, StoredRule, Update

_TOKENS_KEPT = 4


def tokens_of(head: str) -> list[str]:
    """Return the tokens of a key's last changes, by which a writer recognises its own."""
    return head.partition(" ")[0].split(",") if head else []


def revision_for(
    rule: StoredRule, key: str, head: str, state: str, update: Update, token: str
) -> Revision:
    """`head` is what must still be stored, and `state` is the rule's text in it."""
    logged = {name: part.value for name, part in update.parts.items() if part.is_logged}
    new, line, old_tag, new_tag = head, "", "", ""
    if update.state != state:
        old_tag, new_tag = (each and rule.tag(each) for each in (state, update.state))
    if update.state != state or update.note or logged:
        tokens = [*(tokens_of(head) if state else ()), token][-_TOKENS_KEPT:]
        new = update.state and f"{','.join(tokens)} {update.state}"
        line = Change(new, update.note, logged).encode()
    return Revision(
        key,
        head,
        new,
        update.deadline,
        line,
        [Part(key + SEPARATOR + name, *part[:-1]) for name, part in update.parts.items()],
        [(key + SEPARATOR + name, made_us) for name, made_us in update.removals.items()],
        old_tag,
        new_tag,
        rule.counted(old_tag, new_tag, update.note) if old_tag != new_tag else (),
        [Change(new, "", {}).encode()] * (update.ids - 1) if update.ids > 1 else (),
    )
