"""Benchmarks that run a suite with each provider, each check and each suite format."""

import os
import subprocess
import sys

import yaml

from benchmarks.features.rows import build_command, register_benchmark

BOT = """
import json, random

def answer(request):
    return request.vars["reference"]

async def answer_async(request):
    return request.vars["reference"]

def agent(request):
    words = request.vars["reference"].split()
    form = request.vars.get("form")
    data = {"total": len(words), "items": [{"name": word, "count": len(word)} for word in words[:10]]}
    prose = " ".join(words[::2] + words[1::2]) + " [doc-1] " + json.dumps(data) + " So it is 42."
    return {
        "output": {"json": json.dumps(data), "class": "fair"}.get(form, prose),
        "retrieved": [{"id": f"doc-{n}", "text": " ".join(words[n:])} for n in range(5)],
        "tool_calls": [{"name": name, "arguments": {"query": words[0]}} for name in ("search", "read")],
        "scores": {"quality": 0.9},
        "usage": {"input_tokens": 60, "output_tokens": 90},
        "cost_usd": 0.001,
    }

def noisy(request):
    draw = random.Random(f"{request.vars['question']} {request.trial} {request.seed}").random()
    return request.vars["reference"] if draw < float(request.vars["rate"]) else "I cannot say."

def long_enough(answer):
    return len(answer.text) > 20

def get_assert(output, context):
    return len(output) > 20
"""
KEYWORD_CHECK = {"type": "icontains", "value": "{{ keyword }}"}


def generate_cases(inputs):
    for number, rate in enumerate(inputs.generate_pass_rates()):
        reference = inputs.generate_words(80)
        keyword = max(reference.split(), key=len)
        yield {
            "id": f"case-{number}",
            "question": inputs.generate_words(25) + "?",
            "reference": reference,
            "keyword": keyword,
            "rate": round(rate, 3),
        }


def create_python_provider(name):
    return {"type": "python", "function": f"bot.py:{name}"}


def write_suite(inputs, provider, checks=(KEYWORD_CHECK,), variables=None, **keys):
    inputs.write("bot.py", BOT)
    suite = {
        "providers": [provider],
        "prompts": ["You work at a help desk. Answer briefly.\n\n{{ question }}"],
        "defaults": {"assert": list(checks), "vars": variables or {}},
    } | keys
    if "tests" not in suite:
        suite["tests"] = "file://" + inputs.write("cases.csv", generate_cases(inputs))
    inputs.write("errorbar.yaml", format_yaml(suite))


def format_yaml(data):
    return yaml.dump(data, Dumper=yaml.CSafeDumper, allow_unicode=True, sort_keys=False)


def create_model_provider(inputs, kind="openai", **settings):
    return {
        "type": kind,
        "model": "mock",
        "base_url": inputs.url + ("" if kind == "anthropic" else "/v1"),
    } | settings


@register_benchmark("provider openai", 500, "trial", create_model_provider)
@register_benchmark(
    "provider openai, responses", 500, "trial", lambda inputs: create_model_provider(inputs, api="responses")
)
@register_benchmark(
    "provider anthropic", 500, "trial", lambda inputs: create_model_provider(inputs, "anthropic")
)
@register_benchmark(
    "provider http",
    500,
    "trial",
    lambda inputs: {"type": "http", "url": f"{inputs.url}/ask", "output": "data.answer"},
)
@register_benchmark("provider python", 500, "trial", lambda _: create_python_provider("answer"))
@register_benchmark("provider python, async", 500, "trial", lambda _: create_python_provider("answer_async"))
@register_benchmark("provider exec (cat)", 100, "trial", lambda _: {"type": "exec", "command": "cat"})
def prepare_provider_run(inputs, describe):
    write_suite(inputs, describe(inputs))
    return build_command("run")


@register_benchmark("provider openai, a tool round", 500, "trial")
def prepare_tool_run(inputs):
    tool = {"name": "search", "parameters": {"type": "object"}, "result": {"found": "{{ reference }}"}}
    write_suite(inputs, create_model_provider(inputs), tools=[tool])
    return build_command("run")


