"""Keep each case's first or last accepted outcomes, so that small drops cannot add up over recordings."""

from msgspec.structs import replace

from errorbar import stats
from errorbar.analysis.fixed_sample_test import run_paired_test
from errorbar.analysis.pairing import VariantPairing, pair_cases
from errorbar.analysis.replacement import compare_baselines, is_replaced, match_variants
from errorbar.records.comparison import BaselineChange
from errorbar.records.metrics import LATENCY
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import CaseOutcomes, Snapshot


def compare_with_anchors(old: Snapshot, new: Snapshot, alpha: float) -> BaselineChange:
    """Compare `new` with `old` and with its anchors. The two tests share `alpha`."""
    if not any(case.anchor for variant in old.variants for case in variant.cases):
        return compare_baselines(old, new, alpha)
    change = compare_baselines(old, new, alpha / 2)
    if change.drops:
        return change
    variants = (replace(side, cases=tuple(map(_restore_anchor, side.cases))) for side in old.variants)
    drops = compare_baselines(replace(old, variants=tuple(variants)), new, alpha / 2).drops
    prefix = "Small drops have added up since the first or last accepted recording."
    return replace(change, drops=[f"{prefix} {drop}" for drop in drops])


def carry_anchors(old: Snapshot, new: Snapshot, alpha: float, *, accept: bool) -> Snapshot:
    """Return `new` with the anchors of `old`. A replaced case loses its anchor on `accept` or a real gain."""
    variants = {variant.name: variant for variant in new.variants}
    for old_variant, variant in match_variants(old, new):
        pairing = pair_cases(old_variant, variant)
        anchors, replaced = {}, []
        for base, head in pairing.shared + pairing.edited:
            if not is_replaced(base, old, head, new):
                anchors[head.id] = base.anchor
            elif not accept and base.graded and head.graded:
                replaced.append((_restore_anchor(base), head))
        for base, head in _exclude_improved(replace(pairing, shared=replaced), alpha):
            anchor = _build_anchor(base)
            anchors[head.id] = None if _has_equal_outcomes(anchor, _build_anchor(head)) else anchor
        cases = (
            case if case.anchor is anchors.get(case.id) else replace(case, anchor=anchors.get(case.id))
            for case in variant.cases
        )
        variants[variant.name] = replace(variant, cases=tuple(cases))
    return replace(new, variants=tuple(variants.values()))


def _exclude_improved(pairing: VariantPairing, alpha: float) -> list[tuple[CaseOutcomes, CaseOutcomes]]:
    """Return the shared pairs without a significant gain, singly or together, which raises the anchor."""
    if not pairing.shared:
        return []
    table = zip(
        *((new.passed, new.graded, old.passed, old.graded) for old, new in pairing.shared), strict=True
    )
    p_values = stats.fisher_worse(*table) * len(pairing.shared)
    pairs = [pair for pair, p_value in zip(pairing.shared, p_values, strict=True) if p_value > alpha]
    finding = run_paired_test(replace(pairing, shared=pairs), GateSettings(alpha=alpha), "left out")
    deltas = [change.delta for change in finding.changes.values()]
    has_improved = any(delta.low > 0 for delta in deltas) and all(
        (delta.estimate or 0) >= 0 for delta in deltas
    )
    return [] if has_improved else pairs


def _build_anchor(case: CaseOutcomes) -> CaseOutcomes:
    # Latency depends on the machine and the hour, and would make every anchor differ from its case.
    metrics = {key: column for key, column in (case.metrics or {}).items() if key != LATENCY}
    return CaseOutcomes(
        id=case.id, marks=case.marks, scores=case.scores, metrics=metrics or None, recovered=case.recovered
    )


def _has_equal_outcomes(first: CaseOutcomes, second: CaseOutcomes) -> bool:
    return replace(first, id=second.id) == second


def _restore_anchor(case: CaseOutcomes) -> CaseOutcomes:
    if (anchor := case.anchor) is None:
        return case
    run_index = next(index for index, count in enumerate(case.trial_counts_by_run) if count)
    return replace(
        case,
        marks=anchor.marks,
        runs=(*[0] * run_index, len(anchor.marks)),
        scores=anchor.scores,
        metrics=anchor.metrics,
        recovered=anchor.recovered,
    )
