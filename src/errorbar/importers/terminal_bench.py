"""Read the run directories of Terminal-Bench's own harness, `tb run`."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from errorbar.importers.base import Reader, ReadOptions, ResultSource
from errorbar.importers.run_builder import RunBuilder, drop_empty_settings, redact_settings
from errorbar.importers.scores import (
    build_check_result,
    build_result,
    compute_elapsed_ms,
    compute_optional_digest,
)
from errorbar.records.exchange import TokenCount, Usage
from errorbar.records.run import Run, TrialResult

_AGENT_FAILURE_MODES = {
    "agent_timeout",
    "context_length_exceeded",
    "output_length_exceeded",
    "fatal_llm_parse_error",
}
_HARNESS_FAILURE_MODES = {"unknown_agent_error", "agent_installation_failed", "test_timeout", "parse_error"}


class _TerminalBenchTrial(Struct):
    task_id: str
    trial_name: str
    instruction: str | None = None
    is_resolved: bool | None = None
    failure_mode: str = "unset"
    parser_results: dict[str, str] | None = None
    total_input_tokens: TokenCount | None = None
    total_output_tokens: TokenCount | None = None
    agent_started_at: datetime | None = None
    agent_ended_at: datetime | None = None


class _TerminalBenchResults(Struct):
    results: list[_TerminalBenchTrial]
    accuracy: float | None = None


class _TerminalBenchMetadata(Struct):
    agent_name: str | None = None
    model_name: str | None = None
    agent_kwargs: dict[str, Any] | None = None
    dataset_name: str | None = None
    task_ids: list[str] | None = None
    n_attempts: int = 1
    n_concurrent_trials: int | None = None
    start_time: str | None = None


class TerminalBenchReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        return source.get_results_file().has_keys("results", "n_resolved")

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        builder = RunBuilder(source.path, "Terminal-Bench", options)
        builder.select_metric(["resolved"])
        results = source.get_results_file().convert_document(_TerminalBenchResults)
        # A results file under another name may have been moved next to another run's metadata.
        file = (
            source.find_file("run_metadata.json")
            if source.get_results_file().path.stem == "results"
            else None
        )
        run = file.convert_document(_TerminalBenchMetadata) if file else _TerminalBenchMetadata()
        name = "/".join(filter(None, [run.agent_name, run.model_name])) or builder.name
        config = redact_settings(run.agent_kwargs) | drop_empty_settings(
            agent=run.agent_name, model=run.model_name
        )
        system = builder.get_or_add_system(
            name, config, drop_empty_settings(concurrency=run.n_concurrent_trials)
        )
        for trial in sorted(results.results, key=lambda trial: (trial.task_id, trial.trial_name)):
            case_index = builder.add_case_from_fields(
                trial.task_id, compute_optional_digest(trial.instruction or None), None
            )
            builder.add_trial(system, case_index, _build_result(trial))
        for task in run.task_ids or ():
            builder.add_case_from_fields(task, None, None)
        builder.set_planned_trials(system, range(len(builder.cases)), run.n_attempts)
        if results.accuracy is not None:
            builder.record_reported_metric(
                name, "accuracy", results.accuracy, "Terminal-Bench counts errors as unresolved"
            )
        return builder.build_run(run.dataset_name, run.start_time)


def _build_result(trial: _TerminalBenchTrial) -> TrialResult:
    mode = trial.failure_mode
    ungraded = mode in _HARNESS_FAILURE_MODES or (
        trial.is_resolved is None and mode not in _AGENT_FAILURE_MODES
    )
    tests = (trial.parser_results or {}).items()
    usage = Usage(input_tokens=trial.total_input_tokens, output_tokens=trial.total_output_tokens)
    return build_result(
        1.0 if trial.is_resolved else None if ungraded else 0.0,
        None if mode in ("unset", "none") else mode.replace("_", " "),
        checks=tuple(build_check_result(name, status == "passed") for name, status in tests),
        # Agents that do not count their tokens report 0.
        usage=usage if trial.total_input_tokens else None,
        latency_ms=compute_elapsed_ms(trial.agent_started_at, trial.agent_ended_at),
    )
