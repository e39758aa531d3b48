import json

import pytest

_BOT = """
import pathlib

def answer(request):
    with open(pathlib.Path(__file__).parent / "calls.log", "a") as log:
        log.write(request.vars["q"] + "\\n")
    return "yes"
"""


class SplitSuite:
    """A suite with splits, whose cases send their id. Each `prompt` is a distinct holdout candidate."""

    def __init__(self, project):
        self.project = project
        self.file = project.directory / "errorbar.ledger.json"
        project.write("bot.py", _BOT)

    def write(self, cases=None, prompt="a", **keys):
        cases = cases or {"d": "dev", "v": "validation", "h": "holdout"}
        tests = [
            {"id": name, "vars": {"q": f"ask {name}"}}
            | (settings if isinstance(settings, dict) else {"split": settings})
            for name, settings in cases.items()
        ]
        suite = {
            "suite": "s",
            "providers": [{"id": "bot", "type": "python", "function": "bot.py:answer"}],
            "prompts": [prompt + " {{ q }}"],
            "defaults": {"assert": [{"type": "contains", "value": "yes"}]},
            "tests": tests,
        }
        self.project.write_suite(**suite | keys)

    def run_and_list_cases(self, *flags):
        self.project.run(*flags)
        return sorted({call.removeprefix("ask ") for call in self.project.calls})

    def read_run_lines(self, kind):
        newest = max((self.project.directory / ".errorbar" / "runs").iterdir())
        return [line for line in map(json.loads, newest.read_text().splitlines()) if line["kind"] == kind]

    def run_holdout(self, *flags):
        """Run the holdout split, and return the header's `holdout_spent`."""
        self.project.run("--split", "holdout", *flags)
        return self.read_run_lines("run")[0].get("holdout_spent", False)

    def run_holdout_expecting_error(self, *flags):
        self.project.calls  # noqa: B018 (reading the property clears the log)
        message = self.project.run_expecting_input_error("run", "--split", "holdout", *flags)
        assert self.project.calls == []
        return message

    def accept_changes(self):
        return self.project.run_json("splits", "freeze", "--accept-changes").json


@pytest.fixture
def splits(project):
    return SplitSuite(project)
