"""The line types of a run file, and the in-memory `Run`, in which equal values are interned."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert, field, structs
from msgspec.structs import force_setattr

from errorbar.records.exchange import (
    CheckResult,
    Message,
    Outcome,
    Passage,
    Stop,
    ToolCall,
    TurnMetrics,
    Usage,
)
from errorbar.records.gate_decision import GateDecision, Measure
from errorbar.records.git_base import BASE_SUFFIX, GitBase
from errorbar.records.replay import TrialReplay
from errorbar.records.settings import MAX_REPEAT, Fraction, GateSettings, Repeat, RunOptions, TargetDelta
from errorbar.records.snapshot import NATIVE_TOOL, Origin, Snapshot, get_cluster_key
from errorbar.records.trace import CallTotals, ModelCall
from errorbar.records.trial_history import VariantHistory

TRACES_TOOL = "OpenTelemetry"
"""The tool of a run that grades production traces."""


class SourceMetric(Struct, frozen=True, kw_only=True):
    """The primary metric that an imported file reports for one system."""

    name: str
    """The source's name for the metric, such as "accuracy"."""
    value: float
    """In [0, 1], like the scores."""
    explanation: str = field(name="why")
    """How the source computes the metric. It is displayed if `value` differs from errorbar's result."""


class ImportMetadata(Struct, frozen=True, kw_only=True, omit_defaults=True):
    tool: str
    version: str | None = None
    files: tuple[str, ...]
    metric: str | None = None
    """The member of `metrics` that was imported."""
    metrics: tuple[str, ...] = ()
    scored: bool = False
    """Whether the results are scores with no pass threshold. Only the maximum score is then a pass."""
    scale: tuple[float, float] = (0.0, 1.0)
    """The source's worst and best score. Trials hold scores mapped from that range to 0..1."""
    incomplete: str | None = None
    """The reason that the files are known to omit some results."""
    unordered: bool = False
    """Whether trial indices do not identify repeats, as when a table has only `passes, trials`."""
    columns: dict[str, str] = {}
    """For a table: the column name used for each role."""
    stated: dict[str, SourceMetric] = {}
    """Keyed by variant name."""
    notes: tuple[str, ...] = ()
    exclusions: tuple[str, ...] = ()
    """Sentences on what was not graded or compared. They are stated beside the verdict."""


RUN_FORMAT_V1 = "errorbar.run.v1"
RUN_FORMAT = "errorbar.run.v2"
"""Version 2 only adds optional fields, so one decoder reads both versions."""

FLOOR, CEILING = "@floor", "@ceiling"
"""The suffixes added to the id of a provider that runs at both resource limits."""

Verdict = Literal["pass", "regression", "fail", "error", "inconclusive"]

Sampling = Literal["fixed", "confirmed", "adaptive"]
"""A fixed trial count; a fixed count plus retests of dropped cases; or a count chosen by the gate."""


