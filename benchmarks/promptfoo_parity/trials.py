"""Normalize each tool's trials and requests for comparison."""

import json
import re
from pathlib import Path

from benchmarks.promptfoo_parity.mock import JUDGE_MODELS, normalize_request
from errorbar.store import read_details

HERE = Path(__file__).parent
CONFIGS = sorted(path for path in (HERE / "configs").iterdir() if path.is_dir())
EXPECTED = HERE / "expected.json"

# By the var `differs`: the outcome in promptfoo, and in errorbar.
DELIBERATE = {
    "empty answer": ("pass", "fail"),
    "outer whitespace": ("fail", "pass"),
    "check raises": ("fail", "error"),
    "judge unreadable": ("fail", "error"),
    "data is no template": ("fail", "pass"),
}


def build_environment(url):
    return {
        "MOCK": url,
        "MOCK_KEY": "key-for-the-mock",
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "key-for-openai",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "key-for-anthropic",
        "OLLAMA_BASE_URL": url,
    }


def list_requests(server):
    """Return the requests to the systems under test. Judge and embedder requests differ by tool."""
    sent = [normalize_request(request) for request in server.requests]
    return _sort_rows(item for item in sent if item.get("model") not in (*JUDGE_MODELS, "embedder"))


def read_errorbar_trials(directory):
    (run,) = (directory / ".errorbar" / "runs").rglob("*.jsonl")
    lines = list(read_details(run))
    variables = {line.id: line.vars for line in lines if not hasattr(line, "outcome")}
    # A later line for a trial replaces an earlier one.
    last = {(line.variant, line.case, line.index): line for line in lines if hasattr(line, "outcome")}
    return _sort_rows(
        _normalize_trial(
            line.variant.partition("/")[0],
            variables[line.case],
            _parse_messages(line.messages[0].content)
            if len(line.messages) == 1
            else [[part.role, part.content] for part in line.messages],
            line.output,
            line.outcome,
        )
        for line in last.values()
    )


def read_promptfoo_trials(results):
    return _sort_rows(
        _normalize_trial(
            row["provider"].get("label") or row["provider"]["id"],
            row["vars"],
            _parse_messages(row["prompt"]["raw"])
            if not re.search(r"\.(py|[mc]?[jt]s)\b", row["prompt"]["label"])
            else [],
            (row.get("response") or {}).get("output"),
            "pass" if row["success"] else "error" if row["failureReason"] == 2 else "fail",
        )
        for row in results["results"]["results"]
    )


def _parse_messages(prompt):
    if not prompt.startswith("["):
        return [["user", prompt]]
    return [[part["role"], part["content"]] for part in json.loads(prompt)]


def _normalize_trial(provider, variables, messages, output, outcome):
    if output is not None and not isinstance(output, str):
        output = json.dumps(output, separators=(",", ":"))
    if variables.get("transformed"):
        output = None  # promptfoo stores the output after a test's transform, and errorbar before it.
    trial = {
        "provider": provider.replace(":chat:", ":"),
        "prompt": messages,
        "output": output,
        "outcome": outcome,
    }
    return trial | {"case": variables.get("differs") or variables.get("case")}


def _sort_rows(rows):
    return sorted(rows, key=lambda row: json.dumps(row, sort_keys=True))
