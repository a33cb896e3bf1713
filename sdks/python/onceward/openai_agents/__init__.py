"""The OpenAI Agents SDK, with model calls as steps and tool calls as effects. See `docs/openai-agents.md`.

The SDK's own runner does the work, and a replay runs it again from the top. It is given copies of the agents, whose
models, tools, guardrails and session answer from the record.
"""

from ._agents import DurableAgent, durable

__all__ = ["DurableAgent", "durable"]
