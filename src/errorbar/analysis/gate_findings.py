"""Build a variant's findings from the adaptive gate's decisions, and from its edited and new cases."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.commands import Command
from errorbar.analysis.estimates import to_estimate
from errorbar.analysis.formatting import (
    format_count,
    format_detectable_drop,
    format_name_list,
    format_percent,
    format_points,
)
from errorbar.analysis.pairing import VariantPairing
from errorbar.analysis.snapshots import compute_ungraded_fraction
from errorbar.records.comparison import MetricChange
from errorbar.records.estimates import Estimate
from errorbar.records.gate_decision import ErrorTreatment, GateDecision, Measure
from errorbar.records.gate_options import EXPECT_FAILURE_ADVICE
from errorbar.records.run import Run, Verdict
from errorbar.records.settings import MAX_REPEAT
from errorbar.records.snapshot import CaseOutcomes
from errorbar.stats import Difference
from errorbar.stats.gate import DecisionReason
from errorbar.stats.gate.case_tests import MAX_BASELINE_TRIALS, MIN_RELIABLE_PASS_RATE
from errorbar.stats.gate.settings import FALSE_NEGATIVE_RATE, MAX_DEFAULT_TOLERANCE
from errorbar.stats.validation import ROUNDING_TOLERANCE

ACCEPT_ADVICE = "If the change is intended"
RECORD_COMMAND = ("baseline", "record")
UPDATE_COMMAND = (*RECORD_COMMAND, "--update")

# The measured power of a gate that chooses its own tolerance and trial counts.
_DEFAULT_POWER = 0.75
_MAX_ACCEPT_ARGUMENTS = 10

_VERDICTS_BY_SEVERITY: list[Verdict] = ["regression", "error", "fail", "inconclusive", "pass"]


class Finding(Struct, frozen=True):
    """The verdict of one gate criterion on one variant. A report takes the worst of its findings."""

    verdict: Verdict
    summary: str
    advice: str | None = None
    """The action to take. If there is a `command`, this is the clause that introduces it."""
    command: Command = ()
    changes: dict[Measure, MetricChange] = {}
    """The change in each measure. Set only by a test of base against head."""
    broken: dict[str, float] = {}
    """The ids of the cases that dropped significantly, with p-values corrected for the case count."""


def select_worst_finding(findings: Iterable[Finding]) -> Finding:
    return min(findings, key=lambda finding: _VERDICTS_BY_SEVERITY.index(finding.verdict))


def build_accept_command(case_ids: Sequence[str] = ()) -> Command:
    """Return the command that accepts `case_ids`, with a placeholder if they are too many or unknown."""
    is_listable = 0 < len(case_ids) <= _MAX_ACCEPT_ARGUMENTS and all(
        case_id.isprintable() and not case_id.startswith("-") for case_id in case_ids
    )
    return ("accept", *(case_ids if is_listable else ["CASE..."]), "--reason", "TEXT")


def build_repeat_command(repeat: int) -> Command:
    return ("run", "--repeat", str(min(repeat, MAX_REPEAT)))


def get_stated_power(tolerance: float | None, is_adaptive: bool) -> float:
    """Return the probability that a gate with these settings detects its minimum detectable drop."""
    return _DEFAULT_POWER if tolerance is None and is_adaptive else 1 - FALSE_NEGATIVE_RATE


def find_regression(changes: dict[Measure, MetricChange], broken: Iterable[str]) -> Finding | None:
    """Return a regression finding if a measure dropped significantly or `broken` is not empty."""
    sentences = [
        f"The {measure} fell by {format_points(metric_change.delta.estimate or 0)} points, "
        "which is statistically significant."
        for measure, metric_change in changes.items()
        if metric_change.delta.high < 0
    ]
    if names := list(broken):
        sentences.append(f"{format_count(len(names), 'case')} broke: {format_name_list(names)}.")
    return Finding("regression", " ".join(sentences)) if sentences else None


def check_drop_limit(
    changes: dict[Measure, MetricChange], advice: str, command: Command = ()
) -> Finding | None:
    """Return an inconclusive finding if an estimated drop exceeds `MAX_DEFAULT_TOLERANCE`.

    Otherwise, with few trials, an arbitrarily large drop would pass for lack of significance.
    """
    for measure, metric_change in changes.items():
        if -(change := metric_change.delta.estimate or 0) > MAX_DEFAULT_TOLERANCE + ROUNDING_TOLERANCE:
            summary = (
                f"The {measure} fell by {format_points(change)} points, in too few trials to rule out noise."
            )
            return Finding("inconclusive", summary, advice, command)
    return None


def build_pass_finding(measure: Measure, change: MetricChange) -> Finding:
    """Return the pass finding for a `change` that is not a significant drop."""
    delta = change.delta
    if delta.low > 0:
        return Finding(
            "pass",
            f"The {measure} rose by {format_points(delta.estimate or 0)} points, "
            "which is statistically significant.",
        )
    if change.base == 0:
        return get_no_power_finding(measure, 0)
    return Finding(
        "pass", f"No significant drop. A drop of up to {format_points(delta.low)} points is not ruled out."
    )


def get_no_power_finding(measure: Measure, base_mean: float) -> Finding:
    """Return the pass finding for a `base_mean` that is below the minimum detectable drop."""
    consequence = (
        "cannot fall, so this gate cannot detect a drop"
        if base_mean == 0
        else "is too low for this gate to detect a drop reliably"
    )
    return Finding("pass", f"The baseline's {measure} of {format_percent(base_mean)} {consequence}.")


def build_metric_change(
    difference: Difference, base: float, head: float, alpha: float, method: str
) -> MetricChange:
    return MetricChange(
        base=float(base),
        head=float(head),
        delta=to_estimate(difference),
        confidence=1 - alpha,
        p_value=difference.p_value,
        method=method,
    )


def decide_with_error_bounds(decide: Callable[[ErrorTreatment], Finding], ungraded_count: int) -> Finding:
    """Return the finding that holds for any outcome of the ungraded trials, or else an error finding."""
    graded = decide("left out")
    if not ungraded_count:
        return graded
    if (best_case := decide("as passes")).verdict in ("regression", "fail"):
        return graded if graded.verdict == best_case.verdict else best_case
    worst_case_verdict = decide("as failures").verdict
    if graded.verdict == "error" or (
        graded.verdict in ("pass", "inconclusive") and worst_case_verdict in ("pass", graded.verdict)
    ):
        return graded
    return Finding("error", f"The verdict depends on {format_count(ungraded_count, 'ungraded trial')}.")


def count_passes_and_trials(
    passed: int, failed: int, ungraded: int, error_treatment: ErrorTreatment
) -> tuple[int, int]:
    """Return a case's pass count and trial count under `error_treatment`."""
    if error_treatment == "left out":
        return passed, passed + failed
    return passed + (ungraded if error_treatment == "as passes" else 0), passed + failed + ungraded


