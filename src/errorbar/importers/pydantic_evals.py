"""Read a pydantic-evals report, as `EvaluationReportAdapter.dump_json` writes it."""

import re
from statistics import fmean
from typing import Any

from msgspec import Struct

from errorbar.importers.base import Reader, ReadOptions, ResultSource
from errorbar.importers.run_builder import RunBuilder, redact_settings
from errorbar.importers.scores import (
    build_check_result,
    build_result,
    compute_optional_digest,
    convert_seconds_to_ms,
)
from errorbar.records.exchange import Usage
from errorbar.records.run import Run, TrialResult

_ASSERTIONS_METRIC = "assertions"
_REPEAT = re.compile(r" \[(\d{1,9})/(\d{1,9})\]$")


class _PydanticEvaluationResult(Struct):
    value: bool | float | None
    reason: str | None = None


class _PydanticEvaluatorFailure(Struct):
    name: str
    error_message: str = ""


class _PydanticReportCase(Struct):
    name: str
    source_case_name: str | None = None
    inputs: Any = None
    expected_output: Any = None
    metadata: Any = None
    output: Any = None
    assertions: dict[str, _PydanticEvaluationResult] = {}
    scores: dict[str, _PydanticEvaluationResult] = {}
    metrics: dict[str, float | None] = {}
    evaluator_failures: list[_PydanticEvaluatorFailure] = []
    task_duration: float | None = None
    error_message: str | None = None

    @property
    def id(self) -> str:
        return self.source_case_name or self.name

    @property
    def has_error(self) -> bool:
        return self.error_message is not None or bool(self.evaluator_failures)

    def has_metric(self, metric: str) -> bool:
        return (
            bool(self.assertions) if metric == _ASSERTIONS_METRIC else metric in self.assertions | self.scores
        )


class _PydanticReport(Struct):
    name: str
    cases: list[_PydanticReportCase]
    failures: list[_PydanticReportCase] = []
    dataset_name: str | None = None
    experiment_metadata: dict[str, Any] | None = None


class PydanticEvalsReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        if not source.has_keys("name", "cases") or not isinstance(cases := source.document["cases"], list):
            return False
        return source.has_keys("failures") or any(
            isinstance(case, dict) and _ASSERTIONS_METRIC in case for case in cases[:1]
        )

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        builder = RunBuilder(source.path, "pydantic-evals", options)
        report = source.convert_document(_PydanticReport)
        cases = report.cases + report.failures
        metric_names = [name for case in cases for name in case.assertions | case.scores]
        has_assertions = any(case.assertions for case in cases) or (
            not metric_names and any(case.has_error for case in cases)
        )
        metric = builder.select_metric(
            [_ASSERTIONS_METRIC, *metric_names] if has_assertions else metric_names, _ASSERTIONS_METRIC
        )
        system = builder.get_or_add_system(report.name, redact_settings(report.experiment_metadata))
        for case in cases:
            if not (case.has_metric(metric) or case.has_error):
                builder.excluded_counts[f"results that have no {metric!r}"] += 1
                continue
            fields = case.metadata if isinstance(case.metadata, dict) else None
            case_index = builder.add_case_from_fields(
                case.id, compute_optional_digest([case.inputs, case.expected_output]), fields
            )
            repeat = _REPEAT.search(case.name) if case.source_case_name else None
            builder.add_trial(
                system, case_index, _build_result(case, metric, builder), int(repeat[1]) if repeat else 1
            )
            if repeat:
                builder.set_planned_trials(system, [case_index], int(repeat[2]))
        if (
            metric == _ASSERTIONS_METRIC
            and (pass_rate := _compute_assertion_pass_rate(report.cases)) is not None
        ):
            explanation = (
                "pydantic-evals drops errors and averages single assertions, so a case can earn part marks"
            )
            builder.record_reported_metric(report.name, _ASSERTIONS_METRIC, pass_rate, explanation)
        return builder.build_run(report.dataset_name)


def _build_result(case: _PydanticReportCase, metric: str, builder: RunBuilder) -> TrialResult:
    checks = [
        build_check_result(name, bool(evaluation.value), evaluation.reason)
        for name, evaluation in case.assertions.items()
    ]
    checks += [
        build_check_result(failure.name, None, failure.error_message) for failure in case.evaluator_failures
    ]
    first_unpassed = next((check for check in checks if check.outcome != "pass"), None)
    reason = case.error_message or (
        (first_unpassed.reason or f"{first_unpassed.name} did not hold") if first_unpassed else None
    )
    score = None
    if metric == _ASSERTIONS_METRIC and case.error_message is None:
        score = first_unpassed.score if first_unpassed else 1.0
    elif (evaluation := (case.assertions | case.scores).get(metric)) and evaluation.value is not None:
        score = builder.scale.convert_score(
            evaluation.value, builder.location, f"{metric!r} of case {case.name!r}"
        )
        reason = evaluation.reason
    tokens = {
        name: int(count) for name in ("input_tokens", "output_tokens") if (count := case.metrics.get(name))
    }
    return build_result(
        score,
        reason,
        checks=tuple(checks),
        digest=compute_optional_digest(case.output),
        latency_ms=convert_seconds_to_ms(case.task_duration),
        usage=Usage(**tokens) if tokens else None,
        cost_usd=case.metrics.get("cost"),
    )


def _compute_assertion_pass_rate(cases: list[_PydanticReportCase]) -> float | None:
    """Return the assertion pass rate, pooled per repeated case or else over the whole report."""
    groups: dict[str | None, list[bool]] = {}
    for case in cases:
        groups.setdefault(case.source_case_name, []).extend(
            bool(evaluation.value) for evaluation in case.assertions.values()
        )
    pass_rates = [fmean(values) for values in groups.values() if values]
    return fmean(pass_rates) if pass_rates else None
