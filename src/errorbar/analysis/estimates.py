"""Aggregate trials by case, and estimate rates and differences with the interval that fits the design."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from math import fsum, sqrt
from statistics import fmean, stdev

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from errorbar import stats
from errorbar.errors import InputError
from errorbar.records.estimates import Bounds, ClusteredRate, Estimate, NoiseComponents, RepeatMeans
from errorbar.records.gate_decision import ErrorTreatment, Measure
from errorbar.records.report import CaseReport, CheckSummary, PassKEstimate
from errorbar.records.run import CaseInfo, Run, TrialResult
from errorbar.records.settings import UNPAIRED_METHODS, IntervalName, MethodName, TrialReducer
from errorbar.records.snapshot import FAILED, PASSED, UNGRADED, CaseOutcomes
from errorbar.stats.validation import Floats


class PlannedTrialTotals(Struct, frozen=True, gc=False):
    """Totals of a case's planned trials. Reruns are excluded, because they would bias every mean."""

    results: tuple[TrialResult, ...]
    planned_trials: int
    passed: int
    graded: int
    score_sum: float
    score_squares: float


class CaseAggregate(Struct, frozen=True, gc=False):
    """One case of a variant, with its report and the totals of its planned trials."""

    info: CaseInfo
    report: CaseReport
    totals: PlannedTrialTotals


def to_estimate(result: stats.Interval | stats.Difference) -> Estimate:
    return Estimate(result.estimate, result.low, result.high, result.method)


def aggregate_cases(run: Run, variant: str) -> list[CaseAggregate]:
    """Return an aggregate for each case that has planned trials for `variant`."""
    rows = []
    for case, trials, planned_count in zip(
        run.cases, run.trials[variant], run.planned_trials[variant], strict=True
    ):
        if planned_count:
            report, totals = _summarize_trials(tuple(trials), planned_count, run.header.scored)
            report = replace(report, id=case.id, tags=case.tags)
            if case.expect_failure or case.must_pass:
                passes, trial_count = case.must_pass or (0, 1)
                answers = [trial for trial in totals.results if not trial.regrade]
                passed = sum(trial.outcome == "pass" for trial in answers)
                regrades = len(totals.results) - len(answers)
                # A regrade of a saved answer is not a new trial, so it counts as ungraded.
                tolerated = case.expect_failure or passed * trial_count >= passes * max(
                    planned_count - regrades, trial_count
                )
                report = replace(
                    report, expect_failure=case.expect_failure, must_pass=case.must_pass, tolerated=tolerated
                )
            rows.append(CaseAggregate(case, report, totals))
    return rows


# Many cases have equal results, and can share one cached summary.
@lru_cache(maxsize=4096)
def _summarize_trials(
    trials: tuple[TrialResult | None, ...], planned_trials: int, scored: bool
) -> tuple[CaseReport, PlannedTrialTotals]:
    planned, finished = tuple(filter(None, trials[:planned_trials])), list(filter(None, trials))
    outcomes = [trial.outcome for trial in finished]
    passed, failed = outcomes.count("pass"), outcomes.count("fail")
    scores = tuple([trial.get_value("score") for trial in planned if trial.outcome != "error"])
    totals = PlannedTrialTotals(
        planned,
        planned_trials,
        outcomes[: len(planned)].count("pass"),
        len(scores),
        fsum(scores),
        fsum([x * x for x in scores]),
    )
    by_check: dict[str, list[float]] = defaultdict(list)
    for trial in planned:
        for check in trial.checks:
            check_scores = by_check[check.name]
            if check.score is not None:
                check_scores.append(check.score)
    score = _summarize_scores(scores)
    report = CaseReport(
        id="",
        tags=(),
        trials=len(finished),
        passed=passed,
        failed=failed,
        errored=len(finished) - passed - failed,
        missing=planned_trials - len(planned),
        reruns=len(finished) - len(planned),
        pass_rate=Estimate(score.mean, 0.0, 1.0, "none")
        if scored
        else _estimate_wilson_interval(totals.passed, totals.graded),
        unstable=score.min != score.max if scored else passed > 0 and failed > 0,
        score_mean=score.mean,
        score_stddev=score.stddev,
        checks=_summarize_checks(
            tuple([(name, tuple(check_scores)) for name, check_scores in by_check.items()])
        ),
        reason=finished[outcomes.index("fail")].reason if failed else None,
        error=finished[outcomes.index("error")].reason if "error" in outcomes else None,
    )
    return report, totals


