"""A temporary project directory in which tests run the real CLI."""

import json
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from errorbar.cli import invoke_cli

REAL_DATA = Path(__file__).parents[3] / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA.is_dir(), reason="the public datasets are not on this machine"
)

# Each case follows its script: P passes, F fails, E raises. The last letter repeats.
_SCRIPTED_BOT = """
import json, pathlib

HERE = pathlib.Path(__file__).parent
SCRIPTS = {}

def answer(request):
    text = (HERE / "scripts.json").read_text()
    script = (SCRIPTS.get(text) or SCRIPTS.setdefault(text, json.loads(text)))[request.vars["key"]]
    with open(HERE / "calls.log", "a") as log:
        log.write(f"{request.vars['key']} {request.trial}\\n")
    step = script[min(request.trial, len(script) - 1)]
    if step == "E":
        raise RuntimeError("the bot broke")
    return {"P": "yes", "Q": "yes indeed", "F": "no"}[step]
"""


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def variant(self):
        (only,) = self.json["variants"]
        return only

    @property
    def comparison(self):
        (only,) = self.json["comparisons"]
        return only

    @property
    def id(self):
        return self.json["run"]["id"]


class Project:
    def __init__(self, directory, capfd):
        self.directory = directory
        self._capfd = capfd

    def write(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, str):
            path.write_text(textwrap.dedent(content).removeprefix("\n"), encoding="utf-8")
        elif name.endswith(".json"):
            path.write_text(json.dumps(content))
        elif name.endswith(".jsonl"):
            path.write_text("".join(json.dumps(row) + "\n" for row in content))
        else:
            path.write_text(yaml.dump(content, Dumper=_QuotingDumper, sort_keys=False))
        return path

    def write_suite(self, **keys):
        return self.write("errorbar.yaml", keys)

    def write_echo_suite(self, **keys):
        """Write a suite whose provider returns its prompt."""
        self.write("echo.py", "def answer(request):\n    return request.prompt\n")
        return self.write_suite(**{"providers": ["python:echo.py:answer"]} | keys)

    def write_model_suite(self, server, cases=1, provider=(), **keys):
        """Write a suite that sends the prompts q0, q1, ... to the mock `server` and expects "yes"."""
        settings = {"id": "m", "type": "openai", "model": "a", "base_url": server.url} | dict(provider)
        tests = [{"id": f"q{n}", "vars": {"q": f"q{n}"}} for n in range(cases)]
        checks = {"assert": [{"type": "contains", "value": "yes"}]}
        return self.write_suite(
            **{"providers": [settings], "prompts": ["{{ q }}"], "defaults": checks, "tests": tests} | keys
        )

    def write_scripted_suite(self, scripts, provider=(), **keys):
        """Write a suite with one case for each entry of `scripts`, such as {"refund": "PPF"}."""
        self.write("bot.py", _SCRIPTED_BOT)
        self.write("scripts.json", scripts)
        settings = {"id": "bot", "type": "python", "function": "bot.py:answer"} | dict(provider)
        tests = [{"id": name, "vars": {"key": name}} for name in scripts]
        checks = {"assert": [{"type": "contains", "value": "yes"}]}
        return self.write_suite(
            **{"suite": "s", "providers": [settings], "defaults": checks, "tests": tests} | keys
        )

    @property
    def calls(self):
        """The scripted provider's calls, as "case trial". Reading this property clears the log."""
        log = self.directory / "calls.log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines

    def run_cli(self, *arguments):
        self._capfd.readouterr()
        code = invoke_cli([str(argument) for argument in arguments])
        return CliResult(code, *self._capfd.readouterr())

    def run_json(self, *arguments):
        result = self.run_cli(*arguments, "--format", "json")
        assert result.out, result.err
        return result

    def run(self, *arguments):
        return self.run_json("run", *arguments)

    def run_expecting_input_error(self, *arguments):
        """Run the CLI, assert exit code 2 and no traceback, and return stderr."""
        result = self.run_cli(*(arguments or ["run"]))
        assert result.code == 2, result
        assert "Traceback" not in result.err
        return result.err

    def read_trials(self, case, run="latest"):
        return self.run_json("show", run, case).json["trials"]

    def spawn(self, *arguments):
        command = [sys.executable, "-m", "errorbar", *map(str, arguments)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=self.directory
        )

    def commit(self):
        """Commit the project and return the commit hash.

        `scripts.json` is ignored by git, to simulate a model that changes with no change in the code.
        """
        self.write(".gitignore", "calls.log\nscripts.json\n")
        git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
        for command in (
            ["init", "-b", "trunk"],
            ["add", "."],
            ["commit", "-m", "next"],
            ["rev-parse", "HEAD"],
        ):
            process = subprocess.run([*git, *command], check=True, capture_output=True, text=True)
        return process.stdout.strip()

    def read_stored_bytes(self):
        return b"".join(
            path.read_bytes() for path in (self.directory / ".errorbar").rglob("*") if path.is_file()
        )


class _QuotingDumper(yaml.SafeDumper):
    """A YAML dumper that quotes every string, so that "30" is loaded as a string."""


_QuotingDumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"condition was not met within {timeout_s} s"
        time.sleep(0.005)


def make_scripts(count, script, prefix="c"):
    """Return `count` case ids that start with `prefix`, each mapped to `script`."""
    return {f"{prefix}{n}": script for n in range(count)}
