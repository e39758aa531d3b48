"""The parts of a comparison that apply only to a run against git: its base side, and edits to the suite."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import get_args

from msgspec.structs import replace

from errorbar.analysis import usage
from errorbar.analysis.base_drift import describe_base_drift, find_drift_decision
from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.gate_findings import (
    ACCEPT_ADVICE,
    Finding,
    build_accept_command,
    build_partial_run_finding,
)
from errorbar.analysis.pairing import VariantPairing
from errorbar.analysis.snapshots import build_snapshot
from errorbar.records.comparison import CaseChange
from errorbar.records.gate_decision import Measure
from errorbar.records.git_base import GitBase
from errorbar.records.report import BaseReport, GitReport, ReplayReport, VariantReport
from errorbar.records.run import Run, TrialResult
from errorbar.records.snapshot import FAILED, PASSED, CaseOutcomes, Origin, Snapshot
from errorbar.records.trial_history import CaseTotals, EarlierRun

_MAX_BASE_ERROR_FRACTION = 0.5
_MAX_EXCLUDED_FRACTION = 0.5


def build_base_snapshot(run: Run) -> Snapshot:
    """Return the base side of `run`. A case that has no trial in this run has its history's outcomes."""
    git = run.header.git
    assert git is not None
    assert run.base is not None
    base = copy.copy(run.base)
    base.header = replace(base.header, origin=Origin(commit=git.commit))
    is_planned = _list_planned_flags(run)
    base.planned_trials = {
        name: tuple(max(int(flag), len(trials)) for flag, trials in zip(is_planned, cases, strict=True))
        for name, cases in base.trials.items()
    }
    snapshot = build_snapshot(base, git.label)
    head_names = {base_name: name for name, base_name in git.base_names.items()}
    variants = []
    for variant in snapshot.variants:
        if history := run.history.variants.get(head_names[variant.name]):
            scored = is_scored(run, head_names[variant.name])
            indices = [run.case_indices[case.id] for case in variant.cases]
            rows = (
                (case, base.trials[variant.name][index], history.base[index])
                for case, index in zip(variant.cases, indices, strict=True)
            )
            cases = tuple(
                _fill_from_history(case, totals, scored) if totals.trial_count and not trials else case
                for case, trials, totals in rows
            )
            variants.append(replace(variant, cases=cases, unordered=cases != variant.cases))
        else:
            variants.append(variant)
    return replace(snapshot, variants=tuple(variants), incomplete=run.baseline and run.baseline.incomplete)


def _list_planned_flags(run: Run) -> list[bool]:
    """Return whether the head has planned trials of each case. A test that pytest skipped has none."""
    return list(map(any, zip(*run.planned_trials.values(), strict=True)))


def _fill_from_history(case: CaseOutcomes, totals: CaseTotals, scored: bool) -> CaseOutcomes:
    count = totals.trial_count
    return replace(
        case,
        marks=PASSED * totals.pass_count + FAILED * (count - totals.pass_count),
        scores=(totals.score_sum / count,) * count if scored else None,
    )


def has_history(run: Run) -> bool:
    return any(totals.trial_count for history in run.history.variants.values() for totals in history.base)


def is_scored(run: Run, head_name: str) -> bool:
    """Return whether a check gives partial scores to the head variant `head_name` or to its base."""
    assert run.base is not None
    assert run.header.git is not None
    results = run.count_results(head_name) + run.base.count_results(run.header.git.base_names[head_name])
    if any(result.has_partial_score for result in results):
        return True
    # The history has only a case's mean over its checks, which is also partial if some of them fail.
    history = run.history.variants.get(head_name)
    return history is not None and any(
        totals.has_partial_score and any(trial and len(trial.checks) == 1 for trial in trials)
        for totals, trials in zip(history.base, run.trials[head_name], strict=True)
    )


def get_earlier_runs(run: Run, head_name: str, measure: Measure) -> Sequence[EarlierRun]:
    """Return the earlier runs of the same systems and cases, if the last was a regression of `measure`.

    With a seed there are none, because each run repeats the same trials.
    """
    history = run.history.variants.get(head_name)
    if history is None or run.header.git is None or run.header.seed is not None:
        return ()
    accepted_ids = run.header.git.accepted_ids
    runs = [
        earlier
        for earlier in history.earlier_runs
        if earlier.measure == measure and set(earlier.accepted_ids) == accepted_ids
    ]
    return runs if runs and runs[-1].is_regression else ()


def exclude_accepted_cases(pairing: VariantPairing, git: GitBase) -> VariantPairing:
    accepted_ids = git.accepted_ids
    return replace(pairing, shared=[pair for pair in pairing.shared if pair[1].id not in accepted_ids])


def exclude_history(pairing: VariantPairing, run: Run) -> VariantPairing:
    """Keep the cases whose base ran in this run, which are the only evidence for a regression."""
    assert run.base is not None
    trials = run.base.trials[pairing.base.name]
    return replace(pairing, shared=[pair for pair in pairing.shared if trials[run.case_indices[pair[0].id]]])


