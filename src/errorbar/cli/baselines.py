"""The commands that record and manage a baseline."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from errorbar.cli import flags as shared
from errorbar.cli import server
from errorbar.cli.output import EXIT_INTERRUPTED, redirect_stdout_to_stderr, write_stdout
lazy from errorbar import operations, reports
lazy from errorbar.analysis.replacement import UnacceptedChangeError, format_change
lazy from errorbar.cli.progress import ProgressDisplay
lazy from errorbar.operations.resuming import FINAL_ERRORS_ADVICE, has_final_errors
lazy from errorbar.operations.sharing import (
    PinnedBaseline,
    get_pinned_baseline,
    pin_baseline,
    share_run,
    unpin_baseline,
)
lazy from errorbar.records.report import EXIT_CODES, BaselineSummary, Report
lazy from errorbar.reports import format_single_line

_out_option = click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: SUITE.baseline.json, in the suite's directory.",
)
_accept_noise_option = click.option(
    "--accept-noise",
    is_flag=True,
    help="Pool runs that differ significantly, as when a provider's quality varies over time.",
)
_accept_option = click.option(
    "--accept", is_flag=True, help="Replace the baseline despite a significant drop or fewer trials."
)


@click.group("baseline")
def baseline_group() -> None:
    """Record the outcomes that later runs are compared with."""


@baseline_group.command("record")
@shared.suite_argument
@click.option("--repeat", "--repetitions", type=int, metavar="N", help="Trials of each case. Default: 10.")
@click.option("--update", is_flag=True, help="Regrade edited checks, run new cases, and delete removed ones.")
@click.option(
    "--accept",
    "--accept-failing",
    is_flag=True,
    help="Write the baseline although it is significantly worse than the old one, or has fewer trials.",
)
@click.option("--deepen", is_flag=True, help="Add trials to the existing baseline of the same system.")
@_accept_noise_option
@_out_option
@shared.split_flags
@shared.system_flags
@shared.scheduler_option
@click.option(
    "--resume", is_flag=True, help="Finish the last recording, and retry its infrastructure errors."
)
@shared.listing_format_option
@server.share_flags
def record_baseline(
    suite: Path | None,
    update: bool,
    deepen: bool,
    accept: bool,
    accept_noise: bool,
    out: Path | None,
    resume: bool,
    share: bool,
    output_format: str,
    **flags: Any,
) -> int:
    """Run a suite with enough trials to gate on, and write its baseline. Commit that file."""
    if update and deepen:
        raise click.UsageError("Choose one of --update and --deepen. --deepen also includes new cases.")
    if share and update:
        raise click.UsageError("--update runs only some cases, and the team server's baseline needs all.")
    options, progress = shared.parse_run_options(flags), ProgressDisplay()
    server.validate_share_flag(share)
    with _exit_if_unaccepted(output_format), redirect_stdout_to_stderr(), progress.activate():
        result = operations.record_baseline(
            suite,
            options,
            mode="update" if update else "deepen" if deepen else "replace",
            out=out,
            accept=accept,
            accept_noise=accept_noise,
            resume=resume,
            monitor=progress,
        )
    if not isinstance(result, Report):
        _print_baseline(result, output_format)
        return _share_recording(result.runs[-1].run, suite, accept) if share else 0
    write_stdout(reports.render_report(result, output_format))
    command = shlex.join(
        [
            "errorbar",
            "baseline",
            "record",
            *([str(suite)] if suite else []),
            *shared.build_resume_flags(options),
            *(["--share"] if share else []),
        ]
    )
    # An inconclusive recording is complete, and its report explains how to accept it.
    if result.verdict == "inconclusive" and not progress.interrupted:
        advice = ""
    elif not progress.interrupted and result.run.path and has_final_errors(Path(result.run.path)):
        advice = f" {FINAL_ERRORS_ADVICE}"
    else:
        advice = f" To finish the recording: {command}"
    click.echo(f"No baseline was written.{advice}", err=True)
    return EXIT_INTERRUPTED if progress.interrupted else EXIT_CODES[result.verdict]


def _share_recording(run: str, suite: Path | None, accept: bool) -> int:
    """Upload the recording `run`, and return the inconclusive exit code if it awaits acceptance."""
    uploaded = share_run(run, suite=suite)
    notes, is_pending = uploaded.notes, uploaded.pending_branch is not None
    if accept and is_pending and uploaded.baseline_change:
        pin_baseline(branch=uploaded.pending_branch, suite=suite, accept=True)
        notes, is_pending = [f"Accepted on the team server. {format_change(uploaded.baseline_change)}"], False
    server.print_notes([*notes, f"Shared: {uploaded.link}"])
    return EXIT_CODES["inconclusive"] if is_pending else 0


@baseline_group.command("set")
@click.argument("runs", nargs=-1)
@shared.suite_option
@click.option("--deepen", is_flag=True, help="Pool the runs with the existing baseline.")
@_accept_option
@_accept_noise_option
@_out_option
@shared.listing_format_option
def set_baseline(
    runs: tuple[str, ...],
    suite: Path | None,
    deepen: bool,
    accept: bool,
    accept_noise: bool,
    out: Path | None,
    output_format: str,
) -> None:
    """Make stored runs of one system the baseline. RUNS defaults to `latest`."""
    with _exit_if_unaccepted(output_format):
        summary = operations.set_baseline(
            runs or ["latest"], suite, deepen=deepen, accept=accept, accept_noise=accept_noise, out=out
        )
    _print_baseline(summary, output_format)


@baseline_group.command("show")
@shared.suite_argument
@click.option("--pinned", is_flag=True, help="The team server's baseline of the suite.")
@shared.listing_format_option
@server.server_option
def show_baseline(suite: Path | None, pinned: bool, output_format: str) -> None:
    """Describe a suite's baseline, or a baseline file."""
    if pinned:
        _print_pinned_baseline(get_pinned_baseline(suite), output_format)
    else:
        _print_baseline(operations.show_baseline(suite), output_format)


