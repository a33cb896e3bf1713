"""Keeping ignored arguments and secret fields out of the errors that are recorded.

An error often quotes what it was given: `JSONDecodeError.doc` is the whole document, and `CalledProcessError.cmd` the
whole command. So the text in a call's ignored arguments is gathered, and each place where an error has it is masked.
"""

import copy
import json
import os
import re
import types
import urllib.parse
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from .._context import Given
from .classes import is_textual
from .fields import is_record, secret_fields
from .history import History
from .insides import COLLECTIONS, attributes, is_library, members

MASK = "***"

# Shorter text turns up in errors by chance, and so does text of a few letters inside a longer word.
_SHORTEST = 4
_SHORTEST_INSIDE_A_WORD = 8
# How far into a library's object its credentials are looked for. Beyond that lies the rest of the process.
_LIBRARY_DEPTH = 5
# Of a larger table than this only the two ends are searched, and no more parts than this in all.
_LARGEST_TABLE, _MOST_PARTS = 256, 10_000
# In more text than this, only whole words are looked up.
_SEARCHED_CHARACTERS = 1_000_000

_SECRET_NAME = re.compile(
    r"key(?![a-z])|token(?!s|iz)|secret|passw|passphrase|credential|auth(?![eo])|authoriz|cookie|signature|webhook|dsn"
    r"|(?<![a-z])(?:pass|pw|(?-i:pwd)|pin|cvv|cvc)(?![a-z])",
    re.IGNORECASE,
)
# Text such as "card_declined" or "Not found". An agent may branch on it, and no key looks like it.
_PLAIN_WORDS = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+)(?:[ _.,]+(?:[A-Z]?[a-z]+|[A-Z]+))*\.?")
# Text such as "SKU-10001" or "gpt-4o-mini", of which the same is true.
_LABEL = re.compile(r"[A-Za-z]{1,12}(?:[-_./](?:[A-Za-z]{1,12}|\d{1,8}|[A-Za-z\d]{1,3})){1,5}")
_WORD = re.compile(r"[\w+@%~-]{6,}")
# What is in quotes, unless it is a key.
_QUOTED = re.compile(r"""(['"])([^'"\n]{4,})\1(?!:)""")
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, BaseException)


def is_secret_name(name: object) -> bool:
    """Whether an attribute, a header or a URL's parameter is called what credentials are called."""
    return isinstance(name, str | bytes) and _SECRET_NAME.search(os.fsdecode(name)) is not None


def looks_random(text: str) -> bool:
    """Whether `text` could be a key, and is not words, a label or the address of a service."""
    is_label = len(text) < 40 and _LABEL.fullmatch(text) is not None
    return len(text) >= _SHORTEST_INSIDE_A_WORD and not (_is_plain(text) or is_label or _is_bare_url(text))


class Secrets:
    """The text that an error must not put on record, given the arguments of a call and of its agent."""

    def __init__(self, *given: Given) -> None:
        self._texts: set[str] = set()
        self._queries: set[str] = set()
        self._quoted: set[str] = set()
        self._index: tuple[list[str], str, set[str]] | None = None
        self._ignored = [it for call in given for it in call.ignored.values()]
        self._public: set[str] = set()
        for call in given:
            for value in call.recorded.values():
                for text, is_secret in _texts(value, "marked"):
                    (self._texts if is_secret else self._public).add(text)
        for name, value in (it for call in given for it in call.ignored.items()):
            rule = "all" if _as_text(value) is not None else _by_name(name, "odd", value)
            self._texts.update(text for text, is_secret in _texts(value, rule) if is_secret)
        # What is also a plain argument is on record anyway.
        self._texts -= self._public

    def add(self, text: str) -> None:
        self._texts.add(text)
        self._index = None

    def add_marked(self, value: object) -> None:
        """Adds the secret fields in `value`."""
        for text, is_secret in _texts(value, "marked"):
            if is_secret:
                self.add(text)

    def add_query(self, query: str) -> None:
        """Adds the query of a request's URL."""
        if query and query != MASK:
            self._queries.add(query)
            for name, value in urllib.parse.parse_qsl(query):
                if is_secret_name(name):
                    self.add(value)

    def hide(self, text: str) -> str:
        """Masks each secret in `text`, and each recognisable part of one."""
        for query in sorted(self._queries, key=len, reverse=True):
            text = text.replace(f"?{query}", f"?{MASK}")
        if not self._texts:
            return text
        if text in self._quoted:
            return MASK
        for secret in self._indexed()[0]:
            if len(secret) >= _SHORTEST_INSIDE_A_WORD:
                text = text.replace(secret, MASK)
            elif secret in text:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
        return _QUOTED.sub(self._hide_quoted, _WORD.sub(self._hide_word, text))

    def _hide_word(self, word: re.Match[str]) -> str:
        return MASK if not _is_plain(word[0]) and self._is_part(word[0]) else word[0]

    def _hide_quoted(self, quoted: re.Match[str]) -> str:
        # Prose has most words in it somewhere, such as the key that a `KeyError` quotes.
        if not self._is_part(quoted[2]) or (_is_plain(quoted[2]) and self._is_only_in_prose(quoted[2])):
            return quoted[0]
        # The error that quotes it in its message is likely to have it in an attribute as well.
        self._quoted.add(quoted[2])
        return quoted[1] + MASK + quoted[1]

    def _is_only_in_prose(self, word: str) -> bool:
        return all(it.count(" ") > 3 and not _QUOTED.search(it) for it in self._texts if word in it)

    def _is_part(self, text: str) -> bool:
        _, joined, words = self._indexed()
        is_there = text in words or (len(joined) <= _SEARCHED_CHARACTERS and text in joined)
        return is_there and text not in self._public

    def _indexed(self) -> tuple[list[str], str, set[str]]:
        """The ways in which the secrets may be written, longest first; all of them as one text; and its words."""
        if self._index is None:
            texts = [it for it in self._texts if len(it) >= _SHORTEST]
            spellings = {spelling for it in texts for spelling in _spellings(it)}
            joined = "\0".join(texts)
            self._index = sorted(spellings, key=len, reverse=True), joined, set(_WORD.findall(joined))
        return self._index

    def are_in(self, value: object) -> bool:
        """Whether `value` has any part of a secret, even one that is a plain word."""
        return self._is_ignored(value) or any(
            len(text) >= _SHORTEST and (self._is_part(text) or self.hide(text) != text)
            for text, _ in _texts(value, "all")
        )

    def _is_ignored(self, value: object) -> bool:
        """Whether `value` is itself an ignored argument. Python shares small and empty values, which say nothing."""
        is_data = is_record(type(value)) or (issubclass(type(value), (dict, *COLLECTIONS)) and bool(value))
        return is_data and any(value is it for it in self._ignored)

    def hide_in(self, value: Any) -> Any:
        """`value`, or a copy with the secrets masked. It must be a value that can be encoded."""
        cls = type(value)
        if not self._texts and not self._queries and not self._ignored:
            return value
        if self._is_ignored(value):
            return MASK
        if cls is str:
            return self.hide(value)
        if cls in (bytes, bytearray):
            return cls(self.hide(value.decode(errors="surrogateescape")).encode(errors="surrogateescape"))
        if isinstance(value, dict):
            return cls((self.hide_in(key), self.hide_in(it)) for key, it in value.items())
        if isinstance(value, COLLECTIONS):
            return getattr(cls, "_make", cls)(map(self.hide_in, value))
        if is_record(cls):
            return self._hide_in_record(value)
        return MASK if any(self.hide(text) != text for text, _ in _texts(value, "all")) else value

    def _hide_in_record(self, record: Any) -> Any:
        hidden, marked = copy.copy(record), secret_fields(type(record))
        apart = [getattr(hidden, name, None) or {} for name in ("__pydantic_private__", "__pydantic_extra__")]
        for name, it in attributes(record).items():
            masked = MASK if name in marked else self.hide_in(it)
            if (holder := next((holder for holder in apart if name in holder), None)) is not None:
                holder[name] = masked
            else:
                object.__setattr__(hidden, name, masked)
        return hidden


def _is_plain(text: str) -> bool:
    return len(text) < 40 and _PLAIN_WORDS.fullmatch(text) is not None