def list_accepted_changes(pairing: VariantPairing, git: GitBase) -> list[CaseChange]:
    reasons = {case_id: acceptance.reason for acceptance in git.acceptances for case_id in acceptance.cases}
    return [
        CaseChange(
            id=head.id,
            base_passed=base.passed,
            base_trials=base.graded,
            head_passed=head.passed,
            head_trials=head.graded,
            p_value=None,
            broken=False,
            reason=reasons[head.id],
        )
        for base, head in pairing.shared
        if head.id in reasons
    ]


def list_base_errors(pairing: VariantPairing, run: Run) -> list[str]:
    """Return the reason of each error of the base, on the shared cases of `pairing`."""
    assert run.base is not None
    trials = run.base.trials[pairing.base.name]
    return [
        trial.reason
        for base, _ in pairing.shared
        for trial in trials[run.case_indices[base.id]]
        if trial and trial.outcome == "error"
    ]


def check_base_errors(pairing: VariantPairing, run: Run) -> Finding | None:
    """Return an error finding if most of the base's trials are errors.

    Fewer errors are allowed, so that a change can fix a crash. A pass must hold if they count as passes.
    """
    reasons = list_base_errors(pairing, run)
    if not reasons:
        return None
    cases = [base for base, _ in exclude_history(pairing, run).shared]
    error_fraction = fmean(case.ungraded / max(1, len(case.marks)) for case in cases)
    # With a history, the base may run only the cases that it has never answered.
    if error_fraction * len(cases) <= _MAX_BASE_ERROR_FRACTION * len(pairing.shared):
        return None
    return Finding(
        "error",
        f"Most trials of the base could not be graded: {_get_mode(reasons):.200}",
        "The base may lack a dependency, a file or a setting. Fix that, and run the gate again",
        ("run",),
    )


def check_base_has_passes(pairing: VariantPairing, run: Run) -> Finding | None:
    """Return an inconclusive finding if every outcome of the base is 0, which no head can be worse than."""
    values = [value for base, _ in pairing.shared for value in base.get_values(pairing.measures[-1])]
    # A head with no failure is not worse than any base.
    head_trials = (run.trials[pairing.head.name][run.case_indices[head.id]] for _, head in pairing.shared)
    if not values or any(values) or not any(map(_has_failure, head_trials)):
        return None
    return Finding(
        "inconclusive",
        "The base passed no trial, so no drop could be detected. It may lack a file or a setting.",
        f"Read its outputs with 'errorbar view'. {ACCEPT_ADVICE}",
        build_accept_command(),
    )


def _has_failure(trials: Sequence[TrialResult | None]) -> bool:
    """Return whether a case failed. Its trials on this run's responses supersede those on the history's."""
    finished = [trial for trial in trials if trial]
    fresh = [trial for trial in finished if not trial.is_repeated]
    return any(trial.outcome == "fail" for trial in fresh or finished)


def check_base_finished(pairing: VariantPairing, run: Run) -> Finding | None:
    """Return an error finding if a planned trial of the base never ran."""
    assert run.base is not None
    name = pairing.base.name
    missing_count = sum(
        planned_count - sum(trial is not None for trial in trials[:planned_count])
        for trials, planned_count in zip(run.base.trials[name], run.base.planned_trials[name], strict=True)
    )
    if not missing_count:
        return None
    return build_partial_run_finding(f"{format_count(missing_count, 'base trial')} never ran")


def _get_mode(reasons: Sequence[str]) -> str:
    return Counter(reasons).most_common(1)[0][0]


def check_suite_changes(run: Run, git: GitBase) -> Iterator[Finding]:
    """Yield an inconclusive finding for each sign that an edit to the suite hides a drop."""
    changes, accepted_ids = git.suite_changes, git.accepted_ids
    if failures := [case_id for case_id in git.known_failures if case_id not in accepted_ids]:
        yield Finding(
            "inconclusive",
            f"{format_count(len(failures), 'case')} got worse in the run {git.known_failures[failures[0]]} "
            f"before being removed or edited ({format_name_list(failures)}).",
            ACCEPT_ADVICE,
            build_accept_command(failures),
        )
    if git.hidden_drops:
        yield Finding(
            "inconclusive",
            f"The system changed, and passes {format_count(len(git.hidden_drops), 'case')} only under edited "
            f"checks ({format_name_list(git.hidden_drops)}).",
            ACCEPT_ADVICE,
            build_accept_command(git.hidden_drops),
        )
    assert run.base is not None
    rows = zip(run.cases, _list_planned_flags(run), *run.base.trials.values(), strict=True)
    skipped_ids = [case.id for case, is_planned, *base_trials in rows if not is_planned and any(base_trials)]
    excluded = {*changes.removed, *changes.moved, *skipped_ids} - accepted_ids
    if len(excluded) > _MAX_EXCLUDED_FRACTION * changes.base_case_count:
        case_ids = sorted(excluded)
        summary = f"Most of the base's cases are no longer run ({format_name_list(case_ids)})."
        yield Finding("inconclusive", summary, ACCEPT_ADVICE, build_accept_command(case_ids))


