"""Result types of one step of the sequential gate."""

from enum import StrEnum

from msgspec import Struct

from errorbar.stats.gate.baseline import RunNoise
from errorbar.stats.validation import Counts


class GateVerdict(StrEnum):
    PASS = "pass"
    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"


class DecisionReason(StrEnum):
    """Why the gate stopped. The values are stored in run files."""

    WITHIN_TOLERANCE = "within_tolerance"
    SUITE_DROP = "suite_drop"
    # The drop was significant in a prefix of the cases, so the others did not run.
    PREFIX_DROP = "prefix_drop"
    BROKEN_CASE = "broken_case"
    # A case failed every rerun, but the baseline has too few trials for that to be significant.
    UNPROVEN_CASE = "unproven_case"
    # The limit of `max_calls` or `repeat` was reached before a decision.
    CALL_LIMIT = "cap"
    # The baseline's sampling variance hides a drop of the tolerance, for any number of head trials.
    INSUFFICIENT_BASELINE = "thin_baseline"
    # The variance between the baseline's runs hides a drop of the tolerance.
    BETWEEN_RUN_VARIANCE = "runs_disagree"
    # `SequentialGate.conclude` was called without some of the requested trials.
    UNFINISHED = "unfinished"

    @property
    def verdict(self) -> GateVerdict:
        if self is DecisionReason.WITHIN_TOLERANCE:
            return GateVerdict.PASS
        return (
            GateVerdict.REGRESSION
            if self in (DecisionReason.SUITE_DROP, DecisionReason.PREFIX_DROP, DecisionReason.BROKEN_CASE)
            else GateVerdict.INCONCLUSIVE
        )


class TrialRequest(Struct, frozen=True, eq=False):
    """A request for more trials. `trials` is the total for each case, including those already run."""

    trials: Counts


class DropEstimate(Struct, frozen=True):
    """The baseline's mean minus the head's on these cases, with bounds corrected for every look.

    `low` is above 0 exactly when the suite's drop is significant. Each bound has a coverage of at least 1 −
    α.
    """

    estimate: float
    low: float
    high: float


class FailingCase(Struct, frozen=True):
    """A case that was reliable in the baseline and failed `failures` of `trials` head trials.

    `p_value` is corrected for every case and look, so it is compared with α directly. For a case that is not
    significant, `required_baseline_trials` is the baseline size, at the same pass rate, that would make it
    so.
    """

    case_index: int
    failures: int
    trials: int
    p_value: float
    required_baseline_trials: int | None = None


class SequentialTestResult(Struct, frozen=True, kw_only=True, eq=False):
    """The final result of the sequential test. Cases are identified by their row index."""

    reason: DecisionReason
    # `None` with `skip_estimates`, or if `SequentialGate.conclude` lacks part of the first round.
    drop: DropEstimate | None
    # For the suite's drop, corrected for every look. From `step`, `None` unless it is significant.
    p_value: float | None
    tolerance: float
    # The drop that these trials could detect, defined like `tolerance`. On a pass it is at most `tolerance`,
    # unless the baseline has one trial per case.
    minimum_detectable_drop: float
    broken: tuple[FailingCase, ...]
    # Cases that failed every rerun, but have too few baseline trials for significance.
    unproven: tuple[FailingCase, ...]
    # Indices of the cases that were still being retested when the gate stopped for another reason.
    retest_cases: tuple[int, ...]
    # What would resolve an inconclusive verdict: a higher call limit, or more baseline trials per case.
    required_calls: int | None
    required_baseline_trials: int | None
    # Per case: the count of trials used, and of the first trials that did not depend on the case's own
    # outcomes. `drop` is estimated from the latter, whose count depends on the last look unless `repeat` is
    # set.
    trials: Counts
    unconditional_trials: Counts
    rounds: int
    run_noise: RunNoise | None

    @property
    def verdict(self) -> GateVerdict:
        return self.reason.verdict

    @property
    def calls(self) -> int:
        return int(self.trials.sum())