@register_benchmark("provider openai, three turns", 200, "trial")
def prepare_conversation_run(inputs):
    tests = [
        {"vars": case, "turns": [{"user": inputs.generate_words(15)}, {"user": inputs.generate_words(15)}]}
        for case in generate_cases(inputs)
    ]
    write_suite(inputs, create_model_provider(inputs), tests=tests)
    return build_command("run")


@register_benchmark("provider saved answers", 500, "trial")
def prepare_saved_outputs_run(inputs):
    write_suite(inputs, create_python_provider("answer"))
    answers = ({"id": f"case-{number}", "output": inputs.generate_words(80)} for number in range(inputs.size))
    return build_command("run", "--outputs", inputs.write("answers.jsonl", answers))


_ITEM = {"type": "object", "required": ["name"], "properties": {"count": {"type": "integer", "minimum": 0}}}
_SCHEMA = {
    "type": "object",
    "required": ["total"],
    "properties": {"items": {"type": "array", "items": _ITEM}},
}
_REFERENCE, _RELEVANT = {"value": "{{ reference }}"}, {"value": ["doc-1", "doc-7"]}
_CLASSES = ["poor", "fair", "good"]
CHECKS = {
    "icontains": KEYWORD_CHECK,
    "equals": _REFERENCE,
    "contains-all": {"value": ["{{ keyword }}", "42", "total"]},
    "starts-with": {"value": "{{ keyword }}"},
    "regex": {"value": r"(?i)\b{{ keyword | regex_escape }}\b.*\d+"},
    "number": {"value": "42"},
    "is-json": {"schema": _SCHEMA},
    "contains-json": {"schema": _SCHEMA},
    "length": {"max": 130, "unit": "words"},
    "levenshtein": _REFERENCE,
    "rouge-l": _REFERENCE,
    "label": {"value": "fair", "labels": _CLASSES},
    "ordinal": {"value": "good", "scale": _CLASSES},
    "expression": {"value": "json.total <= 100 and tool_calls | length < 5"},
    "score": {"key": "quality", "min": 0.5},
    "tokens": {"max": 500},
    "ndcg-at-k": _RELEVANT,
    "answer-containment": {"value": "{{ keyword }}"},
    "citations": {},
    "tool-calls": {"order": "in-order", "value": ["search", {"name": "read", "arguments": {"query": "a"}}]},
    "python": {"function": "bot.py:long_enough"},
    "promptfoo-python": {"function": "bot.py:get_assert"},
    "exec": {"command": "echo true"},
    "javascript": {"value": "output.includes(context.vars.keyword)"},
    "javascript, different for each case": {"value": "output.includes('{{ keyword }}')"},
    "javascript, from a file": {"value": "file://check.js"},
    "javascript, with require": {"value": "require('node:util').isDeepStrictEqual(output, output)"},
    "similar": _REFERENCE,
    "llm-rubric": {"value": "Is polite, and mentions {{ keyword }}"},
    "faithfulness": {},
    "criteria": {"value": ["Is polite", "Is brief", "Mentions {{ keyword }}"]},
    "pairwise": _REFERENCE,
}
_FORMS = {"is-json": "json", "expression": "json", "label": "class", "ordinal": "class"}
_SIZES = {"exec": 100}


def prepare_check_run(inputs, kind, settings):
    inputs.write("check.js", "module.exports = (output, context) => output.includes(context.vars.keyword);")
    models = {
        "grader": create_model_provider(inputs),
        "embedder": create_model_provider(inputs, "embeddings"),
    }
    write_suite(
        inputs,
        create_python_provider("agent"),
        [settings | {"type": kind}],
        {"form": _FORMS.get(kind, "")},
        **models,
    )
    return build_command("run")


for _name, _settings in CHECKS.items():
    register_benchmark(f"check {_name}", _SIZES.get(_name, 200), "trial", _name.partition(",")[0], _settings)(
        prepare_check_run
    )


def generate_cases_with_checks(inputs):
    for case in generate_cases(inputs):
        checks = [
            {"type": "icontains", "value": case["keyword"]},
            {"type": "not-contains", "value": inputs.generate_words(2)},
        ]
        yield {"description": case.pop("id"), "vars": case, "assert": checks}