@lru_cache(maxsize=4096)
def _estimate_wilson_interval(passed: int, graded: int) -> Estimate:
    return to_estimate(stats.wilson(passed, graded))


@lru_cache(maxsize=4096)
def _summarize_checks(by_check: tuple[tuple[str, tuple[float, ...]], ...]) -> dict[str, CheckSummary]:
    return {name: _summarize_scores(check_scores) for name, check_scores in by_check}


@lru_cache(maxsize=4096)
def _summarize_scores(scores: tuple[float, ...]) -> CheckSummary:
    if not scores:
        return CheckSummary(0, None, None, None, None)
    low, high = min(scores), max(scores)
    mean = min(max(fsum(scores) / len(scores), low), high)
    stddev = (
        sqrt(fsum([(score - mean) ** 2 for score in scores]) / (len(scores) - 1)) if len(scores) > 1 else None
    )
    return CheckSummary(len(scores), mean, stddev, low, high)


_MAX_CONSECUTIVE_K = 10
_MAX_LISTED_REPEATS = 1000


class RateEstimator:
    """Estimates the mean and variance of one measure from the planned trials of a set of cases."""

    def __init__(self, rows: Sequence[CaseAggregate], measure: Measure) -> None:
        self._rows, self._measure = rows, measure
        case_totals = [row.totals for row in rows]
        self.graded = np.array([totals.graded for totals in case_totals])
        self._planned_trials = np.array([totals.planned_trials for totals in case_totals])
        if measure == "score":
            self._sums = np.array([totals.score_sum for totals in case_totals])
            self._squares = np.array([totals.score_squares for totals in case_totals])
        else:
            self._sums = self._squares = np.array([totals.passed for totals in case_totals], float)
        self._is_binary = bool((self._sums == self._squares).all())
        self._has_graded_trials = self.graded > 0
        self._means = np.minimum(
            self._sums[self._has_graded_trials] / self.graded[self._has_graded_trials], 1
        )

    def estimate_mean(self, interval: IntervalName = "auto") -> Estimate:
        """Estimate the mean of the per-case means, with the method `interval`."""
        if interval in ("wilson", "clopper-pearson"):
            if not self._is_binary or (len(self.graded) > 1 and self.graded.max() > 1):
                raise InputError(
                    f"--interval {interval} needs one pass or fail for each case. With repeats or scores "
                    "it would be too narrow. Omit it, or use beta or bootstrap."
                )
            exact = stats.wilson if interval == "wilson" else stats.clopper_pearson
            return to_estimate(exact(int(self._sums.sum()), int(self.graded.sum())))
        if interval == "bootstrap":
            return to_estimate(stats.bootstrap_interval(self._means))
        if interval == "auto" and self._is_binary:
            return to_estimate(stats.pass_rate(self._sums, self.graded))
        return to_estimate(stats.beta_interval(self._means))

    def compute_bounds(self) -> Bounds:
        """Return the means with every ungraded trial counted as 0, and as 1."""
        lower_bounds = self._sums / self._planned_trials
        return Bounds(
            float(lower_bounds.mean()), float((lower_bounds + 1 - self.graded / self._planned_trials).mean())
        )

    def compute_standard_error(self) -> float | None:
        """Return the standard error, or `None` if all case means are equal, since 0 would imply certainty."""
        stddev = float(self._means.std(ddof=1)) if len(self._means) > 1 else 0
        return stddev / sqrt(len(self._means)) if stddev > 1e-12 else None

    def compute_within_case_variance(self) -> float | None:
        return stats.within_case_variance(self._sums, self.graded, self._squares)

    def decompose_variance(self) -> NoiseComponents:
        parts = stats.variance_components(self._sums, self.graded, self._squares)
        reruns, cases = (
            None if part is None else sqrt(part) for part in (parts.from_reruns, parts.from_cases)
        )
        return NoiseComponents(reruns, cases, parts.rerun_share)

    def estimate_clustered_mean(self) -> ClusteredRate | None:
        if all(row.info.cluster is None for row in self._rows):
            return None
        labels = [row.info.cluster_key for row in self._rows if row.totals.graded]
        return ClusteredRate(
            clusters=len(set(labels)),
            rate=to_estimate(stats.clustered_interval(self._means, labels)),
            standard_error=stats.clustered_standard_error(self._means, labels),
        )

    def summarize_repeats(self) -> RepeatMeans | None:
        """Return the mean at each repeat index, over the cases whose planned trials were all graded."""
        repeats = int(self._planned_trials.min())
        if not 1 < repeats <= _MAX_LISTED_REPEATS:
            return None
        complete_results = Counter(
            row.totals.results[:repeats]
            for row in self._rows
            if row.totals.graded == row.totals.planned_trials
        )
        if not complete_results:
            return None
        values = np.fromiter(
            (result.get_value(self._measure) for results in complete_results for result in results), float
        )
        means = np.average(
            values.reshape(-1, repeats), axis=0, weights=list(complete_results.values())
        ).tolist()
        return RepeatMeans(means, fmean(means), stdev(means))

    def estimate_pass_k(self) -> tuple[dict[str, PassKEstimate], dict[str, PassKEstimate]]:
        """Estimate pass@k and pass^k, for k up to the smallest planned trial count.

        A case with fewer than k graded trials is excluded.
        """
        at_k: dict[str, PassKEstimate] = {}
        hat_k: dict[str, PassKEstimate] = {}
        largest = int(min(self._planned_trials.min(), self.graded.max()))
        if self._planned_trials.min() < 2 or not largest or self._measure == "score":
            return at_k, hat_k
        for k in sorted({*range(1, min(largest, _MAX_CONSECUTIVE_K) + 1), largest}):
            passed, graded_counts = self._sums[self.graded >= k], self.graded[self.graded >= k]
            rate = float((passed / graded_counts).mean())
            for table, per_case, independent, meaning in (
                (at_k, stats.pass_at_k, stats.independent_pass_at_k, f"at least one of {k} tries passes"),
                (hat_k, stats.pass_hat_k, stats.independent_pass_hat_k, f"all {k} tries pass"),
            ):
                # At k = 1 both are the pass rate, and must show its interval.
                interval = (
                    to_estimate(stats.beta_interval(per_case(graded_counts, passed, k)))
                    if k > 1
                    else self.estimate_mean()
                )
                table[str(k)] = PassKEstimate(
                    estimate=interval.estimate,
                    low=interval.low,
                    high=interval.high,
                    method=interval.method,
                    cases=len(graded_counts),
                    meaning=meaning if k > 1 else "one try passes",
                    if_independent=independent(rate, k),
                )
        return _make_bounds_monotone(at_k, max), _make_bounds_monotone(hat_k, min)


