"""Terminal text for one case's trials, as `errorbar show RUN CASE` prints it."""

import textwrap
from collections.abc import Iterator, Sequence

import click

from errorbar.analysis.formatting import format_count
from errorbar.escaping import escape_controls
from errorbar.records.exchange import ToolCall
from errorbar.records.listings import CaseHistory
from errorbar.records.run import TrialDetail
from errorbar.reports.document import format_single_line
from errorbar.reports.terminal import style_verdict
from errorbar.reports.timeline import build_timeline, format_tool_call
from errorbar.templates import format_as_text

_MAX_ENTRY_CHARACTERS = 1000
_MAX_ENTRY_LINES = 12


def render_case_history(history: CaseHistory) -> str:
    lines = [f"{click.style(format_single_line(history.id), bold=True)} in run {history.run}"]
    for name, value in history.vars.items():
        lines += _render_labeled_text(name, format_as_text(value))
    prompt = None
    for trial in history.trials:
        if (trial.variant, trial.messages) != prompt:
            prompt = (trial.variant, trial.messages)
            lines += ["", click.style(format_single_line(trial.variant), bold=True)]
            for message in trial.messages:
                lines += [
                    *_render_tool_calls(message.tool_calls),
                    *_render_labeled_text(message.role, message.content),
                ]
        lines += ["", *_render_trial(trial)]
    return "\n".join(lines) + "\n"


def format_trial_summary(trial: TrialDetail) -> str:
    values = [
        trial.latency_ms is not None and f"{trial.latency_ms:,.0f} ms",
        trial.usage
        and trial.usage.output_tokens is not None
        and format_count(trial.usage.output_tokens, "output token"),
        trial.model,
        trial.stop not in (None, "end") and f"stopped: {trial.stop_reason or trial.stop}",
        trial.seed is not None and f"seed {trial.seed}",
        trial.replayed and "replayed",
        trial.replay and trial.replay.calls and f"{format_count(trial.replay.calls, 'call')} replayed",
    ]
    return format_single_line(", ".join(str(value) for value in values if value))


def get_distinct_reason(trial: TrialDetail) -> str | None:
    """Return the trial's reason, or `None` if it repeats the reason of one of its checks."""
    repeated = any(check.reason and trial.reason.endswith(check.reason) for check in trial.checks)
    return None if repeated else trial.reason


def _render_trial(trial: TrialDetail) -> Iterator[str]:
    outcome = style_verdict(trial.outcome, trial.outcome.upper())
    yield f"  trial {trial.index}  {outcome}  {format_trial_summary(trial)}".rstrip()
    for entry in build_timeline(trial):
        yield from _render_labeled_text(entry.label, _fold_text(entry.text))
    if trial.reasoning:
        yield from _render_labeled_text("reasoning", trial.reasoning)
    yield from _render_tool_calls(() if trial.trace else trial.tool_calls or ())
    for passage in trial.retrieved or ():
        yield from _render_labeled_text(
            "retrieved", format_single_line(": ".join(filter(None, [passage.id, passage.text])), 200)
        )
    if trial.output is not None:
        yield from _render_labeled_text("output", trial.output)
    if trial.traceback:
        yield from _render_labeled_text("traceback", trial.traceback)
    if trial.metadata:
        yield from _render_labeled_text("metadata", format_as_text(trial.metadata))
    for check in trial.checks:
        yield from _render_labeled_text(
            check.outcome, f"{check.name}: {check.reason}" if check.reason else check.name
        )
    if reason := get_distinct_reason(trial):
        yield from _render_labeled_text("reason", reason)


def _render_tool_calls(calls: Sequence[ToolCall]) -> Iterator[str]:
    for call in calls:
        yield from _render_labeled_text("tool call", format_tool_call(call))


def _render_labeled_text(label: str, text: str) -> list[str]:
    prefix = f"  {format_single_line(label):<11} "
    return [(prefix + textwrap.indent(escape_controls(text), " " * len(prefix)).lstrip(" ")).rstrip()]


def _fold_text(text: str) -> str:
    start = "\n".join(text[:_MAX_ENTRY_CHARACTERS].split("\n")[:_MAX_ENTRY_LINES])
    if start == text:
        return text
    return f"{start}\n… {format_count(len(text) - len(start), 'more character')} in --format json"
