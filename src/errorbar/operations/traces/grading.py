"""Grade production traces with a suite's checks, and compare two periods."""

import contextlib
import math
import statistics
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from msgspec.structs import asdict, replace

from errorbar.analysis import build_report, build_snapshot
from errorbar.analysis.formatting import format_count, format_dollars
from errorbar.engine import CachePolicy, RunMonitor, TrialKey, execute_plan
from errorbar.engine.pricing import compute_call_list_cost
from errorbar.engine.redaction import redact_trial
from errorbar.engine.schedule import create_loop_runner
from errorbar.errors import InputError
from errorbar.importers.traces import ProductionTrace
from errorbar.operations.preparation import RunContext, check_credentials
from errorbar.operations.run_lifecycle import build_end_line, create_run, iter_opening_lines
from errorbar.operations.running import open_cache, validate_cost_limit
from errorbar.operations.sources import StrPath
from errorbar.operations.traces.periods import (
    Period,
    assign_clusters,
    describe_time_range,
    read_period,
    remove_shared_traces,
    split_period,
)
from errorbar.parsing.location import SourceLocation
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import Answer, Response
from errorbar.records.metric_comparison import LIMIT_SETTINGS
from errorbar.records.report import Report
from errorbar.records.run import (
    TRACES_TOOL,
    CaseDetail,
    CaseInfo,
    ImportMetadata,
    Run,
    RunLine,
    TrialDetail,
    TrialResult,
    VariantInfo,
)
from errorbar.records.settings import GateSettings, RunOptions
from errorbar.records.snapshot import Origin
from errorbar.records.trace import compact_trace, sum_calls
from errorbar.store import RunWriter, StateDirectory, read_run
from errorbar.suite import (
    Case,
    LoadedSuite,
    SavedAnswer,
    ToolRegistry,
    Variant,
    find_suite,
    get_last_user_text,
)
from errorbar.suite.load import select_required_judges
from errorbar.suite.prompts import PromptTemplate
from errorbar.suite.text_secrets import collect_text_secrets
from errorbar.suite.trace_checks import TraceChecks
from errorbar.suite.trace_suite import TraceSuite

_VARIANT = "production"
_PROBED_TRACE_COUNT = 20
_NO_RESPONSE = Response("")


def get_traces_suite_name(suite_name: str) -> str:
    """Return the suite name of trace runs. It differs so that `--against latest` never selects one."""
    return f"{suite_name} traces"


def grade_traces(
    sources: Sequence[StrPath],
    suite: StrPath | None = None,
    options: RunOptions | None = None,
    *,
    against: Sequence[StrPath] = (),
    split_at: datetime | str | None = None,
    cluster: str | None = None,
    input_var: str | None = None,
    monitor: RunMonitor | None = None,
    document: dict[str, Any] | None = None,
) -> Report:
    """Grade the traces in `sources`, and store a run for each period. Return the last period's report."""
    if against and split_at is not None:
        raise InputError("choose one of --against and --split-at.")
    options = options or RunOptions()
    grader = _PeriodGrader(
        TraceSuite(find_suite(suite), options, input_var, document), options, monitor or RunMonitor()
    )
    base, head = None, read_period(sources, cluster)
    if against:
        base, head = remove_shared_traces(read_period(against, cluster), head)
    elif split_at is not None:
        base, head = split_period(head, split_at)
    grader.probe_checks(head.traces)
    return grader.grade_period(head, grader.grade_period(base, is_base=True)[0] if base else None)[1]


class _RedactingWriter(RunWriter):
    """Redacts the credentials in each trial's own text. Checks see the original, to find a leak."""

    def write(self, lines: Iterable[RunLine]) -> None:
        super().write(
            [_redact_text_secrets(line) if isinstance(line, TrialDetail) else line for line in lines]
        )


def _redact_text_secrets(trial: TrialDetail) -> TrialDetail:
    if not (
        secrets := collect_text_secrets(
            (trial.messages, trial.output, trial.reason, trial.tool_calls, trial.retrieved, trial.trace)
        )
    ):
        return trial
    redacted = redact_trial(trial, secrets)
    return replace(redacted, scrubbed=redacted.scrubbed or trial.scrubbed)


