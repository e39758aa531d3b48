"""The Compare page's data for one variant and its base: case transitions and word diffs."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.formatting import format_count
from errorbar.records.comparison import Comparison
from errorbar.records.report import Report
from errorbar.records.views import ComparisonSides, ReportView, TrialTextReader
from errorbar.reports.comparison_sections import (
    build_comparison_parts,
    build_conclusion_parts,
    build_provenance_parts,
)
from errorbar.reports.document import LabeledTable, LabeledValue, ScoreFormatter, format_p_value
from errorbar.reports.git_sections import build_git_parts
from errorbar.reports.html import charts
from errorbar.reports.html.case_table import BaseCaseCounts, get_base_case
from errorbar.reports.html.charts import truncate_table
from errorbar.truncation import excerpt_text

DiffSpans = list[tuple[bool, str]]
"""Consecutive substrings of a text, each with a flag that is true if the other text lacks it."""

_TOKEN = re.compile(r"\w+\s*|[^\w\s]\s*|\s+")
_CONTEXT_CHARACTERS = 200
# Matching is quadratic at worst. Above this many token pairs, frequent tokens are ignored.
_MAX_TOKEN_PAIRS = 250_000


def diff_words(base: str, head: str, max_length: int) -> tuple[DiffSpans, DiffSpans]:
    """Diff `base` and `head` by word, using at most `max_length` characters of each.

    Longer texts are excerpted from just before their first difference.
    """
    excerpt_start = 0
    if max(len(base), len(head)) > max_length and base != head:
        excerpt_start = max(0, _get_common_prefix_length(base, head) - _CONTEXT_CHARACTERS)
    old, new = (_TOKEN.findall(excerpt_text(text, excerpt_start, max_length)) for text in (base, head))
    before: DiffSpans = []
    after: DiffSpans = []
    matcher = SequenceMatcher(
        None,
        [*map(str.rstrip, old)],
        [*map(str.rstrip, new)],
        autojunk=len(old) * len(new) > _MAX_TOKEN_PAIRS,
    )
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        before.append((kind != "equal", "".join(old[start:end])))
        after.append((kind != "equal", "".join(new[new_start:new_end])))
    return [span for span in before if span[1]], [span for span in after if span[1]]


def _get_common_prefix_length(base: str, head: str) -> int:
    pairs = enumerate(zip(base, head, strict=False))
    return next((index for index, (old, new) in pairs if old != new), min(len(base), len(head)))


_MAX_DROP_ROWS = 5


class CaseTransition(Struct, frozen=True, array_like=True, gc=False):
    """A case and the ways in which it changed from base to head."""

    id: str
    kinds: list[str]
    base: str
    head: str
    base_case: BaseCaseCounts | None


class ComparisonView(Struct, frozen=True, kw_only=True):
    """The display data for one variant's comparison with its base."""

    comparison: Comparison
    """The comparison with its lists of cases emptied."""
    state: str
    """`changed`, `unchanged`, `unpaired` or `incomparable`."""
    difference: charts.IntervalPlot | None
    rates: charts.IntervalPlot | None
    headline: LabeledValue | None
    drops: list[LabeledTable]
    conclusion: list[LabeledValue]
    labeled_values: list[LabeledValue]
    tables: list[LabeledTable]
    provenance: list[LabeledValue]
    significance: str
    """The text of the badge next to the counts of flipped trials."""
    test_description: str
    """The statistical test that `significance` is based on."""


class OutputDiff(Struct, frozen=True):
    base: DiffSpans | None
    head: DiffSpans | None


def group_cases_by_transition(comparison: Comparison) -> dict[str, list[str]]:
    return {
        "broken": comparison.broken,
        "newly failing": comparison.newly_failing,
        "newly passing": comparison.newly_passing,
        "still failing": comparison.still_failing,
        "output changed": comparison.output_changed,
        "edited": comparison.edited,
        "added": comparison.added,
        "removed": comparison.removed,
    }


def list_transitions(comparison: Comparison, sides: ComparisonSides | None) -> Iterator[CaseTransition]:
    kinds: dict[str, list[str]] = {}
    for kind, cases in group_cases_by_transition(comparison).items():
        for case in cases:
            kinds.setdefault(case, []).append(kind)
    names = comparison.base, comparison.head
    return (
        CaseTransition(case, case_kinds, *names, get_base_case(sides, case))
        for case, case_kinds in kinds.items()
    )


def strip_case_lists(comparison: Comparison) -> Comparison:
    return replace(
        comparison,
        broken=[],
        newly_failing=[],
        newly_passing=[],
        still_failing=[],
        output_changed=[],
        edited=[],
        added=[],
        removed=[],
        unproven=[],
        drops=[],
        accepted=[],
        renamed={},
        by_tag={},
        changed=[],
    )


