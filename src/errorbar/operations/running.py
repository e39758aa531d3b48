"""Run a suite, or validate it and estimate its workload and cost."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean

from msgspec.structs import replace

from errorbar.analysis import build_report, create_sampling_plan, record_gate_decisions
from errorbar.analysis.formatting import format_dollars
from errorbar.engine import CachePolicy, CostCalculator, RunMonitor, execute_plan
from errorbar.errors import InputError, format_install_hint
from errorbar.operations import git_gate
from errorbar.operations.cluster import connect_cluster
from errorbar.operations.holdout import authorize_holdout_run
from errorbar.operations.measured_usage import MeasuredUsage, read_measured_usage
from errorbar.operations.preparation import RunContext, check_credentials, prepare_run
from errorbar.operations.resuming import (
    check_suite_unchanged,
    format_resume_notice,
    increase_max_calls,
    read_ungraded_answers,
)
from errorbar.operations.run_lifecycle import (
    build_end_line,
    create_gated_run,
    create_run,
    iter_suite_opening_lines,
)
from errorbar.operations.sharing import open_shared_cache
from errorbar.operations.sources import StrPath
from errorbar.parsing.location import format_path
from errorbar.records.digest import encode_canonical_json
from errorbar.records.exchange import Usage
from errorbar.records.listings import Workload
from errorbar.records.report import Report
from errorbar.records.run import Run
from errorbar.records.settings import RunOptions
from errorbar.records.trace import CHARACTERS_PER_TOKEN, DEFAULT_OUTPUT_TOKENS
from errorbar.store import RunWriter, SqliteResponseCache, read_run
from errorbar.store.recording_spool import RecordingSpool
from errorbar.suite import ConfiguredSystem, LoadedSuite, Variant, find_suite
lazy from errorbar.operations.edited_checks import EditedChecksPlan


def run_suite(
    suite: StrPath | None = None,
    options: RunOptions | None = None,
    *,
    resume: bool = False,
    monitor: RunMonitor | None = None,
) -> Report:
    """Run the suite, store the run and return its report. `InputError` is raised before any call."""
    run_context = prepare_run(find_suite(suite), options or RunOptions(), resume=resume)
    if run_context.options.recording:
        raise InputError(
            "--resume: the last run was a recording. Finish it: errorbar baseline record --resume"
        )
    return execute_run(run_context, monitor or RunMonitor())[1]


def execute_run(run_context: RunContext, monitor: RunMonitor) -> tuple[Run, Report]:
    suite, state_directory = run_context.suite, run_context.state_directory
    _send_suite_notices(suite, monitor)
    with contextlib.ExitStack() as stack:
        if run_context.resume_path:
            writer = stack.enter_context(RunWriter(run_context.resume_path))
            current_run, ungraded = (
                read_run(run_context.resume_path),
                read_ungraded_answers(run_context.resume_path),
            )
            check_suite_unchanged(current_run, create_run(run_context), suite)
            base = stack.enter_context(git_gate.open_git_base(run_context, current_run))
            if notice := increase_max_calls(current_run, suite.gate.max_calls, writer):
                monitor.on_notice(notice)
            monitor.on_notice(format_resume_notice(run_context.resume_path, current_run.header))
            suite = _sort_cases_in_run_order(suite, current_run)
        else:
            base = stack.enter_context(git_gate.open_git_base(run_context))
            current_run, ungraded = create_gated_run(run_context, base), {}
        head_suite, suite = suite, git_gate.add_base_variants(suite, base)
        plan = create_sampling_plan(current_run)
        if run_context.options.cache != "only":
            if run_context.options.scheduler is None:
                check_credentials(head_suite)
            validate_cost_limit(suite)
        cluster = stack.enter_context(connect_cluster(run_context, base, monitor))
        state_directory.create()
        cache = stack.enter_context(open_cache(run_context))
        remote_cache = (
            stack.enter_context(open_shared_cache(suite, current_run.header.origin, monitor.on_notice))
            if cache
            else None
        )
        cache_policy = CachePolicy(
            git_gate.add_base_variants(run_context.suite, base), run_context.options, cache, remote_cache
        )
        is_holdout_spent = authorize_holdout_run(run_context, current_run.header, record=True)
        if not run_context.resume_path:
            current_run.header = replace(current_run.header, holdout_spent=is_holdout_spent)
            if base:
                git_gate.attach_history(
                    current_run, head_suite, monitor, allow_calls=run_context.options.shard is None
                )
                plan = create_sampling_plan(current_run)
            if run_context.options.cache != "only" and is_priced(
                suite, read_measured_usage(suite, state_directory)
            ):
                monitor.on_notice(_format_cost_estimate(replace(run_context, suite=suite), current_run))
            writer = stack.enter_context(
                state_directory.begin_run(current_run.header.id, iter_suite_opening_lines(current_run, suite))
            )
            current_run.path = format_path(writer.path)

        monitor.on_run_start(current_run.header.id)
        if suite.max_cost is not None and (regrade_cost_usd := current_run.history.judge_cost_usd):
            suite = replace(suite, max_cost=max(0.0, suite.max_cost - regrade_cost_usd))
        checks_plan = EditedChecksPlan(plan, head_suite, base, writer.path) if base else None
        execute_plan(
            suite, current_run, checks_plan or plan, cache_policy, writer, monitor, ungraded, cluster
        )
        if base and checks_plan:
            git_gate.validate_base_trials(current_run, base, cluster.pool.base_failure if cluster else None)
            checks_plan.record_hidden_drops(current_run, writer)
        decision_lines = record_gate_decisions(current_run)
        report = build_report(current_run, current_run.header.gate)
        writer.write([*decision_lines, build_end_line(report)])
        git_gate.store_history(current_run, report, head_suite, writer, monitor)
        # A run with any other verdict can be resumed.
        if base and report.verdict in ("pass", "regression", "fail"):
            RecordingSpool(state_directory.root, current_run.header.id).delete()
    return current_run, report


def _send_suite_notices(suite: LoadedSuite, monitor: RunMonitor) -> None:
    providers = (
        variant.source.provider for variant in suite.variants if isinstance(variant.source, ConfiguredSystem)
    )
    for notice in dict.fromkeys([*suite.notices, *(provider.get_notice() for provider in providers)]):
        if notice:
            monitor.on_notice(notice)


def _format_cost_estimate(run_context: RunContext, run: Run) -> str:
    workload = _count_workload(run_context, run)
    qualifier = " of the first round" if workload.may_add_trials else ""
    if run_context.options.shard:
        qualifier += ", over all shards"
    return f"Estimated cost{qualifier}: {format_dollars(workload.estimated_cost_usd or 0)}."


def validate_suite(
    suite: StrPath | None = None, options: RunOptions | None = None, monitor: RunMonitor | None = None
) -> Workload:
    """Validate the suite and count the calls that a run would make, without making any."""
    run_context = prepare_run(find_suite(suite), options or RunOptions())
    _send_suite_notices(run_context.suite, monitor or RunMonitor())
    return estimate_workload(run_context)


def estimate_workload(run_context: RunContext) -> Workload:
    with git_gate.open_git_base(run_context) as base:
        planned_run = create_gated_run(run_context, base)
        git_gate.attach_history(planned_run, run_context.suite, RunMonitor(), allow_calls=False)
        create_sampling_plan(planned_run)
        authorize_holdout_run(run_context, planned_run.header, record=False)
        suite = git_gate.add_base_variants(run_context.suite, base)
        validate_cost_limit(suite)
        return _count_workload(replace(run_context, suite=suite), planned_run)


def _count_workload(run_context: RunContext, planned_run: Run) -> Workload:
    """Count the calls of the first round of `planned_run`, which has no trial yet."""
    suite = run_context.suite
    first_round = (
        create_sampling_plan(planned_run)(planned_run) if planned_run.base else planned_run.planned_trials
    )
    calls, judge_calls, replayed = Counter[str](), Counter[str](), 0
    with (
        open_cache(run_context)
        if run_context.state_directory.cache_path.exists()
        else contextlib.nullcontext() as cache
    ):
        cache_policy = CachePolicy(suite, run_context.options, cache)
        for variant in suite.variants:
            for case, planned_count in zip(suite.cases, first_round[variant.name], strict=True):
                judge_calls[variant.name] += planned_count * sum(check.max_calls for check in case.judges)
                if isinstance(variant.source, ConfiguredSystem):
                    cache_hits = cache_policy.count_hits(
                        variant, variant.source, case, planned_count, suite.seed
                    )
                    turns = 1 + len(variant.get_follow_up_turns(case))
                    calls[variant.name] += (planned_count - cache_hits) * turns
                    replayed += cache_hits * turns
    if cache_policy.offline:
        calls = judge_calls = Counter()
    measured = read_measured_usage(suite, run_context.state_directory)
    model_calls = (
        count * measured[name].model_calls if name in measured else count for name, count in calls.items()
    )
    return Workload(
        suite=suite.name,
        cases=len(suite.cases),
        variants=[variant.name for variant in suite.variants],
        trials=sum(map(sum, first_round.values())),
        provider_calls=round(sum(model_calls)),
        replayed=replayed,
        judge_calls_at_most=judge_calls.total(),
        estimated_cost_usd=estimate_cost(suite, calls, judge_calls, measured),
        may_call_tools=any(variant.tool_registry.tools for variant in suite.variants),
        may_add_trials=planned_run.header.sampling != "fixed",
    )


@contextlib.contextmanager
def open_cache(run_context: RunContext) -> Iterator[SqliteResponseCache | None]:
    if run_context.options.cache == "off" or not any(
        system.cacheable for system in run_context.suite.systems
    ):
        yield None
    else:
        with contextlib.closing(SqliteResponseCache(run_context.state_directory.cache_path)) as cache:
            yield cache


def _sort_cases_in_run_order(suite: LoadedSuite, run: Run) -> LoadedSuite:
    return replace(suite, cases=tuple(sorted(suite.cases, key=lambda case: run.case_indices[case.id])))


_JUDGE_PROMPT_TOKENS = 250
_VERDICT_TOKENS = 60
_MAX_SAMPLED_CASES = 200

_ANY_USAGE = Usage(input_tokens=1, output_tokens=1)


def is_priced(suite: LoadedSuite, measured: Mapping[str, MeasuredUsage]) -> bool:
    """Return whether each system has a price, or a cost in `measured`."""
    measured_ids = {
        id(variant.source) for variant in suite.variants if _get_measured_cost(variant, measured) is not None
    }
    return bool(suite.systems) and all(
        id(system) in measured_ids or CostCalculator(system).compute_usage_cost(_ANY_USAGE) is not None
        for system in suite.systems
    )


def _get_measured_cost(variant: Variant, measured: Mapping[str, MeasuredUsage]) -> float | None:
    """Return the cost of one call to an app from an earlier run's usage, at today's `price` if it has one."""
    if (means := measured.get(variant.name)) is None or not isinstance(variant.source, ConfiguredSystem):
        return None
    if variant.source.provider.price:
        return CostCalculator(variant.source).compute_usage_cost(means.usage)
    return means.cost_usd


def validate_cost_limit(suite: LoadedSuite) -> None:
    """Raise `InputError` if `max_cost` is set and a model has no price.

    Functions and commands are exempt: they can report their own cost, and the run stops if they do not.
    """
    for system in suite.systems if suite.max_cost is not None else ():
        if system.provider.is_model and CostCalculator(system).compute_usage_cost(_ANY_USAGE) is None:
            raise InputError(
                f"{system.location}: max_cost needs the price of {system.id}. "
                f"Give it a 'price', or use the price list. {format_install_hint('prices')}"
            )


def estimate_cost(
    suite: LoadedSuite,
    calls: Mapping[str, int],
    judge_calls: Mapping[str, int],
    measured: Mapping[str, MeasuredUsage],
) -> float | None:
    """Estimate the USD cost from per-variant call counts, or return `None` if a system has no price."""
    if not is_priced(suite, measured):
        return None
    total = 0.0
    for variant in suite.variants:
        prompt_tokens, answer_tokens = (
            _estimate_prompt_tokens(suite, variant),
            _estimate_answer_tokens(variant),
        )
        if (call_cost_usd := _get_measured_cost(variant, measured)) is not None:
            total += calls[variant.name] * call_cost_usd
        elif isinstance(variant.source, ConfiguredSystem):
            total += calls[variant.name] * _compute_call_cost(variant.source, prompt_tokens, answer_tokens)
        # If the suite has both, the grader dominates the cost.
        if judge := suite.judges.get("grader") or suite.judges.get("embedder"):
            total += judge_calls[variant.name] * _compute_call_cost(
                judge, _JUDGE_PROMPT_TOKENS + prompt_tokens + answer_tokens, _VERDICT_TOKENS
            )
    return total


def _estimate_prompt_tokens(suite: LoadedSuite, variant: Variant) -> int:
    requests = (
        variant.build_request(case, 0, None)
        for case in suite.cases[:: -(-len(suite.cases) // _MAX_SAMPLED_CASES)]
    )
    return round(
        fmean(len(encode_canonical_json([request.messages, request.tools])) for request in requests)
        / CHARACTERS_PER_TOKEN
    )


def _estimate_answer_tokens(variant: Variant) -> int:
    return min(DEFAULT_OUTPUT_TOKENS, variant.info.config.get("max_tokens") or DEFAULT_OUTPUT_TOKENS)


def _compute_call_cost(system: ConfiguredSystem, input_tokens: int, output_tokens: int) -> float:
    return (
        CostCalculator(system).compute_usage_cost(
            Usage(input_tokens=input_tokens, output_tokens=output_tokens)
        )
        or 0.0
    )
