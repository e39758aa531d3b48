"""Compare a baseline with its replacement, to find the drops that need an explicit accept."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from errorbar.analysis.failed_attempts import (
    compare_failed_attempts,
    get_failed_attempts_finding,
    get_outcome_alpha,
)
from errorbar.analysis.fixed_sample_test import run_paired_test
from errorbar.analysis.formatting import format_count, format_percent
from errorbar.analysis.gate_findings import check_drop_limit
from errorbar.analysis.metric_findings import compare_fixed_metrics, find_metric_regression
from errorbar.analysis.pairing import VariantPairing, match_removed_with_added, pair_cases, pair_snapshots
from errorbar.errors import InputError
from errorbar.records.comparison import BaselineChange, VariantChange
from errorbar.records.gate_decision import Measure
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import CaseOutcomes, Snapshot, VariantOutcomes

_CasePairs = list[tuple[CaseOutcomes, CaseOutcomes]]


class UnacceptedChangeError(InputError):
    """A baseline was not replaced, because `change` needs an explicit accept."""

    def __init__(self, message: str, change: BaselineChange) -> None:
        super().__init__(message)
        self.change = change


def compare_baselines(old: Snapshot, new: Snapshot, alpha: float) -> BaselineChange:
    """Test the outcomes that `new` replaces. An unchanged system has a drop with probability <= `alpha`."""
    pairings = [pair_cases(*variants) for variants in match_variants(old, new)]
    drops, fewer_trials = [], False
    for pairing in pairings:
        renamed = match_removed_with_added(pairing)
        replaced = [(base, head) for base, head in pairing.shared if is_replaced(base, old, head, new)]
        # Each group is tested separately, so that a weakened check cannot offset a drop in the other cases.
        groups = {"unedited case": replaced, "edited case": pairing.edited, "removed and added case": renamed}
        groups = {noun: pairs for noun, pairs in groups.items() if pairs}
        if len(groups) > 1:
            groups["case"] = replaced + pairing.edited + renamed
        prefix = f"{pairing.head.name}: " if len(new.variants) > 1 else ""
        variant_alpha = alpha / len(pairings)
        outcome_alpha = get_outcome_alpha(pairing, variant_alpha)
        for noun, pairs in groups.items():
            if drop := _find_drop(pairing, pairs, noun, outcome_alpha / len(groups)):
                drops.append(prefix + drop)
                break
        # A version 1 source has no count of failed attempts to compare with.
        if not old.has_v1_source:
            attempts = compare_failed_attempts(replace(pairing, shared=replaced + renamed), variant_alpha)
            if rise := get_failed_attempts_finding(attempts, base_is_v1=False):
                drops.append(prefix + rise.summary)
        fewer_trials |= _has_fewer_trials(pairing.shared + pairing.edited + renamed)
    return BaselineChange(
        variants=list(map(_summarize_pairing, pairings)), drops=drops, fewer_trials=fewer_trials
    )


def check_change(change: BaselineChange, *, allow_fewer_trials: bool = False) -> None:
    """Raise `UnacceptedChangeError` if `change` needs an explicit accept."""
    if change.drops:
        raise UnacceptedChangeError(format_change(change), change)
    if change.fewer_trials and not allow_fewer_trials:
        message = f"{format_change(change)} With fewer trials, the gate would detect fewer regressions."
        raise UnacceptedChangeError(message, change)


def has_saved_outputs(baseline: Snapshot) -> bool:
    """Return whether `baseline` is from a run with `--outputs`, which called no system."""
    return any(variant.config.keys() >= {"outputs", "answers"} for variant in baseline.variants)


def format_variant_change(change: VariantChange) -> str:
    """Format the old and new rates, the trial counts if they differ, and the counts of changed cases."""
    parts = [f"pass rate {format_percent(change.old_pass_rate)} → {format_percent(change.new_pass_rate)}"]
    if change.old_score is not None or change.new_score is not None:
        parts.append(f"score {format_percent(change.old_score)} → {format_percent(change.new_score)}")
    if change.old_trials_per_case != change.new_trials_per_case:
        old_trials, new_trials = round(change.old_trials_per_case, 1), round(change.new_trials_per_case, 1)
        parts.append(f"trials per case {old_trials:g} → {new_trials:g}")
    counts = {"edited": change.edited_count, "added": change.added_count, "removed": change.removed_count}
    parts += [f"{format_count(number, 'case')} {verb}" for verb, number in counts.items() if number]
    return ", ".join(parts)


def format_change(change: BaselineChange) -> str:
    """Format each variant's old and new rates, followed by each significant drop."""
    rates = [f"Baseline of {variant.name}: {format_variant_change(variant)}." for variant in change.variants]
    return " ".join(rates + change.drops)


