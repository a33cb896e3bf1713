"""Which of a call's arguments identify it, whatever way they were spelled."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from ._defaults import IMMUTABLE, is_global, is_same, left_out, presets_of
from ._errors import Invalid
from ._names import class_of, defining_class
from ._native import Store, Value
from ._tool_defaults import as_parsed, defaults_in, properties_of, with_defaults
from ._values import Default, Written, encode

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


class Parameters:
    """The parameters of one decorated function.

    `defaults` says what becomes of the arguments that a caller leaves out: a step's are not recorded, an effect's are
    compared, and those of an agent or of an effect with an undo are stored, to be given back.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        ignore: str | Iterable[str],
        defaults: Literal["unrecorded", "compared", "stored"] = "unrecorded",
    ) -> None:
        self.name, self.function = name, function
        self.signature = inspect.signature(function)
        self.ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
        parameters, presets = self.signature.parameters.values(), presets_of(function)
        self.keywords = next((it.name for it in parameters if it.kind is _Parameter.VAR_KEYWORD), None)
        self.defaults = {it.name: it.default for it in parameters if it.default is not _Parameter.empty}
        if self.keywords is None and (unknown := self.ignored - self.signature.parameters.keys() - presets.keys()):
            raise Invalid(f"ignore names {min(unknown)!r}, which is not a parameter of {name}")

        scope = getattr(function, "__qualname__", "").rpartition(".")[0]
        is_in_a_class = scope and not scope.endswith("<locals>") and not inspect.ismethod(function)
        self.receiver = next((it.name for it in parameters if is_in_a_class and it.kind not in _VARIADIC), None)
        """The first parameter of a function that is defined in a class: its `self` or `cls`, unless it is static."""
        self.tool_schema: Callable[[], object] | None = None
        """For a stand-in that takes only `**arguments`, gives the JSON Schema of the tool that it now stands for."""
        self.tool_context: Callable[[], object] | None = None
        """For such a stand-in, gives the framework's context."""
        self.blame_arguments: Callable[[Mapping[str, Any]], None] = lambda arguments: None
        """Called when a function such as `once=` has raised. It raises another error if the model is at fault."""

        if defaults == "unrecorded":
            # What a partial has fixed still tells two steps apart.
            omitted = {name: it for name, it in presets.items() if type(it) in IMMUTABLE}
        else:
            omitted = presets | self.defaults
        self._stores_defaults = defaults == "stored"
        self.omitted = {name: it for name, it in omitted.items() if name not in self.ignored}
        """The defaults that go on record, and the arguments that a partial has fixed."""
        self._constants: dict[str, Default | None] = {}
        self._first_seen: dict[str, Default | None] = {}
        self._scratch: dict[str, Default] = {}

        simple = all(it.kind is _Parameter.POSITIONAL_OR_KEYWORD for it in parameters)
        self._positional = list(self.signature.parameters) if simple else None
        self._records_all = simple and not (self.ignored or self.defaults or self.omitted or self.receiver)

    def needs(self) -> frozenset[str]:
        """The ignored parameters that have no default."""
        return self.ignored.intersection(self.signature.parameters).difference(self.defaults)

    def class_called_on(self, args: tuple[Any, ...]) -> type | None:
        """The class of a method's `cls`, or of its `self` if that is ignored. The record does not show either."""
        if self.receiver is None or not args or not (self.receiver in self.ignored or isinstance(args[0], type)):
            return None
        cls = class_of(args[0])
        return cls if defining_class(self.function, cls) else None

    def recorded(self, store: Store, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, less those that are ignored. Defaults are marked as such, or are left out."""
        if self._positional is not None and not kwargs and len(args) == len(self._positional):
            given = dict(zip(self._positional, args, strict=True))
        else:
            given = self.bind(args, kwargs).arguments
        if self._records_all:
            return given
        if self.receiver in given and self.class_called_on(args):
            del given[self.receiver]
        if self.keywords is not None:
            more = self._more(given.pop(self.keywords, {}))
            given |= {self.keywords: more} if more else {}
        recorded = {}
        for name, it in given.items():
            if name in self.ignored:
                continue
            if name not in self.defaults or not is_same(store, it, self.defaults[name]):
                recorded[name] = it
            elif name in self.omitted and (mark := self._left_out(store, name, self.omitted[name])):
                # The caller's own list is watched for changes, like any other argument.
                is_own = it is not self.defaults[name] and type(it) not in IMMUTABLE
                recorded[name] = Default(it if is_own else mark.value, given=True)
        for name, it in self.omitted.items():
            if name not in given and name not in kwargs and (mark := self._left_out(store, name, it)):
                recorded[name] = mark
        return recorded

    def _more(self, given: dict[str, Any]) -> dict[str, Any] | Default:
        """The record of the `**` parameter."""
        full = with_defaults(given, self.tool_schema()) if self.tool_schema else given
        more = {key: it for key, it in full.items() if key not in self.ignored}
        return Default(more) if more and given.keys().isdisjoint(more) else more

    def _left_out(self, store: Store, name: str, value: object) -> Default | None:
        if type(value) not in IMMUTABLE:
            return self._scratch.get(name) or left_out(store, name, value, is_stored=self._stores_defaults)
        if name not in self._constants:
            self._constants[name] = left_out(store, name, value, is_stored=self._stores_defaults)
        return self._constants[name]

    def first_seen(self, store: Store, name: str) -> Default | None:
        """The record of a default that is also a global variable, as it was when this process first needed it.

        The program may change such a default as it runs, as it does a registry. An agent then shares it.
        """
        if name not in self._first_seen:
            value = self.omitted[name]
            self._first_seen[name] = self._left_out(store, name, value) if is_global(value) else None
        return self._first_seen[name]

    def changed_defaults(self, store: Store, recorded: dict[str, Any]) -> list[str]:
        """The defaults, such as lists, that are no longer as `recorded` has them."""
        return [
            name
            for name, value in self.omitted.items()
            if type(value) not in IMMUTABLE
            and isinstance(mark := recorded.get(name), Default)
            and isinstance(mark.value, Written)
            and name not in self._scratch
            and self._left_out(store, name, value) != Default(mark.value)
        ]

    def note_scratch(self, store: Store, recorded: dict[str, Any]) -> None:
        """Keeps to the first value of a default that the function has just changed, as it may do with `cache={}`.

        A replay does not execute the function, so its later calls would have other defaults than the recorded ones.
        """
        for name in self.changed_defaults(store, recorded):
            self._scratch[name] = Default(recorded[name].value)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None

    def encode(self, store: Store, recorded: dict[str, Any]) -> Value:
        try:
            return encode(store, recorded, f"the arguments of {self.name}")
        except Invalid as error:
            if f"value[{self.receiver!r}]" in str(error):
                raise Invalid(f'{error}. If {self.name} is a method, give it ignore="{self.receiver}"') from None
            raise Invalid(
                f"{error}. An argument that is not data, such as a client, can be left out with ignore="
            ) from None

    def pass_to(
        self,
        helper: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *first: object,
        defaults: Mapping[str, object] | None = None,
        makes_a_key: bool = False,
    ) -> Any:
        """Calls a function such as `lookup` with `first`, a call's arguments, and those of its defaults that it takes.

        One that `makes_a_key` keeps any defaults of its own, or it would give another key than the one on record.
        """
        try:
            parsed = _for_helper(helper, kwargs, self.tool_schema()) if self.tool_schema else kwargs
            return self._call(helper, args, parsed, first, defaults, makes_a_key)
        except Exception:
            self.blame_arguments(kwargs)
            raise

    def _call(
        self,
        helper: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        first: tuple[object, ...],
        defaults: Mapping[str, object] | None,
        makes_a_key: bool,
    ) -> Any:
        if self.tool_context and self.wants_context(helper, kwargs):
            kwargs = kwargs | {"context": self.tool_context()}
        given = self.bind(args, kwargs)
        if defaults is None:
            defaults = defaults_in(self.tool_schema()) if self.tool_schema else {}
        defaults = {name: it for name, it in {**self.defaults, **defaults}.items() if name not in given.arguments}
        defaults = {name: it for name, it in defaults.items() if name not in kwargs}
        full = self.bind(args, kwargs)
        full.arguments.update({name: it for name, it in defaults.items() if name in self.defaults})
        full.apply_defaults()
        implied = {name: it for name, it in defaults.items() if name not in self.defaults and self.tool_schema}
        try:
            signature = inspect.signature(helper)
        except (TypeError, ValueError):
            return helper(*first, *given.args, **given.kwargs)
        everything = self._arrange(signature, first, full.args), full.kwargs | ({} if makes_a_key else implied)
        try:
            signature.bind(*everything[0], **everything[1])
        except TypeError:
            positional = self._arrange(signature, first, given.args)
            taken = signature.bind_partial(*positional, **given.kwargs).arguments
            wanted = [it for it in signature.parameters.values() if it.name in defaults and it.name not in taken]
            named = {it.name: defaults[it.name] for it in wanted if not makes_a_key or it.default is it.empty}
            return helper(*positional, **given.kwargs, **named)
        return helper(*everything[0], **everything[1])

    def wants_context(self, helper: Callable[..., Any], arguments: Mapping[str, Any]) -> bool:
        """Whether `helper` has a parameter named `context`, and the tool has no argument of that name."""
        if "context" in arguments or "context" in properties_of(self.tool_schema and self.tool_schema()):
            return False
        try:
            parameter = inspect.signature(helper).parameters.get("context")
        except (TypeError, ValueError):
            return False
        return parameter is not None and parameter.kind not in _VARIADIC

    def _arrange(self, helper: inspect.Signature, first: tuple[Any, ...], args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The helper of a method may be a method too, with `self` first, or may do without `self`."""
        theirs, ours = list(helper.parameters), list(self.signature.parameters)
        if args and self.receiver in ("self", "cls"):
            if theirs[:1] == ours[:1]:
                return args[0], *first, *args[1:]
            if theirs[len(first) :][:1] == ours[1:2] and self.receiver not in theirs:
                return *first, *args[1:]
        return *first, *args


def _for_helper(helper: Callable[..., Any], sent: dict[str, Any], schema: object) -> dict[str, Any]:
    """A model's arguments as the tool will get them. Any that it made up go only to a helper that takes them."""
    parsed: dict[str, Any] = as_parsed(sent, schema)
    made_up = (
        sent.keys() - properties_of(schema).keys() if isinstance(schema, Mapping) and "properties" in schema else ()
    )
    if made_up:
        parameters = inspect.signature(helper).parameters
        if not any(it.kind is _Parameter.VAR_KEYWORD for it in parameters.values()):
            return {name: it for name, it in parsed.items() if name not in made_up or name in parameters}
    return parsed


def has_changed(store: Store, value: Any, before: Value) -> bool:
    """Whether `value` no longer encodes as `before`."""
    try:
        return not store.writes_as(value, before) and encode(store, value, "") != before
    except Invalid:
        return True


def can_change(values: Iterable[object]) -> bool:
    return any(type(it) not in IMMUTABLE and not _is_written(it) for it in values)


def _is_written(value: object) -> bool:
    return type(value) is Default and type(value.value) is Written


def changed_in_place(name: str) -> Invalid:
    return Invalid(f"an argument changed while {name} ran, which would not happen on a replay; work on a copy of it")
