"""Read the results of τ-bench and τ²-bench."""

from typing import Any

from msgspec import Struct, field

from errorbar.importers.base import Reader, ReadOptions, ResultSource, convert_value
from errorbar.importers.run_builder import RunBuilder, drop_empty_settings, redact_settings
from errorbar.importers.scores import build_result, compute_optional_digest, convert_seconds_to_ms
from errorbar.records.run import Run

# These are errors of the simulation or the simulated user, not failures of the agent.
_HARNESS_ERRORS = {"infrastructure_error", "unexpected_error", "user_error"}
_TASK_KEYS = ("user_scenario", "initial_state", "evaluation_criteria")


class _TauEpisode(Struct):
    task_id: int | str
    reward: float | None
    info: dict[str, Any] = {}
    trial: int | None = None


class TauBenchReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        return source.has_record_keys("task_id", "reward", "info", "traj")

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        builder = RunBuilder(source.path, "τ-bench", options)
        builder.select_metric(["reward"])
        system = builder.get_or_add_system(builder.name)
        episodes = [
            (location, convert_value(record, _TauEpisode, location))
            for location, record in source.iterate_records()
        ]
        for location, episode in episodes:
            task = episode.info.get("task")
            case_index = builder.add_case_from_fields(
                str(episode.task_id), compute_optional_digest(_drop_null_fields(task)), task
            )
            reward = None if "error" in episode.info else episode.reward
            score = None if reward is None else builder.scale.convert_score(reward, location, "the reward")
            builder.add_trial(
                system, case_index, build_result(score, str(episode.info.get("error") or "")), episode.trial
            )
        builder.set_planned_trials(system, range(len(builder.cases)), len(system.slots))
        mean = sum(episode.reward or 0 for _, episode in episodes) / len(episodes)
        builder.record_reported_metric(
            builder.name, "average reward", mean, "τ-bench gives a trial that raised an error a reward of 0"
        )
        return builder.build_run()


class _Tau2RewardInfo(Struct):
    reward: float | None = None


class _Tau2Simulation(Struct):
    task_id: int | str
    trial: int | None = None
    seed: int | None = None
    termination_reason: str = ""
    reward_info: _Tau2RewardInfo | None = None
    duration: float | None = None
    agent_cost: float | None = None
    reward: float | None = None
    """Set only in the entries of `simulation_index`."""


class _Tau2ParticipantInfo(Struct):
    implementation: str | None = None
    llm: str | None = None
    llm_args: dict[str, Any] | None = None


class _Tau2EnvironmentInfo(Struct):
    domain_name: str | None = None
    policy: str | None = None


class _Tau2RunInfo(Struct):
    num_trials: int = 1
    max_steps: int | None = None
    max_errors: int | None = None
    agent_info: _Tau2ParticipantInfo = field(default_factory=_Tau2ParticipantInfo)
    user_info: _Tau2ParticipantInfo = field(default_factory=_Tau2ParticipantInfo)
    environment_info: _Tau2EnvironmentInfo = field(default_factory=_Tau2EnvironmentInfo)


class _Tau2Results(Struct):
    info: _Tau2RunInfo
    tasks: list[dict[str, Any]]
    simulations: list[_Tau2Simulation] = []
    simulation_index: list[_Tau2Simulation] | None = None
    info_history: list[Any] = []
    timestamp: str | None = None


class Tau2BenchReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        file = source.get_results_file()
        return file.has_keys("info", "tasks", "simulations") or file.has_keys(
            "info", "tasks", "simulation_index"
        )

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        builder = RunBuilder(source.path, "τ²-bench", options)
        builder.select_metric(["reward"])
        file = source.get_results_file()
        results = file.convert_document(_Tau2Results)
        simulation_paths = sorted(file.path.parent.glob("simulations/*.json"))
        simulations = results.simulations or [
            ResultSource(path).convert_document(_Tau2Simulation) for path in simulation_paths
        ]
        simulations = simulations or results.simulation_index or []
        if results.info_history:
            builder.notes.append("The run was resumed with other settings, and only the last are shown.")
        info, agent = results.info, results.info.agent_info
        config = redact_settings(agent.llm_args) | drop_empty_settings(
            model=agent.llm,
            agent=agent.implementation,
            user_model=info.user_info.llm,
            policy=compute_optional_digest(info.environment_info.policy),
        )
        harness = drop_empty_settings(max_steps=info.max_steps, max_errors=info.max_errors)
        system = builder.get_or_add_system(agent.llm or builder.name, config, harness)
        for task in results.tasks:
            fingerprint = compute_optional_digest(_drop_null_fields([task.get(key) for key in _TASK_KEYS]))
            builder.add_case_from_fields(str(task.get("id")), fingerprint, task)
        builder.set_planned_trials(system, range(len(builder.cases)), info.num_trials)
        counted_rewards = []
        for simulation in simulations:
            name, termination_reason = str(simulation.task_id), simulation.termination_reason
            reward = simulation.reward_info.reward if simulation.reward_info else simulation.reward
            score = None
            if reward is not None and termination_reason not in _HARNESS_ERRORS:
                score = builder.scale.convert_score(reward, builder.location, f"the reward of task {name!r}")
            if reward is not None and termination_reason != "infrastructure_error":
                counted_rewards.append(reward)
            result = build_result(
                score,
                None
                if termination_reason in ("user_stop", "agent_stop")
                else termination_reason.replace("_", " "),
                seed=simulation.seed,
                # It is 0 for a model whose price is not known.
                cost_usd=simulation.agent_cost or None,
                latency_ms=convert_seconds_to_ms(simulation.duration),
            )
            builder.add_trial(
                system, builder.add_case_from_fields(name, None, None), result, simulation.trial
            )
        if counted_rewards:
            explanation = "τ²-bench averages all rewards, and leaves out only infrastructure errors"
            builder.record_reported_metric(
                system.info.name, "average reward", sum(counted_rewards) / len(counted_rewards), explanation
            )
        return builder.build_run(info.environment_info.domain_name, results.timestamp)


def _drop_null_fields(value: Any) -> Any:
    """Remove null fields from `value` recursively. New versions add them to unchanged tasks."""
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    return [_drop_null_fields(item) for item in value] if isinstance(value, list) else value
