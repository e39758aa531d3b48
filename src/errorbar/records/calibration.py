"""Human labels, labeling progress, and a judge's calibration against those labels."""

from typing import Literal

from msgspec import Struct

from errorbar.records.estimates import Estimate
from errorbar.records.report import EXIT_CODES
from errorbar.records.run import Verdict

LabelScale = Literal["pass-fail", "pairs", "classes", "graded"]
Label = str | float

PASS, FAIL = "pass", "fail"
FIRST, SECOND, TIE = "a", "b", "tie"
UNGRADED = "(no verdict)"


class LabelOptions(Struct, frozen=True, kw_only=True):
    """Options that select and parse the rows of a label table."""

    judge: str | None = None
    where: tuple[tuple[str, str], ...] = ()
    """(column, value) pairs that a row must match."""
    columns: dict[str, str] = {}
    """Column names by role, for columns that do not have the default name."""
    scale: LabelScale | None = None
    pass_at: float | None = None
    """The minimum score that counts as a pass."""


class LabeledAnswer(Struct, frozen=True, kw_only=True):
    """An answer, or a pair of answers, with a human label. `judge` is `None` if the judge gave no verdict."""

    id: str
    case: str
    human: Label
    judge: Label | None
    swapped: Label | None = None
    """The judge's choice with the pair in reverse order, expressed in the original order's labels."""
    length: float | None = None
    """For a pair: the second answer's length minus the first's, as a fraction of their total."""
    reason: str = ""


class LabelSet(Struct, frozen=True, kw_only=True):
    source: str
    judge: str | None
    scale: LabelScale
    rows: list[LabeledAnswer]
    ratings: list[tuple[str, dict[str, Label]]] = []
    """Each row's case and its labels by rater, including rows with no majority label."""
    unlabelled: int = 0
    both_orders: bool = False
    asked: bool = False
    """Whether the verdicts come from judge calls made for this calibration."""
    answered_by: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class ErrorRate(Estimate, frozen=True):
    errors: int
    of: int


class PositionBias(Struct, frozen=True, kw_only=True):
    agreed_swapped: int
    agreement_swapped: Estimate
    pairs: int
    """The number of pairs with a verdict in both orders."""
    ungraded_in_both: int
    consistent: int
    consistency: Estimate
    toward_first: Estimate
    """The fraction of order-dependent verdicts that chose the answer presented first."""
    favours: Literal["first", "second"] | None


class LengthBias(Estimate, frozen=True):
    """The rank correlation of the judge's label with length, among answers with the same human label."""

    favours: Literal["longer", "shorter"] | None


class RaterPair(Struct, frozen=True, kw_only=True):
    first: str
    second: str
    rows: int
    agreement: Estimate
    kappa: Estimate
    spearman: Estimate | None


class CorrectedPassRate(Struct, frozen=True, kw_only=True):
    variant: str
    labels: int
    as_judged: Estimate
    pass_rate: Estimate


class JudgeDisagreement(Struct, frozen=True):
    id: str
    human: str
    judge: str
    reason: str


class CalibrationReport(Struct, frozen=True, kw_only=True):
    schema: str = "errorbar.calibration.v1"
    verdict: Verdict | None
    """`None` if `min_agreement` is not set."""
    summary: str
    source: str
    judge: str | None
    scale: LabelScale
    min_agreement: float | None
    rows: int
    """The number of rows with a human label."""
    cases: int
    unlabelled: int
    ungraded: int
    """The number of rows that lack a judge verdict in either order."""
    agreed: int | None
    agreement: Estimate
    """A row with no verdict counts as a disagreement, here and in `kappa`."""
    agreement_when_graded: Estimate
    kappa: Estimate
    confusion: dict[str, dict[str, int]]
    """Row counts by human label, then by judge label."""
    false_pass_rate: ErrorRate | None
    """The fraction of answers with the human label "fail" that the judge passed."""
    false_fail_rate: ErrorRate | None
    pearson: Estimate | None
    spearman: Estimate | None
    length_bias: LengthBias | None
    position_bias: PositionBias | None
    humans: list[RaterPair]
    judges_itself: bool
    corrected: list[CorrectedPassRate] = []
    disagreements: list[JudgeDisagreement]
    notes: list[str]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict or "pass"]


class LabelSample(Struct, frozen=True, kw_only=True):
    """A random sample of a run's answers, for human labeling."""

    run: str
    answers: int
    """The number of answers that the sample was drawn from."""
    seed: int
    rows: list[dict[str, str]]
    notes: list[str]


PassFailLabel = Literal["pass", "fail"]


class SampledAnswer(Struct, frozen=True, kw_only=True):
    """A row of a labels file."""

    answer_id: str
    input: str = ""
    output: str = ""
    rubric: str = ""
    note: str = ""
    """A warning from sampling time, such as that the rubric had changed since the run."""
    human_label: str | bool | int | float | None = None

    @property
    def label(self) -> str:
        """`human_label` as text, or "" if unset. An edited file may contain `false` or `0`."""
        return "" if self.human_label is None else str(self.human_label).strip()


class LabelingProgress(Struct, frozen=True, kw_only=True):
    size: int
    labelled: int
    next: SampledAnswer | None
    last: SampledAnswer | None
    """The answer whose label an undo would remove."""
    file: str
    command: str
