"""Read an Inspect log, as an `.eval` archive or JSON."""

import contextlib
from collections import Counter
from typing import Any

from msgspec import Struct, field

from errorbar.importers.base import Reader, ReadOptions, ResultSource, convert_value, parse_json
from errorbar.importers.run_builder import RunBuilder, drop_empty_settings, redact_settings
from errorbar.importers.scores import build_result, compute_optional_digest, convert_seconds_to_ms
from errorbar.parsing.location import SourceLocation
from errorbar.records.exchange import TokenCount, Usage
from errorbar.records.run import Run, TrialResult
lazy from errorbar.parsing.archives import list_archive_members, open_archive

# An unfinished log has only `_journal/start.json`.
_HEADER_MEMBERS = ("header.json", "_journal/start.json")


class InspectScore(Struct):
    value: Any = None
    explanation: str | None = None
    reason: str | None = None

    @property
    def is_excluded(self) -> bool:
        """Whether an operator excluded the score. Its value is then NaN, which is parsed as `None`."""
        return self.reason == "excluded" and self.value is None


class InspectModelUsage(Struct):
    input_tokens: TokenCount = 0
    output_tokens: TokenCount = 0
    input_tokens_cache_read: TokenCount | None = None
    input_tokens_cache_write: TokenCount | None = None
    reasoning_tokens: TokenCount | None = None
    total_cost: float | None = None


class InspectOutput(Struct):
    model: str | None = None
    completion: str | None = None
    choices: list[dict[str, Any]] = []


class InspectEvent(Struct, gc=False):
    event: str = ""
    model: Any = None
    cache: Any = None


class InspectSample(Struct):
    id: int | str
    epoch: int = 1
    input: str | list[dict[str, Any]] = ""
    target: str | list[str] = ""
    choices: list[str] | None = None
    output: InspectOutput = field(default_factory=InspectOutput)
    scores: dict[str, InspectScore] | None = None
    metadata: dict[str, Any] | None = None
    model_usage: dict[str, InspectModelUsage] = {}
    total_time: float | None = None
    error: dict[str, Any] | None = None
    invalidation: Any = None
    events: list[InspectEvent] = []


class InspectMetric(Struct):
    value: float | None = None
    params: dict[str, Any] = {}


class InspectScoreSummary(Struct):
    name: str
    scorer: str = ""
    reducer: str | None = None
    metrics: dict[str, InspectMetric] = {}

    @property
    def metric(self) -> str:
        return self.name if self.scorer in ("", self.name) else f"{self.scorer}.{self.name}"


class InspectResults(Struct):
    total_samples: int = 0
    scores: list[InspectScoreSummary] = []
    headline: dict[str, Any] | None = None
    early_stopping: Any = None


class InspectDataset(Struct):
    sample_ids: list[int | str] | None = None


class InspectEvalConfig(Struct):
    epochs: int | None = None
    score_on_error: bool | None = None


class InspectEvalSpec(Struct):
    task: str
    model: str
    created: str = ""
    dataset: InspectDataset = field(default_factory=InspectDataset)
    config: dict[str, Any] = {}
    task_args: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    model_generate_config: dict[str, Any] = {}
    sandbox: Any = None
    packages: dict[str, str] = {}
    scorers: list[dict[str, Any]] | None = None


class InspectPlan(Struct):
    steps: list[dict[str, Any]] = []
    config: dict[str, Any] = {}


class InspectLog(Struct):
    eval: InspectEvalSpec
    status: str = "started"
    plan: InspectPlan = field(default_factory=InspectPlan)
    results: InspectResults | None = None
    samples: list[InspectSample] | None = None


def is_log(source: ResultSource) -> bool:
    if source.kind == "zip":
        return not list_archive_members(source.path).isdisjoint(_HEADER_MEMBERS)
    return source.has_keys("eval", "plan") or source.has_keys("eval", "status", "version")


def read_log(source: ResultSource) -> InspectLog:
    return _read_archive(source) if source.kind == "zip" else source.convert_document(InspectLog)


def _read_archive(source: ResultSource) -> InspectLog:
    with open_archive(source.path) as archive:
        archive.check_size_limits()

        def read_member(name: str) -> Any:
            return parse_json(archive.read_member(name), f"{source.location}, {name}")

        log = convert_value(
            read_member(next(name for name in _HEADER_MEMBERS if name in archive.member_sizes)),
            InspectLog,
            source.location,
        )
        log.samples = [
            convert_value(read_member(name), InspectSample, SourceLocation(f"{source.location}, {name}"))
            for name in archive.member_sizes
            if name.startswith("samples/") and name.endswith(".json")
        ]
    return log


