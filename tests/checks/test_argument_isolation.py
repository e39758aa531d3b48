import pytest

SOURCE = """
def answer(request):
    return request.vars["items"].pop()

def check(answer):
    return answer.vars["items"].pop() == answer.text

def get_assert(output, context):
    return context["vars"]["items"].pop() == output
"""


@pytest.mark.parametrize(
    "check",
    [
        {"type": "python", "function": "bot.py:check"},
        {"type": "promptfoo-python", "function": "bot.py:get_assert"},
    ],
)
def test_mutating_vars_does_not_affect_other_trials(project, check):
    project.write("bot.py", SOURCE)
    project.write_suite(
        providers=["python:bot.py:answer"], tests=[{"vars": {"items": ["a"]}, "assert": [check]}]
    )
    assert project.run("--repeat", 3, "-j", 1).variant["passed"] == 3
