import collections
import enum
import json
import random
import subprocess
import sys
import threading
import uuid
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pydantic
import pytest
from langchain_core.messages import AIMessage

import onceward as ow
from onceward._values.classes import Hints, Misfit
from onceward._values.decode import decode
from stage import Fuse, interrupted, waits_of

T = TypeVar("T")


class Colour(str, enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: tuple


@dataclass(frozen=True, slots=True)
class Frozen:
    name: str


@dataclass
class Derived:
    base: int
    built: list = field(default_factory=list)

    def __post_init__(self):
        self.built.append("once")
        self._double = 2 * self.base


class Box(pydantic.BaseModel, Generic[T], extra="allow"):
    content: T
    label: str = pydantic.Field("none", alias="Label")
    link: pydantic.HttpUrl | None = None
    _opened: int = 0


SCALARS = [
    *(
        None,
        True,
        "",
        "é\0\U0001f600",
        "\ud83d\ude00",
        "\udc80",
        -0.0,
        1e16,
        float("inf"),
        float("nan"),
        2**53,
        -(10**400),
    ),
    *(b"\0\xff", Decimal("-0.10"), uuid.UUID(int=7), date(1, 1, 1), time(1, 2, 3, 4), timedelta(microseconds=-1)),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=1), "CET")),
    *(datetime(2026, 1, 1, tzinfo=timezone.utc), datetime(2026, 1, 1), Path("a/b"), Colour.RED, Frozen("x"), "$"),
]
OTHERS = [
    *({"$": "tuple", "v": [1]}, {"a": 1, "$": 2}, {1: "a", "1": "b", (1,): "c"}, Point(1, (2,)), bytearray(b"x")),
    *(Derived(2), collections.OrderedDict(b=1, a=2), frozenset([Frozen("x")]), pydantic.RootModel[list[int]]([1])),
    Box[Frozen](content=Frozen("x"), link="https://example.com/", surprise={1}),
    Box[list[int]](content=[1], Label="set"),
]


def arbitrary(rng, depth):
    size = range(rng.randrange(4))
    return rng.choice(
        [
            lambda: rng.choice(SCALARS + OTHERS),
            lambda: [arbitrary(rng, depth - 1) for _ in size],
            lambda: tuple(arbitrary(rng, depth - 1) for _ in size),
            lambda: {rng.choice(SCALARS): arbitrary(rng, depth - 1) for _ in size},
            lambda: Box(content=arbitrary(rng, depth - 1)),
        ][: 5 if depth else 1]
    )()


def replayed(rt, function, id="r"):
    """What a step gave the agent when it executed, and when it was replayed."""
    seen, fuse, call = [], Fuse(), ow.step(name="call")(function)

    @ow.agent
    def agent():
        try:
            seen.append(call())
        except Exception as error:
            seen.append(error)
        fuse()

    interrupted(rt, id, agent)
    rt.run(id, agent)
    return seen


def test_values_come_back_equal_and_of_the_same_type(rt, stage):
    rng = random.Random(1)
    values = SCALARS + OTHERS + [arbitrary(rng, 4) for _ in range(300)]
    for got in replayed(rt, lambda: values):
        assert list(map(repr, got)) == list(map(repr, values))
        assert got[len(SCALARS) :][: len(OTHERS)] == OTHERS
    assert all(json.loads(line) for line in stage.cli("log", "r", "--json").split("\n")[:-1])


def test_plain_data_is_written_natively_as_pythons_own_json_would_write_it(rt):
    rng = random.Random(2)
    texts = [f"{'x' * pad}{chr(code)}{'é' * pad}" for code in range(0x82) for pad in (0, 15, 31, 32, 33, 70)]
    numbers = [rng.uniform(-1, 1) * 10 ** rng.randrange(-30, 30) for _ in range(200)]
    plain = [texts, dict.fromkeys(texts[:200]), numbers, [2**53 - 1, 1 - 2**53, -0.0, True, False, [], {}]]
    assert rt._store.write(plain, False).text == json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
    for tagged in (2**53, float("nan"), "\udc80", (), {"$": 1}, {1: 2}, Colour.RED, collections.OrderedDict()):
        assert rt._store.write([tagged], False) is None


def test_objects_keep_what_their_fields_do_not_show(rt):
    box = Box(content=Derived(2))
    box._opened = 3
    _, got = replayed(rt, lambda: box)
    assert (got._opened, got.content._double, got.model_fields_set) == (3, 4, {"content"})


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else None


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [0, Box(content=threading.Lock())]}, "value['a'][1].content is a _thread.lock"),
        ([pydantic.SecretStr("hunter2")], "value[0] is a pydantic.types.SecretStr"),
        (collections.defaultdict(list), "is a collections.defaultdict"),
        (type("Text", (str,), {})("x"), "Text"),
        (circular(), "contains itself"),
        (nested(129, lambda it: [it]), "ONCEWARD_MAX_DEPTH"),
    ],
    ids=range(6),
)
def test_a_value_that_would_not_come_back_is_refused_with_its_path(rt, value, words):
    for error in replayed(rt, lambda: value):
        assert isinstance(error, ow.Invalid) and words in str(error)


