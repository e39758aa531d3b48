"""Run the gate and publish its files and outputs. The Action's last step exits with its exit code."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

import workflow
from outcome import (
    EXIT_BAD_INPUT,
    GateOutcome,
    read_outcome,
    render_log_tail,
    render_no_verdict_junit,
    render_no_verdict_markdown,
)
from process import RenderError, render_report, run_errorbar

_RESERVED_FLAGS = ("--format", "--out", "--summary-md")


class ActionInputError(Exception):
    """An invalid Action input. The message is published, so it must not quote an input's value."""


class OutputFiles:
    """The output paths, in a new directory so that an earlier step's report cannot be published."""

    def __init__(self) -> None:
        output_directory = Path(tempfile.mkdtemp(prefix="errorbar-", dir=os.environ["RUNNER_TEMP"]))
        self.report = output_directory / "report.json"
        self.markdown = output_directory / "summary.md"
        self.junit = output_directory / "junit.xml"
        self.run = output_directory / "run.jsonl"

    def set_junit_path(self, path: Path) -> None:
        """Use `path` for the JUnit file, after deleting any old file and checking that it is writable."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.touch()
            path.unlink()
        except OSError as error:
            raise ActionInputError(f"The input junit-file cannot be written: {error.strerror}.") from None
        self.junit = path


def main() -> None:
    files = OutputFiles()
    try:
        outcome = _run_gate(files)
    except ActionInputError as error:
        outcome = GateOutcome(EXIT_BAD_INPUT, str(error))
    if outcome.run_file:
        _export_run(outcome.run_file, files)
    else:
        files.report.unlink(missing_ok=True)
        files.markdown.write_text(render_no_verdict_markdown(outcome), encoding="utf-8")
        files.junit.write_bytes(render_no_verdict_junit(outcome))
    workflow.add_to_summary(files.markdown.read_text(encoding="utf-8") + render_log_tail(outcome))
    if outcome.verdict != "pass":
        workflow.write_annotation(
            "error" if outcome.exit_code else "warning", f"{outcome.verdict}: {outcome.summary}"
        )
    paths = {"junit": files.junit, "report": files.report, "run": files.run, "markdown": files.markdown}
    workflow.set_outputs(
        {
            "verdict": outcome.verdict,
            "exit-code": outcome.exit_code,
            "summary": outcome.summary,
            "link": outcome.link,
        }
        | {f"{name}-file": path if path.exists() else None for name, path in paths.items()}
    )


def _run_gate(files: OutputFiles) -> GateOutcome:
    try:
        os.chdir(os.environ["INPUT_WORKING_DIRECTORY"] or ".")
    except OSError as error:
        raise ActionInputError(f"The input working-directory cannot be entered: {error.strerror}.") from None
    if junit := os.environ["INPUT_JUNIT_FILE"]:
        files.set_junit_path(Path(junit).resolve())
    suite, has_server = os.environ["INPUT_SUITE"], _configure_server()
    flags = _parse_extra_flags(os.environ["INPUT_ARGS"])
    against = _build_against_flags(os.environ["FETCHED_AGAINST"] or os.environ["INPUT_AGAINST"], has_server)
    if history_directory := os.environ["HISTORY_DIRECTORY"]:
        os.environ["ERRORBAR_HISTORY_DIR"] = history_directory
    overrides_against = any(flag.partition("=")[0] == "--against" for flag in flags)
    exit_code, log_text = run_errorbar(
        "run",
        *([suite] if suite else []),
        *([] if overrides_against else against),
        *(["--share"] if has_server and _parse_share_input(os.environ["INPUT_SHARE"]) else []),
        f"--out={files.report}",
        f"--summary-md={files.markdown}",
        # Last, so that a flag with a missing value cannot consume --against.
        *flags,
    )
    return read_outcome(exit_code, files.report, log_text)


def _configure_server() -> bool:
    """Export the server's URL and key to the environment. Return whether a server is configured."""
    url, key = (os.environ[f"INPUT_SERVER_{name}"].strip() for name in ("URL", "KEY"))
    if bool(url) != bool(key):
        raise ActionInputError(
            "Give both server-url and server-key, or neither. A pull request from a fork gets no secrets."
        )
    if url:
        os.environ.update(ERRORBAR_SERVER=url, ERRORBAR_API_KEY=key)
    return bool(url)


def _parse_share_input(value: str) -> bool:
    if value.lower() not in ("true", "false"):
        raise ActionInputError("The input share must be true or false.")
    return value.lower() == "true"


def _build_against_flags(reference: str, has_server: bool) -> list[str]:
    # A mistyped expression evaluates to an empty string, which must not disable the comparison.
    if not reference:
        raise ActionInputError("The input against is empty. Write 'git:main', 'baseline', a file, or 'none'.")
    if reference == "auto":
        reference = "server:baseline" if has_server else "baseline"
    return [] if reference == "none" else [f"--against={reference}"]


def _parse_extra_flags(text: str) -> list[str]:
    try:
        arguments = shlex.split(text)
    except ValueError as error:
        raise ActionInputError(f"The input args cannot be parsed: {error}.") from None
    for argument in arguments:
        if (flag := argument.partition("=")[0]) in _RESERVED_FLAGS:
            raise ActionInputError(
                f"The input args cannot contain {flag}. Use the files in the Action's outputs."
            )
    return arguments


def _export_run(run_file: Path, files: OutputFiles) -> None:
    try:
        # A copy, since upload-artifact excludes hidden directories such as `.errorbar`.
        shutil.copyfile(run_file, files.run)
        files.junit.write_bytes(render_report(files.run, "junit"))
    except (OSError, RenderError) as error:
        workflow.write_annotation("warning", f"There is no JUnit file: {error}")


if __name__ == "__main__":
    main()
