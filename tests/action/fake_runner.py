"""Execute the steps of action.yml, except the install step, as the Actions runner would."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}
TOKEN = "the-workflow-token"
PULL_REQUEST = {"pull_request": {"number": 7, "head": {"sha": "4f2a91c" + "0" * 33}}}


@dataclass
class JobResult:
    exit_code: int = 0
    log: str = ""
    summary: str = ""
    outputs: dict = field(default_factory=dict)
    context: dict = field(default_factory=dict)
    """The value of each expression, such as `steps.gate.outputs.verdict`."""

    @property
    def commands(self):
        """The (name, text) of each workflow command that the runner would execute."""
        executed, resume_token = [], None
        for line in re.split(r"[\r\n]", self.log):
            match = re.match(r"\s*::([\w-]+).*?::(.*)", line) or re.search(r"##\[([\w-]+).*?\](.*)", line)
            if not match:
                continue
            if resume_token:
                resume_token = None if match[1] == resume_token else resume_token
            elif match[1] == "stop-commands":
                resume_token = match[2]
            else:
                executed.append(match.groups())
        assert resume_token is None, "commands were left stopped"
        return executed


class FakeActionsRunner:
    def __init__(self, workspace, temp_directory, api_url):
        self.workspace = workspace
        self.temp_directory = temp_directory
        self.api_url = api_url
        self.event = PULL_REQUEST
        self.variables = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REF": "refs/pull/7/merge"}
        self.cache_entries = []
        """The (ref, key, directory) of each saved cache, oldest first."""

    def run(self, **inputs):
        return self.run_steps([name for name in STEPS if name != "install"], {}, **inputs)

    def run_steps(self, names, gate_outputs, initial_context=(), **inputs):
        input_values = {name.replace("_", "-"): str(value) for name, value in inputs.items()}
        assert input_values.keys() <= ACTION["inputs"].keys()
        context = {"github.token": TOKEN} | {f"steps.gate.outputs.{k}": v for k, v in gate_outputs.items()}
        context.update(initial_context)
        for name, spec in ACTION["inputs"].items():
            context[f"inputs.{name}"] = input_values.get(
                name, _evaluate_expressions(spec["default"], context)
            )
        job = JobResult()
        for step in map(STEPS.get, names):
            if job.exit_code == 0 and _evaluate_expressions(step.get("if", "true"), context) == "true":
                self._execute_step(step, context, job)
        job.context = context
        job.outputs = {
            name: _evaluate_expressions(spec["value"], context) for name, spec in ACTION["outputs"].items()
        }
        return job

    def _execute_cache_step(self, step, context):
        """Save or restore as actions/cache does: the job's ref is searched first, then the default branch."""
        inputs = {name: _evaluate_expressions(value, context) for name, value in step["with"].items()}
        job_ref = self.variables["GITHUB_REF"]
        if step["uses"].startswith("actions/cache/save@"):
            assert (job_ref, inputs["key"]) not in [entry[:2] for entry in self.cache_entries]
            directory = tempfile.mkdtemp(dir=self.temp_directory)
            shutil.copytree(inputs["path"], directory, dirs_exist_ok=True)
            self.cache_entries.append((job_ref, inputs["key"], directory))
            return
        assert step["uses"].startswith("actions/cache/restore@")
        for scope in (job_ref, "refs/heads/main"):
            for prefix in (inputs["key"], *inputs["restore-keys"].splitlines()):
                for ref, key, directory in reversed(self.cache_entries):
                    if ref == scope and key.startswith(prefix):
                        shutil.copytree(directory, inputs["path"], dirs_exist_ok=True)
                        return

    def _execute_step(self, step, context, job):
        if "uses" in step:
            self._execute_cache_step(step, context)
            return
        assert step.keys() <= {"id", "name", "if", "continue-on-error", "shell", "env", "run"}
        assert step["shell"] == "bash"
        step_directory = Path(tempfile.mkdtemp(dir=self.temp_directory))
        files = {"GITHUB_OUTPUT": "", "GITHUB_STEP_SUMMARY": "", "GITHUB_EVENT_PATH": json.dumps(self.event)}
        for name, text in (files | {"script": step["run"]}).items():
            (step_directory / name).write_text(text)
        environment = {
            **os.environ,
            **{name: str(step_directory / name) for name in files},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_API_URL": self.api_url,
            "GITHUB_SERVER_URL": "https://git.example",
            "GITHUB_REPOSITORY": "acme/bot",
            "GITHUB_RUN_ID": "42",
            "RUNNER_TEMP": str(self.temp_directory),
            **self.variables,
            **{name: _evaluate_expressions(value, context) for name, value in step.get("env", {}).items()},
        }
        command = ["bash", "--noprofile", "--norc", "-e", "-o", "pipefail", step_directory / "script"]
        result = subprocess.run(
            command, cwd=self.workspace, env=environment, capture_output=True, timeout=120
        )
        # The runner does not preserve the order of the two streams, so stderr would bypass stop-commands.
        assert not result.stderr, result.stderr.decode()
        job.exit_code = 0 if step.get("continue-on-error") else result.returncode
        job.log += result.stdout.decode()
        job.summary += (step_directory / "GITHUB_STEP_SUMMARY").read_text()
        for name, value in _parse_outputs((step_directory / "GITHUB_OUTPUT").read_text()):
            context[f"steps.{step['id']}.outputs.{name}"] = value


def _evaluate_expressions(text, context):
    def evaluate_match(match):
        name, literal = re.fullmatch(r"([\w.-]+)(?: != '(\w*)')?", match[1]).groups()
        actual = context.get(name, "") if name.startswith("steps.") else context[name]
        return actual if literal is None else json.dumps(actual.lower() != literal)

    return re.sub(r"\$\{\{ (.*?) \}\}", evaluate_match, text)


def _parse_outputs(text):
    lines = iter(text.split("\n"))
    for line in filter(None, lines):
        name, sign, rest = re.fullmatch(r"(.+?)(=|<<)(.*)", line).groups()
        yield name, rest if sign == "=" else "\n".join(iter(lines.__next__, rest))
