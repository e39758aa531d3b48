"""The commands that create or import a suite and manage its cache."""

import os
import shlex
from pathlib import Path

import click

from errorbar.cli import flags as shared
from errorbar.cli.output import write_stdout
lazy from errorbar import operations, reports


@click.command("init")
@click.argument("directory", default=".", type=click.Path(file_okay=False, path_type=Path))
def init_suite(directory: Path) -> None:
    """Write a small suite that runs offline."""
    suite = operations.scaffold_suite(directory)
    width = max(len(command) for command, purpose in suite.next_steps.items() if purpose)
    lines = [f"Wrote {', '.join(map(str, suite.paths))}. Next:", ""]
    for command, purpose in suite.next_steps.items():
        lines.append(f"  {command:<{width}}  # {purpose}" if purpose else f"  {command}")
    if branch := suite.merge_target:
        lines += ["", f"Once the suite is merged into {branch}, gate a branch with --against git:{branch}."]
    write_stdout("\n".join(lines) + "\n")


@click.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of a suite, for editors."""
    write_stdout(reports.render_json(operations.build_suite_schema()))


@click.group("cache")
def cache_group() -> None:
    """Manage the cache of model responses."""


@cache_group.command("stats")
@shared.suite_option
@shared.listing_format_option
def show_cache_stats(suite: Path | None, output_format: str) -> None:
    """Print the cache's entry count and size."""
    statistics = operations.get_cache_stats(suite)
    text = f"{statistics.entries:,} entries, {statistics.bytes / 1e6:.1f} MB, in {statistics.path}\n"
    write_stdout(reports.render_json(statistics) if output_format == "json" else text)


@cache_group.command("clear")
@shared.suite_option
def clear_cache(suite: Path | None) -> None:
    """Empty the cache and the local trial history. Runs are kept."""
    operations.clear_cache(suite)
    write_stdout("The cache is empty.\n")


@cache_group.command("gc")
@shared.suite_option
@click.option("--days", type=click.IntRange(0, 100_000), default=30, help="Default: 30.")
def prune_cache(suite: Path | None, days: int) -> None:
    """Remove the entries that no run has used for --days days."""
    write_stdout(f"Removed {operations.prune_cache(days, suite):,} entries.\n")


COMMANDS = (init_suite, print_schema, cache_group)


@click.command("import")
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write.  [default: errorbar.yaml beside CONFIG]",
)
def import_suite(config: Path, out: Path | None) -> None:
    """Write the native suite for a promptfoo config."""
    imported = operations.import_suite(config, out)
    relative_path = os.path.relpath(imported.path)
    write_stdout(f"Wrote {relative_path}.\n")
    if imported.variables:
        names = ", ".join(imported.variables)
        write_stdout(
            f"Credentials were not copied. Set each of these to the whole value of its setting: {names}.\n"
        )
    write_stdout(f"Next: errorbar run {shlex.quote(relative_path)}\n")


IMPORT_COMMANDS = (import_suite,)
