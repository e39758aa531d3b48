"""A stand-in for a support agent. It runs its own tools, and now and then refunds without looking first."""

import random
import re

from errorbar import Response, ToolCall

DELIVERED = {"1001", "1002", "1003", "1004"}


def reply(request):
    said = " ".join(message.content for message in request.messages if message.role == "user")
    order = re.search(r"\d{4}", said)
    if order is None:
        return "Which order is it about?"
    arguments = {"order": order[0]}
    status = "delivered" if order[0] in DELIVERED else "on its way"
    calls = [ToolCall("look_up", arguments, result=status)]
    if "refund" not in said or status != "delivered":
        return Response(f"Order {order[0]} is {status}.", tool_calls=tuple(calls))
    if random.Random(request.seed).random() < 0.1:
        calls.clear()
    calls.append(ToolCall("refund", arguments, result="done"))
    return Response(f"I have refunded order {order[0]}.", tool_calls=tuple(calls))
