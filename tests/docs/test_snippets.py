"""Every suite or suite fragment in the docs is valid, and the Python examples run."""

import json

import pytest
import yaml
from support.documentation import PAGES, ROOT, find_code_blocks

_MODEL = {"type": "openai", "model": "m", "base_url": "http://127.0.0.1:9/v1"}
_VARS = {"input": "Hi", "question": "Why?", "days": 30, "answer": 8}


def complete_suite(fragment):
    """Return a complete suite that contains `fragment`."""
    match fragment:
        case [{"type": "exec", "workdir": _}]:
            fragment = {"providers": fragment}
        case {"resources": _}:
            fragment = {"providers": [{"type": "exec", "command": "cat"} | fragment]}
        case {"type": "embeddings"}:
            fragment = {"embedder": fragment}
        case {"assert": checks} | ([*_] as checks):
            fragment = {"tests": [{"assert": checks}]}
    defaults = {"vars": _VARS, "assert": [{"type": "contains", "value": "a"}]}
    return {"providers": [_MODEL], "grader": _MODEL, "defaults": defaults, "tests": [{"id": "a"}]} | fragment


def _collect_code_blocks(language):
    return [
        pytest.param(text, id=f"{page}-{number}")
        for page in PAGES
        for number, (_, text) in enumerate(find_code_blocks(page, language), 1)
    ]


@pytest.fixture
def referenced_files(project, monkeypatch):
    """Write the files that the documented suites refer to."""
    ((_, check),), ((_, system),) = (
        find_code_blocks("docs/checks.md", "python"),
        find_code_blocks("docs/providers.md", "python"),
    )
    project.write("checks.py", check)
    project.write("bot.py", system)
    project.write("tools.py", "def book(arguments): ...")
    project.write("more/a.csv", "id,question\nmore,Why?\n")
    project.write("prompts/a.txt", "{{ question }}")
    project.write("system.txt", "Be brief.")
    for program in ("ruby", "node", "python", "drop-database.sh"):
        project.write(program, "#!/bin/sh\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.directory), prepend=":")


@pytest.mark.parametrize("text", _collect_code_blocks("yaml"))
def test_yaml_is_a_valid_suite_or_a_tested_ci_job(project, referenced_files, text):
    fragment = yaml.safe_load(text)
    if any(text in example.read_text() for example in (ROOT / "examples/ci").iterdir()):
        return
    match fragment:
        case [{"uses": _, "with": inputs}]:
            assert set(inputs) <= set(yaml.safe_load((ROOT / "action.yml").read_text())["inputs"])
            return
        case {"samples": _}:
            flags = ["--use", "python:bot.py:answer"]
        case _:
            fragment, flags = complete_suite(fragment), []
    project.write("errorbar.yaml", fragment)
    result = project.run_cli("validate", *flags)
    assert result.code == 0, result.err


@pytest.mark.parametrize("text", _collect_code_blocks("json"))
def test_json_blocks_parse_as_objects(text):
    joined_objects = text.replace("}\n{", "},{")
    assert all(isinstance(value, dict) for value in json.loads(f"[{joined_objects}]"))


def test_documented_python_check_grades_documented_provider(project, referenced_files):
    check = {"type": "python", "function": "checks.py:cites", "config": {"at_least": 2}}
    cases = [{"id": city, "vars": {"city": city, "sources": ["sunny", "Oslo"]}} for city in ("Oslo", "Lima")]
    project.write_suite(providers=["python:bot.py:answer"], defaults={"assert": [check]}, tests=cases)
    assert {case["id"]: case["passed"] for case in project.run().variant["per_case"]} == {
        "Oslo": 1,
        "Lima": 0,
    }


def test_statistics_example_returns_documented_values():
    ((_, text),) = find_code_blocks("docs/methods.md", "python")
    *setup, last = text.splitlines()
    exec("\n".join(setup), names := {})
    result = eval(last, names)
    formatted = f"{result.estimate:.2f} ({result.low:.2f} to {result.high:.2f}), p = {result.p_value:.2f}"
    assert last.endswith(formatted.replace("-", "−"))


def test_every_page_with_python_blocks_is_tested():
    """Three pages are run here, and the others in tests/test_plugins.py, tests/plugin and tests/library."""
    run = ["checks", "providers", "methods", "plugins", "pytest", "python"]
    assert {page for page in PAGES if find_code_blocks(page, "python")} == {f"docs/{name}.md" for name in run}