def _make_bounds_monotone(
    table: dict[str, PassKEstimate], select: Callable[[float, float], float]
) -> dict[str, PassKEstimate]:
    """Carry each bound to the next k. `select` is `max` for pass@k, which rises, and `min` for pass^k."""
    for previous_k, k in pairwise(table):
        previous, row = table[previous_k], table[k]
        low, high = select(previous.low, row.low), select(previous.high, row.high)
        if row.estimate is not None:
            # A larger k may exclude cases, and its interval must still contain its estimate.
            low, high = min(low, row.estimate), max(high, row.estimate)
        table[k] = replace(row, low=low, high=high)
    return table


def estimate_macro_f1(rows: Sequence[CaseAggregate]) -> Estimate | None:
    """Estimate macro F1. Each case has a total weight of 1, so that repeats do not count as more cases."""
    weights: dict[tuple[str, str], float] = defaultdict(float)
    for row in rows:
        for result in row.totals.results:
            if result.labels and result.outcome != "error":
                weights[result.labels] += 1 / row.totals.graded
    if not weights:
        return None
    classes = {
        label: index for index, label in enumerate(sorted({label for pair in weights for label in pair}))
    }
    confusion = np.zeros((len(classes), len(classes)))
    for (expected, predicted), weight in weights.items():
        confusion[classes[expected], classes[predicted]] = weight
    return to_estimate(stats.macro_f1(confusion))


