"""LangGraph on Onceward. A thread is the run of the same id. See `docs/langgraph.md`."""

from ._durable import durable
from ._graph import DurableGraph
from ._middleware import OncewardMiddleware
from ._saver import OncewardSaver
from ._store import OncewardStore

__all__ = ["DurableGraph", "OncewardMiddleware", "OncewardSaver", "OncewardStore", "durable"]
