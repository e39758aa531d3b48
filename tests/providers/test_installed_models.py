"""A user's own pydantic model is data, even when it is installed in site-packages."""

import json
import sys
import uuid

import pytest

SOURCE = """import pydantic
class TicketModel(pydantic.BaseModel):
    queue: str
def answer(request):
    return TicketModel(queue="billing")
"""
TESTS = [{"id": "a", "vars": {"input": "q"}, "assert": [{"type": "equals", "value": {"queue": "billing"}}]}]


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    name = f"app_{uuid.uuid4().hex}"

    def install_distribution(url=None, installer="pip"):
        directory = tmp_path / "site-packages"
        dist_info = directory / f"{name}-1.dist-info"
        dist_info.mkdir(parents=True)
        (directory / f"{name}.py").write_text(SOURCE)
        (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (dist_info / "top_level.txt").write_text(name)
        (dist_info / "INSTALLER").write_text(installer)
        if url:
            (dist_info / "direct_url.json").write_text(json.dumps({"url": url, "dir_info": {}}))
        monkeypatch.syspath_prepend(directory)
        return name

    yield install_distribution
    sys.modules.pop(name, None)


def test_model_in_the_package_of_the_function_is_graded(project, install_package):
    project.write_suite(providers=[f"python:{install_package()}:answer"], tests=TESTS)
    project.run_cli("run")
    assert project.read_trials("a")[0]["outcome"] == "pass"


@pytest.mark.parametrize(
    ("url", "installer", "expected"),
    [("file:///app", "pip", "pass"), (None, "pip", "error"), ("file:///build", "conda", "error")],
)
def test_model_in_another_package_is_graded_if_installed_from_a_path(
    project, install_package, url, installer, expected
):
    name = install_package(url, installer)
    project.write("bot.py", f"import {name}\ndef answer(r):\n    return {{'output': {name}.answer(r)}}\n")
    project.write_suite(providers=["python:bot.py:answer"], tests=TESTS)
    project.run_cli("run")
    assert project.read_trials("a")[0]["outcome"] == expected
