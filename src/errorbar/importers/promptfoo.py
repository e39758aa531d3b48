"""Read promptfoo's `--output` files: JSON of any version, and JSON Lines."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from errorbar.importers.base import Reader, ReadOptions, ResultSource, convert_value
from errorbar.importers.run_builder import RunBuilder, SystemTrials, drop_empty_settings, redact_settings
from errorbar.importers.scores import build_check_result, build_result, compute_optional_digest, shorten_text
from errorbar.records.exchange import NamedScore, TokenCount, Usage
from errorbar.records.run import Run, TrialResult

_FAILURE_REASON_ERROR = 2
_RUNTIME_VARS = ("__", "_conversation", "sessionId")


class PromptfooGradingResult(Struct, rename="camel"):
    passed: bool = field(name="pass", default=False)
    reason: Any = None
    assertion: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    component_results: list[PromptfooGradingResult | None] | None = None

    @property
    def components(self) -> list[PromptfooGradingResult]:
        return [part for part in self.component_results or [self] if part]

    @property
    def has_grader_error(self) -> bool:
        return (self.metadata or {}).get("graderError") is True

    def may_be_grader_error(self, *, by_threshold: bool) -> bool:
        """Return whether a grader error may have caused this failure."""
        if not self.component_results:
            return self.has_grader_error
        grader_error_flags = []
        parts = iter(self.components)
        for part in parts:
            if not part.passed:
                group = (part.metadata or {}).get("assertionSet")
                has_threshold = isinstance(group, dict) and group.get("threshold") is not None
                grader_error_flags.append(
                    part.has_grader_error or part.may_be_grader_error(by_threshold=has_threshold)
                )
            # The members of a set are listed again after it.
            for _ in part.component_results or ():
                next(parts, None)
        return any(grader_error_flags) and (by_threshold or all(grader_error_flags))


class _PromptfooTokenUsage(Struct):
    prompt: TokenCount | None = None
    completion: TokenCount | None = None


class PromptfooResponse(Struct, rename="camel"):
    output: Any = None
    error: Any = None
    cached: bool | None = None
    token_usage: _PromptfooTokenUsage | None = None


class PromptfooTestCase(Struct):
    description: Any = None
    vars: dict[str, Any] | None = None
    checks: list[dict[str, Any]] | None = field(name="assert", default=None)
    threshold: float | None = None
    options: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


class PromptfooProviderInfo(Struct, frozen=True):
    id: str | None = None
    label: str | None = None


class _PromptfooPromptMetrics(Struct, rename="camel"):
    test_pass_count: int = 0
    test_fail_count: int = 0
    test_error_count: int = 0


class PromptfooPromptInfo(Struct):
    raw: Any = None
    label: str | None = None
    display: str | None = None
    metrics: _PromptfooPromptMetrics | None = None


class PromptfooResultRow(Struct, rename="camel"):
    success: bool
    prompt: PromptfooPromptInfo
    provider: PromptfooProviderInfo = PromptfooProviderInfo()
    score: float | None = None
    error: Any = None
    failure_reason: int | None = None
    grading_result: PromptfooGradingResult | None = None
    named_scores: dict[str, float | bool | None] | None = None
    response: PromptfooResponse | None = None
    test_case: PromptfooTestCase | None = None
    vars: dict[str, Any] | None = None
    prompt_idx: int | None = None
    test_idx: int | None = None
    repeat_group_id: str | None = None
    latency_ms: float | None = None
    cost: float | None = None

    @property
    def inputs(self) -> dict[str, Any]:
        variables = self.test_case.vars if self.test_case and self.test_case.vars is not None else self.vars
        return {
            name: value for name, value in (variables or {}).items() if not name.startswith(_RUNTIME_VARS)
        }

    @property
    def is_error(self) -> bool:
        if self.failure_reason == _FAILURE_REASON_ERROR:
            return True
        if self.success:
            return False
        if self.grading_result:
            # promptfoo reports a grader error as a failure.
            has_threshold = self.test_case is not None and self.test_case.threshold is not None
            return self.grading_result.may_be_grader_error(by_threshold=has_threshold)
        # Older files set `error` on failures too, so only a missing or errored response is an error.
        return not self.failure_reason and (self.response is None or bool(self.response.error))


class _PromptfooTableHead(Struct):
    prompts: list[PromptfooPromptInfo | str] = []


class _PromptfooTable(Struct):
    head: _PromptfooTableHead


class _PromptfooStats(Struct, frozen=True):
    successes: int | None = None
    failures: int | None = None
    errors: int | None = None


class PromptfooSummary(Struct):
    results: list[PromptfooResultRow]
    timestamp: str | None = None
    prompts: list[PromptfooPromptInfo] = []
    table: _PromptfooTable | None = None
    stats: _PromptfooStats = _PromptfooStats()


class PromptfooOutputFile(Struct, rename="camel"):
    results: PromptfooSummary
    config: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    runtime_options: dict[str, Any] | None = None


class PromptfooReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        return _normalize_document(source) is not None or _has_result_rows(source)

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        if document := _normalize_document(source):
            file = convert_value(document, PromptfooOutputFile, source.location)
        else:
            file = PromptfooOutputFile(
                PromptfooSummary(
                    [
                        convert_value(row, PromptfooResultRow, location)
                        for location, row in source.iterate_records()
                    ]
                )
            )
        summary = file.results
        rows = sorted(summary.results, key=lambda row: (row.test_idx or 0, row.prompt_idx or 0))
        builder = RunBuilder(source.path, "promptfoo", options)
        named = (name for row in rows for name in row.named_scores or ())
        metric = builder.select_metric(["pass", "score", *named], "pass")
        systems = _add_systems(rows, file, builder)
        kept = [metric in ("pass", "score") or metric in (row.named_scores or ()) for row in rows]
        cases = list(identify_cases(rows))
        measured = {name for (name, _), keep in zip(cases, kept, strict=True) if keep}
        for row, (name, fingerprint), keep in zip(rows, cases, kept, strict=True):
            if not (keep or (row.is_error and name in measured)):
                builder.excluded_counts[f"results that have no {metric!r}"] += 1
                continue
            metadata = (row.test_case and row.test_case.metadata) or {}
            tags = metadata.get("tags")
            tags = map(str, tags) if isinstance(tags, list) else [tags] if isinstance(tags, str) else []
            case_index = builder.add_case_from_fields(name, fingerprint, row.inputs | metadata, tags)
            builder.add_trial(
                systems[_get_system_key(row)], case_index, _build_result(row, metric, name, builder)
            )
        reported_count = sum(
            filter(None, (summary.stats.successes, summary.stats.failures, summary.stats.errors))
        )
        if reported_count > len(rows):
            builder.incomplete_reasons.append(
                f"promptfoo counted {reported_count:,} results, and the file holds {len(rows):,}."
            )
        if metric == "pass":
            _record_reported_metrics(rows, summary, systems, builder)
        description = (file.config or {}).get("description")
        version = (file.metadata or {}).get("promptfooVersion")
        return builder.build_run(description and str(description), summary.timestamp, version=version)


def _normalize_document(source: ResultSource) -> dict[str, Any] | None:
    """Return the document with its summary under `results`, or `None` if it is not promptfoo output.

    The Node API returns the summary without that wrapper.
    """
    if not source.has_keys("results"):
        return None
    for document in (source.document, {"results": source.document}):
        summary = document["results"]
        if (
            isinstance(summary, dict)
            and {"stats", "version"} <= summary.keys()
            and isinstance(summary.get("results"), list)
        ):
            return document
    return None


def _has_result_rows(source: ResultSource) -> bool:
    return source.has_record_keys("success", "prompt", "provider", "promptIdx")


def _get_system_key(row: PromptfooResultRow) -> tuple[int | None, PromptfooProviderInfo, str]:
    label = row.prompt.label or row.prompt.display or ""
    # A row that failed early can lack its provider's label, so prefer the prompt index if it is set.
    return (
        (None, row.provider, label)
        if row.prompt_idx is None
        else (row.prompt_idx, PromptfooProviderInfo(), "")
    )


def _add_systems(
    rows: list[PromptfooResultRow], file: PromptfooOutputFile, builder: RunBuilder
) -> dict[Hashable, SystemTrials]:
    examples: dict[Hashable, PromptfooResultRow] = {}
    for row in sorted(rows, key=lambda row: (row.is_error, row.prompt_idx or 0)):
        examples.setdefault(_get_system_key(row), row)
    table = file.results.table
    if table and rows and rows[0].prompt_idx is None and len(table.head.prompts) > len(examples):
        raise builder.location.make_error(
            "some providers or prompts are indistinguishable. Give each a label in promptfoo."
        )
    parts = {
        system_key: (
            row.provider.label or row.provider.id or "",
            row.prompt.label or row.prompt.display or "",
        )
        for system_key, row in examples.items()
    }
    providers, prompts = ({part[side] for part in parts.values()} for side in (0, 1))
    runtime = ((file.config or {}).get("evaluateOptions") or {}) | (file.runtime_options or {})
    harness = drop_empty_settings(
        concurrency=runtime.get("maxConcurrency"), timeout_s=(runtime.get("timeoutMs") or 0) / 1000 or None
    )
    systems = {}
    for system_key, row in sorted(examples.items(), key=lambda item: item[1].prompt_idx or 0):
        provider, prompt = parts[system_key]
        name_parts = [provider] if len(providers) > 1 or len(prompts) == 1 else []
        if len(prompts) > 1:
            name_parts.append(shorten_text(prompt, MAX_NAME_LENGTH))
        name = "/".join(filter(None, name_parts)) or builder.name
        if name in builder.systems:
            name = f"{name} ({len(builder.systems) + 1})"
        template = _find_prompt(row, file.results)
        config = drop_empty_settings(model=row.provider.id, prompt=template and template.raw)
        systems[system_key] = builder.get_or_add_system(
            name, _extract_provider_settings(row.provider, file) | config, harness
        )
    return systems


def _find_prompt(row: PromptfooResultRow, summary: PromptfooSummary) -> PromptfooPromptInfo | None:
    listed = row.prompt_idx is not None and 0 <= row.prompt_idx < len(summary.prompts)
    return summary.prompts[row.prompt_idx or 0] if listed else None


def _extract_provider_settings(provider: PromptfooProviderInfo, file: PromptfooOutputFile) -> dict[str, Any]:
    listed = (file.config or {}).get("providers")
    matches = [
        entry.get("config")
        for entry in (listed if isinstance(listed, list) else [])
        if isinstance(entry, dict)
        and (entry.get("label") == provider.label if provider.label else entry.get("id") == provider.id)
    ]
    return redact_settings(matches[0]) if len(matches) == 1 and isinstance(matches[0], dict) else {}


def _build_result(row: PromptfooResultRow, metric: str, case: str, builder: RunBuilder) -> TrialResult:
    value = {**(row.named_scores or {}), "pass": row.success, "score": row.score}.get(metric)
    if row.is_error or value is None:
        score = None
    elif metric == "pass":
        score = float(value)
    else:
        score = builder.scale.convert_score(value, builder.location, f"{metric!r} of case {case!r}")
    response = row.response or PromptfooResponse()
    tokens = None if response.cached else response.token_usage
    # An assertion's score is higher if better. A derived metric has no assertion, and no known direction.
    named_scores = {
        name: NamedScore(name, float(number), "higher")
        for name, number in (row.named_scores or {}).items()
        if number is not None and name != metric
    }
    checks = tuple(
        replace(
            build_check_result(
                str(part.assertion.get("type")),
                None if part.has_grader_error else part.passed,
                str(part.reason or ""),
            ),
            named_score=named_scores.get(str(part.assertion.get("metric"))),
        )
        for part in (row.grading_result.components if row.grading_result else ())
        if part.assertion
    )
    return build_result(
        score,
        str(row.error or ""),
        checks=checks,
        digest=compute_optional_digest(response.output),
        latency_ms=row.latency_ms,
        usage=tokens and Usage(input_tokens=tokens.prompt, output_tokens=tokens.completion),
        # promptfoo writes 0 for a model whose price it does not know.
        cost_usd=row.cost or None,
        replayed=bool(response.cached),
    )


def _record_reported_metrics(
    rows: list[PromptfooResultRow],
    summary: PromptfooSummary,
    systems: dict[Hashable, SystemTrials],
    builder: RunBuilder,
) -> None:
    rows_by_system: dict[Hashable, list[PromptfooResultRow]] = {}
    for row in rows:
        rows_by_system.setdefault(_get_system_key(row), []).append(row)
    for system_key, system_rows in rows_by_system.items():
        passed, total = sum(row.success for row in system_rows), len(system_rows)
        prompt = _find_prompt(system_rows[0], summary)
        if prompt and (totals := prompt.metrics):
            reported_count = totals.test_pass_count + totals.test_fail_count + totals.test_error_count
            if reported_count >= total:
                passed, total = totals.test_pass_count, reported_count
        explanation = "promptfoo divides passes by all results, errors included"
        builder.record_reported_metric(
            systems[system_key].info.name, "pass rate", passed / total, explanation
        )


MAX_NAME_LENGTH = 60
_ASSERTION_KEYS = ("type", "value", "threshold", "weight", "transform", "config")
_OPTION_KEYS = ("prefix", "suffix", "transform", "transformVars", "rubricPrompt")


def identify_cases(rows: list[PromptfooResultRow]) -> Iterator[tuple[str, str | None]]:
    """Return each row's case id and fingerprint.

    Each repeat has its own test index, so the index cannot identify a case.
    """
    fingerprints = [_compute_fingerprint(row) for row in rows]
    # The oldest files name a test's assertions only where they were graded.
    graded = [
        compute_optional_digest(
            _normalize_assertions([part.assertion or {} for part in row.grading_result.components])
        )
        if row.grading_result and not row.test_case
        else None
        for row in rows
    ]
    checks_by_fingerprint = {
        content: checks for content, checks in zip(fingerprints[::-1], graded[::-1], strict=True) if checks
    }
    keys: list[Hashable] = [
        row.repeat_group_id or (_format_title(row), content, checks or checks_by_fingerprint.get(content))
        for row, content, checks in zip(rows, fingerprints, graded, strict=True)
    ]
    first: dict[Hashable, tuple[PromptfooResultRow, str | None]] = {}
    for key, row, content in zip(keys, rows, fingerprints, strict=True):
        first.setdefault(key, (row, content))
    titles = Counter(_format_title(row) for row, _ in first.values())
    name_counts: Counter[str] = Counter()
    cases = {}
    for key, (row, content) in first.items():
        name = _format_title(row)
        if titles[name] > 1:
            name = f"{name} [{(content or '')[:8]}]"
        name_counts[name] += 1
        cases[key] = (name if name_counts[name] == 1 else f"{name} ({name_counts[name]})", content)
    return map(cases.__getitem__, keys)


def _format_title(row: PromptfooResultRow) -> str:
    if row.test_case and row.test_case.description:
        return str(row.test_case.description)
    return (
        shorten_text(
            ", ".join(f"{name}={value}" for name, value in sorted(row.inputs.items())), MAX_NAME_LENGTH
        )
        or "test"
    )


def _compute_fingerprint(row: PromptfooResultRow) -> str | None:
    test = row.test_case or PromptfooTestCase()
    options = [(test.options or {}).get(key) for key in _OPTION_KEYS]
    return compute_optional_digest([row.inputs, _normalize_assertions(test.checks), test.threshold, options])


def _normalize_assertions(checks: list[dict[str, Any]] | None) -> list[Any]:
    return [
        [*map(check.get, _ASSERTION_KEYS), _normalize_assertions(check.get("assert"))]
        for check in checks or ()
    ]
