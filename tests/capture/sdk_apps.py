"""Two-step agents on the vendors' SDKs, with clients that are created on import. They return only text."""

import json
import os

import anthropic
import boto3
import openai
from botocore.config import Config
from google import genai
from google.genai import types

URL, KEY, SYSTEM = os.environ["MOCK_URL"], "fake-key-0123456789abcdef", "You track orders."
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
RESULT = "status=shipped"

openai_client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, timeout=120)
async_openai_client = openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY, timeout=120)
anthropic_client = anthropic.Anthropic(base_url=URL, api_key=KEY, timeout=120)
async_anthropic_client = anthropic.AsyncAnthropic(base_url=URL, api_key=KEY, timeout=120)
retry_options = types.HttpRetryOptions(attempts=2, initial_delay=0.01, jitter=0.01)
gemini_client = genai.Client(
    api_key=KEY, http_options=types.HttpOptions(base_url=URL, retry_options=retry_options)
)
bedrock_client = boto3.client(
    "bedrock-runtime",
    endpoint_url=URL,
    region_name="us-east-1",
    aws_access_key_id="fake",
    aws_secret_access_key=KEY,
    config=Config(max_pool_connections=64),
)


def get_prompt(request):
    return f"Where is <{request.vars['name']}>?"


def lookup(order: str) -> str:
    """Return the status of an order."""
    return RESULT


def create_agent(converse, send):
    """Return a function that runs the generator `converse`, which yields requests for `send`."""

    def run(request):
        steps, response = converse(get_prompt(request)), None
        try:
            while True:
                response = send(**steps.send(response))
        except StopIteration as stop:
            return stop.value

    return run


def create_async_agent(converse, send):
    async def run(request):
        steps, response = converse(get_prompt(request)), None
        try:
            while True:
                response = await send(**steps.send(response))
        except StopIteration as stop:
            return stop.value

    return run


def converse_chat(prompt):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": SCHEMA, "strict": True}}]
    options = {"model": "mock", "messages": messages, "tools": tools}
    message = (yield options).choices[0].message
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}]
    return (yield options).choices[0].message.content


def converse_responses(prompt):
    items = [{"role": "user", "content": prompt}]
    tools = [{"type": "function", "name": "lookup", "parameters": SCHEMA, "strict": False}]
    options = {"model": "mock", "instructions": SYSTEM, "input": items, "tools": tools}
    output = (yield options).output
    items.append({"type": "function_call_output", "call_id": output[-1].call_id, "output": RESULT})
    return (yield options | {"previous_response_id": "r1"}).output_text


