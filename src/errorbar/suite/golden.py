"""Load a golden dataset, which has inputs and expected outputs but no providers, as a suite."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import Struct

from errorbar.checks import CHECKS
from errorbar.parsing.conversion import RawValue, convert_value
from errorbar.parsing.location import SourceLocation
from errorbar.parsing.tables import fold_column_name
from errorbar.parsing.yaml_files import convert_scalars_to_text
from errorbar.records.ledger import Split
from errorbar.records.settings import Repeat
from errorbar.suite.cases import GROUPING_KEYS, NEGATION_PREFIX, LocatedCaseSpec
from errorbar.suite.spec import CaseDefaults, CaseSpec, NonEmptyString, SuiteSpec
from errorbar.templates import find_template_variables

_EXPECTED_OUTPUT_TEMPLATE = "{{ expected_output }}"
_RUBRIC = "The answer is correct: it agrees with the reference answer on every point that was asked."
_CHECKS_WITHOUT_EXPECTED_VALUE = frozenset(
    {"is-json", "contains-json", "criteria", "citations"} | {"expression", "javascript", "promptfoo-python"}
)
"""The `value` of these checks is a schema, a list or a program. Data must never run as code."""


class GoldenSample(Struct, kw_only=True, forbid_unknown_fields=True):
    """One input of a golden dataset, with its expected output."""

    id: str | None = None
    input: RawValue
    expected_output: RawValue = None
    metadata: dict[str, RawValue] = {}


class GoldenDataset(Struct, kw_only=True, forbid_unknown_fields=True):
    """A golden dataset: inputs with their expected outputs."""

    name: NonEmptyString | None = None
    description: str | None = None
    schema_version: str | None = None
    metadata: RawValue = None
    repetitions: Repeat | None = None
    metrics: list[RawValue] | str = []
    splits: dict[str, Split] = {}
    samples: list[GoldenSample]


def is_golden_dataset(document: dict[str, Any]) -> bool:
    return "samples" in document and "tests" not in document


def read_golden_dataset(
    document: Any, metrics: Sequence[str], location: SourceLocation
) -> tuple[SuiteSpec, Iterator[LocatedCaseSpec]]:
    """Return the suite spec and the case specs of `document`. Nonempty `metrics` override the file's."""
    dataset = convert_value(document, GoldenDataset, location)
    selected_metrics = [name.strip() for flag in metrics for name in flag.split(",")] or dataset.metrics
    if not selected_metrics:
        raise location.make_error(
            "the dataset names no metric. Add 'metrics', or pass --metric (such as exact-match)."
        )
    item_location = SourceLocation("--metric") if metrics else location.get_child("metrics")
    metric_list = [selected_metrics] if isinstance(selected_metrics, str) else selected_metrics
    checks = [
        _convert_metric_to_check(metric, item_location.get_child(index))
        for index, metric in enumerate(metric_list)
    ]
    spec = SuiteSpec(repeat=dataset.repetitions, defaults=CaseDefaults(checks=checks), splits=dataset.splits)
    used_vars = (
        [name for name in GROUPING_KEYS if name in str(checks)]
        if "metadata" in find_template_variables(checks)
        else []
    )
    samples = ((sample, location.get_child("samples", index)) for index, sample in enumerate(dataset.samples))
    return spec, (
        (_convert_sample_to_case(sample, item_location, used_vars), item_location)
        for sample, item_location in samples
    )


def _convert_metric_to_check(metric: Any, location: SourceLocation) -> dict[str, Any]:
    """Return the check settings for `metric`. Its `value` defaults to the sample's expected output."""
    settings = dict(metric) if isinstance(metric, dict) else {"type": metric}
    if "type" not in settings and "name" in settings:
        settings["type"] = settings.pop("name")
    name = str(settings.get("type")).removeprefix(NEGATION_PREFIX)
    try:
        check_class = CHECKS.find(name)
    except ValueError as error:
        raise location.make_error(str(error)) from None
    if "value" in settings:
        return settings
    if check_class is CHECKS.find("llm-rubric"):
        return {"value": _RUBRIC, "reference": _EXPECTED_OUTPUT_TEMPLATE} | settings
    takes_expected = "value" in check_class.__struct_fields__ and name not in _CHECKS_WITHOUT_EXPECTED_VALUE
    return settings | {"value": _EXPECTED_OUTPUT_TEMPLATE} if takes_expected else settings


def _convert_sample_to_case(
    sample: GoldenSample, location: SourceLocation, used_vars: Collection[str]
) -> CaseSpec:
    if sample.input is None:
        raise location.get_child("input").make_error("the sample's input is empty.")
    metadata = dict(sample.metadata)
    case_settings = {"id": sample.id, "tags": metadata.pop("tags", None)}
    for key in sample.metadata:
        if (label := fold_column_name(str(key))) in GROUPING_KEYS:
            case_settings[label] = metadata[key] if label in used_vars else metadata.pop(key)
    spec = convert_value(case_settings, CaseSpec, location.get_child("metadata"))
    variables = (sample.input if isinstance(sample.input, dict) else {}) | {"input": sample.input}
    if sample.expected_output is not None:
        variables["expected_output"] = sample.expected_output
    if metadata:
        variables["metadata"] = metadata
    spec.vars = convert_scalars_to_text(variables)
    return spec