def describe_git_exclusions(run: Run, git: GitBase) -> Iterator[str]:
    """Yield the sentences beside the verdict: what drifted, was accepted, edited or not compared."""
    yield from describe_base_drift(run, git)
    if all(git.fingerprints[head] == git.fingerprints[base] for head, base in git.base_names.items()):
        yield "The system's files are those of the merge base, so it was compared with itself."
    for acceptance in git.acceptances:
        reason = " ".join(acceptance.reason.split()).removesuffix(".")
        yield f"Accepted for {format_name_list(acceptance.cases + acceptance.metrics)}: {reason}."
    changes = git.suite_changes
    edits = [
        f"{description} {format_count(len(case_ids), 'case')} ({format_name_list(case_ids)})"
        for description, case_ids in (
            ("removes", changes.removed),
            ("changes the split of", changes.moved),
            ("edits the checks of", changes.changed_checks),
            ("edits the inputs of", changes.changed_inputs),
        )
        if case_ids
    ]
    if changes.changed_settings:
        edits.append(f"edits {format_name_list(changes.changed_settings)}")
    if edits:
        yield f"This change also {'; '.join(edits)}."
    if added := [name for name in run.trials if name not in git.base_names]:
        yield f"Not in the base, so not compared: {format_name_list(added)}."
    if git.new_tests:
        yield f"New and unable to run on the base, so not compared: {format_name_list(git.new_tests)}."
    if run.header.filtered:
        yield "Only the selected cases and variants were compared."


def build_git_report(run: Run, git: GitBase, variants: Sequence[VariantReport]) -> GitReport:
    bases = [
        _build_base_report(run, name, git.base_names[name]) for name in run.trials if name in git.base_names
    ]
    sides: list[VariantReport | BaseReport] = [*variants, *bases]
    costs = [totals.cost_usd for side in sides for totals in (side.provider, side.judge)]
    costs.append(run.history.judge_cost_usd)
    return GitReport(
        ref=git.ref,
        commit=git.commit,
        changed_files=git.changed_files,
        suite_changes=git.suite_changes,
        acceptances=git.acceptances,
        bases=bases,
        regrade_judge_calls=run.history.judge_calls,
        cost_usd=None if None in costs else sum(filter(None, costs)),
    )


def _build_base_report(run: Run, head_name: str, base_name: str) -> BaseReport:
    assert run.base is not None
    results, history = run.base.count_results(base_name), run.history.variants.get(head_name)
    return BaseReport(
        name=base_name,
        head=head_name,
        trials=results.total(),
        errored=sum(count for result, count in results.items() if result.outcome == "error"),
        history_trials=sum(totals.trial_count for totals in history.base) if history else 0,
        earlier_runs=max(len(get_earlier_runs(run, head_name, measure)) for measure in get_args(Measure)),
        drifted=find_drift_decision(run, head_name) is not None,
        provider=usage.sum_provider_usage(results),
        judge=usage.sum_judge_usage(results),
        replay=_build_replay_report(run, head_name),
    )


def _build_replay_report(run: Run, head_name: str) -> ReplayReport:
    replayed_calls = replayed_cases = 0
    misses = {}
    for case, trials in zip(run.cases, run.trials[head_name], strict=True):
        replays = [trial.replay for trial in trials if trial]
        replayed_calls += sum(replay.calls for replay in replays if replay)
        replayed_cases += bool(replays) and all(
            replay and replay.calls and not replay.live_calls for replay in replays
        )
        if miss := next((replay.miss for replay in replays if replay and replay.miss), None):
            misses[case.id] = miss
    first_missed_case, first_miss = next(iter(misses.items()), (None, None))
    return ReplayReport(
        calls=replayed_calls,
        cases=replayed_cases,
        missed_cases=len(misses),
        first_missed_case=first_missed_case,
        first_miss=first_miss,
    )


def generate_git_notes(run: Run, git: GitBase, report: GitReport) -> Iterator[str]:
    assert run.base is not None
    yield from git.notes
    for base in report.bases:
        if base.errored:
            results = run.base.count_results(base.name).elements()
            reason = _get_mode([result.reason for result in results if result.outcome == "error"])
            yield (
                f"{base.errored:,} of {format_count(base.trials, 'trial')} of {base.name} could not be "
                f"graded, and count as passes when looking for a drop: {reason:.200}"
            )
        if base.earlier_runs:
            runs = format_count(base.earlier_runs, "earlier run")
            yield f"The verdict on {base.head} includes {runs} of the same base and head."
