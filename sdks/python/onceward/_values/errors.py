"""Recording errors, and rebuilding them without their constructors.

An error keeps its class, its message and those of its attributes that can be encoded. The rest are dropped, which is
also what keeps an HTTP error's request, and the credentials in it, off the disk.
"""

import contextlib
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import AlreadyDone, Cancelled, Denied, Expired, Failed, Invalid, Stale
from .._native import Failure, Store
from .classes import Hints, Misfit, reference
from .decode import decode
from .encode import encode

# How much of a message is kept for display, and how much of it for the error itself.
_SHOWN_CHARACTERS = 4000
_KEPT_CHARACTERS = 1_000_000

_OWN = {f"onceward.{error.__name__}": error for error in (Invalid, AlreadyDone, Denied, Expired, Stale, Cancelled)}


def encode_error(store: Store, error: BaseException, steps: Sequence[int] = ()) -> Failure:
    message = _message(error)
    shown = message[:_SHOWN_CHARACTERS].encode(errors="backslashreplace").decode()
    for parts in (_parts(store, error), reference(type(error)) | {"message": shown, "args": [shown]}):
        with contextlib.suppress(Invalid):
            return Failure(type(error).__name__, shown, encode(store, parts, "the error"), list(steps))
    return Failure(type(error).__name__, shown, None, list(steps))


def decode_error(failure: Failure) -> Exception:
    """Raises `Misfit` if the error's class is gone."""
    if failure.name in _OWN:
        return _OWN[failure.name](failure.message)
    parts = None if failure.data is None else decode(failure.data.text, Hints())
    if not isinstance(parts, dict) or "module" not in parts:
        return Failed(f"{failure.name}: {failure.message}")
    return _rebuild(parts)


def members(error: BaseException) -> Sequence[BaseException]:
    """The errors in a group."""
    is_group = any(cls.__name__ == "BaseExceptionGroup" for cls in type(error).__mro__)
    return getattr(error, "exceptions", ()) if is_group else ()


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_KEPT_CHARACTERS]
    except Exception:
        return ""


def _is_validation_error(cls: type) -> bool:
    core = sys.modules.get("pydantic_core")
    return core is not None and cls is core.ValidationError


def _attributes(error: BaseException) -> Iterator[tuple[str, object]]:
    """Its own attributes, and those in slots, such as an `OSError`'s `errno`."""
    for cls in type(error).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and getattr(error, name, None) is not None:
                yield name, getattr(error, name)
    yield from vars(error).items()


def _parts(store: Store, error: Any) -> dict[str, Any]:
    def fits(value: object) -> bool:
        try:
            encode(store, [[[value]]], "")
        except Invalid:
            return False
        return True

    message = _message(error)
    # `obj` is the object that lacked an attribute, which may hold anything.
    hidden = {"obj"} if isinstance(error, AttributeError) else set()
    public = ((name, it) for name, it in _attributes(error) if name == "__notes__" or not name.startswith("__"))
    parts = reference(type(error)) | {
        "message": message,
        "args": list(error.args) if fits(error.args) else [message],
        "attributes": {name: attribute for name, attribute in public if name not in hidden and fits(attribute)},
    }
    if group := members(error):
        parts["group"] = [_parts(store, member) for member in group]
    if _is_validation_error(type(error)):
        problems = [{key: it for key, it in problem.items() if fits(it)} for problem in error.errors()]
        parts["validation"] = {"title": error.title, "problems": problems}
    return parts


def _rebuild(parts: dict[str, Any]) -> Exception:
    cls = Hints().find(parts, lambda cls: issubclass(cls, Exception))
    if "validation" in parts and _is_validation_error(cls):
        return _validation_error(cls, **parts["validation"])
    error = _blank(cls, parts)
    if _message(error) == parts["message"]:
        return error
    # Its `__str__` needs something that was dropped. A subclass is caught by the same handlers, and can say the words.
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__str__": lambda _: parts["message"]}
    with contextlib.suppress(TypeError):
        return _blank(type(cls)(cls.__name__, (cls,), namespace), parts)
    return error


def _blank(cls: Any, parts: dict[str, Any]) -> Exception:
    builtin: Any = next(
        base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException)
    )
    try:
        if "group" in parts:
            group = [_rebuild(member) for member in parts["group"]]
            return cls.__new__(cls, parts["attributes"].get("message", ""), group)  # type: ignore[no-any-return]
        error: Exception = builtin.__new__(cls)
    except TypeError:
        try:
            error = cls.__new__(cls)
        except TypeError as refusal:
            raise Misfit(f"its error, a {cls.__qualname__}, cannot be rebuilt: {refusal}") from None
    for name, attribute in ({"args": tuple(parts["args"])} | parts.get("attributes", {})).items():
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(error, name, attribute)
    return error


def _validation_error(cls: Any, title: str, problems: list[dict[str, Any]]) -> Exception:
    custom = sys.modules["pydantic_core"].PydanticCustomError
    lines = [{"type": custom(it["type"], it["msg"]), "loc": it["loc"], "input": it.get("input")} for it in problems]
    error: Exception = cls.from_exception_data(title, lines)
    return error
