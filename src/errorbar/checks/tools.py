"""Checks that match an agent's tool calls against the expected calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from errorbar.checks.base import PASSED, CheckError, Grade, Rule
from errorbar.checks.json_difference import find_json_difference
from errorbar.checks.metric_limits import InclusiveRange
from errorbar.parsing.quoting import format_json_excerpt, format_quoted_list, quote_text
from errorbar.parsing.text_values import convert_expected_value, convert_to_json_data
from errorbar.records.exchange import Answer, ToolCall

_Count = Annotated[int, Meta(ge=0)]


class ExpectedCall(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A call of the tool `name` whose arguments include `arguments`, or equal them if `exact` is set."""

    name: str
    arguments: dict[str, Any] | None = None
    exact: bool = False

    def validate(self) -> ExpectedCall:
        """Return a copy with `arguments` converted to JSON data. Raise `ValueError` if invalid."""
        if not self.name.strip():
            raise ValueError("a tool's name is empty.")
        if self.exact and self.arguments is None:
            raise ValueError("`exact` needs `arguments`. For a call that has none, write `arguments: {}`.")
        return ExpectedCall(self.name, convert_expected_value(self.arguments), self.exact)

    def has_malformed_arguments(self, call: ToolCall) -> bool:
        """Return whether `call` names this tool and has non-object arguments that must be compared."""
        return (
            call.name == self.name
            and self.arguments is not None
            and not isinstance(call.arguments, dict | None)
        )

    def describe_difference(self, call: ToolCall) -> str:
        """Describe how the arguments of `call` differ from `arguments`, or return "" if they match."""
        if self.arguments is None:
            return ""
        if self.has_malformed_arguments(call):
            arguments = quote_text(str(call.arguments))
            return f"the arguments of {quote_text(call.name)} are not a JSON object: {arguments}"
        return find_json_difference(
            self.arguments, convert_to_json_data(call.arguments or {}), subset=not self.exact
        )

    def matches_call(self, call: ToolCall) -> bool:
        return call.name == self.name and not self.describe_difference(call)

    def describe_mismatch(self, calls: Sequence[ToolCall]) -> str:
        """Describe the first argument mismatch in `calls`, or else list the tools that were called."""
        differences = (self.describe_difference(call) for call in calls if call.name == self.name)
        return next(filter(None, differences), "") or _describe_calls(calls)

    def __str__(self) -> str:
        return quote_text(self.name) + (
            "" if self.arguments is None else f" with {format_json_excerpt(self.arguments)}"
        )


def _get_tool_calls(answer: Answer) -> Sequence[ToolCall]:
    if answer.tool_calls is None:
        raise CheckError(
            "the system did not report its tool calls. Return `tool_calls`, as an empty list if it made none"
        )
    return answer.tool_calls


def _describe_calls(calls: Sequence[ToolCall]) -> str:
    return f"it called {format_quoted_list([call.name for call in calls]) or 'no tool'}"


class ToolCheck(Rule, kw_only=True):
    def needs_text(self) -> bool:
        return False


class ToolCallCheck(ToolCheck, kw_only=True):
    """Pass if the tool `value` was called with `arguments`: once or more, or per `count`, `min`, `max`."""

    kind = "tool-call"
    cell_settings = ("arguments",)
    value: str
    arguments: dict[str, Any] | None = None
    exact: bool = False
    count: _Count | None = None
    min: _Count | None = None
    max: _Count | None = None

    def setup(self, suite_directory: Path) -> None:
        self._expected = ExpectedCall(self.value, self.arguments, self.exact).validate()
        if self.min is None and self.max is None:
            self._limits = (
                InclusiveRange(1, None) if self.count is None else InclusiveRange(self.count, self.count)
            )
        elif self.count is None:
            self._limits = InclusiveRange.from_settings(self.min, self.max)
        else:
            raise ValueError("give `count`, or `min` and `max`, but not both.")

    def grade(self, answer: Answer) -> Grade:
        expected, calls = self._expected, _get_tool_calls(answer)
        match_count = sum(map(expected.matches_call, calls))
        malformed_calls = list(filter(expected.has_malformed_arguments, calls))
        # Malformed arguments may or may not match, so the outcome must be the same in both cases.
        outcomes = {
            match_count + extra_count in self._limits for extra_count in range(len(malformed_calls) + 1)
        }
        if len(outcomes) > 1:
            return Grade.from_unusable_output(expected.describe_difference(malformed_calls[0]))
        if True in outcomes:
            return PASSED
        reason = f"expected to call {expected} {self._describe_call_count()}, found {match_count}"
        return Grade.of(False, f"{reason}: {expected.describe_mismatch(calls)}")

    def explain_negated_failure(self, answer: Answer) -> str:
        times = "" if self._limits == InclusiveRange(1, None) else f" {self._describe_call_count()}"
        return f"expected not to call {self._expected}{times}"

    def get_tool_names(self) -> Sequence[str]:
        return [self.value]

    def _describe_call_count(self) -> str:
        last_bound = self._limits.low if self._limits.high is None else self._limits.high
        return f"{self._limits} {'time' if last_bound == 1 else 'times'}"


