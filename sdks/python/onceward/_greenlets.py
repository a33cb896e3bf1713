"""Living under gevent, where what looks like many threads is one thread that switches between greenlets.

asyncio remembers the running event loop for each real thread. So while one greenlet runs a loop, all the others believe
that they are inside it: they cannot start one of their own, and libraries such as Django refuse to block.
"""

import asyncio
import sys
import weakref
from typing import Any

# The hubs, one to a real thread, whose switches are being followed.
_followed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_green() -> bool:
    """Whether this thread has greenlets that gevent switches between."""
    if (gevent := sys.modules.get("gevent")) is None:
        return False
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_anything_patched()) or isinstance(gevent.getcurrent(), gevent.Greenlet)


def keep_loops_apart() -> None:
    """From now on, a greenlet of this thread sees only the event loop that it runs itself."""
    if not is_green() or (hub := sys.modules["gevent"].get_hub()) in _followed:
        return
    if asyncio._get_running_loop() is not None and asyncio.current_task() is None:
        # That loop is some other greenlet's, and there is no telling whose.
        return
    suspended: dict[object, asyncio.AbstractEventLoop] = {}

    def follow(event: str, greenlets: tuple[object, object]) -> None:
        origin, target = greenlets
        if target is hub and (loop := asyncio._get_running_loop()) is not None:
            suspended[origin] = loop
            asyncio._set_running_loop(None)
        elif target in suspended:
            asyncio._set_running_loop(suspended.pop(target))
        if earlier is not None:
            earlier(event, greenlets)

    _followed.add(hub)
    earlier = sys.modules["greenlet"].settrace(follow)
