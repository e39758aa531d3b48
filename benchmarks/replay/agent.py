"""The benchmark's app: a tool call through the OpenAI SDK, then a streamed answer through Anthropic's."""

import json

import anthropic
import openai

PLANNER_MODEL = "planner-1"
INSTRUCTIONS = {"refunds": "Follow the refund policy.", "other": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]

planner, writer = openai.OpenAI(), anthropic.Anthropic()


def search_documents(query):
    return f"Documents on {query}"


def extract_answer(text):
    return text.partition("Answer: ")[2]


def answer_question(request):
    instructions, question = INSTRUCTIONS[request.vars["topic"]], request.vars["question"]
    plan = planner.chat.completions.create(
        model=PLANNER_MODEL,
        messages=[{"role": "system", "content": instructions}, {"role": "user", "content": question}],
        tools=TOOLS,
    )
    documents = search_documents(**json.loads(plan.choices[0].message.tool_calls[0].function.arguments))
    with writer.messages.stream(
        model="writer-1",
        max_tokens=100,
        system=instructions,
        messages=[{"role": "user", "content": f"{question}\n{documents}"}],
    ) as stream:
        return extract_answer("".join(stream.text_stream))
