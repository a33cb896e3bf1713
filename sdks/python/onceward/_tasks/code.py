"""Reading a task's code, to tell whether it may yet make a call.

Suppose an agent returns while two of its tasks are in `asyncio.sleep`. One will then send a mail, and the other only
logs a heartbeat. The run must wait for the first and not for the second, and only their code tells them apart.
"""

import dis
import functools
import gc
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .._context import Drive
from .._outside import WRAPPERS, names_in, package_of
from .._values.insides import COLLECTIONS, is_library, members

# Their objects make calls through an adapter.
_FRAMEWORKS = frozenset(["agents", "langchain", "langchain_core", "langgraph", "pydantic_ai", "pydantic_graph"])
_CLIENTS = frozenset(["anthropic", "openai"])
# Their functions do something, though they are neither steps nor effects.
_ACTING = frozenset(["onceward._children", "onceward._executing"])
# A function from `bind` belongs to the run that bound it, whichever task has it now.
_BINDING = "onceward._threads"
_MOST_MEMBERS = 100
# Among the names that code uses, this stands for every attribute.
_ANY = "*"
# The instructions that follow `getattr` if it is given a fixed name, as in `getattr(self.job, "state", None)`.
_FIXED_NAME = re.compile(r"LOAD_\w+ (?:LOAD_ATTR )*LOAD_CONST:(\w+) (?:LOAD_(?!ATTR|METHOD)\S+ )?(?:PRE)?CALL")

_is_library = functools.lru_cache(maxsize=4096)(is_library)


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_own(drive: Drive, module: object) -> bool:
    """Whether `module` is part of the user's program, which may itself have been installed."""
    package = package_of(module)
    if package == "onceward":
        return False
    return not _is_library(str(module)) or package == package_of(getattr(drive.agent, "__module__", None))


def frames_of(awaitable: Any) -> list[types.FrameType]:
    """The frames of a suspended coroutine and of those that it awaits, outermost first."""
    frames: list[types.FrameType] = []
    while awaitable is not None:
        for frame, inner in (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom")):
            if hasattr(awaitable, frame):
                frames += filter(None, [getattr(awaitable, frame)])
                awaitable = getattr(awaitable, inner)
                break
        else:
            # What `async for`, `anext` and `__await__` await has no attribute for the code inside it.
            kinds = ("coroutine", "async_generator", "async_generator_asend")
            awaitable = next((it for it in gc.get_referents(awaitable) if type(it).__name__ in kinds), None)
    return frames


def outside_bind(frames: list[types.FrameType]) -> list[types.FrameType]:
    return list(itertools.takewhile(lambda frame: module_of(frame) != _BINDING, frames))


def is_endless(frames: Iterable[types.FrameType]) -> bool:
    """Whether one of them cannot return, as with `while True` and no `break`."""
    return any(_cannot_return(frame.f_code) for frame in frames)


@functools.lru_cache(maxsize=1024)
def _cannot_return(code: types.CodeType) -> bool:
    return not any(it.opname in ("RETURN_VALUE", "RETURN_CONST") for it in dis.get_instructions(code))


def leads_to_work(drive: Drive, roots: Iterable[object]) -> bool:
    """Whether these frames and functions name a step or an effect, directly or through the program's other code."""
    todo, seen = list(roots), dict[int, object]()
    # An attribute is followed only if some code names it, so a heartbeat may be a method of a class that has effects.
    names, owners = set[str](), list[object]()
    while todo:
        while todo:
            if id(value := todo.pop()) in seen:
                continue
            seen[id(value)], cls = value, type(value)
            if _is_work(drive, value):
                return True
            if cls in (types.FrameType, types.FunctionType):
                todo += _variables(drive, value, names)
            elif cls is types.CoroutineType:
                todo += frames_of(value)
            elif issubclass(cls, WRAPPERS):
                todo += gc.get_referents(value)
            elif issubclass(cls, (dict, *COLLECTIONS)):
                parts = dict.values(value) if isinstance(value, dict) else members(value)
                todo += itertools.islice(parts, _MOST_MEMBERS)
            elif cls.__module__ == "onceward._agent":
                todo.append(vars(value).get("_origin"))
            elif _has_own_attributes(drive, value):
                owners.append(value)
        if _ANY in names:
            names.update(name for it in owners for name in dir(it) if not name.startswith("__"))
        found = (inspect.getattr_static(it, name, None) for it in owners for name in [*names, "__call__"])
        todo += (it for it in found if id(it) not in seen)
    return False


@functools.lru_cache(maxsize=1024)
def _names_for_getattr(code: types.CodeType) -> frozenset[str]:
    steps = [it for it in dis.get_instructions(code) if it.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    words = [
        it.opname + (f":{it.argval}" if it.opname == "LOAD_CONST" and str(it.argval).isidentifier() else "")
        for it in steps
    ]
    uses = [_FIXED_NAME.match(" ".join(words[n + 1 : n + 12])) for n, it in enumerate(steps) if it.argval == "getattr"]
    inner = [_names_for_getattr(it) for it in code.co_consts if isinstance(it, types.CodeType)]
    return frozenset(it[1] if it else _ANY for it in uses).union(*inner)


def _is_work(drive: Drive, value: Any) -> bool:
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
        return module != _BINDING and ("_definition" in vars(value) or module in _ACTING)
    if type(value) is types.FrameType:
        return package_of(module_of(value)) in _FRAMEWORKS and not is_own(drive, module_of(value))
    module = (value if issubclass(type(value), type) else type(value)).__module__
    return package_of(module) in _FRAMEWORKS | _CLIENTS and not is_own(drive, module)


def _has_own_attributes(drive: Drive, value: Any) -> bool:
    cls = type(value)
    if cls is types.ModuleType:
        return is_own(drive, value.__name__) or package_of(value.__name__) == "onceward"
    return cls is types.SimpleNamespace or is_own(drive, (value if issubclass(cls, type) else cls).__module__)


def _variables(drive: Drive, code: Any, names: set[str]) -> Iterator[object]:
    if isinstance(code, types.FrameType):
        compiled, space, values = code.f_code, code.f_globals, list(code.f_locals.values())
    else:
        compiled, space = code.__code__, code.__globals__
        values = [*gc.get_referents(*code.__closure__ or ()), code.__defaults__, code.__kwdefaults__]
    if is_own(drive, space.get("__name__")):
        names.update(named := names_in(compiled), _names_for_getattr(compiled) if "getattr" in named else ())
        # A name may also be that of a module which the function imports.
        yield from [*values, *map(space.get, named), *map(sys.modules.get, named)]
        if "globals" in named:
            yield from list(space.values())
    elif space.get("__name__") != _BINDING:
        # A library, such as one that retries, can reach the program only through code that it was given.
        yield from (it for it in values if type(it) in (types.FunctionType, types.CoroutineType, *WRAPPERS))
