"""The flags that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from errorbar.records.gate_options import GateOption, select_gate_options
lazy from errorbar.importers import ReadOptions
lazy from errorbar.operations import check_options
lazy from errorbar.records.settings import RunOptions, StatisticalMethods, TrialReducer

OUTPUT_FORMATS = ("table", "json", "md", "junit", "html")


class FractionParamType(click.ParamType[float]):
    """A rate between 0 and 1, written as 0.9 or 90%."""

    name = "fraction"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        try:
            number = float(text[:-1] + "e-2" if text.endswith("%") else text)
        except ValueError:
            number = -1
        if not 0 <= number <= 1:
            self.fail(f"{text!r} is not a rate. Write it as 0.9 or 90%.", param, ctx)
        return number


class ShardParamType(click.ParamType[tuple[int, int]]):
    """A shard, written as I/N."""

    name = "shard"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, int]:
        if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(value))) or not int(match[1]):
            self.fail(f"{value!r} is not a shard. Write it as I/N, from 1/N to N/N.", param, ctx)
        return int(match[1]), int(match[2])


def compose_decorators[F: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine `decorators` into one. Their options appear in the given order."""

    def apply_decorators(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def _declare_repeatable_option[F: Callable[..., Any]](
    flag: str, name: str, metavar: str, help_text: str
) -> Callable[[F], F]:
    return click.option(flag, name, multiple=True, metavar=metavar, help=f"{help_text} May be repeated.")


suite_argument = click.argument("suite", required=False, type=click.Path(path_type=Path))
suite_option = click.option(
    "--suite",
    type=click.Path(exists=True, path_type=Path),
    help="The suite, or its directory, whose runs to use. Default: the current directory.",
)
listing_format_option = click.option(
    "--format", "output_format", type=click.Choice(["table", "json"]), default="table", help="Default: table."
)

scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run the trials on the workers of this Dask scheduler."
)
shard_option = click.option(
    "--shard",
    type=ShardParamType(),
    metavar="I/N",
    help="Run shard I of N. 'errorbar merge' combines the shards and gives the verdict.",
)

system_flags = compose_decorators(
    click.option("--seed", type=int, help="Give trial j of a case the same seed in every run and variant."),
    _declare_repeatable_option(
        "--use", "use", "SPEC", "Test this provider, such as python:bot.py:answer or openai:MODEL."
    ),
    click.option("--grader", metavar="SPEC", help="The judge, in the syntax of --use."),
    click.option(
        "--embedder", metavar="SPEC", help="The model for `similar` checks, such as embeddings:MODEL."
    ),
    click.option(
        "--max-cost",
        type=float,
        metavar="USD",
        help="Stop before the cost exceeds this. The run can be resumed.",
    ),
    click.option(
        "--rpm",
        "requests_per_minute",
        type=float,
        metavar="N",
        help="The maximum requests per minute, for providers and judges combined.",
    ),
    click.option("--resend", is_flag=True, help="With --resume: send calls with side effects again."),
    _declare_repeatable_option(
        "--metric", "metrics", "CHECK", "The check for a golden dataset, such as exact-match."
    ),
    click.option(
        "-j", "--concurrency", type=int, metavar="N", help="Concurrent calls. Default: the suite's, or 8."
    ),
    click.option(
        "--cache", "use_cache", is_flag=True, help="Replay cached answers even for a gate or a baseline."
    ),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    click.option("--no-grader-cache", is_flag=True, help="Call the judge again for cached answers."),
)
accept_spent_holdout_option = click.option(
    "--accept-spent-holdout",
    is_flag=True,
    help="Run on a holdout that has been used. Reports will state this.",
)
split_flags = compose_decorators(
    _declare_repeatable_option(
        "--split", "splits", "NAME", "Only dev, validation or holdout. Default: all but the holdout."
    ),
    accept_spent_holdout_option,
)
trial_flags = compose_decorators(
    click.option(
        "--repeat",
        "--repetitions",
        type=int,
        metavar="N",
        help="Trials of each case. Default: the suite's, or 1.",
    ),
    _declare_repeatable_option(
        "--filter", "filters", "TEXT", "Only cases whose id contains this text or matches this glob."
    ),
    _declare_repeatable_option("--tag", "tags", "TAG", "Only cases with this tag."),
    split_flags,
    _declare_repeatable_option("--provider", "providers", "ID", "Only this provider."),
    _declare_repeatable_option("--prompt", "prompts", "ID", "Only this prompt."),
    click.option(
        "--outputs", metavar="FILE", help="Grade the saved answers in a file or run, and call no system."
    ),
    system_flags,
    click.option(
        "--floor-and-ceiling",
        is_flag=True,
        help="Run commands at their minimum and maximum resources, and compare the results.",
    ),
    click.option("--cache-only", is_flag=True, help="Use only cached responses. A cache miss is an error."),
)


