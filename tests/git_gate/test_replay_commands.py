"""Against git, the model calls of an `exec` provider are replayed through the capture proxy."""

import itertools
import sys

from support.server import MockServer, make_chat_response

PROGRAM = """
import http.client, json, os, sys

_, _, authority, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
prompt = sys.stdin.read()
text = "Be kind." if prompt == "q0" else "Be brief."
body = {"model": "a", "messages": [{"role": "user", "content": f"{text} {prompt}"}]}
connection = http.client.HTTPConnection(authority)
connection.request("POST", f"/{path}/chat/completions", json.dumps(body))
print(json.load(connection.getresponse())["choices"][0]["message"]["content"])
"""


def test_only_the_edited_case_calls_the_model(repository, monkeypatch):
    project, counter = repository.project, itertools.count()
    with MockServer(lambda request: make_chat_response(f"yes {next(counter)}")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        project.write("app.py", PROGRAM)
        project.write_suite(
            providers=[
                {"id": "app", "type": "exec", "command": [sys.executable, "-S", "app.py"], "input": "text"}
            ],
            prompts=["{{ q }}"],
            defaults={"assert": [{"type": "contains", "value": "yes"}]},
            tests=[{"id": f"q{index}", "vars": {"q": f"q{index}"}} for index in range(3)],
        )
        repository.run_git("init", "-b", "main")
        repository.commit()
        repository.run_git("checkout", "-b", "change")
        project.write("app.py", PROGRAM.replace("Be kind.", "Be gentle."))
        result = repository.run_gate("--repeat", 2)
    assert result.json["git"]["bases"][0]["replay"]["cases"] == 2
    trials = [trial for index in range(3) for trial in project.read_trials(f"q{index}")]
    assert sum(trial["model_calls"] for trial in trials) == len(server.requests)
    head_trials = [trial for trial in trials if trial["variant"] == "app"]
    assert {(trial["case"], trial["trace"][0].get("replayed", False)) for trial in head_trials} == {
        ("q0", False),
        ("q1", True),
        ("q2", True),
    }
