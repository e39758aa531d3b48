"""Find and validate the baseline for a new run, and restrict it to the compared cases."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import dropwhile, islice, starmap
from pathlib import Path

from msgspec.structs import replace

from errorbar.analysis import build_snapshot, compute_ungraded_fraction
from errorbar.analysis.dependent_repeats import get_failing_ids
from errorbar.analysis.exclusions import find_worse_cases, get_excluded_cases
from errorbar.analysis.pairing import VariantPairing, pair_cases, pair_snapshots
from errorbar.engine.attribution import is_app_config, is_retryable
from errorbar.errors import InputError
from errorbar.operations.gate_history import detect_unchanged_system
from errorbar.operations.holdout import HoldoutLedgerFile
from errorbar.operations.sources import (
    BASELINE,
    SERVER_BASELINE,
    fetch_baseline,
    find_run,
    load_baseline_variant,
    read_concluded_run,
    resolve_baseline_reference,
    select_variant,
    split_reference,
)
from errorbar.records.git_base import parse_git_ref
from errorbar.records.ledger import DEV, HOLDOUT
from errorbar.records.run import Run, RunFooter, RunHeader
from errorbar.records.server_api import BaselineCriteria
from errorbar.records.settings import GateSettings, RunOptions
from errorbar.records.snapshot import CaseOutcomes, Snapshot, VariantOutcomes
from errorbar.store import LATEST, StateDirectory, read_run
from errorbar.suite import Case, LoadedSuite
lazy from errorbar.analysis.replacement import compare_baselines, has_saved_outputs, match_variants


def resolve_baseline(reference: str, suite: LoadedSuite, options: RunOptions) -> Snapshot:
    return find_baseline(reference, suite.path, suite.name, suite.gate, options)


def find_baseline(
    reference: str, path: Path, suite: str, gate: GateSettings, options: RunOptions
) -> Snapshot:
    """Load and validate the baseline that `reference` names.

    `path` is the suite file, which need not exist unless `reference` is `baseline`.
    """
    (source, variant), state_directory = split_reference(reference), StateDirectory(path.parent)
    if parse_git_ref(reference) is not None:
        raise InputError(f"{reference} works only with run, validate, plan and pytest. Use a baseline here.")
    if source == SERVER_BASELINE:
        baseline = load_baseline_variant(
            fetch_baseline(state_directory, suite, BaselineCriteria.from_options(options)), variant, source
        )
    elif file := resolve_baseline_reference(source, path):
        baseline = load_baseline_variant(file, variant, source)
    elif source == LATEST:
        baseline = _find_latest_baseline(state_directory, suite, options, variant)
    else:
        baseline = build_snapshot(open_stored_run(reference, state_directory, suite))
    validate_baseline(baseline, suite, gate)
    if options.outputs is None and has_saved_outputs(baseline):
        raise InputError(
            f"{baseline.title} was made with --outputs, so it cannot be the baseline of a live system. "
            "Run 'errorbar baseline record', or compare the two with 'errorbar diff'."
        )
    return baseline


def open_stored_run(reference: str, state_directory: StateDirectory, suite: str | None) -> Run:
    source, variant = split_reference(reference)
    return select_variant(read_concluded_run(find_run(source, state_directory, suite)), variant, source)


def validate_baseline(baseline: Snapshot, suite: str, gate: GateSettings) -> None:
    if baseline.suite != suite:
        raise InputError(f"{baseline.title} is of the suite {baseline.suite!r}, not {suite!r}.")
    if (ungraded_fraction := max(map(compute_ungraded_fraction, baseline.variants))) > gate.error_budget:
        raise InputError(
            f"{ungraded_fraction:.1%} of the trials of {baseline.title} are errors or never ran, "
            "so it cannot be a baseline. Finish it with --resume, or name another."
        )


def _find_latest_baseline(
    state_directory: StateDirectory, suite: str, head_options: RunOptions, variant: str | None
) -> Snapshot:
    """Return the newest eligible run, or its own baseline if that has more trials of the same cases."""
    run = select_variant(
        read_concluded_run(_find_latest_eligible_run(state_directory, suite, head_options)), variant, LATEST
    )
    latest, reference = build_snapshot(run), run.baseline
    _reject_unaccepted_drop(run.header, latest, state_directory, head_options)
    if reference is None or run.base or has_saved_outputs(reference) != has_saved_outputs(latest):
        return latest
    names = {variant_outcomes.name for variant_outcomes in latest.variants}
    reference = replace(
        reference,
        variants=tuple(
            variant_outcomes for variant_outcomes in reference.variants if variant_outcomes.name in names
        ),
    )
    if (
        len(reference.variants) == len(names)
        and compare_baselines(reference, latest, run.header.gate.alpha).fewer_trials
    ):
        return reference
    return latest


def _is_comparable(baseline_options: RunOptions, head_options: RunOptions) -> bool:
    """Return whether a run with `baseline_options` can be the baseline of a run with `head_options`."""
    return BaselineCriteria.from_options(head_options).accepts(
        BaselineCriteria.from_options(baseline_options)
    ) and (baseline_options.outputs is None or head_options.outputs is not None)


def _find_latest_eligible_run(state_directory: StateDirectory, suite: str, head_options: RunOptions) -> Path:
    for path, header, end in state_directory.iter_runs(suite):
        if get_ineligibility_reason(header, end) is None and _is_comparable(header.options, head_options):
            return path
    raise InputError(
        f"no run of {suite!r} can be a baseline. It must be complete, unfiltered and free of errors, "
        "and must not have failed its own gate. Run the suite without --against first."
    )


def _reject_unaccepted_drop(
    latest: RunHeader, outcomes: Snapshot, state_directory: StateDirectory, head_options: RunOptions
) -> None:
    """Raise `InputError` if `latest` is an ungated run that may contain an unaccepted regression.

    Otherwise, rerunning a failed build without a gate would make it its own baseline.
    """
    earlier_runs = dropwhile(lambda entry: entry[1].id != latest.id, state_directory.iter_runs(latest.suite))
    for path, header, end in earlier_runs:
        options = header.options
        if end is None or not _is_comparable(options, head_options):
            continue
        is_recording = options.recording and options.recording.mode == "replace"
        if (is_recording or options.against is not None) and get_ineligibility_reason(header, end) is None:
            if header.id != latest.id:
                accepted = build_snapshot(read_concluded_run(path))
                if drops := compare_baselines(accepted, outcomes, latest.gate.alpha).drops:
                    raise InputError(
                        f"the latest run had no gate, and is worse than the run {header.id}. {drops[0]} "
                        f"To accept it: --against {latest.id}. Or pass --against {header.id}."
                    )
            return
        if end.verdict == "regression" or (options.against is not None and end.verdict == "inconclusive"):
            raise InputError(
                f"the run {header.id} did not pass its gate, and the latest run since had no gate, so it may "
                f"contain the same regression. To accept it: --against {latest.id}. "
                "Or name an earlier run, from 'errorbar runs'."
            )


def get_ineligibility_reason(header: RunHeader, end: RunFooter | None) -> str | None:
    """Return why the run cannot be selected as a baseline implicitly, or `None` if it can."""
    if end is None or not end.complete:
        return "it is unfinished"
    recording = header.options.recording
    reasons = {
        "it ran only some of the cases": header.filtered
        or (recording and recording.mode in ("update", "accept")),
        "it has ungraded trials": end.verdict == "error",
        # Otherwise a rerun of a failed build would be compared with that build, and pass.
        "it did not pass its gate": header.options.against is not None and end.verdict != "pass",
        "it is a recording whose drop was not accepted": end.verdict == "regression",
        "it is under its minimum pass rate": header.gate.min_pass_rate is not None and end.verdict == "fail",
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def get_branch_ineligibility_reason(header: RunHeader, end: RunFooter) -> str | None:
    """Return why the run cannot be its branch's baseline on the team server, or `None` if it can."""
    reasons = {
        "it has changes that are not committed": header.origin.dirty,
        "it has commits that were not pushed": header.origin.unpushed,
        "it is of a pull request": header.origin.proposed,
        "it repeats an earlier comparison": header.options.confirms is not None,
        "it is neither a recording nor a gated run": not (header.options.recording or header.options.against),
    }
    return get_ineligibility_reason(header, end) or next(
        (reason for reason, applies in reasons.items() if applies), None
    )


