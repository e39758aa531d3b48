"""An agent framework's state is rejected, so that its prompt and context cannot pass a check."""

import pytest

SOURCE = """
from dataclasses import dataclass

@dataclass
class Document:
    page_content: str

def answer(request):
    return {}
"""


@pytest.fixture
def run_trial(project):
    """Return a function that runs a provider that returns `expression`, and returns the trial."""

    def run_provider(expression):
        project.write("bot.py", SOURCE.format(expression))
        check = {"type": "icontains", "value": "30 days"}
        project.write_suite(providers=["python:bot.py:answer"], tests=[{"id": "a", "assert": [check]}])
        project.run_cli("run")
        return project.read_trials("a")[0]

    return run_provider


@pytest.mark.parametrize(
    ("expression", "accessor"),
    [
        (
            "{'messages': [{'role': 'user', 'content': '30 days?'}, {'role': 'assistant', 'content': 'No'}]}",
            "the content of the last message",
        ),
        ("{'messages': [('user', '30 days?'), ('ai', 'No')]}", "the content of the last message"),
        ("{'output': {'messages': [{'type': 'human', 'content': '30 days?'}]}}", "the content of the last"),
        ("{'result': 'No', 'source_documents': [Document('30 days')]}", "['result']"),
        ("{'answer': 'No', 'context': [Document('30 days')]}", "['answer']"),
        ("{'answer': 'No', 'context': [{'page_content': '30 days'}]}", "['answer']"),
        ("{'input': '30 days?', 'context': [], 'answer': 'No'}", "['answer']"),
    ],
)
def test_framework_state_is_rejected(expression, accessor, run_trial):
    trial = run_trial(expression)
    assert trial["outcome"] == "error"
    assert f"Return only the answer, such as {accessor}" in trial["reason"]


@pytest.mark.parametrize(
    "expression",
    [
        "{'messages': ['30 days']}",
        "{'messages': [{'to': 'user', 'content': '30 days'}]}",
        "{'answer': '30 days', 'context': ['refunds']}",
        "{'documents': [{'page_content': '30 days'}]}",
        "{'output': '30 days', 'messages': [{'role': 'user', 'content': 'When?'}]}",
    ],
)
def test_structured_output_with_similar_keys_is_graded(expression, run_trial):
    assert run_trial(expression)["outcome"] == "pass"
