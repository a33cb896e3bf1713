"""Recording errors, and rebuilding them without their constructors.

An error keeps its class, its message, its attributes and the errors that led to it. Secrets are masked in all of them.
An attribute that is not data is kept in another way if it is an error, a request or a response. Any other comes back as
`Unkept`. The agent gets the rebuilt error on the first execution too, so that a replay can show it nothing different.
"""

import contextlib
import json
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any, cast

from .._context import at, current
from .._errors import AlreadyDone, Cancelled, Denied, Expired, Failed, Invalid, Stale
from .._native import Failure, Store
from . import http
from .changed import Changed, KeepingChanges, attach, detach
from .classes import Hints, Misfit, reference
from .decode import decode
from .encode import encode
from .secrets import MASK, Secrets
from .unkept import Unkept, guard_masks, kind_of

_Parts = dict[str, Any]

# How much of a message is kept for display, and how much of it for the error itself.
_SHOWN_CHARACTERS = 4000
_KEPT_CHARACTERS = 1_000_000
# How many other errors are kept with one, besides the members of groups.
_MOST_LINKED = 64

_OWN = {f"onceward.{error.__name__}": error for error in (Invalid, AlreadyDone, Denied, Expired, Stale, Cancelled)}
# Marks a class that was made here to stand in for another.
_STAND_IN = "__onceward_stand_in__"


def encode_error(
    store: Store, error: BaseException, steps: Sequence[int] = (), secrets: Secrets | None = None
) -> Failure:
    """By default the secrets are those of the agent that is running."""
    if secrets is None:
        secrets = Secrets(where.drive.given) if (where := current.get()) else Secrets()
    # Outside the run, to touch a part that was not kept is an ordinary error.
    with at(None):
        try:
            writer = _Writer(store, secrets, error)
            parts = writer.write(error) | writer.linked()
        except Exception:
            # An error can hold anything, and what it holds must not cost the run the outcome of its call.
            parts = {"message": secrets.hide(_message(error))}
        shown = parts["message"][:_SHOWN_CHARACTERS].encode(errors="backslashreplace").decode()
        least = _reference(type(error)) | {"message": shown, "args": [shown]}
        least["others"] = {name: {"unkept": "part of an unusual or very large error"} for name, _ in _attributes(error)}
        changes = detach(error)
        for kept in (parts, least) if "class" in parts else (least,):
            with contextlib.suppress(Invalid):
                data = encode(store, kept if changes is None else Changed(kept, changes), "the error")
                return Failure(type(error).__name__, shown, data, list(steps))
    return Failure(type(error).__name__, shown, None, list(steps))


def decode_error(failure: Failure) -> Exception:
    """Raises `Misfit` if the error's class is gone."""
    parts = None if failure.data is None else decode(failure.data.text, KeepingChanges())
    if not isinstance(parts, Changed):
        return _rebuilt(failure, parts)
    attach(error := _rebuilt(failure, parts.value), parts.changes)
    return error


def _rebuilt(failure: Failure, parts: object) -> Exception:
    if failure.name in _OWN:
        return _OWN[failure.name](failure.message)
    if not isinstance(parts, dict) or "module" not in parts:
        return Failed(f"{failure.name}: {failure.message}")
    with at(None):
        error: Exception = _Reader(parts).read()
    return error


def lend_tracebacks(original: BaseException, rebuilt: BaseException) -> None:
    """Gives a rebuilt error and its causes the tracebacks of the originals, for whoever debugs the first execution."""
    seen: set[int] = set()
    pending: list[tuple[BaseException | None, BaseException | None]] = [(original, rebuilt)]
    while pending:
        real, copy = pending.pop()
        if real is not None and copy is not None and id(copy) not in seen:
            seen.add(id(copy))
            BaseException.with_traceback(copy, real.__traceback__)
            pending += [(real.__cause__, copy.__cause__), (real.__context__, copy.__context__)]
            pending += zip(members(real), members(copy), strict=False)


def members(error: BaseException) -> Sequence[BaseException]:
    """The errors in a group."""
    is_group = any(cls.__name__ == "BaseExceptionGroup" for cls in type(error).__mro__)
    return getattr(error, "exceptions", ()) if is_group else ()


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _is_error(value: object) -> bool:
    return issubclass(type(value), BaseException)