_METHOD = "adaptive gate: one-sided tests stratified by case, corrected for every look"


def select_decisions(run: Run, variant: str, error_treatment: ErrorTreatment) -> list[GateDecision]:
    """Return the stored decisions on `variant`. The gate cannot omit an error, so it counts one as a pass."""
    treatment = "as passes" if error_treatment == "left out" else error_treatment
    return [
        decision
        for decision in run.rulings or ()
        if (decision.variant, decision.errors) == (variant, treatment)
    ]


def build_adaptive_finding(run: Run, pairing: VariantPairing, error_treatment: ErrorTreatment) -> Finding:
    """Return the finding of the adaptive gate's stored decisions on the head of `pairing`."""
    decisions = select_decisions(run, pairing.head.name, error_treatment)
    if not decisions:
        return Finding("error", "Too many trials were not graded.")
    changes = {
        decision.measure: _build_decision_change(decision, decision.change, pairing)
        for decision in decisions
        if decision.change
    }
    broken = {case: p_value for decision in decisions for case, p_value in decision.broken.items()}
    blocking = run.header.gate.block_broken
    finding = find_regression(changes, broken if blocking else ()) or select_worst_finding(
        [
            *(_explain_decision(decision, run, _get_base_mean(decision, pairing)) for decision in decisions),
            *(check_uncompared_cases(pairing, run, rerun=True) if blocking else ()),
        ]
    )
    uses_drop_limit = run.header.sampling == "confirmed" and run.header.gate.tolerance is None
    if uses_drop_limit and any(
        decision.cause in (DecisionReason.CALL_LIMIT, DecisionReason.INSUFFICIENT_BASELINE)
        for decision in decisions
    ):
        large_drop = check_drop_limit(changes, "Run more trials", build_repeat_command(4 * run.header.repeat))
        finding = select_worst_finding(filter(None, [large_drop, finding]))
    if finding.verdict != "regression" and compute_ungraded_fraction(pairing.head) > 0.5:
        # The estimates would consist mostly of errors that were counted as passes.
        changes = {}
    return replace(finding, changes=changes, broken=broken)


