"""Adapters that configure each tool for the workload and parse its pass count."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

from benchmarks.mock import FAILING_KEYWORD
from benchmarks.overhead import generate_addition_questions, write_suite

PROGRAMS = Path(__file__).parent / "programs"
FAILURE_INTERVAL = 10


def generate_questions(cases):
    return [
        text if n % FAILURE_INTERVAL else f"A {FAILING_KEYWORD}. {text}"
        for n, text in enumerate(generate_addition_questions(cases))
    ]


def count_expected_passes(cases):
    return sum(FAILING_KEYWORD not in question for question in generate_questions(cases))


class BenchmarkedTool:
    """A tool that runs in a directory with `cases.csv` and a separate home directory."""

    is_peer = True
    has_cache = False
    exit_codes = (0,)
    location_option = None
    """The flag that says where it is installed."""

    def __init__(self, location=None):
        self.location = location

    def prepare_command(self, directory, url, workload):
        """Write the tool's input files into `directory`, and return its command line."""
        raise NotImplementedError

    def build_environment(self, directory):
        # Nothing else is inherited, so no key, proxy or PYTHONDONTWRITEBYTECODE reaches a side.
        return {"PATH": os.environ["PATH"], "HOME": str(directory / "home"), "LANG": "C.UTF-8"}

    def count_passes(self, directory, printed):
        return int(re.findall(r"([\d,]+) passed", printed)[-1].replace(",", ""))


class ErrorbarTool(BenchmarkedTool):
    is_peer, has_cache, exit_codes = False, True, (0, 1)
    inline = False

    def prepare_command(self, directory, url, workload):
        write_suite(directory, url, generate_questions(workload.cases), self.inline)
        return [sys.executable, "-m", "errorbar", "run", "-j", str(workload.concurrency)]


class ErrorbarInlineTool(ErrorbarTool):
    inline = True


class BareClient(BenchmarkedTool):
    is_peer = False

    def prepare_command(self, directory, url, workload):
        return [sys.executable, PROGRAMS / "bare.py", url, str(workload.concurrency)]


class PydanticEvalsTool(BenchmarkedTool):
    location_option = "peers_python"

    def prepare_command(self, directory, url, workload):
        return [self.location, PROGRAMS / "with_pydantic_evals.py", url, str(workload.concurrency)]


class InspectTool(BenchmarkedTool):
    has_cache, location_option = True, "peers_python"

    def prepare_command(self, directory, url, workload):
        shutil.copy(PROGRAMS / "with_inspect.py", directory)
        return [
            *(self.location, "-m", "inspect_ai", "eval", "with_inspect.py", "--display", "none"),
            *("--model", "openai-api/mock/mock", "--model-base-url", url),
            *("--max-connections", str(workload.concurrency)),
            # Its cache is off unless asked for, so it pays for one only where it gains.
            *(["--cache"] if workload.cached else []),
        ]

    def build_environment(self, directory):
        return super().build_environment(directory) | {
            "MOCK_API_KEY": "none",
            "INSPECT_CACHE_DIR": str(directory / "cache"),
        }

    def count_passes(self, directory, printed):
        log = max((directory / "logs").iterdir(), key=lambda path: path.stat().st_mtime)
        dump = [self.location, "-m", "inspect_ai", "log", "dump", "--header-only", log]
        results = json.loads(subprocess.check_output(dump, env=self.build_environment(directory)))["results"]
        fractions = [score["metrics"]["accuracy"]["value"] for score in results["scores"]]
        return round(min(fractions) * results["completed_samples"])


class PromptfooTool(BenchmarkedTool):
    has_cache, exit_codes, location_option = True, (0, 100), "promptfoo"

    def prepare_command(self, directory, url, workload):
        config = {
            "providers": [{"id": "openai:chat:mock", "config": {"apiBaseUrl": url, "apiKey": "none"}}],
            "prompts": ["Answer briefly: {{ question }}"],
            "defaultTest": {
                "assert": [{"type": "contains", "value": "answer"}, {"type": "regex", "value": "[0-9]+"}]
            },
            "tests": "file://cases.csv",
        }
        (directory / "promptfooconfig.json").write_text(json.dumps(config))
        return [self.location, "eval", "-j", str(workload.concurrency), "--no-table", "--no-progress-bar"]

    def build_environment(self, directory):
        return super().build_environment(directory) | {
            "PROMPTFOO_DISABLE_TELEMETRY": "1",
            "PROMPTFOO_DISABLE_UPDATE": "1",
            "PROMPTFOO_CACHE_PATH": str(directory / "cache"),
            "NODE_COMPILE_CACHE": str(directory.parent / "node-bytecode"),
            "NO_COLOR": "1",
        }

    def count_passes(self, directory, printed):
        # Its printed summary can be missing after a large run.
        newest = "SELECT id FROM evals ORDER BY created_at DESC LIMIT 1"
        with contextlib.closing(sqlite3.connect(directory / "home/.promptfoo/promptfoo.db")) as database:
            results = database.execute(f"SELECT sum(success) FROM eval_results WHERE eval_id = ({newest})")
            return results.fetchone()[0]


TOOLS = {
    "errorbar": ErrorbarTool,
    "errorbar-inline": ErrorbarInlineTool,
    "promptfoo": PromptfooTool,
    "inspect": InspectTool,
    "pydantic-evals": PydanticEvalsTool,
    "bare": BareClient,
}
