"""The command that accepts an intended change."""

from pathlib import Path
from typing import Any

import click

from errorbar.cli import flags as shared
from errorbar.cli.output import EXIT_INTERRUPTED, redirect_stdout_to_stderr, write_stdout
lazy from errorbar import operations, reports
lazy from errorbar.cli.progress import ProgressDisplay
lazy from errorbar.parsing.location import format_path
lazy from errorbar.records.report import EXIT_CODES, Report


@click.command("accept")
@click.argument("cases", nargs=-1)
@click.option("--reason", required=True, metavar="TEXT", help="Why the change is intended. Reports show it.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Accept every case that has this tag.")
@click.option(
    "--metric",
    "metric_ids",
    multiple=True,
    metavar="ID",
    help="Against git, accept cost, tokens, latency, macro-F1, score:NAME, class:NAME or tag:NAME.",
)
@click.option("--repeat", type=int, metavar="N", help="Trials of each case in the baseline. Default: 10.")
@click.option(
    "--use", multiple=True, metavar="SPEC", help="The provider, if the baseline was recorded with --use."
)
@click.option("--outputs", metavar="FILE", help="The answers, if the baseline was recorded with --outputs.")
@shared.suite_option
def accept_cases(
    cases: tuple[str, ...],
    reason: str,
    tags: tuple[str, ...],
    metric_ids: tuple[str, ...],
    suite: Path | None,
    **flags: Any,
) -> int:
    """Accept an intended change to CASES, so that it does not fail the gate.

    If the suite has a baseline, only these cases are recorded again. For 'run --against git:REF', this
    writes a file to commit with the change, which has no effect once the base contains it.
    """
    options, progress = shared.parse_run_options(flags), ProgressDisplay()
    if metric_ids:
        _print_acceptance_path(operations.accept_metrics(metric_ids, reason, suite=suite))
        if not cases and not tags:
            return 0
    with redirect_stdout_to_stderr(), progress.activate():
        accepted = operations.accept_cases(
            cases, reason, tags=tags, suite=suite, options=options, monitor=progress
        )
    if isinstance(accepted.baseline, Report):
        write_stdout(reports.render_report(accepted.baseline, "table"))
        click.echo("Nothing was accepted. Run the command again once the cases can be graded.", err=True)
        return EXIT_INTERRUPTED if progress.interrupted else EXIT_CODES[accepted.baseline.verdict]
    if accepted.baseline:
        write_stdout(reports.render_baseline(accepted.baseline))
    if accepted.path:
        _print_acceptance_path(accepted.path)
    return 0


def _print_acceptance_path(path: Path) -> None:
    write_stdout(f"Wrote {format_path(path)}. Commit it with the change. It expires when it is merged.\n")


COMMANDS = (accept_cases,)
