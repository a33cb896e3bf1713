"""Pydantic AI's ways of waiting for somebody, as questions."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from pydantic import JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolCallPart, ToolDenied
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter, durable_unit_scope

from .. import aio
from .._adapting import Recorder
from .._context import scope
from .._denials import ask_approval
from .._errors import Expired
from .._step import step
from ._identity import as_json


async def ask_about(requests: DeferredToolRequests, has_terms: Callable[[str], bool]) -> DeferredToolResults:
    """One question for each call, all open at once.

    A tool that `has_terms` is let through, as its effect then asks for the approval, on those terms.
    """

    def question_about(call: ToolCallPart) -> dict[str, Any]:
        question = {"arguments": requests.validated_args.get(call.tool_call_id, call.args_as_dict())}
        if metadata := requests.metadata.get(call.tool_call_id):
            question["metadata"] = as_json(metadata)
        return question

    async def approve(call: ToolCallPart) -> bool | ToolDenied:
        if has_terms(call.tool_name):
            return True
        denial = await ask_approval(call.tool_name, call.tool_call_id, question_about(call))
        return ToolDenied(denial) if denial else True

    async def ask(call: ToolCallPart) -> Any:
        with scope(f"call {call.tool_call_id:.100}"):
            return await aio.ask(call.tool_name, question_about(call))

    answers = await asyncio.gather(*map(approve, requests.approvals), *map(ask, requests.calls))
    by_id = dict(zip((it.tool_call_id for it in [*requests.approvals, *requests.calls]), answers, strict=True))
    return requests.build_results(
        approvals={it.tool_call_id: by_id[it.tool_call_id] for it in requests.approvals},
        calls={it.tool_call_id: by_id[it.tool_call_id] for it in requests.calls},
    )


class Waiter(ExternalEventWaiter):
    """The token is the run's id, a `#` and a UUID. The question shows it, so whoever holds it can find the wait."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        token = f"{await aio.run_id()}#{await aio.uuid()}"

        async def hand_over() -> JsonValue:
            with durable_unit_scope():
                return await ask(token)

        if (answer := await Recorder(f"{name}.ask", step).call_async({"token": token}, hand_over)) is not None:
            return answer
        try:
            given: JsonValue = as_json(await aio.ask(name, {"token": token}, timeout=timeout))
        except Expired as error:
            raise ExternalEventError(str(error)) from error
        return given
