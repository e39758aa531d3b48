"""Run a case's checks on one answer, and combine their results into the trial's outcome."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from errorbar.checks.base import (
    EMPTY_ANSWER_GRADE,
    REFUSAL_REASON,
    ROUNDING_TOLERANCE,
    AskJudge,
    Assertion,
    CheckError,
    Grade,
    Judge,
    Program,
    Rule,
)
from errorbar.checks.normalization import is_blank
from errorbar.checks.promptfoo_values import apply_transforms
from errorbar.errors import StoreError
from errorbar.records.exchange import Answer, CheckResult, Outcome, ScoreDirection
from errorbar.truncation import truncate_text

_MAX_REASON_LENGTH = 2000
_NEGATED_DIRECTIONS: dict[ScoreDirection, ScoreDirection] = {
    "higher": "lower",
    "lower": "higher",
    "neither": "neither",
}


class GradedAnswer(Struct, frozen=True):
    """The combined result of all of a case's checks on one answer."""

    outcome: Outcome
    score: float | None
    """The weighted mean over the checks that were graded. `None` on an error, or if none was graded."""
    reason: str
    """The reason for a fail or an error."""
    checks: tuple[CheckResult, ...]
    """In the suite's order."""
    labels: tuple[str, str] | None = None
    """The expected and predicted classes, from the first non-negated check that reports them."""


async def grade_answer(
    assertions: Sequence[Assertion], threshold: float | None, answer: Answer, ask: AskJudge | None
) -> GradedAnswer:
    """Grade `answer` with rules, then programs, then the judges that can still change the outcome."""
    has_blank_text = is_blank(answer.text)
    is_refusal = answer.stop == "refusal"
    is_empty = (
        has_blank_text and not is_refusal and not (answer.tool_calls or answer.retrieved or answer.scores)
    )
    labels: dict[int, tuple[str, str]] = {}
    results: list[CheckResult] = []
    async_checks: list[tuple[int, Rule | Program | Judge]] = []

    def record_grade(index: int, grade: Grade, graded_answer: Answer = answer) -> CheckResult:
        if grade.labels and not assertions[index].negated:
            labels[index] = grade.labels
        return _build_check_result(assertions[index], grade, graded_answer)

    for index, assertion in enumerate(assertions):
        check = assertion.check
        if is_refusal:
            try:
                results.append(record_grade(index, check.grade_refusal(answer)))
            except CheckError as error:
                results.append(_build_error_result(assertion, error))
        elif has_blank_text and (is_empty or check.needs_text()):
            results.append(record_grade(index, check.grade_empty()))
        elif isinstance(check, Rule) and not assertion.transforms:
            try:
                results.append(record_grade(index, check.grade(answer)))
            except Exception as error:
                results.append(_build_error_result(assertion, error))
        else:
            async_checks.append((index, check))
            results.append(CheckResult(assertion.name, "skipped"))

    if async_checks:
        async_checks.sort(key=lambda entry: isinstance(entry[1], Judge))
        transformed_answers: dict[tuple[str, ...], Answer] = {}
        for index, async_check in async_checks:
            is_optional = isinstance(async_check, Judge) and async_check.weight
            if is_optional and _is_outcome_decided(assertions, results, threshold):
                continue
            try:
                graded_answer = answer
                if transforms := assertions[index].transforms:
                    graded_answer = await apply_transforms(transforms, answer, transformed_answers)
                if transforms and is_blank(graded_answer.text) and async_check.needs_text():
                    grade = async_check.grade_empty()
                elif isinstance(async_check, Rule):
                    grade = async_check.grade(graded_answer)
                elif isinstance(async_check, Program):
                    grade = await async_check.grade(graded_answer)
                elif ask is None:
                    raise CheckError("the suite has no `grader` for this check")
                else:
                    grade = await async_check.grade(graded_answer, ask)
                results[index] = record_grade(index, grade, graded_answer)
            except StoreError:
                raise  # A cache write failure is not a check error, so it aborts the run.
            except Exception as error:
                results[index] = _build_error_result(assertions[index], error)

    if is_empty:
        graded = GradedAnswer("fail", 0.0, EMPTY_ANSWER_GRADE.reason, tuple(results))
    elif is_refusal and not any(map(_expects_refusal, assertions)):
        graded = GradedAnswer("fail", 0.0, REFUSAL_REASON, tuple(results))
    else:
        graded = _combine_results(assertions, results, threshold)
    return replace(graded, labels=labels[min(labels)]) if labels else graded


