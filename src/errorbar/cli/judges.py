"""The commands that measure a judge."""

import shlex
from pathlib import Path
from typing import Any

import click

from errorbar.cli import flags as shared
from errorbar.cli.output import (
    EXIT_ERROR,
    EXIT_INTERRUPTED,
    get_page_width,
    redirect_stdout_to_stderr,
    write_stdout,
)
lazy from errorbar import operations, reports
lazy from errorbar.cli.progress import ProgressDisplay
lazy from errorbar.records.calibration import LabelOptions

_judge_call_flags = shared.compose_decorators(
    click.option("--grader", metavar="SPEC", help="The judge, such as openai:MODEL. Default: the suite's."),
    click.option("-j", "--concurrency", type=int, metavar="N", help="Concurrent calls."),
    click.option("--max-cost", type=float, metavar="USD", help="Stop when the cost reaches this."),
)
_format_option = click.option(
    "--format", "output_format", type=click.Choice(["table", "json", "md"]), default="table"
)


def _parse_key_value_pairs(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"expected {param.metavar}, not {value!r}.")
    return tuple((name.strip(), rest) for name, _, rest in (value.partition("=") for value in values))


@click.group("judge")
def judge_group() -> None:
    """Measure a judge's consistency and its agreement with human labels."""


@judge_group.command("stability")
@shared.suite_argument
@click.option("--outputs", metavar="FILE|RUN", help="The answers to grade. Default: the latest run's.")
@click.option("--repeat", type=int, metavar="N", help="Gradings of each answer. Default: 5.")
@click.option("--filter", "filters", multiple=True, metavar="TEXT", help="Only cases whose id contains this.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only cases with this tag.")
@click.option("--split", "splits", multiple=True, metavar="NAME", help="Only this split.")
@click.option("--provider", "providers", multiple=True, metavar="NAME", help="Only this variant's answers.")
@_judge_call_flags
@_format_option
def measure_stability(suite: Path | None, output_format: str, **flags: Any) -> int:
    """Grade the same answers repeatedly, and report how often the judge's verdict changes."""
    progress = ProgressDisplay()
    with redirect_stdout_to_stderr(), progress.activate():
        report = operations.run_stability_measurement(
            suite, shared.parse_run_options(flags), monitor=progress
        )
    write_stdout(
        reports.render_json(report)
        if output_format == "json"
        else reports.render_judge_report(report, output_format, get_page_width())
    )
    return EXIT_INTERRUPTED if progress.interrupted else EXIT_ERROR if report.verdict == "error" else 0


@judge_group.command("calibrate")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--min-agreement",
    type=shared.FractionParamType(),
    help="Pass only if agreement is significantly above this value.",
)
@click.option("--judge", "name", metavar="NAME", help="Only the rows of this judge.")
@click.option(
    "--where",
    multiple=True,
    metavar="COLUMN=VALUE",
    callback=_parse_key_value_pairs,
    help="Only these rows. May be repeated.",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="ROLE=NAME",
    callback=_parse_key_value_pairs,
    help="The column for a role, as in human_label=gold. May be repeated.",
)
@click.option(
    "--labels",
    "scale",
    type=click.Choice(["pass-fail", "pairs", "classes", "graded"]),
    help="The label type. Default: inferred from the values.",
)
@click.option(
    "--pass-at", type=float, metavar="X", help="Read scores of X or more as pass, and others as fail."
)
@click.option("--run", metavar="RUN", help="For an exported sample: the run. Default: the one that it names.")
@click.option("--rubric", metavar="TEXT", help="The judge's rubric. Default: the suite's judged checks.")
@shared.suite_option
@_judge_call_flags
@click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
@_format_option
def calibrate_judge(file: Path, output_format: str, **flags: Any) -> int:
    """Compare a judge with the human labels in FILE.

    FILE is a table with `human_label`, and either `judge_label`, or the `output` for the judge to grade
    (`output_a` and `output_b` for pairs). It may also be a sample from `errorbar judge export`.
    """
    label_options = LabelOptions(
        judge=flags.pop("name"),
        columns=dict(flags.pop("columns")),
        **{name: flags.pop(name) for name in ("where", "scale", "pass_at")},
    )
    calibration_keywords = {name: flags.pop(name) for name in ("min_agreement", "run", "suite", "rubric")}
    progress = ProgressDisplay()
    with redirect_stdout_to_stderr(), progress.activate():
        calibration = operations.calibrate_judge(
            file,
            label_options,
            **calibration_keywords,
            options=shared.parse_run_options(flags),
            monitor=progress,
        )
    write_stdout(
        reports.render_json(calibration)
        if output_format == "json"
        else reports.render_judge_report(calibration, output_format, get_page_width())
    )
    return EXIT_INTERRUPTED if progress.interrupted else calibration.exit_code


@judge_group.command("export")
@click.argument("run", default="latest")
@click.option(
    "--sample", type=click.IntRange(1), default=100, metavar="N", help="The sample size. Default: 100."
)
@click.option("--seed", type=int, default=0, help="The seed of the sample. Default: 0.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default=["labels.csv"],
    multiple=True,
    help="A .csv, .tsv or .jsonl file. Default: labels.csv. May be repeated.",
)
@shared.suite_option
def export_sample(run: str, sample: int, seed: int, out: tuple[Path, ...], suite: Path | None) -> None:
    """Write a random sample of a run's answers for human labeling, without the judge's verdicts."""
    with redirect_stdout_to_stderr():
        label_export = operations.export_for_labeling(out, run, sample, seed=seed, suite=suite)
    command = ["errorbar", "judge", "calibrate", str(out[0]), *(["--suite", str(suite)] if suite else [])]
    paths = ", ".join(map(str, out))
    lines = [
        f"Wrote {len(label_export.rows):,} of the {label_export.answers:,} judged answers "
        f"of the run {label_export.run} to {paths}.",
        *label_export.notes,
        f"Put pass or fail under human_label, from the top down. Then: {shlex.join(command)}",
    ]
    write_stdout("".join(reports.format_single_line(line) + "\n" for line in lines))


COMMANDS = (judge_group,)
