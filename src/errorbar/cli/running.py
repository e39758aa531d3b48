"""The commands that validate, plan and run a suite, and merge its shards."""

import shlex
from pathlib import Path
from typing import Any

import click

from errorbar.cli import flags as shared
from errorbar.cli import server
from errorbar.cli.help_sections import RunCommand
from errorbar.cli.output import (
    EXIT_ERROR,
    EXIT_INTERRUPTED,
    ReportWriter,
    get_page_width,
    print_diagnostic,
    redirect_stdout_to_stderr,
    write_stdout,
)
lazy from errorbar import operations, reports
lazy from errorbar.analysis.shards import format_shard
lazy from errorbar.cli.progress import ProgressDisplay
lazy from errorbar.operations import shards
lazy from errorbar.operations.resuming import FINAL_ERRORS_ADVICE, has_final_errors
lazy from errorbar.operations.shards import summarize_shard
lazy from errorbar.reports import format_single_line


@click.command("run", cls=RunCommand)
@shared.suite_argument
@shared.trial_flags
@shared.adaptive_flags
@shared.comparison_flags
@shared.gate_flags
@shared.scheduler_option
@shared.shard_option
@click.option(
    "--resume", is_flag=True, help="Finish the suite's last run, and retry its infrastructure errors."
)
@shared.output_flags
@server.share_flags
def run_suite(suite: Path | None, resume: bool, share: bool, **flags: Any) -> int:
    """Run a suite and report. SUITE defaults to errorbar.yaml."""
    if flags["shard"]:
        if share:
            raise click.UsageError("A shard is not shared. Give --share to 'merge'.")
        return run_shard(suite, resume, flags)
    output, progress = ReportWriter(flags), ProgressDisplay()
    options = shared.parse_run_options(flags)
    server.validate_share_flag(share)
    with redirect_stdout_to_stderr(), progress.activate():
        report = operations.run_suite(suite, options, resume=resume, monitor=progress)
    report, share_error = (
        server.share_report(report) if share and not progress.interrupted else (report, None)
    )
    output.write(report)
    command = shlex.join(
        [
            "errorbar",
            "run",
            *([str(suite)] if suite else []),
            *shared.build_resume_flags(options),
            *(["--share"] if share else []),
        ]
    )
    if progress.interrupted:
        click.echo(f"Interrupted. To finish this run: {command}", err=True)
        return EXIT_INTERRUPTED
    if report.verdict == "error":
        is_final = report.run.path is not None and has_final_errors(Path(report.run.path))
        advice = f"To finish the run, or retry its infrastructure errors: {command}"
        click.echo(FINAL_ERRORS_ADVICE if is_final else advice, err=True)
    if share_error:
        raise share_error
    return report.exit_code


@click.command("validate")
@shared.suite_argument
@shared.trial_flags
@shared.adaptive_flags
@shared.comparison_flags
@shared.gate_flags
@shared.listing_format_option
@server.server_option
def validate_suite(suite: Path | None, output_format: str, **flags: Any) -> None:
    """Check a suite, and count the calls that a run would make."""
    with redirect_stdout_to_stderr():
        workload = operations.validate_suite(suite, shared.parse_run_options(flags), ProgressDisplay())
    write_stdout(
        reports.render_json(workload) if output_format == "json" else reports.render_workload(workload)
    )


@click.command("plan")
@shared.suite_argument
@click.option(
    "--rate", type=shared.FractionParamType(), help="With no run yet: the pass rate that you expect."
)
@click.option(
    "--cases",
    type=click.IntRange(1),
    metavar="N",
    help="With --rate: the number of cases. Default: the suite's.",
)
@click.option(
    "--delta",
    "--target-delta",
    "target_delta",
    type=shared.FractionParamType(),
    help="The drop that the suite should be able to detect. Default: 5%.",
)
@click.option("--repeat", "--repetitions", type=int, metavar="N", help="Plan for this many trials per case.")
@shared.adaptive_flags
@shared.comparison_flags
@click.option(
    "--replicates", type=click.IntRange(1, 100_000), metavar="N", help="Simulated builds for each budget."
)
@shared.listing_format_option
@server.server_option
def plan_gate(
    suite: Path | None,
    rate: float | None,
    cases: int | None,
    replicates: int | None,
    output_format: str,
    **flags: Any,
) -> None:
    """Estimate a suite's minimum detectable drop and the cost of gating it, without any call.

    The estimate uses the suite's baseline, or else its latest run. SUITE may also be a baseline or run file.
    With --against git:REF, it uses the history of the merge base.
    """
    with redirect_stdout_to_stderr():
        forecast = operations.forecast_suite(
            suite, shared.parse_run_options(flags), rate=rate, cases=cases, replicates=replicates
        )
    write_stdout(
        reports.render_json(forecast)
        if output_format == "json"
        else reports.render_forecast(forecast, get_page_width())
    )


