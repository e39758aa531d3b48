"""Two-step agents on pydantic-ai, the OpenAI Agents SDK, LangChain and LiteLLM."""

import os

import agents
import litellm
import openai
import pydantic_ai
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

URL, KEY, SYSTEM = os.environ["MOCK_URL"], "fake-key-0123456789abcdef", "You track orders."
litellm.telemetry = False
agents.set_tracing_disabled(True)


def lookup(order: str) -> str:
    """Return the status of an order."""
    return "status=shipped"


def create_pydantic_agent(model_name):
    openai_provider = OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY)
    model = {
        "chat": lambda: OpenAIChatModel("mock", provider=openai_provider),
        "responses": lambda: OpenAIResponsesModel("mock", provider=openai_provider),
        "anthropic": lambda: AnthropicModel("mock", provider=AnthropicProvider(base_url=URL, api_key=KEY)),
        "gemini": lambda: GoogleModel("mock", provider=GoogleProvider(base_url=URL, api_key=KEY)),
    }[model_name]()
    return pydantic_ai.Agent(model, instructions=SYSTEM, tools=[lookup])


def pydantic_sync(model_name, prompt):
    return create_pydantic_agent(model_name).run_sync(prompt)


async def pydantic_async(model_name, prompt):
    return (await create_pydantic_agent(model_name).run(prompt)).all_messages()


async def pydantic_stream(model_name, prompt):
    async def read_events(context, events):
        async for _ in events:
            pass

    result = await create_pydantic_agent(model_name).run(prompt, event_stream_handler=read_events)
    return {"output": result.output, "usage": result.usage}


def create_openai_agent(model_name):
    model_type = agents.OpenAIChatCompletionsModel if model_name == "chat" else agents.OpenAIResponsesModel
    model = model_type("mock", openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY))
    return agents.Agent("support", instructions=SYSTEM, model=model, tools=[agents.function_tool(lookup)])


def agents_sync(model_name, prompt):
    return agents.Runner.run_sync(create_openai_agent(model_name), prompt)


async def agents_async(model_name, prompt):
    return await agents.Runner.run(create_openai_agent(model_name), prompt)


async def agents_stream(model_name, prompt):
    result = agents.Runner.run_streamed(create_openai_agent(model_name), prompt)
    async for _ in result.stream_events():
        pass
    return result


LANGCHAIN_MODELS = {
    "chat": ChatOpenAI(model="mock", base_url=f"{URL}/v1", api_key=KEY).bind_tools([lookup]),
    "anthropic": ChatAnthropic(model="mock", base_url=URL, api_key=KEY).bind_tools([lookup]),
}


def run_langchain(send, prompt):
    messages = [("system", SYSTEM), ("user", prompt)]
    messages.append(send(messages))
    return send([*messages, ToolMessage(lookup(""), tool_call_id="call_1")])


def langchain_sync(model_name, prompt):
    return run_langchain(LANGCHAIN_MODELS[model_name].invoke, prompt)


def langchain_stream(model_name, prompt):
    def send(messages):
        first, *rest = LANGCHAIN_MODELS[model_name].stream(messages)
        return sum(rest, first)

    return run_langchain(send, prompt)


async def langchain_async(model_name, prompt):
    model, messages = LANGCHAIN_MODELS[model_name], [("system", SYSTEM), ("user", prompt)]
    messages += [await model.ainvoke(messages), ToolMessage(lookup(""), tool_call_id="call_1")]
    return await model.ainvoke(messages)


def list_litellm_requests(model_name, prompt):
    model, path = {
        "chat": ("openai/mock", "/v1"),
        "anthropic": ("anthropic/mock", ""),
        "gemini": ("gemini/gemini-2.5-flash", ""),
    }[model_name]
    schema = {"type": "object", "properties": {"order": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": schema}}]
    options = {"model": model, "api_base": URL + path, "api_key": KEY, "tools": tools, "num_retries": 1}
    options["allowed_openai_params"] = ["tools"]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    function = {"name": "lookup", "arguments": f'{{"order": "{prompt.split("<")[1][:-2]}"}}'}
    tool_messages = [
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "call_1", "content": lookup("")},
    ]
    return [options | {"messages": messages}, options | {"messages": messages + tool_messages}]


def litellm_sync(model_name, prompt):
    return [litellm.completion(**options) for options in list_litellm_requests(model_name, prompt)][-1]


async def litellm_async(model_name, prompt):
    return [await litellm.acompletion(**options) for options in list_litellm_requests(model_name, prompt)][-1]


async def litellm_stream(model_name, prompt):
    for options in list_litellm_requests(model_name, prompt):
        chunks = await litellm.acompletion(**options, stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
    return text


def run_agent(request):
    function_name, model_name = request.vars["agent"].split("-")
    return globals()[function_name](model_name, f"Where is <{request.vars['name']}>?")