@register_benchmark("validate inline YAML", 1000, "case")
def prepare_inline_suite(inputs):
    write_suite(inputs, create_python_provider("answer"), tests=list(generate_cases_with_checks(inputs)))
    return build_command("validate")


@register_benchmark("validate CSV", 1000, "case", "cases.csv")
@register_benchmark("validate JSON Lines", 1000, "case", "cases.jsonl")
def prepare_case_file(inputs, name):
    write_suite(
        inputs, create_python_provider("answer"), tests="file://" + inputs.write(name, generate_cases(inputs))
    )
    return build_command("validate")


@register_benchmark("validate a file for each case", 200, "case")
def prepare_case_files(inputs):
    for case in generate_cases_with_checks(inputs):
        inputs.write(f"cases/{case['description']}.yaml", format_yaml([case]))
    write_suite(inputs, create_python_provider("answer"), tests="file://cases/*.yaml")
    return build_command("validate")


@register_benchmark("run a golden dataset", 1000, "case")
def prepare_golden_dataset(inputs):
    inputs.write("bot.py", "def answer(request):\n    return request.prompt")
    samples = [
        {"id": item["id"], "input": item["question"], "expected_output": item["keyword"]}
        for item in generate_cases(inputs)
    ]
    inputs.write(
        "golden.yaml", format_yaml({"name": "golden", "metrics": ["exact-match"], "samples": samples})
    )
    return build_command("run", "golden.yaml", "--use", "python:bot.py:answer")


@register_benchmark("validate a promptfoo config", 1000, "case", "validate")
@register_benchmark("import a promptfoo config", 1000, "case", "import")
def prepare_promptfoo_config(inputs, command):
    provider = {"id": "openai:chat:mock", "config": {"apiBaseUrl": f"{inputs.url}/v1"}}
    config = {
        "providers": [provider],
        "prompts": ["Answer: {{question}}"],
        "tests": list(generate_cases_with_checks(inputs)),
    }
    return build_command(command, inputs.write("promptfooconfig.yaml", format_yaml(config)))


_SCRIPT = """
import csv, bot, errorbar
tests = [{"id": row.pop("id"), "vars": row} for row in csv.DictReader(open("cases.csv", encoding="utf-8"))]
checks = [lambda answer: answer.vars["keyword"] in answer.text]
keys = {"providers": [bot.noisy], "prompts": ["{{ question }}"], "defaults": {"assert": checks}}
suite = errorbar.Suite(suite="help", tests=tests, **keys)
report = errorbar.run(suite)
report.trial_rows(), report.case_rows(), str(report)
"""


@register_benchmark("Python API, run and rows", 1000, "case")
def prepare_library_script(inputs):
    write_suite(inputs, create_python_provider("noisy"))
    return [sys.executable, inputs.write("script.py", _SCRIPT)]


_TESTS = """
import csv, random, pytest
CASES = list(csv.DictReader(open("cases.csv", encoding="utf-8")))
rng = random.Random(0)
{mark}
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_answers(case, {fixture}):
    assert rng.random() < {rate}
"""
_MARK = "@pytest.mark.errorbar(repeat=5)"


@register_benchmark("pytest, with no marker", 100, "test", '@pytest.mark.parametrize("trial", range(5))', "1")
@register_benchmark("pytest, 5 trials a test", 100, "test", _MARK, "1")
@register_benchmark("pytest, 5 trials, a quarter failing", 100, "test", _MARK, "float(case['rate'])")
def prepare_pytest_session(inputs, mark, rate):
    """Write a pytest module. With no marker each trial is a test, which measures pytest's own cost."""
    fixture = "errorbar_trial" if mark == _MARK else "trial"
    inputs.write("test_bot.py", _TESTS.format(mark=mark, rate=rate, fixture=fixture))
    gate = ["--errorbar-min-pass-rate", "10%"] if mark == _MARK else []
    command = [sys.executable, "-m", "pytest", "-q", *gate]
    # pytest compiles a plugin's modules itself, so one short session lets it store them.
    inputs.write("cases.csv", generate_cases(inputs._replace(size=1)))
    subprocess.run(
        command, cwd=inputs.directory, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, capture_output=True
    )
    inputs.write("cases.csv", generate_cases(inputs))
    return command