_MAX_SCANNED_RUNS = 20
_MAX_FAILED_RUNS = 5

_CaseKey = tuple[str, str]
"""A variant's name and a case's id, as in the baseline."""


def restrict_to_splits(
    baseline: Snapshot,
    requested_splits: Sequence[str],
    active_cases: Sequence[Case],
    inactive_cases: Sequence[Case],
    suite_path: Path,
) -> Snapshot:
    """Drop the baseline's cases of inactive splits, but keep and mark cases that have moved into one."""
    if not inactive_cases and not requested_splits:
        return baseline
    cases = {case.id: case for case in (*inactive_cases, *active_cases)}
    current_variant = VariantOutcomes(name="", config={}, cases=tuple(map(_build_outline, cases.values())))
    current_cases: dict[_CaseKey, Case] = {}
    for variant in baseline.variants:
        pairing = pair_cases(variant, current_variant)
        current_cases |= {
            (variant.name, base.id): cases[head.id] for base, head in pairing.shared + pairing.edited
        }
    baseline_splits = {case.split for case in current_cases.values()}
    for split in requested_splits:
        if split not in baseline_splits:
            raise InputError(
                f"{baseline.title} shares no case with the split {split}. On the unchanged system, "
                f"run 'errorbar baseline record --split {split}'."
            )
    inactive_splits = {case.split for case in inactive_cases}
    read_ledger = cache(lambda: HoldoutLedgerFile(suite_path, baseline.suite, list(cases.values())).current)

    def get_recorded_split(base: CaseOutcomes, case: Case) -> str | None:
        if base.split or not baseline.has_v1_source:
            return base.split or DEV
        # A version 1 baseline has no splits, but the ledger records every holdout run.
        if case.split != HOLDOUT:
            return case.split
        uses = read_ledger().seen.get(case.inputs_digest)
        return HOLDOUT if uses and (uses.incumbents or uses.candidates) else DEV

    def restrict_case(variant: str, base: CaseOutcomes) -> CaseOutcomes | None:
        case = current_cases.get((variant, base.id))
        if case is None or case.split not in inactive_splits:
            return None if case is None and base.split in inactive_splits else base
        recorded_split = get_recorded_split(base, case)
        ran_before = recorded_split in requested_splits if requested_splits else recorded_split != HOLDOUT
        return replace(base, moved_to_split=case.split) if ran_before else None

    return _map_cases(baseline, restrict_case)


