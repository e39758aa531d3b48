"""The parts of a report that describe a comparison with the merge base of a git ref."""

from collections.abc import Iterator

from errorbar.analysis.formatting import format_count, format_dollars, format_name_list
from errorbar.records.comparison import Comparison
from errorbar.records.report import ReplayReport, Report
from errorbar.reports.document import LabeledTable, LabeledValue, SectionPart

_MAX_NAMES = 8


def build_git_parts(report: Report, comparison: Comparison) -> Iterator[SectionPart]:
    """Yield the accepted cases, the changed files, the edits to the suite and the cost of both sides."""
    if (git := report.git) is None:
        return
    if rows := [
        (
            case.id,
            f"{case.base_passed}/{case.base_trials} → {case.head_passed}/{case.head_trials}",
            case.reason or "",
        )
        for case in comparison.accepted
    ]:
        yield LabeledTable("Accepted", ("case", "passed", "reason"), rows, is_expanded=True)
    if git.changed_files:
        yield LabeledValue("Files", format_name_list(git.changed_files, _MAX_NAMES))
    changes = git.suite_changes
    edits = {
        "removed": changes.removed,
        "moved to another split": changes.moved,
        "checks edited or removed": changes.changed_checks,
        "inputs edited": changes.changed_inputs,
        "settings changed": changes.changed_settings,
    }
    if edit_rows := [(edit, format_name_list(names, _MAX_NAMES)) for edit, names in edits.items() if names]:
        yield LabeledTable("Suite", ("edit", "affects"), edit_rows, is_expanded=True)
    replay = next(base.replay for base in git.bases if base.head == comparison.head)
    if miss := replay.first_miss:
        difference = f"'{miss.base}' → '{miss.head}'" if miss.base else "a credential, or text past 256 KiB"
        scope = f"differ in {format_count(replay.missed_cases, 'case')}"
        yield LabeledValue("Requests", f"{scope}, such as {replay.first_missed_case}: {difference}")
    yield LabeledValue("Spent", _format_spending(report, comparison.head))


def _format_spending(report: Report, head_name: str) -> str:
    assert report.git is not None
    head = next(variant for variant in report.variants if variant.name == head_name)
    base = next(base for base in report.git.bases if base.head == head_name)
    parts = [
        f"{format_count(head.provider.calls + base.provider.calls, 'call')} for "
        f"{format_count(head.cases, 'case')} ({head.provider.calls:,} head, {base.provider.calls:,} base)"
    ]
    if judge_calls := head.judge.calls + base.judge.calls:
        parts.append(format_count(judge_calls, "judge call"))
    if regrade_calls := report.git.regrade_judge_calls:
        parts.append(f"{format_count(regrade_calls, 'judge call')} to regrade the history")
    if report.git.cost_usd:
        scope = " for all variants" if len(report.variants) > 1 else ""
        parts.append(format_dollars(report.git.cost_usd) + scope)
    history = (
        f"{format_count(base.history_trials, 'base trial')} in the history"
        if base.history_trials
        else "no history yet"
    )
    return "; ".join(
        filter(None, [", ".join(parts), _format_replay(base.replay, head.judge.replayed), history])
    )


def _format_replay(replay: ReplayReport, verdict_count: int) -> str:
    parts = []
    if replay.cases:
        parts.append(f"{format_count(replay.cases, 'case')} replayed ({format_count(replay.calls, 'call')})")
    elif replay.calls:
        parts.append(f"{format_count(replay.calls, 'call')} replayed")
    if verdict_count:
        parts.append(f"{format_count(verdict_count, 'judge verdict')} reused")
    return ", ".join(parts)
