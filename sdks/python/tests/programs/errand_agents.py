import errand
from agents import Agent, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

import onceward as ow
from onceward.openai_agents import durable

set_tracing_disabled(True)
client = AsyncOpenAI(base_url=errand.MODEL_URL, api_key="unused")
tools = [function_tool(it) for it in (errand.look, errand.pay, errand.wire)]
runner = durable(
    Agent("Runner", model=OpenAIChatCompletionsModel(errand.MODEL, client), tools=tools), tools=errand.TOOLS
)


@ow.agent
async def work(task: str) -> str:
    return (await runner.run(task)).final_output


errand.main(lambda rt, id, task: rt.run(id, work.options(budget=errand.BUDGET), task))
