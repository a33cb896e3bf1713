"""The errand on LangChain's `create_agent`."""

import errand
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from onceward.langgraph import OncewardMiddleware, OncewardSaver, durable


def run(runtime, id, task):
    agent = create_agent(
        ChatOpenAI(model=errand.MODEL, base_url=errand.MODEL_URL, api_key="none"),
        [errand.look, errand.pay, errand.wire],
        middleware=[OncewardMiddleware(tools=errand.TOOLS)],
        checkpointer=OncewardSaver(runtime, budget=errand.BUDGET),
    )
    config = {"configurable": {"thread_id": id}}
    # As in any LangGraph program, input to a thread that has finished would begin its next turn.
    input = None if agent.get_state(config).values else {"messages": [("user", task)]}
    return durable(agent).invoke(input, config)["messages"][-1].text


errand.main(run)
