import os
import subprocess
import sys

import pytest

SUITE = """\
suite: s
providers: [{{type: python, function: '{function}'}}]
tests: [{{id: a, vars: {{q: x}}, assert: [{{type: equals, value: good}}]}}]
"""


def write_layout(project, prefix="", reply="good", function="bot.py:answer", bot=None):
    project.write(f"{prefix}app/agent.py", f"def answer(request):\n    return {reply!r}\n")
    project.write(f"{prefix}evals/bot.py", bot or "from app.agent import answer\n")
    project.write(f"{prefix}evals/errorbar.yaml", SUITE.format(function=function))


def run_python(*arguments, directory):
    return subprocess.run([sys.executable, "-P", *arguments], cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize("function", ["bot.py:answer", "app.agent:answer"])
def test_suite_imports_a_package_beside_its_directory(project, function):
    write_layout(project, function=function)
    result = run_python("-m", "errorbar", "validate", "evals", directory=project.directory)
    assert result.returncode == 0, result.stderr


def test_base_imports_its_own_package_from_any_working_directory(project):
    write_layout(project, "backend/")
    project.commit()
    write_layout(project, "backend/", reply="broken")
    evals = project.directory / "backend/evals"
    result = run_python("-m", "errorbar", "run", "--against", "git:HEAD", directory=evals)
    assert (result.returncode, result.stdout.split()[0]) == (1, "REGRESSION"), result.stderr


def test_parent_module_does_not_shadow_the_standard_library(project):
    write_layout(project, bot="from colorsys import hls_to_rgb\nfrom app.agent import answer\n")
    project.write("colorsys.py", "")
    assert run_python("-m", "errorbar", "run", "evals", directory=project.directory).returncode == 0


def test_directory_does_not_satisfy_the_optional_import_of_a_library(project, monkeypatch):
    library = "try:\n    import deployment\nexcept ImportError:\n    deployment = None\n"
    project.write(".venv/site-packages/library.py", library)
    project.write("deployment/start.py", "")
    bot = "import library\nfrom app.agent import answer\nassert library.deployment is None\n"
    write_layout(project, bot=bot)
    monkeypatch.setenv("PYTHONPATH", str(project.directory / ".venv/site-packages"), prepend=os.pathsep)
    result = run_python("-m", "errorbar", "run", "evals", directory=project.directory)
    assert result.returncode == 0, result.stderr


def test_package_of_an_earlier_suite_is_not_used_in_place_of_a_parents(project):
    write_layout(project, "old/")
    (project.directory / "old/app").rename(project.directory / "old/evals/app")
    write_layout(project, "new/", reply="broken")
    code = "import errorbar; errorbar.run('old/evals'); errorbar.run('new/evals')"
    assert "'app' was already imported from" in run_python("-c", code, directory=project.directory).stderr


def test_two_projects_in_one_process_each_import_their_own_package(project):
    write_layout(project, "old/")
    write_layout(project, "new/", reply="broken")
    code = "import errorbar; print([errorbar.run(f'{n}/evals').verdict for n in ('old', 'new', 'old')])"
    result = run_python("-c", code, directory=project.directory)
    assert result.stdout == "['pass', 'fail', 'pass']\n", result.stderr
