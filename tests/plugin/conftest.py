import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

import errorbar

# Each case follows its script: P passes, F fails, E raises, S skips, K kills, I interrupts.
_SYSTEM = """
import json, os, pathlib, pytest

HERE = pathlib.Path(__file__).parent
SCRIPTS = json.loads((HERE / "scripts.json").read_text())

def answer(key, index):
    with open(HERE / "calls.log", "a") as log:
        log.write(f"{key} {index}\\n")
    step = SCRIPTS[key][min(index, len(SCRIPTS[key]) - 1)]
    if step == "E":
        raise RuntimeError("the bot broke")
    if step == "S":
        pytest.skip("no key")
    if step == "K":
        os._exit(0)
    if step == "I":
        raise KeyboardInterrupt
    return "yes" if step == "P" else "no"
"""
_TESTS = """
import pytest, system

@pytest.mark.errorbar({marker})
@pytest.mark.parametrize("key", list(system.SCRIPTS))
def test_bot(key, errorbar_trial):
    errorbar_trial.output = system.answer(key, errorbar_trial.index)
    assert errorbar_trial.output == "yes"
"""


@dataclass
class PytestResult:
    exit_code: int
    output: str


class PytestProject:
    """A test project in which pytest runs with the plugin."""

    def __init__(self, project, capfd):
        self.project = project
        self.write = project.write
        self._capfd = capfd
        self.write("pytest.ini", "[pytest]\n")

    def write_scripted_tests(self, scripts, marker=""):
        self.write("system.py", _SYSTEM)
        self.write("scripts.json", json.dumps(scripts))
        self.write("test_bot.py", _TESTS.format(marker=marker))

    def run(self, *arguments):
        self._capfd.readouterr()
        original_modules, path = set(sys.modules), list(sys.path)
        try:
            code = pytest.main(["-p", "errorbar", *arguments])
        finally:
            sys.path[:] = path
            for name in set(sys.modules) - original_modules:
                if str(self.project.directory) in str(vars(sys.modules[name]).get("__file__")):
                    del sys.modules[name]
        return PytestResult(code, "".join(self._capfd.readouterr()))

    def spawn(self, *arguments):
        command = [sys.executable, "-m", "pytest", "-p", "errorbar", "-p", "xdist", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        return PytestResult(result.returncode, result.stdout + result.stderr)

    @property
    def report(self):
        return errorbar.report("latest")

    @property
    def outcome_counts(self):
        (variant,) = self.report.variants
        return variant.passed, variant.failed, variant.errored


@pytest.fixture
def session(project, capfd, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return PytestProject(project, capfd)
