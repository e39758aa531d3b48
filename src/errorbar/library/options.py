"""Validate and convert the keyword arguments that correspond to CLI flags."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import msgspec
from msgspec.structs import fields

from errorbar.errors import InputError, format_suggestion
from errorbar.importers import ReadOptions
from errorbar.library.results import Report
from errorbar.library.suites import convert_to_builtins
from errorbar.parsing.conversion import convert_value
from errorbar.parsing.location import SourceLocation
from errorbar.records.gate_options import GATE_OPTIONS, select_gate_options
from errorbar.records.settings import IntervalName, MethodName, RunOptions, StatisticalMethods, TrialReducer
from errorbar.user_code import CallableRegistry

RunReference = str | os.PathLike[str] | Report
NameList = str | Sequence[str]
ProviderSpec = str | Callable[[Any], Any]

# The keywords that are accepted at run time. The TypedDicts below repeat them for type checkers.
RUN_KEYWORDS = tuple(
    name for name in RunOptions.__struct_fields__ if name not in ("recording", "confirms", "shard")
)
PLAN_KEYWORDS = (*(option.name for option in GATE_OPTIONS), "repeat")
READ_KEYWORDS = (
    *(option.name for option in select_gate_options("comparison", "report")),
    *("metric", "cluster", "scale", "columns", "method", "interval", "reducer"),
)


class GateKeywords(TypedDict, total=False):
    """The gate keywords that apply to any report."""

    min_pass_rate: float | None
    strict: bool | None
    allow_inconclusive: bool | None
    alpha: float | None
    error_budget: float | None
    block_broken: bool | None
    max_cost_ratio: float | None
    max_token_ratio: float | None
    max_latency_ratio: float | None
    target_delta: float | None


class PlanKeywords(GateKeywords, total=False):
    """The keywords of `plan`."""

    against: RunReference | None
    repeat: int | None
    tolerance: float | None
    max_calls: int | None


class AcceptKeywords(PlanKeywords, total=False):
    """The keywords that `accept` passes to its recording."""

    seed: int | None
    concurrency: int | None
    filters: NameList
    splits: NameList
    providers: NameList
    prompts: NameList
    accept_spent_holdout: bool
    use: ProviderSpec | Sequence[ProviderSpec]
    grader: ProviderSpec | None
    embedder: ProviderSpec | None
    metrics: NameList
    outputs: RunReference | None
    cache: bool | Literal["only"] | None
    grader_cache: bool
    scheduler: str | None
    max_cost: float | None
    requests_per_minute: float | None
    floor_and_ceiling: bool
    resend: bool


class RunKeywords(AcceptKeywords, total=False):
    """The keywords of `run` and `record_baseline`."""

    tags: NameList


class ReadKeywords(GateKeywords, total=False):
    """The keywords of `report`, `diff` and `rank`."""

    metric: str | None
    cluster: str | None
    scale: tuple[float, float] | None
    columns: Mapping[str, str]
    method: MethodName
    interval: IntervalName
    reducer: str


def parse_run_keywords(
    keywords: Mapping[str, Any], callables: CallableRegistry, accepted_names: Sequence[str] = RUN_KEYWORDS
) -> RunOptions:
    _reject_unknown_keywords(keywords, accepted_names)
    values = dict(keywords)
    for name, value in keywords.items():
        if isinstance(value, Report):
            values[name] = value.source
        elif name == "cache" and isinstance(value, bool):
            values[name] = "on" if value else "off"
        elif name in ("use", "grader", "embedder") and value is not None:
            specs = [
                f"python:{callables.register(spec)}" if callable(spec) else spec
                for spec in (value if isinstance(value, list | tuple) else [value])
            ]
            values[name] = specs if name == "use" or len(specs) != 1 else specs[0]
    return _build_struct(RunOptions, values)


def parse_read_keywords(keywords: Mapping[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    """Split `keywords` into the gate's options and the `read_options` and `methods` arguments."""
    _reject_unknown_keywords(keywords, READ_KEYWORDS)
    try:
        reducer = TrialReducer.parse(str(keywords.get("reducer") or "mean"))
    except ValueError as error:
        raise InputError(f"reducer: {error}") from None
    read_options = _build_struct(ReadOptions, keywords)
    if read_options.scale and read_options.scale[0] == read_options.scale[1]:
        raise InputError("scale: give the worst score and the best, as in (1, 5).")
    methods = _build_struct(StatisticalMethods, {**keywords, "reducer": reducer})
    return _build_struct(RunOptions, keywords), {"read_options": read_options, "methods": methods}


def convert_argument(name: str, value: Any, expected_type: Any) -> Any:
    """Convert `value` to `expected_type`, or raise an `InputError` that names the argument `name`."""
    return convert_value(
        convert_to_builtins(value, (name,), CallableRegistry()), expected_type, SourceLocation(name)
    )


def _reject_unknown_keywords(keywords: Mapping[str, Any], accepted_names: Sequence[str]) -> None:
    for name in keywords:
        if name not in accepted_names:
            raise InputError(f"unknown argument {name!r}. {format_suggestion(name, accepted_names)}")


def _build_struct[S: msgspec.Struct](struct_type: type[S], keywords: Mapping[str, Any]) -> S:
    values = {}
    for field in fields(struct_type):
        if (value := keywords.get(field.name)) is None:
            continue
        if field.default == () and isinstance(value, str):
            value = [value]
        if field.name in ("providers", "prompts") and not all(isinstance(name, str) for name in value):
            raise InputError(
                f"{field.name}: expected ids to select from the suite. To define them, use Suite()."
            )
        values[field.name] = convert_argument(field.name, value, field.type)
    return struct_type(**values)
