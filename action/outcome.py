"""Derive the gate's outcome from its exit code and report, and render an outcome with no verdict."""

import json
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

EXIT_BAD_INPUT = 2
EXIT_ERROR = 3

_EXIT_CODES = {"pass": {0}, "regression": {1}, "fail": {1}, "error": {EXIT_ERROR}, "inconclusive": {0, 4}}
_EXIT_CODE_SUMMARIES = {
    EXIT_BAD_INPUT: "errorbar rejected the suite, the flags or the baseline.",
    EXIT_ERROR: "errorbar had an internal error, could not write files, or could not use the team server.",
    130: "The run was interrupted.",
}
_TAIL_LINE_COUNT = 20
_MAX_LINE_LENGTH = 2000


@dataclass(frozen=True)
class GateOutcome:
    exit_code: int
    summary: str
    verdict: str = "error"
    run_file: Path | None = None
    """None when there is no report to publish."""
    log_text: str = ""
    link: str | None = None


def read_outcome(exit_code: int, report_file: Path, log_text: str) -> GateOutcome:
    """Return the report's verdict if `exit_code` agrees with it, and an error outcome otherwise."""
    try:
        report = json.loads(report_file.read_bytes())
    except OSError, ValueError:
        report = None
    if report and exit_code in _EXIT_CODES[report["verdict"]]:
        summary = " ".join(report["summary"].split())
        return GateOutcome(
            exit_code, summary, report["verdict"], Path(report["run"]["path"]), link=report["link"]
        )
    cause = _EXIT_CODE_SUMMARIES.get(
        exit_code, f"errorbar ended with exit code {exit_code} and no report to match."
    )
    # `--help` exits 0, as does a provider that exits the process. Neither is a verdict.
    return GateOutcome(EXIT_ERROR if exit_code in (0, 1, 4) else exit_code, cause, log_text=log_text)


def render_no_verdict_markdown(outcome: GateOutcome) -> str:
    return f"## 💥 ERROR: no verdict (exit {outcome.exit_code})\n\n{outcome.summary}\n"


def render_no_verdict_junit(outcome: GateOutcome) -> bytes:
    counts = {"name": "errorbar", "tests": "1", "failures": "0", "errors": "1", "skipped": "0"}
    root = Element("testsuites", counts)
    test = SubElement(SubElement(root, "testsuite", counts), "testcase", name="gate", classname="errorbar")
    SubElement(test, "error", message=outcome.summary)
    xml: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return xml


def render_log_tail(outcome: GateOutcome) -> str:
    """Render the last log lines as Markdown, for the job summary only.

    The runner masks secrets there, but not in a comment or an artifact.
    """
    # A long line is omitted instead of truncated, since a partial secret would not be masked.
    lines = [line for line in outcome.log_text.splitlines() if line.strip() and len(line) <= _MAX_LINE_LENGTH]
    block = "".join(f"    {line}\n" for line in lines[-_TAIL_LINE_COUNT:])
    return f"\nThe log ends:\n\n{block}" if block else ""