def _build_outline(case: Case) -> CaseOutcomes:
    return CaseOutcomes(
        id=case.id,
        fingerprint=case.fingerprint,
        template_fingerprint=case.template_fingerprint,
        var_digests=case.var_digests,
        marks="",
    )


def annotate_baseline(baseline: Snapshot, run: Run, state_directory: StateDirectory) -> Snapshot:
    """Add failures from stored runs to `baseline`, which is stored so that the verdict is reproducible."""
    baseline = _add_earlier_failures(baseline, run.header, state_directory)
    head = build_snapshot(run)
    if run.header.options.against == BASELINE and run.header.options.outputs is None:
        baseline = replace(
            baseline, unchanged_system=detect_unchanged_system(baseline, head, state_directory)
        )
    return baseline if run.header.filtered else mark_known_failures(baseline, head, state_directory)


def mark_known_failures(baseline: Snapshot, head: Snapshot, state_directory: StateDirectory) -> Snapshot:
    """Set `failed_in_run` on each case that `head` excludes and that got worse in its newest stored run."""
    pending = {
        (pairing.base.name, case.id)
        for pairing in starmap(pair_cases, match_variants(baseline, head))
        for case in get_excluded_cases(pairing)
    }
    failed_in_run: dict[_CaseKey, str | None] = {}
    oldest_source = min(source.run for source in baseline.sources)
    for path, header, end in state_directory.iter_runs(baseline.suite, on_unreadable=lambda _: None):
        if not pending or header.id <= oldest_source:
            break
        if header.options.outputs or header.options.use or header.id == head.sources[0].run:
            continue
        # An update may regrade old outputs or run an old commit, which says nothing about the head.
        if header.options.recording and header.options.recording.mode == "update":
            continue
        run = read_run(path)
        for pairing in _try_pair_variants(baseline, build_snapshot(run)):
            name = pairing.base.name
            crashed = _get_crashed_ids(run, pairing.head)
            pairs = [
                (base, case)
                for base, case in pairing.shared
                if (name, base.id) in pending and (case.graded or case.id in crashed)
            ]
            regressed = end is not None and end.verdict == "regression"
            regressed_ids = find_worse_cases(replace(pairing, shared=pairs), known_regression=regressed)
            failed_in_run |= {
                (name, base.id): header.id if base.id in regressed_ids else None for base, _ in pairs
            }
            pending -= failed_in_run.keys()
            if run.baseline and run.baseline.sources == baseline.sources and not header.filtered:
                # That gate has already searched the earlier runs for the cases that it excluded.
                searched = {(name, case.id) for case in get_excluded_cases(pairing)} & pending
                failed_in_run |= {
                    (variant.name, case.id): case.failed_in_run
                    for variant in run.baseline.variants
                    for case in variant.cases
                    if (variant.name, case.id) in searched
                }
                pending -= searched
    if not any(failed_in_run.values()):
        return baseline
    return _map_cases(
        baseline, lambda variant, case: replace(case, failed_in_run=failed_in_run.get((variant, case.id)))
    )