_LETTER_GRADES = {"C": True, "I": False, "N": False}
_BOOLEAN_WORDS = {"yes": True, "true": True, "no": False, "false": False}
_HARNESS_KEYS = {"max_connections": "concurrency", "timeout": "timeout_s", "max_retries": "retries"}
_LIMIT_KEYS = ("message_limit", "token_limit", "turn_limit", "time_limit", "working_limit", "cost_limit")


class InspectReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        return is_log(source)

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        log = read_log(source)
        if not log.samples:
            raise source.location.make_error(f"the log contains no samples. Its status is {log.status!r}.")
        builder = RunBuilder(source.path, "Inspect", options)
        results = log.results or InspectResults()
        config = convert_value(log.eval.config, InspectEvalConfig, source.location)
        values = [_flatten_scores(sample) for sample in log.samples]
        names = list(
            dict.fromkeys(
                name for scores in values for name, score in scores.items() if not score.is_excluded
            )
        )
        if not names and any(values):
            raise source.location.make_error("every score in the log has the reason 'excluded'.")
        metric = builder.select_metric(
            names or (["score"] if _have_all_errored(log.samples) else []),
            _find_primary_metric(results, names),
        )
        summary = next(
            (summary for summary in results.scores if summary.metric == metric), InspectScoreSummary(metric)
        )
        declared = (entry.params.get("cluster") for entry in summary.metrics.values())
        builder.cluster = builder.cluster or next((name for name in declared if isinstance(name, str)), None)
        system = builder.get_or_add_system(log.eval.model, *_extract_settings(log))
        order = {str(name): index for index, name in enumerate(log.eval.dataset.sample_ids or ())}
        pairs = zip(log.samples, values, strict=True)
        excluded_counts: Counter[str] = Counter()
        for sample, scores in sorted(pairs, key=lambda pair: (order.get(str(pair[0].id), 0), pair[0].epoch)):
            if _is_excluded(scores, metric):
                excluded_counts[str(sample.id)] += 1
                builder.excluded_counts["excluded from scoring in Inspect"] += 1
                continue
            case_index = builder.add_case_from_fields(
                str(sample.id), _compute_fingerprint(sample), sample.metadata
            )
            is_score_valid = config.score_on_error or not sample.error or _has_later_scorer_error(sample, log)
            score = scores.get(metric) if is_score_valid else None
            builder.add_trial(
                system,
                case_index,
                _build_result(sample, score, metric, log.eval.model, builder),
                sample.epoch,
            )
        if log.status != "success":
            builder.incomplete_reasons.append(f"The eval did not finish: its status is {log.status!r}.")
        if results.early_stopping:
            builder.unordered = True
            builder.notes.append(
                "Inspect stopped some samples early, so cases have unequal numbers of trials."
            )
        elif log.status != "success" or results.total_samples > len(log.samples):
            for name in list(order) or [case.id for case in builder.cases]:
                if (trial_count := (config.epochs or 1) - excluded_counts[name]) > 0:
                    builder.set_planned_trials(
                        system, [builder.add_case_from_fields(name, None, None)], trial_count
                    )
            if (total := max(results.total_samples, len(order) * (config.epochs or 1))) > len(log.samples):
                builder.incomplete_reasons.append(
                    f"{total:,} trials were planned, and the log holds {len(log.samples):,}."
                )
        _record_reported_metric(summary, log.eval.model, builder)
        return builder.build_run(log.eval.task, log.eval.created, version=log.eval.packages.get("inspect_ai"))


def _is_excluded(scores: dict[str, InspectScore], metric: str) -> bool:
    """Return whether the sample is excluded from `metric`.

    An exclusion replaces a scorer's entire mapping of scores. An unscored sample records the exclusion under
    only one scorer.
    """
    if metric in scores:
        return scores[metric].is_excluded
    return any(score.is_excluded for score in scores.values())


def _have_all_errored(samples: list[InspectSample]) -> bool:
    return all(sample.error for sample in samples)


def _has_later_scorer_error(sample: InspectSample, log: InspectLog) -> bool:
    """Return whether a scorer raised an exception after the earlier scorers finished.

    Scorers run in order, and Inspect keeps the scores recorded before the exception.
    """
    declared = [scorer.get("name") for scorer in log.eval.scorers or ()]
    scored = list(sample.scores or ())
    return len(scored) < len(declared) and scored == declared[: len(scored)]


def _flatten_scores(sample: InspectSample) -> dict[str, InspectScore]:
    """Return the scores by metric name. A scorer that returns a mapping produces one metric per key."""
    values: dict[str, InspectScore] = {}
    for scorer, score in (sample.scores or {}).items():
        if isinstance(score.value, dict):
            values |= {
                f"{scorer}.{key}": InspectScore(item, score.explanation) for key, item in score.value.items()
            }
        else:
            values[scorer] = score
    return values


