"""Stop a variant once a prefix of its cases proves a regression, and identify the cases that caused it.

A skipped case keeps its planned trials, so the run cannot become a baseline or pass another comparison. Only
the report of the gate that stopped it omits the case.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from hashlib import sha256

import numpy as np
from msgspec.structs import replace

from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.pairing import VariantPairing, pair_snapshots
from errorbar.analysis.snapshots import build_snapshot
from errorbar.records.comparison import CaseChange, Comparison, TagDifference
from errorbar.records.run import Run
from errorbar.stats.gate import DecisionReason
from errorbar.stats.validation import Counts

# After a regression, a newly failing case runs to each of these totals until it passes once.
REPRODUCTION_TRIAL_COUNTS = (2, 4)
MAX_REPRODUCED_CASES = 100


def compute_case_order(case_ids: Sequence[str]) -> Counts:
    """Return the indices of `case_ids` in hash order, so that a prefix samples a suite sorted by topic."""
    digests = [sha256(case_id.encode(errors="surrogatepass")).digest() for case_id in case_ids]
    return np.array(sorted(range(len(digests)), key=digests.__getitem__))


def can_stop_early(run: Run, variant: str) -> bool:
    """Return whether `variant` has cases left to skip, and has not produced only errors.

    The engine probes the whole suite before it stops a variant whose every trial is an error.
    """
    outcomes = {result.outcome for result in run.count_results(variant)}
    return outcomes != {"error"} and not all(map(any, run.trials[variant]))


def get_reproduction_trials(pairing: VariantPairing, run: Run) -> Counts:
    """Return each case's trial total that separates reproducible failures from flaky ones, or 0."""
    totals = np.zeros(len(run.cases), np.int64)
    trials = run.trials[pairing.head.name]
    case_indices = [run.case_indices[head.id] for base, head in pairing.shared if not base.failed]
    failing_indices = [
        index
        for index in case_indices
        if (first := next(iter(trials[index]), None)) and first.outcome == "fail"
    ]
    for index in failing_indices[:MAX_REPRODUCED_CASES]:
        outcomes = [trial.outcome for trial in trials[index] if trial]
        if "pass" not in outcomes:
            totals[index] = next((total for total in REPRODUCTION_TRIAL_COUNTS if total > len(outcomes)), 0)
    return totals


def omit_skipped_cases(run: Run) -> tuple[Run, list[str]]:
    """Return a view of `run` and its baseline without the skipped cases, and sentences that count them."""
    stopped = {
        decision.variant for decision in run.rulings or () if decision.cause == DecisionReason.PREFIX_DROP
    }
    if not stopped or run.baseline is None:
        return run, []
    view, sentences = copy(run), []
    view.planned_trials = dict(run.planned_trials)
    base_variants = {variant.name: variant for variant in run.baseline.variants}
    for pairing in pair_snapshots(run.baseline, build_snapshot(run)):
        if (name := pairing.head.name) not in stopped:
            continue
        view.planned_trials[name] = tuple(
            min(planned_count, len(trials))
            for planned_count, trials in zip(run.planned_trials[name], run.trials[name], strict=True)
        )
        skipped_ids = {
            case.id for case in pairing.head.cases if not run.trials[name][run.case_indices[case.id]]
        }
        base_ids = {base.id for base, head in pairing.shared + pairing.edited if head.id in skipped_ids}
        base_variants[pairing.base.name] = replace(
            pairing.base, cases=tuple(case for case in pairing.base.cases if case.id not in base_ids)
        )
        subject = f"The gate stopped {name}" if len(run.trials) > 1 else "The gate stopped"
        sentences.append(
            f"{subject} early, so {len(skipped_ids):,} of {format_count(len(pairing.head.cases), 'case')} "
            "did not run. The rates are those of the cases that ran."
        )
    view.baseline = replace(run.baseline, variants=tuple(base_variants.values()))
    return view, sentences


def select_reproduced_drops(comparison: Comparison) -> list[CaseChange]:
    """Return the cases of a gate's regression that failed every rerun, but are not significant alone."""
    if comparison.verdict != "regression" or comparison.sampling == "fixed":
        return []
    return [
        drop
        for drop in comparison.drops
        if not drop.broken and not drop.head_passed and drop.head_trials >= REPRODUCTION_TRIAL_COUNTS[-1]
    ]


def describe_reproduced_drops(run: Run, comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Yield a sentence per comparison that names its reproduced failures, and a tag that they all have."""
    for comparison in comparisons:
        if not (case_ids := [drop.id for drop in select_reproduced_drops(comparison)]):
            continue
        tag_counts = Counter(
            tag for case_id in case_ids for tag in set(run.cases[run.case_indices[case_id]].tags)
        )
        common_tags = [
            tag
            for tag, change in comparison.by_tag.items()
            if tag_counts[tag] == len(case_ids) > 1 and _is_drop_concentrated(comparison, change)
        ]
        variant_text = f" of {comparison.head}" if len(comparisons) > 1 else ""
        tag_text = f", all tagged {format_name_list(common_tags)}," if common_tags else ""
        yield (
            f"{format_count(len(case_ids), 'case')}{variant_text}{tag_text} failed every rerun: "
            f"{format_name_list(case_ids)}."
        )


def _is_drop_concentrated(comparison: Comparison, tag_change: TagDifference) -> bool:
    """Return whether cases without the tag exist, and fell less than half as far as those with it."""
    other_count, tag_delta = comparison.cases - tag_change.cases, tag_change.delta.estimate or 0
    other_sum = (
        comparison.on_new_cases.delta.estimate or 0
    ) * comparison.cases - tag_delta * tag_change.cases
    return other_count > 0 and other_sum / other_count > tag_delta / 2
