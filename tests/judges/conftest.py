import pytest

# Each answer specifies its verdicts by trial: "script:PFE" is a pass, a failure, then a judge error.
_JUDGE = """
import json, pathlib, re

def judge(request):
    with open(pathlib.Path(__file__).with_name("asked.jsonl"), "a") as log:
        log.write(json.dumps(request.prompt) + "\\n")
    script = re.search(r"script:(\\w+)", request.prompt)[1]
    step = script[request.trial % len(script)]
    return "no idea" if step == "E" else {"reason": "scripted", "verdict": {"P": "pass", "F": "fail"}[step]}
"""
_BOT = """
def answer(request):
    answers = request.vars["answers"].split("|")
    return answers[request.trial % len(answers)]
"""


@pytest.fixture
def write_judged_suite(project):
    """Return a function that writes a suite with a scripted judge. Each case cycles through its `answers`."""

    def write_suite(answers, checks=(), split=None, **keys):
        project.write("judge.py", _JUDGE)
        project.write("bot.py", _BOT)
        tests = [
            {"id": name, "vars": {"answers": case_answers, "name": name}}
            | ({"split": split[name]} if split else {})
            for name, case_answers in answers.items()
        ]
        settings = {
            "providers": ["python:bot.py:answer"],
            "prompts": ["Ask {{ name }}"],
            "grader": "python:judge.py:judge",
            "defaults": {"assert": [{"type": "llm-rubric", "value": "Is polite"}, *checks]},
            "tests": tests,
        }
        project.write_suite(**settings | keys)

    return write_suite