def _find_primary_metric(results: InspectResults, names: list[str]) -> str | None:
    """Return the metric that Inspect reports first: the declared headline, or else the first score."""
    if headline := results.headline:
        return InspectScoreSummary(
            headline.get("score") or headline.get("scorer") or "", headline.get("scorer") or ""
        ).metric
    summarized = (summary.metric for summary in results.scores if summary.metric in names)
    return next(summarized, None) if results.scores else next(iter(names), None)


def _extract_settings(log: InspectLog) -> tuple[dict[str, Any], dict[str, Any]]:
    spec = log.eval
    generation = spec.model_generate_config | log.plan.config
    harness = {name: generation.pop(inspect_key, None) for inspect_key, name in _HARNESS_KEYS.items()}
    sandbox = spec.sandbox.get("type") if isinstance(spec.sandbox, dict) else spec.sandbox
    steps = [{"solver": step.get("solver"), "params": step.get("params")} for step in log.plan.steps]
    config = generation | {"plan": steps, "task_args": spec.task_args, "model_args": spec.model_args}
    limits = {name: spec.config.get(name) for name in _LIMIT_KEYS}
    isolation = sandbox[0] if isinstance(sandbox, list) and sandbox else sandbox
    return {"model": spec.model} | redact_settings(config), drop_empty_settings(
        **harness, **limits, isolation=isolation
    )


def _compute_fingerprint(sample: InspectSample) -> str | None:
    # Messages get new ids in each run, and choices can be shuffled.
    sample_input = sample.input
    content = (
        sample_input
        if isinstance(sample_input, str)
        else [[turn.get("role"), turn.get("content")] for turn in sample_input]
    )
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    choices_by_letter = {chr(ord("A") + index): choice for index, choice in enumerate(sample.choices or ())}
    return compute_optional_digest(
        [
            content,
            sorted(choices_by_letter.get(target, target) for target in targets),
            sorted(choices_by_letter.values()),
        ]
    )


def _parse_score(value: Any, description: str, builder: RunBuilder) -> float:
    if value == "P":
        builder.scale.scored = True
        return 0.5
    if isinstance(value, str):
        value = _LETTER_GRADES.get(value, _BOOLEAN_WORDS.get(value.lower(), value))
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    if not isinstance(value, int | float):
        raise builder.location.make_error(
            f"{description} is {value!r:.40}, which is not a grade or a number. Choose another --metric."
        )
    return builder.scale.convert_score(value, builder.location, description)


def _build_result(
    sample: InspectSample, score: InspectScore | None, metric: str, model: str, builder: RunBuilder
) -> TrialResult:
    number = None
    if score and score.value is not None and not sample.invalidation:
        number = _parse_score(score.value, f"{metric!r} of sample {sample.id!r}", builder)
    reason = score.explanation if score else None
    if sample.error and not (reason and number is not None):
        reason = str(sample.error.get("message"))
    model_usage = sample.model_usage.get(model)
    usage = model_usage and Usage(
        input_tokens=model_usage.input_tokens
        + (model_usage.input_tokens_cache_read or 0)
        + (model_usage.input_tokens_cache_write or 0),
        output_tokens=model_usage.output_tokens,
        cached_tokens=model_usage.input_tokens_cache_read,
        cache_write_tokens=model_usage.input_tokens_cache_write,
        reasoning_tokens=model_usage.reasoning_tokens,
    )
    output = sample.output
    completion = output.completion or next(
        (choice.get("message", {}).get("content") for choice in output.choices), None
    )
    calls = [event for event in sample.events if event.event == "model" and event.model == model]
    return build_result(
        number,
        "the sample was invalidated" if sample.invalidation else reason,
        digest=compute_optional_digest(completion),
        latency_ms=convert_seconds_to_ms(sample.total_time),
        usage=usage,
        cost_usd=model_usage and model_usage.total_cost,
        model=output.model if output.choices else None,
        replayed=any(call.cache == "read" for call in calls),
    )


def _record_reported_metric(summary: InspectScoreSummary, system: str, builder: RunBuilder) -> None:
    name = next((name for name in ("accuracy", "mean") if name in summary.metrics), None)
    if name is None or (value := summary.metrics[name].value) is None:
        return
    # vitals, which writes these logs from R, states accuracy in percent.
    if name == "accuracy" and value > 1 and max(builder.scale.best, builder.scale.worst) == 1:
        value /= 100
    reducer = summary.reducer or "mean"
    builder.record_reported_metric(
        system,
        name,
        value,
        f"Inspect drops errors, takes the {reducer} of each sample's epochs, and averages those",
    )