def _is_validation_error(cls: type) -> bool:
    core = sys.modules.get("pydantic_core")
    return core is not None and cls is core.ValidationError


def _reference(cls: type) -> _Parts:
    return vars(cls).get(_STAND_IN) or reference(cls)


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Its own attributes, and those in slots, such as an `OSError`'s `errno`."""
    found = {
        name: value
        for cls in type(error).__mro__
        for name, slot in vars(cls).items()
        if isinstance(slot, types.MemberDescriptorType) and (value := getattr(error, name, None)) is not None
    }
    # `obj` is the object that lacked an attribute, which may hold anything. `exceptions` are a group's members.
    apart = ["obj"] if isinstance(error, AttributeError) else ["exceptions"] if members(error) else []
    for name, value in (found | vars(error)).items():
        if name == "__notes__" or not (name.startswith("__") or name in apart):
            yield name, value


class _Writer:
    """Writes one error, and a list of the errors that it leads to. They refer to each other by position in that."""

    def __init__(self, store: Store, secrets: Secrets, error: BaseException) -> None:
        self._store, self._secrets = store, secrets
        self._errors = [error]
        self._callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        # One error's message may quote another's, so all the secrets must be known before any is written.
        self._restated: dict[str, str] = {}
        self._find_secrets(error)

    def _find_secrets(self, error: BaseException) -> None:
        seen: dict[int, BaseException] = {}
        pending: list[Any] = [error]
        while pending:
            if _is_error(error := pending.pop()) and id(error) not in seen:
                seen[id(error)] = error
                values = [*error.args, *(value for _, value in _attributes(error))]
                http.find_secrets(error, _message(error), values, self._secrets)
                self._secrets.add_marked([error, *values])
                pending += (error.__cause__, error.__context__, *members(error), *values)
        for error in filter(lambda it: _is_validation_error(type(it)), seen.values()):
            # Pydantic shortens each input in its message, and no search for a whole secret would find what is left.
            problems = [problem | {"input": self._input(problem)} for problem in _problems(error)]
            if any(problem["input"] is MASK for problem in problems):
                self._restated[str(error)] = str(_validation_error(type(error), _title(error), problems))

    def _input(self, problem: _Parts) -> object:
        return MASK if self._secrets.are_in(problem.get("input")) else problem.get("input")

    def _text(self, text: str) -> str:
        for said, restated in self._restated.items():
            text = text.replace(said, restated)
        return text

    def write(self, error: BaseException, is_linked: bool = False) -> _Parts:
        cls = type(error)
        parts = _reference(cls) | {"message": self._secrets.hide(self._text(_message(error)))[:_KEPT_CHARACTERS]}
        attributes = dict(_attributes(error))
        if http.is_urllib_error(cls) and "hdrs" in attributes:
            parts["urllib"] = http.write_urllib(error, self._secrets)
            attributes = {name: it for name, it in attributes.items() if name != "hdrs" and self._fits(it)}
        args, other_args = self._values(dict(enumerate(error.args)), is_linked)
        parts["args"] = [args.get(position) for position in range(len(error.args))]
        parts["attributes"], others = self._values(attributes, is_linked)
        # `raise … from None` says that the context is not to be shown, so it is not stored either.
        context = error.__context__ if error.__context__ is error.__cause__ or not error.__suppress_context__ else None
        more = {
            "others": others,
            "other_args": list(map(list, other_args.items())),
            "group": [self.write(member, is_linked) for member in members(error)],
            "cause": self._link(error.__cause__),
            "context": None if self._is_the_callers(context) else self._link(context),
            "suppress_context": error.__suppress_context__,
            "bases": [_reference(it) for it in cls.__mro__[1:] if is_linked and issubclass(it, BaseException)],
            "validation": _is_validation_error(cls) and self._validation(error, is_linked),
        }
        return parts | {name: it for name, it in more.items() if it}

    def linked(self) -> _Parts:
        written: list[_Parts] = []
        while len(written) + 1 < len(self._errors):
            written.append(self.write(self._errors[len(written) + 1], is_linked=True))
        return {"linked": written} if written else {}

    def _is_the_callers(self, context: BaseException | None) -> bool:
        """Whether the caller was handling `context` when it made the call. A replay will be handling it too."""
        trace = None if context is None else context.__traceback__
        return trace is not None and trace.tb_frame in self._callers

    def _link(self, error: BaseException | None) -> _Parts | None:
        position = next((at for at, known in enumerate(self._errors) if known is error), None)
        if position is None and error is not None and len(self._errors) <= _MOST_LINKED:
            position = len(self._errors)
            self._errors.append(error)
        return None if position is None else {"error": position}

    def _fits(self, value: object) -> bool:
        try:
            encode(self._store, [[[[[[value]]]]]], "")
        except Invalid:
            return False
        return True

    def _values(self, values: dict[Any, Any], is_linked: bool) -> tuple[dict[Any, Any], dict[Any, _Parts]]:
        """Those of `values` that are data, and what is kept of each of the others."""
        data, others = {}, {}
        for name, value in values.items():
            if not self._fits(value):
                kept = self._link(value) if _is_error(value) else None
                if kept is None and (exchanged := http.write(value, self._secrets)):
                    kept = {"http": exchanged}
                others[name] = kept or {"unkept": kind_of(value)}
                continue
            hidden = self._secrets.hide_in(self._text(value) if type(value) is str else value)
            # A cause often comes from a library that is imported only when it is used, which a replay does not do.
            if is_linked and '"class"' in (text := encode(self._store, hidden, "").text):
                others[name] = {"value": json.dumps(json.loads(text)), "unkept": kind_of(value)}
            else:
                data[name] = hidden
        return data, others

    def _validation(self, error: BaseException, is_linked: bool) -> _Parts:
        def written(problem: _Parts) -> _Parts:
            ctx, other_ctx = self._values(problem.get("ctx", {}), is_linked)
            given, other_input = self._values({"input": self._input(problem)}, is_linked)
            parts = {"type": problem["type"], "loc": self._secrets.hide_in(problem["loc"])}
            parts |= given | {"msg": self._secrets.hide(problem["msg"])} | ({"ctx": ctx} if "ctx" in problem else {})
            return parts | {name: it for name, it in (("others", other_input), ("other_ctx", other_ctx)) if it}

        return {"title": _title(error), "problems": list(map(written, _problems(error)))}