class _TaggedLine(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    pass


class VariantInfo(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    config: dict[str, Any] = {}
    """The settings that affect the answers, without secrets."""
    harness: dict[str, Any] = {}
    """The settings that affect only how the answers are requested."""


class RunHeader(_TaggedLine, tag="run", frozen=True, kw_only=True):
    format: str
    id: str
    suite: str
    file: str = ""
    """The name of the suite's file."""
    started: str
    variants: tuple[VariantInfo, ...]
    shared_config: dict[str, Any] = {}
    """The settings that apply to every variant, such as the judge's."""
    cases: int
    concurrency: int | None = None
    repeat: Repeat = 1
    sampling: Sampling = "fixed"
    seed: int | None = None
    filtered: bool = False
    splits: tuple[str, ...] = ()
    """The requested splits. If empty, the run has every case outside the holdout."""
    holdout_spent: bool = False
    """Whether the run includes holdout cases that had already been used."""
    gate: GateSettings = GateSettings()
    target_delta: TargetDelta = 0.05
    options: RunOptions = RunOptions()
    origin: Origin = Origin()
    errorbar: str = ""
    imported: ImportMetadata | None = None
    git: GitBase | None = None
    base_variants: tuple[VariantInfo, ...] = ()
    """For a run against git: the variants of the merge base. `variants` has only the head's."""

    @property
    def tool(self) -> str:
        return self.imported.tool if self.imported else NATIVE_TOOL

    @property
    def scored(self) -> bool:
        """Whether the results are imported scores with no pass threshold."""
        return self.imported is not None and self.imported.scored


class CaseInfo(_TaggedLine, tag="case", frozen=True, kw_only=True, gc=False):
    id: str
    fingerprint: str | None = None
    """A digest of the case's vars, checks and judge. If `None`, the case is matched by id."""
    tags: tuple[str, ...] = ()
    cluster: str | None = None
    split: str | None = None
    expect_failure: bool = False
    must_pass: tuple[int, int] | None = None
    template_fingerprint: str | None = None
    """`fingerprint` without the vars that no template uses. `None` if a check may read any var."""
    var_digests: dict[str, str] | None = None
    """The digest of each var that `template_fingerprint` excludes."""

    @property
    def cluster_key(self) -> str | tuple[str]:
        return get_cluster_key(self.id, self.cluster)


class CaseDetail(CaseInfo, tag="case", frozen=True, kw_only=True, gc=True):
    vars: dict[str, Any] = {}


class BaselineLine(_TaggedLine, tag="against", frozen=True, kw_only=True):
    """The baseline that the run is compared with, stored so that the verdict is reproducible."""

    baseline: Snapshot


class HistoryLine(_TaggedLine, tag="history", frozen=True, kw_only=True):
    """The trial history at the start of a run against git, stored so that the verdict is reproducible."""

    variants: dict[str, VariantHistory] = {}
    """By the name of the head variant."""
    judge_calls: int = 0
    """The calls that regraded stored outputs."""
    judge_cost_usd: float | None = 0.0


class PlannedTrialsLine(_TaggedLine, tag="allotment", frozen=True, kw_only=True):
    """The planned trial count of each case. It overrides the header's `repeat` and any earlier such line."""

    variant: str
    trials: tuple[Annotated[int, Meta(ge=0, le=MAX_REPEAT)], ...]


class GateDecisionLine(_TaggedLine, tag="decided", frozen=True, kw_only=True):
    """The adaptive gate's decisions on the preceding trials. A later trial line invalidates them."""

    rulings: tuple[GateDecision, ...]


class TrialResult(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, cache_hash=True):
    """The fields of a trial that the statistics use. Trials with equal fields can share one instance."""

    outcome: Outcome
    score: Fraction | None = None
    reason: str = ""
    checks: tuple[CheckResult, ...] = ()
    digest: str | None = None
    """The digest of the output, or `None` if there was no answer."""
    latency_ms: float | None = None
    usage: Usage | None = None
    model: str | None = None
    stop: Stop | None = None
    calls: int = 0
    """Attempts sent to the provider, retries included."""
    model_calls: int | None = None
    """The captured model calls that the system sent, without replayed ones. `None` if none was captured."""
    unattributed: CallTotals | None = None
    """The process's model calls that belong to no trial. Whichever trial ends next carries their totals."""
    failed_attempts: int = 0
    """Attempts that the system under test itself failed, over every retry and resume of this trial."""
    retried_errors: int = 0
    """Infrastructure errors of the provider that were retried, such as a model vendor's 503 or a 429."""
    system_error: bool = False
    """Whether the outcome is an error caused by the system under test. Such a trial is never rerun."""
    read_vars: tuple[str, ...] | None = None
    """The vars that user code read during the trial. `None` if it may have read any of them."""
    replayed: bool = False
    """Whether the answer came from the cache or from a stored run."""
    replay: TrialReplay | None = None
    """For a head trial against git: what it replayed. `usage` and `cost_usd` include replayed calls."""
    regrade: bool = False
    """Whether an earlier trial of this case graded the same answer, so this one tests only the checks."""
    judge_calls: int = 0
    judge_replays: int = 0
    judge_usage: Usage | None = None
    seed: int | None = None
    cost_usd: float | None = None
    judge_cost_usd: float | None = None
    labels: tuple[str, str] | None = None
    """For a classifier: the expected class and the predicted class."""
    bills: tuple[TrialResult, ...] = ()
    """The usage and cost of each attempt, if the trial was rerun or only part of its answer was replayed."""

    @property
    def has_partial_score(self) -> bool:
        """Whether any check has a score strictly between 0 and 1.

        A mix of passed and failed checks does not count.
        """
        if self.checks:
            return any(check.score not in (None, 0, 1) for check in self.checks)
        return self.score not in (None, 0, 1)

    @property
    def is_repeated(self) -> bool:
        """Whether an earlier run may have the same responses, through the cache or the trial history."""
        return self.replayed or (self.replay is not None and self.replay.is_stale)

    @property
    def live_latency_ms(self) -> float | None:
        """`latency_ms`, or `None` if a model call was replayed from the base."""
        return None if self.replay and self.replay.calls else self.latency_ms

    @property
    def recovered(self) -> bool:
        """Whether the system under test failed an attempt, and a retry then returned an answer."""
        return self.failed_attempts > 0 and self.digest is not None

    def get_value(self, measure: Measure) -> float:
        return float(self.outcome == "pass") if measure == "pass rate" or self.score is None else self.score


class TrialLine(TrialResult, tag_field="kind", tag="trial", frozen=True, kw_only=True, gc=False):
    """A trial's result and key. A later line with the same key replaces an earlier one."""

    variant: str
    case: str
    index: Annotated[int, Meta(ge=0, lt=MAX_REPEAT)]


class TrialDetail(TrialLine, tag="trial", frozen=True, kw_only=True, gc=False):
    """A trial with its text fields. These are streamed, so that they are never all in memory."""

    messages: tuple[Message, ...] = ()
    output: str | None = None
    reasoning: str | None = None
    stop_reason: str | None = None
    tool_calls: tuple[ToolCall, ...] | None = None
    """The tool calls of the last turn. Those of earlier turns are in `messages`."""
    retrieved: tuple[Passage, ...] | None = None
    scores: dict[str, float] = {}
    metadata: dict[str, Any] = {}
    turns: tuple[TurnMetrics, ...] = ()
    """Per-turn metrics of a conversation. The other fields contain the totals."""
    trace: tuple[ModelCall, ...] = ()
    """The trial's model calls in compact form, which `expand_trace` reverses."""
    traceback: str | None = None
    """The traceback of the exception that the system under test raised."""
    scrubbed: bool = False
    """Whether a secret was redacted from the output, which prevents regrading."""

    def to_result(self) -> TrialResult:
        return convert(self, TrialResult, from_attributes=True)


class RunFooter(_TaggedLine, tag="end", frozen=True, kw_only=True):
    finished: str
    complete: bool
    verdict: Verdict
    passed: int
    failed: int
    errored: int
    pass_rate: float | None = None
    """The pass rate that the report states, if the run has one variant."""


RunUpdateLine = BaselineLine | HistoryLine | PlannedTrialsLine | GateDecisionLine

RunLine = RunHeader | CaseInfo | TrialLine | RunUpdateLine | RunFooter
"""One line of a run file."""


_INTERNED_FIELDS = (
    *("score", "reason", "checks", "labels", "digest", "model", "latency_ms", "read_vars"),
    *("usage", "cost_usd", "judge_usage", "judge_cost_usd"),
)


class Run:
    """A run's header, cases and trial results, without the text fields."""

    def __init__(self, header: RunHeader, cases: Iterable[CaseInfo], path: str | None = None) -> None:
        self.header = header
        self.cases = list(cases)
        self.path = path
        self.is_beside_suite = True
        """False for a copy of the run file with no suite file beside its state directory, as on a server."""
        self.baseline: Snapshot | None = None
        self.rulings: tuple[GateDecision, ...] | None = None
        self.trials: dict[str, list[list[TrialResult | None]]] = {
            variant.name: [[] for _ in self.cases] for variant in header.variants
        }
        """Indexed by variant name, case index and trial index. `None` is an unfinished trial."""
        self.planned_trials: dict[str, tuple[int, ...]] = dict.fromkeys(
            self.trials, (header.repeat,) * len(self.cases)
        )
        """The planned trial count of each case, by variant name. Later trials are reruns."""
        self.case_indices = {case.id: position for position, case in enumerate(self.cases)}
        self._interner = Interner(_INTERNED_FIELDS)
        self.history = HistoryLine()
        self.base: Run | None = None
        """For a run against git: the trials of the base variants, on the same cases."""
        if header.base_variants:
            base_header = structs.replace(
                header, id=header.id + BASE_SUFFIX, variants=header.base_variants, base_variants=(), git=None
            )
            self.base = Run(base_header, self.cases, path)

    @property
    def compared_git_base(self) -> GitBase | None:
        """`header.git`, unless `baseline` was replaced in order to compare the run with something else."""
        is_own_base = self.base and self.baseline and self.baseline.sources[0].run == self.base.header.id
        return self.header.git if is_own_base else None

    @property
    def trials_of_both_sides(self) -> dict[str, list[list[TrialResult | None]]]:
        return self.trials | self.base.trials if self.base else self.trials

    @property
    def planned_trials_of_both_sides(self) -> dict[str, tuple[int, ...]]:
        return self.planned_trials | self.base.planned_trials if self.base else self.planned_trials

    def _get_side(self, variant: str) -> Run:
        return self.base if self.base and variant in self.base.trials else self

    def set_result(self, variant: str, case: str, index: int, result: TrialResult) -> None:
        trials = self._get_side(variant).trials[variant][self.case_indices[case]]
        trials.extend([None] * (index + 1 - len(trials)))
        trials[index] = self._interner.intern(result, TrialResult)

    def select_variant(self, variant: str) -> None:
        """Remove every variant except `variant`."""
        kept = tuple(info for info in self.header.variants if info.name == variant)
        self.header = structs.replace(self.header, variants=kept)
        self.trials, self.planned_trials = (
            {variant: self.trials[variant]},
            {variant: self.planned_trials[variant]},
        )

    def count_results(self, variant: str) -> Counter[TrialResult]:
        """Count the trials of `variant` by distinct result."""
        return Counter(filter(None, chain.from_iterable(self.trials[variant])))

    def apply_line(self, line: TrialLine | RunUpdateLine) -> None:
        if isinstance(line, TrialLine):
            self.set_result(line.variant, line.case, line.index, line)
            self.rulings = None
        elif isinstance(line, GateDecisionLine):
            self.rulings = line.rulings
        elif isinstance(line, PlannedTrialsLine):
            self._get_side(line.variant).planned_trials[line.variant] = line.trials
        elif isinstance(line, HistoryLine):
            self.history = line
        else:
            self.baseline = line.baseline


_INTERN_THRESHOLD = 20_000
_MAX_INTERNED_VALUES = 2**16


class Interner:
    """Deduplicates equal records.

    It skips the first `_INTERN_THRESHOLD` records, so that small runs have no overhead.
    """

    def __init__(self, field_names: tuple[str, ...]) -> None:
        """Intern the fields in `field_names`. Equal values in those fields must be interchangeable."""
        self._field_names = field_names
        self._count = 0
        self._pool: dict[Any, Any] = {}

    def intern[T: Struct](self, record: T, record_type: type[T]) -> T:
        """Return `record`, or a shared `record_type` instance with the same field values."""
        self._count += 1
        if self._count <= _INTERN_THRESHOLD:
            return record
        if len(self._pool) > _MAX_INTERNED_VALUES:
            self._pool.clear()
        get_or_add = self._pool.setdefault
        if type(record) is not record_type:
            record = convert(record, record_type, from_attributes=True)
        if (shared := get_or_add(record, record)) is record:
            for name in self._field_names:
                if field_value := getattr(record, name):
                    force_setattr(record, name, get_or_add(field_value, field_value))
        interned: T = shared
        return interned
