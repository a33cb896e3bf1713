"""The store's searches: filters on values, and ranking by meaning."""

import array
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from langgraph.store.base import IndexConfig, ensure_embeddings, get_text_at_path

from .._errors import Invalid
from .._memory import NOT_VECTORS, embed_all
from .._modes import Mode

# These are the limits of a search of memory, too.
_MOST_SEARCHED = 10_000
_MOST_CACHED_NUMBERS = 32 << 20


def _ordered(compare: Callable[[float, float], bool]) -> Callable[[Any, Any], bool]:
    def test(value: Any, wanted: Any) -> bool:
        try:
            return compare(float(value), float(wanted))
        except (TypeError, ValueError):
            return False

    return test


_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_OPERATORS = {"$eq": operator.eq, "$ne": operator.ne} | {name: _ordered(it) for name, it in _ORDERS.items()}


def _has_operators(wanted: Mapping[Any, Any]) -> bool:
    return any(str(key).startswith("$") for key in wanted)


def check_filter(wanted: object) -> None:
    """Refuses a condition that no value could be tested against, where it would otherwise just match nothing."""
    if isinstance(wanted, Mapping) and _has_operators(wanted):
        for name, operand in wanted.items():
            if name not in _OPERATORS:
                raise Invalid(f"a filter cannot use {name}; its operators are {', '.join(_OPERATORS)}")
            if name in _ORDERS and not _OPERATORS["$gte"](operand, operand):
                raise Invalid(f"a filter's {name} compares numbers, and was given {operand!r}")
    elif isinstance(wanted, Mapping | list | tuple):
        for part in wanted.values() if isinstance(wanted, Mapping) else wanted:
            check_filter(part)


def fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        if _has_operators(wanted):
            return all(_OPERATORS[name](value, operand) for name, operand in wanted.items())
        return isinstance(value, dict) and all(fits(value.get(key), it) for key, it in wanted.items())
    if isinstance(wanted, list | tuple):
        return isinstance(value, list | tuple) and len(value) == len(wanted) and all(map(fits, value, wanted))
    return bool(value == wanted)


class Index:
    """Embeds each text when a search first needs it. The vectors are kept only in this process."""

    def __init__(self, config: IndexConfig) -> None:
        self._model, self._fields = ensure_embeddings(config.get("embed")), config.get("fields") or ["$"]
        self._cache: dict[bytes, array.array[float]] = {}

    def forget(self) -> None:
        self._cache = {}

    def texts(self, value: Mapping[str, Any], fields: list[str] | bool | None) -> list[str]:
        """`fields` is what `put` was given as its `index`."""
        paths = fields if isinstance(fields, list) else [] if fields is False else self._fields
        try:
            return [text for path in paths for text in get_text_at_path(value, path)]
        except TypeError as error:
            raise Invalid(f"the indexed fields of an item must be JSON ({error}); name others with index=") from None

    async def scores(self, mode: Mode, query: str, items: list[list[str]]) -> list[float | None]:
        """For each item, the cosine similarity of the nearest of its texts, if it has any."""
        if (size := sum(map(bool, items))) > _MOST_SEARCHED:
            raise Invalid(
                f"a search compares at most {_MOST_SEARCHED} items, and this one has {size}; give it a filter or a "
                "longer prefix, or keep such data in a vector database"
            )
        if size == 0:
            return [None] * len(items)
        model, cache = self._model, self._cache
        digests = {it: hashlib.sha256(it.encode(errors="surrogatepass")).digest() for texts in items for it in texts}
        missing = [text for text, digest in digests.items() if digest not in cache]
        made = await embed_all(mode, model.aembed_documents if mode.ordered else model.embed_documents, missing)
        known = {text: cache[digest] for text, digest in digests.items() if digest in cache}
        known.update(zip(missing, map(_unit, made), strict=True))
        asked = _unit(await model.aembed_query(query) if mode.ordered else model.embed_query(query))
        if any(len(it) != len(asked) for it in known.values()):
            raise Invalid("the embedding function must return vectors that are all of one length")
        if (len(cache) + len(missing)) * len(asked) > _MOST_CACHED_NUMBERS:
            # Another thread may be reading the old one.
            cache = self._cache = {}
        cache.update({digests[text]: vector for text, vector in known.items()})
        return [max((sum(map(operator.mul, asked, known[it])) for it in texts), default=None) for texts in items]


def _unit(vector: Iterable[float]) -> "array.array[float]":
    """The vector, scaled to a length of one."""
    try:
        length = math.hypot(*(numbers := array.array("d", vector)))
    except (TypeError, OverflowError):
        raise Invalid(NOT_VECTORS) from None
    if not numbers or not math.isfinite(length):
        raise Invalid(NOT_VECTORS)
    return array.array("f", [it / (length or 1) for it in numbers])
