"""`errorbar show` and the Case page present a trace as a timeline."""

import html
import re

from support.server import MockServer, make_chat_response, make_chat_tool_calls

from errorbar.records.exchange import ToolCall
from errorbar.records.run import TrialDetail
from errorbar.records.trace import ModelCall, TraceMessage, compact_trace
from errorbar.reports.timeline import build_timeline

AGENT = """
import httpx2

def answer(request):
    messages = [{{"role": "system", "content": "Be brief. " * 200}}, {{"role": "user", "content": "7?"}}]
    while True:
        response = httpx2.post("{url}/v1/chat/completions", json={{"model": "a", "messages": messages}})
        messages.append(reply := response.json()["choices"][0]["message"])
        if not reply.get("tool_calls"):
            return reply["content"]
        messages.append({{"role": "tool", "tool_call_id": "call_1", "content": "<script>shipped\\x1b[2J"}})
"""


def respond(request):
    if request.tool_results:
        return make_chat_response("yes, shipped")
    return make_chat_tool_calls(("get_order", {"id": 7}), text="Looking <b>it</b> up.")


def test_both_sides_of_a_git_gate_have_a_timeline(project):
    with MockServer(respond) as server:
        project.write("app.py", AGENT.format(url=server.url))
        project.write(".gitignore", "__pycache__\n")
        price = {"input": 1000, "output": 1000}
        project.write_suite(
            providers=[{"id": "app", "type": "python", "function": "app.py:answer", "price": price}],
            tests=[{"id": "order", "vars": {"id": 7}, "assert": [{"type": "contains", "value": "yes"}]}],
        )
        project.commit()
        project.write("app.py", AGENT.format(url=server.url).replace('reply["content"]', 'reply["text"]'))
        project.run("--against", "git:HEAD", "--repeat", 1)

    text = project.run_cli("show", "latest", "order").out
    trials = [part.partition("\n\n")[0] for part in text.split("  trial 0 ")[1:]]
    head, base = (re.findall(r"(?m)^  (\w+(?: \w+)?) ", trial) for trial in trials)
    steps = ["system", "user", "call 1", "assistant", "tool call", "call 2"]
    assert (head, base) == ([*steps, "assistant", "traceback", "reason"], [*steps, "output", "pass"])
    assert re.search(
        r"call 1 +a, replayed, at 0.00 s, took .* 10 input tokens, 5 output tokens, \$0.015", text
    )
    assert (text.count("a, replayed"), text.count("1,000 more characters")) == (2, 2)
    assert "→ <script>shipped" in text
    assert "\x1b" not in text

    page = project.run_cli("report", "latest", "--format", "html").out
    assert page.count('<ol class="timeline">') == 2
    assert page.count("(2,000 characters)</summary>") == 2
    assert not re.search("<b>it|<script>shipped|\x1b", page)
    assert all(part in html.unescape(page) for part in ("Looking <b>it</b> up.", 'reply["text"]'))


def test_repeated_turns_are_shown_and_resent_messages_are_not():
    user, assistant = TraceMessage("user", "Again."), TraceMessage("assistant", "Done.")
    trace = [
        ModelCall(messages=(user,), failed=True, error="HTTP 429"),
        ModelCall(messages=(user,), output="Done."),
        ModelCall(messages=(user, assistant, user), output="Done."),
    ]
    trial = TrialDetail(
        outcome="pass",
        variant="app",
        case="a",
        index=0,
        output="Done.",
        trace=compact_trace(trace),
        tool_calls=(ToolCall("reported_by_the_app"),),
    )
    labels = [entry.label for entry in build_timeline(trial)]
    assert labels == ["user", "call 1", "error", "call 2", "assistant", "user", "call 3", "tool call"]