class _PeriodGrader:
    """Grades periods with one suite and one cost limit."""

    def __init__(self, suite: TraceSuite, options: RunOptions, monitor: RunMonitor) -> None:
        self._suite, self._options, self._monitor = suite, options, monitor
        self._checks = TraceChecks(suite)
        self._remaining_cost_usd = options.max_cost or suite.spec.max_cost
        self._require_checks()

    def _require_checks(self) -> None:
        if not any(
            check.check.weight for check in self._checks.build_assertions(self._checks.get_vars("input"))
        ):
            raise self._suite.location.get_child("defaults").make_error(
                " ".join(["no check applies to traces.", *self._describe_skipped_checks()])
                + " Under 'defaults', add one that uses no var of a case, such as llm-rubric or tool-call."
            )

    def probe_checks(self, traces: Sequence[ProductionTrace]) -> None:
        answers = [
            Answer(
                text=trial.output,
                prompt=(prompt := get_last_user_text(trial.messages)),
                messages=trial.messages,
                vars=self._checks.get_vars(prompt),
                tool_calls=trial.tool_calls,
                retrieved=trial.retrieved,
                usage=trial.usage,
                latency_ms=trial.latency_ms,
            )
            for trial in islice(
                (_build_trial(trace) for trace in traces if trace.response), _PROBED_TRACE_COUNT
            )
            if trial.output
        ]
        with create_loop_runner() as loop:
            loop.run(self._checks.skip_checks_that_read_vars(answers))
        self._require_checks()

    def _describe_skipped_checks(self) -> list[str]:
        sentences = [f"Skipped the check {name}: {reason}." for name, reason in self._checks.skipped]
        specs = self._suite.case_specs
        if count := sum(len(spec.checks) + sum(len(turn.checks) for turn in spec.turns) for spec in specs):
            sentences.append(f"Skipped {format_count(count, 'check')} of individual cases.")
        return sentences

    def grade_period(
        self, period: Period, base_run: Run | None = None, *, is_base: bool = False
    ) -> tuple[Run, Report]:
        cases, trials = self._build_cases(period)
        gate = self._options.override_gate(
            GateSettings(alpha=self._suite.spec.gate.alpha, error_budget=self._suite.spec.gate.error_budget)
        )
        suite = self._build_loaded_suite(cases, replace(gate, min_pass_rate=None) if is_base else gate)
        check_credentials(suite)
        validate_cost_limit(suite)
        state_directory = StateDirectory(suite.path.parent)
        context = RunContext(
            suite=suite, options=self._options, state_directory=state_directory, resume_path=None
        )
        run = self._create_run(context, period, base_run, trials.values())
        state_directory.create()
        case_lines = (
            self._build_case_line(info, case, trials[_VARIANT, case.id, 0])
            for info, case in zip(run.cases, cases, strict=True)
        )
        with state_directory.begin_run(run.header.id, iter_opening_lines(run, case_lines)) as opening_writer:
            path = opening_writer.path
        with contextlib.ExitStack() as stack:
            writer = stack.enter_context(_RedactingWriter(path))
            cache_policy = CachePolicy(suite, self._options, stack.enter_context(open_cache(context)))
            self._monitor.on_run_start(run.header.id)
            if not self._monitor.interrupted:
                execute_plan(
                    suite, run, lambda run: run.planned_trials, cache_policy, writer, self._monitor, trials
                )
            # The reasons in memory are not redacted.
            run = read_run(path)
            report = build_report(run, run.header.gate)
            writer.write([build_end_line(report)])
        if self._remaining_cost_usd is not None:
            results = run.count_results(_VARIANT)
            spent_usd = sum((result.judge_cost_usd or 0) * count for result, count in results.items())
            self._remaining_cost_usd = max(0.0, self._remaining_cost_usd - spent_usd)
        return run, report

    def _build_cases(self, period: Period) -> tuple[list[Case], dict[TrialKey, TrialDetail]]:
        cases, trials = [], {}
        defaults, location = self._suite.spec.defaults, SourceLocation(", ".join(period.files))
        for trace, cluster in zip(period.traces, assign_clusters(period.traces), strict=True):
            trial, variables = _build_trial(trace), self._checks.get_vars(get_last_user_text(trace.messages))
            try:
                assertions = self._checks.build_assertions(variables)
            except InputError as error:
                assertions = ()
                trial = (
                    replace(trial, output=None, digest=None, reason=str(error)) if trace.response else trial
                )
            trials[_VARIANT, trace.id, 0] = trial
            cases.append(
                Case(
                    id=trace.id,
                    vars=variables,
                    tags=(),
                    assertions=assertions,
                    threshold=defaults.threshold,
                    inputs_digest=trace.id,
                    # Equal inputs in two periods are separate requests, which must not be paired.
                    fingerprint=trace.id,
                    location=location,
                    cluster=cluster,
                    allow_truncation=bool(defaults.allow_truncation),
                )
            )
        return cases, trials

    def _build_loaded_suite(self, cases: list[Case], gate: GateSettings) -> LoadedSuite:
        suite, spec, options = self._suite, self._suite.spec, self._options
        variant = Variant(
            info=VariantInfo(name=_VARIANT),
            prompt=PromptTemplate("input", None, suite.location),
            tool_registry=ToolRegistry([], spec.max_tool_rounds, suite.path.parent, suite.location),
            source=dict.fromkeys((case.id for case in cases), (SavedAnswer(response=None),)),
        )
        return LoadedSuite(
            name=get_traces_suite_name(suite.name),
            path=suite.path,
            variants=(variant,),
            cases=tuple(cases),
            all_cases=tuple(cases),
            splits=(),
            other_split_cases=(),
            judges=select_required_judges(suite.judges, cases),
            filtered=False,
            repeat=1,
            seed=None,
            concurrency=options.concurrency or spec.concurrency,
            requests_per_minute=options.requests_per_minute or spec.requests_per_minute,
            max_cost=self._remaining_cost_usd,
            resend=False,
            target_delta=options.target_delta or spec.target_delta,
            gate=gate,
            secrets=suite.secrets,
        )

    def _create_run(
        self, context: RunContext, period: Period, base_run: Run | None, trials: Iterable[TrialDetail]
    ) -> Run:
        run = create_run(context)
        notes = [f"{format_count(len(period.traces), 'trace')} {describe_time_range(period)}.", *period.notes]
        exclusions = [*self._describe_skipped_checks(), *period.exclusions]
        if base_run and base_run.header.imported:
            run.baseline = build_snapshot(base_run, f"the earlier period (run {base_run.header.id})")
            notes.append(f"The base has {base_run.header.imported.notes[0]} Traffic affects the rate too.")
            notes += _compare_resources(base_run.count_results(_VARIANT).elements(), trials)
            if limits := [name for name in LIMIT_SETTINGS.values() if getattr(self._suite.spec.gate, name)]:
                exclusions.append(f"Did not apply the gate's {' and '.join(limits)} to traces.")
        imported = ImportMetadata(
            tool=TRACES_TOOL, files=period.files, notes=tuple(notes), exclusions=tuple(exclusions)
        )
        # The working tree's commit says nothing about the code that ran in production.
        run.header = replace(run.header, imported=imported, origin=Origin())
        return run

    def _build_case_line(self, info: CaseInfo, case: Case, trial: TrialDetail) -> CaseDetail:
        variables = self._suite.secrets.redact_data(case.vars)
        secrets = collect_text_secrets((variables, trial.messages, trial.output))
        return CaseDetail(**asdict(info), vars=secrets.redact_data(variables) if secrets else variables)


