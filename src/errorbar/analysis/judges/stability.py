"""Measure a judge's self-consistency, from the trials that regraded a saved answer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from errorbar import stats
from errorbar.analysis.estimates import to_estimate
from errorbar.records.estimates import Estimate
from errorbar.records.report import InconsistentlyGradedCase, JudgeStability
from errorbar.records.run import Run, TrialResult

AnswerGradings = list[TrialResult]
"""The results of grading one answer repeatedly."""

VoteCounts = tuple[int, int]
"""The pass count and the graded count."""


def was_judged(result: TrialResult) -> bool:
    return bool(result.judge_calls or result.judge_replays)


def measure_judge_stability(run: Run, variant: str) -> JudgeStability | None:
    """Measure the consistency of the regrades of `variant`, or return `None` if it has none."""
    if not any(trial and trial.regrade for trials in run.trials[variant] for trial in trials):
        return None
    answers_by_case = {
        case.id: _group_by_answer(trials[:planned_count])
        for case, trials, planned_count in zip(
            run.cases, run.trials[variant], run.planned_trials[variant], strict=True
        )
    }
    # An answer that fails an earlier check never reaches the judge, and would overstate its consistency.
    judged_answers = {
        case: [gradings for gradings in answers if any(map(was_judged, gradings))]
        for case, answers in answers_by_case.items()
    }
    judged = any(judged_answers.values())
    cases = judged_answers if judged else answers_by_case
    votes = {case: list(map(_count_votes, answers)) for case, answers in cases.items()}
    repeated = [graded for answers in votes.values() for _, graded in answers if graded > 1]
    unstable = [
        inconsistent
        for case, answers in cases.items()
        if (inconsistent := _describe_inconsistent_case(case, answers))
    ]
    judge, total, judge_fraction = _decompose_variance(
        [list(map(_count_votes, answers)) for answers in answers_by_case.values()]
    )
    return JudgeStability(
        judged=judged,
        cases=sum(_compute_disagreement(answers) is not None for answers in votes.values()),
        answers=len(repeated),
        gradings=sum(repeated),
        errored=sum(
            trial.outcome == "error"
            for answers in answers_by_case.values()
            for gradings in answers
            for trial in gradings
        ),
        disagreement=_estimate_mean_disagreement(votes.values()),
        unstable=sorted(unstable, key=lambda case: -case.disagreement),
        by_check=_estimate_disagreement_by_check(cases.values()),
        judge_variance=judge,
        within_case_variance=total,
        noise_share=judge_fraction,
    )


def _group_by_answer(trials: Sequence[TrialResult | None]) -> list[AnswerGradings]:
    """Group `trials` by saved answer. Trial j grades answer j mod m, of m saved answers.

    The digest separates the answers if m cannot be inferred from a partial run.
    """
    saved = next((index for index, trial in enumerate(trials) if trial and trial.regrade), len(trials))
    answers = defaultdict(list)
    for index, trial in enumerate(trials):
        if trial and trial.digest is not None:
            answers[index % max(saved, 1), trial.digest].append(trial)
    return list(answers.values())


def _count_votes(gradings: AnswerGradings) -> VoteCounts:
    return _count_outcomes([trial.outcome for trial in gradings])


def _count_outcomes(outcomes: Sequence[str]) -> VoteCounts:
    return outcomes.count("pass"), outcomes.count("pass") + outcomes.count("fail")


def _compute_disagreement(answers: Iterable[VoteCounts]) -> float | None:
    """Return the fraction of grading pairs that differ, averaged over a case's answers."""
    fractions = [2 * passed * (n - passed) / (n * (n - 1)) for passed, n in answers if n > 1]
    return fmean(fractions) if fractions else None


def _estimate_mean_disagreement(cases: Iterable[Iterable[VoteCounts]]) -> Estimate:
    return to_estimate(
        stats.beta_interval([rate for rate in map(_compute_disagreement, cases) if rate is not None])
    )


def _describe_inconsistent_case(
    case: str, answers: Sequence[AnswerGradings]
) -> InconsistentlyGradedCase | None:
    inconsistent_trials = [
        trial for gradings in answers if _compute_disagreement([_count_votes(gradings)]) for trial in gradings
    ]
    if not inconsistent_trials:
        return None
    passed, graded = _count_votes(inconsistent_trials)
    return InconsistentlyGradedCase(
        id=case,
        passed=passed,
        graded=graded,
        disagreement=_compute_disagreement(map(_count_votes, answers)) or 0,
        reason=next(trial.reason for trial in inconsistent_trials if trial.outcome == "fail"),
    )


def _estimate_disagreement_by_check(cases: Iterable[Sequence[AnswerGradings]]) -> dict[str, Estimate]:
    checks: dict[str, dict[int, list[VoteCounts]]] = defaultdict(lambda: defaultdict(list))
    for case_index, answers in enumerate(cases):
        for gradings in answers:
            outcomes = defaultdict(list)
            for check in (check for trial in gradings for check in trial.checks):
                outcomes[check.name].append(check.outcome)
            for name, values in outcomes.items():
                checks[name][case_index].append(_count_outcomes(values))
    return {name: _estimate_mean_disagreement(values.values()) for name, values in checks.items()}


def _decompose_variance(
    cases: Iterable[Sequence[VoteCounts]],
) -> tuple[float | None, float | None, float | None]:
    """Return the judge's variance, the total within-case variance, and their ratio.

    Each variance is half of the probability that two verdicts differ.
    """
    judge, variance_pairs = [], []
    for answers in cases:
        if (disagreement := _compute_disagreement(answers)) is None:
            continue
        judge.append(disagreement / 2)
        rates = [passed / graded for passed, graded in answers if graded]
        if (n := len(rates)) > 1:
            # Summed over pairs of different answers: the probability that one passes and the other fails.
            discordant_pairs = sum(rates) * (n - sum(rates)) - sum(rate * (1 - rate) for rate in rates)
            variance_pairs.append((disagreement / 2, max(discordant_pairs, 0) / (n * (n - 1))))
    total = fmean(total_variance for _, total_variance in variance_pairs) if variance_pairs else None
    judge_fraction = (
        min(1.0, fmean(judge_variance for judge_variance, _ in variance_pairs) / total) if total else None
    )
    return fmean(judge) if judge else None, total, judge_fraction
