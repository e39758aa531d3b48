"""Snapshots: the outcomes of one or more runs, without text fields, as one side of a comparison."""

from itertools import accumulate, pairwise
from typing import Any

from msgspec import Struct

from errorbar.records.gate_decision import ErrorTreatment, Measure
from errorbar.records.metrics import MetricColumns

PASSED, FAILED, UNGRADED = "P", "F", "E"

NATIVE_TOOL = "errorbar"

_OUTCOME_CODE_VALUES = {PASSED: 1.0, FAILED: 0.0, UNGRADED: None}


def get_cluster_key(case: str, cluster: str | None) -> str | tuple[str]:
    """Return `cluster`, or a key unique to `case` if it has no cluster."""
    return (case,) if cluster is None else cluster


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The state of the git checkout that contains the suite, and the CI job that runs it."""

    commit: str | None = None
    branch: str | None = None
    dirty: bool = False
    unpushed: bool = False
    code: str | None = None
    """A digest of the tracked files, without the suite and its cases."""
    code_without_documents: str | None = None
    """`code` without project documents such as the README. `None` if the two are equal."""
    job: str | None = None
    """The URL of the CI job."""
    proposed: bool = False
    """Whether the job is for a pull request, whose branch may be in a fork and have any name."""

    @property
    def version(self) -> str | None:
        commit = self.commit and self.commit[:7] + (" with changes" if self.dirty else "")
        return ", ".join(filter(None, [self.branch, commit])) or None


class SourceRun(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One of the runs that a snapshot was built from."""

    run: str
    started: str
    system: str
    """A digest of every variant's configuration."""
    origin: Origin = Origin()
    seed: int | None = None
    replayed: bool = False
    holdout_spent: bool = False
    format_version: int = 1
    """Version 1 recorded neither failed attempts nor, in a baseline file, the splits of cases."""


class CaseOutcomes(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str
    fingerprint: str | None = None
    tags: tuple[str, ...] = ()
    cluster: str | None = None
    split: str | None = None
    marks: str
    """The outcome code (`PASSED`, `FAILED` or `UNGRADED`) of each planned trial, in order."""
    runs: tuple[int, ...] | None = None
    """The number of `marks` from each source run. `None` if all are from the first."""
    reruns: str = ""
    """The outcome codes of trials added by the gate. They are separate because they would bias a rate."""
    scores: tuple[float | None, ...] | None = None
    """One score for each of `marks`, if the checks give partial scores."""
    metrics: MetricColumns | None = None
    """For each of `marks`: its cost, tokens, latency, named scores and predicted class."""
    outputs: tuple[str, ...] | None = None
    """The digests of the distinct outputs, sorted."""
    recovered: int = 0
    """The number of `marks` trials answered only after a failed attempt of the system under test."""
    recovered_reruns: int = 0
    template_fingerprint: str | None = None
    var_digests: dict[str, str] | None = None
    read_vars: tuple[str, ...] | None = None
    """The vars that user code read in any trial. `None` if it may have read any of them."""
    inputs_digest: str | None = None
    """In a recorded baseline: a digest of the case without its checks."""
    anchor: CaseOutcomes | None = None
    """In a re-recorded baseline: the first or last accepted outcomes, unless they are the current ones."""
    moved_to_split: str | None = None
    """Set by a gate if the case has moved to a split that the gate does not run."""
    failed_in_run: str | None = None
    """Set by a gate on a case that it cannot compare: the id of a later run in which the case got worse."""

    @property
    def cluster_key(self) -> str | tuple[str]:
        return get_cluster_key(self.id, self.cluster)

    @property
    def passed(self) -> int:
        return self.marks.count(PASSED)

    @property
    def failed(self) -> int:
        return self.marks.count(FAILED)

    @property
    def ungraded(self) -> int:
        return self.marks.count(UNGRADED)

    @property
    def graded(self) -> int:
        return len(self.marks) - self.marks.count(UNGRADED)

    @property
    def trial_counts_by_run(self) -> tuple[int, ...]:
        return self.runs or (len(self.marks),)

    def get_trial_values(self, measure: Measure) -> tuple[float | None, ...]:
        """Return each trial's value for `measure`, or `None` for an ungraded trial."""
        if measure == "score" and self.scores is not None:
            return self.scores
        return tuple(map(_OUTCOME_CODE_VALUES.__getitem__, self.marks))

    def get_values(self, measure: Measure, errors: ErrorTreatment = "left out") -> list[float]:
        if errors == "left out":
            return [value for value in self.get_trial_values(measure) if value is not None]
        return [
            float(errors == "as passes") if value is None else value
            for value in self.get_trial_values(measure)
        ]

    def get_values_by_run(self, measure: Measure) -> list[list[float]]:
        trial_values, bounds = (
            self.get_trial_values(measure),
            pairwise([0, *accumulate(self.trial_counts_by_run)]),
        )
        return [[value for value in trial_values[start:end] if value is not None] for start, end in bounds]


class VariantOutcomes(Struct, frozen=True, kw_only=True):
    name: str
    config: dict[str, Any]
    cases: tuple[CaseOutcomes, ...]
    imported: bool = False
    only_scores: bool = False
    unordered: bool = False
    harness: dict[str, Any] = {}
    seeds: tuple[int, ...] = ()
    tokens_per_trial: float | None = None
    cost_usd_per_trial: float | None = None
    earlier_failures: tuple[tuple[str, ...], ...] = ()
    """Set by a gate: the cases that never passed, in each recent failed run of the same settings and code."""

    @property
    def scored(self) -> bool:
        return any(case.scores is not None for case in self.cases)


class UnchangedSystem(Struct, frozen=True, kw_only=True):
    """The recent gates of the system that a baseline recorded, when a new gate tests that system too."""

    run_count: int
    regression_count: int
    is_verified: bool
    """False if only the settings are known to be the same, as outside git."""


class Snapshot(Struct, frozen=True, kw_only=True):
    suite: str
    label: str
    sources: tuple[SourceRun, ...]
    variants: tuple[VariantOutcomes, ...]
    tool: str = NATIVE_TOOL
    filtered: bool = False
    incomplete: str | None = None
    unchanged_system: UnchangedSystem | None = None
    """Set by a gate."""

    @property
    def has_v1_source(self) -> bool:
        return any(source.format_version == 1 for source in self.sources)

    @property
    def title(self) -> str:
        """The display name of the snapshot in reports."""
        version = self.sources[0].origin.version
        return f"{self.label} ({version})" if version else self.label