def is_unfinished(decisions: Sequence[GateDecision]) -> bool:
    return any(
        decision.cause == DecisionReason.UNFINISHED and decision.errors == "as passes"
        for decision in decisions
    )


def _get_base_mean(decision: GateDecision, pairing: VariantPairing) -> float:
    if decision.base_mean is not None:
        return decision.base_mean
    return fmean(fmean(values) for case, _ in pairing.shared if (values := case.get_values(decision.measure)))


def _build_decision_change(
    decision: GateDecision, change: tuple[float, float, float], pairing: VariantPairing
) -> MetricChange:
    base = _get_base_mean(decision, pairing)
    return MetricChange(
        base=base,
        head=min(1.0, max(0.0, round(base + change[0], 12))),
        delta=Estimate(*change, "one-sided bounds that allow for every look"),
        confidence=1 - 2 * decision.alpha,
        p_value=decision.p_value,
        method=_METHOD,
        tolerance=decision.tolerance,
        visible_drop=decision.visible_drop if decision.visible_drop <= base else None,
    )


def _explain_decision(decision: GateDecision, run: Run, base_mean: float) -> Finding:
    header, drop = run.header, f"a drop of {format_points(decision.tolerance)} points"
    deeper_baseline = (
        "On the unchanged system, record a baseline with more trials",
        (*RECORD_COMMAND, "--repeat", str(decision.depth_needed or 10)),
    )
    failing = (
        f"{format_count(len(decision.unproven), 'case')} failed every rerun "
        f"({format_name_list(decision.unproven)})."
    )
    match DecisionReason(decision.cause):
        case DecisionReason.WITHIN_TOLERANCE if decision.visible_drop > base_mean:
            return get_no_power_finding(decision.measure, base_mean)
        case DecisionReason.WITHIN_TOLERANCE:
            power = get_stated_power(header.gate.tolerance, header.sampling == "adaptive")
            return Finding(
                "pass",
                f"No significant drop in the {decision.measure}. "
                f"The minimum detectable drop is {format_detectable_drop(decision.visible_drop, power)}.",
            )
        case DecisionReason.UNPROVEN_CASE if run.base:
            return Finding(
                "inconclusive",
                f"{failing} The base also fails there too often to tell a regression from noise.",
                f"Fix the failures, or run the gate again. {ACCEPT_ADVICE}",
                build_accept_command(decision.unproven),
            )
        case DecisionReason.UNPROVEN_CASE:
            advice, command = deeper_baseline
            return Finding(
                "inconclusive",
                f"{failing} The baseline has too few trials to tell a regression from noise.",
                f"If the system is deterministic, pass --strict. {advice}",
                command,
            )
        case DecisionReason.CALL_LIMIT if header.gate.max_calls is None and header.sampling == "confirmed":
            repeats = ceil((decision.calls_needed or 0) / (len(run.cases) * (2 if run.base else 1)))
            return Finding(
                "inconclusive",
                f"With {format_count(header.repeat, 'trial')} per case, {drop} cannot be ruled out.",
                "Remove the repeat count, so that the gate chooses it, or raise it",
                build_repeat_command(max(repeats, header.repeat + 1)),
            )
        case DecisionReason.CALL_LIMIT:
            max_calls = header.gate.max_calls
            limit = f"--max-calls {max_calls}" if max_calls else "its call limit"
            return Finding(
                "inconclusive",
                f"The gate reached {limit} before it could confirm or rule out a regression.",
                "Allow more calls",
                ("run", "--max-calls", str((decision.calls_needed or 0) * len(run.trials))),
            )
        case DecisionReason.INSUFFICIENT_BASELINE if (decision.depth_needed or 0) > MAX_BASELINE_TRIALS:
            return Finding(
                "inconclusive",
                f"The suite has too few cases to rule out {drop} with any practical number of trials.",
                "Add cases, or raise the tolerance",
                ("run", "--tolerance", f"{min(ceil(decision.visible_drop * 1000) / 10, 99):g}%"),
            )
        case DecisionReason.INSUFFICIENT_BASELINE:
            summary = f"The baseline has too few trials to rule out {drop}."
            return Finding("inconclusive", summary, *deeper_baseline)
        case DecisionReason.BETWEEN_RUN_VARIANCE:
            return Finding(
                "inconclusive",
                f"The baseline's runs differ too much from each other to rule out {drop}.",
                "On the unchanged system, record the baseline again, or add a run to it",
                (*RECORD_COMMAND, "--deepen"),
            )
    return build_partial_run_finding("it stopped before the gate had decided")


