"""An eval harness for LLM apps and agents that tests changes for statistical significance."""

lazy from errorbar.checks import Grade
lazy from errorbar.errors import InputError, ServerError, StoreError
lazy from errorbar.library.commands import (
    accept,
    diff,
    plan,
    rank,
    record_baseline,
    record_baseline_async,
    report,
    run,
    run_async,
    share,
)
lazy from errorbar.library.results import Report, VerdictError
lazy from errorbar.library.suites import Suite
lazy from errorbar.library.traces import add_trace_cases, grade_traces
lazy from errorbar.records.exchange import Answer, Message, Passage, Request, Response, ToolCall, Usage
lazy from errorbar.records.trial_context import Trial
lazy from errorbar.version import VERSION as __version__  # noqa: F401

__all__ = [
    "Answer",
    "Grade",
    "InputError",
    "Message",
    "Passage",
    "Report",
    "Request",
    "Response",
    "ServerError",
    "StoreError",
    "Suite",
    "ToolCall",
    "Trial",
    "Usage",
    "VerdictError",
    "accept",
    "add_trace_cases",
    "diff",
    "grade_traces",
    "plan",
    "rank",
    "record_baseline",
    "record_baseline_async",
    "report",
    "run",
    "run_async",
    "share",
]