def build_comparison_view(
    report: Report, comparison: Comparison, sides: ComparisonSides | None, units: ScoreFormatter
) -> ComparisonView:
    parts, provenance = list(build_comparison_parts(comparison, units)), comparison.receipt
    parts += build_git_parts(report, comparison)
    significance, test = _describe_significance(comparison, report.gate.alpha)
    drops = [
        part for part in parts if isinstance(part, LabeledTable) and part.kind in ("broken", "unconfirmed")
    ]
    headline = next(
        (part for part in parts if isinstance(part, LabeledValue) and part.kind == "rate_change"), None
    )
    other_parts = [
        part for part in parts if part.kind not in ("broken", "unconfirmed", "flips", "rate_change")
    ]
    conclusion = build_conclusion_parts(provenance, comparison.sampling != "fixed") if provenance else ()
    return ComparisonView(
        comparison=strip_case_lists(comparison),
        state=_classify_comparison(comparison),
        difference=_build_difference_plot(comparison, units),
        rates=charts.build_rate_plot([("Base", sides.base, "quiet"), ("Head", sides.head, "")], units)
        if sides
        else None,
        headline=headline,
        drops=[truncate_table(part, _MAX_DROP_ROWS) for part in drops],
        conclusion=[fact for fact in conclusion if fact.text != report.summary],
        labeled_values=[part for part in other_parts if isinstance(part, LabeledValue)],
        tables=[truncate_table(part) for part in other_parts if isinstance(part, LabeledTable)],
        provenance=list(build_provenance_parts(provenance)) if provenance else [],
        significance=significance,
        test_description=test,
    )


def diff_outputs(view: ReportView, transition: CaseTransition, max_length: int) -> OutputDiff:
    """Diff one base output and one head output, chosen to show `transition`.

    For a drop, that is a passing base output and a failing head output.
    """
    before = "fail" if {"newly passing", "still failing"} & {*transition.kinds} else "pass"
    after = "pass" if {"newly passing", "output changed"} & {*transition.kinds} else "fail"
    base_outputs = (
        _load_outputs(view.base_texts, transition.base, transition.base_case.id, before)
        if transition.base_case
        else []
    )
    head_outputs = _load_outputs(view.texts, transition.head, transition.id, after)
    if not base_outputs or not head_outputs:
        old, new = (
            diff_words(texts[0], texts[0], max_length)[0] if texts else None
            for texts in (base_outputs, head_outputs)
        )
        return OutputDiff(old, new)
    differing = ((old, new) for new in head_outputs for old in base_outputs if old != new)
    return OutputDiff(*diff_words(*next(differing, (base_outputs[0], head_outputs[0])), max_length))


def _load_outputs(texts: TrialTextReader | None, variant: str, case_id: str, outcome: str) -> list[str]:
    if texts is None:
        return []
    outcomes_by_index = texts.get_trial_outcomes(variant, case_id)
    chosen = [
        index for index, trial_outcome in outcomes_by_index.items() if trial_outcome == outcome
    ] or list(outcomes_by_index)
    trials = [texts.read_trial(variant, case_id, index) for index in chosen[:5]]
    return [trial.output for trial in trials if trial and trial.output is not None]


def _describe_significance(comparison: Comparison, alpha: float) -> tuple[str, str]:
    if (test := comparison.mcnemar) is None:
        return "", ""
    statistic = f"McNemar statistic {test.statistic:.2f}"
    if comparison.sampling != "adaptive":
        direction = "significant drop" if test.regressions > test.fixes else "significant rise"
        return (
            direction if test.p_value <= alpha else "not significant",
            f"{statistic}, {format_p_value(test.p_value)}. The verdict rests on a test of every trial.",
        )
    # Early stopping biases McNemar's p-value downward, so use the gate's sequential tests.
    suite = [comparison.delta, *([comparison.score.delta] if comparison.score else [])]
    if any(delta.high < 0 for delta in suite):
        badge, finding = "significant drop", "a significant drop across the suite"
    elif comparison.broken:
        badge, finding = "significant drop", format_count(len(comparison.broken), "broken case")
    elif comparison.verdict == "error":
        badge, finding = "undecided", "nothing, as results are missing"
    elif comparison.delta.low > 0:
        badge, finding = "significant rise", "a significant rise across the suite"
    else:
        badge, finding = "not significant", "no significant change in the suite's mean"
    return badge, (
        f"The gate's sequential test found {finding}. "
        f"The counts are of first trials ({statistic}), and can differ by chance."
    )


def _classify_comparison(comparison: Comparison) -> str:
    if comparison.delta.estimate is None:
        return "incomparable"
    if comparison.design != "paired":
        return "unpaired"
    has_changes = any(
        cases for kind, cases in group_cases_by_transition(comparison).items() if kind != "still failing"
    )
    has_changes |= bool(
        comparison.wins or comparison.losses or (comparison.score and comparison.score.delta.estimate)
    )
    has_changes |= any(metric.change for metric in comparison.metrics)
    return "changed" if has_changes or comparison.verdict != "pass" else "unchanged"


def _build_difference_plot(comparison: Comparison, units: ScoreFormatter) -> charts.IntervalPlot | None:
    if comparison.delta.estimate is None:
        return None
    paired = comparison.design == "paired"
    rows = [(f"On {format_count(comparison.cases, 'case')}" if paired else units.label, comparison.delta)]
    if comparison.score:
        rows.append(("Score", comparison.score.delta))
    if paired and comparison.sampling != "adaptive":
        rows.append(("Generalized", comparison.on_new_cases.delta))
    reruns = comparison.receipt.rerun_deltas if comparison.receipt else []
    rows += [
        (f"Rerun {index}" if len(reruns) > 1 else "Rerun", delta)
        for index, delta in enumerate(reruns, start=1)
    ]
    return charts.build_difference_plot(rows)
