"""The commands that grade production traces and turn them into cases."""

from pathlib import Path
from typing import Any

import click

from errorbar.cli import flags as shared
from errorbar.cli.output import EXIT_INTERRUPTED, ReportWriter, redirect_stdout_to_stderr, write_stdout
from errorbar.cli.running import run_suite
lazy from errorbar.analysis.formatting import format_count
lazy from errorbar.cli.progress import ProgressDisplay
lazy from errorbar.operations.traces import cases, grading
lazy from errorbar.parsing.location import format_path

_RUN_OPTION_NAMES = (
    *("grader", "embedder", "max_cost", "requests_per_minute", "concurrency", "no_cache"),
    *("alpha", "error_budget", "min_pass_rate", "allow_inconclusive"),
)

_suite_option = click.option(
    "--suite", type=click.Path(exists=True, path_type=Path), help="The suite. Default: errorbar.yaml."
)
_input_var_option = click.option(
    "--input-var",
    metavar="NAME",
    help="The var that holds the user's message. Default: inferred from the suite.",
)


@click.group("traces")
def traces_group() -> None:
    """Grade OpenTelemetry traces from production, and turn them into cases."""


@traces_group.command(
    "grade", params=[option for option in run_suite.params if option.name in _RUN_OPTION_NAMES]
)
@click.argument("files", nargs=-1, required=True)
@_suite_option
@click.option(
    "--against", multiple=True, metavar="FILE", help="Compare with these earlier traces. May be repeated."
)
@click.option(
    "--split-at", metavar="TIME", help="Compare the traces from this ISO 8601 time on with those before."
)
@click.option(
    "--cluster",
    metavar="ATTRIBUTE",
    help="The span attribute that links traces. Default: the conversation and user ids.",
)
@_input_var_option
@shared.output_flags
def grade_traces(files: tuple[str, ...], suite: Path | None, **flags: Any) -> int:
    """Grade the traces in OTLP JSON FILES with the checks under the suite's `defaults`."""
    output, progress = ReportWriter(flags), ProgressDisplay()
    keywords = {name: flags.pop(name) for name in ("against", "split_at", "cluster", "input_var")}
    options = shared.parse_run_options(flags)
    with redirect_stdout_to_stderr(), progress.activate():
        report = grading.grade_traces(files, suite, options, monitor=progress, **keywords)
    output.write(report)
    return EXIT_INTERRUPTED if progress.interrupted else report.exit_code


@traces_group.command("cases")
@click.argument("sources", nargs=-1)
@_suite_option
@click.option(
    "--id", "ids", multiple=True, metavar="ID", help="Only the trace with this id or prefix. May be repeated."
)
@click.option("--all", "include_passed", is_flag=True, help="Every trace of the run, not only its failures.")
@_input_var_option
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to append to. Default: trace-cases.jsonl beside the suite.",
)
def add_trace_cases(sources: tuple[str, ...], suite: Path | None, **flags: Any) -> None:
    """Turn the failures of a graded run, or the traces in OTLP JSON files, into cases.

    SOURCES defaults to the latest run of 'traces grade'.
    """
    with redirect_stdout_to_stderr():
        added = cases.add_trace_cases(sources, suite, **flags)
    lines = [f"Added {format_count(len(added.ids), 'case')} to {format_path(added.path)}."]
    if added.duplicate_count:
        lines.append(f"Dropped {format_count(added.duplicate_count, 'duplicate')}.")
    if added.unusable_count:
        lines.append(
            f"Left out {format_count(added.unusable_count, 'trace')} with no input that fits the suite."
        )
    if added.redacted_count:
        lines.append(f"Redacted secrets in {format_count(added.redacted_count, 'case')}.")
    if added.load_error:
        lines.append(f"Complete the cases before the suite loads them: {added.load_error}")
    if added.ids:
        lines.append("Read them for personal data before you commit them.")
        if added.reference:
            lines.append(f"To run them, add this under 'tests' in the suite: - {added.reference}")
    write_stdout("\n".join(lines) + "\n")


COMMANDS = (traces_group,)