def _compare_resources(base: Iterable[TrialResult], head: Iterable[TrialResult]) -> list[str]:
    """Return a sentence with each resource that is known for both periods, or no sentence."""
    before, after = map(_summarize_resources, (base, head))
    changes = [f"{name} {before[name]} → {after[name]}" for name in before if name in after]
    return [f"Not tested for significance: {'; '.join(changes)}."] if changes else []


def _summarize_resources(trials: Iterable[TrialResult]) -> dict[str, str]:
    # A request that failed may have no usage.
    columns: dict[str, list[float]] = {"tokens": [], "cost": [], "latency": []}
    for trial in trials:
        if (usage := trial.usage) and usage.input_tokens is not None and usage.output_tokens is not None:
            columns["tokens"].append(usage.input_tokens + usage.output_tokens)
            columns["cost"].append(math.nan if trial.cost_usd is None else trial.cost_usd)
        if trial.latency_ms is not None:
            columns["latency"].append(trial.latency_ms)
    summary = {}
    if columns["tokens"]:
        summary["mean tokens"] = f"{statistics.fmean(columns['tokens']):,.0f}"
        if not math.isnan(cost_usd := statistics.fmean(columns["cost"])):
            summary["cost per 1,000 traces"] = format_dollars(cost_usd * 1000)
    if columns["latency"]:
        summary["median latency"] = f"{statistics.median_high(columns['latency']):,.0f} ms"
    return summary


def _build_trial(trace: ProductionTrace) -> TrialDetail:
    """Return the ungraded trial of `trace`."""
    calls = tuple(replace(call, cost_usd=compute_call_list_cost(call)) for call in trace.calls)
    response = trace.response or _NO_RESPONSE
    totals = sum_calls(calls) if calls else None
    return TrialDetail(
        variant=_VARIANT,
        case=trace.id,
        index=0,
        outcome="fail" if trace.failed else "error",
        score=0.0 if trace.failed else None,
        reason=trace.reason,
        digest=compute_digest(encode_canonical_json([response.output, response.tool_calls]))
        if trace.response
        else None,
        latency_ms=trace.latency_ms,
        usage=totals.usage if totals else None,
        cost_usd=totals.cost_usd if totals else None,
        model=response.model,
        stop=response.stop,
        messages=trace.messages,
        output=response.output if trace.response else None,
        reasoning=response.reasoning,
        tool_calls=response.tool_calls,
        retrieved=response.retrieved,
        trace=compact_trace(calls),
    )
