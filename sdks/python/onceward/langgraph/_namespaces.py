"""Where the store keeps its items, and how it finds the namespaces under a prefix.

The items of `("users", "ada")` are in the memory namespace `("langgraph", "users", "ada")`. Memory cannot list its
namespaces, so the store keeps a tree of them. A label such as "ada" may be personal, and must be erasable by itself. So
the tree holds only random ids, and each label is alone in a memory namespace that is named by its id:

    ("langgraph.tree", "users")           "child 3f9c": true
    ("langgraph.tree", "users", "ada")    "id": "3f9c"
    ("langgraph.label", "3f9c")           "label": "ada"

Nothing is ever removed from the tree. A namespace is listed while its label is there. Every write here is safe to
repeat. The TypeScript store has the same layout.
"""

import uuid
from collections.abc import Callable
from typing import TypeAlias

from .._memory import Direct
from .._modes import Mode
from .._native import Store

Namespace: TypeAlias = tuple[str, ...]

ITEMS = "langgraph"
_CHILD = "child "


class Namespaces:
    """The namespaces, as `run` sees them, or else from outside."""

    def __init__(self, mode: Mode, store: Store, run: str | None) -> None:
        self._memory: Callable[..., Direct] = lambda *parts: Direct(mode, store, parts, run)

    def items(self, namespace: Namespace) -> Direct:
        return self._memory(ITEMS, *namespace)

    def _node(self, namespace: Namespace) -> Direct:
        return self._memory("langgraph.tree", *namespace)

    def _label(self, id: str) -> Direct:
        return self._memory("langgraph.label", id)

    async def _id(self, namespace: Namespace) -> str | None:
        return (await self._node(namespace).get("id")).get("id")

    async def add(self, namespace: Namespace) -> None:
        """Lists the namespace and those above it. The label is written last, so a crash leaves it to be done again."""
        if not namespace or ((id := await self._id(namespace)) and await self._label(id).get("label")):
            return
        await self.add(parent := namespace[:-1])
        id = id or await self._node(namespace).put_if_absent("id", uuid.uuid4().hex)
        await self._node(parent).put(_CHILD + id, True)
        await self._label(id).put("label", namespace[-1])
        # The parent may have been erased meanwhile.
        await self.add(parent)

    async def children(self, namespace: Namespace) -> list[Namespace]:
        """The namespaces just under this one, in order."""
        ids = [key.removeprefix(_CHILD) for key in await self._node(namespace).items(_CHILD)]
        return sorted([(*namespace, label) for id in ids for label in (await self._label(id).get("label")).values()])

    async def under(self, prefix: Namespace) -> list[Namespace]:
        """The prefix and all that is under it, in order. Some of them may have no items."""
        return [prefix] + [it for child in await self.children(prefix) for it in await self.under(child)]

    async def _is_in_use(self, namespace: Namespace) -> bool:
        return not await self.items(namespace).is_empty() or bool(await self.children(namespace))

    async def _unlist(self, namespace: Namespace, reason: str) -> list[str]:
        id = await self._id(namespace)
        runs = await self._label(id).erase(reason) if id else []
        # Somebody may have written to it meanwhile.
        if await self._is_in_use(namespace):
            await self.add(namespace)
        return runs

    async def erase(self, prefix: Namespace, reason: str) -> list[str]:
        """Goes from the bottom up, so that whatever a crash leaves can still be found."""
        runs: set[str] = set()
        for namespace in reversed(await self.under(prefix)):
            runs.update(await self.items(namespace).erase(reason), await self._unlist(namespace, reason))
        # In (customer, "notes"), it is the label above that is personal.
        while (prefix := prefix[:-1]) and not await self._is_in_use(prefix):
            runs.update(await self._unlist(prefix, reason))
        return sorted(runs)
