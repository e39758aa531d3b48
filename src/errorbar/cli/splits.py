"""The commands that manage a suite's splits."""

from pathlib import Path

import click

from errorbar.cli import flags as shared
from errorbar.cli.output import redirect_stdout_to_stderr, write_stdout
lazy from errorbar import operations, reports
lazy from errorbar.records.ledger import SplitsSummary


@click.group("splits")
def splits_group() -> None:
    """Freeze the dev, validation and holdout cases, and show which were used."""


@splits_group.command("freeze")
@shared.suite_argument
@click.option(
    "--accept-changes",
    is_flag=True,
    help="Freeze the current splits. Cases that were used stay marked as used.",
)
@shared.listing_format_option
def freeze_splits(suite: Path | None, accept_changes: bool, output_format: str) -> None:
    """Write each case's id, cluster and split to SUITE.ledger.json. Commit that file."""
    with redirect_stdout_to_stderr():
        summary = operations.freeze_splits(suite, accept_changes=accept_changes)
    _print_splits(summary, output_format)


@splits_group.command("show")
@shared.suite_argument
@shared.listing_format_option
def show_splits(suite: Path | None, output_format: str) -> None:
    """Describe a suite's splits, and show whether its holdout is spent."""
    with redirect_stdout_to_stderr():
        summary = operations.show_splits(suite)
    _print_splits(summary, output_format)


def _print_splits(summary: SplitsSummary, output_format: str) -> None:
    write_stdout(reports.render_json(summary) if output_format == "json" else reports.render_splits(summary))


COMMANDS = (splits_group,)
