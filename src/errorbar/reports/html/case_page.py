"""Build the columns of the Case page: each variant's trials, with their timelines."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from errorbar.records.run import TrialDetail, TrialResult
from errorbar.records.views import ReportView
from errorbar.reports.case_history import format_trial_summary, get_distinct_reason
from errorbar.reports.html.case_table import MISSING_CODE, CaseTableEntry, CaseTableRow
from errorbar.reports.timeline import TimelineEntry, build_timeline

_TIMELINE_TEXT_COUNT = 8
"""A timeline's size limit, as a multiple of the limit of one text."""
_ENTRY_MARKUP_CHARACTERS = 150


class TrialView(Struct, frozen=True):
    """A trial and the values that the Case page displays with it."""

    trial: TrialDetail
    summary: str
    reason: str | None
    has_new_prompt: bool
    """Whether its messages differ from those of the previous displayed trial."""
    is_rerun: bool
    timeline: list[TimelineEntry]
    omitted_entry_count: int
    is_timeline_open: bool
    """Only the first displayed trial of each outcome has its timeline expanded."""


def list_columns(
    view: ReportView, row: CaseTableRow, names: Sequence[str]
) -> Iterator[tuple[str, CaseTableEntry]]:
    """Yield each variant that has the case of `row`, followed by its git base if that ran the case."""
    base_names = {base.head: base.name for base in view.report.git.bases} if view.report.git else {}
    for name, entry in zip(names, row.entries, strict=True):
        if entry is None:
            continue
        yield name, entry
        if (
            view.texts
            and name in base_names
            and (outcomes := view.texts.get_trial_outcomes(base_names[name], row.id))
        ):
            codes = "".join(outcomes.get(index, MISSING_CODE)[0] for index in range(max(outcomes) + 1))
            counts = Counter(outcomes.values())
            yield (
                base_names[name],
                CaseTableEntry(
                    passed=counts["pass"],
                    failed=counts["fail"],
                    errored=counts["error"],
                    missing=0,
                    score_mean=None,
                    reason=None,
                    outcome_codes=codes,
                    planned_trials=len(codes),
                    base_case=None,
                ),
            )


def select_representative_trials(outcome_codes: str, max_trials: int) -> list[int]:
    """Return up to `max_trials` indexes: the first trial of each outcome, then the earliest others."""
    finished = {index: code for index, code in enumerate(outcome_codes) if code != MISSING_CODE}
    first_indexes = {code: index for index, code in reversed(finished.items())}
    return sorted(list(dict.fromkeys([*first_indexes.values(), *finished]))[:max_trials])


def build_trial_views(
    view: ReportView,
    variant: str,
    case_id: str,
    entry: CaseTableEntry,
    indices: list[int],
    max_length: int | None,
) -> list[TrialView]:
    trial_views: list[TrialView] = []
    for index in indices:
        finished = index < len(entry.outcome_codes) and entry.outcome_codes[index] != MISSING_CODE
        if finished and (trial := _load_trial(view, variant, case_id, index)):
            timeline = build_timeline(trial)
            entry_count = _count_fitting_entries(timeline, max_length)
            trial_views.append(
                TrialView(
                    trial=trial,
                    summary=format_trial_summary(trial),
                    reason=get_distinct_reason(trial),
                    has_new_prompt=not trial_views or trial_views[-1].trial.messages != trial.messages,
                    is_rerun=index >= entry.planned_trials,
                    timeline=timeline[:entry_count],
                    omitted_entry_count=len(timeline) - entry_count,
                    is_timeline_open=all(other.trial.outcome != trial.outcome for other in trial_views),
                )
            )
    return trial_views


def _count_fitting_entries(timeline: Sequence[TimelineEntry], max_length: int | None) -> int:
    size = 0
    for index, entry in enumerate(timeline):
        size += len(entry.text[:max_length]) + _ENTRY_MARKUP_CHARACTERS
        if max_length is not None and size > _TIMELINE_TEXT_COUNT * max_length:
            return index
    return len(timeline)


def _load_trial(view: ReportView, variant: str, case_id: str, index: int) -> TrialDetail | None:
    if view.texts and (trial := view.texts.read_trial(variant, case_id, index)):
        return trial
    if view.run is None or case_id not in view.run.case_indices:
        return None
    result = view.run.trials[variant][view.run.case_indices[case_id]][index]
    fields = {name: getattr(result, name) for name in TrialResult.__struct_fields__}
    return TrialDetail(**fields, variant=variant, case=case_id, index=index)