class ToolCallsCheck(ToolCheck, kw_only=True):
    """Pass if every call in `value` was made. `order` can also require their order, or the exact sequence."""

    kind = "tool-calls"
    cell_settings = ("value",)
    value: list[str | ExpectedCall]
    order: Literal["any", "in-order", "exact"] = "any"

    def setup(self, suite_directory: Path) -> None:
        if not self.value and self.order != "exact":
            raise ValueError("`value` is an empty list. To say that no tool is called, add `order: exact`.")
        self._expected = [
            (ExpectedCall(call) if isinstance(call, str) else call).validate() for call in self.value
        ]

    def grade(self, answer: Answer) -> Grade:
        calls = _get_tool_calls(answer)
        if self.order == "exact" and len(calls) != len(self._expected):
            expected_names = format_quoted_list([expected.name for expected in self._expected]) or "no tool"
            return Grade.of(False, f"expected to call exactly {expected_names}: {_describe_calls(calls)}")
        find_unmatched = find_first_unmatched if self.order == "any" else find_first_unmatched_in_order
        candidates = [
            [i for i, call in enumerate(calls) if expected.matches_call(call)] for expected in self._expected
        ]
        unmatched_index = find_unmatched(candidates)
        if unmatched_index is None:
            return PASSED
        missing = self._expected[unmatched_index]
        mismatch = _describe_calls(calls) if candidates[unmatched_index] else missing.describe_mismatch(calls)
        order_suffix = "" if self.order == "any" else ", in order"
        ordinal = f"{unmatched_index + 1} of {len(candidates)}{order_suffix}"
        reason = f"expected to call {missing} ({ordinal}): {mismatch}"
        possible_candidates = [
            sorted({*matches, *(i for i, call in enumerate(calls) if expected.has_malformed_arguments(call))})
            for expected, matches in zip(self._expected, candidates, strict=True)
        ]
        return (
            Grade.from_unusable_output(reason)
            if find_unmatched(possible_candidates) is None
            else Grade.of(False, reason)
        )

    def get_tool_names(self) -> Sequence[str]:
        return [expected.name for expected in self._expected]

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected other calls: {_describe_calls(_get_tool_calls(answer))}"


class OnlyToolsCheck(ToolCheck, kw_only=True):
    """Pass if every tool that was called is in the list `value`."""

    kind = "only-tools"
    value: list[str]

    def grade(self, answer: Answer) -> Grade:
        disallowed_tools = list(
            dict.fromkeys(call.name for call in _get_tool_calls(answer) if call.name not in self.value)
        )
        return (
            Grade.of(False, f"called what is not allowed: {format_quoted_list(disallowed_tools)}")
            if disallowed_tools
            else PASSED
        )

    def explain_negated_failure(self, answer: Answer) -> str:
        return f"expected a call to some other tool: {_describe_calls(_get_tool_calls(answer))}"


def find_first_unmatched(candidates: Sequence[Sequence[int]]) -> int | None:
    """Return the first expected index that bipartite matching cannot add, or `None` if all are matched.

    `candidates[i]` lists the indexes of the actual calls that match expected call `i`.
    """
    expected_by_actual: dict[int, int] = {}
    actual_by_expected: dict[int, int] = {}
    for start in range(len(candidates)):
        # Find an augmenting path by breadth-first search, then flip the matches along it.
        reached_from: dict[int, int] = {}
        queue = [start]
        free_index = None
        for expected in queue:
            unvisited = [actual for actual in candidates[expected] if actual not in reached_from]
            reached_from |= dict.fromkeys(unvisited, expected)
            if (
                free_index := next((actual for actual in unvisited if actual not in expected_by_actual), None)
            ) is not None:
                break
            queue += [expected_by_actual[actual] for actual in unvisited]
        if free_index is None:
            return start
        while free_index is not None:
            expected = expected_by_actual[free_index] = reached_from[free_index]
            actual_by_expected[expected], free_index = free_index, actual_by_expected.get(expected)
    return None


def find_first_unmatched_in_order(candidates: Sequence[Sequence[int]]) -> int | None:
    """Return the first expected index with no candidate after the previous match, or `None`.

    Greedily taking the earliest candidate is optimal.
    """
    last_index = -1
    for expected, indexes in enumerate(candidates):
        next_index = next((actual for actual in indexes if actual > last_index), None)
        if next_index is None:
            return expected
        last_index = next_index
    return None