COMMANDS = (run_suite, validate_suite, plan_gate)


def run_shard(suite: Path | None, resume: bool, flags: dict[str, Any]) -> int:
    """Run one shard and return its exit code.

    Failed trials do not affect the exit code, because only the merged run has a verdict.
    """
    report_flags = [flags.pop(name) for name in ("output_format", "out", "summary_md", "details")]
    if any(report_flags):
        raise click.UsageError(
            "A shard has no report. Give --format, --out, --summary-md and --details to 'merge'."
        )
    options, progress = shared.parse_run_options(flags), ProgressDisplay()
    with redirect_stdout_to_stderr(), progress.activate():
        file = operations.run_suite(suite, options, resume=resume, monitor=progress).run.path
    assert file
    assert options.shard
    shard = summarize_shard(file)
    counts = f"{shard.passed:,} passed, {shard.failed:,} failed"
    if shard.errored:
        counts += f", {shard.errored:,} errored"
    if shard.missing:
        counts += f", {shard.missing:,} never ran"
    write_stdout(
        f"Shard {format_shard(options.shard)}: {counts}. The verdict comes from 'errorbar merge'.\n{file}\n"
    )
    if shard.errored:
        print_diagnostic(f"The first error: {format_single_line(shard.first_error, 300)}")
    if not (shard.invalidates_run or progress.interrupted):
        return 0
    command = shlex.join(
        ["errorbar", "run", *([str(suite)] if suite else []), *shared.build_resume_flags(options)]
    )
    advice = f"To finish the shard, or retry its infrastructure errors: {command}"
    is_final = has_final_errors(Path(file), is_finished=not shard.missing)
    click.echo(FINAL_ERRORS_ADVICE if is_final else advice, err=True)
    return EXIT_INTERRUPTED if progress.interrupted else EXIT_ERROR


@click.command("merge")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@shared.suite_option
@click.option(
    "--finish", is_flag=True, help="Run any further trials that the gate requests. This makes calls."
)
@click.option("--max-calls", type=int, metavar="N", help="With --finish: raise the gate's trial limit.")
@shared.scheduler_option
@shared.gate_flags
@shared.output_flags
@server.share_flags
def merge_shards(files: tuple[Path, ...], suite: Path | None, finish: bool, share: bool, **flags: Any) -> int:
    """Merge the shards of 'run --shard' into one stored run, and report its verdict.

    FILES are the shards' run files, or directories that contain them.
    """
    output, progress = ReportWriter(flags), ProgressDisplay()
    options = shared.parse_run_options(flags)
    if options.scheduler and not finish:
        raise click.UsageError("A merge runs trials only with --finish, so --scheduler does not apply.")
    if options.max_calls and not finish:
        raise click.UsageError("A merge runs trials only with --finish, so --max-calls does not apply.")
    server.validate_share_flag(share)
    with redirect_stdout_to_stderr(), progress.activate():
        merged = shards.merge_shards(files, options, suite=suite, finish=finish, monitor=progress)
    # A run that can still change is not shared.
    is_final = not (merged.requested_trials or progress.interrupted)
    report, share_error = server.share_report(merged.report) if share and is_final else (merged.report, None)
    output.write(report)
    if merged.requested_trials:
        click.echo(
            f"The gate asks for more trials ({merged.requested_trials:,} in its next round). "
            + (
                "'errorbar run --resume' goes on."
                if finish
                else "To run them here, merge again with --finish."
            )
            + (" It was not shared." if share else ""),
            err=True,
        )
    if share_error:
        raise share_error
    return EXIT_INTERRUPTED if progress.interrupted else report.exit_code
