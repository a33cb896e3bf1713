"""Callbacks that hear of every call of a model or a tool, in order to refuse it or to charge it.

LangChain adds whichever listener is in a context variable to each call, even to one that has callbacks of its own.
"""

import contextlib
import contextvars
import inspect
import sys
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import IncompleteStreamError
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, Generation, LLMResult
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook

from .._adapting import in_model_call
from .._context import InAgent, InCall, current, refuse, setting
from .._model_calls import Observed, Request, answered, is_effect
from ._views import neutral_reply, neutral_request, request_from

_listener: contextvars.ContextVar[BaseCallbackHandler | None] = contextvars.ContextVar(
    "onceward.listener", default=None
)
register_configure_hook(_listener, inheritable=False)


def listening(listener: BaseCallbackHandler) -> contextlib.AbstractContextManager[object]:
    return setting(_listener, listener)


def is_decorated(tool: BaseTool | None) -> bool:
    """Whether the tool's own function is a step or an effect."""
    functions = [it for name in ("func", "coroutine") if (it := getattr(tool, name, None))]
    return bool(functions) and all(hasattr(it, "_definition") for it in functions)


class _Asked:
    """A request that a model has begun."""

    def __init__(self, serialized: Any, prompt: list[BaseMessage] | str, details: dict[str, Any]) -> None:
        self.settings: dict[str, Any] = (serialized or {}).get("kwargs") or {}
        parameters = {"mcp_servers": self.settings.get("mcp_servers")} | (details.get("invocation_params") or {})
        self.request = request_from(parameters, details.get("metadata") or {})
        self.view = neutral_request(self.request.model, [HumanMessage(prompt)] if isinstance(prompt, str) else prompt)
        self.was_streamed = False
        # Set if it is made inside the user's own call.
        self.observed: Observed | None = None

    def answer(self, generation: Generation) -> None:
        reply = neutral_reply(generation, was_streamed=self.was_streamed)
        (self.observed.answered if self.observed else answered)("neutral", self.view, reply, whole=True)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, IncompleteStreamError):
            message = error.raw_message if isinstance(error.raw_message, AIMessage) else AIMessage("")
            self.was_streamed = True
            self.answer(ChatGeneration(message=message, generation_info={"model_provider": None}))
        elif self.observed:
            self.observed.failed(error)


class _Listener(BaseCallbackHandler):
    run_inline = raise_error = True

    def __init__(self) -> None:
        self._asked: dict[UUID, _Asked] = {}

    def on_llm_new_token(self, *_: Any, run_id: UUID, **__: Any) -> None:
        if asked := self._asked.get(run_id):
            asked.was_streamed = True

    on_stream_event = on_llm_new_token

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if asked := self._asked.pop(run_id, None):
            asked.answer(response.generations[0][0])

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if asked := self._asked.pop(run_id, None):
            asked.fail(error)


class Charger(_Listener):
    """Listens inside the recorded call that has been opened for `request`."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request
        self._outermost: UUID | None = None

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **details: Any) -> None:
        asked = _Asked(serialized, messages[0], details)
        if asked.request.acts and not self._request.acts:
            refuse(cannot_send_once(asked.request))
        if not self._asked:
            self._outermost = run_id
        elif self._outermost:
            # That model is a wrapper round this one, and would report the same usage again.
            self._asked.pop(self._outermost, None)
        self._asked[run_id] = asked

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        self.on_chat_model_start(serialized, prompts, run_id=run_id, **details)


def cannot_send_once(request: Request) -> str:
    return (
        f"a request with {request.acts} acts on the world, and this model could send it more than once; give the "
        "model max_retries=0 and no fallbacks, and declare its requests with model=onceward.effect"
    )


class Guard(_Listener):
    """Listens to a graph's nodes. In a step or an effect a model is charged, and elsewhere it is refused.

    So is a tool that is not itself a step or an effect, except the `expected_tool`, whose call is being recorded.
    """

    def __init__(self, expected_tool: str | None = None) -> None:
        super().__init__()
        self._expected_tool = expected_tool
        self.tool_run: UUID | None = None

    def _admit(self, serialized: Any, prompt: Any, run_id: UUID, details: dict[str, Any]) -> _Asked | None:
        if isinstance(where := current.get(), InAgent):
            refuse(
                f"{_node(details)} calls a model outside a step, where the call would be neither recorded nor "
                "charged; wrap the model as onceward.langgraph.durable(model), or give create_agent an "
                "OncewardMiddleware"
            )
        if not isinstance(where, InCall) or in_model_call.get():
            return None
        asked = self._asked[run_id] = _Asked(serialized, prompt, details)
        if asked.request.acts and is_effect() and asked.settings.get("max_retries") != 0:
            refuse(
                f"a request with {asked.request.acts} acts on the world, and the model's client could send it again; "
                "wrap the model as onceward.langgraph.durable(model), or give it max_retries=0"
            )
        return asked

    def _begin(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        if asked := self._admit(serialized, prompts[0], run_id, details):
            asked.observed = Observed.begin(asked.view, asked.request)

    async def _begin_async(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        if asked := self._admit(serialized, prompts[0], run_id, details):
            asked.observed = await Observed.begin_async(asked.view, asked.request)

    @property
    def on_chat_model_start(self) -> Any:
        """Reserving may mean waiting. LangChain asks one handler from blocking and async code alike, and only async
        code must be given a coroutine."""
        return self._begin_async if sys._getframe(1).f_code.co_flags & inspect.CO_COROUTINE else self._begin

    on_llm_start = on_chat_model_start

    def on_tool_start(self, serialized: Any, *_: Any, run_id: UUID, **details: Any) -> None:
        name = serialized["name"]
        if name == self._expected_tool:
            self.tool_run = run_id
        elif isinstance(current.get(), InAgent) and not is_decorated(_tool_that_is_starting()):
            refuse(
                f"{_node(details)} calls the tool {name} outside a step or an effect, where a resume would repeat it; "
                "give create_agent an OncewardMiddleware, wrap a ToolNode as onceward.langgraph.durable(node), or put "
                "@onceward.effect or @onceward.step under its @tool"
            )


def _node(details: dict[str, Any]) -> str:
    name = (details.get("metadata") or {}).get("langgraph_node")
    return f"the node {name}" if name else "the graph"


def _tool_that_is_starting() -> BaseTool | None:
    """A callback is told only a tool's name, but it is called from one of that tool's methods."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("run", "arun") and isinstance(tool := frame.f_locals.get("self"), BaseTool):
            return tool
        frame = frame.f_back
    return None