def _find_drop(pairing: VariantPairing, pairs: _CasePairs, noun: str, alpha: float) -> str | None:
    pairing, gate = replace(pairing, shared=pairs), GateSettings(alpha=alpha)
    results, metric_alpha_fraction = compare_fixed_metrics(pairing, gate)
    test_finding = run_paired_test(pairing, gate, "left out", "left out", metric_alpha_fraction)
    finding = (
        test_finding if test_finding.verdict == "regression" else find_metric_regression(results.metrics)
    )
    # Otherwise a low --repeat would make any drop insignificant.
    if finding is None and _has_fewer_trials(pairs):
        finding = check_drop_limit(test_finding.changes, "")
    return f"In {format_count(len(pairs), noun)}: {finding.summary}" if finding else None


def _has_fewer_trials(pairs: _CasePairs) -> bool:
    return sum(len(head.marks) - len(base.marks) for base, head in pairs) < 0


def is_replaced(base: CaseOutcomes, old: Snapshot, head: CaseOutcomes, new: Snapshot) -> bool:
    """Return whether `head`, a case of `new`, lacks any of the runs that `base` has in `old`."""
    return not _get_run_ids(base, old) <= _get_run_ids(head, new)


def _get_run_ids(case: CaseOutcomes, baseline: Snapshot) -> set[str]:
    return {
        source.run
        for source, trials in zip(baseline.sources, case.trial_counts_by_run, strict=False)
        if trials
    }


def match_variants(old: Snapshot, new: Snapshot) -> Iterator[tuple[VariantOutcomes, VariantOutcomes]]:
    """Pair variants as the gate does, and the remaining ones by the rank of their pass rates."""
    old_left, new_left = ({variant.name: variant for variant in side.variants} for side in (old, new))
    without_cases = (
        replace(side, variants=tuple(replace(variant, cases=()) for variant in side.variants))
        for side in (old, new)
    )
    try:
        pairings = pair_snapshots(*without_cases, unpaired=True)
    except InputError:  # No variant matches.
        pairings = []
    for pairing in pairings:
        yield old_left.pop(pairing.base.name), new_left.pop(pairing.head.name)
    old_ranked, new_ranked = (
        sorted(side.values(), key=lambda variant: -(_get_mean(variant.cases, "pass rate") or 0))
        for side in (old_left, new_left)
    )
    yield from zip(old_ranked, new_ranked, strict=False)


def _summarize_pairing(pairing: VariantPairing) -> VariantChange:
    old, new = pairing.base, pairing.head
    return VariantChange(
        name=new.name,
        old_pass_rate=_get_mean(old.cases, "pass rate"),
        new_pass_rate=_get_mean(new.cases, "pass rate"),
        old_score=_get_mean(old.cases, "score") if "score" in pairing.measures else None,
        new_score=_get_mean(new.cases, "score") if "score" in pairing.measures else None,
        old_trials_per_case=fmean([len(case.marks) for case in old.cases] or [0]),
        new_trials_per_case=fmean([len(case.marks) for case in new.cases] or [0]),
        edited_count=len(pairing.edited),
        added_count=len(pairing.added),
        removed_count=len(pairing.removed),
    )


def _get_mean(cases: Sequence[CaseOutcomes], measure: Measure) -> float | None:
    means = [fmean(case.get_values(measure)) for case in cases if case.graded]
    return fmean(means) if means else None