def converse_anthropic(prompt):
    messages = [{"role": "user", "content": prompt}]
    tools = [{"name": "lookup", "input_schema": SCHEMA}]
    options = {"model": "mock", "max_tokens": 99, "system": SYSTEM, "messages": messages, "tools": tools}
    yield options
    call = {"type": "tool_use", "id": "call_1", "name": "lookup", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": RESULT}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    message = yield options
    return message if isinstance(message, str) else message.content[0].text


def converse_bedrock(prompt):
    messages = [{"role": "user", "content": [{"text": prompt}]}]
    tools = {"tools": [{"toolSpec": {"name": "lookup", "inputSchema": {"json": SCHEMA}}}]}
    options = {
        "modelId": "vendor.mock:0",
        "system": [{"text": SYSTEM}],
        "messages": messages,
        "toolConfig": tools,
    }
    yield options
    result = {"toolResult": {"toolUseId": "call_1", "content": [{"text": RESULT}]}}
    messages.append({"role": "user", "content": [result]})
    return (yield options)


def stream_with(open_stream, final_method):
    def send(**options):
        with open_stream(**options) as stream:
            return getattr(stream, final_method)()

    return send


def stream_async_with(open_stream, final_method):
    async def send(**options):
        async with open_stream(**options) as stream:
            return await getattr(stream, final_method)()

    return send


async def send_with_aiohttp(**options):
    http_client = openai.DefaultAioHttpClient()
    async with openai.AsyncOpenAI(
        base_url=f"{URL}/v1", api_key=KEY, timeout=120, http_client=http_client
    ) as client:
        return await client.chat.completions.create(**options)


def send_converse(**options):
    return bedrock_client.converse(**options)["output"]["message"]["content"][0]["text"]


def stream_converse(**options):
    events = bedrock_client.converse_stream(**options)["stream"]
    return "".join(event.get("contentBlockDelta", {}).get("delta", {}).get("text", "") for event in events)


def encode_invoke(model, **options):
    return {"modelId": model, "body": json.dumps(options | {"anthropic_version": "bedrock-2023-05-31"})}


def send_invoke(**options):
    return json.load(bedrock_client.invoke_model(**encode_invoke(**options))["body"])["content"][0]["text"]


def stream_invoke(**options):
    events = bedrock_client.invoke_model_with_response_stream(**encode_invoke(**options))["body"]
    return "".join(json.loads(event["chunk"]["bytes"]).get("delta", {}).get("text", "") for event in events)


chat, async_chat = openai_client.chat.completions, async_openai_client.chat.completions
responses, async_responses = openai_client.responses, async_openai_client.responses
messages, async_messages = anthropic_client.messages, async_anthropic_client.messages

chat_sync = create_agent(converse_chat, chat.create)
chat_async = create_async_agent(converse_chat, async_chat.create)
chat_aiohttp = create_async_agent(converse_chat, send_with_aiohttp)
chat_stream = create_agent(converse_chat, stream_with(chat.stream, "get_final_completion"))
chat_async_stream = create_async_agent(
    converse_chat, stream_async_with(async_chat.stream, "get_final_completion")
)
responses_sync = create_agent(converse_responses, responses.create)
responses_async_stream = create_async_agent(
    converse_responses, stream_async_with(async_responses.stream, "get_final_response")
)
anthropic_sync = create_agent(converse_anthropic, messages.create)
anthropic_async = create_async_agent(converse_anthropic, async_messages.create)
anthropic_stream = create_agent(converse_anthropic, stream_with(messages.stream, "get_final_message"))
anthropic_async_stream = create_async_agent(
    converse_anthropic, stream_async_with(async_messages.stream, "get_final_message")
)
bedrock_converse = create_agent(converse_bedrock, send_converse)
bedrock_converse_stream = create_agent(converse_bedrock, stream_converse)
bedrock_invoke = create_agent(converse_anthropic, send_invoke)
bedrock_invoke_stream = create_agent(converse_anthropic, stream_invoke)


def get_gemini_options(request):
    config = types.GenerateContentConfig(system_instruction=SYSTEM, tools=[lookup])
    return {"model": "mock", "contents": get_prompt(request), "config": config}


def gemini_sync(request):
    return gemini_client.models.generate_content(**get_gemini_options(request)).text


def gemini_stream(request):
    chunks = gemini_client.models.generate_content_stream(**get_gemini_options(request))
    return "".join(chunk.text or "" for chunk in chunks)


async def gemini_async(request):
    return (await gemini_client.aio.models.generate_content(**get_gemini_options(request))).text


async def gemini_async_stream(request):
    chunks = await gemini_client.aio.models.generate_content_stream(**get_gemini_options(request))
    return "".join([chunk.text or "" async for chunk in chunks])


def run_agent(request):
    return globals()[request.vars["agent"]](request)


def return_sdk_object(request):
    prompt, label = get_prompt(request), request.vars["name"]
    user_messages = [{"role": "user", "content": prompt}]
    match request.vars["agent"]:
        case "chat":
            usage = (response := chat.create(model="mock", messages=user_messages)).usage
        case "responses":
            usage = (response := responses.create(model="mock", input=prompt)).usage
        case "anthropic":
            usage = (response := messages.create(model="mock", max_tokens=9, messages=user_messages)).usage
        case "gemini":
            usage = (
                response := gemini_client.models.generate_content(model="mock", contents=prompt)
            ).usage_metadata
        case _:
            user_messages[0]["content"] = [{"text": prompt}]
            usage = (response := bedrock_client.converse(modelId="mock", messages=user_messages))["usage"]
    forms = {
        "response": response,
        "nested": {"output": response},
        "usage": {"output": f"Shipped: {label}", "usage": usage},
    }
    return forms[label.partition(":")[2]]
