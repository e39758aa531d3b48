"""Build the table of cases, sorted by severity."""

from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from errorbar.records.report import CaseReport, VariantReport
from errorbar.records.views import ComparisonSides, ReportView
from errorbar.reports.document import ScoreFormatter

FILTERS = ("failing", "errors", "unstable", "different")
MAX_OUTCOME_ICONS = 30
FAILED_CODE, MISSING_CODE = "f", "m"

_KINDS = ("broken", "errors", "failing", "unstable", "different")
_OUTCOMES_BY_CODE = {outcome[0]: outcome for outcome in ("pass", "fail", "error", "missing")}


class BaseCaseCounts(Struct, frozen=True, array_like=True, gc=False):
    """The trial counts of the base run's case that is paired with a head case."""

    id: str
    passed: int
    graded: int


class CaseTableEntry(Struct, frozen=True, array_like=True, gc=False):
    """One variant's trial counts and outcomes for one case."""

    passed: int
    failed: int
    errored: int
    missing: int
    score_mean: float | None
    reason: str | None
    outcome_codes: str
    """The first letter of each trial's outcome. Empty if the report is available but the run is not."""
    planned_trials: int
    base_case: BaseCaseCounts | None

    @property
    def trials(self) -> int:
        return self.passed + self.failed + self.errored


class CaseTableRow(Struct, frozen=True, array_like=True, gc=False):
    """One case, with an entry per variant. The entry is `None` if the variant lacks the case."""

    id: str
    tags: tuple[str, ...]
    kinds: tuple[str, ...]
    reason: str
    entries: tuple[CaseTableEntry | None, ...]


class CaseTableCell(Struct, frozen=True):
    """The display form of a `CaseTableEntry`."""

    text: str
    outcomes: list[str]
    overflow_count: int
    aria_label: str


def build_rows(view: ReportView, variants: Sequence[VariantReport]) -> list[CaseTableRow]:
    names, scored = [variant.name for variant in variants], ScoreFormatter(view.report.imported).scored
    comparisons = [comparison for comparison in view.report.comparisons if comparison.head in names]
    broken = {case for comparison in comparisons for case in comparison.broken}
    changed_ids = {drop.id for comparison in comparisons for drop in comparison.drops}
    # An adaptive gate may run one trial of a case, and one pass is not evidence of an improvement.
    changed_ids.update(
        case
        for comparison in comparisons
        if comparison.sampling != "adaptive"
        for case in comparison.newly_passing
    )
    columns = [(variant.name, {case.id: case for case in variant.per_case}) for variant in variants]
    rows = []
    for id in dict.fromkeys([id for _, column in columns for id in column]):
        entries: list[CaseTableEntry | None] = []
        errored = failed = unstable = 0
        reason, tags, rates = "", None, set()
        for name, column in columns:
            case = column.get(id)
            entries.append(_build_entry(view, name, case) if case else None)
            if case:
                errored += case.errored
                failed += case.failed
                unstable += case.unstable
                reason, tags = reason or case.error or case.reason or "", tags or case.tags
                rates.add(case.pass_rate.estimate)
        different = id in changed_ids or len(rates) - (None in rates) > 1
        kinds = _select_kinds(id in broken, errored > 0, failed > 0 and not scored, unstable > 0, different)
        rows.append(CaseTableRow(id, tags or (), kinds, reason, tuple(entries)))
    return sorted(rows, key=lambda row: _get_sort_key(row.kinds))


def get_base_case(sides: ComparisonSides | None, case_id: str) -> BaseCaseCounts | None:
    base_case = sides.partners.get(case_id) if sides else None
    return BaseCaseCounts(base_case.id, base_case.passed, base_case.graded) if base_case else None


def build_cell(entry: CaseTableEntry, units: ScoreFormatter) -> CaseTableCell:
    if units.scored:
        return CaseTableCell(units.format_value(entry.score_mean), [], 0, "")
    counts_by_outcome = {
        "pass": entry.passed,
        "fail": entry.failed,
        "error": entry.errored,
        "missing": entry.missing,
    }
    total = entry.trials + entry.missing
    if entry.outcome_codes:
        outcomes = [_OUTCOMES_BY_CODE[code] for code in entry.outcome_codes[:MAX_OUTCOME_ICONS]]
        outcomes += ["missing"] * min(total - len(outcomes), MAX_OUTCOME_ICONS)
    else:
        outcomes = [
            outcome
            for outcome, number in counts_by_outcome.items()
            for _ in range(min(number, MAX_OUTCOME_ICONS))
        ]
    graded = f"{entry.passed}/{entry.passed + entry.failed}" if entry.passed + entry.failed else "–"
    aria_label = ", ".join(f"{number} {outcome}" for outcome, number in counts_by_outcome.items() if number)
    return CaseTableCell(graded, outcomes[:MAX_OUTCOME_ICONS], max(0, total - MAX_OUTCOME_ICONS), aria_label)


def _build_entry(view: ReportView, variant: str, case: CaseReport) -> CaseTableEntry:
    outcome_codes, planned_trials = "", 0
    if run := view.run:
        case_index = run.case_indices[case.id]
        outcome_codes = "".join(
            [trial.outcome[0] if trial else MISSING_CODE for trial in run.trials[variant][case_index]]
        )
        planned_trials = run.planned_trials[variant][case_index]
    base_case = get_base_case(view.sides.get(variant), case.id)
    return CaseTableEntry(
        case.passed,
        case.failed,
        case.errored,
        case.missing,
        case.score_mean,
        case.reason,
        outcome_codes,
        planned_trials,
        base_case,
    )


@cache
def _select_kinds(*flags: bool) -> tuple[str, ...]:
    return tuple(kind for kind, flag in zip(_KINDS, flags, strict=True) if flag)


@cache
def _get_sort_key(kinds: tuple[str, ...]) -> tuple[bool, ...]:
    return (
        "broken" not in kinds,
        "errors" not in kinds,
        "failing" not in kinds,
        "different" not in kinds,
        "unstable" in kinds if "failing" in kinds else "unstable" not in kinds,
    )