def _get_crashed_ids(run: Run, variant: VariantOutcomes) -> set[str]:
    """Return the ids of cases with an error of the system under test, or none if no case was graded."""
    if not any(case.graded for case in variant.cases):
        return set()
    from_app = is_app_config(variant.config)
    return {
        case.id
        for case, trials in zip(run.cases, run.trials[variant.name], strict=True)
        if any(
            trial and trial.outcome == "error" and not is_retryable(trial, is_app=from_app, has_answer=True)
            for trial in trials
        )
    }


def _add_earlier_failures(baseline: Snapshot, head: RunHeader, state_directory: StateDirectory) -> Snapshot:
    """Set `earlier_failures` if no case varies in the baseline, as when the system has its own cache."""
    if any(case.passed and case.failed for variant in baseline.variants for case in variant.cases):
        return baseline
    failed_runs = (
        path
        for path, header, end in islice(
            state_directory.iter_runs(head.suite, on_unreadable=lambda _: None), _MAX_SCANNED_RUNS
        )
        if end
        and end.verdict in ("regression", "inconclusive")
        and (header.variants, header.origin.code) == (head.variants, head.origin.code)
    )
    failures = defaultdict(list)
    for path in islice(failed_runs, _MAX_FAILED_RUNS):
        for pairing in _try_pair_variants(baseline, build_snapshot(read_run(path))):
            failures[pairing.base.name].append(get_failing_ids(pairing))
    variants = (
        replace(variant, earlier_failures=tuple(failures[variant.name])) for variant in baseline.variants
    )
    return replace(baseline, variants=tuple(variants))


def _try_pair_variants(baseline: Snapshot, head: Snapshot) -> list[VariantPairing]:
    try:
        return pair_snapshots(baseline, head)
    except InputError:
        return []


def _map_cases(baseline: Snapshot, transform: Callable[[str, CaseOutcomes], CaseOutcomes | None]) -> Snapshot:
    """Apply `transform` to each variant name and case, and drop the cases for which it returns `None`."""
    variants = (
        replace(variant, cases=tuple(filter(None, (transform(variant.name, case) for case in variant.cases))))
        for variant in baseline.variants
    )
    return replace(baseline, variants=tuple(variants))