def _expects_refusal(assertion: Assertion) -> bool:
    return assertion.check.kind == "refusal" and not assertion.negated and assertion.check.weight > 0


def _build_check_result(assertion: Assertion, grade: Grade, answer: Answer) -> CheckResult:
    passed, score, reason = grade.passed, grade.score, grade.reason
    if not 0.0 <= score <= 1.0:
        raise CheckError(f"the score must be from 0 to 1, not {score}")
    if assertion.negated and grade.negatable:
        passed, score = not passed, 1.0 - score
        if not passed:
            negated_reason = assertion.check.explain_negated_failure(answer)
            reason = f"{negated_reason}: {reason}" if reason else negated_reason
        elif isinstance(assertion.check, Rule):
            reason = ""
    if named_score := grade.named_score:
        better = _NEGATED_DIRECTIONS[named_score.better] if assertion.negated else named_score.better
        named_score = replace(named_score, name=named_score.name or assertion.name, better=better)
    return CheckResult(
        assertion.name, "pass" if passed else "fail", score, reason and _sanitize_reason(reason), named_score
    )


def _build_error_result(assertion: Assertion, error: Exception) -> CheckResult:
    reason = str(error) if isinstance(error, CheckError) else f"{type(error).__name__}: {error}"
    return CheckResult(assertion.name, "error", None, _sanitize_reason(reason))


def _sanitize_reason(reason: str) -> str:
    # A JSON escape can produce a lone surrogate, which cannot be encoded in a run file.
    return truncate_text(reason, _MAX_REASON_LENGTH).encode(errors="backslashreplace").decode()


def _is_outcome_decided(
    assertions: Sequence[Assertion], results: list[CheckResult], threshold: float | None
) -> bool:
    """Return whether the outcome is the same whether the skipped checks pass or fail."""
    worst_case_results = [CheckResult(r.name, "fail", 0.0) if r.outcome == "skipped" else r for r in results]
    return (
        _combine_results(assertions, worst_case_results, threshold).outcome
        == _combine_results(assertions, results, threshold).outcome
    )


def _combine_results(
    assertions: Sequence[Assertion], results: list[CheckResult], threshold: float | None
) -> GradedAnswer:
    """Combine `results`. The outcome is a fail only if it would be with every ungraded check scoring 1."""
    total_weight = graded_weight = weighted_score = 0.0
    failure = error = None
    for index, result in enumerate(results):
        if weight := assertions[index].check.weight:
            total_weight += weight
            if result.score is not None:
                graded_weight += weight
                weighted_score += weight * result.score
                if failure is None and result.outcome == "fail":
                    failure = result
            elif error is None and result.outcome == "error":
                error = result

    checks = tuple(results)
    if not total_weight:
        return GradedAnswer("error", None, "no check has a weight above 0", checks)
    score = weighted_score / graded_weight if graded_weight else None
    if threshold is None:
        if failure is not None:
            return GradedAnswer("fail", score, failure.reason or f"{failure.name} failed", checks)
    elif (
        max_score := 1.0 - (graded_weight - weighted_score) / total_weight
    ) < threshold - ROUNDING_TOLERANCE:
        qualifier = "at most " if graded_weight < total_weight else ""
        reason = f"scored {qualifier}{max_score:.6g}, under the threshold of {threshold:g}"
        return GradedAnswer("fail", score, f"{reason}: {failure.reason}" if failure else reason, checks)
    if error is not None:
        return GradedAnswer("error", None, f"{error.name}: {error.reason}", checks)
    return GradedAnswer("pass", score, "", checks)
