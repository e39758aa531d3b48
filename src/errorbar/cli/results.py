"""The commands that read and display stored results."""

import sys
from pathlib import Path
from typing import Any
lazy import threading
lazy import webbrowser

import click

from errorbar.cli import flags as shared
from errorbar.cli import server
from errorbar.cli.flags import method_flags, pop_analysis_keywords, read_flags
from errorbar.cli.output import (
    EXIT_INTERRUPTED,
    ReportWriter,
    print_diagnostic,
    redirect_stdout_to_stderr,
    write_stdout,
)
from errorbar.cli.running import merge_shards
lazy from errorbar import operations, reports
lazy from errorbar.cli.progress import ProgressDisplay
lazy from errorbar.operations.run_catalog import RunCatalog
lazy from errorbar.operations.sources import pin_reference
lazy from errorbar.records.report import EXIT_CODES
lazy from errorbar.viewer import ViewerRoutes, serve_viewer


@click.command("report")
@click.argument("sources", nargs=-1)
@shared.suite_option
@read_flags
@shared.gate_flags
@shared.output_flags
@server.server_option
def report_results(sources: tuple[str, ...], suite: Path | None, **flags: Any) -> int:
    """Report on a run (an id, a file or `latest`), or on another tool's results.

    Several SOURCES are repeats of the same systems. The exit code is 0 unless a gate option is given.
    """
    output, analysis_keywords = ReportWriter(flags), pop_analysis_keywords(flags)
    options = shared.parse_run_options(flags)
    result = operations.report_results(sources or "latest", options, suite=suite, **analysis_keywords)
    output.write(
        result, sources=[sources or "latest"], suite=suite, read_options=analysis_keywords["read_options"]
    )
    return result.exit_code if options.min_pass_rate is not None or options.strict else 0


@click.command("diff")
@click.argument("base")
@click.argument("head")
@click.option(
    "--rerun",
    nargs=2,
    metavar="BASE HEAD",
    help="An independent repeat of both sides, to confirm an improvement.",
)
@shared.suite_option
@read_flags
@shared.comparison_flags
@shared.gate_flags
@shared.output_flags
@server.server_option
def diff_results(
    base: str, head: str, rerun: tuple[str, str] | None, suite: Path | None, **flags: Any
) -> int:
    """Test whether HEAD is worse than BASE. Each is a run, a baseline or another tool's results.

    SOURCE#NAME selects one system. A quoted glob or a comma-separated list names repeats of one system.
    """
    output, analysis_keywords = ReportWriter(flags), pop_analysis_keywords(flags)
    result = operations.diff_results(
        base, head, shared.parse_run_options(flags), suite=suite, rerun=rerun, **analysis_keywords
    )
    output.write(
        result, sources=[head], base=base, suite=suite, read_options=analysis_keywords["read_options"]
    )
    return result.exit_code


@click.command("rank")
@click.argument("sources", nargs=-1, required=True)
@shared.suite_option
@read_flags
@click.option(
    "--alpha", type=shared.FractionParamType(), help="The family-wise false positive rate. Default: 5%."
)
@shared.output_flags
@server.server_option
def rank_systems(sources: tuple[str, ...], suite: Path | None, **flags: Any) -> None:
    """Rank every system in SOURCES, and show which ranks are statistically tied."""
    output, analysis_keywords = ReportWriter(flags), pop_analysis_keywords(flags)
    result = operations.rank_results(
        sources, shared.parse_run_options(flags), suite=suite, **analysis_keywords
    )
    output.write(
        result, ranked=True, sources=sources, suite=suite, read_options=analysis_keywords["read_options"]
    )


@click.command("confirm")
@click.argument("base")
@click.argument("head")
@shared.suite_option
@click.option("-j", "--concurrency", type=click.IntRange(1, 10_000), metavar="N", help="Concurrent calls.")
@shared.accept_spent_holdout_option
@method_flags
@shared.output_flags
def confirm_comparison(
    base: str,
    head: str,
    suite: Path | None,
    concurrency: int | None,
    accept_spent_holdout: bool,
    **flags: Any,
) -> int:
    """Run a comparison again, with new seeds and no cache. Exit 0 only if HEAD's improvement reproduces."""
    output, progress = ReportWriter(flags), ProgressDisplay()
    # Resolve `base` first, because the rerun will become `latest`.
    base = pin_reference(base, suite)
    with redirect_stdout_to_stderr(), progress.activate():
        result = operations.confirm_comparison(
            base,
            head,
            suite=suite,
            concurrency=concurrency,
            accept_spent_holdout=accept_spent_holdout,
            monitor=progress,
            **pop_analysis_keywords(flags),
        )
    output.write(result, base=base, suite=suite)
    return EXIT_INTERRUPTED if progress.interrupted else EXIT_CODES[result.verdict]


@click.command("runs")
@shared.suite_option
@shared.listing_format_option
def list_runs(suite: Path | None, output_format: str) -> None:
    """List the stored runs, newest first."""
    stored_runs = operations.list_runs(suite, lambda error: print_diagnostic(f"Left out: {error}"))
    write_stdout(
        reports.render_json(stored_runs) if output_format == "json" else reports.render_runs(stored_runs)
    )


@click.command("show")
@click.argument("source", default="latest")
@click.argument("case", required=False)
@shared.suite_option
@shared.listing_format_option
@server.server_option
def show_run(source: str, case: str | None, suite: Path | None, output_format: str) -> None:
    """Show a case's trials, prompts, outputs and reasons. With no CASE, list the run's cases."""
    if case is None:
        run_report = operations.report_results(source, suite=suite)
        write_stdout(
            reports.render_json(run_report) if output_format == "json" else reports.render_cases(run_report)
        )
    else:
        history = operations.show_case(source, case, suite=suite)
        write_stdout(
            reports.render_json(history) if output_format == "json" else reports.render_case_history(history)
        )


COMMANDS = (report_results, merge_shards, diff_results, rank_systems, confirm_comparison, list_runs, show_run)


@click.command("view")
@click.argument("sources", nargs=-1, metavar="[RUN_OR_FILE]...")
@shared.suite_option
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Default: 7350, or a free port.")
@click.option("--no-open", is_flag=True, help="Print the URL without opening a browser.")
@read_flags
@server.server_option
def view_runs(
    sources: tuple[str, ...], suite: Path | None, port: int | None, no_open: bool, **flags: Any
) -> None:
    """Browse the stored runs, or anything that `report` reads. The viewer listens on 127.0.0.1 only."""
    catalog = RunCatalog(sources, suite, **pop_analysis_keywords(flags))
    routes = ViewerRoutes(catalog)
    # Load each source now, so that an unreadable one exits 2 instead of serving an error page.
    for key in catalog.named_sources:
        routes.run_pages.get_site(key)

    if not sources:
        threading.Thread(target=routes.index_newest_runs, daemon=True).start()

    def announce_url(origin: str) -> None:
        url = f"{origin}/runs/{next(iter(catalog.named_sources))}" if len(sources) == 1 else f"{origin}/"
        click.echo(url)
        click.echo("Press Ctrl-C to stop.", err=True)
        if not no_open and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    serve_viewer(routes, port, announce_url)


VIEW_COMMANDS = (view_runs,)
