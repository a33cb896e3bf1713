"""Reading the yes or no of a user's rule. Python takes a forgotten `return` for a no, and a coroutine for a yes."""

import functools
import inspect
import logging

_log = logging.getLogger("onceward")


def verdict(answer: object, rule: str, otherwise: str) -> bool | None:
    """`answer`, if it is a bool. If not, the log says that `rule` gave no verdict, and that `otherwise` follows."""
    if isinstance(answer, bool):
        return answer
    cls = type(answer)
    if cls.__module__ == "numpy" and cls.__name__ in ("bool", "bool_"):
        return bool(answer)
    if inspect.iscoroutine(answer):
        answer.close()
    _say(f"{rule} gave {'None' if answer is None else f'a {cls.__name__}'}, not True or False, so {otherwise}")
    return None


def needs_approval(answer: object, name: str) -> bool:
    """Only a plain no spares the call `name` its approval.

    An error would not do: the agent could catch it, and a replay would raise it for an effect that has happened.
    """
    return verdict(answer, f"the approval rule of {name}", "a person is asked") is not False


@functools.lru_cache(maxsize=256)
def _say(message: str) -> None:
    _log.warning("%s", message)
