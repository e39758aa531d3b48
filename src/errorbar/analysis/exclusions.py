"""Check the baseline cases that a comparison excludes, so that no exclusion masks a regression."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from errorbar.analysis.fixed_sample_test import run_paired_test
from errorbar.analysis.formatting import format_count, format_name_list, format_percent
from errorbar.analysis.gate_findings import RECORD_COMMAND, UPDATE_COMMAND, Finding, is_reliable
from errorbar.analysis.pairing import VariantPairing, match_removed_with_added
from errorbar.records.run import Run
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import PASSED, CaseOutcomes
from errorbar.stats.validation import ROUNDING_TOLERANCE


def get_excluded_cases(pairing: VariantPairing) -> list[CaseOutcomes]:
    """Return the base's cases that are edited or removed in the head."""
    excluded = {*pairing.removed, *(base.id for base, _ in pairing.edited)}
    return [case for case in pairing.base.cases if case.id in excluded] if excluded else []


def describe_exclusions(pairing: VariantPairing, *, filtered: bool) -> str | None:
    """Return the exclusion note displayed with the verdict, or `None` if every case was compared."""
    excluded = get_excluded_cases(pairing)
    if not excluded or not pairing.shared:
        return None
    moved_count = sum(case.moved_to_split is not None for case in excluded)
    counts = {
        "not selected" if filtered else "removed": len(excluded) - len(pairing.edited) - moved_count,
        "edited": len(pairing.edited),
        "moved to another split": moved_count,
    }
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in counts.items() if number)
    verb = "was" if len(excluded) == 1 else "were"
    return (
        f"{len(excluded):,} of {format_count(len(pairing.base.cases), 'case')} {verb} not compared "
        f"({reasons})."
    )


def describe_known_failures(cases: Sequence[CaseOutcomes]) -> str | None:
    failing = [case for case in cases if case.failed_in_run]
    if not failing:
        return None
    return (
        f"{format_count(len(failing), 'case')} got worse in the run {failing[0].failed_in_run} before being "
        f"removed or edited ({format_name_list([case.id for case in failing])})."
    )


def check_exclusions(pairing: VariantPairing, alpha: float, *, filtered: bool) -> Iterator[Finding]:
    """Yield an inconclusive finding for each way in which the excluded cases may hide a drop."""
    excluded = get_excluded_cases(pairing)
    if summary := describe_known_failures(excluded):
        advice = "Restore them and fix the system. If the change is intended"
        yield Finding("inconclusive", summary, advice, (*UPDATE_COMMAND, "--accept"))
    if moved := [case for case in excluded if case.moved_to_split]:
        yield Finding(
            "inconclusive",
            f"{format_count(len(moved), 'case')} of the baseline moved to the split "
            f"{moved[0].moved_to_split}, "
            f"which this gate does not run ({format_name_list([case.id for case in moved])}).",
            "Change the splits on the unchanged system, and record a baseline there",
            RECORD_COMMAND,
        )
    yield from _check_group(pairing, pairing.edited, "edited case", alpha)
    if pairing.shared and len(excluded) > len(pairing.base.cases) / 2 and not filtered:
        yield Finding(
            "inconclusive",
            "Most of the baseline's cases are missing or edited "
            f"({format_name_list([case.id for case in excluded])}).",
            "Update the baseline on the unchanged system",
            UPDATE_COMMAND,
        )


def check_replaced_cases(pairing: VariantPairing, run: Run, alpha: float) -> Iterator[Finding]:
    """Yield an inconclusive finding if the added cases are significantly worse than the removed ones.

    A case without an `id` gets an id derived from its content, so an edit to it appears as a removal and an
    addition.
    """
    if not (pairing.shared and pairing.removed and pairing.added):
        return
    if run.header.filtered or (run.baseline and run.baseline.filtered):
        return
    added = [name for name in pairing.added if not run.cases[run.case_indices[name]].expect_failure]
    pairs = match_removed_with_added(replace(pairing, added=added))
    base_ids, head_ids = {base.id for base, _ in pairs}, {head.id for _, head in pairs}
    # Pairs in the suite's order: strata that are sorted by outcome would understate the variance.
    bases = (case for case in pairing.base.cases if case.id in base_ids)
    heads = (case for case in pairing.head.cases if case.id in head_ids)
    yield from _check_group(pairing, list(zip(bases, heads, strict=True)), "removed and added case", alpha)


def _check_group(
    pairing: VariantPairing, pairs: list[tuple[CaseOutcomes, CaseOutcomes]], noun: str, alpha: float
) -> Iterator[Finding]:
    if not pairs:
        return
    finding = run_paired_test(replace(pairing, shared=pairs), GateSettings(alpha=alpha), "left out")
    for measure, change in finding.changes.items():
        if change.delta.high < 0:
            yield Finding(
                "inconclusive",
                f"On {format_count(len(pairs), noun)} the {measure} fell from "
                f"{format_percent(change.base)} to {format_percent(change.head)}. "
                "Either the edits or the system is the cause.",
                "If the edits are correct, update the baseline on the unchanged system",
                UPDATE_COMMAND,
            )
            return


def find_worse_cases(pairing: VariantPairing, *, known_regression: bool) -> set[str]:
    """Return the base ids of the shared cases with a significant drop, individually or as a group."""
    measure = pairing.measures[-1]
    group_is_worse = (
        known_regression or run_paired_test(pairing, GateSettings(), "as failures").verdict == "regression"
    )
    return {
        base.id
        for base, head in pairing.shared
        if base.graded
        and (
            (is_reliable(base) and PASSED not in head.marks + head.reruns)
            or (
                group_is_worse
                and fmean(head.get_values(measure, "as failures"))
                < fmean(base.get_values(measure)) - ROUNDING_TOLERANCE
            )
        )
    }
