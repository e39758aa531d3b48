"""Add the merge base of a git ref to a run, with its history, its acceptances and its suite changes."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from msgspec.structs import replace

from errorbar.analysis import build_snapshot
from errorbar.analysis.exclusions import find_worse_cases
from errorbar.analysis.git_comparison import build_base_snapshot, has_history
from errorbar.analysis.metric_sampling import invalidates_history
from errorbar.analysis.paired_sampling import PairedPlan, PairedTest
from errorbar.analysis.pairing import pair_snapshots
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations.accepting import load_current_acceptances
from errorbar.operations.preparation import RunContext
from errorbar.records.git_base import GitBase, SuiteChanges, parse_git_ref
from errorbar.records.report import Report
from errorbar.records.run import HistoryLine, Run, VariantInfo, Verdict
from errorbar.records.settings import RunOptions
from errorbar.records.trial_history import EarlierRun
from errorbar.stats.gate import PairedTestResult
from errorbar.store import RunWriter, StateDirectory, read_run
from errorbar.store.acceptances import get_acceptance_directory
from errorbar.suite import LoadedSuite
from errorbar.suite.outline import build_suite_outline, diff_suite_outlines
lazy from errorbar.operations.base_system import BaseSystem, open_base_system
lazy from errorbar.operations.history_loading import SystemPair, load_history
lazy from errorbar.operations.history_recording import PairOutcome, record_history

_MAX_SCANNED_RUNS = 20


@contextlib.contextmanager
def open_git_base(run_context: RunContext, resumed_run: Run | None = None) -> Iterator[BaseSystem | None]:
    """Start the base system of a run against git, or yield `None` for any other run."""
    suite, options = run_context.suite, run_context.options
    if (ref := parse_git_ref(options.against)) is None:
        yield None
        return
    _reject_unsupported_options(ref, options)
    stored = resumed_run.header.git if resumed_run else None
    with open_base_system(
        suite,
        ref,
        options,
        document=run_context.document,
        commit=stored.commit if stored else None,
        excluded_paths=[get_acceptance_directory(suite.path)],
    ) as base:
        if resumed_run:
            _check_resumable(resumed_run, base)
        yield base


def _reject_unsupported_options(ref: str, options: RunOptions) -> None:
    if not ref:
        raise InputError("--against git: needs a branch, a tag or a commit, as in --against git:main.")
    conflicts = {
        "--outputs": options.outputs is not None,
        "--cache": options.cache == "on",
        "--cache-only": options.cache == "only",
        "--floor-and-ceiling": options.floor_and_ceiling,
    }
    for flag, is_set in conflicts.items():
        if is_set:
            raise InputError(f"{flag} cannot be used with --against git:{ref}. Omit it, or use a baseline.")


def _check_resumable(run: Run, base: BaseSystem) -> None:
    assert run.header.git is not None
    assert run.base is not None
    if run.header.git.fingerprints != base.fingerprints:
        raise InputError(
            f"--resume: the system or its environment has changed since the run {run.header.id} began. "
            "Undo that to finish the run, or start a new one without --resume."
        )
    has_answers = any(result.digest for name in run.base.trials for result in run.base.count_results(name))
    if run.baseline and run.baseline.incomplete and has_answers:
        raise InputError(
            f"--resume: the base of the run {run.header.id} was invalid. Start a new run without --resume."
        )


def attach_git_base(run: Run, run_context: RunContext, base: BaseSystem) -> Run:
    """Return a copy of the new `run` that has `base` as its base side."""
    suite, outline = run_context.suite, base.outline
    changes = diff_suite_outlines(outline, build_suite_outline(suite)) if outline else SuiteChanges()
    base_case_ids = [case.id for case in outline.cases] if outline else []
    acceptances, notes = load_current_acceptances(suite, base.commit, base_case_ids, base.changed_files)
    git = GitBase(
        ref=parse_git_ref(run_context.options.against) or "",
        commit=base.commit,
        base_names=base.base_names,
        fingerprints=base.fingerprints,
        changed_files=base.changed_files,
        suite_changes=changes,
        acceptances=tuple(acceptances),
        notes=(*base.notes, *notes),
    )
    base_variants = tuple(variant.info for variant in base.variants)
    return create_paired_run(run, git, base_variants, StateDirectory(suite.path.parent))


def create_paired_run(
    run: Run, git: GitBase, base_variants: tuple[VariantInfo, ...], state_directory: StateDirectory
) -> Run:
    """Return a copy of the new `run` with a base side of `base_variants`."""
    git = replace(git, known_failures=_find_known_failures(run, git, state_directory))
    paired_run = Run(replace(run.header, git=git, base_variants=base_variants), run.cases)
    assert paired_run.base is not None
    paired_run.planned_trials = run.planned_trials
    # The gate chooses the base's trials, except in a shard and for accepted cases, which it does not test.
    accepted_ids = git.accepted_ids
    is_fixed = run.header.sampling == "fixed" or run.header.options.shard is not None
    base_counts = tuple(run.header.repeat if is_fixed or case.id in accepted_ids else 0 for case in run.cases)
    paired_run.base.planned_trials = dict.fromkeys(paired_run.base.trials, base_counts)
    return paired_run


def _find_known_failures(run: Run, git: GitBase, state_directory: StateDirectory) -> dict[str, str]:
    """Return the run id for each edited case that got worse in this branch's last run before the edit."""
    pending = set(git.suite_changes.case_ids)
    failures: dict[str, str] = {}
    runs = state_directory.iter_runs(run.header.suite, on_unreadable=lambda _: None)
    for path, header, end in islice(runs, _MAX_SCANNED_RUNS if pending else 0):
        if not (end and header.git and header.git.commit == git.commit) or header.options.use:
            continue
        tested_ids = pending.difference(header.git.suite_changes.case_ids, header.git.accepted_ids)
        if header.origin.branch != run.header.origin.branch or not tested_ids or end.verdict == "error":
            continue
        earlier = read_run(path)
        tested_ids &= earlier.case_indices.keys()
        pending -= tested_ids
        if end.verdict == "regression" and earlier.baseline:
            for pairing in pair_snapshots(earlier.baseline, build_snapshot(earlier)):
                worse_ids = find_worse_cases(pairing, known_regression=True) & tested_ids
                failures |= dict.fromkeys(sorted(worse_ids), header.id)
    return failures


