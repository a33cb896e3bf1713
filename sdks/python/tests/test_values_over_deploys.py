"""Values keep their meaning when a deploy changes their classes, and keep their secrets."""

import collections
import dataclasses
import enum
import sys
from dataclasses import dataclass, field

import pydantic
import pytest

import onceward as ow
from onceward._values import Hints, decode
from raw import payloads
from stage import Fuse, interrupted, waits_of

version = ow.agent(name="agent")


@pytest.fixture
def deploy(monkeypatch):
    """Puts a class in this module, in the place of the one that had its name."""

    def deploy(cls):
        cls.__module__, cls.__qualname__ = __name__, cls.__name__
        monkeypatch.setattr(sys.modules[__name__], cls.__name__, cls, raising=False)
        return cls

    return deploy


def recording(rt, make):
    """Records what `make` returns, and gives an agent that shows that as today's classes read it."""
    fuse, load = Fuse(), ow.step(name="load")(make)
    agent = version(lambda: [load(), fuse()][0])
    interrupted(rt, "r", agent)
    return agent


def test_enums_and_flags_are_read_by_name(rt, deploy):
    verdict, right = deploy(enum.Enum("Verdict", "deny allow")), deploy(enum.IntFlag("Right", "read write erase"))
    agent = recording(rt, lambda: [verdict.deny, right.read | right.write, right(0), right(17)])
    verdict, right = deploy(enum.Enum("Verdict", "allow deny")), deploy(enum.IntFlag("Right", "erase write read"))
    assert rt.run("r", agent) == [verdict.deny, right.read | right.write, right(0), right.read | 16]


def test_a_lost_member_is_not_taken_for_the_one_in_its_place(rt, deploy):
    verdict = deploy(enum.Enum("Verdict", "deny allow"))
    agent = recording(rt, lambda: verdict.deny)
    deploy(enum.Enum("Verdict", "allow"))
    assert "lost the member 'deny'" in waits_of(rt, "r", agent)[0].detail["reason"]


def test_a_member_with_the_same_text_has_only_been_renamed(rt, deploy):
    colour = deploy(enum.Enum("Colour", {"RED": "red"}))
    agent = recording(rt, lambda: colour.RED)
    renamed = deploy(enum.Enum("Colour", {"CRIMSON": "red"}))
    assert rt.run("r", agent) is renamed.CRIMSON


def test_calls_that_take_members_keep_their_results_over_a_reordering(rt, deploy):
    fuse, name = Fuse(), ow.step(name="name")(lambda member: member.name)
    verdict = deploy(enum.Enum("Verdict", "deny allow"))
    agent = version(lambda: [name(verdict.deny), name(verdict.allow), fuse()])
    interrupted(rt, "r", agent)
    verdict = deploy(enum.Enum("Verdict", "allow deny"))
    assert rt.run("r", agent) == ["deny", "allow", None]


def test_named_tuples_are_read_by_field(rt, deploy):
    transfer = deploy(collections.namedtuple("Transfer", "payer payee"))
    agent = recording(rt, lambda: transfer("ada", "bo"))
    deploy(collections.namedtuple("Transfer", "payer to"))
    assert "lost the field 'payee'" in waits_of(rt, "r", agent)[0].detail["reason"]
    deploy(collections.namedtuple("Transfer", "payee payer note", defaults=["none"]))
    assert rt.run("r", agent)._asdict() == {"payer": "ada", "payee": "bo", "note": "none"}


def test_values_that_were_stored_without_names_are_read_by_value_and_position(deploy):
    verdict, pair = deploy(enum.Enum("Verdict", "deny allow")), deploy(collections.namedtuple("Pair", "a b"))
    tags = f'{{"$":"enum","class":"Verdict","module":"{__name__}","v":2}}'
    tags += f',{{"$":"tuple","class":"Pair","module":"{__name__}","v":[1,2]}}'
    assert decode(f"[{tags}]", Hints()) == [verdict.allow, pair(1, 2)]


def a_dataclass(is_new):
    more = [("locale", str, "en"), ("tags", list, field(default_factory=lambda: ["new"]))]
    return dataclasses.make_dataclass("Who", [("tenant", str), *(more if is_new else [])])


def a_model(is_new):
    more = {"locale": (str, "en"), "tags": (list[str], pydantic.Field(default_factory=list, repr=False))}
    return pydantic.create_model("Who", tenant=(str, ...), **(more if is_new else {}))


def a_named_tuple(is_new):
    return collections.namedtuple("Who", ["tenant", "locale"][: 1 + is_new], defaults=["en"] * is_new)


@pytest.mark.parametrize("make", [a_dataclass, a_model, a_named_tuple])
def test_a_new_field_with_a_default_is_compatible_everywhere(rt, deploy, make):
    done = []
    read = ow.step(name="read")(lambda who: done.append("read"))
    pay = ow.effect(name="pay", once=lambda who: who.tenant)(lambda who: done.append("pay"))
    tell = ow.effect(name="tell")(lambda who: done.append("tell"))

    def turn(state):
        ow.receive("go")
        return ow.Done(state.locale)

    @version
    def agent(given):
        made = who(tenant=given.tenant)
        read(made), pay(made), ow.map(tell, [made])
        return ow.loop(turn, made)

    who = deploy(make(False))
    waits_of(rt, "r", agent, who(tenant="acme"))
    who = deploy(make(True))
    rt.start("r", agent, who(tenant="acme")).signal("go")
    with pytest.raises(ow.Conflict):
        rt.start("r", agent, who(tenant="acme", locale="fr"))
    assert rt.run("r", agent, who(tenant="acme")) == "en"
    rt.run("payer", ow.agent(name="payer")(lambda: pay(who(tenant="acme"))))
    rt.get("r").fork("fork", at=0, effects="live").signal("go")
    assert rt.run("fork", agent, who(tenant="acme")) == "en"
    assert done == ["read", "pay", "tell", "read"]