def _declare_gate_option(option: GateOption) -> Callable[[Any], Any]:
    if option.value_type == "boolean":
        negated_flag = f"--no-{option.flag.removeprefix('--')}"
        help_text = f"{option.help} Default: on." if option.enabled_by_default else option.help
        return click.option(f"{option.flag}/{negated_flag}", default=None, help=help_text)
    if option.value_type == "rate":
        return click.option(option.flag, type=FractionParamType(), help=option.help)
    value_type = {"count": int, "ratio": float}.get(option.value_type, str)
    return click.option(option.flag, type=value_type, metavar=option.metavar, help=option.help)


adaptive_flags = compose_decorators(*map(_declare_gate_option, select_gate_options("sequential")))
comparison_flags = compose_decorators(*map(_declare_gate_option, select_gate_options("comparison")))
gate_flags = compose_decorators(*map(_declare_gate_option, select_gate_options("report")))
output_flags = compose_decorators(
    click.option(
        "--details", is_flag=True, help="Print all of a comparison's statistics, and its provenance."
    ),
    click.option(
        "--format",
        "output_format",
        type=click.Choice(OUTPUT_FORMATS),
        help="Default: table, or inferred from the extension of --out.",
    ),
    click.option(
        "--out",
        type=click.Path(dir_okay=False, path_type=Path),
        multiple=True,
        help="Write the report to this file. May be repeated.",
    ),
    click.option(
        "--summary-md",
        type=click.Path(dir_okay=False, path_type=Path),
        multiple=True,
        help="Also write Markdown here. May be repeated.",
    ),
)


def build_resume_flags(options: RunOptions) -> list[str]:
    """Return the flags that resume a run which was started with `options`."""
    scheduler = ["--scheduler", options.scheduler] if options.scheduler else []
    shard = ["--shard", "/".join(map(str, options.shard))] if options.shard else []
    return [*scheduler, *shard, "--resume"]


def parse_run_options(flags: dict[str, Any]) -> RunOptions:
    """Convert click's `flags` to validated run options. Raise `UsageError` if cache flags conflict."""
    modes = [
        mode
        for flag, mode in (("use_cache", "on"), ("no_cache", "off"), ("cache_only", "only"))
        if flags.pop(flag, False)
    ]
    if len(modes) > 1:
        raise click.UsageError("Choose one of --cache, --no-cache and --cache-only.")
    grader_cache = not flags.pop("no_grader_cache", False)
    specified_flags = {name: value for name, value in flags.items() if value is not None}
    return check_options(
        specified_flags | {"cache": modes[0] if modes else None, "grader_cache": grader_cache}
    )


_NUMBER_PATTERN = r"\s*(-?\d+(?:\.\d+)?)\s*"


def _parse_scale(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[float, float] | None:
    if text is None:
        return None
    match = re.fullmatch(rf"{_NUMBER_PATTERN}(?:-|\.\.|:|,|to){_NUMBER_PATTERN}", text)
    if not match or float(match[1]) == float(match[2]):
        raise click.BadParameter(f"expected the worst score and the best, as in 1-5, not {text!r}.")
    return float(match[1]), float(match[2])


def _parse_columns(
    context: click.Context, parameter: click.Parameter, entries: tuple[str, ...]
) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise click.BadParameter(f"expected ROLE=NAME, as in case=task_id, not {entry!r}.")
    return dict(entry.split("=", 1) for entry in entries)


method_flags = compose_decorators(
    click.option(
        "--method",
        type=click.Choice(
            ["auto", "paired", "mcnemar", "sign-flip", "bootstrap", "unpaired", "newcombe", "welch"]
        ),
        default="auto",
        help="The test of a difference on new cases. Default: chosen from the design.",
    ),
    click.option(
        "--interval",
        type=click.Choice(["auto", "wilson", "clopper-pearson", "beta", "bootstrap"]),
        default="auto",
        help="The confidence interval of one system's rate. Default: chosen from the design.",
    ),
    click.option(
        "--reducer",
        default="mean",
        metavar="mean|pass@K|pass^K",
        help="Reduces a case's trials, for rankings and differences on new cases.",
    ),
)
read_flags = compose_decorators(
    click.option("--metric", metavar="NAME", help="The metric to read, where a file has several."),
    click.option(
        "--cluster", metavar="FIELD", help="The column, metadata field or var that groups related cases."
    ),
    click.option(
        "--scale",
        metavar="WORST-BEST",
        callback=_parse_scale,
        help="The range of a file's scores, such as 1-5.",
    ),
    click.option(
        "--column",
        "columns",
        metavar="ROLE=NAME",
        multiple=True,
        callback=_parse_columns,
        help="Name a table's column, as in case=task_id. May be repeated.",
    ),
    method_flags,
)


def pop_analysis_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Pop the statistical method and file reading flags from `flags`, and return them as keywords."""
    try:
        reducer = TrialReducer.parse(flags.pop("reducer"))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--reducer") from None
    keywords: dict[str, Any] = {
        "methods": StatisticalMethods(
            method=flags.pop("method"), interval=flags.pop("interval"), reducer=reducer
        )
    }
    if "metric" in flags:
        keywords["read_options"] = ReadOptions(
            **{name: flags.pop(name) for name in ("metric", "cluster", "scale", "columns")}
        )
    return keywords