class _Reader:
    def __init__(self, parts: _Parts) -> None:
        self._written: list[_Parts] = [parts, *parts.get("linked", ())]
        self._errors: dict[int, Any] = {}
        # Causes can form a circle, so they are set once all the errors exist.
        self._unchained: list[tuple[BaseException, _Parts]] = []

    def read(self) -> Any:
        first = self._linked(0)
        while self._unchained:
            error, parts = self._unchained.pop()
            for name in ("cause", "context"):
                if name in parts:
                    BaseException.__setattr__(error, f"__{name}__", self._linked(parts[name]["error"]))
            BaseException.__setattr__(error, "__suppress_context__", "suppress_context" in parts)
        return first

    def _linked(self, position: int) -> Any:
        if position not in self._errors:
            self._errors[position] = Unkept("an attribute of the error", "circle of errors")
            self._errors[position] = self._error(self._written[position], Exception if position == 0 else BaseException)
        return self._errors[position]

    def _error(self, parts: _Parts, family: type) -> BaseException:
        cls = _class(parts, family)
        if "validation" in parts and _is_validation_error(cls):
            problems = [self._problem(problem) for problem in parts["validation"]["problems"]]
            error = _validation_error(cls, parts["validation"]["title"], problems)
        else:
            args = guard_masks(list(parts["args"]))
            for position, other in parts.get("other_args", ()):
                args[position] = self._other(other, f"{cls.__name__}.args[{position}]")
            attributes = {"args": tuple(args)} | guard_masks(parts.get("attributes", {}))
            attributes |= self._others(parts.get("others", {}), cls.__name__)
            group = [self._error(member, family) for member in parts.get("group", ())]
            error = _filled(cls, parts, attributes, group)
            if _message(error) != parts["message"]:
                # Its `__str__` needs something that is gone. A subclass is caught by the same handlers, and says it.
                with contextlib.suppress(TypeError):
                    error = _filled(_stand_in(cls, parts), parts, attributes, group)
        self._unchained.append((error, parts))
        return error

    def _problem(self, parts: _Parts) -> _Parts:
        problem = parts | self._others(parts.get("others", {}), "a ValidationError's problem")
        if "ctx" in parts:
            problem["ctx"] = parts["ctx"] | self._others(parts.get("other_ctx", {}), "a ValidationError's ctx")
        return problem

    def _others(self, others: dict[str, _Parts], owner: str) -> dict[str, Any]:
        return {name: self._other(other, f"{owner}.{name}") for name, other in others.items()}

    def _other(self, other: _Parts, where: str) -> Any:
        if "error" in other:
            return self._linked(other["error"])
        if "http" in other:
            return http.read(other["http"], where)
        if "value" in other:
            with contextlib.suppress(Misfit):
                return decode(other["value"], Hints())
        return Unkept(where, other["unkept"])