def test_recording_a_value_does_not_draw_from_a_factory(rt):
    numbers = iter(range(10))

    @dataclass
    class Ticket:
        number: int = field(default_factory=lambda: next(numbers))

    issue = ow.step(name="issue")(lambda: Ticket())
    assert rt.run("r", version(lambda: [issue().number, issue().number])) == [0, 1]


GENERATED = """
    import dataclasses, enum, pydantic

    def priced(rate):
        @dataclasses.dataclass
        class Price:
            cents: int

            def total(self):
                return self.cents * rate

        return Price

    Approved, Urgent = (enum.Enum("Choice", ["no", "yes"]) for _ in range(2))
    made = [
        enum.Enum("Choice", ["reject", "accept"]),
        enum.Enum("Choice", ["low", "high"]),
        pydantic.create_model("Row", value=(int, 1)),
        pydantic.create_model("Row", value=(float, 1)),
        dataclasses.make_dataclass("Row", ["a"]),
        dataclasses.make_dataclass("Row", ["b"]),
        priced(2),
        priced(3),
        priced(3),
        Approved,
        Urgent,
    ]

    @ow.step
    def load():
        return [cls() if issubclass(cls, pydantic.BaseModel) else cls(1) for cls in made]

    @ow.agent
    def agent():
        print([made.index(type(it)) for it in load()])
        ow.receive("go")

    try:
        ow.Runtime().run("r", agent)
    except ow.Waiting:
        pass
"""


def test_generated_classes_of_one_name_stay_apart_in_the_next_process_too(stage):
    assert [stage.run(GENERATED) for _ in range(2)] == [list(range(11))] * 2


def test_a_class_that_the_agent_defines_is_its_own_on_a_replay(rt):
    fuse, kept = Fuse(), []

    @ow.agent
    def agent():
        kept.append(verdict := enum.Enum("Verdict", "deny allow"))
        got = ow.step(name="judge")(lambda: verdict.deny)()
        fuse()
        return got is verdict.deny

    interrupted(rt, "r", agent)
    assert rt.run("r", agent) is True


def test_a_changed_class_that_could_be_either_of_two_makes_the_run_wait(stage):
    program = """
        import enum
        made = [enum.Enum("Choice", it) for it in {members}]
        load = ow.step(name="load")(lambda: made[0].other)
        world.tell(ow.Runtime().run, "r", ow.agent(lambda: [load(), ow.receive("go")]))
    """
    assert stage.run(program.format(members=["spam other", "low high"])) == {"waits": ["signal"]}
    assert stage.run(program.format(members=["ham spam other", "low high"])) == {"waits": ["signal"]}
    assert stage.run(program.format(members=["ham spam other", "low other"])) == {"waits": ["signal", "diverged"]}


@dataclass
class Gateway:
    api_key: str = field(repr=False)


@dataclass
class Derived:
    def __post_init__(self):
        self._header = "made-up"


class Excluded(pydantic.BaseModel):
    token: str = pydantic.Field(exclude=True)


class Private(pydantic.BaseModel):
    _token: str = ""


@pydantic.dataclasses.dataclass
class Validated:
    token: str = pydantic.Field(exclude=True)


def with_private(cls, name):
    def make(secret):
        setattr(made := cls(), name, secret)
        return made

    return make


@pytest.mark.parametrize(
    "make",
    [
        Gateway,
        lambda it: Excluded(token=it),
        lambda it: Validated(token=it),
        with_private(Derived, "_header"),
        with_private(Private, "_token"),
        lambda it: pydantic.AnyUrl(f"postgres://shop:{it}@db/orders"),
    ],
)
def test_a_secret_in_an_argument_is_compared_and_not_stored(rt, stage, make):
    fuse, numbers = Fuse(), iter(range(9))
    read = ow.step(name="read")(lambda account: next(numbers))
    interrupted(rt, "r", version(lambda: [read(make("made-up-a")), read(make("made-up-b")), fuse()]))
    assert rt.run("r", version(lambda: [read(make("made-up-b")), read(make("made-up-a"))])) == [1, 0]
    stored = payloads(stage)
    assert b"account" in stored and b"made-up" not in stored


class Notes(pydantic.BaseModel):
    turns: int = 0
    pages: list[str] = pydantic.Field(["made-up-default"], repr=False)


def test_a_hidden_field_comes_back_whole_and_is_not_shown(rt, stage):
    def turn(notes: Notes):
        if notes.turns:
            ow.receive("go")
        return Notes(turns=notes.turns + 1, pages=[*notes.pages, "made-up-page"])

    waits_of(rt, "r", version(lambda gateway: ow.loop(turn, Notes())), Gateway("made-up-key"))
    assert rt.get("r").state() == {"turns": 1, "pages": "***"}
    assert not stage.on_disk("made-up")

    @version
    def upgraded(gateway):
        pages = ow.loop(lambda pages: ow.Done(pages), [], version=2, upgrade=lambda old, _: old["pages"], name="turn")
        return [gateway.api_key, *pages]

    assert rt.run("r", upgraded, Gateway("made-up-key")) == ["made-up-key", "made-up-default", "made-up-page"]


def test_a_hidden_field_of_a_state_is_still_validated(rt):
    agent = version(lambda: ow.loop(lambda notes: Notes.model_construct(pages=[5]), Notes()))
    with pytest.raises(ow.Invalid, match="/pages/0"):
        rt.run("r", agent)
