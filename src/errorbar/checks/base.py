"""The base classes of checks, and the `Grade` that a check returns."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from errorbar.records.exchange import Answer, NamedScore, Request, Response
lazy from errorbar.processes.transforms import OutputTransform

UnitInterval = Annotated[float, Meta(ge=0, le=1)]
TimeoutSeconds = Annotated[float, Meta(gt=0, le=86_400)]

# Absorbs floating-point error, so that seven of ten weights of 0.1 reach a threshold of 0.7.
ROUNDING_TOLERANCE = 1e-12

NO_LABEL = "(none)"
"""The predicted class of an answer that is empty or matches no label. It is never an expected class."""


class CheckError(Exception):
    """Raised when a check cannot grade an answer. The outcome is an error, not a pass or a fail."""


class Grade(Struct, frozen=True):
    """The result of one check on one answer."""

    passed: bool
    score: float
    reason: str = ""
    labels: tuple[str, str] | None = None
    """The expected and predicted classes, for a confusion matrix."""
    negatable: bool = True
    """False if the answer could not be evaluated, so that the `not-` form fails too."""
    named_score: NamedScore | None = None
    """The number behind the grade. If its name is empty, it takes the name of the check."""

    @classmethod
    def of(cls, passed: bool, reason: str = "") -> Self:
        """Return a binary grade, with a score of 1 if `passed` and 0 otherwise."""
        return cls(passed, float(passed), reason)

    @classmethod
    def from_score(cls, score: float, threshold: float, metric_name: str, detail: str = "") -> Self:
        """Return a grade with partial credit that passes if `score` is at least `threshold`."""
        if score >= threshold - ROUNDING_TOLERANCE:
            return cls(True, score)
        reason = f"{metric_name} is {score:.4g}, under {threshold:g}"
        return cls(False, score, f"{reason}: {detail}" if detail else reason)

    @classmethod
    def from_unusable_output(cls, reason: str) -> Self:
        """Return a failure of both the check and its `not-` form, for an output that cannot be evaluated."""
        return cls(False, 0.0, reason, negatable=False)


PASSED = Grade.of(True)
EMPTY_ANSWER_GRADE = Grade.from_unusable_output("the answer is empty")
REFUSAL_REASON = "the model refused, or a content filter stopped the reply"


class AskJudge(Protocol):
    """A callable that sends `request` to the suite's grader and returns `read(response)`.

    A response for which `read` raises `CheckError` is not cached. A failed call also raises `CheckError`.
    """

    def __call__[T](self, request: Request, read: Callable[[Response], T], /) -> Awaitable[T]: ...


class Check(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    """The base class of checks. Its fields are the suite's settings, with the case's vars rendered.

    A check keeps no state between answers, and cases with equal settings share one instance.
    """

    kind: ClassVar[str]
    """The `type` in a suite. If the type has aliases, the canonical name."""
    cell_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that are compared as data. In these, text from a table arrives as a `Cell`."""

    name: str | None = None
    weight: Annotated[float, Meta(ge=0, le=1e6)] = 1
    promptfoo_transform: tuple[str, ...] = ()
    """Functions that are applied in order to the output before it is graded."""

    def setup(self, suite_directory: Path) -> None:
        """Validate the settings and load the files that they name. Raise `ValueError` if invalid."""

    def resolved(self) -> dict[str, Any]:
        """Return the values loaded by `setup` that affect grading. They are part of a case's fingerprint."""
        return {}

    def needs_text(self) -> bool:
        """Return False if the check can grade an answer that has only tool calls, passages or scores."""
        return True

    def may_read_any_var(self) -> bool:
        """Return whether `grade` may read vars that the settings do not name, as a plugin's check can."""
        return not type(self).__module__.startswith(f"{__package__}.")

    def get_tool_names(self) -> Sequence[str]:
        """Return the tool names that the check references. A suite with `tools` must define them."""
        return ()

    def grade_empty(self) -> Grade:
        """Return the failing grade for an empty answer."""
        return EMPTY_ANSWER_GRADE

    def grade_refusal(self, answer: Answer) -> Grade:
        """Return the grade of an answer that the provider reports as a refusal."""
        return replace(self.grade_empty(), reason=REFUSAL_REASON)

    def explain_negated_failure(self, answer: Answer) -> str:
        """Return the failure reason of the `not-` form, for an `answer` that passes this check."""
        return f"expected {self.kind} not to pass"


class Rule(Check, kw_only=True):
    """A synchronous check that makes no model call and runs no user code."""

    def grade(self, answer: Answer) -> Grade:
        raise NotImplementedError


class Program(Check, kw_only=True):
    """An asynchronous check that runs user code."""

    def needs_text(self) -> bool:
        return False

    def may_read_any_var(self) -> bool:
        return True

    async def grade(self, answer: Answer) -> Grade:
        raise NotImplementedError


class Judge(Check, kw_only=True):
    """An asynchronous check that calls a model."""

    model_role: ClassVar[Literal["grader", "embedder"]] = "grader"
    """The suite setting that names its model. A request with `embed` is sent to the embedder."""
    max_calls: ClassVar[int] = 1
    """The maximum number of model calls per answer."""

    async def grade(self, answer: Answer, ask: AskJudge) -> Grade:
        raise NotImplementedError


class Assertion(Struct, frozen=True):
    """One entry of a case's `assert` list."""

    name: str
    """Unique within the case."""
    check: Rule | Program | Judge
    negated: bool = False
    transforms: tuple[OutputTransform, ...] = ()
    """The loaded `promptfoo_transform` of `check`."""
