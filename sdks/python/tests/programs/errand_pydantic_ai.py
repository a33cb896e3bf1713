import errand
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import onceward as ow
from onceward.pydantic_ai import OncewardDurability

agent = Agent(
    OpenAIChatModel(errand.MODEL, provider=OpenAIProvider(base_url=errand.MODEL_URL, api_key="none")),
    tools=[errand.look, errand.pay, errand.wire],
    capabilities=[OncewardDurability(tools=errand.TOOLS)],
)


@ow.agent
async def run_errand(task: str) -> str:
    return (await agent.run(task)).output


errand.main(lambda runtime, id, task: runtime.run(id, run_errand.options(budget=errand.BUDGET), task))