@pytest.mark.parametrize("wrap", [lambda it: [it], lambda it: (it,), lambda it: {1: it}, Frozen])
def test_nesting_up_to_the_limit_is_accepted_whatever_the_container(rt, wrap):
    value = nested(128, wrap)
    assert replayed(rt, lambda: value) == [value, value]


class Picky(Exception):
    def __init__(self, *, status, connection):
        self.status, self.connection = status, connection

    def __str__(self):
        return f"status {self.status} on {type(self.connection).__name__}"


def raising(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize(
    ("function", "attributes"),
    [
        (raising(Picky(status=429, connection=threading.Lock())), ["status"]),
        (raising(StopIteration(5)), ["value"]),
        (raising(ValueError("\ud800", threading.Lock())), []),
        (lambda: {}["key"], ["args"]),
        (lambda: Path("/no/such/file").read_text(), ["errno", "filename", "strerror"]),
        (lambda: b"\xff".decode(), ["object", "start"]),
        (lambda: json.loads("{"), ["lineno", "pos"]),
        (lambda: subprocess.run([sys.executable, "-c", "exit(3)"], check=True), ["returncode", "cmd"]),
    ],
)
def test_an_error_keeps_its_class_its_words_and_its_attributes(rt, function, attributes):
    first, replay = replayed(rt, function)
    with pytest.raises(Exception) as raised:
        function()
    original = raised.value
    for error in (first, replay):
        assert isinstance(error, type(original)) and str(error) == str(original)
        assert [getattr(error, name) for name in attributes] == [getattr(original, name) for name in attributes]


def test_a_validation_error_can_be_caught_and_read_on_replay(rt):
    first, replay = replayed(rt, lambda: Box[int](content="many"))
    assert isinstance(replay, pydantic.ValidationError) and str(replay) == str(first)
    assert [(it["type"], it["loc"], it["input"]) for it in replay.errors()] == [("int_parsing", ("content",), "many")]


@pytest.mark.parametrize("ending", ["return gone.Thing(1)", "raise gone.Oops()"])
def test_a_class_that_is_gone_parks_the_run_and_is_never_imported(stage, rt, ending):
    (stage.folder / "gone.py").write_text(
        "import dataclasses, world\nworld.note('imported')\n"
        "Thing = dataclasses.make_dataclass('Thing', ['x'], namespace={'__module__': 'gone'})\n"
        "Thing.__module__ = 'gone'\nclass Oops(Exception): pass\n"
    )
    program = f"""
        @ow.step
        def load():
            import gone
            {ending}

        @ow.agent
        def agent():
            try:
                load()
            finally:
                world.die_the_first_time()

        world.tell(ow.Runtime().run, "r", agent)
    """
    assert stage.run(program) is None
    assert stage.run(program) == {"waits": ["diverged"]}
    assert "gone." in rt.get("r").waits[0].detail["reason"]
    assert len(stage.notes("imported")) == 1


def test_a_class_may_gain_a_field_with_a_default_but_not_lose_one(rt):
    def agent_with(*fields):
        made = pydantic.create_model("Reply", __module__=__name__, **dict(fields))

        def load():
            return made(text="hi")

        load.__annotations__["return"] = made
        return ow.agent(lambda: [ow.step(load)().model_dump(), fuse()])

    fuse = Fuse()
    interrupted(rt, "r", agent_with(("text", (str, ...))))
    assert "lost the field 'text'" in waits_of(rt, "r", agent_with(("words", (str, ""))))[0].detail["reason"]
    assert rt.run("r", agent_with(("text", (str, ...)), ("score", (int, 0)))) == [{"text": "hi", "score": 0}, None]


@pytest.mark.parametrize(
    "text",
    ['{"$":"uuid","v":2}', '{"$":"decimal","v":"x"}', '{"$":"int","v":"1e9"}'],
)
def test_a_malformed_tag_is_a_misfit(text):
    with pytest.raises(Misfit):
        decode(text, Hints())


def test_the_text_of_a_langchain_message_is_recorded_as_plain_text(rt):
    ask = ow.step(name="ask")(lambda: AIMessage("Hello").text)
    assert rt.run("r", ow.agent(name="agent")(lambda: (text := ask(), type(text) is str, len(text)))) == (
        "Hello",
        True,
        5,
    )