def reduce_cases(
    cases: Sequence[CaseOutcomes],
    measure: Measure,
    reducer: TrialReducer,
    error_treatment: ErrorTreatment = "left out",
) -> Floats:
    """Return one value per case, or NaN for a case with too few graded trials."""
    if measure == "score":
        if reducer.sign:
            raise InputError(f"--reducer {reducer} needs passes and failures, and these results are scores.")
        return np.array(
            [
                sum(values) / len(values) if (values := case.get_values(measure, error_treatment)) else np.nan
                for case in cases
            ]
        )
    by_case = np.array([_reduce_outcomes(case.marks, reducer, error_treatment) for case in cases])
    if reducer.k > 1 and np.isnan(by_case).all():
        raise InputError(f"--reducer {reducer} needs at least {reducer.k} graded trials of a case.")
    return by_case


@lru_cache(maxsize=4096)
def _reduce_outcomes(outcome_codes: str, reducer: TrialReducer, error_treatment: ErrorTreatment) -> float:
    passed = outcome_codes.count(PASSED)
    if error_treatment == "as passes":
        passed += outcome_codes.count(UNGRADED)
    trials = len(outcome_codes) if error_treatment != "left out" else passed + outcome_codes.count(FAILED)
    if trials < reducer.k:
        return np.nan
    if not reducer.sign:
        return passed / trials
    return (stats.pass_at_k if reducer.sign == "@" else stats.pass_hat_k)(trials, passed, reducer.k)


def estimate_paired_difference(base: Floats, head: Floats, method: MethodName) -> stats.Difference:
    """Estimate head minus base from the values of the same cases on each side."""
    if method in UNPAIRED_METHODS:
        raise InputError(
            f"--method {method} is for two sets of different cases. These share their cases, "
            "and ignoring the pairing would lose power. Omit it, or use paired, sign-flip or bootstrap."
        )
    if method == "mcnemar":
        _require_binary(method, base, head)
        return stats.difference_on_these_cases(base, 1, head, 1)
    tests_by_method = {"sign-flip": stats.sign_flip_test, "bootstrap": stats.paired_bootstrap}
    return (
        tests_by_method[method](head - base)
        if method in tests_by_method
        else stats.difference_on_new_cases(head - base)
    )


def estimate_unpaired_difference(
    base: Floats, head: Floats, method: MethodName, confidence: float = 0.95
) -> stats.Difference:
    if method not in ("auto", *UNPAIRED_METHODS):
        raise InputError(
            f"--method {method} pairs cases, and these sides share none. Omit it, or use unpaired."
        )
    if method == "newcombe":
        _require_binary(method, base, head)
        return stats.newcombe(int(base.sum()), len(base), int(head.sum()), len(head), confidence)
    return (stats.welch if method == "welch" else stats.unpaired_difference)(base, head, confidence)


def _require_binary(method: MethodName, *sides: Floats) -> None:
    if any((side % 1).any() for side in sides):
        raise InputError(
            f"--method {method} needs one pass or fail for each case, and these have repeats or scores."
        )
