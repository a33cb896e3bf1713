"""Schemas and validation of states, answers and signals, by Pydantic. It is imported on first use."""

import dataclasses
import functools
import json
import re
import types
import typing
import warnings
from collections.abc import Iterator
from typing import Any

from ._errors import Invalid
from ._native import Checked
from ._values import History, Misfit
from ._values.fields import fields_of, is_model, is_record, secret_fields

_SCALARS = frozenset([str, int, float, bool, type(None)])
_SCHEMAS_REFUSE = re.compile(r".*_type|missing|none_required|(int|float|bool)_parsing|enum|literal_error")


class Shape:
    """The type of a state, an answer or a signal."""

    def __init__(self, annotation: Any, what: str, *, shows_defaults: bool = True) -> None:
        self.what = what
        self._checked = Checked()
        self.is_plain = _is_plain(annotation)
        try:
            self._adapter = _adapter(annotation)
            with warnings.catch_warnings():
                # A default that JSON cannot show is left out of the schema, which is no concern of the user's.
                warnings.simplefilter("ignore")
                schema = self._adapter.json_schema(by_alias=False, schema_generator=_generator(shows_defaults))
                self.schema = json.dumps(schema, default=str)
        except Exception as error:
            raise Invalid(f"{what} has no JSON Schema: {error}") from error

    def parse(self, value: Any) -> Any:
        """Makes a value of the type from plain data. One that has the type already is returned as it is."""
        return self._validate(self._adapter, value, "")

    def check(self, state: Any) -> None:
        """Refuses a state that breaks its type, at any depth.

        Pydantic trusts an object that already exists, so each object in the state is validated again from its fields.
        """
        self.check_plain(state)
        for path, record in _records(state, "", self._checked):
            try:
                self._check_record(record, path)
            except Invalid:
                if not _survives_its_own_format(record):
                    raise

    def check_plain(self, state: Any) -> None:
        """The same for a state that has no objects in it."""
        self._compare(state, self.parse(state), "")

    def _check_record(self, record: Any, path: str) -> None:
        cls, fields = type(record), _fields(record)
        given = fields["root"] if getattr(cls, "__pydantic_root_model__", False) else fields
        try:
            validated = self._validate(_adapter(cls), given, path)
        except Invalid:
            raise
        except Exception:
            # A validator that expects raw input has broken on what it once made of it, which says nothing of the state.
            return
        self._compare(fields, _fields(validated), path)

    def _validate(self, adapter: Any, value: Any, path: str) -> Any:
        from pydantic import ValidationError

        try:
            return adapter.validate_python(value, by_name=True, by_alias=False)
        except ValidationError as error:
            problem = error.errors()[0]
            raise self._invalid("/".join([path, *map(str, problem["loc"])]), problem["msg"]) from None

    def _compare(self, actual: Any, validated: Any, path: str) -> None:
        """Refuses what passed only by being converted, as "5" would for an integer."""
        # Pydantic checks an `Iterable` only as it is consumed.
        if actual is validated or isinstance(validated, Iterator) or actual == validated:
            return
        if type(actual) is not type(validated) and {type(actual), type(validated)} != {list, History}:
            raise self._invalid(path, f"it should be a {type(validated).__name__}, not a {type(actual).__name__}")
        if isinstance(actual, dict):
            for key in actual.keys() & validated.keys():
                self._compare(actual[key], validated[key], f"{path}/{key}")
        elif isinstance(actual, list | tuple | History):
            for index, pair in enumerate(zip(actual, validated, strict=False)):
                self._compare(*pair, f"{path}/{index}")

    def _invalid(self, path: str, why: str) -> Invalid:
        return Invalid(f"{self.what} is invalid at {path or '/'}: {why}")


@functools.cache
def _generator(shows_defaults: bool) -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Discreet(GenerateJsonSchema):
        """A schema is stored and shown, so it must not give away the default of a secret field."""

        def model_schema(self, schema: Any) -> dict[str, Any]:
            return self._hide(schema["cls"], super().model_schema(schema))

        def dataclass_schema(self, schema: Any) -> dict[str, Any]:
            return self._hide(schema["cls"], super().dataclass_schema(schema))

        def _hide(self, cls: type, described: dict[str, Any]) -> dict[str, Any]:
            for name in secret_fields(cls) if shows_defaults else fields_of(cls):
                described.get("properties", {}).get(name, {}).pop("default", None)
            return described

    return Discreet


