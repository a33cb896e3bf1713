"""One conversation on each Python adapter, with the framework's real client and a scripted model that streams.

The model does as each word of the latest message says: `refund:7` calls that tool with the order "7", `fail` is an
error of the provider's, and `forever` is a reply that never ends. Then it says what the tools returned. Each of its
calls has a new id.
"""

import itertools
import json
import time
from dataclasses import dataclass, field

import agents
import anthropic
import openai
import pydantic_ai
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import onceward as ow
import onceward.anthropic
import onceward.openai
import onceward.openai_agents
from models import Model, Refuse, Say
from onceward.pydantic_ai import OncewardDurability

agents.set_tracing_disabled(True)


@dataclass
class Chat:
    messages: ow.History = field(default_factory=ow.History)
    orders: list[str] = field(default_factory=list)
    count: int = 0


class Obedient(Model):
    def __init__(self):
        super().__init__(self._reply)
        self.ids = itertools.count()

    def _reply(self, request):
        said = [at for at, it in enumerate(request.messages) if it["role"] == "user" and isinstance(it["content"], str)]
        words = request.messages[said[-1]]["content"].splitlines()[-1].split()
        done = sum(it["role"] == "assistant" for it in request.messages[said[-1] :])
        match words[done].split(":") if done < len(words) else None:
            case ["fail"]:
                return Refuse(400, "the model is down")
            case ["forever"]:
                return Say("on and on", edit=self._endless)
            case [tool, order]:
                return Say(calls=[(tool, {"order": order})], edit=self._with_a_new_id)
        return Say(" | ".join(request.results[len(request.results) - done :]) or "Hello.")

    def _with_a_new_id(self, events):
        id = f'"id_{next(self.ids)}"'
        return json.loads(json.dumps(events).replace('"call_0"', id).replace('"toolu_0"', id))

    def _endless(self, events):
        """It ends when the client hangs up."""
        first = next(at for at, it in enumerate(events) if "on a" in json.dumps(it))
        yield from events[:first]
        while True:
            yield events[first]
            time.sleep(0.01)


def prompt_for(text):
    return "\n".join([*ow.unanswered(), *(f"Done: {it.name} {it.args} {it.result}" for it in ow.left_behind()), text])


def with_state(function, annotation, state_of):
    """A framework's tool for `function(state, order)`."""

    def tool(ctx: annotation, order: str) -> str:
        return function(state_of(ctx), order)

    tool.__name__ = tool.__qualname__ = function.__name__
    return tool


def without_state(function):
    def tool(order: str) -> str:
        return function(None, order)

    tool.__name__ = tool.__qualname__ = function.__name__
    return tool


def on_pydantic_ai(url, functions, declared, asking=()):
    tools = [with_state(it, pydantic_ai.RunContext[Chat], lambda ctx: ctx.deps) for it in functions]
    client = openai.AsyncOpenAI(base_url=url, api_key="none")
    agent = pydantic_ai.Agent(
        OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)),
        deps_type=Chat,
        tools=[pydantic_ai.Tool(it, requires_approval=it.__name__ in asking) for it in tools],
        capabilities=[OncewardDurability(tools=declared, stream=True)],
    )

    @ow.conversation(state=Chat)
    async def chat(state: Chat, text: str) -> str:
        result = await agent.run(prompt_for(text), message_history=list(state.messages), deps=state)
        state.messages.extend(result.new_messages())
        return result.output

    return chat


def on_openai_agents(url, functions, declared, asking=(), session=None):
    tools = [with_state(it, agents.RunContextWrapper[Chat], lambda ctx: ctx.context) for it in functions]
    model = agents.OpenAIChatCompletionsModel("gpt-4o", openai.AsyncOpenAI(base_url=url, api_key="none"))
    tools = [agents.function_tool(it, needs_approval=it.__name__ in asking) for it in tools]
    clerk = onceward.openai_agents.durable(agents.Agent("Clerk", model=model, tools=tools), tools=declared)

    @ow.conversation(state=Chat)
    async def chat(state: Chat, text: str) -> str:
        state.messages.append(said := {"role": "user", "content": prompt_for(text)})
        result = clerk.run_streamed(
            said["content"] if session else list(state.messages), context=state, session=session
        )
        async for _ in result.stream_events():
            pass
        state.messages.extend(it.to_input_item() for it in result.new_items)
        return result.final_output

    return chat


def on_anthropic(url, functions, declared):
    plain = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="none")
    client = onceward.anthropic.durable(plain, tools=declared)
    tools = [anthropic.beta_tool(without_state(it)) for it in functions]

    @ow.conversation(state=Chat)
    def chat(state: Chat, text: str) -> str:
        state.messages.append({"role": "user", "content": prompt_for(text)})
        options = {"model": "claude-haiku-4-5", "max_tokens": 500, "stream": True, "thread": False}
        runner = client.beta.messages.tool_runner(messages=list(state.messages), tools=tools, **options)
        for stream in runner:
            state.messages.append((reply := stream.get_final_message()).to_param())
            if results := runner.generate_tool_call_response():
                state.messages.append(results)
        return reply.content[-1].text

    return chat


def on_openai(url, functions, declared):
    client = onceward.openai.durable(openai.OpenAI(base_url=url, api_key="none"))
    tools = {it.__name__: declared.get(it.__name__, ow.effect)(without_state(it)) for it in functions}

    def use(call):
        try:
            return tools[call.name](**json.loads(call.arguments))
        except (ow.Denied, ow.Expired) as error:
            return str(error)

    @ow.conversation(state=Chat)
    def chat(state: Chat, text: str) -> str:
        state.messages.append({"role": "user", "content": prompt_for(text)})
        while True:
            stream = ChatCompletionStreamState()
            for chunk in client.chat.completions.create(model="gpt-4o", messages=list(state.messages), stream=True):
                stream.handle_chunk(chunk)
            reply = stream.current_completion_snapshot.choices[0].message
            state.messages.append(reply.to_dict(exclude_none=True) | {"role": "assistant"})
            if not reply.tool_calls:
                return reply.content
            for call in reply.tool_calls:
                state.messages.append({"role": "tool", "tool_call_id": call.id, "content": use(call.function)})

    return chat
