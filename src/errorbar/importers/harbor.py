"""Read a Harbor job directory, in which each trial has a subdirectory with a `result.json`."""

from datetime import datetime
from typing import Any

from msgspec import Struct, field, structs

from errorbar.importers.base import Reader, ReadOptions, ResultSource
from errorbar.importers.run_builder import RunBuilder, SystemTrials, drop_empty_settings, redact_settings
from errorbar.importers.scores import build_result, compute_elapsed_ms, compute_optional_digest
from errorbar.records.exchange import TokenCount, Usage
from errorbar.records.run import Run, TrialResult

# The agent causes these exceptions, so the verifier's reward remains valid.
_AGENT_EXCEPTIONS = {
    "AgentTimeoutError",
    "NonZeroAgentExitCodeError",
    "ContextWindowExceededError",
    "ContextLengthExceededError",
    "OutputTokenExceededError",
    "OutputLengthExceededError",
    "AgentSafetyRefusalError",
    "ContentPolicyViolationError",
}
_AGGREGATION_NOTE = (
    "Harbor averages all trials of an agent and model, and its older versions count one with no reward as 0"
)


class _HarborExceptionInfo(Struct):
    exception_type: str
    exception_message: str = ""
    policy: dict[str, Any] = {}

    @property
    def invalidates_reward(self) -> bool:
        return not self.policy.get("has_valid_reward", self.exception_type in _AGENT_EXCEPTIONS)


class _HarborModelInfo(Struct):
    name: str


class _HarborAgentInfo(Struct):
    name: str
    version: str | None = None
    model_info: _HarborModelInfo | None = None


class _HarborUsage(Struct):
    n_input_tokens: TokenCount | None = None
    n_cache_tokens: TokenCount | None = None
    n_output_tokens: TokenCount | None = None
    cost_usd: float | None = None


class _HarborVerifierResult(Struct):
    rewards: dict[str, float | None] | None = None


class _HarborTiming(Struct):
    started_at: datetime | None = None
    finished_at: datetime | None = None


class _HarborStepResult(Struct):
    agent_result: _HarborUsage | None = None
    exception_info: _HarborExceptionInfo | None = None


class _HarborTrialConfig(Struct):
    agent: dict[str, Any] = {}
    environment: dict[str, Any] = {}
    timeout_multiplier: float | None = None
    agent_timeout_multiplier: float | None = None


class _HarborTrial(Struct):
    task_name: str
    agent_info: _HarborAgentInfo
    source: str | None = None
    task_checksum: str | None = None
    config: _HarborTrialConfig = field(default_factory=_HarborTrialConfig)
    agent_result: _HarborUsage | None = None
    verifier_result: _HarborVerifierResult | None = None
    exception_info: _HarborExceptionInfo | None = None
    step_results: list[_HarborStepResult] | None = None
    agent_execution: _HarborTiming | None = None
    started_at: str | None = None

    @property
    def rewards(self) -> dict[str, float | None]:
        return (self.verifier_result and self.verifier_result.rewards) or {}

    @property
    def agent_and_model(self) -> list[str]:
        model = self.agent_info.model_info
        return [self.agent_info.name, model.name] if model else [self.agent_info.name]


class _HarborEvalStats(Struct):
    metrics: list[dict[str, Any]] = []


class _HarborJobStats(Struct):
    evals: dict[str, _HarborEvalStats] = {}


class _HarborJob(Struct):
    n_total_trials: int = 0
    started_at: str | None = None
    stats: _HarborJobStats = field(default_factory=_HarborJobStats)
    trial_results: list[_HarborTrial] = []


class _HarborJobConfig(Struct):
    n_samples: int | None = None
    n_attempts: int = 1
    """The name of `n_samples` before version 2 of the job config."""
    n_concurrent_trials: int | None = None
    retry: dict[str, Any] = {}


class HarborReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        if source.kind != "folder":
            return _is_job(source) or _is_trial(source)
        result_file = source.find_file("result.json")
        if result_file:
            return self.recognises(result_file)
        return any(_is_trial(ResultSource(path)) for path in sorted(source.path.glob("*/result.json"))[:1])

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        builder = RunBuilder(source.path, "Harbor", options)
        result_file = source.find_file("result.json") if source.kind == "folder" else source
        job, config = _HarborJob(), _HarborJobConfig()
        if result_file and _is_trial(result_file):
            trials = [result_file.convert_document(_HarborTrial)]
        else:
            job = result_file.convert_document(_HarborJob) if result_file else job
            config = (
                file.convert_document(_HarborJobConfig)
                if (file := source.find_file("config.json"))
                else config
            )
            job_directory = source.path if source.kind == "folder" else source.path.parent
            paths = sorted(job_directory.glob("*/result.json"))
            trials = job.trial_results or [
                ResultSource(path).convert_document(_HarborTrial) for path in paths
            ]
        if not trials:
            raise source.location.make_error(
                "the job's trial directories, which contain its results, are missing."
            )
        trials.sort(key=lambda trial: (trial.task_name, trial.started_at or ""))
        metric = builder.select_metric(
            [name for trial in trials for name in trial.rewards] or ["reward"], "reward"
        )
        datasets = sorted({trial.source or "adhoc" for trial in trials})
        systems: dict[str | None, tuple[SystemTrials, _HarborTrial]] = {}
        for trial in trials:
            key = compute_optional_digest([trial.agent_and_model, _extract_agent_settings(trial)])
            if key not in systems:
                systems[key] = _add_system(trial, config, builder), trial
            dataset = trial.source or "adhoc"
            name = f"{dataset}/{trial.task_name}" if len(datasets) > 1 else trial.task_name
            case_index = builder.add_case_from_fields(name, trial.task_checksum or None, {"dataset": dataset})
            builder.add_trial(systems[key][0], case_index, _build_result(trial, metric, builder))
        if job.n_total_trials > len(trials):
            builder.incomplete_reasons.append(
                f"The job has {job.n_total_trials:,} trials, and {len(trials):,} have a result."
            )
        for system, trial in systems.values():
            if builder.incomplete_reasons:
                builder.set_planned_trials(
                    system, range(len(builder.cases)), config.n_samples or config.n_attempts
                )
            eval_stats = job.stats.evals.get(
                "__".join([*trial.agent_and_model, *datasets]), _HarborEvalStats()
            )
            for metrics in eval_stats.metrics[:1]:
                if isinstance(value := metrics.get("mean", metrics.get(metric)), int | float):
                    builder.record_reported_metric(system.info.name, "mean", value, _AGGREGATION_NOTE)
        return builder.build_run(", ".join(datasets), job.started_at)


def _is_job(source: ResultSource) -> bool:
    return source.has_keys("n_total_trials", "stats")


def _is_trial(source: ResultSource) -> bool:
    return source.has_keys("task_name", "trial_name", "agent_info")


def _extract_agent_settings(trial: _HarborTrial) -> dict[str, Any]:
    """Return the settings that distinguish agents with the same name and model, with secrets redacted."""
    agent = trial.config.agent
    tooling = {name: agent.get(name) for name in ("import_path", "skills", "mcp_servers")}
    settings = tooling | {"variables": agent.get("env")} | (agent.get("kwargs") or {})
    return redact_settings(settings) | drop_empty_settings(model=agent.get("model_name"))


def _add_system(trial: _HarborTrial, job: _HarborJobConfig, builder: RunBuilder) -> SystemTrials:
    name = "/".join(trial.agent_and_model)
    agent, environment = trial.config.agent, trial.config.environment
    config = _extract_agent_settings(trial) | drop_empty_settings(
        agent=trial.agent_info.name, version=trial.agent_info.version
    )
    harness = drop_empty_settings(
        concurrency=job.n_concurrent_trials,
        retries=job.retry.get("max_retries"),
        timeout_s=agent.get("override_timeout_sec"),
        timeout_multiplier=trial.config.agent_timeout_multiplier or trial.config.timeout_multiplier,
        isolation=environment.get("type"),
        cpus=environment.get("override_cpus"),
        memory_mb=environment.get("override_memory_mb"),
    )
    name = f"{name} ({len(builder.systems) + 1})" if name in builder.systems else name
    return builder.get_or_add_system(name, config, harness)


def _sum_usage(steps: list[_HarborUsage | None]) -> _HarborUsage:
    columns = zip(*map(structs.astuple, filter(None, steps)), strict=True)
    known = ([value for value in column if value is not None] for column in columns)
    return _HarborUsage(*(sum(values) if values else None for values in known))


def _build_result(trial: _HarborTrial, metric: str, builder: RunBuilder) -> TrialResult:
    exception_infos = [trial.exception_info, *(step.exception_info for step in trial.step_results or ())]
    exceptions = sorted(filter(None, exception_infos), key=lambda exception: not exception.invalidates_reward)
    reward = trial.rewards.get(metric)
    score = None
    if reward is not None and not (exceptions and exceptions[0].invalidates_reward):
        score = builder.scale.convert_score(
            reward, builder.location, f"{metric!r} of task {trial.task_name!r}"
        )
    totals = trial.agent_result or _sum_usage([step.agent_result for step in trial.step_results or ()])
    usage = Usage(
        input_tokens=totals.n_input_tokens,
        output_tokens=totals.n_output_tokens,
        cached_tokens=totals.n_cache_tokens,
    )
    timing = trial.agent_execution or _HarborTiming()
    return build_result(
        score,
        f"{exceptions[0].exception_type}: {exceptions[0].exception_message}" if exceptions else None,
        usage=None if usage == Usage() else usage,
        cost_usd=totals.cost_usd,
        latency_ms=compute_elapsed_ms(timing.started_at, timing.finished_at),
    )