@baseline_group.command("pin")
@click.argument("run", required=False)
@click.option("--branch", metavar="NAME", help="Follow this branch's recordings and gated runs.")
@_accept_option
@shared.suite_option
@shared.listing_format_option
@server.server_option
def pin_server_baseline(
    run: str | None, branch: str | None, accept: bool, suite: Path | None, output_format: str
) -> None:
    """Make a run or a branch the suite's `server:baseline`.

    RUN is `latest`, an id or a file, which is then shared; or server:ID.
    """
    with _exit_if_unaccepted(output_format):
        pinned = pin_baseline(run, branch=branch, suite=suite, accept=accept)
    _print_pinned_baseline(pinned, output_format)


@baseline_group.command("unpin")
@shared.suite_argument
@server.server_option
def unpin_server_baseline(suite: Path | None) -> None:
    """Remove a suite's `server:baseline`. Its runs are kept."""
    write_stdout(f"{format_single_line(unpin_baseline(suite))} has no baseline on the team server now.\n")


@baseline_group.command("clear")
@shared.suite_argument
def clear_baseline(suite: Path | None) -> None:
    """Delete a suite's baseline. Its runs are kept."""
    write_stdout(f"Removed {operations.clear_baseline(suite)}.\n")


@contextlib.contextmanager
def _exit_if_unaccepted(output_format: str) -> Iterator[None]:
    """Print the old and new rates of an `UnacceptedChangeError`, and exit as inconclusive."""
    try:
        yield
    except UnacceptedChangeError as error:
        if output_format == "json":
            write_stdout(
                reports.render_json(
                    {"verdict": "inconclusive", "summary": str(error), "baseline_change": error.change}
                )
            )
        server.print_notes([str(error), "The baseline was not changed. If this is intended, add --accept."])
        raise click.exceptions.Exit(EXIT_CODES["inconclusive"]) from None


def _print_baseline(summary: BaselineSummary, output_format: str) -> None:
    write_stdout(
        reports.render_json(summary) if output_format == "json" else reports.render_baseline(summary)
    )


def _print_pinned_baseline(pinned: PinnedBaseline, output_format: str) -> None:
    if output_format == "json":
        write_stdout(reports.render_json(pinned))
        return
    if pinned.baseline:
        write_stdout(reports.render_baseline(pinned.baseline))
    if branch := pinned.pin.branch:
        empty_notice = " It has no valid run yet. On a clean checkout of it: errorbar baseline record --share"
        notice = "" if pinned.baseline else empty_notice
        write_stdout(f"It follows the branch {reports.format_single_line(branch)}.{notice}\n")


COMMANDS = (baseline_group,)
