"""The members of enums by name. An `auto()` member's value is only its position, which a deploy may change."""

import enum
from typing import Any

from .classes import Misfit


def name_of_member(member: enum.Enum) -> str | None:
    """Flags are named as in `READ|WRITE`, with a number for bits that have no name. A made-up member has no name."""
    members = type(member).__members__
    is_declared = members.get(member._name_) is member
    if not isinstance(member, enum.Flag):
        return member._name_ if is_declared else None
    bits = {it._name_: it.value for it in members.values() if it.value > 0 and it.value.bit_count() == 1}
    held = {name: bit for name, bit in bits.items() if name and member.value & bit}
    rest = member.value & ~sum(held.values())
    if rest and is_declared:
        return member._name_
    return "|".join([*sorted(held), *([str(rest)] if rest else [])]) or "0"


def member_named(cls: Any, name: str, value: object) -> Any:
    """The reverse. `value` is what the member had when it was stored."""
    members = cls.__members__
    if name in members:
        return members[name]
    if not issubclass(cls, enum.Flag):
        # Text is no position, so a member that has the same text has only been renamed.
        renamed = (it for it in members.values() if isinstance(value, str) and it.value == value)
        if (member := next(renamed, None)) is None:
            raise _lost(cls, name)
        return member
    bits = 0
    for part in name.split("|"):
        if part not in members and not part.lstrip("-").isdecimal():
            raise _lost(cls, part)
        bits |= members[part].value if part in members else int(part)
    return cls(bits)


def _lost(cls: type, name: str) -> Misfit:
    return Misfit(f"the enum {cls.__qualname__} has lost the member {name!r}; keep it, if only as an alias")
