"""Record one trial of a run against git, and replay its source's model calls and judge verdicts."""

import re
import time
from collections.abc import Sequence

from msgspec.structs import replace
lazy from rapidfuzz.distance import Prefix

from errorbar.providers.replay_session import ReplaySession
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import Request, Response
from errorbar.records.replay import RecordedCall, ReplayMiss, TrialRecording, TrialReplay
from errorbar.records.run import TrialDetail
from errorbar.records.trial_history import TrialScore
from errorbar.suite import Case, SecretRegistry
from errorbar.truncation import excerpt_text

_CONTEXT_LENGTH, _EXCERPT_LENGTH = 30, 70
_STREAMED_TEXT = re.compile(
    r'"(?:content|text|delta|partial_json|arguments|input|thinking|reasoning\w*)":\s*"((?:[^"\\]|\\.)*+)"'
)


class TrialReplayer:
    """The replay state of one trial. Without a source, it only records."""

    def __init__(
        self,
        case: Case,
        source: TrialReplay | None = None,
        recording: TrialRecording | None = None,
        source_grade: TrialScore | None = None,
    ) -> None:
        self._case, self._source, self._recording, self._source_grade = case, source, recording, source_grade
        self.session = ReplaySession(recording.calls if recording else ())
        self._unused_verdicts = list(recording.judge_responses if recording else ())
        self._verdicts: list[tuple[str, Response]] = []

    @property
    def must_restart(self) -> bool:
        """Whether replay itself made a call fail, so that the trial says nothing about the head."""
        is_from_history = self._source is not None and self._source.source == "history"
        return self.session.has_overrun or (is_from_history and self.session.has_lost_vendor_state)

    def take_verdict(self, request: Request) -> Response | None:
        """Return the judge's response to the source's equal `request`, if it has one that is unused."""
        # A trial with live answers must stay valid as fresh evidence, whatever its output is.
        if self._source and self._source.source == "history" and not self.session.replayed_count:
            return None
        key = self._compute_judge_key(request)
        for index, (other_key, response) in enumerate(self._unused_verdicts):
            if other_key == key:
                self._verdicts.append(self._unused_verdicts.pop(index))
                return response
        return None

    def record_verdict(self, request: Request, response: Response) -> None:
        self._verdicts.append((self._compute_judge_key(request), response))

    def _compute_judge_key(self, request: Request) -> str:
        # The case's fingerprint covers the judge's settings.
        return compute_digest(encode_canonical_json([self._case.fingerprint, request]))

    def annotate_trial(self, trial: TrialDetail, secrets: SecretRegistry) -> TrialDetail:
        """Return the answered `trial` with a record of what it replayed."""
        if self._source is None:
            return trial
        session = self.session
        miss = _describe_miss(*map(secrets.redact_excerpt, session.miss)) if session.miss else None
        replay = replace(self._source, calls=session.replayed_count, live_calls=session.live_count, miss=miss)
        return replace(trial, replay=replay)

    def mark_identical(self, trial: TrialDetail) -> TrialDetail:
        """Return the graded `trial`, marked if its calls, its answer and its grade equal its source's."""
        replay, recording, grade = trial.replay, self._recording, self._source_grade
        if not (replay and recording and grade and replay.calls) or replay.live_calls:
            return trial
        is_identical = (
            not self.session.unused_calls
            and trial.outcome == ("pass" if grade.passed else "fail")
            and trial.get_value("score") == grade.score
            and _digest_answer(trial) == recording.answer_digest
        )
        return replace(trial, replay=replace(replay, is_identical=is_identical))

    def build_recording(self, trial: TrialDetail) -> TrialRecording | None:
        """Return the recording of `trial`, or `None` if it has nothing to replay."""
        calls = self.session.get_recorded_calls()
        if not calls and not self._verdicts:
            return None
        source = self._recording if self.session.replayed_count else None
        return TrialRecording(
            calls=calls,
            judge_responses=tuple(self._verdicts),
            answer_digest=_digest_answer(trial),
            recorded_s=source.recorded_s if source else time.time(),
        )


def _digest_answer(trial: TrialDetail) -> str:
    """Return a digest of every input of the checks except the latency."""
    inputs = [trial.digest, trial.messages, trial.tool_calls, trial.retrieved, trial.scores, trial.stop]
    # The sum of the costs of concurrent calls depends on their order.
    return compute_digest(encode_canonical_json([inputs, trial.usage, round(trial.cost_usd or 0, 10)]))


def _describe_miss(base: str, head: str) -> ReplayMiss:
    if base == head:
        return ReplayMiss("", "")
    start = max(0, Prefix.similarity(base, head) - _CONTEXT_LENGTH)
    return ReplayMiss(
        *(" ".join(excerpt_text(text, start, _EXCERPT_LENGTH).split("\n")) for text in (base, head))
    )


def redact_recording(recording: TrialRecording, secrets: SecretRegistry) -> TrialRecording | None:
    """Return `recording` with redacted request texts, or `None` if a response may contain a secret.

    A redacted response could change what the app does, so it is neither stored nor replayed.
    """
    if secrets.may_contain_secret([_list_response_texts(recording.calls), recording.judge_responses]):
        return None
    if not secrets.may_contain_secret([call.request for call in recording.calls]):
        return recording
    calls = (replace(call, request=secrets.redact_excerpt(call.request)) for call in recording.calls)
    return replace(recording, calls=tuple(calls))


def _list_response_texts(calls: Sequence[RecordedCall]) -> list[str]:
    texts = []
    for call in calls:
        body = call.response.body.decode(errors="replace")
        # A stream can split a secret across its events.
        texts += [body, "".join(_STREAMED_TEXT.findall(body)), *call.response.headers.values()]
    return texts
