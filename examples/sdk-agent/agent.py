"""A support agent on the OpenAI SDK. It returns only its answer: errorbar captures the rest.

To use a real model, set MODEL to its name and OPENAI_API_KEY to your key.
"""

import json
import os

from fake_model import start_fake_model
from openai import OpenAI

MODEL = os.environ.get("MODEL")
client = OpenAI() if MODEL else OpenAI(base_url=start_fake_model(), api_key="none")

SYSTEM_PROMPT = "You answer questions about orders. Look an order up before you state its status."
PARAMETERS = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": PARAMETERS}}]
ORDERS = {"1001": "delivered", "1002": "on its way"}


def look_up(order):
    return ORDERS.get(order, "unknown")


def answer(request):
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": request.prompt}]
    for _ in range(5):
        completion = client.chat.completions.create(model=MODEL or "fake", messages=messages, tools=TOOLS)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = look_up(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "Sorry, I could not find out."
