"""Apply a case's checks to a trial's answer, and to each turn of a conversation."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import asdict, replace

from errorbar.checks import AskJudge, Assertion, GradedAnswer, grade_answer
from errorbar.records.exchange import Answer, TurnMetrics
from errorbar.records.run import TrialDetail
from errorbar.suite import Case, get_last_user_text

_TRUNCATED_REASON = "a truncated answer passes only with 'allow_truncation: true'"


async def grade_trial(trial: TrialDetail, case: Case, call_judge: AskJudge | None) -> GradedAnswer:
    graded = await _apply_checks(trial, case, call_judge)
    if not case.allow_truncation and "length" in (trial.stop, *(turn.stop for turn in trial.turns)):
        reason = graded.reason if graded.outcome == "fail" else _TRUNCATED_REASON
        return replace(graded, outcome="fail", score=0.0, reason=reason)
    return graded


async def _apply_checks(trial: TrialDetail, case: Case, call_judge: AskJudge | None) -> GradedAnswer:
    final_answer = Answer(
        text=trial.output or "",
        prompt=get_last_user_text(trial.messages),
        messages=trial.messages,
        vars=case.vars,
        tool_calls=trial.tool_calls,
        retrieved=trial.retrieved,
        scores=trial.scores,
        usage=trial.usage,
        latency_ms=trial.latency_ms,
        cost_usd=trial.cost_usd,
        stop=trial.stop,
        metadata=trial.metadata,
    )
    if not case.turns:
        return await grade_answer(case.assertions, case.threshold, final_answer, call_judge)
    parts = []
    for label, assertions, answer in _iter_turn_checks(final_answer, case, trial.turns):
        if answer is None:
            return GradedAnswer(
                "error", None, "the saved answer does not hold the conversation's earlier turns", ()
            )
        graded = await grade_answer(assertions, case.threshold, answer, call_judge)
        checks = tuple(replace(check, name=label + check.name) for check in graded.checks)
        parts.append(replace(graded, checks=checks, reason=graded.reason and label + graded.reason))
    deciding = min(parts, key=lambda part: ("fail", "error", "pass").index(part.outcome))
    scores = [part.score for part in parts if part.score is not None]
    return replace(
        deciding,
        score=None if deciding.outcome == "error" else fmean(scores),
        checks=tuple(check for part in parts for check in part.checks),
        labels=next((part.labels for part in reversed(parts) if part.labels), None),
    )


def _iter_turn_checks(
    final_answer: Answer, case: Case, turn_metrics: Sequence[TurnMetrics]
) -> Iterator[tuple[str, Sequence[Assertion], Answer | None]]:
    """Yield the label, assertions and answer of each turn with checks, and then of the whole case.

    The answer is `None` if `final_answer` does not contain that turn.
    """
    messages, reports_calls = final_answer.messages, final_answer.tool_calls is not None
    user_indexes = [
        message_index for message_index, message in enumerate(messages) if message.role == "user"
    ][-len(case.turns) :]
    for turn_number, turn in enumerate(case.turns, start=1):
        answer: Answer | None = final_answer
        if turn_number < len(case.turns):
            answer = None
            if (
                len(user_indexes) == len(case.turns)
                and messages[message_index := user_indexes[turn_number - 1]].content == turn.user
            ):
                assistant_message = messages[message_index + 1]
                answer = Answer(
                    text=assistant_message.content,
                    prompt=turn.user,
                    messages=messages[: message_index + 1],
                    vars=case.vars,
                    tool_calls=assistant_message.tool_calls if reports_calls else None,
                )
        if answer and len(turn_metrics) >= len(case.turns):
            metrics = turn_metrics[turn_number - 1 - len(case.turns)]
            # A run file may have only the last turn's `stop`, on the trial.
            answer = replace(answer, **asdict(metrics) | {"stop": metrics.stop or answer.stop})
        if turn.assertions:
            yield f"turn {turn_number}: ", turn.assertions, answer
    if case.assertions:
        calls = (
            *(call for message in messages for call in message.tool_calls),
            *(final_answer.tool_calls or ()),
        )
        yield "", case.assertions, replace(final_answer, tool_calls=calls if reports_calls else None)
