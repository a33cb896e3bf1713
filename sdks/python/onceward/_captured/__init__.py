"""Noticing that recorded code has changed one of the agent's variables.

Suppose an agent makes `results = []`, and the function that it gives to `map` appends to that. A replay makes the list
afresh and skips the finished items, so it stays empty. The same goes for a turn, a branch, and a step, an effect or a
tool that is defined inside the agent. So such a change is refused.

`variables` finds what such code can reach, `writes` tells what it can be seen to change, and `watch` compares before
and after. Only the run's own variables count. A global, or a variable of a function round the agent, is the process's.
"""

from .watch import Captured

__all__ = ["Captured"]