def _class(parts: _Parts, family: type) -> Any:
    """A cause whose class is not loaded gets one of the same name, under the nearest of its bases that is."""

    def find(tag: _Parts) -> Any:
        return Hints().find(tag, lambda cls: issubclass(cls, family) and _STAND_IN not in vars(cls))

    try:
        return find(parts)
    except Misfit:
        for base in parts.get("bases", ()):
            with contextlib.suppress(Misfit, TypeError):
                return _stand_in(find(base), parts)
        raise


def _stand_in(base: type, parts: _Parts) -> Any:
    """A subclass of `base` that has the recorded class's name, and says the recorded message."""
    name, module = parts["class"], parts["module"]
    namespace = {"__module__": module, "__qualname__": name, "__str__": lambda _: parts["message"]}
    return type(base)(name.rpartition(".")[2], (base,), namespace | {_STAND_IN: {"class": name, "module": module}})


def _filled(cls: Any, parts: _Parts, attributes: dict[str, Any], group: list[BaseException]) -> BaseException:
    builtin: Any = next(
        base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException)
    )
    try:
        error = cls.__new__(cls, attributes.get("message", ""), group) if group else builtin.__new__(cls)
    except TypeError:
        try:
            error = cls.__new__(cls)
        except TypeError as refusal:
            if "bases" not in parts:
                raise Misfit(f"its error, a {cls.__qualname__}, cannot be rebuilt: {refusal}") from None
            error = _stand_in(Exception, parts)()
    for name, attribute in attributes.items():
        with contextlib.suppress(AttributeError, TypeError, Invalid):
            # A group's own `args` has its members.
            if name != "args" or not group:
                object.__setattr__(error, name, attribute)
    if "urllib" in parts and http.is_urllib_error(cls):
        http.read_urllib(error, parts["urllib"])
    return cast(BaseException, error)


def _title(validation_error: Any) -> str:
    return str(validation_error.title)


def _problems(validation_error: Any) -> list[_Parts]:
    return list(validation_error.errors())


def _validation_error(cls: Any, title: str, problems: list[_Parts]) -> BaseException:
    def line(problem: _Parts) -> _Parts:
        place = {"loc": problem["loc"], "input": problem.get("input")}
        known = place | {name: problem[name] for name in ("type", "ctx") if name in problem}
        # Pydantic writes the message for a type that it knows. If that is not the recorded one, it is given the words.
        with contextlib.suppress(KeyError, TypeError, ValueError, Invalid):
            if cls.from_exception_data(title, [known]).errors()[0]["msg"] == problem["msg"]:
                return known
        custom = sys.modules["pydantic_core"].PydanticCustomError
        with contextlib.suppress(Invalid):
            worded = custom(problem["type"], problem["msg"], problem.get("ctx"))
            worded.message()
            return place | {"type": worded}
        return place | {"type": custom(problem["type"], problem["msg"])}

    error: BaseException = cls.from_exception_data(title, list(map(line, problems)))
    return error
