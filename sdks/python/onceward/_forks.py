"""Giving a forked child the signal handling that the program had before it became a worker.

An event loop hears of a signal through a socket, which a forked child shares. So without this, a SIGTERM that was sent
to end the child would leave it alive, and stop the worker instead.
"""

import os
import signal
import threading
from typing import Any

handlers_for_children: dict[signal.Signals, Any] = {}
"""The handlers that a worker has replaced, for as long as it is at work."""

_forking = threading.local()


def _hold_signals() -> None:
    """A child can be signalled before it has run a single line, so it starts with those signals held back."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, handlers_for_children) if handlers_for_children else None


def _release_signals() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _restore_handlers() -> None:
    if handlers_for_children:
        signal.set_wakeup_fd(-1)
        for number, handler in handlers_for_children.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        handlers_for_children.clear()
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_handlers)