def _spellings(text: str) -> set[str]:
    raw = text.encode(errors="backslashreplace")
    escaped = (repr(text)[1:-1], repr(raw)[2:-1], json.dumps(text)[1:-1])
    return {text, *escaped, urllib.parse.quote(raw), urllib.parse.quote_plus(raw)}


def _texts(root: object, rule: str) -> Iterator[tuple[str, bool]]:
    """Each text in `root`, and whether it is secret by `rule`.

    `all` takes everything. `marked` takes only fields that are marked as secret. `odd` is for what is inside an
    ignored collection or object, and takes what looks random; and inside a library's it becomes `named`, which takes
    only what is named like a credential.
    """
    pending: deque[tuple[Any, str, int]] = deque([(root, rule, 0)])
    # The objects are held, so that no other can get one of their ids.
    seen: dict[tuple[int, str], object] = {}
    while pending:
        value, rule, depth = pending.popleft()
        cls = type(value)
        if (text := _as_text(value)) is not None:
            yield text, rule == "all" or (rule == "odd" and looks_random(text))
        elif rule == "odd" and len(seen) > _MOST_PARTS:
            continue
        elif (id(value), rule) not in seen and depth <= _LIBRARY_DEPTH and not _is_opaque(cls):
            seen[id(value), rule] = value
            pending += _parts(value, rule, depth)


def _is_opaque(cls: type) -> bool:
    return issubclass(cls, _OPAQUE) and not is_record(cls)


def _as_text(value: Any) -> str | None:
    cls = type(value)
    if issubclass(cls, str):
        return str.__str__(value)
    if issubclass(cls, bytes | bytearray):
        return bytes(value).decode(errors="surrogateescape")
    if cls is int:
        return str(value) if value.bit_length() < 4096 else hex(value)
    is_scalar = cls.__module__ in ("uuid", "decimal") or issubclass(cls, PurePath) or is_textual(cls)
    return str(value) if is_scalar else None


def _is_bare_url(text: str) -> bool:
    """The address of a service, which says where a request failed and gives no access."""
    return re.fullmatch(r"\w+://[\w.:-]+(/[a-z\d.]{0,12})*", text) is not None


def _by_name(name: object, rule: str, part: object) -> str:
    if rule == "marked" or not is_secret_name(name):
        return rule
    return "all" if _as_text(part) is not None or issubclass(type(part), (dict, *COLLECTIONS)) else rule


def _ends(items: list[Any], rule: str) -> list[Any]:
    half = _LARGEST_TABLE // 2
    return items[:half] + items[-half:] if rule == "odd" and len(items) > _LARGEST_TABLE else items


def _parts(value: Any, rule: str, depth: int) -> list[tuple[Any, str, int]]:
    cls, deeper = type(value), depth + (rule == "named")
    if issubclass(cls, dict) or (cls.__module__ == "os" and issubclass(cls, Mapping)):
        # An environment is full of text that errors have by chance, such as the user's name.
        rule = rule if issubclass(cls, dict) else "named"
        items = _ends(list(dict.items(value) if issubclass(cls, dict) else value.items()), rule)
        keys = [(key, "odd" if rule == "all" else rule, deeper) for key, _ in items]
        return keys + [(it, _by_name(key, rule, it), deeper) for key, it in items]
    if cls is History:
        return [(it, rule, deeper) for it in _ends(value[:], rule)]
    if issubclass(cls, COLLECTIONS):
        items = _ends(members(value), rule)
        # A header is often a tuple of its name and its value.
        if issubclass(cls, tuple) and len(items) in (2, 3) and rule != "marked" and is_secret_name(items[0]):
            return [(items[-1], "all", deeper)]
        return [(it, rule, deeper) for it in items]
    if cls.__module__ == "unittest.mock" or (rule == "marked" and not is_record(cls)):
        return []
    if rule != "marked":
        is_foreign = is_library(cls.__module__) and cls is not types.SimpleNamespace
        rule = "named" if is_foreign or rule == "named" else "odd"
    marked = secret_fields(cls)
    return [
        (it, "all" if name in marked else _by_name(name, rule, it), deeper) for name, it in attributes(value).items()
    ]