def _list_system_pairs(git: GitBase) -> list[SystemPair]:
    return [
        SystemPair(
            base_variant=base_name,
            head_variant=name,
            base_system=git.fingerprints[base_name],
            head_system=git.fingerprints[name],
        )
        for name, base_name in git.base_names.items()
    ]


def attach_history(run: Run, suite: LoadedSuite, monitor: RunMonitor, *, allow_calls: bool) -> None:
    """Set `run.history` from the store, if the run's gate uses one."""
    if run.header.git and run.header.sampling != "fixed":
        loaded = load_history(suite, _list_system_pairs(run.header.git), monitor, allow_calls=allow_calls)
        run.history = HistoryLine(
            variants=loaded.variants, judge_calls=loaded.judge_calls, judge_cost_usd=loaded.judge_cost_usd
        )


def add_base_variants(suite: LoadedSuite, base: BaseSystem | None) -> LoadedSuite:
    return replace(suite, variants=suite.variants + base.variants) if base else suite


def validate_base_trials(run: Run, base: BaseSystem, worker_failure: str | None) -> None:
    """Store on `run.baseline` why the base's trials are invalid, if they are, for an error verdict."""
    try:
        base.raise_if_invalid(has_history=has_history(run))
        reason = worker_failure
    except InputError as error:
        reason = str(error)
    run.baseline = replace(build_base_snapshot(run), incomplete=reason)


def store_history(
    run: Run, report: Report, suite: LoadedSuite, writer: RunWriter, monitor: RunMonitor
) -> None:
    """Add the trials of a complete `run` with a valid base to the history."""
    git = run.header.git
    if git is None or run.header.sampling == "fixed" or not report.run.complete:
        return
    if report.git is None or run.header.options.shard or (run.baseline and run.baseline.incomplete):
        return
    verdicts = {comparison.head: comparison.verdict for comparison in report.comparisons}
    drifted = {base.head for base in report.git.bases if base.drifted}
    plan = PairedPlan(run)
    outcomes = [
        replace(
            _build_pair_outcome(run, plan, pair, verdicts[pair.head_variant]),
            has_drifted=pair.head_variant in drifted,
        )
        for pair in _list_system_pairs(git)
        if len(plan.case_indices)
    ]
    record_history(suite, run, writer.path, outcomes, monitor)


def _build_pair_outcome(run: Run, plan: PairedPlan, pair: SystemPair, verdict: Verdict) -> PairOutcome:
    """Return what the history keeps of the gate's results, with the gate's rows mapped to the run's cases."""
    tests, case_indices = plan.conclude_tests(run, pair.head_variant), plan.case_indices.tolist()
    results = [result for _, result in tests]
    base_counts, head_counts = np.zeros((2, len(run.cases)), np.int64)
    base_counts[case_indices] = results[0].base_unconditional_trials
    head_counts[case_indices] = results[0].unconditional_trials
    stale_indices = {case_indices[row] for result in results for row in result.stale_cases}
    accepted_indices = set(range(len(run.cases))).difference(case_indices)
    return PairOutcome(
        pair=pair,
        eligible_base_counts=base_counts.tolist(),
        eligible_head_counts=head_counts.tolist(),
        is_regression=verdict == "regression",
        # A pass on a filtered suite says nothing about the history of the other cases.
        head_inherits_history=verdict == "pass"
        and not run.header.filtered
        and not invalidates_history(run, pair.head_variant)
        and all(result.head_inherits_history for result in results),
        stale_cases=sorted(stale_indices | accepted_indices),
        evidence=() if verdict == "error" else _list_evidence(run, tests, case_indices),
    )


def _list_evidence(
    run: Run, tests: Sequence[tuple[PairedTest, PairedTestResult]], case_indices: Sequence[int]
) -> list[EarlierRun]:
    """Return the evidence on each measure that has any."""
    return [
        EarlierRun(
            evidence.is_regression,
            float(evidence.drop),
            float(evidence.variance),
            tuple(case_indices[row] for row in evidence.broken_cases),
            measure=test.measure,
            accepted_ids=tuple(sorted(run.header.git.accepted_ids if run.header.git else ())),
        )
        for test, result in tests
        if (evidence := result.evidence) and test.error_treatment == "as passes"
    ]
