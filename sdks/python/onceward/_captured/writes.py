"""Which variables a function changes, as far as its bytecode shows."""

import dis
import functools
import types
from typing import NamedTuple

from .._ignored import CACHE
from .._readers import CHANGING_METHODS, LOADS, codes_in

# How far down the stack each of these finds the object that it changes.
_DEPTHS = {"STORE_ATTR": 1, "DELETE_ATTR": 1, "STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}
# `rows[at] += 1` ends with one of these, which moves the sum below the others.
_ROTATIONS = ("SWAP", "ROT_TWO", "ROT_THREE")


class Writes(NamedTuple):
    # As in `nonlocal total; total += 1`.
    assigned: set[str]
    # As in `seen.add(word)` or `rows[at].is_done = True`.
    changed: set[str]


@functools.lru_cache(maxsize=1024)
def writes(function: types.CodeType) -> Writes:
    found = Writes(set(), set())
    for code in codes_in(function):
        ops = list(dis.get_instructions(code))
        for at, op in enumerate(ops):
            if op.opname in ("STORE_DEREF", "DELETE_DEREF") and op.argval in code.co_freevars:
                found.assigned.add(op.argval)
            elif op.opname in _DEPTHS:
                found.changed.update(_target(ops, at, _DEPTHS[op.opname] + (ops[at - 1].opname in _ROTATIONS)))
            elif op.opname in LOADS and (op.argval in CHANGING_METHODS or op.argval == "write"):
                found.changed.update(_target(ops, at, 1))
    return found


def _target(ops: list[dis.Instruction], at: int, depth: int) -> list[str]:
    """The variable that begins the expression which is `depth` down the stack at `ops[at]`, if there is one."""
    for op in (ops[it] for it in range(at - 1, -1, -1)):
        if op.opname in LOADS and CACHE.search(op.argval):
            break
        if (depth := depth - dis.stack_effect(op.opcode, op.arg)) <= 0:
            if op.opname != "LOAD_DEREF" and "LOAD_FAST" not in op.opname:
                break
            # Since Python 3.13, one instruction may load two variables.
            return [op.argval[-depth] if isinstance(op.argval, tuple) else op.argval]
    return []