def build_partial_run_finding(cause: str) -> Finding:
    return Finding("error", f"The run is partial: {cause}.", "Finish it", ("run", "--resume"))


# A case with a pass rate of 0.5 fails all of these trials with a probability of 1/256.
RETEST_TRIAL_COUNTS = (3, 8)

FailingCaseIndex = dict[str, tuple[int, int]]
"""The (case index, trial count) of each case that failed and never passed, by case id."""


def find_failing_edited_cases(pairing: VariantPairing, run: Run) -> FailingCaseIndex:
    return _select_never_passed([head.id for base, head in pairing.edited if is_reliable(base)], pairing, run)


def find_failing_new_cases(pairing: VariantPairing, run: Run) -> FailingCaseIndex:
    """Return the added cases that never passed, except those with `expect_failure` or `must_pass`.

    A case that was both renamed and edited counts as added.
    """
    if run.baseline and run.baseline.filtered:
        return {}
    cases = (run.cases[run.case_indices[name]] for name in pairing.added)
    return _select_never_passed(
        [case.id for case in cases if not (case.expect_failure or case.must_pass)], pairing, run
    )


def _select_never_passed(case_ids: list[str], pairing: VariantPairing, run: Run) -> FailingCaseIndex:
    failing_cases = {}
    for name in case_ids:
        case_index = run.case_indices[name]
        outcomes = [trial.outcome for trial in run.trials[pairing.head.name][case_index] if trial]
        if "fail" in outcomes and "pass" not in outcomes:
            failing_cases[name] = case_index, len(outcomes)
    return failing_cases


def check_uncompared_cases(pairing: VariantPairing, run: Run, *, rerun: bool) -> Iterator[Finding]:
    """Yield an inconclusive finding for the edited cases, and for the new cases, that failed every trial.

    `rerun` is whether the gate was configured to retest such cases.
    """

    def build_finding(failing_cases: FailingCaseIndex, summary: str, advice: str) -> Finding:
        is_truncated = rerun and min(trials for _, trials in failing_cases.values()) < RETEST_TRIAL_COUNTS[-1]
        if is_truncated:
            retest_count = RETEST_TRIAL_COUNTS[-1] * len(failing_cases)
            max_calls = (run.header.gate.max_calls or len(run.cases)) + retest_count * len(run.trials)
            command = ("run", "--max-calls", str(max_calls))
            return Finding("inconclusive", summary, "Allow the calls to rerun them", command)
        return Finding("inconclusive", summary, advice, UPDATE_COMMAND)

    update = "update the baseline on the unchanged system"
    if edited := find_failing_edited_cases(pairing, run):
        yield build_finding(
            edited,
            f"{format_count(len(edited), 'edited case')} passed in the baseline and now failed every trial "
            f"({format_name_list(list(edited))}). Either the edit or the system is the cause.",
            f"If the edit is correct, {update}",
        )
    if new := find_failing_new_cases(pairing, run):
        yield build_finding(
            new,
            f"{format_count(len(new), 'new case')} failed every trial ({format_name_list(list(new))}). "
            "The baseline has no result to compare that with.",
            f"If the failures are known, {EXPECT_FAILURE_ADVICE}, or {update}",
        )


def is_reliable(case: CaseOutcomes) -> bool:
    return case.passed > 0 and case.passed >= MIN_RELIABLE_PASS_RATE * case.graded


def get_next_retest_trials(trials: int) -> int:
    return next((trial_count for trial_count in RETEST_TRIAL_COUNTS if trial_count > trials), trials)