def _is_plain(annotation: Any) -> bool:
    """Whether it is made of JSON's own types, and so has no validators of the user's."""
    if typing.get_origin(annotation) in (list, dict, typing.Union, types.UnionType):
        return all(map(_is_plain, typing.get_args(annotation)))
    return any(annotation is it for it in (Any, list, dict, *_SCALARS))


def _survives_its_own_format(record: Any) -> bool:
    """Some fields, such as `Json` and `Base64Bytes`, are not valid input as they stand, but are once written out."""
    cls = type(record)
    if not is_model(cls) and any(isinstance(it.type, dataclasses.InitVar) for it in cls.__dataclass_fields__.values()):
        return True
    try:
        written = _adapter(cls).dump_python(record, round_trip=True, warnings="error")
        return bool(_adapter(cls).validate_python(written, by_name=True, by_alias=False) == record)
    except Exception:
        return False


def coerce(value: Any, annotation: Any, *, insists: bool = False) -> Any:
    """Gives plain data from a person the type that the code expects, if it fits that type.

    If it `insists`, it raises `Misfit` for what only the type's own validators can refuse. The rest was checked against
    the schema when it was given, or else was given before schemas were recorded, and the run has gone on with it.
    """
    if annotation is Any:
        return value
    problems: list[Any] = []
    for as_json in (False, True):
        try:
            # A strict type takes a date or a tuple as plain data only from JSON.
            if as_json:
                return _adapter(annotation).validate_json(json.dumps(value), by_name=True)
            return _adapter(annotation).validate_python(value, by_name=True)
        except Exception as error:
            problems = error.errors() if hasattr(error, "error_count") and hasattr(error, "errors") else problems
    if insists and problems and not any(_SCHEMAS_REFUSE.fullmatch(it["type"]) for it in problems):
        place = "/".join(map(str, problems[0]["loc"]))
        raise Misfit(f"the result that was given by hand is invalid at /{place}: {problems[0]['msg']}; settle it again")
    return value


def _adapter(annotation: Any) -> Any:
    try:
        return _cached_adapter(annotation)
    except TypeError:
        return _cached_adapter.__wrapped__(annotation)


@functools.lru_cache(maxsize=512)
def _cached_adapter(annotation: Any) -> Any:
    import typing_extensions
    from pydantic import TypeAdapter

    if typing.is_typeddict(annotation):
        # Before Python 3.12, Pydantic takes only the backported `TypedDict`.
        backported: Any = typing_extensions.TypedDict
        hints = typing.get_type_hints(annotation, include_extras=True)
        optional: Any = typing_extensions.NotRequired
        fields = {key: optional[it] if key in annotation.__optional_keys__ else it for key, it in hints.items()}
        annotation = backported(annotation.__name__, fields)
    return TypeAdapter(annotation)


def _fields(record: Any) -> dict[str, Any]:
    cls = type(record)
    names = list(fields_of(cls)) if is_model(cls) else [field.name for field in dataclasses.fields(cls) if field.init]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _records(value: Any, path: str, checked: Checked) -> Iterator[tuple[str, Any]]:
    """The dataclasses and models in `value`. One that builds itself unvalidated, as OpenAI's do, is left out.

    So are the items of a history that an earlier walk went all the way through.
    """
    cls = type(value)
    if cls is History and value._items.may_have_tags:
        start = checked.passed(value._items)
        for index, item in enumerate(value[start:], start):
            yield from _records(item, f"{path}/{index}", checked)
        checked.add(value._items)
    if is_record(cls):
        if is_model(cls) and any(
            "model_construct" in vars(it) and not it.__module__.startswith("pydantic.") for it in cls.__mro__
        ):
            return
        yield path, value
        value = _fields(value)
    if isinstance(value, dict | list | tuple | set | frozenset):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _SCALARS:
                yield from _records(item, f"{path}/{key}", checked)
