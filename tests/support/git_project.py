"""A git repository with a scripted system, for tests of `--against git:REF`."""

import json
import subprocess
from pathlib import Path

# Each case follows its script: P passes, F fails, E raises. The last letter repeats.
# The call log and the overrides are outside the repository, so they are not part of the system.
_BOT = """
import json, pathlib
from errorbar import Response

HERE, EXTERNAL = pathlib.Path(__file__).parent, pathlib.Path({external!r})

def answer(request):
    key, scripts = request.vars["key"], json.loads((HERE / "scripts.json").read_text())
    script = json.loads((EXTERNAL / "overrides.json").read_text()).get(key) or scripts.get(key, "E")
    with open(EXTERNAL / "calls.log", "a") as log:
        log.write(f"{{key}} {{request.trial}}\\n")
    step = script[min(request.trial, len(script) - 1)]
    if step == "E":
        raise RuntimeError("the bot broke")
    return Response("wrong" if step == "F" else "yes indeed", cost_usd=0.01)
"""


class GitProject:
    def __init__(self, project, external_directory: Path):
        self.project, self._external_directory = project, external_directory
        self.override_scripts({})

    def write_system(self, scripts):
        self.project.write("bot.py", _BOT.format(external=str(self._external_directory)))
        self.project.write("scripts.json", scripts)

    def write_suite(self, cases, **keys):
        """Write a suite of `cases`, each an id or a mapping with an id."""
        tests = [{"id": case} if isinstance(case, str) else case for case in cases]
        defaults = {
            "suite": "s",
            "providers": [{"id": "bot", "type": "python", "function": "bot.py:answer"}],
            "defaults": {"assert": [{"type": "contains", "value": "yes"}]},
            "tests": [{"vars": {"key": test["id"]}} | test for test in tests],
        }
        self.project.write_suite(**defaults | keys)

    def create_main(self, scripts, cases=None, **keys):
        """Commit a system and its suite on `main`, and check out a new branch."""
        self.write_system(scripts)
        self.write_suite(cases or scripts, **keys)
        self.run_git("init", "-b", "main")
        self.commit()
        self.run_git("checkout", "-b", "change")

    def override_scripts(self, scripts):
        """Change the behavior of both sides, as an update of a model does."""
        (self._external_directory / "overrides.json").write_text(json.dumps(scripts))

    def run_git(self, *arguments):
        settings = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
        process = subprocess.run(["git", *settings, *arguments], check=True, capture_output=True, text=True)
        return process.stdout.strip()

    def commit(self):
        self.run_git("add", ".")
        self.run_git("commit", "-m", "next")

    def merge_into_main(self):
        self.commit()
        self.run_git("branch", "-f", "main", "HEAD")

    def run_gate(self, *arguments):
        return self.project.run("--against", "git:main", *arguments)

    def pop_calls(self):
        log = self._external_directory / "calls.log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines
