"""Reading a chain."""

import json
from typing import Any

from .._errors import Invalid
from .._modes import AWAITING, BLOCKING, Mode, complete
from .._native import Node
from .._options import text
from ._facts import Unreadable


def whole(option: str, number: int, bits: int, *, least: int = 0) -> int:
    """Money is never a float."""
    if isinstance(number, bool) or not isinstance(number, int) or not least <= number < 2**bits:
        raise Invalid(f"{option} must be a whole number from {least} up to 2**{bits}")
    return number


class AsyncChain:
    """The twins of a chain's readers."""

    def __init__(self, node: Node, mode: Mode) -> None:
        self._node, self._mode = node, mode

    async def balance(self, owner: str) -> int:
        return int(await self._read("balance", owner), 16)

    async def token_balance(self, token: str, owner: str) -> int:
        return int(await self._read("balance", owner, text("an address", token)), 16)

    async def pending(self, sender: str) -> list[int]:
        return list(await self._read("pending", sender))

    async def _read(self, what: str, owner: str, token: str | None = None) -> Any:
        reply = json.loads(await self._mode.wait(self._node.read(what, text("an address", owner), token)))
        if "Err" in reply:
            raise Unreadable(reply["Err"])
        return reply["Ok"]


class Chain:
    """A chain, by way of the node at `url`, which each use checks is on `chain_id`. The URL is never recorded.

    Its readers record nothing either: call them from `reconcile`, or from a step. `aio` has their twins.
    """

    def __init__(self, url: str, *, chain_id: int) -> None:
        self.chain_id = whole("chain_id", chain_id, 53, least=1)
        self._node = Node(text("a node's URL", url), chain_id)
        self.aio, self._blocking = AsyncChain(self._node, AWAITING), AsyncChain(self._node, BLOCKING)

    def balance(self, owner: str) -> int:
        """What `owner` has of the chain's own coin, in wei."""
        return complete(self._blocking.balance(owner))

    def token_balance(self, token: str, owner: str) -> int:
        """What `owner` has of an ERC-20 token, in its smallest unit."""
        return complete(self._blocking.token_balance(token, owner))

    def pending(self, sender: str) -> list[int]:
        """The nonces of the transactions from `sender` that the node has, and that could go into the next blocks."""
        return complete(self._blocking.pending(sender))
